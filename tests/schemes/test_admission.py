"""The filter of frequent ids: counting, its frozen hash, and collections behind it."""

import collections
import copy
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hashweave as hw
from hashweave.schemes import admission as admission_module
from hashweave.schemes import counting
from tests.schemes.test_robe import EXTREME_IDS, WORD, counting_memory, documented_mix
from tests.support import assert_matches, assert_matches_oracle

GOLDEN = 0x9E3779B97F4A7C15


def twice(ids):
    return torch.as_tensor(ids).repeat(2)


def collection(admission, device="cpu", features=("a", "b"), **settings):
    memory = counting_memory(100_000, device)
    scheme = hw.schemes.Robe(seed=7)
    return hw.nn.HashedEmbeddingCollection(
        memory, features, 8, scheme=scheme, admission=admission, **settings
    )


@given(
    sizes=st.lists(st.integers(0, 150), max_size=6), distinct=st.integers(1, 400), wanted=st.integers(0, 300)
)
def test_counts_are_exact_and_the_top_is_taken(monkeypatch, sizes, distinct, wanted):
    monkeypatch.setattr(counting, "KEYS_IN_A_RUN", 16)
    monkeypatch.setattr(counting, "_RANGES", 4)
    monkeypatch.setattr(counting, "_KEYS_IN_THE_CACHE", 7)
    monkeypatch.setattr(counting, "_IN_MEMORY_BYTES", 100)
    generator = np.random.default_rng(distinct)
    pool = np.append(
        generator.integers(WORD, size=distinct, dtype=np.uint64), np.array([0, WORD - 1], np.uint64)
    )
    batches = [generator.choice(pool, size) for size in sizes]
    expected = collections.Counter(key for batch in batches for key in batch.tolist())
    ranges = list(counting.count_keys(iter(batches)))
    assert np.concatenate(ranges).tolist() == sorted(expected.items())
    with counting.scratch_file() as file:
        ranking = counting.Ranking(file)
        for tallies in ranges:
            ranking.add(tallies)
        top = [key for keys in ranking.top(wanted) for key in keys.tolist()]
    assert len(set(top)) == len(top)
    assert sorted(expected[key] for key in top)[::-1] == sorted(expected.values())[::-1][:wanted]


def test_counting_takes_no_more_memory_for_more_ids(monkeypatch):
    monkeypatch.setattr(counting, "KEYS_IN_A_RUN", 2**16)
    monkeypatch.setattr(counting, "_IN_MEMORY_BYTES", 2**16)
    peaks = []
    for batches in (20, 200):
        tracemalloc.start()
        hw.Admission(({"a": np.arange(at * 5000, at * 5000 + 10_000)} for at in range(batches)), "1kB")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_full_filter_holds_the_most_frequent_ids_and_few_others():
    ids = torch.arange(30_000)
    admission = hw.Admission([{"a": twice(ids)}, {"a": ids[:6000], "b": twice(ids[:10])}, {"a": []}], "6kB")
    assert (admission.count, admission.nbytes) == (8000, 6000)
    assert admission.admits(ids[:6000], "a").all()
    assert 0.06 < admission.admits(ids + 10**6, "a").float().mean() < 0.09
    assert admission.admits(ids[:6000], "b").float().mean() < 0.1
    assert repr(admission) == "Admission(8,000 ids of 2 tables in 6 kB)"


def test_few_ids_take_few_bytes():
    admission = hw.Admission(
        {"a": torch.cat([twice(range(1000)), torch.arange(1000, 9000)]).int()}, "1MB", most_room=2
    )
    assert (admission.count, admission.nbytes) == (1000, 1504)
    assert admission.admits(torch.arange(1000, 9000), "a").float().mean() < 0.02
    assert hw.Admission({"a": [1, 2, 2]}, "1MB", min_count=1).count == 2
    assert not hw.Admission({"a": [1, 2]}, "1MB").admits(torch.tensor([1, 2]), "a").any()


def test_new_frequent_ids_get_in():
    old = torch.arange(500)
    new = torch.arange(500, 800)
    many = torch.arange(1000, 1900)
    yesterday = hw.Admission({"a": twice(old)}, 750, seed=3)
    today = hw.Admission({"a": twice(new)}, 750, previous=yesterday)
    assert today.admits(torch.cat([old, new]), "a").all()
    assert yesterday.admits(new, "a").float().mean() < 0.05
    # No room for all: ids that are no longer seen make way.
    with pytest.warns(UserWarning, match="not seen again"):
        tomorrow = hw.Admission({"a": torch.cat([twice(many), old[:50]])}, 750, previous=today)
    assert tomorrow.admits(torch.cat([many, old[:50]]), "a").all()
    assert tomorrow.admits(old[50:], "a").float().mean() < 0.15


