"""Embedding and EmbeddingBag against torch's own, in float64."""

import copy
import random

import pytest
import torch

import hashweave as hw
from hashweave import backends
from tests.support import BACKENDS, assert_matches, grid, moved, run_python

ROWS = 11
# Few enough that the CPU kernels compile quickly. All else is drawn afresh for each example.
SHAPES = [(5, torch.float32), (16, torch.float64), (136, torch.bfloat16)]


def draw_settings(draw):
    return {
        "padding_idx": draw.choice([None, 3, -1]),
        "max_norm": draw.choice([None, None, 1.5]),
        "norm_type": draw.choice([2.0, 1.0, 3.0]),
        "scale_grad_by_freq": draw.random() < 0.4,
        "sparse": draw.random() < 0.4,
    }


def compare(kind, device, table, settings, ids, offsets=None, weights=None):
    ours = getattr(hw.nn, kind).from_pretrained(table.clone().to(device), freeze=False, **settings)
    # torch's bag miscounts frequencies on a CPU, and neither of its layers scales a sparse gradient.
    plain = settings | {"scale_grad_by_freq": False, "sparse": False}
    theirs = getattr(torch.nn, kind).from_pretrained(table.double().clone(), freeze=False, **plain)
    inputs = [ids] if kind == "Embedding" else [ids, offsets, weights]
    own_inputs = [moved(copy.deepcopy(tensor), device) for tensor in inputs]
    if weights is not None:
        own_inputs[2].requires_grad_()
        inputs[2] = weights.double().clone().requires_grad_()
    output = ours(*own_inputs)
    if settings.get("max_norm"):
        theirs(*inputs)
        assert_matches(ours.weight, theirs.weight)
        theirs.weight.data.copy_(ours.weight)  # rounding may change which maximum wins
        theirs.max_norm = None
    expected = theirs(*inputs)
    assert (output.dtype, output.shape) == (table.dtype, expected.shape)
    assert_matches(output, expected)

    grad = torch.randn(output.shape).to(table.dtype)
    output.backward(grad.to(device))
    expected.backward(grad.double())
    counts = ids.flatten().bincount(minlength=len(table)).clamp(min=1)[:, None]
    assert ours.weight.grad.is_sparse == ours.sparse
    assert_matches(ours.weight.grad, theirs.weight.grad / (counts if ours.scale_grad_by_freq else 1))
    if weights is not None:
        assert_matches(own_inputs[2].grad, inputs[2].grad)


@pytest.mark.parametrize(("dim", "dtype"), SHAPES)
def test_embedding_with_random_arguments(device, dim, dtype):
    draw = random.Random(dim)
    for _ in range(16):
        ids = torch.randint(
            ROWS,
            draw.choice([(), (0,), (2, 0), (7,), (3, 2, 5)]),
            dtype=torch.int32 if dim == 5 else torch.int64,
        )
        compare("Embedding", device, torch.randn(ROWS, dim).to(dtype), draw_settings(draw), ids)


BAGS = [("sum", SHAPES[0]), ("mean", SHAPES[1]), ("max", SHAPES[2]), ("sum", SHAPES[2])]


@grid(
    device=BACKENDS,
    bag=BAGS,
    quick=[("reference", BAGS[1:3]), ("numba", [BAGS[0], BAGS[2]]), ("triton", [BAGS[1], BAGS[3]])],
)
def test_bag_with_random_arguments(device, bag):
    mode, shape = bag
    dim, dtype = shape
    draw = random.Random(mode + str(shape))
    for _ in range(16):
        settings = draw_settings(draw) | {"mode": mode, "include_last_offset": draw.random() < 0.5}
        ids = torch.randint(ROWS, (3, 4))
        offsets = None
        if dim == 136 or draw.random() < 0.7:
            lengths = torch.randint(6, (draw.choice([1, 5]),))
            ends = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
            ids = torch.randint(ROWS, (int(ends[-1]),))
            offsets = ends if settings["include_last_offset"] else ends[:-1]
        weights = torch.randn(ids.shape).to(dtype) if mode == "sum" and draw.random() < 0.6 else None
        compare("EmbeddingBag", device, torch.randn(ROWS, dim).to(dtype), settings, ids, offsets, weights)


