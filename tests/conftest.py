import gc
import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import hashweave as hw
from hashweave import backends
from hashweave.ops import repeats
from tests.interpreter import amend_interpreter
from tests.support import BACKENDS

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

gc.set_threshold(100_000)  # compilers make millions of objects, and each full collection walks all of torch

settings.register_profile(
    "quick",
    max_examples=10,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also the tests and cases that are marked slow")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not (HAS_GPU or config.getoption("--all")):
            item.add_marker(pytest.mark.skip(reason="runs with --all"))
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_remembered_calls():
    """They would outlive a test's choice of backend."""
    repeats._kept.cache_clear()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def triton_device(monkeypatch):
    """The GPU, or without one the CPU, with its tensors sent through Triton's interpreter."""
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    kernels = backends.kernels_for("cuda")
    assert kernels is not backends.reference
    if HAS_GPU:
        return "cuda"
    amend_interpreter()
    monkeypatch.setattr(backends, "kernels_for", lambda _: kernels)
    monkeypatch.setattr(kernels.entries, "GROUP", 32)  # the interpreter sorts an element at a time
    return "cpu"


@pytest.fixture(params=BACKENDS)
def device(request):
    """Runs a test on each backend. It must put its tensors on the device given."""
    if request.param == "triton":
        yield request.getfixturevalue("triton_device")
        return
    assert backends.kernels_for("cpu") is not backends.reference
    with hw.backend("reference" if request.param == "reference" else "auto"):
        yield "cpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def real_device(request):
    """Each device, on the kernels that users get there."""
    return request.param
