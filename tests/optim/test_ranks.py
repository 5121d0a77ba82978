"""`step_in_backward` in real processes, started by torchrun."""

import sys

import pytest

from tests.support import ROOT, torchrun

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torchrun is tested on Linux alone")


@pytest.mark.parametrize(
    ("ranks", "backend", "device"),
    [
        (2, "gloo", "cpu"),
        pytest.param(3, "gloo", "cpu", marks=pytest.mark.slow),
        pytest.param(1, "nccl", "cuda", marks=pytest.mark.gpu),
        pytest.param(3, "gloo", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_replicas_stay_identical_and_equal_one_process(ranks, backend, device):
    result = torchrun(ranks, ROOT / "tests/optim/ranks.py", backend, device)
    assert result.returncode == 0, result.stderr
