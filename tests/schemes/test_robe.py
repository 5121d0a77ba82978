"""The default hash: its frozen values, and its quality."""

import pytest
import torch

import hashweave as hw
from hashweave.backends.reference.addresses import locate, robe_code
from hashweave.schemes.hashing import as_int64, table_salt

WORD = 2**64
EXTREME_IDS = [0, 1, -1, 123456789, 2**40, -(2**63), 2**63 - 1]


def documented_mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % WORD
    return x ^ x >> 31


def documented_code(key, index, slots):
    word = (key ^ index * 0x9E3779B97F4A7C15 % WORD) * 0xD1342543DE82EF95 % WORD
    return word * 2 * slots >> 64


def documented_chunks(id_, seed, table, chunks, slots, align):
    """docs/formats.md in Python's own integers: each chunk's start, negated as (start + 1) * sign."""
    salt = documented_mix((seed + 0x9E3779B97F4A7C15) % WORD)
    for byte in table.encode():
        salt = documented_mix(((salt ^ byte) + 0x9E3779B97F4A7C15) % WORD)
    codes = [documented_code(documented_mix(id_ % WORD ^ salt), index, slots) for index in range(chunks)]
    return [(code // 2 * align + 1) * (-1) ** code for code in codes]


def counting_memory(numel, device="cpu"):
    memory = hw.Memory(numel=numel, device=device)
    memory.weight.data.copy_(torch.arange(1, numel + 1))
    return memory


# Saved models depend on these. They must never change.
PINNED = {
    0: [72649, -37577, 81521, 68633],
    1: [93381, 73833, 15277, -76921],
    -1: [95549, 73837, -67537, -58293],
    123456789: [18805, -65129, -82881, 20729],
    1099511627776: [24357, 89917, 36541, 54397],
    -9223372036854775808: [98237, -98725, -21209, -76681],
    9223372036854775807: [-36989, 5737, 27153, -30561],
}


def test_pinned_addresses(device):
    layer = hw.nn.HashedEmbedding(counting_memory(100_000, device), 16, scheme=hw.schemes.Robe(seed=7))
    ids = torch.tensor(list(PINNED), device=device)
    assert layer(ids)[:, ::4].tolist() == list(PINNED.values())
    assert torch.equal(layer.addresses(ids), layer(ids).abs().long() - 1)


def test_pinned_salts_and_default_seeds():
    assert [table_salt(0, ""), table_salt(-1, "user_id"), table_salt(2**32, "é")] == [
        -2152535657050944081,
        -8986625846650568261,
        7980430210729602353,
    ]
    memory = hw.Memory("1kB")
    assert [hw.nn.HashedEmbedding(memory, 4).scheme.seed for _ in range(2)] == [2**32, 2**32 + 1]


@pytest.mark.parametrize("length", [1, 2])  # single ids and bags take different paths on the CPU
def test_addresses_follow_the_documented_formula(device, length):
    scheme = hw.schemes.Robe(5, align=3, seed=-9)
    layer = hw.nn.HashedEmbeddingCollection(counting_memory(1001, device), {"f": "täble"}, 12, scheme=scheme)
    ids = torch.tensor(EXTREME_IDS, device=device)[:, None, None].expand(-1, 1, length)
    expected = [documented_chunks(id_, -9, "täble", 3, (1001 - 5) // 3 + 1, 3) for id_ in EXTREME_IDS]
    assert (layer(ids)[:, 0, ::5] / length).tolist() == expected


@pytest.mark.parametrize("slots", [1, 2**31 - 1, 2**31, 2**32 + 5, 2**45 + 12345])
def test_reference_draw_is_exact_for_any_memory(slots):
    keys = torch.randint(-(2**63), 2**63 - 1, (200,))
    expected = [documented_code(key % WORD, 3, slots) for key in keys.tolist()]
    assert robe_code(keys, torch.tensor(3), None, slots).tolist() == expected


@pytest.mark.parametrize("shift", [0, 41])
def test_a_million_ids_get_distinct_vectors(real_device, shift):
    layer = hw.nn.HashedEmbedding(counting_memory(100_000, real_device), 16)
    starts = layer(torch.arange(1_000_000, device=real_device) << shift)[:, ::4].long()
    # A start is 1 more than a multiple of 4, so it and its sign fit in 16 bits.
    packed = ((starts.abs() // 4 * 2 + (starts < 0)) << torch.arange(0, 64, 16, device=real_device)).sum(1)
    assert len(packed.unique()) >= 999_900


@pytest.mark.parametrize("step", [1, 2**32, as_int64(0x9E3779B97F4A7C15)])
def test_chunks_and_tables_are_pairwise_independent(step):
    layer = hw.nn.HashedEmbeddingCollection(hw.Memory(numel=8), ["a", "b"], 8, scheme=hw.schemes.Robe(1))
    ids = (torch.arange(25_600) * step)[:, None].expand(-1, 2)
    addresses, signs = locate(ids, torch.arange(2), layer._constants, layer._lookup, 8)
    codes = (2 * addresses + (signs < 0)).flatten(1)
    for left, right in torch.combinations(torch.arange(16)).tolist():
        counts = torch.bincount(16 * codes[:, left] + codes[:, right], minlength=256)
        assert ((counts - 100) ** 2 / 100).sum() < 370  # chi-square on 255 degrees of freedom: 5 deviations


@pytest.mark.parametrize(("dim", "chunk"), [(1, 4), (16, 4), (17, 8), (64, 16), (100, 32), (768, 256)])
def test_default_chunk(dim, chunk):
    scheme = hw.nn.HashedEmbedding(hw.Memory("4kB"), dim).scheme
    assert (scheme.chunk, scheme.align) == (chunk, chunk)


@pytest.mark.parametrize(
    "settings",
    [{"chunk": 0}, {"chunk": 2.5}, {"align": -4}, {"seed": 2**63}, {"seed": "1"}, {"signed": "no"}],
)
def test_bad_settings_are_named(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        hw.schemes.Robe(**settings)
