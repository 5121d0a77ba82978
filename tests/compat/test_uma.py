"""The original addressing beyond the recorded cases, against its formulas in Python's own integers."""

import random

import pytest
import torch

import hashweave as hw
from hashweave.schemes.hashing import as_int64
from tests.support import assert_matches_oracle

NUMBERS = [2038074743, *random.Random(0).sample(range(1, 2038074743), 50)]
SIGNATURE = [as_int64(random.Random(row).getrandbits(64)) for row in range(9)]
EXTREME_IDS = [0, 7, -1, 5 * 10**9, 2**63 - 1, -(2**63)]


def key(x, chunk_index):
    return as_int64(x * NUMBERS[3] + chunk_index * NUMBERS[2] + NUMBERS[1]) % NUMBERS[0]


def picked_bits(signature, chunk_index, bits, count):
    fields = [
        (NUMBERS[11 + 2 * k] * chunk_index + NUMBERS[12 + 2 * k]) % NUMBERS[0] % (64 // bits - 1)
        for k in range(count)
    ]
    return sum((signature >> field * bits) % 2**bits << k * bits for k, field in enumerate(fields))


def vectors(layer, ids, device):
    return layer(torch.tensor(ids, device=device)[:, None]).long().tolist()


def test_any_id_wraps_and_stays_in_bounds(device):
    memory = torch.arange(101.0, device=device)
    layer = hw.compat.uma_embedding_bag(memory, NUMBERS, 7, chunk=3, id_offset=12)
    expected = [[key(id_ + 12, j // 3) % 99 + j % 3 for j in range(7)] for id_ in EXTREME_IDS]
    assert vectors(layer, EXTREME_IDS, device) == expected


def test_signs_of_any_id(device):
    layer = hw.compat.uma_embedding_bag(None, NUMBERS, 5, chunk=2, id_offset=-3, static_sign=True).to(device)

    def sign(id_, j):
        word = (key(id_ - 3, j // 2) * 71371560971 + 46023704752) % 2**64 % 100000004987
        return 1 if word.bit_count() % 2 else -1

    assert vectors(layer, EXTREME_IDS, device) == [[sign(id_, j) for j in range(5)] for id_ in EXTREME_IDS]
    assert not list(layer.parameters())


@pytest.mark.parametrize(("bits", "count", "id_offset"), [(3, 19, 4), (32, 1, -1), (1, 20, 0)])
def test_signatures_with_an_id_offset(device, bits, count, id_offset):
    settings = {"signature": SIGNATURE, "key_bits": bits, "keys_to_use": count, "id_offset": id_offset}
    layer = hw.compat.uma_embedding_bag(torch.arange(101.0, device=device), NUMBERS, 7, chunk=3, **settings)
    expected = [
        [key(picked_bits(word, j // 3, bits, count), j // 3) % 99 + j % 3 for j in range(7)]
        for word in SIGNATURE
    ]
    assert vectors(layer, [row - id_offset for row in range(9)], device) == expected


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_gradients_that_the_original_lacks(device, mode):
    layer = hw.compat.uma_embedding_bag(torch.randn(101, device=device), NUMBERS, 7, chunk=3, mode=mode)
    assert_matches_oracle(layer, torch.randint(20, (30,)), torch.tensor([0, 0, 4, 19]))


@pytest.mark.parametrize("id_", [-5, 5])
def test_an_id_without_a_signature_is_refused(id_):
    layer = hw.compat.uma_embedding_bag(torch.zeros(9), NUMBERS, 4, signature=SIGNATURE, id_offset=4)
    for call in (layer, layer.addresses):
        with pytest.raises(IndexError, match=f"{id_} is not among the table's 9 ids, -4 to 4"):
            call(torch.tensor([[0, id_]]))


def test_a_parameter_is_shared_and_a_tensor_copied():
    shared = torch.nn.Parameter(torch.ones(9))
    plain = torch.ones(9)
    assert hw.compat.uma_embedding_bag(shared, NUMBERS, 4).memory.weight is shared
    hw.compat.uma_embedding_bag(plain, NUMBERS, 4).memory.weight.data.zero_()
    assert plain.all()


def test_the_state_dict_holds_the_addressing():
    settings = {"chunk": 2, "signature": SIGNATURE, "key_bits": 8, "keys_to_use": 3, "id_offset": 1}
    saved = hw.compat.uma_embedding_bag(torch.randn(50), NUMBERS, 4, **settings)
    state = saved.state_dict()
    header = [1, 4, 1, 4, 0, 2, 1, 0, 0x3FF0000000000000]
    assert state["_extra_state"].tolist() == [*header, 1, 8, 3, 51, *NUMBERS, 9, *SIGNATURE]
    loaded = hw.nn.HashedEmbeddingBag(hw.Memory(numel=50), 4)
    loaded.load_state_dict(state)
    with hw.backend("reference"):
        assert torch.equal(loaded.materialize(8), saved.materialize(8))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hashed_weight": None}, "None with static_sign=True"),
        ({"static_sign": True}, "None with static_sign=True"),
        ({"hashed_weight": torch.ones(3, 3)}, "one dimension"),
        ({"chunk": 10}, "smaller than one chunk"),
        ({"random_numbers": NUMBERS[:3]}, "4 random_numbers are needed"),
        ({"random_numbers": [0, 1, 2, 3]}, "the modulus"),
        ({"random_numbers": torch.rand(51)}, "random_numbers must be flat int64"),
        ({"key_bits": 8}, "signature is None"),
        ({"signature": SIGNATURE, "key_bits": 8}, "under 60"),
        ({"signature": SIGNATURE, "random_numbers": NUMBERS[:20]}, "27 random_numbers"),
    ],
)
def test_bad_arguments(change, cause):
    arguments = {"hashed_weight": torch.ones(9), "random_numbers": NUMBERS, "embedding_dim": 4}
    with pytest.raises((TypeError, ValueError), match=cause):
        hw.compat.uma_embedding_bag(**arguments | change)
