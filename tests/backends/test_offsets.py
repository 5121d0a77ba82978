"""Malformed offsets name their cause, and never lead out of bounds."""

import pytest
import torch

import hashweave as hw
from tests.support import run_python

MALFORMED = [
    ([0, 3, 1, 4], "must not decrease"),
    ([0, -(2**40), 2, 4], "must not decrease"),
    ([1, 2, 3, 4], "must start at 0"),
    ([-5, 2, 3, 4], "must start at 0"),
    ([0, 2, 3, 5], "must not pass the end"),
    ([0, 2, 3, 2**32 + 4], "must not pass the end"),
]


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("include_last_offset", [False, True])
@pytest.mark.parametrize(("offsets", "cause"), MALFORMED)
def test_cpu_raises(backend, include_last_offset, offsets, cause):
    layer = hw.nn.HashedEmbeddingBag(hw.Memory("1kB"), 8, include_last_offset=include_last_offset)
    with hw.backend(backend), pytest.raises(ValueError, match=cause):
        layer(torch.arange(4), torch.tensor(offsets))


@pytest.mark.gpu
@pytest.mark.parametrize(("offsets", "cause"), MALFORMED)
def test_gpu_fires_a_named_assert(offsets, cause):
    result = run_python(f"""
        import torch, hashweave as hw
        layer = hw.nn.HashedEmbeddingBag(hw.Memory("1kB", device="cuda"), 8)
        layer(torch.arange(4).cuda(), torch.tensor({offsets}).cuda())
        torch.cuda.synchronize()
    """)
    assert result.returncode != 0
    assert f"hashweave: offsets {cause}" in result.stdout + result.stderr


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_triton_stays_in_bounds_with_its_asserts_off(request, monkeypatch, triton_device, mode, in_order):
    """The ids lie between guards that would give another vector. compute-sanitizer watches the rest."""
    from hashweave.backends.cuda.gather import gather_kernel

    monkeypatch.setattr(gather_kernel, "debug", False, raising=False)
    if in_order:
        request.getfixturevalue("deterministic")
    layer = hw.nn.HashedEmbeddingBag(hw.Memory("4kB", device=triton_device), 8, mode=mode, padding_idx=-1)
    ids = torch.tensor([9] * 16 + [7] * 4 + [9] * 16, device=triton_device)[16:20]
    addresses_read = layer.addresses(ids[0])
    layer.memory.weight.data.fill_(torch.nan)[addresses_read] = 1
    for offsets, _ in MALFORMED:
        weights = torch.ones(4, device=triton_device, requires_grad=True) if mode == "sum" else None
        output = layer(ids, torch.tensor(offsets, device=triton_device), weights)
        output.sum().backward()
        assert output.isfinite().all()
        assert not layer.memory.weight.grad.index_fill(0, addresses_read, 0).any()
