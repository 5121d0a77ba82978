import copy

import pytest
import torch

import hashweave as hw
from tests.support import BACKENDS, assert_matches, grid, is_interpreted

KEYS = 13


def by_definition(layer, keys, values, offsets):
    """In float64. Returns the output, and the leaves by name."""
    leaves = {
        name: value.detach().cpu().double().requires_grad_() for name, value in layer.named_parameters()
    }
    scaled = values.detach().double().requires_grad_()
    leaves["values"] = scaled
    keys = keys.long() + layer.key_offset
    if layer.normalize:
        limits = layer.max_abs.cpu().double()[keys]
        quotients = scaled / limits.where(limits > 0, torch.inf)
        scaled = quotients.clamp(-1, 1) + leaves["shift"][keys]
    samples = torch.searchsorted(offsets, torch.arange(len(keys)), right=True) - 1
    output = torch.zeros(len(offsets), layer.out_features).double()
    return output.index_add(0, samples, scaled[:, None] * leaves["weight"][keys]) + leaves.get(
        "bias", 0
    ), leaves


def assert_follows_definition(layer, keys, values, offsets):
    device = layer.weight.device
    dtype = layer.weight.dtype
    own_values = values.detach().to(device).requires_grad_()
    layer.zero_grad()
    output = layer(keys.to(device), own_values, offsets.to(device))
    expected, leaves = by_definition(layer, keys, values, offsets)
    assert output.dtype == dtype
    assert_matches(output, expected)
    grad = torch.randn(output.shape).to(dtype)
    output.backward(grad.to(device))
    expected.backward(grad.double())
    assert_matches(own_values.grad, leaves["values"].grad)
    for name, value in layer.named_parameters():
        assert value.grad.is_sparse == (layer.sparse and name != "bias")
        assert_matches(value.grad, leaves[name].grad)


LAYERS = {
    "narrow": (1, {}),
    "normalized": (5, {"normalize": True, "key_offset": -1}),
    "dense": (5, {"bias": False, "sparse": False, "key_offset": 2**40}),
    "float64": (16, {"normalize": True, "sparse": False, "dtype": torch.float64}),
    "bfloat16": (136, {"dtype": torch.bfloat16}),
}


@grid(
    device=BACKENDS,
    kind=LAYERS,
    quick=[
        ("reference", ["normalized", "dense"]),
        ("numba", ["narrow", "dense", "float64"]),
        ("triton", ["normalized", "bfloat16"]),
    ],
)
def test_output_and_gradients(device, kind):
    outputs, settings = LAYERS[kind]
    layer = hw.nn.IndexLinear(KEYS, outputs, device=device, **settings)
    if layer.normalize:
        layer.shift.data.normal_()
    for training, lengths in [
        (True, [3, 0, 4]),
        (False, [9, 30]),
        (True, [0]),
        (True, []),
        (True, [40, 1, 0]),
    ]:
        lengths = torch.tensor(lengths, dtype=torch.int64)
        keys = torch.randint(KEYS, (int(lengths.sum()),)) - layer.key_offset
        values = (3 * torch.randn(keys.shape)).to(layer.weight.dtype)
        assert_follows_definition(layer.train(training), keys, values, lengths.cumsum(0) - lengths)


def test_a_row_of_50_000_entries_among_rows_of_3(device):
    layer = hw.nn.IndexLinear(KEYS, 1, bias=False, device=device)
    layer.weight.data = torch.arange(1.0, KEYS + 1, device=device)[:, None]
    lengths = torch.tensor([3, 3, 5000 if is_interpreted(device) else 50_000, 3])
    keys = torch.randint(KEYS, (int(lengths.sum()),))
    output = layer(
        keys.to(device), torch.ones(len(keys), device=device), (lengths.cumsum(0) - lengths).to(device)
    )
    output.sum().backward()
    assert output[:, 0].tolist() == [int((row + 1).sum()) for row in keys.split(lengths.tolist())]
    assert layer.weight.grad.to_dense()[:, 0].tolist() == keys.bincount().tolist()


