"""Calls that are like earlier ones skip most checks, and must still follow all that can change."""

import itertools

import pytest
import torch

import hashweave as hw
from hashweave.ops import lookup
from tests.support import assert_matches, skip_unless_launches_are_reused


def bag_layers(device, **settings):
    hashed = hw.nn.HashedEmbeddingBag(hw.Memory(numel=800, device=device), 16, **settings)
    return hashed, hw.nn.EmbeddingBag(50, 16, **{"mode": "sum"} | settings, device=device)


def assert_follows_the_reference(layer, *inputs):
    (weight,) = layer.parameters()
    output = layer(*inputs)
    with hw.backend("reference"):
        expected = layer(*inputs)
    assert (output.shape, output.dtype) == (expected.shape, expected.dtype)
    grad = torch.randn_like(output)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result, weight, grad) for result in (output, expected)))


@pytest.mark.parametrize("settings", [{}, {"mode": "mean", "padding_idx": 3, "include_last_offset": True}])
def test_repeats_read_the_values_of_their_own_call(real_device, settings, monkeypatch):
    if real_device == "cuda":
        skip_unless_launches_are_reused()
    checked = []
    route_for = lookup.route_for
    monkeypatch.setattr(
        lookup, "route_for", lambda *tensors: checked.append(tensors[0]) or route_for(*tensors)
    )
    for layer in bag_layers(real_device, **settings):
        (weight,) = layer.parameters()
        for _ in range(8):
            weight.data = torch.randn_like(weight)
            offsets = torch.cat([torch.zeros(1).long(), torch.randint(10, (3,)).sort().values])
            assert_follows_the_reference(
                layer, torch.randint(50, (9,)).to(real_device), offsets.to(real_device)
            )
        assert sum(argument is weight for argument in checked) == 2


def test_a_call_of_another_kind_is_no_repeat(real_device):
    ids = torch.randint(50, (24,), device=real_device)
    offsets = torch.tensor([0, 4, 4, 9], device=real_device)
    usual = ids[:12], offsets
    others = [
        (ids[::2], offsets), (ids[1:13], offsets), (ids[:12].int(), offsets), (ids[:12], offsets.int()),
        (ids[:12], offsets[:3]), (ids[:12].view(3, 4),), (ids[:12].view(4, 3),), (ids[:12].view(4, 3).T,),
        (torch._neg_view(-ids[:12]), offsets), (*usual, torch.rand(12, device=real_device)),
    ]  # fmt: skip
    for layer, other in itertools.product(bag_layers(real_device), others):
        for inputs in (usual, other, other, usual):
            for _ in range(3):
                assert_follows_the_reference(layer, *inputs)


def test_repeats_follow_a_new_scheme_and_autocast(real_device):
    layer = bag_layers(real_device)[0]
    ids = torch.randint(50, (3, 4), device=real_device)
    other = hw.nn.HashedEmbeddingBag(
        hw.Memory(numel=800, device=real_device), 16, scheme=hw.schemes.Robe(seed=5)
    )
    for _ in range(3):
        layer(ids)
    layer.load_state_dict(other.state_dict())
    with hw.backend("reference"):
        expected = other.double()(ids)
    assert_matches(layer(ids), expected, roundings=4)
    with torch.autocast(real_device, torch.bfloat16):
        assert layer(ids).dtype == torch.bfloat16


def test_repeats_still_refuse_bad_values():
    layer = bag_layers("cpu")[1]
    ids = torch.arange(6)
    offsets = torch.tensor([0, 2, 4])
    for _ in range(3):
        layer(ids, offsets)
    with pytest.raises(IndexError, match="50"):
        layer(ids * 10, offsets)
    with pytest.raises((ValueError, IndexError), match="offsets"):
        layer(ids, offsets * 2)
    with pytest.raises(TypeError, match="int32 or int64"):
        layer(ids.float(), offsets)
