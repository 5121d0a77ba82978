"""The dot interaction: a small matmul for each sample, in scratch that stays in the first cache."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from hashweave.backends.cpu.bags import flat, share
from hashweave.backends.cpu.registers import LANES, SQUARE, load, multiply_add, splat, store, transpose_square
from hashweave.backends.cpu.runs import add_run, copy_run
from hashweave.backends.cpu.threads import run
from hashweave.backends.cpu.vectors import LINE_BYTES, prefetch_row
from hashweave.backends.interaction import interaction_width
from hashweave.jit import Kernel, helper
from hashweave.pages import allocate

_ROWS = 4  # of a block; with two registers a row, that hides the latency of AVX2's multiply-add


@helper
def _padded(count: int) -> int:
    return (count + LANES - 1) & -LANES


@helper
def _scratch(count: int, one: Any) -> np.ndarray:
    """Zeros that start at a cache line, so that no register's load spans two."""
    buffer = np.zeros(count + LANES, type(one))
    return buffer[(LINE_BYTES - np.int64(buffer.ctypes.data) % LINE_BYTES) % LINE_BYTES // buffer.itemsize :]


@helper
def _prefetch_rows(sparse: np.ndarray, sample: int, top: int, count: int, dim: int) -> None:
    """Prefetch a block of the next sample, which then arrives while this one is multiplied."""
    for row in range(top, min(top + _ROWS, count - 1)):
        prefetch_row(sparse, ((sample + 1) * (count - 1) + row) * dim, dim)


@helper
def _multiply_block(
    result: np.ndarray, left: np.ndarray, right: np.ndarray, top: int, column: int, depth: int, width: int
) -> None:
    """_ROWS by LANES of result[:, width] = left[:, padded depth] @ right[depth, width]."""
    zero = result.dtype.type(0)
    stride = _padded(depth)
    first = splat(zero)
    second = first
    third = first
    fourth = first
    for step in range(depth):
        values = load(right, step * width + column, zero)
        at = top * stride + step
        first = multiply_add(splat(left[uint64(at)]), values, first)
        second = multiply_add(splat(left[uint64(at + stride)]), values, second)
        third = multiply_add(splat(left[uint64(at + 2 * stride)]), values, third)
        fourth = multiply_add(splat(left[uint64(at + 3 * stride)]), values, fourth)
    store(result, top * width + column, first)
    store(result, (top + 1) * width + column, second)
    store(result, (top + 2) * width + column, third)
    store(result, (top + 3) * width + column, fourth)


@helper
def _stack(
    stacked: np.ndarray, dense: np.ndarray, sparse: np.ndarray, sample: int, count: int, dim: int, one: Any
) -> None:
    copy_run(stacked, 0, dense, sample * dim, one, dim)
    for row in range(1, count):
        copy_run(stacked, row * _padded(dim), sparse, (sample * (count - 1) + row - 1) * dim, one, dim)


@helper
def _partners(row: int, count: int, by_upper: bool) -> tuple[int, int]:
    """The vectors whose products with this one stand side by side in the result."""
    return (row + 1, count) if by_upper else (0, row)


def _interact_kernel() -> Kernel:
    def interact_kernel(
        part: int, parts: int, result: np.ndarray, dense: np.ndarray, sparse: np.ndarray, batch: int,
        count: int, dim: int, width: int, by_upper: bool, one: Any,
    ) -> None:  # fmt: skip
        side = _padded(count)
        stride = _padded(dim)
        stacked = _scratch(side * stride, one)
        transposed = _scratch(stride * side, one)
        products = _scratch(side * side, one)
        line = _scratch(width, one)
        first, last = share(part, parts, batch)
        for sample in range(first, last):
            _stack(stacked, dense, sparse, sample, count, dim, one)
            for column in range(0, dim, SQUARE):
                for row in range(0, count, SQUARE):
                    transpose_square(
                        transposed, column * side + row, side, stacked, row * stride + column, stride
                    )
            for top in range(0, count, _ROWS):
                _prefetch_rows(sparse, sample, top, count, dim)
                begin, end = _partners(top if by_upper else min(top + _ROWS, count) - 1, count, by_upper)
                for column in range(begin & -LANES, end, LANES):
                    _multiply_block(products, stacked, transposed, top, column, dim, side)
            copy_run(line, 0, stacked, 0, one, dim)
            to = dim
            for row in range(count):
                begin, end = _partners(row, count, by_upper)
                copy_run(line, to, products, row * side + begin, one, end - begin)
                to += end - begin
            copy_run(result, sample * width, line, 0, one, width)

    return interact_kernel


def _gradients_kernel() -> Kernel:
    def gradients_kernel(
        part: int, parts: int, dense_grad: np.ndarray, sparse_grad: np.ndarray, grad: np.ndarray,
        dense: np.ndarray, sparse: np.ndarray, batch: int, count: int, dim: int, width: int, by_upper: bool,
        one: Any,
    ) -> None:  # fmt: skip
        side = _padded(count)
        stride = _padded(dim)
        stacked = _scratch(side * stride, one)
        totals = _scratch(side * stride, one)
        factors = _scratch(side * side, one)
        line = _scratch(width, one)
        first, last = share(part, parts, batch)
        for sample in range(first, last):
            _stack(stacked, dense, sparse, sample, count, dim, one)
            copy_run(line, 0, grad, sample * width, one, width)
            pair = uint64(dim)
            for row in range(count):
                begin, end = _partners(row, count, by_upper)
                for partner in range(begin, end):
                    factors[uint64(row * side + partner)] = line[pair]
                    factors[uint64(partner * side + row)] = line[pair]
                    pair += uint64(1)
            for top in range(0, count, _ROWS):
                _prefetch_rows(sparse, sample, top, count, dim)
                _prefetch_rows(sparse_grad, sample, top, count, dim)
                for column in range(0, dim, LANES):
                    _multiply_block(totals, factors, stacked, top, column, count, stride)
            add_run(totals, 0, line, 0, one, dim)
            copy_run(dense_grad, sample * dim, totals, 0, one, dim)
            for row in range(1, count):
                copy_run(sparse_grad, (sample * (count - 1) + row - 1) * dim, totals, row * stride, one, dim)

    return gradients_kernel


def _run(kernel: Callable[[], Kernel], width: int, by_upper: bool, *tensors: Tensor) -> None:
    sparse = tensors[-1]
    batch, features, dim = sparse.shape
    one = np.float64(1) if sparse.dtype == torch.float64 else np.float32(1)
    run(kernel, (), 4 * sparse.numel(), *map(flat, tensors), batch, features + 1, dim, width, by_upper, one)


def interact(dense: Tensor, sparse: Tensor, by_upper: bool, pad_to: int) -> Tensor:
    batch, features, dim = sparse.shape
    result = allocate(dense, (batch, interaction_width(features, dim, pad_to)), dtype=dense.dtype)
    _run(_interact_kernel, result.shape[1], by_upper, result, dense, sparse)
    return result


def interaction_gradients(
    grad: Tensor, dense: Tensor, sparse: Tensor, by_upper: bool
) -> tuple[Tensor, Tensor]:
    dense_grad, sparse_grad = (allocate(like, like.shape, dtype=like.dtype) for like in (dense, sparse))
    _run(_gradients_kernel, grad.shape[1], by_upper, dense_grad, sparse_grad, grad, dense, sparse)
    return dense_grad, sparse_grad
