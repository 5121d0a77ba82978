"""The fused operators of the dense networks, against their formulas in float64."""

from itertools import chain, pairwise

import pytest
import torch
from torch.nn import functional

import hashweave as hw
from hashweave import backends
from hashweave.ops import networks


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.fixture
def fused_device(triton_device, monkeypatch):
    """Fuses float64 too, in which no rounding hides a fault."""
    monkeypatch.setattr(networks, "_FUSED_DTYPES", (*networks._FUSED_DTYPES, torch.float64))
    return triton_device


def draw(device, *shape):
    return (torch.randn(shape, dtype=torch.float64, device=device) / shape[-1] ** 0.5).requires_grad_()


def with_gradients(output, leaves):
    slopes = torch.arange(output.numel(), device=output.device).view(output.shape).remainder(7) - 2
    return [output, *torch.autograd.grad(output, leaves, slopes.to(output.dtype))]


def assert_matches(output, expected, leaves, dtype):
    # In 16 bits, rounding turns some ReLUs on or off. Torch's own float16 is up to 0.06 off on these layers.
    tolerance = {torch.float64: 1e-9, torch.float16: 0.1, torch.bfloat16: 0.15}[dtype]
    assert type(output.grad_fn).__name__ in ("_MlpBackward", "_DcnBackward", "_LogisticLossBackward")
    for actual, wanted in zip(with_gradients(output, leaves), with_gradients(expected, leaves), strict=True):
        assert actual.shape == wanted.shape
        assert (actual.double() - wanted).norm() <= tolerance * wanted.norm()


def draw_layers(device, widths):
    return [(draw(device, after, before), draw(device, after)) for before, after in pairwise(widths)]


def relu_layers(values, layers):
    for weight, bias in layers:
        values = functional.linear(values, weight, bias).relu()
    return values


def mlp_and_formula(device, batch, widths, has_head, dtype):
    inputs = draw(device, batch, widths[0])
    layers = draw_layers(device, widths)
    head = draw_layers(device, (widths[-1], 1))[0] if has_head else ()
    expected = relu_layers(inputs, layers)
    if has_head:
        expected = functional.linear(expected, *head)[:, 0]
    return networks.mlp(inputs.to(dtype), layers, head), expected, [inputs, *head, *chain(*layers)]


@pytest.mark.parametrize(
    ("batch", "widths", "has_head", "dtype"),
    [
        (67, (5, 131, 70), True, torch.float64),
        (3, (13, 1, 7, 3), False, torch.float64),
        (0, (8, 3, 2), True, torch.float64),
        on_gpu(1, (3, 300), True, torch.float64),
        on_gpu(5, (3,) * 19, False, torch.float64),
        on_gpu(20_001, (367, 520, 77), True, torch.float64),
        on_gpu(20_001, (7, 200, 72, 8, 33, 10), True, torch.float16),
        on_gpu(4096, (26, 512, 256, 64, 16), False, torch.bfloat16),
        on_gpu(65_537, (479, 1024, 512, 256), True, torch.bfloat16),
    ],
)
def test_mlp(fused_device, batch, widths, has_head, dtype):
    assert_matches(*mlp_and_formula(fused_device, batch, widths, has_head, dtype), dtype)


@pytest.mark.parametrize("has_tma", [True, False])
@pytest.mark.parametrize(("depth", "width"), [(72, 136), on_gpu(8, 72), on_gpu(200, 8), on_gpu(256, 512)])
def test_hidden_gradients_of_large_batches(triton_device, has_tma, depth, width, monkeypatch):
    """Small integers keep every product and sum exact in 16 bits."""
    module = backends.kernels_for("cuda").mlp
    monkeypatch.setattr(module, "_LARGE_BATCH", 1)
    monkeypatch.setattr(module, "_has_tma", lambda: has_tma)
    shapes = ((131, depth), (depth, width), (131, width))
    grad, weight, hidden = (torch.randint(-2, 3, shape, device=triton_device).half() for shape in shapes)
    masked, sums = module._hidden_gradients(grad, weight, hidden.relu())
    expected = grad.double() @ weight.double() * (hidden > 0)
    assert torch.equal(masked.double(), expected)
    assert torch.equal(sums.sum(0).double(), expected.sum(0))


