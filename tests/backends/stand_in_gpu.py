"""Triton's own launch path, on CPU tensors, with a driver and kernels that only record each launch."""

import itertools
import sys
from unittest import mock

import torch
import triton
from triton.compiler import CompiledKernel

import hashweave as hw
from hashweave import backends
from hashweave.backends.cuda import launcher
from hashweave.ops import lookup, repeats
from tests.backends.compile_for_gpu import AbsentGpu


class StandInGpu(AbsentGpu):
    device = -1  # a CPU tensor's
    stream = 0

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.stream


class Recorder(CompiledKernel):
    """One for each variant that Triton would compile."""

    def __init__(self, source, launches):
        self.src = source
        self.name = source.name
        self.launches = launches
        self.module = object()
        self.function = object()
        self.packed_metadata = object()

    def run(self, *arguments):
        self.launches.append(arguments)


def install():
    gpu = StandInGpu(90)
    launches = []
    kernels = backends.kernels_for("cuda")
    triton.runtime.driver.set_active(gpu)
    triton.compiler.compile = lambda source, **_: Recorder(source, launches)
    backends.kernels_for = lambda _: kernels
    return gpu, launches


def shifted(tensor, by):
    """A copy that starts `by` elements past an aligned address."""
    return tensor.new_empty(tensor.numel() + by)[by:].view(tensor.shape).copy_(tensor)


def run_lookups(device, times=1):
    """Yields the results of a lookup, and then of each change to it that may ask for another kernel."""
    changes = [
        {}, {"bags": 1}, {"bags": 16}, {"length": 1}, {"length": 70}, {"length": 700}, {"ids": torch.int32},
        {"offsets": torch.int32}, {"offsets": None}, {"weights": torch.float32}, {"weights": torch.float64},
        {"memory": torch.float64}, {"rows": 64}, {"grad_stride": 19},
        *({"shifts": name} for name in ("memory", "ids", "offsets", "grad")),
        {"weights": torch.float32, "shifts": "weights"},
    ]  # fmt: skip
    for is_hashed, change in itertools.product((True, False), changes):
        yield [_look_up(device, is_hashed, **change) for _ in range(times)][-1]


def _look_up(
    device, is_hashed, bags=3, length=2, rows=48, ids=torch.int64, offsets=torch.int64, weights=None,
    memory=torch.float32, grad_stride=16, shifts=None,
):  # fmt: skip
    torch.manual_seed(0)
    tensors = {
        "memory": torch.randn(rows, 16).to(memory),
        "ids": torch.randint(rows, (bags * length,) if offsets else (bags, length), dtype=ids),
        "offsets": offsets and torch.arange(bags, dtype=offsets) * length,
        "weights": weights and torch.randn(bags * length).to(weights),
        "grad": torch.randn(bags, grad_stride).to(memory),
    }
    table, *inputs, grad = (
        None if value is None else shifted(value.to(device), name == shifts)
        for name, value in tensors.items()
    )
    if is_hashed:
        scheme = hw.schemes.Robe(seed=1)
        output = hw.functional.embedding_bag(
            inputs[0], table.requires_grad_(), 16, *inputs[1:], scheme=scheme
        )
    else:
        layer = hw.nn.EmbeddingBag.from_pretrained(table, freeze=False, mode="sum")
        table = layer.weight
        output = layer(*inputs)
    return output, torch.autograd.grad(output, table, grad[:, :16])[0]


def _described(arguments):
    """Of a launch, all but the hooks and their metadata."""
    return [
        (value.dtype, value.shape, value.data_ptr() % 16) if isinstance(value, torch.Tensor) else value
        for value in arguments[:6] + arguments[9:]
    ]


def check_launches():
    gpu, launches = install()
    lookup.repeats_of = lambda *_: None

    def record():
        """Every launch, and how many of them went through Triton, which passes its hooks."""
        launches.clear()
        list(run_lookups("cpu"))
        return list(map(_described, launches)), sum(launch[7] is not None for launch in launches)

    def check(reused):
        with mock.patch.object(launcher, "_has_hooks", lambda _: True):
            expected, count = record()
        assert count == len(expected) > 0
        assert record()[0] == expected
        assert record() == (expected, 0 if reused else count)

    check(reused=True)
    gpu.stream = 5
    check(reused=True)
    for knobs, name, value in (
        (triton.knobs.runtime, "debug", True),
        (triton.knobs.compilation, "instrumentation_mode", "consan"),
        (sys.modules["hashweave.backends.cuda.gather"].gather_kernel, "debug", False),
    ):
        before = getattr(knobs, name)
        setattr(knobs, name, value)
        check(reused=True)
        setattr(knobs, name, before)
    for hooks in (triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook):
        hooks.add(print)
        check(reused=False)
        hooks.remove(print)
    gpu.device = 1
    check(reused=False)
    with mock.patch.object(torch.Tensor, "get_device", lambda _: 1), mock.patch("torch.cuda.device"):
        check(reused=True)


def check_repeats():
    """Calls that skip their checks make the launches of those that do not, on the tensors of their own."""
    gpu, launches = install()
    layers = {}

    def launch_of(layer, *inputs):
        output = layer(*inputs)
        constants = vars(layer).get("_constants")
        tensors = (*layer.parameters(), output, *inputs, constants)
        names = {
            tensor.data_ptr(): f"tensor {index}" for index, tensor in enumerate(tensors) if tensor is not None
        }
        arguments = launches[-1][:6] + launches[-1][9:]
        addresses = (value.data_ptr() if isinstance(value, torch.Tensor) else value for value in arguments)
        described = [names.get(value, value) if type(value) is int else value for value in addresses]
        is_repeat = not any(isinstance(value, torch.Tensor) for value in arguments)
        return [output.shape, output.dtype, *described], is_repeat

    def call(
        is_hashed, bags=3, count=6, ids=torch.int64, weighs=False, shift=0, dtype=torch.float32, mode="sum"
    ):
        key = (is_hashed, dtype, mode)
        if key not in layers:
            hashed = hw.nn.HashedEmbeddingBag(hw.Memory(numel=768, dtype=dtype), 16, mode=mode)
            layers[key] = hashed if is_hashed else hw.nn.EmbeddingBag(48, 16, mode=mode, dtype=dtype)
        inputs = (
            shifted(torch.zeros(count, dtype=ids), shift),
            torch.arange(bags),
            torch.ones(count) if weighs else None,
        )
        with mock.patch.object(lookup, "repeats_of", lambda *_: None):
            expected, _ = launch_of(layers[key], *inputs)
        found, is_repeat = launch_of(layers[key], *inputs)
        assert found == expected
        return is_repeat

    changes = [
        {"bags": 2}, {"count": 7}, {"ids": torch.int32}, {"weighs": True}, {"shift": 1},
        {"dtype": torch.float64}, {"mode": "mean"},
    ]  # fmt: skip
    for is_hashed, change, has_grad in itertools.product((True, False), changes, (True, False)):
        repeats._kept.cache_clear()
        with torch.set_grad_enabled(has_grad):
            assert [call(is_hashed) for _ in range(3)] == [False, False, True]
            gpu.stream += 1
            assert not call(is_hashed, **change)
            assert call(is_hashed)
            assert [call(is_hashed, **change) for _ in range(3)][-1] == ("shift" not in change)
    repeats._kept.cache_clear()
    assert [call(True) for _ in range(3)][-1]
    with torch.autocast("cpu"):
        assert not call(True)
    with torch.profiler.profile():
        assert not call(True)
    triton.knobs.compilation.instrumentation_mode = "consan"
    assert not call(True)
