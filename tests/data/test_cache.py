import contextlib
import errno
import os

import numpy as np
import pytest
import torch

from hashweave.data import cache, holdout, spill
from hashweave.data.loader import batches_in_order, to_device
from hashweave.data.prefetch import BufferPool
from hashweave.data.rows import Rows, in_batches
from hashweave.data.schema import Schema
from hashweave.data.sharding import InputOrder, Place
from hashweave.distributed import ALONE
from hashweave.errors import InputError

SCHEMA = Schema("label", (), ("row", "user"), {"tags": "|"})


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(cache, "PAGE_BYTES", 300)
    monkeypatch.setattr(cache, "WINDOW_BYTES", 20_000)
    monkeypatch.setattr(spill, "STRIPE_BYTES", 1001)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


def lengths_of(numbers):
    return numbers % 3 + 900 * (numbers == 50)  # one row is longer than a page


def cache_of(labels, users=0, parts=3):
    rows, numbers = Rows.blank(SCHEMA, len(labels)), np.arange(len(labels))
    records = rows.records
    records["label"], records["ids"][:, 0], records["ids"][:, 1] = labels, numbers, users
    records["lengths"][:, 0] = lengths_of(numbers)
    rows = Rows(records, np.repeat(numbers, lengths_of(numbers)).view(rows.entries.dtype))
    stored = cache.RowCache(SCHEMA, spill.SpillFile(), spill.SpillFile())
    for part in np.array_split(numbers, parts):
        stored.append(rows[part])
    return stored


def numbers_in(batches):
    """Checks that each row still has its own list."""
    rows = Rows.joined(list(batches))
    numbers = rows.records["ids"][:, 0]
    assert rows.entries["key"].tolist() == np.repeat(numbers, lengths_of(numbers)).tolist()
    return numbers.tolist()


def numbers_fed(batches):
    numbers = []
    for batch in batches:
        own, _, keys = (column.cpu().numpy() for column in batch.id_columns())
        assert keys.tolist() == np.repeat(own, lengths_of(own)).tolist()
        assert batch.bags.offsets.diff().tolist() == lengths_of(own).tolist()
        numbers += own.tolist()
    return numbers


@pytest.mark.parametrize(("count", "batch_size"), [(1, 32), (1001, 32), (1024, 32), (1001, 600)])
def test_an_epoch_gives_every_row_once_however_they_came_in(count, batch_size, real_device):
    def epoch(parts, threaded):
        stored, generator = cache_of(np.zeros(count), parts=parts), np.random.default_rng(0)
        selections = stored.shuffled_batches(batch_size, generator, threaded=threaded)
        return list(to_device(selections, torch.device(real_device)))

    batches = epoch(1, False)
    assert sorted(numbers_fed(batches)) == list(range(count))
    assert numbers_fed(batches) == numbers_fed(epoch(17, True))
    assert all(len(batch) == batch_size for batch in batches[:-1])


