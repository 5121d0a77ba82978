"""Buffers for the sums of the rows that a batch reads, whose number only the GPU knows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.addresses import number_pieces, piece_columns
from hashweave.backends.cuda.entries import Entries
from hashweave.backends.cuda.launch import WARPS, ceil_div, cut_into_pieces, launch, unfilled
from hashweave.backends.lookup import table_lookup

_PER_PROGRAM = 4096
_MARKS_PER_PROGRAM = 512
_STORES_PER_THREAD = 4


@triton.jit(do_not_specialize=["entry_count"])
def mark_kernel(
    marks: tl.tensor, keys: tl.tensor, sources: tl.tensor, entry_count: tl.int32, PER_PROGRAM: tl.constexpr
) -> None:
    entry = tl.program_id(0) * PER_PROGRAM + tl.arange(0, PER_PROGRAM)
    counts = tl.load(sources + entry, entry < entry_count, other=-1) >= 0
    tl.store(marks + tl.load(keys + entry, counts, other=0) + 1, 1, counts)


def rank_rows(entries: Entries, rows: int) -> Tensor:
    """[rows + 1]: how many rows before each were read."""
    marks = entries.keys.new_zeros(rows + 1, dtype=torch.int32)
    count = len(entries.keys)
    programs = ceil_div(count, _MARKS_PER_PROGRAM)
    launch(mark_kernel, programs, marks, entries.keys, entries.sources, count, _MARKS_PER_PROGRAM)
    return marks.cumsum_(0)


@triton.jit
def clear_kernel(target: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, PER_PROGRAM: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * PER_PROGRAM + tl.arange(0, PER_PROGRAM)
    tl.store(target + at, 0, at < tl.load(count).to(tl.int64) * WIDTH)


def cleared_rows(count: Tensor, capacity: int, width: int, dtype: torch.dtype) -> Tensor:
    """Return [capacity, width], of which the first `count` rows are zeros and the rest undefined."""
    rows = unfilled(count, (capacity, width), dtype=dtype)
    launch(clear_kernel, ceil_div(rows.numel(), _PER_PROGRAM), rows, count, width, _PER_PROGRAM)
    return rows


@triton.jit(do_not_specialize=["rows"])
def expand_rows_kernel(
    target: tl.tensor,
    sums: tl.tensor,
    ranks: tl.tensor,
    rows: tl.int64,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK_PIECES: tl.constexpr,
    PIECES: tl.constexpr,
    TILE_PIECES: tl.constexpr,
) -> None:
    row, piece = number_pieces(TILE_PIECES, PIECES, tl.int64)
    _, columns, exists = piece_columns(piece, DIM, DIM, WIDTH, CHUNK_PIECES)
    live = row < rows
    rank = tl.load(ranks + row, live, other=0).to(tl.int64)
    was_read = tl.load(ranks + row + 1, live, other=0) > rank
    values = tl.load(sums + ((rank * DIM)[:, None] + columns), was_read[:, None] & exists, other=0)
    at = (row * DIM)[:, None] + columns
    tl.store(target + at, values.to(target.dtype.element_ty), live[:, None] & exists)


def expand_rows(sums: Tensor, ranks: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the whole flat table: each sum in its row, and zeros in the others."""
    rows = len(ranks) - 1
    dim = sums.shape[1]
    target = unfilled(sums, (rows * dim,), dtype=dtype)
    pieces = cut_into_pieces(table_lookup(rows, dim))
    tile = pieces.per_warp(dtype.itemsize) * WARPS * _STORES_PER_THREAD
    programs = ceil_div(rows * pieces.per_vector, tile)
    launch(
        expand_rows_kernel, programs, target, sums, ranks, rows, dim, **pieces.constexprs(), TILE_PIECES=tile
    )
    return target
