"""One launch casts and pads many weights, and one more finishes all their gradients."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.launch import ceil_div, launch, unfilled

_BLOCK = tl.constexpr(1024)
_BAND_BLOCK = tl.constexpr(128)
_SUM_BLOCK = tl.constexpr(16)
_ALIGNMENT = 128  # elements, so that each result starts on a line of the cache
_MAX_TENSORS = 32  # in one launch, which has code and an argument for each


class Padding(NamedTuple):
    """A matrix lies at (`top`, `left`) in one of `shape`, among zeros. A vector is one row."""

    shape: tuple[int, ...]
    top: int = 0
    left: int = 0


@triton.jit
def _pack(
    target: tl.tensor, source: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr, OFFSET: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PADDED_ROWS: tl.constexpr, PADDED_COLUMNS: tl.constexpr,
    TOP: tl.constexpr, LEFT: tl.constexpr, IS_SUMMED: tl.constexpr,
) -> None:  # fmt: skip
    """The programs from FIRST to END serve this tensor."""
    program = tl.program_id(0)
    if program >= FIRST and program < END:
        places = (program - FIRST).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
        rows = places // PADDED_COLUMNS - TOP
        columns = places % PADDED_COLUMNS - LEFT
        exists = (rows >= 0) & (rows < ROWS) & (columns >= 0) & (columns < COLUMNS)
        values = tl.load(source + rows * COLUMNS + columns, exists, other=0)
        tl.store(target + OFFSET + places, values, places < PADDED_ROWS * PADDED_COLUMNS)


@triton.jit
def pack_kernel(target: tl.tensor, sources: tl.tuple, JOBS: tl.constexpr) -> None:
    for job in tl.static_range(len(sources)):
        _pack(target, sources[job], *JOBS[job])


@triton.jit
def _unpack(
    target: tl.tensor, source: tl.tensor, bands: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr,
    OFFSET: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PADDED_ROWS: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr, TOP: tl.constexpr, LEFT: tl.constexpr, IS_SUMMED: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    if program >= FIRST and program < END:
        if IS_SUMMED:
            columns = (program - FIRST) * _SUM_BLOCK + tl.arange(0, _SUM_BLOCK)
            total = tl.zeros([_BAND_BLOCK, _SUM_BLOCK], source.dtype.element_ty)
            for first in range(0, bands, _BAND_BLOCK):
                band = (first + tl.arange(0, _BAND_BLOCK)).to(tl.int64)[:, None]
                exists = (band < bands) & (columns < COLUMNS)[None, :]
                total += tl.load(source + band * PADDED_COLUMNS + LEFT + columns[None, :], exists, other=0)
            tl.store(target + OFFSET + columns, tl.sum(total, 0), columns < COLUMNS)
        else:
            places = (program - FIRST).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
            padded = (places // COLUMNS + TOP) * PADDED_COLUMNS + places % COLUMNS + LEFT
            values = tl.load(source + padded, places < ROWS * COLUMNS)
            tl.store(target + OFFSET + places, values, places < ROWS * COLUMNS)


@triton.jit(do_not_specialize=["bands"])
def unpack_kernel(target: tl.tensor, sources: tl.tuple, bands: tl.int32, JOBS: tl.constexpr) -> None:
    for job in tl.static_range(len(sources)):
        _unpack(target, sources[job], bands, *JOBS[job])


def _as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def _run(
    kernel: Any,
    sources: Sequence[Tensor],
    weights: Sequence[Tensor],
    paddings: Sequence[Padding],
    dtype: torch.dtype,
    *arguments: int,
) -> list[Tensor]:
    results = []
    for first in range(0, len(sources), _MAX_TENSORS):
        group = slice(first, first + _MAX_TENSORS)
        jobs = []
        views = []
        programs = 0
        size = 0
        for weight, padding in zip(weights[group], paddings[group], strict=True):
            shape = padding.shape if kernel is pack_kernel else weight.shape
            is_summed = kernel is unpack_kernel and len(padding.shape) == 1
            end = programs + ceil_div(math.prod(shape), (_SUM_BLOCK if is_summed else _BLOCK).value)
            sizes = (*_as_matrix(weight.shape), *_as_matrix(padding.shape))
            jobs.append((programs, end, size, *sizes, padding.top, padding.left, is_summed))
            views.append((size, shape))
            programs = end
            size += ceil_div(math.prod(shape), _ALIGNMENT) * _ALIGNMENT
        target = unfilled(sources[0], (size,), dtype=dtype)
        tensors = tuple(source.contiguous() for source in sources[group])
        launch(kernel, programs, target, tensors, *arguments, JOBS=tuple(jobs))
        results += [target[start : start + math.prod(shape)].view(shape) for start, shape in views]
    return results


def pack(weights: Sequence[Tensor], paddings: Sequence[Padding], dtype: torch.dtype) -> list[Tensor]:
    """Return padded copies in `dtype`."""
    return _run(pack_kernel, weights, weights, paddings, dtype)


def unpack(
    grads: Sequence[Tensor], weights: Sequence[Tensor], paddings: Sequence[Padding], bands: int
) -> list[Tensor]:
    """Return the weights' gradients from their copies'. A vector's comes as a row for each band of rows."""
    return _run(unpack_kernel, grads, weights, paddings, weights[0].dtype, bands)