def test_max_abs_rises_in_training_alone(device):
    layer = hw.nn.IndexLinear(4, 1, normalize=True, device=device)

    def limits_after(keys, values):
        layer(*(torch.tensor(part, device=device) for part in (keys, values, [0])))
        return layer.max_abs.tolist()

    assert limits_after([0, 1, 0, 2], [1.0, -2, -3, 0]) == [3, 2, 0, 0]
    assert limits_after([0, 1, 2, 3], [1.0, 4, torch.inf, torch.nan]) == [3, 4, 0, 0]
    layer.eval()
    assert limits_after([0, 3], [9.0, 9]) == [3, 4, 0, 0]
    assert list(layer.state_dict()) == ["weight", "bias", "shift", "max_abs"]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_csr_input_and_its_gradient(device):
    layer = hw.nn.IndexLinear(KEYS, 5, device=device)
    dense = (torch.randn(6, KEYS) * (torch.rand(6, KEYS) < 0.3)).to(device)
    dense[-1] = 0
    csr = dense.to_sparse_csr().requires_grad_()
    output = layer(csr)
    assert_matches(output, dense.double() @ layer.weight.double() + layer.bias)
    output.sum().backward()
    assert_matches(csr.grad.to_dense(), (dense != 0) * layer.weight.double().sum(1))


@pytest.mark.parametrize("sparse", [False, True])
def test_compiles(real_device, sparse):
    eager = hw.nn.IndexLinear(KEYS, 5, normalize=True, sparse=sparse, device=real_device)
    twin = copy.deepcopy(eager)
    inputs = [
        part.to(real_device) for part in (torch.randint(KEYS, (9,)), torch.randn(9), torch.tensor([0, 4]))
    ]
    for call in (eager, torch.compile(twin, fullgraph=not sparse, backend="aot_eager")):
        call(*inputs).square().sum().backward()
    torch.testing.assert_close(twin.max_abs, eager.max_abs)
    torch.testing.assert_close(*([p.grad.to_dense() for p in layer.parameters()] for layer in (twin, eager)))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (lambda: ([1, 0], [1.0, 1], [0]), "0 is not among the table's 13 ids, 1 to 13"),
        (lambda: ([1, 14], [1.0, 1], [0]), "14 is not among"),
        (lambda: ([1, 2], [1.0, 1], [0, 3]), "pass the end"),
        (lambda: ([1, 2], [1.0], [0]), "keys and values must be flat and alike"),
        (lambda: ([1, 2], [1, 1], [0]), "values must be float32"),
        (lambda: ([1.0, 2], [1.0, 1], [0]), "must be int32 or int64"),
        (lambda: ([1, 2], [1.0, 1]), "or one CSR tensor alone"),
        (lambda: (torch.ones(2, KEYS),), "or one CSR tensor alone"),
        (lambda: (torch.ones(2, KEYS).to_sparse(),), "to_sparse_csr"),
        (lambda: (torch.ones(2, 5).to_sparse_csr(),), r"must be \[batch, 13 or 14\]"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(inputs, cause):
    layer = hw.nn.IndexLinear(KEYS, 1, normalize=True, key_offset=-1)
    with pytest.raises((TypeError, ValueError, IndexError), match=cause):
        layer(*map(torch.as_tensor, inputs()))
    assert not layer.max_abs.any()


@pytest.mark.parametrize("long_row", [0, 500, 999])
def test_threads_share_uneven_rows_without_a_gap(long_row):
    lengths = torch.randint(4, (1000,))
    lengths[long_row] = 30_000
    keys = torch.randint(3000, (int(lengths.sum()),))
    layer = hw.nn.IndexLinear(3000, 16, dtype=torch.float64, sparse=long_row == 500)
    assert_follows_definition(layer, keys, torch.randn(len(keys)).double(), lengths.cumsum(0) - lengths)


def test_max_abs_survives_a_cast_to_16_bits():
    layer = hw.nn.IndexLinear(2, 1, normalize=True)
    limits = torch.tensor([1e5, 1e-9])
    layer.max_abs.copy_(limits)
    assert torch.equal(layer.half().max_abs, limits)
    assert hw.nn.IndexLinear(2, 1, normalize=True, dtype=torch.float16).max_abs.dtype == torch.float32


@pytest.mark.filterwarnings("ignore:Sparse")
def test_compiles_on_csr_and_whole_for_inference(real_device):
    layer = hw.nn.IndexLinear(KEYS, 5, device=real_device)
    csr = torch.randn(4, KEYS, device=real_device).relu().to_sparse_csr()
    expected = layer(csr)
    torch.testing.assert_close(torch.compile(layer, backend="aot_eager")(csr), expected)
    parts = [part.clone() for part in (csr.col_indices(), csr.values(), csr.crow_indices()[:-1])]
    with torch.no_grad():
        whole = torch.compile(lambda *parts: layer(*parts), fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(whole(*parts), expected)
    torch.testing.assert_close(
        torch.export.export(layer, tuple(parts), strict=True).module()(*parts), expected
    )
