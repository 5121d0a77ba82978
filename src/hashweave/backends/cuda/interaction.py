"""The dot interaction: a small matmul for each sample, with nothing stacked or stored in between."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_hip

from hashweave.backends.cuda.launch import (
    MIN_DOT_SIZE,
    TRITON_DTYPES,
    ceil_div,
    dot_precision,
    launch,
    next_power_of_2,
    unfilled,
)
from hashweave.backends.interaction import interaction_width
from hashweave.backends.lookup import sum_dtype

_MAX_VECTORS = 32
# Of each vector, in one step.
_FORWARD_BYTES = 128
_BACKWARD_BYTES = 256


@triton.jit
def _places(
    dense: tl.tensor, sparse: tl.tensor, sample: tl.tensor, vectors: tl.tensor, columns: tl.tensor,
    COUNT: tl.constexpr, DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Pointers to a block of the stacked vectors, and which of them exist."""
    is_dense = vectors == 0
    in_dense = dense + sample * DIM
    in_sparse = sparse + (sample * (COUNT - 1) + vectors - 1) * DIM
    if is_hip():  # AMD's compiler crashes on a choice between the pointers of two tensors
        starts = tl.where(is_dense, in_dense.to(tl.int64), in_sparse.to(tl.int64)).to(dense.dtype)
    else:
        starts = tl.where(is_dense, in_dense, in_sparse)
    return starts[:, None] + columns[None, :], (vectors < COUNT)[:, None] & (columns < DIM)[None, :]


@triton.jit
def _pair_number(low: tl.tensor, high: tl.tensor, COUNT: tl.constexpr, BY_UPPER: tl.constexpr) -> tl.tensor:
    return (low * (2 * COUNT - 3 - low) >> 1) + high - 1 if BY_UPPER else (high * (high - 1) >> 1) + low


@triton.jit
def interact_kernel(
    result: tl.tensor,
    dense: tl.tensor,
    sparse: tl.tensor,
    COUNT: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_UPPER: tl.constexpr,
    SUM: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (COUNT + BLOCK - 1) // BLOCK
    sample = (tl.program_id(0) // BLOCKS).to(tl.int64)
    block = tl.program_id(0) % BLOCKS
    result += sample * WIDTH
    rows = block * BLOCK + tl.arange(0, BLOCK)
    for other in range(BLOCKS):
        if other >= block if BY_UPPER else other <= block:
            partners = other * BLOCK + tl.arange(0, BLOCK)
            products = tl.zeros([BLOCK, BLOCK], SUM)
            for first in range(0, DIM, BLOCK_DIM):
                columns = first + tl.arange(0, BLOCK_DIM)
                places, exists = _places(dense, sparse, sample, rows, columns, COUNT, DIM)
                left = tl.load(places, exists, other=0)
                right = left
                if BLOCKS > 1:
                    places, exists = _places(dense, sparse, sample, partners, columns, COUNT, DIM)
                    right = tl.load(places, exists, other=0)
                products = tl.dot(left, tl.trans(right), products, input_precision=PRECISION, out_dtype=SUM)
            low, high = (rows[:, None], partners[None, :]) if BY_UPPER else (partners[None, :], rows[:, None])
            pairs = result + DIM + _pair_number(low, high, COUNT, BY_UPPER)
            tl.store(pairs, products, (low < high) & (high < COUNT))
    if block == 0:
        for first in range(0, DIM, BLOCK_DIM):
            dense_columns = first + tl.arange(0, BLOCK_DIM)
            tl.store(
                result + dense_columns,
                tl.load(dense + sample * DIM + dense_columns, dense_columns < DIM),
                dense_columns < DIM,
            )
        for first in range(DIM + COUNT * (COUNT - 1) // 2, WIDTH, BLOCK):
            padding = first + tl.arange(0, BLOCK)
            tl.store(result + padding, 0.0, padding < WIDTH)


@triton.jit
def interaction_gradients_kernel(
    dense_grad: tl.tensor,
    sparse_grad: tl.tensor,
    grad: tl.tensor,
    dense: tl.tensor,
    sparse: tl.tensor,
    COUNT: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_UPPER: tl.constexpr,
    SUM: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (COUNT + BLOCK - 1) // BLOCK
    sample = (tl.program_id(0) // BLOCKS).to(tl.int64)
    grad += sample * WIDTH
    rows = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    for first in range(0, DIM, BLOCK_DIM):
        columns = first + tl.arange(0, BLOCK_DIM)
        total = tl.zeros([BLOCK, BLOCK_DIM], SUM)
        for other in range(BLOCKS):
            partners = other * BLOCK + tl.arange(0, BLOCK)
            places, exists = _places(dense, sparse, sample, partners, columns, COUNT, DIM)
            vectors = tl.load(places, exists, other=0)
            low = tl.minimum(rows[:, None], partners[None, :])
            high = tl.maximum(rows[:, None], partners[None, :])
            pairs = grad + DIM + _pair_number(low, high, COUNT, BY_UPPER)
            factors = tl.load(pairs, (low < high) & (high < COUNT), other=0)
            total = tl.dot(factors, vectors, total, input_precision=PRECISION, out_dtype=SUM)
        passed_on = tl.load(grad + columns, columns < DIM).to(SUM)
        total = tl.where((rows == 0)[:, None], total + passed_on[None, :], total)
        targets, wanted = _places(dense_grad, sparse_grad, sample, rows, columns, COUNT, DIM)
        tl.store(targets, total, wanted)


def _run(kernel: Any, step_bytes: int, width: int, by_upper: bool, *tensors: Tensor) -> None:
    sparse = tensors[-1]
    batch, features, dim = sparse.shape
    block = min(max(next_power_of_2(features + 1), MIN_DOT_SIZE), _MAX_VECTORS)
    launch(
        kernel,
        batch * ceil_div(features + 1, block),
        *(tensor.contiguous() for tensor in tensors),
        COUNT=features + 1,
        DIM=dim,
        WIDTH=width,
        BY_UPPER=by_upper,
        SUM=TRITON_DTYPES[sum_dtype(sparse.dtype)],
        PRECISION=dot_precision(sparse.dtype),
        BLOCK=block,
        BLOCK_DIM=max(min(next_power_of_2(dim), step_bytes // sparse.itemsize), MIN_DOT_SIZE),
        num_warps=1,
    )


def interact(dense: Tensor, sparse: Tensor, by_upper: bool, pad_to: int) -> Tensor:
    batch, features, dim = sparse.shape
    result = unfilled(dense, (batch, interaction_width(features, dim, pad_to)), dtype=dense.dtype)
    _run(interact_kernel, _FORWARD_BYTES, result.shape[1], by_upper, result, dense, sparse)
    return result


def interaction_gradients(
    grad: Tensor, dense: Tensor, sparse: Tensor, by_upper: bool
) -> tuple[Tensor, Tensor]:
    dense_grad, sparse_grad = (unfilled(like, like.shape, dtype=like.dtype) for like in (dense, sparse))
    _run(
        interaction_gradients_kernel,
        _BACKWARD_BYTES,
        grad.shape[1],
        by_upper,
        dense_grad,
        sparse_grad,
        grad,
        dense,
        sparse,
    )
    return dense_grad, sparse_grad
