"""A hashed matrix as four operators. Each one's gradients are others of the four.

`multiply` and `expand` read the memory. `fold_product` and `fold` are their transposes.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hashweave import backends
from hashweave._compat import is_forward_ad_active, never_compiled
from hashweave.backends.lookup import sum_dtype
from hashweave.backends.matrix import Corner, Matrix, outputs_and_depth, tile_size
from hashweave.backends.reference.matrix import read_panel
from hashweave.ops.checks import check_matrix_memory, check_product
from hashweave.ops.define import library, register, run_below_autograd
from hashweave.ops.eager import NO_FORWARD_MODE, EagerFunction, refuse_transforms
from hashweave.ops.inductor import fake_memory_gradient
from hashweave.ops.modes import autocast, autocast_dtype, is_in_plain_backward, needs_autograd
from hashweave.ops.prepare import reshaped
from hashweave.ops.shared_gradient import shared_gradient, token_gradient
from hashweave.pages import allocate

_MATRIX_ARGUMENTS = (
    "Tensor constants, str scheme, int rows, int columns, int tile_rows, int tile_columns, int align, "
    "bool signed, float scale, bool wraps"
)
_FIELDS = len(Matrix._fields)


def _readable(memory: Tensor, matrix: Matrix) -> Tensor:
    """Return the memory flat, and with its start repeated at the end if tiles wrap around."""
    flat = memory.contiguous().view(-1)
    return torch.cat([flat, flat[: tile_size(matrix) - 1]]) if matrix.wraps else flat


@contextlib.contextmanager
def _writable(target: Tensor, matrix: Matrix) -> Iterator[Tensor]:
    if not matrix.wraps:
        yield target
        return
    longer = target.new_zeros(len(target) + tile_size(matrix) - 1)
    yield longer
    target += longer[: len(target)]
    target[: tile_size(matrix) - 1] += longer[len(target) :]


def _unwrapped(matrix: Matrix) -> Matrix:
    """Return the matrix as it lies in the buffers of `_readable` and `_writable`, where no tile wraps."""
    return matrix._replace(wraps=False) if matrix.wraps else matrix


def _multiply(
    inputs: Tensor, memory: Tensor, bias: Tensor | None, flipped: bool, constants: Tensor, matrix: Matrix
) -> Tensor:
    check_product(inputs, memory, bias, matrix, flipped)  # here too, for an exported program
    return backends.kernels_beside(memory).multiply(
        inputs, _readable(memory, matrix), bias, constants, _unwrapped(matrix), flipped
    )


def _expand(memory: Tensor, constants: Tensor, matrix: Matrix) -> Tensor:
    dense = allocate(memory, (matrix.rows, matrix.columns), dtype=memory.dtype)
    backends.kernels_beside(memory).expand(
        dense, _readable(memory, matrix), constants, _unwrapped(matrix), Corner()
    )
    return dense


def _add_product(target: Tensor, left: Tensor, right: Tensor, constants: Tensor, matrix: Matrix) -> None:
    if len(left):
        with _writable(target, matrix) as sums:
            backends.kernels_beside(target).add_product(sums, left, right, constants, _unwrapped(matrix))


def _cleared(like: Tensor, numel: int, dtype: torch.dtype) -> Tensor:
    return allocate(like, (numel,), dtype=sum_dtype(dtype)).zero_()


def _fold_product(
    left: Tensor, right: Tensor, numel: int, dtype: torch.dtype, constants: Tensor, matrix: Matrix
) -> Tensor:
    target = _cleared(left, numel, dtype)
    _add_product(target, left, right, constants, matrix)
    return target.to(dtype)


def _fold(dense: Tensor, numel: int, constants: Tensor, matrix: Matrix) -> Tensor:
    target = _cleared(dense, numel, dense.dtype)
    with _writable(target, matrix) as sums:
        backends.kernels_beside(dense).accumulate(
            dense.contiguous(), sums, constants, _unwrapped(matrix), Corner()
        )
    return target.to(dense.dtype)


def _define(name: str, leading_schema: str, run: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    def regrouping(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *arguments: function(*arguments[:-_FIELDS], Matrix(*arguments[-_FIELDS:]))

    arguments = f"{leading_schema}, {_MATRIX_ARGUMENTS}"
    return register(name, arguments, "Tensor", regrouping(never_compiled(run)), regrouping(fake))


def _fake_multiply(
    inputs: Tensor, memory: Tensor, bias: Tensor | None, flipped: bool, constants: Tensor, matrix: Matrix
) -> Tensor:
    return inputs.new_empty(inputs.shape[0], outputs_and_depth(matrix, flipped)[0])


multiply = _define(
    "multiply", "Tensor inputs, Tensor memory, Tensor? bias, bool flipped", _multiply, _fake_multiply
)
expand = _define(
    "expand",
    "Tensor memory",
    _expand,
    lambda memory, _, matrix: memory.new_empty(matrix.rows, matrix.columns),
)
fold_product = _define(
    "fold_product",
    "Tensor left, Tensor right, SymInt numel, ScalarType dtype",
    _fold_product,
    lambda left, right, numel, dtype, *_: fake_memory_gradient(left, numel, dtype),
)
fold = _define(
    "fold",
    "Tensor dense, SymInt numel",
    _fold,
    lambda dense, numel, *_: fake_memory_gradient(dense, numel, dense.dtype),
)


def _save(ctx: Any, inputs: tuple[Any, ...], *tensors: Tensor | None) -> None:
    ctx.matrix = Matrix(*inputs[-_FIELDS:])
    ctx.save_for_backward(*tensors, inputs[-_FIELDS - 1])


def _padded(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


def _save_factors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, memory, _, ctx.flipped = inputs[:4]
    ctx.shape = memory.shape
    ctx.dtype = memory.dtype
    _save(ctx, inputs, values if memory.requires_grad else None, memory if values.requires_grad else None)


@never_compiled
def _multiply_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs, memory, constants = ctx.saved_tensors
    matrix = ctx.matrix
    inputs_grad = None
    memory_grad = None
    if 0 in grad.stride() or 1 not in grad.stride():  # each matmul would copy it
        grad = grad.contiguous()
    if ctx.needs_input_grad[0]:
        inputs_grad = run_below_autograd(multiply, grad, memory, None, not ctx.flipped, constants, *matrix)
    if ctx.needs_input_grad[1]:
        left, right = (inputs, grad) if ctx.flipped else (grad, inputs)

        def alone(dtype: torch.dtype) -> Tensor:
            return run_below_autograd(fold_product, left, right, ctx.shape.numel(), dtype, constants, *matrix)

        shared = getattr(ctx, "shared", None)
        if shared is not None and is_in_plain_backward(grad):
            shared.add(alone, lambda target: _add_product(target, left, right, constants, matrix))
        else:
            memory_grad = reshaped(alone(ctx.dtype), *ctx.shape)
    return _padded(ctx, inputs_grad, memory_grad, grad.sum(0) if ctx.needs_input_grad[2] else None)


def _fold_product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, constants = ctx.saved_tensors
    return _padded(
        ctx,
        multiply(right, grad, None, False, constants, *ctx.matrix) if ctx.needs_input_grad[0] else None,
        multiply(left, grad, None, True, constants, *ctx.matrix) if ctx.needs_input_grad[1] else None,
    )


def _save_shape(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape
    _save(ctx, inputs)


def _expand_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _padded(ctx, fold(grad, ctx.shape.numel(), *ctx.saved_tensors, *ctx.matrix).view(ctx.shape))


for _operator, _backward, _setup in (
    (multiply, _multiply_backward, _save_factors),
    (fold_product, _fold_product_backward, lambda ctx, inputs, output: _save(ctx, inputs, *inputs[:2])),
    (expand, _expand_backward, _save_shape),
    (fold, lambda ctx, grad: _padded(ctx, expand(grad, *ctx.saved_tensors, *ctx.matrix)), _save_shape),
):
    torch.library.register_autograd(_operator, _backward, setup_context=_setup, lib=library)


class _EagerMultiply(EagerFunction):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, ctx.shared, _ = arguments
        output = run_below_autograd(multiply, *inputs)
        _save_factors(ctx, tuple(inputs), output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return *_multiply_backward(ctx, *grads)[:-1], token_gradient(ctx.shared)


@never_compiled
def _multiply_eagerly(*inputs: Any) -> Tensor:
    if not needs_autograd():
        return run_below_autograd(multiply, *inputs)
    shared = shared_gradient(inputs[1])
    return _EagerMultiply.apply(*inputs, shared, None if shared is None else shared.token)


def _by_reference(memory: Tensor, constants: Tensor, matrix: Matrix) -> Tensor:
    return read_panel((matrix.rows, matrix.columns), memory, constants, matrix, Corner())


def materialize(memory: Tensor, constants: Tensor, matrix: Matrix) -> Tensor:
    check_matrix_memory(memory, matrix)
    if backends.uses_reference():
        return _by_reference(memory, constants, matrix).to(memory.dtype)
    refuse_transforms()
    if is_forward_ad_active() and forward_ad.unpack_dual(memory).tangent is not None:
        raise NotImplementedError(NO_FORWARD_MODE)
    return expand(memory, constants, *matrix)


def linear(
    inputs: Tensor, memory: Tensor, bias: Tensor | None, constants: Tensor, matrix: Matrix, flipped: bool
) -> Tensor:
    """`inputs @ W.T + bias`, or with W itself if flipped, for any leading dimensions."""
    check_product(inputs, memory, bias, matrix, flipped)
    given = inputs.dtype
    inputs = autocast(inputs)
    dtype = autocast_dtype(memory)
    if inputs.dtype != dtype:
        raise TypeError(f"the input is {given}, but the layer's memory is {memory.dtype}")
    bias = bias if bias is None or bias.dtype == dtype else bias.to(dtype)
    if backends.uses_reference():
        dense = _by_reference(memory, constants, matrix).to(dtype)
        return torch.nn.functional.linear(inputs, dense.T if flipped else dense, bias)
    refuse_transforms()
    outputs, depth = outputs_and_depth(matrix, flipped)
    apply = multiply if torch.compiler.is_compiling() else _multiply_eagerly
    if inputs.dim() == 2:
        return apply(inputs, memory, bias, flipped, constants, *matrix)
    result = apply(inputs.reshape(-1, depth), memory, bias, flipped, constants, *matrix)
    return reshaped(result, *inputs.shape[:-1], outputs)
