import pytest
import torch

import hashweave as hw
from hashweave.schemes import RandomSigns
from hashweave.schemes.hashing import GOLDEN, SLOT_MULTIPLIER, mix, table_salt


def signs(dim, seed=0, **settings):
    return hw.nn.HashedEmbedding(None, dim, scheme=RandomSigns(seed=seed), **settings)


def test_the_documented_signs(device):
    def sign(id_, j):
        key = mix(id_ ^ table_salt(3, ""))
        pattern = (key ^ j // 8 * GOLDEN % 2**64) * SLOT_MULTIPLIER % 2**64 >> 56
        return -0.5 if pattern >> j % 8 & 1 else 0.5

    ids = [0, 1, -1, 2**63 - 1, -(2**63)]
    layer = signs(19, seed=3, scale=0.5).to(device)
    assert layer(torch.tensor(ids, device=device)).tolist() == [
        [sign(id_, j) for j in range(19)] for id_ in ids
    ]


def test_signs_are_balanced_and_uncorrelated():
    vectors = signs(128).materialize(40_000).double()
    assert len(vectors.unique(dim=0)) == 40_000
    noise = 5 / 40_000**0.5
    assert vectors.mean(0).abs().max() < noise
    assert (vectors.T @ vectors / 40_000 - torch.eye(128)).abs().max() < noise
    assert (vectors[1:] * vectors[:-1]).mean(0).abs().max() < noise


def test_nothing_is_stored_but_the_seed(real_device):
    saved = signs(19, seed=3)
    ids = torch.arange(5)
    assert saved.state_dict().keys() == {"_extra_state"}
    assert saved.get_extra_state().tolist() == [1, 3, 1, 19, 3, 8, 8, 0, 0x3FF0000000000000]
    with torch.device("meta"):
        loaded = signs(19)
    loaded.to_empty(device=real_device).bfloat16().load_state_dict(saved.state_dict())
    torch.testing.assert_close(loaded(ids.to(real_device)).cpu(), saved(ids).bfloat16(), rtol=0, atol=0)
    assert torch.equal(hw.functional.embedding(ids, None, 19, scheme=saved.scheme), saved(ids))


def test_per_sample_weights_still_learn(device):
    layer = hw.nn.HashedEmbeddingBag(None, 8, scheme=RandomSigns()).to(device)
    weights = torch.ones(1, 3, device=device, requires_grad=True)
    layer(torch.arange(3, device=device)[None], per_sample_weights=weights).sum().backward()
    assert torch.equal(weights.grad[0], layer.materialize(3).sum(1))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: hw.nn.HashedEmbedding(hw.Memory("1kB"), 8, scheme=RandomSigns()), "pass memory=None"),
        (lambda: hw.nn.HashedEmbedding(None, 8), "Robe reads one"),
        (lambda: signs(8, sparse=True), "sparse=False"),
        (lambda: signs(8).addresses(torch.arange(2)), "no addresses"),
        (
            lambda: signs(8).set_extra_state(hw.nn.HashedEmbedding(hw.Memory("1kB"), 8).get_extra_state()),
            "only one",
        ),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


def test_a_meta_layer_comes_to_life_by_assignment():
    with torch.device("meta"):
        loaded = signs(19)
    loaded.load_state_dict(signs(19, seed=3).state_dict(), assign=True)
    assert torch.equal(loaded.to("cpu").materialize(4), signs(19, seed=3).materialize(4))
