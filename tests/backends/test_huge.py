"""Tensors of more than 2^31 elements, where 32-bit indices would wrap."""

import os

import pytest
import torch

import hashweave as hw
from tests.support import assert_matches

HUGE = 2**31 + 2**27


@pytest.fixture
def roomy_device(real_device):
    on_gpu = real_device == "cuda"
    free_bytes = (
        torch.cuda.mem_get_info()[0] if on_gpu else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    )
    if free_bytes < 20e9:
        pytest.skip("needs 20 GB")
    yield real_device
    torch.cuda.empty_cache()


@pytest.mark.parametrize("sparse", [False, True])
def test_huge_memory(roomy_device, sparse):
    memory = hw.Memory(numel=HUGE, width=4, device="meta").to_empty(device=roomy_device)
    layer = hw.nn.HashedEmbedding(memory, 16, scheme=hw.schemes.Robe(signed=False), sparse=sparse)
    ids = torch.arange(300, device=roomy_device)
    addresses = layer.addresses(ids)
    assert addresses.max() > 2**31
    assert len(addresses.unique()) == addresses.numel()
    values, grad = torch.randn(2, 300, 16, device=roomy_device)
    memory.weight.data.view(-1)[addresses] = values

    output = layer(ids)
    output.backward(grad)
    assert torch.equal(output, values)
    if sparse:
        summed = memory.weight.grad.coalesce()
        ranks = torch.searchsorted(summed.indices()[0], addresses // 4)
        assert torch.equal(summed.values()[ranks, addresses % 4], grad)
    else:
        assert torch.equal(memory.weight.grad.view(-1)[addresses], grad)
        assert memory.weight.grad.count_nonzero() == grad.numel()


@pytest.mark.parametrize(("batch", "in_order"), [(2, False), (600, False), (2, True)])
def test_linear_on_a_huge_memory(request, roomy_device, batch, in_order):
    if roomy_device == "cpu" and (batch, in_order) != (2, False):
        pytest.skip("a CPU has one way to the memory's gradient, and it is slow to clear")
    if in_order:
        request.getfixturevalue("deterministic")
    memory = hw.Memory(numel=HUGE, device="meta").to_empty(device=roomy_device)
    layer = hw.nn.HashedLinear(
        memory, 256, 128, False, scheme=hw.schemes.Tiles(16, 16, signed=False), scale=1
    )
    addresses = layer.addresses()
    dense = torch.randn(128, 256, device=roomy_device)
    assert addresses.max() > 2**31
    memory.weight.data[addresses] = dense
    inputs, grad = (torch.randn(batch, width, device=roomy_device) for width in (256, 128))
    output = layer(inputs.requires_grad_())
    output.backward(grad)
    assert torch.equal(layer.materialize(), dense)
    assert_matches(output, inputs @ dense.T)
    assert_matches(inputs.grad, grad @ dense)
    assert_matches(memory.weight.grad[addresses], grad.T @ inputs)


@pytest.mark.gpu
def test_huge_dense_layers():
    like = {"device": "cuda", "dtype": torch.bfloat16}
    hashed = hw.nn.HashedLinear(hw.Memory("1MB", **like), 2**15, HUGE // 2**15, False)
    unit = torch.nn.functional.one_hot(torch.tensor(2**15 - 1), 2**15).to(**like)
    assert_matches(hashed(unit), hashed.materialize()[:, -1], roundings=2)
    for layer, shapes in (
        (hw.nn.DotInteraction(), [(128,), (16, 128)]),
        (hw.nn.LinearReLU(2048, 2048, **like), [(2048,)]),
    ):
        inputs = [torch.randn(HUGE // 2048, *shape, **like, requires_grad=True) for shape in shapes]
        output = layer(*inputs)
        tail = layer(*(tensor[-3:] for tensor in inputs))
        assert_matches(output[-3:], tail)
        grad = torch.randn_like(output)
        actual = torch.autograd.grad(output, inputs[-1], grad)[0][-3:]
        assert_matches(actual, torch.autograd.grad(tail, inputs[-1], grad[-3:])[0][-3:])


@pytest.mark.slow
@pytest.mark.parametrize("in_order", [False, True])
def test_huge_output(request, roomy_device, in_order):
    if in_order:
        request.getfixturevalue("deterministic")
    layer = hw.nn.HashedEmbedding(hw.Memory(numel=2**16, dtype=torch.bfloat16, device=roomy_device), 1024)
    ids = torch.arange(HUGE // 1024, device=roomy_device)
    output = layer(ids)
    tail = layer(ids[-3:])
    assert torch.equal(output[-3:], tail)

    grad = output.detach().zero_()
    grad[-3:] = torch.randint(-4, 5, tail.shape, device=roomy_device)
    (actual,) = torch.autograd.grad(output, layer.memory.weight, grad)
    assert actual.any()
    assert torch.equal(actual, torch.autograd.grad(tail, layer.memory.weight, grad[-3:].clone())[0])


@pytest.mark.parametrize("sparse", [pytest.param(False, marks=pytest.mark.slow), True])
def test_huge_table_and_its_step(roomy_device, sparse):
    rows = HUGE // 256
    table = torch.zeros(rows, 256, dtype=torch.bfloat16, device=roomy_device)
    table[-1] = 1
    table[1] = 1 / 64
    layer = hw.nn.Embedding.from_pretrained(table, freeze=False, max_norm=8, sparse=sparse)
    output = layer(torch.tensor([rows - 1, 1, rows - 1], device=roomy_device))
    assert output[:, -1].tolist() == [0.5, 1 / 64, 0.5]
    output.sum().backward()
    hw.optim.SGD(layer.parameters(), lr=1).step()
    assert (table[-1, -1], table[1, 0]) == (-1.5, -63 / 64)
    assert sum(int(part.count_nonzero()) for part in table.split(2**18)) == 2 * 256
