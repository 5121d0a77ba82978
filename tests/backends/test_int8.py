"""Gathers from a memory in 8 bits, against the reference on the same weights in float64."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hashweave as hw
from hashweave.models.precision import from_int8, to_int8
from hashweave.nn.frozen import FrozenIndexLinear, FrozenMemory


def blocks_of_many_sizes(count):
    return to_int8(
        torch.randn(count) * 4.0 ** torch.randint(-3, 4, (count // 64 + 1,)).repeat_interleave(64)[:count]
    )


def assert_same_vectors(layer, device, *inputs):
    stored = blocks_of_many_sizes(layer.memory.weight.numel())
    exact = copy.deepcopy(layer).double()
    exact.memory.weight.data = from_int8(stored).double()
    with hw.backend("reference"):
        expected = exact(*inputs).detach()
    layer.memory = FrozenMemory(stored, len(exact.memory.weight))
    found = layer.to(device)(*(each.to(device) for each in inputs))
    assert found.dtype == torch.float32
    limit = 1e-6 * float(expected.abs().max()) if expected.numel() else 0
    torch.testing.assert_close(found.cpu().double(), expected, rtol=1e-5, atol=limit)


@pytest.mark.parametrize(("dim", "chunk", "align"), [(16, 16, 16), (21, 7, 1), (130, 96, 32)])
@pytest.mark.parametrize("numel", [193, 4096])
def test_chunks_within_a_block_and_across_several(device, dim, chunk, align, numel):
    scheme = hw.schemes.Robe(chunk, align=align)
    for rows in (0, 5):
        layer = hw.nn.HashedEmbeddingCollection(hw.Memory(numel=numel), ["a", "b", "c"], dim, scheme=scheme)
        assert_same_vectors(layer, device, torch.randint(-(2**63), 2**63 - 1, (rows, 3)))


@given(lengths=st.lists(st.sampled_from([0, 1, 3, 700]), min_size=1, max_size=4))
def test_ragged_bags(device, lengths):
    layer = hw.nn.HashedEmbeddingBag(hw.Memory(numel=1000), 16, mode="mean", scheme=hw.schemes.Robe(8))
    assert_same_vectors(
        layer, device, torch.randint(99, (sum(lengths),)), torch.tensor([0, *lengths[:-1]]).cumsum(0)
    )


def test_codes_of_several_stages(device):
    model = torch.nn.Sequential(torch.nn.Embedding(400, 12))
    hw.quantize(model, 8000)
    assert_same_vectors(model[0], device, torch.arange(0, 400, 7))


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_linear_models_table(device, outputs):
    stored = blocks_of_many_sizes(150 * outputs)
    keys = torch.arange(150)
    values = torch.randn(150)
    layer = FrozenIndexLinear(stored, 150, torch.nn.Parameter(torch.ones(outputs))).to(device)
    found = layer(keys.to(device), values.to(device), torch.arange(0, 150, 3, device=device))
    expected = (from_int8(stored).double().view(150, -1) * values[:, None]).view(50, 3, -1).sum(1) + 1
    torch.testing.assert_close(found.cpu().double(), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("numel", [2**31 - 64, 2**31 + 2**20])
def test_exponents_beyond_32_bit_addresses(real_device, numel):
    layer = hw.nn.HashedEmbedding(hw.Memory(numel=1024), 16, scheme=hw.schemes.Robe(16))
    stored = torch.empty(numel + numel // 64, dtype=torch.int8, device=real_device).random_(-9, 9)
    layer.to(real_device).memory = FrozenMemory(stored, numel)
    ids = torch.arange(20_000, device=real_device)
    with hw.backend("reference"):
        expected = layer(ids)
    torch.testing.assert_close(layer(ids), expected)
