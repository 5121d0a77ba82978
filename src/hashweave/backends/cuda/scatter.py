"""The memory's gradient.

Click logs repeat a few ids thousands of times, and atomic adds to one address queue up. So repeats are
first brought side by side, and each thread sums a stretch of entries and adds once for each distinct id.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.addresses import (
    number_pieces,
    piece_columns,
    row_addressing,
    row_code,
    with_sign,
)
from hashweave.backends.cuda.bitmap import rank_in_bitmap
from hashweave.backends.cuda.compact import cleared_rows, expand_rows, rank_rows
from hashweave.backends.cuda.entries import Entries, list_entries, load_shares
from hashweave.backends.cuda.launch import WARPS, ceil_div, cut_into_pieces
from hashweave.backends.cuda.launcher import Launcher, kept
from hashweave.backends.cuda.ordered import add_in_order, sort_chunks
from hashweave.backends.lookup import Bags, Lookup, sum_dtype
from hashweave.backends.rows import in_rows

# Both divide a group. On an H100, 4 takes 20% longer than 16 on large batches, and so does 32 on small ones.
# From a million ids on, 32 saves 2% to 7% on an H200.
_SHORT_STRETCH = 16
_LONG_STRETCH = 32
_LARGE_BATCH = 2**20  # ids


def stretch_for(entries: Entries) -> int:
    return _LONG_STRETCH if entries.keys.numel() >= _LARGE_BATCH else _SHORT_STRETCH


@triton.jit(do_not_specialize=["stretches", "slots"])
def scatter_kernel(
    target: tl.tensor,
    grad: tl.tensor,
    winners: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    positions: tl.tensor,
    constants: tl.tensor,
    bitmap: tl.tensor,
    target_codes: tl.tensor,
    stretches: tl.int32,
    slots: tl.tensor,
    scale: tl.float64,
    CODE_OF: tl.constexpr,
    CODE: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    ALIGN: tl.constexpr,
    SIGNED: tl.constexpr,
    CHUNK_ROWS: tl.constexpr,
    ALIGN_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK_PIECES: tl.constexpr,
    PIECES: tl.constexpr,
    UNIT: tl.constexpr,
    STRETCH: tl.constexpr,
    TILE_PIECES: tl.constexpr,
) -> None:
    """The target is the whole gradient, unless `bitmap` or `target_codes` says where its rows lie."""
    stretch, piece = number_pieces(TILE_PIECES, PIECES)
    live = stretch < stretches
    chunk_index = piece // CHUNK_PIECES
    within, columns, exists = piece_columns(piece, DIM, CHUNK, WIDTH, CHUNK_PIECES)
    total = tl.zeros([TILE_PIECES, WIDTH], target.dtype.element_ty)
    scale = tl.full([], scale, total.dtype)
    source = tl.load(sources + stretch * STRETCH, live, other=-1)
    key = tl.load(keys + stretch * STRETCH, live, other=0)
    for step in range(STRETCH):
        entry = stretch * STRETCH + step
        has_next = live & (step + 1 < STRETCH)
        next_source = tl.load(sources + entry + 1, has_next, other=-1)
        next_key = tl.load(keys + entry + 1, has_next, other=0)
        total += load_shares(
            grad, winners, factors, positions, UNIT, entry, source, columns, exists, total.dtype
        )

        ends = (source >= 0) & ((next_source < 0) | (next_key != key))
        if target_codes is not None:
            visit = entry.to(tl.int64) * (PIECES // CHUNK_PIECES) + chunk_index
            code = tl.load(target_codes + visit, ends, other=-1)
        else:
            code = row_code(key, chunk_index, constants, slots, CODE_OF, CODE, CHUNK_ROWS, ALIGN_ROWS)
            if bitmap is not None:
                code = 2 * rank_in_bitmap(bitmap, code >> 1, ends) + (code & 1)
        code = tl.where(ends, code, -1)[:, None]
        addresses = target + ((code >> 1) * ALIGN + within)
        # Adding 0 turns -0.0 into +0.0, by which a RowGradient knows that the row was touched.
        values = with_sign(total * scale, code, SIGNED) + 0.0
        tl.atomic_add(addresses, values, (code >= 0) & exists, sem="relaxed")
        total = tl.where(code >= 0, 0, total)
        source = next_source
        key = next_key


@kept
def _launcher(
    lookup: Lookup, numel: int, width: int | None, itemsize: int, unit: int, stretch: int
) -> Launcher:
    pieces = cut_into_pieces(lookup if width is None else in_rows(lookup, width))
    return Launcher(
        scatter_kernel,
        **row_addressing(lookup, numel, width),
        **pieces.constexprs(),
        UNIT=unit,
        STRETCH=stretch,
        TILE_PIECES=pieces.per_warp(itemsize) * WARPS,
    )


def add_atomically(
    target: Tensor,
    entries: Entries,
    numel: int,
    bags: Bags,
    lookup: Lookup,
    *,
    width: int | None = None,
    bitmap: Tensor | None = None,
    target_codes: Tensor | None = None,
) -> None:
    """Adds grouped entries to a gradient of `numel` elements, or with a width to a list of its rows."""
    stretch = stretch_for(entries)
    launcher = _launcher(lookup, numel, width, target.itemsize, entries.unit, stretch)
    stretches = entries.keys.numel() // stretch
    programs = ceil_div(stretches * launcher.fixed["PIECES"], launcher.fixed["TILE_PIECES"])
    launcher(programs, target, *entries[:-1], bags.constants, bitmap, target_codes, stretches)


def _add_entries(target: Tensor, entries: Entries, bags: Bags, lookup: Lookup) -> None:
    if torch.are_deterministic_algorithms_enabled():
        add_in_order(target, entries, *sort_chunks(entries, target.numel(), bags, lookup), lookup)
    else:
        add_atomically(target, entries, target.numel(), bags, lookup)


def add_scatter(target: Tensor, grad: Tensor, winners: Tensor | None, bags: Bags, lookup: Lookup) -> None:
    grouped = not torch.are_deterministic_algorithms_enabled()
    _add_entries(
        target, list_entries(grad, winners, target.dtype, bags, lookup, grouped=grouped), bags, lookup
    )


def scatter(
    grad: Tensor, winners: Tensor | None, numel: int, dtype: torch.dtype, bags: Bags, lookup: Lookup
) -> Tensor:
    wide = sum_dtype(dtype)
    grouped = not torch.are_deterministic_algorithms_enabled()
    entries = list_entries(grad, winners, wide, bags, lookup, grouped=grouped)
    if lookup.scheme == "table" and dtype != wide and len(entries.keys):  # only the rows read need wide sums
        ranks = rank_rows(entries, numel // lookup.dim)
        sums = cleared_rows(ranks[-1:], min(len(entries.keys), len(ranks) - 1), lookup.dim, wide)
        _add_entries(sums, entries, bags._replace(constants=ranks), lookup._replace(scheme="ranked table"))
        return expand_rows(sums, ranks, dtype)
    target = grad.new_zeros(numel, dtype=wide)
    _add_entries(target, entries, bags, lookup)
    return target if dtype == wide else target.to(dtype)