LONG_BAGS = [
    (1, "sum", 3, True),
    (5, "sum", 3, False),
    (1, "mean", None, False),
    (5, "mean", None, True),
    (1, "mean", 3, False),
]


@grid(
    device=BACKENDS,
    case=LONG_BAGS,
    quick=[
        ("reference", LONG_BAGS[0]),
        ("numba", LONG_BAGS[1:3]),
        ("triton", [LONG_BAGS[0], *LONG_BAGS[3:]]),
    ],
)
def test_long_bags_among_short_ones(device, case):
    dim, mode, padding_idx, closed = case
    ends = torch.tensor([0, 256, 259, 259, 700, 896, 1024, 1025, 1400])
    settings = {"mode": mode, "padding_idx": padding_idx, "include_last_offset": closed}
    compare(
        "EmbeddingBag",
        device,
        torch.rand(ROWS, dim),
        settings,
        torch.randint(ROWS, (1400,)),
        ends if closed else ends[:-1],
    )


def test_ids_past_the_last_offset_count_for_nothing(device):
    table = torch.tensor([[3.0], [5], [9]], device=device)
    settings = {"mode": "sum", "max_norm": 4, "scale_grad_by_freq": True, "include_last_offset": True}
    layer = hw.nn.EmbeddingBag.from_pretrained(table, freeze=False, **settings)
    ids = torch.tensor([0, 1] + [0, 2, -7, 2**40] * 300, device=device)
    layer(ids, torch.tensor([0, 2], device=device)).sum().backward()
    assert layer.weight[:, 0].tolist() == pytest.approx([3, 4, 9])
    assert layer.weight.grad[:, 0].tolist() == [1, 1, 0]


def test_a_16_bit_gradient_in_order(device, deterministic):
    compare(
        "Embedding", device, torch.randn(ROWS, 136).bfloat16(), {"padding_idx": 3}, torch.randint(7, (90,))
    )


@pytest.mark.filterwarnings("ignore:hashweave copies")
def test_a_transposed_table_is_renormalized_in_place(device):
    table = torch.randn(5, ROWS, device=device).T
    expected = torch.nn.functional.normalize(table[:4], dim=1) / 10
    assert_matches(
        hw.nn.Embedding.from_pretrained(table, max_norm=0.1)(torch.arange(4, device=device)), expected
    )
    assert_matches(table[:4], expected)


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_the_state_and_first_weights_are_torchs(kind):
    layers = []
    for library in (hw.nn, torch.nn):
        torch.manual_seed(1)
        layers.append(getattr(library, kind)(ROWS, 5, padding_idx=2))
    assert isinstance(layers[0], type(layers[1]))
    torch.testing.assert_close(layers[0].state_dict(), layers[1].state_dict(), rtol=0, atol=0)


def test_autocast_keeps_the_tables_dtype(real_device):
    with torch.autocast(real_device, torch.bfloat16):
        assert (
            hw.nn.Embedding(ROWS, 5, device=real_device)(torch.arange(3, device=real_device).int()).dtype
            == torch.float32
        )


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("max_norm", [None, 0.1])
@pytest.mark.parametrize("id_", [3, -1, 2**32, -(2**63)])
def test_an_id_out_of_range_raises_and_changes_nothing(backend, max_norm, id_):
    for kind in (hw.nn.Embedding, hw.nn.EmbeddingBag):
        layer = kind.from_pretrained(torch.ones(3, 1), max_norm=max_norm)
        with hw.backend(backend), pytest.raises(IndexError, match=f"{id_} is not among the table's 3 ids"):
            layer(torch.tensor([[0, id_]]))
        assert layer.weight.tolist() == [[1]] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("id_", [3, -1])
def test_an_id_out_of_range_fires_a_named_assert(id_):
    result = run_python(f"""
        import torch, hashweave as hw
        hw.nn.Embedding(3, 1, device="cuda", max_norm=1)(torch.tensor([0, {id_}], device="cuda"))
        torch.cuda.synchronize()
    """)
    assert result.returncode != 0
    assert "hashweave: an id is out of range" in result.stdout + result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the assert ends the process")
