"""The memory's gradient.

Click logs repeat a few ids thousands of times, and atomic adds to one address queue up. So repeats are
first brought side by side, and each thread sums a stretch of entries and adds once for each distinct id.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.addresses import addressing, number_pieces, piece_columns, with_sign
from hashweave.backends.cuda.entries import list_entries, load_shares
from hashweave.backends.cuda.launch import WARPS, ceil_div, cut_into_pieces, launch
from hashweave.backends.cuda.ordered import add_in_order, sort_chunks
from hashweave.backends.lookup import Bags, Lookup, slot_count

STRETCH = 16  # divides a group. On an H100, 4 takes 20% longer on large batches, and 32 on small ones


@triton.jit(do_not_specialize=["stretches", "slots"])
def scatter_kernel(
    target: tl.tensor,
    grad: tl.tensor,
    winners: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    positions: tl.tensor,
    UNIT: tl.constexpr,
    constants: tl.tensor,
    stretches: tl.int32,
    slots: tl.tensor,
    scale: tl.float64,
    CODE_OF: tl.constexpr,
    CODE: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    ALIGN: tl.constexpr,
    SIGNED: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK_PIECES: tl.constexpr,
    PIECES: tl.constexpr,
    STRETCH: tl.constexpr,
    TILE_PIECES: tl.constexpr,
) -> None:
    stretch, piece = number_pieces(TILE_PIECES, PIECES)
    live = stretch < stretches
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
        code = tl.where(ends, CODE_OF(key, piece // CHUNK_PIECES, constants, slots).to(CODE), -1)[:, None]
        addresses = target + ((code >> 1) * ALIGN + within)
        tl.atomic_add(addresses, with_sign(total * scale, code, SIGNED), (code >= 0) & exists, sem="relaxed")
        total = tl.where(code >= 0, 0, total)
        source, key = next_source, next_key


def scatter(
    grad: Tensor, winners: Tensor, numel: int, dtype: torch.dtype, bags: Bags, lookup: Lookup
) -> Tensor:
    target = grad.new_zeros(numel, dtype=dtype)
    in_order = torch.are_deterministic_algorithms_enabled()
    entries = list_entries(grad, winners, dtype, bags, lookup, grouped=not in_order)
    if in_order:
        add_in_order(target, entries, *sort_chunks(entries, numel, bags, lookup), lookup)
        return target
    pieces = cut_into_pieces(lookup)
    tile_pieces = pieces.per_warp(target.element_size()) * WARPS
    stretches = len(entries.keys) // STRETCH
    launch(
        scatter_kernel,
        ceil_div(stretches * pieces.per_vector, tile_pieces),
        target,
        *entries,
        bags.constants,
        stretches,
        **addressing(lookup, numel),
        **pieces.constexprs(),
        STRETCH=STRETCH,
        TILE_PIECES=tile_pieces,
    )
    return target


def scatter_sparse(
    grad: Tensor, winners: Tensor, numel: int, dtype: torch.dtype, bags: Bags, lookup: Lookup
) -> tuple[Tensor, Tensor]:
    """The slots that were read, and the summed gradient of each.

    Counting them would stall the host, so there is a row for every chunk. Spare rows hold zeros, and
    name a slot that was read so that an optimizer touches no other.
    """
    entries = list_entries(grad, winners, dtype, bags, lookup, grouped=False)
    codes, origins = sort_chunks(entries, numel, bags, lookup)
    slots = codes >> 1  # the chunks that count in no row come first, at -1
    ranks = (slots.diff(prepend=slots.new_full((1,), -1)) != 0).cumsum(0) - 1
    count = min(len(slots), slot_count(lookup, numel))
    first_of_rank = torch.searchsorted(ranks, torch.arange(count, device=grad.device)).clamp_(
        max=len(slots) - 1
    )
    rows = grad.new_zeros((count, lookup.chunk), dtype=dtype)
    add_in_order(rows, entries, 2 * ranks + (codes & 1), origins, lookup)
    return slots[first_of_rank].clamp_(min=0).long(), rows