@pytest.mark.parametrize("size", [1, 50, 51, 500, 2000])
def test_batches_in_order(size):
    batches = list(in_batches(cache_of(np.zeros(1000)).in_order(size // 4), size))
    assert numbers_in(batches) == list(range(size // 4, 1000))
    assert all(len(batch) == size for batch in batches[:-1])


def test_a_pass_keeps_the_order(real_device):
    batches = list(batches_in_order(cache_of(np.zeros(1000)), torch.device(real_device), 7))
    assert numbers_fed(batches) == list(range(1000))
    assert max(map(len, batches)) == 7


@pytest.mark.parametrize("start", [0, 1, 333, 1000])
def test_the_checksum_is_that_of_the_rows_that_are_kept(start):
    stored = cache_of(np.arange(1000) % 4 == 0)
    stored.keep((rows[rows.records["ids"][:, 0] % 2 == 0] for rows in stored.in_order(start)), start)
    whole = Rows.joined(list(stored.in_order()))
    assert numbers_in([whole]) == [number for number in range(1000) if number < start or number % 2 == 0]
    assert stored.class_weights().tolist() == np.bincount(whole.records["label"]).tolist()
    assert stored.checksum % 2**64 == whole[np.random.default_rng(0).permutation(len(whole))].tally()[1]


@pytest.mark.parametrize("field", ["label", "weight", "ids", "key"])
def test_the_checksum_sees_two_rows_trade_a_value(field):
    rows = Rows.joined(list(cache_of(np.arange(100) % 2).in_order()))
    rows.records["weight"] = np.arange(100)
    traded = Rows(rows.records.copy(), rows.entries.copy())
    values = traded.entries["key"] if field == "key" else traded.records[field].reshape(100, -1)[:, 0]
    values[[0, 1]] = values[[1, 0]]
    assert traded.tally()[1] != rows.tally()[1]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_spill_file_holds_what_was_written_last(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    generator, expected = np.random.default_rng(0), b""
    with contextlib.closing(spill.SpillFile()) as own:
        for _ in range(200):
            position = max(0, len(expected) - int(generator.choice([0, 0, 1, 1001, 2500])))
            own.write(
                values := generator.integers(256, size=generator.integers(3000), dtype=np.uint8), position
            )
            expected = expected[:position] + values.tobytes()
        own.flush()
        assert own.read(np.array([[0, len(expected)]]), BufferPool()).tobytes() == expected


def test_a_file_that_was_cut_short_is_an_error():
    stored = cache_of(np.zeros(1000))
    list(stored.in_order())
    os.truncate(stored._records.file._shards[1].file.fileno(), 5000)
    with pytest.raises(OSError, match="cut short"):
        list(stored.shuffled_batches(32, np.random.default_rng(0)))


def test_a_write_that_fails_behind_the_reader_is_an_error(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(spill._Shard, "write", fail)
    with pytest.raises(InputError, match=r"No space left\. Set TMPDIR"):
        list(cache_of(np.zeros(3), parts=1).in_order())


def test_a_file_sorted_by_label_is_mixed_anew_each_epoch():
    stored, generator = cache_of(np.arange(4096) >= 2048), np.random.default_rng(0)
    first, second = (
        list(to_device(stored.shuffled_batches(64, generator), torch.device("cpu"))) for _ in range(2)
    )
    assert all(0.2 < batch.labels.float().mean() < 0.8 for batch in first)
    assert numbers_fed(first) != numbers_fed(second)


def held_out(labels, users=0):
    training, validation = cache_of(labels, users), cache_of([])
    holdout.hold_out(training, validation, InputOrder({Place(0, 0): training.count}, ALONE))
    assert sorted(numbers_in([*training.in_order(), *validation.in_order()])) == list(range(len(labels)))
    for part in (training, validation):
        own = np.asarray(labels)[numbers_in(part.in_order())]
        assert part.class_counts.tolist() == np.bincount(own).tolist()
    return validation


def test_validation_is_the_last_tenth_up_to_a_limit(monkeypatch):
    labels = np.arange(1000) % 3 == 0
    assert numbers_in(held_out(labels, np.arange(1000) // 5 % 99).in_order()) == list(range(900, 1000))
    monkeypatch.setattr(holdout, "MAX_VALIDATION_ROWS", 30)
    assert held_out(labels).count == 30


@pytest.mark.parametrize(
    ("counts", "held"), [([700, 300], [70, 30]), ([998, 2], [99, 1]), ([500, 1, 449, 50], [50, 0, 44, 5])]
)
def test_a_file_sorted_by_label_is_sampled_throughout(counts, held):
    assert held_out(np.repeat(range(len(counts)), counts)).class_counts.tolist() == held


def test_a_file_sorted_by_user_is_sampled_throughout():
    assert min(numbers_in(held_out(np.arange(1000) % 2, np.arange(1000) // 7).in_order())) < 30