def dcn_and_formula(device, batch, width, count, rank, dtype):
    first = torch.randn(batch, width, dtype=torch.float64, device=device, requires_grad=True)
    shapes = ((rank, width), (width, rank), (width,))
    cross = [[draw(device, *shape) for shape in shapes] for _ in range(count)]
    deep = draw_layers(device, (width, 24))
    head = draw_layers(device, (width + 24, 1))[0]
    crossed = first
    for down, up, bias in cross:
        crossed = crossed + first * functional.linear(crossed @ down.T, up, bias)
    expected = functional.linear(torch.cat([crossed, relu_layers(first, deep)], 1), *head)[:, 0]
    output = networks.dcn_scores(first[:, :1], first[:, None, 1:].to(dtype), cross, deep, head)
    return output, expected, [first, *head, *chain(*cross, *deep)]


@pytest.mark.parametrize(
    ("batch", "width", "count", "rank", "dtype"),
    [
        (65, 131, 1, 17, torch.float64),
        (3, 13, 4, 3, torch.float64),
        (0, 8, 2, 8, torch.float64),
        on_gpu(20_001, 443, 3, 70, torch.float64),
        on_gpu(999, 21, 2, 5, torch.float16),
        on_gpu(4096, 442, 2, 64, torch.bfloat16),
        on_gpu(20_001, 3354, 3, 200, torch.bfloat16),
    ],
)
def test_dcn_scores(fused_device, batch, width, count, rank, dtype):
    assert_matches(*dcn_and_formula(fused_device, batch, width, count, rank, dtype), dtype)


@pytest.mark.gpu
def test_gradients_repeat_to_the_bit(deterministic):
    def results():
        torch.manual_seed(0)
        cases = (
            mlp_and_formula("cuda", 4096, (26, 512, 256, 64, 16), False, torch.bfloat16),
            dcn_and_formula("cuda", 4096, 442, 2, 64, torch.bfloat16),
        )
        return [with_gradients(output, leaves) for output, _, leaves in cases]

    torch.testing.assert_close(results(), results(), rtol=0, atol=0)


@pytest.mark.parametrize("takes_logs", [True, False])
@pytest.mark.parametrize(("rows", "count"), [(99, 3), (0, 3), (4, 0), on_gpu(70_001, 13)])
def test_standardize(triton_device, rows, count, takes_logs):
    numbers = torch.randn(rows, count, dtype=torch.float64) * 10.0 ** torch.randint(-3, 3, (rows, count))
    mean = torch.randn(count, dtype=torch.float64)
    std = torch.rand(count, dtype=torch.float64) + 0.1
    if numbers.numel():
        numbers[:7, 0] = torch.tensor([torch.nan, 0, 1e-12, -3e-13, 1e30, -1e30, torch.inf])
        mean[0] = 0
        std[0] = 1e-12
    tensors = [tensor.to(triton_device) for tensor in (numbers, mean, std)]
    with hw.backend("reference"):
        expected = networks.standardize(*tensors, takes_logs=takes_logs, limit=6.0)
    torch.testing.assert_close(networks.standardize(*tensors, takes_logs=takes_logs, limit=6.0), expected)


@pytest.mark.parametrize("rows", [0, 1, 301, on_gpu(70_001)])
def test_logistic_loss(triton_device, rows):
    logits = 10 * torch.randn(rows, dtype=torch.float64, device=triton_device)
    logits[1:2] = 900
    logits[2:3] = -900
    labels = torch.randint(2, (rows, 3), dtype=torch.int32, device=triton_device)[:, 1]
    weights = torch.rand(rows, 2, device=triton_device)[:, 0]
    loss = networks.logistic_loss(logits.requires_grad_(), labels, weights)
    expected = -functional.logsigmoid(logits * (2 * labels - 1)) @ weights.double()
    assert_matches(loss, expected, [logits], torch.float64)


def test_logistic_loss_refuses_unequal_lengths():
    with pytest.raises(ValueError, match=r"must all be \[rows\]"):
        networks.logistic_loss(torch.zeros(3), torch.zeros(2), torch.ones(3))