def test_a_roomy_filter_keeps_every_days_ids():
    admission = None
    for day in torch.arange(5000).split(250):
        admission = hw.Admission({"a": twice(day)}, "4kB", previous=admission)
    assert admission.admits(torch.arange(5000), "a").all()


def test_a_filter_grows_and_keeps_its_ids():
    small = hw.Admission({"a": twice(range(100))}, "1MB", most_room=2)
    grown = hw.Admission({"a": twice(range(100, 20_000))}, "1MB", most_room=32, previous=small)
    assert grown.admits(torch.arange(20_000), "a").all()
    assert grown.admits(-torch.arange(1, 20_000), "a").float().mean() < 0.03
    assert 400_000 < grown.nbytes <= 1_000_000
    full = hw.Admission({"a": twice(range(990))}, 750)
    assert (
        hw.Admission({"a": twice(range(-3000, 0))}, 7500, previous=full).admits(torch.arange(990), "a").all()
    )


@pytest.mark.filterwarnings("ignore:the previous filter")
def test_a_full_filter_drops_the_stalest_ids_first():
    days = torch.arange(24_000).view(12, -1)
    admission = None
    for day in days:
        admission = hw.Admission({"a": twice(day)}, 6000, previous=admission)  # for 8,000 ids
    kept = [admission.admits(day, "a").float().mean() for day in days]
    assert kept[-1] == 1
    assert kept[-2] > 0.7 > kept[-5] > kept[0]
    assert admission.admits(-days, "a").float().mean() < 0.1


@pytest.mark.filterwarnings("ignore:the previous filter")
def test_a_rebuilt_filter_prefers_counts_to_chance_and_keeps_its_tables():
    full = hw.Admission({"a": twice(range(1000)), "b": []}, 750)
    frequent = torch.arange(2000, 2900)
    ids = torch.cat([twice(frequent), torch.arange(10**5, 2 * 10**5)])
    assert hw.Admission({"a": ids, "b": []}, 750, previous=full).admits(frequent, "a").all()
    with pytest.raises(ValueError, match="1 more of its tables"):
        hw.Admission({"a": ids}, 750, previous=full)


def test_a_filter_is_never_silently_out_of_use():
    admission = hw.Admission({"a": [1], "history": [1]}, 8)
    with pytest.raises(ValueError, match="feature 'history', but goes by its table, 'items'"):
        collection(admission, features={"a": "a", "history": "items"})
    with pytest.raises(ValueError, match="counted none of"):
        collection(None, features=["other"]).load_state_dict(collection(admission).state_dict())
    with pytest.warns(UserWarning, match="set it after loading"):
        collection(admission).load_state_dict(collection(None).state_dict())


def test_the_filter_follows_the_documented_formula():
    def salt_of(seed):
        return documented_mix(((documented_mix((seed + GOLDEN) % WORD) ^ ord("a")) + GOLDEN) % WORD)

    words = [0, 0]
    for id_ in EXTREME_IDS:
        key = documented_mix(id_ % WORD ^ salt_of(5 ^ 0xAD317))
        for probe in range(4):
            words[(key >> 32) * 2 >> 32] |= 1 << (key >> 6 * probe) % 64
    layer = collection(hw.Admission({"a": twice(EXTREME_IDS)}, 16, seed=5))
    expected = [1, 8, 1, 8, 7, 4, 4, 1, 0x3FF << 52, 5, 7, 1, salt_of(5 ^ 0xAD317), 2, *words]
    assert [word % WORD for word in layer.get_extra_state().tolist()] == expected
    # The id whose key is the default one.
    stand_in = torch.tensor(np.array(salt_of(7) ^ (salt_of(7) + GOLDEN) % WORD, np.uint64).view(np.int64))
    assert torch.equal(layer.addresses(torch.tensor(99), "a"), collection(None).addresses(stand_in, "a"))


def test_refused_ids_read_their_tables_default_vector(device):
    ids = torch.tensor([*EXTREME_IDS, *range(2, 60)], device=device)
    admission = hw.Admission({"a": twice(ids[:20]), "b": twice(ids[10:30])}, 64)
    features = {"first": "a", "second": "b", "again": "a", "uncounted": "c"}
    batch = ids[:, None].expand(-1, 4)
    vectors, plain = (collection(choice, device, features)(batch) for choice in (admission, None))
    defaults = []
    for index, table in enumerate(features.values()):
        admitted = admission.admits(ids, table)
        assert torch.equal(vectors[admitted, index], plain[admitted, index])
        defaults.append(vectors[~admitted, index].unique(dim=0).tolist())
    assert list(map(len, defaults)) == [1, 1, 1, 0]
    assert defaults[0] == defaults[2] != defaults[1]
    assert torch.equal(collection(admission, device, features).materialize(60, "second")[2:], vectors[7:, 1])


