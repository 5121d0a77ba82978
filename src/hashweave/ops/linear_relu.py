"""A linear layer and its ReLU, with the bias and the ReLU inside the vendor's matmul."""

from typing import Any

import torch
from torch import Tensor

from hashweave import backends
from hashweave._compat import addmm_relu, is_traced, never_compiled
from hashweave.arguments import FLOAT_DTYPES
from hashweave.ops.modes import PLAIN_TYPES, autocast, is_plain, is_transformed


def _forward(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # cuBLASLt fuses a ReLU only behind a bias.
    return addmm_relu(weight.new_zeros(len(weight)) if bias is None else bias, inputs, weight.T)


class _LinearReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = _forward(inputs, weight, bias)
        ctx.save_for_backward(
            inputs if weight.requires_grad else None, weight if inputs.requires_grad else None, output
        )
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return _backward(ctx, *grads)


@never_compiled
def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs, weight, output = ctx.saved_tensors
    kernels = backends.kernels_beside(grad, on_reference=not is_plain(grad))
    masked, bias_grad = kernels.relu_gradients(grad, output)
    return (
        masked @ weight if ctx.needs_input_grad[0] else None,
        masked.T @ inputs if ctx.needs_input_grad[1] else None,
        bias_grad if ctx.needs_input_grad[2] else None,
    )


def _can_fuse(inputs: Tensor, weight: Tensor) -> bool:
    """Return whether to fuse. Compilers, transforms and faulty inputs get torch's two operators."""
    if backends.override.reference or is_traced() or torch.jit.is_tracing():
        return False
    if is_transformed():
        return False
    if not all(type(tensor) in PLAIN_TYPES and tensor.dtype in FLOAT_DTYPES for tensor in (inputs, weight)):
        return False
    is_dense = inputs.layout == torch.strided and not inputs.is_nested
    return is_dense and weight.device.type in ("cpu", "cuda") and inputs.shape[-1:] == weight.shape[1:]


def linear_relu(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _can_fuse(inputs, weight):
        return torch.relu(torch.nn.functional.linear(inputs, weight, bias))
    rows = autocast(inputs)
    weight = autocast(weight)
    bias = None if bias is None else autocast(bias)
    apply: Any = _LinearReLU.apply if torch.is_grad_enabled() else _forward
    if inputs.dim() == 2:
        return apply(rows, weight, bias)
    # A true view, so that autograd sees a change in place to the output that it keeps.
    return apply(rows.reshape(-1, rows.shape[-1]), weight, bias).view(*inputs.shape[:-1], len(weight))