def test_triton_never_reads_another_row(triton_device, monkeypatch):
    monkeypatch.setattr("triton.language.device_assert", lambda *arguments, **keywords: None)
    monkeypatch.setattr(
        "triton.runtime.interpreter.InterpreterBuilder.create_assert", lambda *arguments: None
    )
    layer = hw.nn.Embedding.from_pretrained(torch.ones(5, 1)[1:4], freeze=False)
    output = layer(torch.tensor([3, -1, 2**32 + 1, 2]))
    output.sum().backward()
    assert (output[:, 0].tolist(), layer.weight.grad[:, 0].tolist()) == ([0, 0, 0, 1], [0, 0, 1])


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_compiles_whole_and_exports(real_device, kind):
    eager = getattr(hw.nn, kind)(
        ROWS, 5, padding_idx=3, max_norm=1.0, scale_grad_by_freq=True, device=real_device
    )
    twin = copy.deepcopy(eager)
    ids = torch.randint(ROWS, (4, 3), device=real_device)
    exported = torch.export.export(copy.deepcopy(eager), (ids,)).module()
    expected = eager(ids)
    expected.square().sum().backward()
    for layer, call in (
        (twin, torch.compile(twin, fullgraph=True, backend="aot_eager")),
        (exported, exported),
    ):
        output = call(ids)
        output.square().sum().backward()
        torch.testing.assert_close(
            [output, layer.weight, layer.weight.grad], [expected, eager.weight, eager.weight.grad]
        )


def per_sample_gradients(layer, ids):
    def loss(weight, row):
        return torch.func.functional_call(layer, {"weight": weight}, row).square().sum()

    return torch.func.vmap(torch.func.grad(loss), (None, 0))(layer.weight.detach(), ids)


def second_derivative(layer, ids):
    (first,) = torch.autograd.grad(layer(ids).pow(3).sum(), layer.weight, create_graph=True)
    return torch.autograd.grad(first.square().sum(), layer.weight)


@pytest.mark.parametrize(
    "use",
    [
        per_sample_gradients,
        second_derivative,
        lambda layer, ids: torch.fx.symbolic_trace(layer)(ids),
        lambda layer, ids: torch.jit.trace(layer, ids)(ids[:2]),
        lambda layer, ids: layer(
            torch.nested.nested_tensor([ids[0], ids[1, :2]], layout=torch.jagged)
        ).values(),
    ],
)
def test_what_the_kernels_lack_still_works_and_warns(use):
    theirs = torch.nn.Embedding(ROWS, 5, padding_idx=3)
    ids = torch.randint(ROWS, (4, 3), dtype=torch.int32)
    ours = hw.nn.Embedding.from_pretrained(theirs.weight.detach().clone(), freeze=False, padding_idx=3)
    backends.warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="hashweave"):
        actual = use(ours, ids)
    torch.testing.assert_close(actual, use(theirs, ids))


@pytest.mark.parametrize("kind", [hw.nn.Embedding, hw.nn.EmbeddingBag])
def test_torchscript(kind):
    layer = kind(ROWS, 5)
    ids = torch.randint(ROWS, (4, 3))
    torch.testing.assert_close(torch.jit.script(layer)(ids), layer(ids))


@pytest.mark.parametrize(
    "make",
    [
        lambda: hw.nn.Embedding(ROWS, 5),
        lambda: hw.nn.EmbeddingBag(ROWS, 5),
        lambda: hw.nn.HashedEmbedding(hw.Memory("1kB"), 8),
        lambda: hw.nn.HashedEmbeddingBag(hw.Memory("1kB"), 8),
    ],
)
def test_outputs_can_be_changed_in_place(make):
    layer = make()
    ids = torch.randint(ROWS, (4, 3))
    position = torch.zeros((), requires_grad=True)
    with torch.no_grad():
        frozen = layer(ids)
    frozen += position
    (frozen + layer(ids).detach_()).sum().backward()
    assert position.grad == frozen.numel()
