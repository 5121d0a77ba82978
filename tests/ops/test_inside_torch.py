"""The operators under autograd, torch.compile, torch.export, autocast and CUDA graphs."""

import copy
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import hashweave as hw
from hashweave.ops import lookup as operators
from hashweave.ops.prepare import table_bags
from tests.support import Jagged, assert_matches, capture

MODES = ["sum", "mean", "max"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def make_bag(device, mode="sum", dtype=None, **settings):
    memory = hw.Memory(numel=240, width=4, dtype=dtype, device=device)
    return hw.nn.HashedEmbeddingBag(memory, 6, mode=mode, padding_idx=0, **settings)


def make_inputs(layer, id_count=11, bag_count=4):
    weight = layer.memory.weight
    offsets = torch.randint(id_count, (bag_count,), device=weight.device).sort().values
    offsets[0] = 0
    inputs = [torch.randint(9, (id_count,), device=weight.device), offsets]
    if layer.mode == "sum":
        inputs.append(torch.randn(id_count, dtype=weight.dtype, device=weight.device, requires_grad=True))
    return tuple(inputs)


def results_of(module, inputs):
    output = module(*inputs)
    leaves = [*module.parameters(), *inputs[2:]]
    return output, *torch.autograd.grad(output.square().sum(), leaves)


def assert_same_results(module, layer, inputs):
    for actual, expected in zip(results_of(module, inputs), results_of(layer, inputs), strict=True):
        assert_matches(actual, expected.to_dense())


@pytest.mark.parametrize("mode", MODES)
def test_opcheck(real_device, mode):
    layer = make_bag(real_device, mode)
    ids, offsets, weights = (*make_inputs(layer), None)[:3]
    weight = layer.memory.weight
    bags = table_bags(ids, offsets, weights, layer._constants)
    torch.library.opcheck(operators.gather, (weight, torch.float32, *bags, *layer._lookup))

    shared = (*bags._replace(weights=None), *layer._lookup)
    grad, winners = operators.gather(weight.detach(), torch.float32, *shared)
    torch.library.opcheck(operators.scatter, (grad, winners, 240, torch.float32, *shared))
    torch.library.opcheck(operators.scatter_sparse, (grad, winners, 240, torch.float32, *shared))
    if mode == "sum":
        torch.library.opcheck(operators.weights_gradient, (grad, weight.detach(), *shared))


@pytest.mark.parametrize("mode", MODES)
def test_gradcheck(real_device, deterministic, mode):
    layer = make_bag(real_device, mode, torch.float64)
    ids, offsets, *weights = make_inputs(layer)

    def pool(memory, *weights):
        return hw.functional.embedding_bag(
            ids, memory, 6, offsets, *weights, scheme=layer.scheme, mode=mode, scale=0.3
        )

    assert torch.autograd.gradcheck(pool, (layer.memory.weight, *weights))


def test_second_derivative_is_refused_and_the_reference_has_one():
    layer = make_bag("cpu")
    ids, offsets, weights = make_inputs(layer)

    def penalise():
        (grad,) = torch.autograd.grad(layer(ids, offsets, weights).sum(), weights, create_graph=True)
        grad.square().sum().backward()

    with pytest.raises(NotImplementedError, match="second derivative"):
        penalise()
    with hw.backend("reference"):
        penalise()
    assert layer.memory.weight.grad.any()


@pytest.mark.parametrize(
    ("mode", "compiler"), [("sum", "inductor"), ("mean", "aot_eager"), ("max", "aot_eager")]
)
def test_compile_with_changing_counts(real_device, mode, compiler):
    layer = make_bag(real_device, mode)
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for id_count, bag_count in [(11, 4), (17, 5), (40, 9), (23, 3), (100, 16)]:
        assert_same_results(compiled, layer, make_inputs(layer, id_count, bag_count))
    assert counter.frame_count == 2  # for the first sizes, then for any


@pytest.mark.parametrize("dynamic", [None, True])
def test_compile_every_way_of_calling(real_device, dynamic):
    memory = hw.Memory("4kB", device=real_device)
    collection = hw.nn.HashedEmbeddingCollection(memory, ["a", "b"], 8)
    embedding = hw.nn.HashedEmbedding(memory, 8)

    def model(ids, jagged):
        scheme = hw.schemes.Robe(seed=5)
        pooled = hw.functional.embedding_bag(ids, memory, 8, scheme=scheme)[:, None]
        ragged = collection(ids.flatten(), torch.arange(ids.numel() + 1, device=ids.device))
        single = hw.functional.embedding(ids, memory, 8, scheme=scheme, scale=0.5)
        return collection(ids) + collection(jagged) + embedding(ids) + pooled + ragged + single

    inputs = (
        torch.randint(99, (2, 2), device=real_device),
        Jagged({"b": [[1], []], "a": [[2, 3], [4]]}, real_device),
    )
    assert_matches(
        torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")(*inputs), model(*inputs)
    )


def test_compile_a_function_with_its_settings_as_arguments():
    compiled = torch.compile(hw.functional.embedding_bag, fullgraph=True, dynamic=True, backend="aot_eager")
    for seed, dim in [(3, 8), (4, 8), (5, 12)]:
        arguments = (torch.randint(99, (5, 2)), torch.randn(200), dim)
        scheme = hw.schemes.Robe(seed=seed)
        assert_matches(
            compiled(*arguments, scheme=scheme), hw.functional.embedding_bag(*arguments, scheme=scheme)
        )


@pytest.mark.parametrize("grad_mode", [False, True])
def test_forward_mode_and_torch_func_are_refused_and_the_reference_has_them(grad_mode):
    layer = make_bag("cpu")
    ids, offsets, weights = make_inputs(layer)
    tangent = torch.randn_like(weights)

    def with_func():
        return torch.func.jvp(lambda weights: layer(ids, offsets, weights), (weights,), (tangent,))[1]

    def with_duals():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(ids, offsets, forward_ad.make_dual(weights, tangent))).tangent

    for derivative in (with_func, with_duals):
        with torch.set_grad_enabled(grad_mode):
            with pytest.raises(NotImplementedError, match="reference"):
                derivative()
            with hw.backend("reference"):
                assert_matches(derivative(), layer(ids, offsets, tangent))


