"""The dense layers under autograd, autocast, torch.compile, torch.export and CUDA graphs."""

import copy
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import hashweave as hw
from hashweave.ops import matrix as operators
from tests.support import PeakBytes, assert_matches, capture, saved_for_backward


class Network(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        memory = hw.Memory("4kB", device=device)
        self.bottom = hw.nn.LinearReLU(5, 16, device=device)
        self.vectors = hw.nn.HashedLinear(memory, 16, 48)
        self.interaction = hw.nn.DotInteraction(pad_to=8)
        self.top = hw.nn.HashedLinear(memory, 24, 3, False)

    def forward(self, inputs):
        dense = self.bottom(inputs)
        pairs = self.interaction(dense, self.vectors(dense[:, None]).view(-1, 3, 16))
        return self.top(pairs) + self.top.materialize()[:, 0]


def results_of(module, inputs):
    output = module(inputs)
    parameters = sorted(module.parameters(), key=torch.numel)
    return output, *torch.autograd.grad(output.square().sum(), parameters)


def assert_same_results(results, network, inputs):
    with hw.backend("reference"):
        expected = results_of(copy.deepcopy(network).double(), inputs.double())
    for actual, wanted in zip(results, expected, strict=True):
        assert_matches(actual, wanted, roundings=3)


def test_opcheck(real_device):
    layer = hw.nn.HashedLinear(hw.Memory("4kB", width=4, device=real_device), 6, 7)
    inputs, grad = (torch.randn(7, width, device=real_device, requires_grad=True) for width in (6, 7))
    weight = layer.memory.weight
    shared = (layer._constants, *layer._matrix)
    torch.library.opcheck(operators.multiply, (inputs, weight, layer.bias, False, *shared))
    torch.library.opcheck(operators.expand, (weight, *shared))
    torch.library.opcheck(operators.fold_product, (grad, inputs, 1000, torch.float32, *shared))
    torch.library.opcheck(operators.fold, (inputs, 1000, *shared))


def test_first_and_second_derivatives(real_device, deterministic):
    memory = hw.Memory(numel=12, width=2, dtype=torch.float64, device=real_device)
    layer = hw.nn.HashedLinear(memory, 3, 4, scheme=hw.schemes.Tiles(2, 2, align=1))

    def twice(inputs, weight, bias):
        once = torch.func.functional_call(layer, {"memory.weight": weight, "bias": bias}, inputs)
        return torch.func.functional_call(layer, {"memory.weight": weight, "bias": bias}, once[:, :3])

    inputs = torch.randn(2, 3, dtype=torch.float64, device=real_device, requires_grad=True)
    assert torch.autograd.gradcheck(twice, (inputs, memory.weight, layer.bias))
    assert torch.autograd.gradgradcheck(twice, (inputs, memory.weight, layer.bias))
    assert torch.autograd.gradgradcheck(lambda _: layer.materialize().square(), memory.weight)


@pytest.mark.parametrize("grad_mode", [False, True])
def test_forward_mode_and_torch_func_are_refused_and_the_reference_has_them(grad_mode):
    layer = hw.nn.HashedLinear(hw.Memory("4kB"), 4, 4, False)
    inputs = torch.randn(2, 4)
    for call in (layer, lambda dense: hw.functional.dot_interaction(dense, inputs[:, None])):

        def with_duals(call=call):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(call(forward_ad.make_dual(inputs, inputs.clone()))).tangent

        for derivative in (with_duals, lambda call=call: torch.func.jvp(call, (inputs,), (inputs,))[1]):
            with torch.set_grad_enabled(grad_mode):
                with pytest.raises(NotImplementedError, match="reference"):
                    derivative()
                with hw.backend("reference"):
                    assert_matches(derivative(), call(inputs))


@pytest.mark.parametrize("batch", [3, 600])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype, batch):
    layer = hw.nn.HashedLinear(hw.Memory("4kB", device=device), 32, 20)
    inputs = torch.randn(batch, 32, device=device, requires_grad=True)
    with torch.autocast(device, dtype):
        output = layer(inputs)
    with hw.backend("reference"):
        expected = layer(inputs)
    assert output.dtype == dtype
    assert_matches(output, expected, roundings=3)
    grad = torch.randn_like(output)
    sources = [inputs, *layer.parameters()]
    pairs = torch.autograd.grad(output, sources, grad), torch.autograd.grad(expected, sources, grad.float())
    for actual, wanted in zip(*pairs, strict=True):
        assert actual.dtype == torch.float32
        assert_matches(actual.to(dtype), wanted, roundings=3)


