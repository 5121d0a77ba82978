import io

import numpy as np
import pytest

from hashweave.data import cache, split
from hashweave.data.rows import row_dtype
from hashweave.data.schema import Schema

DTYPE = row_dtype(Schema("label", (), ("row",)))


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(cache, "PAGE_BYTES", 7 * DTYPE.itemsize)
    monkeypatch.setattr(cache, "WINDOW_BYTES", 400 * DTYPE.itemsize)


def cache_of(labels):
    rows = np.zeros(len(labels), DTYPE)
    rows["label"], rows["ids"][:, 0] = labels, np.arange(len(labels))
    stored = cache.RowCache(io.BytesIO(), DTYPE)
    for part in np.array_split(rows, 3):
        stored.append(part)
    return stored


def numbers_in(batches):
    return np.concatenate(list(batches))["ids"][:, 0].tolist()


@pytest.mark.parametrize(("count", "batch_size"), [(1, 32), (1001, 32), (1024, 32), (1001, 600)])
def test_an_epoch_gives_every_row_once(count, batch_size):
    batches = list(cache_of(np.zeros(count)).shuffled_batches(batch_size, np.random.default_rng(0)))
    assert sorted(numbers_in(batches)) == list(range(count))
    assert all(len(batch) == batch_size for batch in batches[:-1])


def test_a_file_sorted_by_label_is_mixed_anew_each_epoch():
    stored, generator = cache_of(np.arange(4096) >= 2048), np.random.default_rng(0)
    first, second = (list(stored.shuffled_batches(64, generator)) for _ in range(2))
    assert all(0.2 < batch["label"].mean() < 0.8 for batch in first)
    assert numbers_in(first) != numbers_in(second)


def held_out(labels):
    training, validation = cache_of(labels), cache_of([])
    split.hold_out(training, validation)
    assert sorted(numbers_in([*training.in_order(), *validation.in_order()])) == list(range(len(labels)))
    for part in (training, validation):
        assert part.positives == np.asarray(labels)[numbers_in(part.in_order())].sum()
    return validation


def test_validation_is_the_last_tenth_up_to_a_limit(monkeypatch):
    labels = np.arange(1000) % 3 == 0
    assert numbers_in(held_out(labels).in_order()) == list(range(900, 1000))
    monkeypatch.setattr(split, "MOST_VALIDATION_ROWS", 30)
    assert held_out(labels).count == 30


@pytest.mark.parametrize(("negatives", "positives"), [(700, 300), (950, 50), (998, 2)])
def test_a_file_sorted_by_label_is_sampled_throughout(negatives, positives):
    validation = held_out([0] * negatives + [1] * positives)
    assert (validation.count, validation.positives) == (100, max(positives // 10, 1))