@pytest.mark.parametrize("sparse", [False, True])
def test_output_and_gradients(device, sparse):
    admission = hw.Admission({"a": twice(range(5)), "b": twice(range(3, 9))}, 64)
    memory = hw.Memory(numel=400, width=4, device=device)
    layer = hw.nn.HashedEmbeddingCollection(
        memory, ["a", "b"], 8, padding_idx=11, admission=admission, sparse=sparse
    )
    assert_matches_oracle(layer, torch.randint(12, (40,)), torch.tensor([0, 9, 9, 30, 40]), torch.randn(40))


def test_it_is_saved_with_the_layer_and_can_be_replaced(real_device):
    torch.compiler.reset()
    ids = torch.arange(40, device=real_device).view(20, 2)
    saved = collection(hw.Admission({"a": twice(range(20))}, 64), real_device)
    fresh = collection(None, real_device)
    compiled = torch.compile(fresh, fullgraph=True, backend="aot_eager")
    unfiltered = fresh(ids)
    assert_matches(compiled(ids), unfiltered)
    fresh.load_state_dict(saved.state_dict())
    for layer in (fresh, compiled, copy.deepcopy(saved).double()):
        assert torch.equal(layer(ids).float(), saved(ids))
    assert (fresh.admission.count, fresh.scheme) == (20, hw.schemes.Robe(4, align=4, seed=7))
    assert not torch.equal(fresh(ids), unfiltered)
    fresh.admission = hw.Admission({"a": twice(range(20, 40))}, 64, previous=fresh.admission)
    assert torch.equal(compiled(ids), unfiltered)
    saved.admission = None
    assert torch.equal(saved(ids), unfiltered)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hw.Admission(torch.arange(3), 8), TypeError, "a dict of table to ids"),
        (lambda: hw.Admission([[1, 2]], 8), TypeError, "a dict of table to ids"),
        (lambda: hw.Admission({"a": torch.ones(2)}, 8), TypeError, "signed integers, not float32"),
        (lambda: hw.Admission({0: [1]}, 8), TypeError, "named by strings"),
        (lambda: hw.Admission(iter([]), 8), ValueError, "no ids to count"),
        (lambda: hw.Admission({"a": [1]}, 7), ValueError, "no room for an id"),
        (lambda: hw.Admission({"a": [1]}, 8, min_count=0), ValueError, "min_count must be at least 1"),
        (
            lambda: hw.Admission({"a": [1]}, 8, previous=hw.Admission({"a": [1]}, 8), seed=2),
            ValueError,
            "previous",
        ),
        (lambda: collection(hw.Admission({"typo": [1]}, 8)), ValueError, "counted none of"),
        (lambda: collection({"a": [1]}), TypeError, "must be a hashweave.Admission"),
        (
            lambda: hw.nn.HashedEmbeddingCollection(
                None, ["a"], 8, scheme=hw.schemes.RandomSigns(), admission=hw.Admission({"a": [1]}, 8)
            ),
            TypeError,
            "works with the scheme Robe",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("capacity", "size"), [(300, 400), (300, 4000), (10**6, 4000)])
def test_a_device_counts_as_the_host_does(real_device, monkeypatch, capacity, size):
    monkeypatch.setattr(counting, "KEYS_ON_A_GPU", capacity)
    ids = [
        {"user": torch.randint(-900, 900, (7, 30)) * 2**50, "item": torch.arange(n).int()} for n in range(30)
    ]
    expected = hw.Admission(ids, size)
    monkeypatch.setattr(admission_module, "_is_for_a_gpu", lambda _: True)
    counted = hw.Admission(
        [{name: part.to(real_device) for name, part in batch.items()} for batch in ids], size
    )
    assert counted.count == expected.count
    assert counted._words.equal(expected._words)


@pytest.mark.parametrize("count", [0, 1, 2**16 - 1, 400_000])
def test_distinct_hashes_are_counted_exactly_or_to_a_percent(count):
    hashes = np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
    batches = np.array_split(np.concatenate([hashes, hashes[::3], hashes[:9].repeat(99)]), 7)
    assert counting.estimate_distinct(batches) == pytest.approx(count, rel=0.01 * (count > 2**16), abs=0)