def test_fake_tensors_do_not_reach_later_calls():
    arguments = (torch.arange(3), torch.randn(64), 4)
    scheme = hw.schemes.Robe(seed=78)
    with FakeTensorMode(allow_non_fake_inputs=True):
        hw.functional.embedding(*arguments, scheme=scheme)
    assert type(hw.functional.embedding(*arguments, scheme=scheme)) is torch.Tensor


def test_an_exported_program_checks_its_inputs():
    layer = make_bag("cpu", "mean")
    ids, offsets = make_inputs(layer)
    exported = torch.export.export(layer, (ids, offsets)).module()
    with pytest.raises(TypeError, match="ids must be int32 or int64"):
        exported(ids.float(), offsets)
    exported.memory.weight = torch.nn.Parameter(torch.ones(2))
    with pytest.raises(ValueError, match="smaller than one chunk"):
        exported(ids, offsets)


def test_compile_steps_around_a_sparse_layer(real_device):
    layer = make_bag(real_device, sparse=True)
    assert_same_results(torch.compile(layer, backend="aot_eager"), layer, make_inputs(layer))


@pytest.mark.parametrize("grad_enabled", [True, False])
def test_kernels_still_run_below_a_frame_that_compile_gave_up_on(real_device, grad_enabled):
    layer = hw.nn.Embedding(9, 5, max_norm=9, sparse=True, device=real_device)
    ids = torch.tensor([1, 1], device=real_device)

    @torch.compile(backend="aot_eager")
    def train():
        output = layer(ids)
        if output.requires_grad:
            output.sum().backward()
        return output

    for frame in (operators.look_up, hw.nn.plain._read, hw.nn.Embedding.forward, train.__wrapped__):
        torch._dynamo.eval_frame.skip_code(frame.__code__)
    try:
        with torch.set_grad_enabled(grad_enabled):
            assert torch.equal(train(), layer.weight[ids])
    finally:
        for frame in (operators.look_up, hw.nn.plain._read, hw.nn.Embedding.forward):
            torch._dynamo.eval_frame.reset_code(frame.__code__)
    assert not grad_enabled or layer.weight.grad.to_dense()[1].tolist() == [2] * 5


