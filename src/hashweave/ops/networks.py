"""The dense networks' operators: fused where Triton serves the tensors, and otherwise plain PyTorch.

Products are fused in 16 bits alone, where zeros widen the odd widths to what the tensor cores need. The
weights' zeros are added at each call, so that a saved model is the same from any device.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from hashweave import backends
from hashweave._compat import is_traced
from hashweave.backends.reference import networks as reference
from hashweave.ops.linear_relu import linear_relu
from hashweave.ops.modes import are_readable, autocast, is_transformed

_FUSED_DTYPES = (torch.bfloat16, torch.float16)


def alignment(tensor: Tensor) -> int:
    """Return the multiple of which a matmul's widths should be."""
    return 8 if tensor.dtype in _FUSED_DTYPES else 1


def padded(tensor: Tensor, width: int, dim: int = -1) -> Tensor:
    """Append zeros up to a width. `dim` counts from the end."""
    lacking = width - tensor.shape[dim]
    return functional.pad(tensor, (0, 0) * (-1 - dim) + (0, lacking)) if lacking else tensor


def _fused_kernels(first: Tensor, *others: Tensor) -> Any:
    """Return the backend that fuses work on these tensors, or None. Tracers get torch's own operators."""
    if backends.override.reference or is_traced() or torch.jit.is_tracing() or is_transformed():
        return None
    if not are_readable(first, *others):
        return None
    kernels = backends.kernels_beside(first)
    return kernels if hasattr(kernels, "mlp_forward") else None


def _flat(layers: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [parameter for layer in layers for parameter in layer]


def _save_groups(ctx: Any, *groups: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*_flat(groups))
    ctx.sizes = [len(group) for group in groups]


def _grouped(tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[list[Tensor]]:
    rest = iter(tensors)
    return [list(islice(rest, size)) for size in sizes]


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, sizes: Sequence[int], inputs: Tensor, *tensors: Tensor) -> Tensor:
        parameters, head = _grouped(tensors, sizes)
        output, saved = kernels.mlp_forward(inputs, parameters, head, in_front=False)
        _save_groups(ctx, saved, parameters, head)
        ctx.kernels = kernels
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, parameters, head = _grouped(ctx.saved_tensors, ctx.sizes)
        masked, grads = ctx.kernels.mlp_gradients(grad, saved, parameters, head, in_front=False)
        return None, None, masked @ saved[0] if ctx.needs_input_grad[2] else None, *grads


def mlp(inputs: Tensor, layers: Sequence[Sequence[Tensor]], head: Sequence[Tensor] = ()) -> Tensor:
    """Apply linear layers, with a ReLU after each.

    Args:
        inputs: [rows, width], which columns of zeros may follow.
        layers: each one's weight and bias.
        head: the weight and bias of one more layer, with one output and no ReLU. The result is then [rows].
    """
    inputs = autocast(inputs)
    parameters = _flat(layers)
    kernels = _fused_kernels(inputs, *parameters, *head) if inputs.dtype in _FUSED_DTYPES else None
    if kernels is not None:
        inputs = padded(inputs, inputs.shape[1] + -inputs.shape[1] % alignment(inputs))
        return _Mlp.apply(kernels, (len(parameters), len(head)), inputs, *parameters, *head)
    for weight, bias in layers:
        inputs = linear_relu(inputs, padded(weight, inputs.shape[1]), bias)
    return functional.linear(inputs, head[0]).squeeze(1) + head[1] if head else inputs


class _Dcn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, sizes: Sequence[int], first: Tensor, *tensors: Tensor) -> Tensor:
        cross, deep, head = _grouped(tensors, sizes)
        scores, cross_saved = kernels.cross_scores(first, cross)
        deep_scores, deep_saved = kernels.mlp_forward(first, deep, head, in_front=True)
        _save_groups(ctx, cross_saved, deep_saved, cross, deep, head)
        ctx.kernels = kernels
        return scores.add_(deep_scores)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cross_saved, deep_saved, cross, deep, head = _grouped(ctx.saved_tensors, ctx.sizes)
        first_grad, cross_grads = ctx.kernels.cross_gradients(grad, cross_saved, cross)
        masked, deep_grads = ctx.kernels.mlp_gradients(grad, deep_saved, deep, head, in_front=True)
        return None, None, first_grad.addmm_(masked, deep_saved[0]), *cross_grads, *deep_grads


def dcn_scores(
    inputs: Tensor,
    vectors: Tensor,
    cross: Sequence[Sequence[Tensor]],
    deep: Sequence[Sequence[Tensor]],
    head: Sequence[Tensor],
) -> Tensor:
    """Return DCNv2's one output for each row.

    Args:
        inputs: [rows, inputs]. With the flattened vectors after them, they are `first`, of [rows, width].
        vectors: [rows, features, dim].
        cross: each layer's down weight, up weight and bias. It turns x into x + first * up(down(x)).
        deep: each layer's weight and bias, for an `mlp` on `first`.
        head: the weight and bias of the output, which reads the last x and then the MLP's output.
    """
    flat = autocast(vectors).flatten(1)
    inputs = inputs.to(flat.dtype)
    width = inputs.shape[1] + flat.shape[1]
    weight, bias = head
    of_cross, of_deep = weight.split([width, weight.shape[1] - width], 1)
    groups = ([*_flat(cross), of_cross], _flat(deep), [of_deep, bias])
    kernels = _fused_kernels(flat, inputs, *_flat(groups)) if flat.dtype in _FUSED_DTYPES else None
    if kernels is None:
        first = torch.cat([inputs, flat], 1)
        hidden = mlp(first, deep)
        scores = reference.cross_scores(first, cross, of_cross) + bias
        return scores + functional.linear(hidden, of_deep)[:, 0]
    # With the zeros in front, the vectors are aligned too.
    zeros = -width % alignment(flat)
    first = torch.cat([functional.pad(inputs, (zeros, 0)), flat], 1)
    return _Dcn.apply(kernels, [len(group) for group in groups], first, *_flat(groups))


def standardize(numbers: Tensor, mean: Tensor, std: Tensor, *, takes_logs: bool, limit: float) -> Tensor:
    """Map [rows, n] to float32 [rows, 2n]: each number's z-score within ±limit, then whether it is NaN.

    It computes in float64, on the numbers or on their signed logarithms.
    """
    kernels = None if numbers.requires_grad else _fused_kernels(numbers, mean, std)
    return (kernels or reference).standardize(numbers, mean, std, takes_logs, limit)


class _LogisticLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        loss, slopes = kernels.logistic_loss(logits, labels, weights)
        ctx.save_for_backward(slopes)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.saved_tensors[0] * grad, None, None


def logistic_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sum of the rows' binary cross-entropies. Each argument is [rows]."""
    if not (logits.dim() == 1 and logits.shape == labels.shape == weights.shape):
        shapes = [list(tensor.shape) for tensor in (logits, labels, weights)]
        raise ValueError(f"logits, labels and weights must all be [rows], but they are {shapes}")
    kernels = _fused_kernels(logits, labels, weights)
    if kernels is not None:
        return _LogisticLoss.apply(kernels, logits, labels, weights)
    targets = labels.to(logits.dtype)
    return functional.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")
