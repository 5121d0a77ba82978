"""A kernel that is launched again is the one that Triton would have chosen."""

import pytest
import torch

import hashweave as hw
from tests.support import assert_matches, run_python, skip_unless_launches_are_reused


@pytest.mark.parametrize("check", ["check_launches", "check_repeats"])
def test_reused_kernels_get_the_launches_that_triton_would_make(check):
    skip_unless_launches_are_reused()
    code = f"from tests.backends.stand_in_gpu import {check}; {check}()"
    result = run_python(code, TRITON_INTERPRET=None)
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
def test_reused_kernels_follow_dtypes_alignment_and_streams():
    from tests.backends.stand_in_gpu import run_lookups

    with hw.backend("reference"):
        expected = list(run_lookups("cpu"))
    for stream in (None, None, torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            for results, oracle in zip(run_lookups("cuda", times=5), expected, strict=True):
                for actual, wanted in zip(results, oracle, strict=True):
                    assert_matches(actual, wanted, roundings=4)


@pytest.mark.gpu
def test_a_reused_kernel_runs_on_the_stream_that_is_captured():
    layer = hw.nn.HashedEmbeddingBag(hw.Memory("4kB", device="cuda"), 16)
    ids = torch.arange(6, device="cuda").view(3, 2)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        for _ in range(3):
            layer(ids + 1)
        with torch.cuda.graph(graph):
            captured = layer(ids)
        ids += 7
        graph.replay()
        with hw.backend("reference"):
            assert torch.equal(captured, layer(ids))