def test_compiled_layer_follows_a_loaded_state(real_device):
    layer = make_bag(real_device)
    other = make_bag(real_device, scheme=hw.schemes.Robe(2, seed=9), scale=3)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    inputs = make_inputs(layer)
    compiled(*inputs)
    layer.load_state_dict(other.state_dict())
    assert_same_results(compiled, other, inputs)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_export_keeps_gradients(real_device, mode, strict):
    layer = make_bag(real_device, mode)
    file = io.BytesIO()
    inputs = make_inputs(layer)
    ids = torch.export.Dim("ids")
    shapes = [{0: ids}, {0: torch.export.Dim("bags")}, {0: ids}][: len(inputs)]
    torch.export.save(torch.export.export(layer, inputs, dynamic_shapes=shapes, strict=strict), file)
    assert_same_results(torch.export.load(file).module(), layer, make_inputs(layer, 30, 7))


def test_export_of_the_reference_needs_no_operator_of_ours():
    layer = make_bag("cpu")
    with hw.backend("reference"):
        program = torch.export.export(layer, make_inputs(layer))
    assert "ops.hashweave" not in program.graph_module.code
    assert_same_results(program.module(), layer, make_inputs(layer))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_the_output_once(device, dtype):
    layer = make_bag(device)
    ids, offsets, weights = make_inputs(layer)
    with torch.autocast(device, dtype):
        output = layer(ids, offsets, weights.to(dtype))
        assert make_bag(device, dtype=torch.float64)(ids, offsets).dtype == torch.float64
    expected = layer(ids, offsets, weights.to(dtype))
    assert output.dtype == dtype
    assert_matches(output, expected)
    grad = torch.randn_like(output)
    (actual,) = torch.autograd.grad(output, layer.memory.weight, grad)
    assert actual.dtype == torch.float32
    assert_matches(actual, torch.autograd.grad(expected, layer.memory.weight, grad.float())[0])


@pytest.mark.parametrize("mode", MODES)
def test_backward_keeps_only_the_inputs_and_winners(real_device, mode):
    layer = make_bag(real_device, mode)
    saved = []
    ids, offsets = make_inputs(layer, 500)[:2]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.numel()), lambda _: None
    ):
        output = layer(ids, offsets)
    salts = 1
    assert sum(saved) == len(ids) + len(offsets) + salts + (output.numel() if mode == "max" else 0)


def test_meta_tensors_give_the_shape():
    output = make_bag("meta")(torch.zeros(5, 3, dtype=torch.int64, device="meta"))
    assert (output.shape, output.is_meta) == ((5, 6), True)


def test_training_follows_inference_mode():
    weight = torch.randn(64, requires_grad=True)
    scheme = hw.schemes.Robe(seed=77)
    with torch.inference_mode():
        expected = hw.functional.embedding(torch.arange(3), weight, 4, scheme=scheme)
    output = hw.functional.embedding(torch.arange(3), weight, 4, scheme=scheme)
    output.mul_(1).sum().backward()
    assert torch.equal(output, expected)
    assert weight.grad.any()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["atomic", "deterministic", "sparse"])
@pytest.mark.parametrize("mode", MODES)
def test_no_host_sync(request, mode, kind):
    if kind == "deterministic":
        request.getfixturevalue("deterministic")
    layer = make_bag("cpu", mode, sparse=kind == "sparse").cuda()
    inputs = make_inputs(layer, 5000, 70)
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(*inputs).square().sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.memory.weight.grad.to_dense().any()


@pytest.mark.gpu
@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_cuda_graph_on_a_side_stream(request, mode, in_order):
    if in_order:
        request.getfixturevalue("deterministic")
    layer = make_bag("cuda", mode)
    eager = copy.deepcopy(layer)
    inputs = make_inputs(layer, 300, 20)
    fresh = make_inputs(layer, 300, 20)
    graph, captured = capture(lambda: results_of(layer, inputs))
    for old, new in zip(inputs, fresh, strict=True):
        old.data.copy_(new)
    graph.replay()
    for actual, expected in zip(captured, results_of(eager, fresh), strict=True):
        assert_matches(actual, expected)


@pytest.mark.gpu
def test_compile_with_cuda_graphs():
    layer = make_bag("cuda")
    compiled = torch.compile(copy.deepcopy(layer), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        assert_same_results(compiled, layer, make_inputs(layer))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_gpu_that_is_not_the_current_one():
    layer = make_bag("cuda:1")
    inputs = make_inputs(layer)
    results = results_of(layer, inputs)
    with hw.backend("reference"):
        for actual, expected in zip(results, results_of(layer, inputs), strict=True):
            assert_matches(actual, expected)
