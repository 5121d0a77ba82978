"""Gradients as rows of the slots that were read. Counting those would stall the host, so some are spare."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.addresses import number_pieces, piece_columns
from hashweave.backends.cuda.compact import cleared_rows
from hashweave.backends.cuda.entries import Entries, list_entries, load_shares
from hashweave.backends.cuda.launch import WARPS, ceil_div, cut_into_pieces, launch, unfilled
from hashweave.backends.cuda.ordered import add_in_order, sort_chunks
from hashweave.backends.lookup import Bags, Lookup, sum_dtype
from hashweave.backends.rows import (
    SPARE,
    Contribution,
    has_only_spares,
    in_rows,
    may_touch_nothing,
    widest_row,
    without_spares,
)

CODES_PER_PROGRAM = 1024
_STORES_PER_THREAD = 4


@triton.jit(do_not_specialize=["count", "capacity"])
def ranks_kernel(
    codes: tl.tensor,
    runs: tl.tensor,
    ranked: tl.tensor,
    slots: tl.tensor,
    sums: tl.tensor,
    count: tl.int64,
    capacity: tl.int64,
    SUMMED: tl.constexpr,
    PER_PROGRAM: tl.constexpr,
) -> None:
    """Without `ranked`, counts the runs that begin in each program. With it, `runs` ends with their total."""
    program = tl.program_id(0)
    programs = tl.num_programs(0)
    at = program.to(tl.int64) * PER_PROGRAM + tl.arange(0, PER_PROGRAM)
    code = tl.load(codes + at, at < count, other=-1)
    begins = (code >= 0) & (code >> 1 != tl.load(codes + at - 1, (at > 0) & (at < count), other=-1) >> 1)
    if ranked is None:
        tl.store(runs + program, tl.sum(begins.to(tl.int32)))
        tl.store(slots + at, -1, at < capacity)
    else:
        if SUMMED:
            before = tl.load(runs + program - 1, program > 0, other=0)
        else:
            earlier = tl.arange(0, PER_PROGRAM)
            before = tl.sum(tl.load(runs + earlier, earlier < program, other=0))
        rank = before + tl.cumsum(begins.to(tl.int32)) - 1
        tl.store(ranked + at, tl.where(code >= 0, 2 * rank + (code & 1), -1), at < count)
        tl.store(slots + rank, code >> 1, begins)
        if sums is not None:
            tl.store(sums + rank, 0, begins)
        tl.store(runs + programs + tl.zeros_like(at), rank + 1, at == count - 1)


def _rank_slots(codes: Tensor, capacity: int, sums: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """For sorted codes: the distinct slots, the codes of their places in that list, and their number.

    It also clears `sums` at those places, which saves rows of one element a launch.
    """
    programs = ceil_div(len(codes), CODES_PER_PROGRAM)
    slots, runs = (unfilled(codes, (length,), dtype=torch.int64) for length in (capacity, programs + 1))
    ranked = unfilled(codes, codes.shape, dtype=codes.dtype)
    summed = programs > CODES_PER_PROGRAM  # else each program sums for itself, which saves two launches
    shared = (slots, sums, len(codes), capacity, summed, CODES_PER_PROGRAM)
    launch(ranks_kernel, programs, codes, runs, None, *shared)
    if summed:
        runs[:-1].cumsum_(0)
    launch(ranks_kernel, programs, codes, runs, ranked, *shared)
    return slots, ranked, runs[-1:]


def sum_in_order(
    part: Contribution, numel: int, width: int, dtype: torch.dtype, *, clear_spares: bool = False
) -> tuple[Tensor, Tensor]:
    """The values and indices of a RowGradient, with the same bits on every run. It sorts the addresses."""
    grad, winners, bags, lookup = part
    entries = list_entries(grad, winners, dtype, bags, lookup, grouped=False)
    codes, origins = sort_chunks(entries, numel, bags, lookup, width)
    capacity = min(len(codes), numel // width)
    values = unfilled(codes, (capacity, 1), dtype=dtype) if width == 1 and not clear_spares else None
    indices, ranked, count = _rank_slots(codes, capacity, values)
    if clear_spares:
        values = codes.new_full((capacity, width), -0.0, dtype=dtype)
    elif values is None:
        values = cleared_rows(count, capacity, width, dtype)
    add_in_order(values, entries, ranked, origins, in_rows(lookup, width))
    return values, indices


@triton.jit(do_not_specialize=["entry_count"])
def shares_kernel(
    target: tl.tensor,
    grad: tl.tensor,
    winners: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    positions: tl.tensor,
    UNIT: tl.constexpr,
    entry_count: tl.int32,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK_PIECES: tl.constexpr,
    PIECES: tl.constexpr,
    TILE_PIECES: tl.constexpr,
) -> None:
    entry, piece = number_pieces(TILE_PIECES, PIECES)
    _, columns, exists = piece_columns(piece, DIM, DIM, WIDTH, CHUNK_PIECES)
    live = entry < entry_count
    source = tl.load(sources + entry, live, other=-1)
    values = load_shares(
        grad, winners, factors, positions, UNIT, entry, source, columns, exists, target.dtype.element_ty
    )
    values *= tl.where(source < 0, -1, 1).to(values.dtype)[:, None]  # a spare is -0.0
    tl.store(target + ((entry.to(tl.int64) * DIM)[:, None] + columns), values, live[:, None] & exists)


def _list_shares(entries: Entries, count: int, dtype: torch.dtype, lookup: Lookup) -> Tensor:
    rows = unfilled(entries.keys, (count, lookup.dim), dtype=dtype)
    pieces = cut_into_pieces(lookup)
    tile = pieces.per_warp(dtype.itemsize) * WARPS * _STORES_PER_THREAD
    launch(
        shares_kernel,
        ceil_div(count * pieces.per_vector, tile),
        rows,
        entries.grad,
        entries.winners,
        *entries[3:],
        count,
        lookup.dim,
        **pieces.constexprs(),
        TILE_PIECES=tile,
    )
    return rows


def scatter_sparse(
    grad: Tensor, winners: Tensor | None, numel: int, dtype: torch.dtype, bags: Bags, lookup: Lookup
) -> tuple[Tensor, Tensor]:
    """Return a COO gradient. Spare rows hold -0.0 at a slot that was read, so that no other is stepped."""
    if lookup.scheme == "table" and dtype == sum_dtype(dtype):
        # A row for each id. An optimizer sorts them anyway, and in this dtype it loses nothing by adding.
        entries = list_entries(grad, winners, dtype, bags, lookup, grouped=False)
        count = min(len(entries.keys), bags.ids.numel())
        indices = entries.keys[:count]
        values = _list_shares(entries, count, dtype, lookup)
        if not may_touch_nothing(lookup):
            return indices, values
        indices = torch.where(entries.sources[:count] < 0, SPARE, indices)
    else:
        part = Contribution(grad, winners, bags, lookup)
        values, indices = sum_in_order(part, numel, widest_row(lookup), sum_dtype(dtype), clear_spares=True)
    if may_touch_nothing(lookup) and has_only_spares(indices):
        return indices.new_empty(0), values.new_empty((0, values.shape[1]), dtype=dtype)
    return without_spares(indices), values.to(dtype)
