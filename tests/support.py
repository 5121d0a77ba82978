import copy
import itertools
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import hashweave as hw

ROOT = Path(__file__).resolve().parent.parent
BACKENDS = ["reference", "numba", "triton"]

# Relative to the largest expected value. A 16-bit result is rounded once, and the interpreter truncates.
TOLERANCES = {torch.float64: 1e-13, torch.float32: 3e-6, torch.bfloat16: 2**-7, torch.float16: 2**-10}


def grid(*, quick, **axes):
    """Parametrize a test over every combination of the axes' values, and mark as slow all but the quick ones.

    Each row of `quick` has an entry for each axis: a value, or a list of values to be combined with the rest
    of the row. Every value must be quick in some row. An axis named `device` takes names from BACKENDS.
    """
    axes = {name: list(values) for name, values in axes.items()}
    chosen = set()
    for row in quick:
        entries = [entry if isinstance(entry, list) else [entry] for entry in row]
        places = [map(values.index, entry) for values, entry in zip(axes.values(), entries, strict=True)]
        chosen.update(itertools.product(*places))
    for axis, (name, values) in enumerate(axes.items()):
        missed = set(range(len(values))) - {combination[axis] for combination in chosen}
        assert not missed, f"no quick case has {name} = {[values[place] for place in missed]}"
    cases = []
    for combination in itertools.product(*(range(len(values)) for values in axes.values())):
        case = [values[place] for values, place in zip(axes.values(), combination, strict=True)]
        marks = () if combination in chosen else pytest.mark.slow
        label = "-".join(getattr(value, "__name__", None) or str(value) for value in case)
        cases.append(pytest.param(*case, marks=marks, id=label))
    return pytest.mark.parametrize(list(axes), cases, indirect=["device"] if "device" in axes else False)


def assert_matches(actual, expected, roundings=1):
    largest = float(expected.detach().abs().max()) if expected.numel() else 0.0
    actual = actual.to_dense() if actual.is_sparse else actual
    tolerance = TOLERANCES[actual.dtype] * largest * roundings
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), rtol=0, atol=tolerance)


def saved_for_backward(call):
    """The addresses of the floats that autograd keeps during the call."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        call()
    return {tensor.data_ptr() for tensor in saved if tensor.is_floating_point()}


class PeakBytes:
    """The most that torch allocates inside the block, beyond what it held before."""

    def __init__(self, device):
        self._profile = (
            None
            if device == "cuda"
            else torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
        )

    def __enter__(self):
        if self._profile is None:
            torch.cuda.reset_peak_memory_stats()
            self._before = torch.cuda.memory_allocated()
        else:
            self._profile.start()
        return self

    def __exit__(self, *_):
        if self._profile is None:
            self.bytes = torch.cuda.max_memory_allocated() - self._before
            return
        self._profile.stop()
        events = sorted(self._profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        self.bytes = max(
            itertools.accumulate(
                (event.nbytes() for event in events if event.name() == "[memory]"), initial=0
            )
        )


def warm_up(call):
    """Run `call` once on a new side stream, as torch asks before a capture, and return that stream."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    torch.cuda.synchronize()
    return side


def capture(call):
    """Run `call` once and then capture it, which fails at any wait. Return the CUDA graph and its result."""
    side = warm_up(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        result = call()
    return graph, result


def is_interpreted(device):
    """Triton's interpreter is serving this device, and takes milliseconds for each step of a loop."""
    return device == "cpu" and hw.backends.kernels_for("cpu").__name__.endswith("cuda")


def moved(tensor, device):
    return None if tensor is None else tensor.to(device)


def assert_matches_oracle(layer, ids, offsets=None, weights=None):
    """The output and both gradients equal those that autograd finds for the reference, in float64."""
    device = layer.memory.weight.device
    oracle = copy.deepcopy(layer).to("cpu", torch.float64)
    oracle._lookup = oracle._lookup._replace(sparse=False)
    actual_weights = None
    oracle_weights = None
    if weights is not None:
        actual_weights = weights.detach().to(device).requires_grad_()
        oracle_weights = weights.detach().double().requires_grad_()
    output = layer(ids.to(device), moved(offsets, device), actual_weights)
    with hw.backend("reference"):
        expected = oracle(ids, offsets, oracle_weights)
    assert output.dtype == layer.memory.weight.dtype
    assert_matches(output, expected)

    grad = torch.randn(output.shape).to(output.dtype)
    layer.zero_grad()
    oracle.zero_grad()
    output.backward(grad.to(device))
    expected.backward(grad.double())
    assert layer.memory.weight.grad.is_sparse == layer.sparse
    assert_matches(layer.memory.weight.grad, oracle.memory.weight.grad)
    if weights is not None:
        assert_matches(actual_weights.grad, oracle_weights.grad)


def run_python(code, *arguments, **environment):
    """Runs code in a new process. A variable set to None is removed."""
    path = os.pathsep.join([str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"PYTHONPATH": path} | environment
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={name: value for name, value in variables.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=600,
    )


def torchrun(count, *arguments):
    launcher = "from torch.distributed.run import main; main()"
    flags = [
        "--nproc-per-node",
        count,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    return run_python(
        launcher, *flags, *arguments, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"
    )


def exit_rank():
    """Ends a rank's script at once. gloo's threads, which a DDP or a mesh keeps, can abort Python's exit."""
    torch.distributed.barrier()
    sys.stderr.flush()
    os._exit(0)


class Jagged:
    """Stands in for TorchRec's KeyedJaggedTensor. `bags` maps each key to a list of bags."""

    def __init__(self, bags, device="cpu", weights=None):
        self._keys = list(bags)
        self._weights = weights
        flat = [bag for key in bags for bag in bags[key]]
        self._values = torch.tensor([id_ for bag in flat for id_ in bag], dtype=torch.int64, device=device)
        self._offsets = torch.tensor([0, *map(len, flat)], device=device).cumsum(0)

    def keys(self):
        return self._keys

    def values(self):
        return self._values

    def offsets(self):
        return self._offsets

    def weights_or_none(self):
        return self._weights


def table(name, dim, pooling="sum", features=()):
    """Stands in for TorchRec's EmbeddingBagConfig."""
    return SimpleNamespace(name=name, embedding_dim=dim, pooling=pooling, feature_names=list(features))


def fit(transform, *numbers):
    list(transform.fitting(SimpleNamespace(numbers=part) for part in numbers))


def run_examples(page):
    """Returns the names that they leave."""
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    names = {}
    assert examples
    for example in examples:
        exec(example, names)
    return names


def skip_unless_launches_are_reused():
    if not pytest.importorskip("hashweave.backends.cuda.launcher").IS_KNOWN_RELEASE:
        pytest.skip("this release of Triton makes every launch itself")