def test_compile_with_changing_batches(real_device):
    torch.compiler.reset()
    network = Network(real_device)
    counter = CompileCounterWithBackend("inductor" if real_device == "cuda" else "aot_eager")
    compiled = torch.compile(network, fullgraph=True, backend=counter)
    for batch in (4, 9, 700, 2):
        inputs = torch.randn(batch, 5, device=real_device)
        assert_same_results(results_of(compiled, inputs), network, inputs)
    assert counter.frame_count == 2  # for the first size, then for any


@pytest.mark.parametrize(("backend", "strict"), [("auto", False), ("auto", True), ("reference", False)])
def test_export_keeps_gradients(real_device, backend, strict):
    network = Network(real_device)
    file = io.BytesIO()
    shapes = [{0: torch.export.Dim("batch", max=1000)}]
    with hw.backend(backend):
        program = torch.export.export(
            network, (torch.randn(4, 5, device=real_device),), dynamic_shapes=shapes, strict=strict
        )
    assert ("ops.hashweave" in program.graph_module.code) == (backend == "auto")
    torch.export.save(program, file)
    inputs = torch.randn(7, 5, device=real_device)
    assert_same_results(results_of(program.module(), inputs), network, inputs)
    assert_matches(torch.export.load(file).module()(inputs), network(inputs), roundings=3)


def test_meta_tensors_give_the_shape():
    output = Network("meta")(torch.zeros(7, 5, device="meta"))
    output.sum().backward()
    assert (output.shape, output.is_meta) == ((7, 3), True)


def test_results_can_be_changed_in_place(real_device):
    layer = hw.nn.HashedLinear(hw.Memory("4kB", device=real_device), 4, 4)
    for shape in ((2, 4), (2, 3, 4), (600, 4)):
        inputs = torch.randn(shape, device=real_device, requires_grad=True)
        assert_matches(
            *(torch.autograd.grad(relu(layer(inputs)).sum(), inputs)[0] for relu in (torch.relu_, torch.relu))
        )


@pytest.mark.parametrize("batch", [2, 600])
def test_the_matrix_is_never_kept_and_scratch_is_bounded(real_device, batch):
    """At the larger batch, a CPU would take too long over a larger matrix."""
    shape = (5000, 4000) if real_device == "cpu" else (300_000, 1000)
    layer = hw.nn.HashedLinear(hw.Memory("1MB", device=real_device), *shape)
    inputs = torch.randn(batch, shape[0], device=real_device, requires_grad=True)
    assert saved_for_backward(lambda: layer(inputs)) == {inputs.data_ptr(), layer.memory.weight.data_ptr()}
    grad = torch.randn(batch, shape[1], device=real_device)
    layer(inputs).backward(grad)  # the vendor's library takes its workspace
    inputs.grad = None
    with PeakBytes(real_device) as peak:
        layer(inputs).backward(grad)
    assert inputs.nbytes < peak.bytes < inputs.nbytes + grad.nbytes + 64e6


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [8, 700])
@pytest.mark.parametrize("in_order", [False, True])
def test_cuda_graph_on_a_side_stream(request, batch, in_order):
    if in_order:
        request.getfixturevalue("deterministic")
    network = Network("cuda")
    inputs = torch.randn(batch, 5, device="cuda")
    graph, captured = capture(lambda: results_of(network, inputs))
    inputs.normal_()
    graph.replay()
    assert_same_results(captured, network, inputs)


@pytest.mark.gpu
def test_tf32_is_used_only_when_allowed(monkeypatch):
    layer = hw.nn.HashedLinear(hw.Memory("1MB", device="cuda"), 8192, 256)
    inputs = torch.randn(16, 8192, device="cuda")
    expected = copy.deepcopy(layer).double()(inputs.double())
    assert_matches(layer(inputs), expected)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert 1e-5 < (layer(inputs) - expected).abs().max() / expected.abs().max() < 3e-3
