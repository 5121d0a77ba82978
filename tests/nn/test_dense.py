"""DotInteraction and LinearReLU."""

import copy
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hashweave as hw
from tests.support import PeakBytes, assert_matches, saved_for_backward


def pair_by_pair(dense, sparse, order, pad_to):
    stacked = torch.cat([dense[:, None], sparse], 1)
    pairs = list(itertools.combinations(range(stacked.shape[1]), 2))
    low, high = (
        torch.tensor(pairs if order == "torchrec" else sorted(pairs, key=lambda p: p[::-1]))
        .view(-1, 2)
        .long()
        .T
    )
    result = torch.cat([dense, (stacked[:, low] * stacked[:, high]).sum(2)], 1)
    return torch.nn.functional.pad(result, (0, -result.shape[1] % pad_to))


def assert_interaction_matches(dense, sparse, order="dlrm", pad_to=1):
    tested = [tensor.requires_grad_() for tensor in (dense, sparse)]
    wide = [tensor.detach().cpu().double().requires_grad_() for tensor in tested]
    output = hw.nn.DotInteraction(order, pad_to)(*tested)
    expected = pair_by_pair(*wide, order, pad_to)
    assert output.dtype == dense.dtype
    assert_matches(output, expected)
    grad = torch.randn(output.shape[::-1]).to(output).T
    grads = torch.autograd.grad(output, tested, grad)
    for actual, wanted in zip(grads, torch.autograd.grad(expected, wide, grad.cpu().double()), strict=True):
        assert_matches(actual, wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@settings(max_examples=6)
@given(
    batch=st.sampled_from([2, 0, 1]),
    features=st.sampled_from([26, 0, 1, 15, 16, 32, 40]),
    dim=st.sampled_from([16, 1, 7, 128, 150]),
    order=st.sampled_from(["dlrm", "torchrec"]),
    pad_to=st.sampled_from([1, 8, 100]),
)
def test_interaction(device, dtype, batch, features, dim, order, pad_to):
    dense = torch.randn(batch, dim)
    sparse = torch.randn(batch, features, dim)
    assert_interaction_matches(dense.to(device, dtype), sparse.to(device, dtype), order, pad_to)


@pytest.mark.parametrize("order", ["dlrm", "torchrec"])
def test_interaction_of_many_strided_vectors(device, order):
    sparse = torch.randn(67, 2, 20, device=device).transpose(0, 1)
    assert_interaction_matches(torch.randn(41, device=device)[1:].view(2, 20), sparse, order, 16)


def test_interaction_of_a_large_batch(real_device):
    assert_interaction_matches(
        torch.randn(3001, 24, device=real_device), torch.randn(3001, 9, 24, device=real_device)
    )


def test_the_orders_of_pairs(device):
    dense = torch.tensor([[2.0]], device=device)
    sparse = torch.tensor([[[3.0], [5.0], [7.0]]], device=device)
    assert hw.nn.DotInteraction()(dense, sparse).tolist() == [[2, 6, 10, 15, 14, 21, 35]]
    assert hw.functional.dot_interaction(dense, sparse, order="torchrec", pad_to=4).tolist() == [
        [2, 6, 10, 14, 15, 21, 35, 0]
    ]


def test_interaction_equals_torchrecs():
    dlrm = pytest.importorskip("torchrec.models.dlrm")
    dense = torch.randn(5, 8)
    sparse = torch.randn(5, 6, 8)
    assert_matches(hw.nn.DotInteraction("torchrec")(dense, sparse), dlrm.InteractionArch(6)(dense, sparse))


def test_one_samples_nan_stays_in_it(device):
    dense = torch.randn(3, 5, device=device)
    sparse = torch.randn(3, 4, 5, device=device)
    sparse[1, 2, 3] = torch.nan
    output = hw.nn.DotInteraction(pad_to=8)(dense, sparse.requires_grad_())
    assert torch.equal(output.isnan().cpu(), pair_by_pair(dense.cpu(), sparse.cpu(), "dlrm", 8).isnan())
    output.sum().backward()
    assert sparse.grad[::2].isfinite().all()


def test_interaction_inside_torch(real_device):
    layer = hw.nn.DotInteraction("torchrec", 8)
    inputs = [torch.randn(shape, device=real_device, requires_grad=True) for shape in ((5, 4), (5, 3, 4))]
    torch.library.opcheck(torch.ops.hashweave.interact.default, (*inputs, True, 8))
    assert saved_for_backward(lambda: layer(*inputs)) == {tensor.data_ptr() for tensor in inputs}
    with torch.autocast(real_device, torch.bfloat16):
        output = layer(inputs[0].bfloat16(), inputs[1])
    assert torch.equal(output, layer(*(tensor.bfloat16() for tensor in inputs)))
    with pytest.warns(RuntimeWarning, match="create_graph"):
        hw.backends.warn_once.cache_clear()
        assert torch.autograd.gradgradcheck(layer, [tensor[:1].double() for tensor in inputs])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hw.nn.DotInteraction("upper"), ValueError, "order must be 'dlrm' or 'torchrec'"),
        (lambda: hw.nn.DotInteraction(pad_to=0), ValueError, "pad_to must be at least 1"),
        (
            lambda: hw.nn.DotInteraction()(torch.ones(2, 4), torch.ones(2, 3, 5)),
            ValueError,
            r"\[2, 4\] and \[2, 3, 5\]",
        ),
        (
            lambda: hw.nn.DotInteraction()(torch.ones(2, 4), torch.ones(3, 3, 4)),
            ValueError,
            r"\[batch, dim\]",
        ),
        (lambda: hw.nn.DotInteraction()(torch.ones(2, 4), torch.ones(2, 4)), ValueError, r"\[batch, dim\]"),
        (
            lambda: hw.nn.DotInteraction()(torch.ones(2, 4), [torch.ones(2, 4)]),
            TypeError,
            "sparse must be a tensor",
        ),
        (
            lambda: hw.nn.DotInteraction()(torch.ones(2, 4).half(), torch.ones(2, 3, 4)),
            TypeError,
            "float16, but sparse",
        ),
        (
            lambda: hw.nn.DotInteraction()(torch.ones(2, 4).int(), torch.ones(2, 3, 4).int()),
            TypeError,
            "int32",
        ),
        (
            lambda: hw.nn.DotInteraction()(torch.ones(2, 4), torch.ones(2, 3, 4, device="meta")),
            ValueError,
            "on meta",
        ),
        (lambda: hw.nn.LinearReLU(0, 4), ValueError, "in_features must be at least 1"),
        (lambda: hw.nn.LinearReLU(3, 4)(torch.ones(2, 6)), RuntimeError, "2x6 and 3x4"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("leading", "width", "bias"), [((300,), 136, True), ((2, 3), 1, False), ((0,), 8, True), ((), 7, True)]
)
def test_linear_relu(device, dtype, leading, width, bias):
    layer = hw.nn.LinearReLU(16, width, bias, device, dtype)
    oracle = torch.nn.Linear(16, width, bias, dtype=torch.float64)
    oracle.load_state_dict(layer.state_dict())
    inputs = torch.randn(*leading, 16).to(device, dtype)
    grad = torch.randn(*leading, width).to(device, dtype)
    wide_inputs = inputs.detach().cpu().double().clone().requires_grad_()
    output = layer(inputs.requires_grad_())
    before_relu = oracle(wide_inputs)
    assert_matches(output, before_relu.relu())
    grads = torch.autograd.grad(output, [inputs, *layer.parameters()], grad)
    masked = grad.cpu().double() * (output.cpu() > 0)  # rounding may put a value on either side of 0
    for tested, wanted in zip(
        grads, torch.autograd.grad(before_relu, [wide_inputs, *oracle.parameters()], masked), strict=True
    ):
        assert_matches(tested, wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_linear_relu_does_not_hide_a_nan(real_device, dtype):
    inputs = torch.randn(256, 64).to(real_device, dtype)
    inputs[7, 3] = torch.nan
    assert torch.equal(hw.nn.LinearReLU(64, 128).to(inputs)(inputs).isnan().all(1), inputs.isnan().any(1))


def test_linear_relu_allocates_one_activation(real_device):
    layer = hw.nn.LinearReLU(16, 1024, device=real_device)
    inputs = torch.randn(4096, 16, device=real_device)
    peaks = []
    for call in (layer, layer, lambda x: torch.nn.functional.linear(x, layer.weight, layer.bias).relu()):
        with PeakBytes(real_device) as peak:
            call(inputs)
        peaks.append(round(peak.bytes / (4096 * 1024 * 4)))
    assert peaks[1:] == [1, 2]  # the first call may take the vendor's workspace


def test_linear_relu_stands_in_for_torchs_pair(real_device):
    torch.manual_seed(1)
    layer = hw.nn.LinearReLU(6, 4).to(real_device)
    torch.manual_seed(1)
    pair = torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.ReLU()).to(real_device)
    inputs = torch.randn(5, 6, device=real_device, requires_grad=True)
    for form in (layer, torch.fx.symbolic_trace(layer), torch.jit.script(layer), torch.vmap(layer)):
        assert_matches(form(inputs), pair(inputs))
    outputs = []
    saved = saved_for_backward(lambda: outputs.append(layer(inputs)))
    assert saved == {tensor.data_ptr() for tensor in (inputs, layer.weight, *outputs)}
    with torch.autocast(real_device, torch.bfloat16):
        output = layer(inputs)
        expected = pair(inputs)
    assert output.dtype == torch.bfloat16
    assert_matches(output, expected)
    assert_matches(
        torch.autograd.grad(output.sum(), layer.weight)[0].bfloat16(),
        torch.autograd.grad(expected.sum(), pair[0].weight)[0],
    )
    wide = copy.deepcopy(layer).double()
    assert torch.autograd.gradgradcheck(wide, inputs.double())
    assert torch.autograd.gradcheck(wide, inputs.double(), check_batched_grad=True, check_forward_ad=True)


@pytest.mark.parametrize("shape", [(2, 8), (2, 3, 8)])
def test_linear_relu_notices_a_change_of_its_output(shape):
    output = hw.nn.LinearReLU(8, 8)(torch.randn(shape))
    with pytest.raises(RuntimeError, match="inplace"):
        output.add_(1).sum().backward()


def test_reference_behind_the_interactions_operators(monkeypatch):
    monkeypatch.setattr(hw.backends, "kernels_for", lambda _: hw.backends.reference)
    assert_interaction_matches(torch.randn(2, 5), torch.randn(2, 3, 5), "torchrec", 4)
