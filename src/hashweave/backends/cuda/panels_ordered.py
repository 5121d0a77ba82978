"""Adds a panel of a matrix's gradient to the memory's without a race.

The tiles are sorted by their starts. Each owns the part of its run that no earlier one covers, and sums
over that part itself and the later tiles that reach into it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.addresses import number_pieces, with_sign
from hashweave.backends.cuda.launch import ceil_div, launch, next_power_of_2, unfilled
from hashweave.backends.cuda.tiles import tile_codes, tiling
from hashweave.backends.lookup import code_dtype
from hashweave.backends.matrix import Corner, Matrix, tile_size

_TILES_SORTED_AT_ONCE = 2**18  # bounds the sort's scratch
_BLOCK_ELEMENTS = 1024


@triton.jit(do_not_specialize=["count", "across", "first_tile_row", "first_tile_column", "slots"])
def tile_codes_kernel(
    codes: tl.tensor,
    constants: tl.tensor,
    count: tl.int32,
    across: tl.int32,
    first_tile_row: tl.int64,
    first_tile_column: tl.int64,
    slots: tl.tensor,
    KEY_OF: tl.constexpr,
    CODE_OF: tl.constexpr,
    CODE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = first_tile_row + tile // across
    column = first_tile_column + tile % across
    tl.store(codes + tile, tile_codes(row, column, constants, slots, KEY_OF, CODE_OF, CODE), tile < count)


@triton.jit(do_not_specialize=["count", "across", "height"])
def sum_tiles_kernel(
    target: tl.tensor,
    panel: tl.tensor,
    codes: tl.tensor,
    origins: tl.tensor,
    count: tl.int32,
    across: tl.int32,
    height: tl.tensor,
    width: tl.tensor,
    scale: tl.float64,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
    SIGNED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_PIECES: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = TILE_ROWS * TILE_COLUMNS
    rank, piece = number_pieces(BLOCK_PIECES, (SIZE + WIDTH - 1) // WIDTH)
    code = tl.load(codes + rank, rank < count, other=0)
    earlier_slot = tl.load(codes + rank - 1, (rank < count) & (rank > 0), other=-2 * SIZE) >> 1
    # Pieces count back from the run's end, where the owned part lies.
    start = (code >> 1) * ALIGN
    owned_from = earlier_slot.to(tl.int64) * ALIGN + SIZE
    end = start + (SIZE - piece * WIDTH)
    addresses = (end - WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]
    owned = (rank < count)[:, None] & (addresses >= tl.maximum(start, owned_from)[:, None])
    total = tl.zeros([BLOCK_PIECES, WIDTH], target.dtype.element_ty)
    reaches = (rank < count) & (end > owned_from)
    while tl.max(reaches.to(tl.int32)) > 0:
        tile = tl.load(origins + rank, reaches, other=0).to(tl.int32)
        within = (addresses - ((code >> 1) * ALIGN)[:, None]).to(tl.int32)
        rows = (tile // across * TILE_ROWS)[:, None] + within // TILE_COLUMNS
        columns = (tile % across * TILE_COLUMNS)[:, None] + within % TILE_COLUMNS
        counts = owned & reaches[:, None] & (within >= 0) & (rows < height) & (columns < width)
        values = tl.load(panel + (rows.to(tl.int64) * width + columns), counts, other=0)
        total += with_sign(values.to(total.dtype), code[:, None], SIGNED)
        rank += 1
        reaches &= rank < count
        code = tl.load(codes + rank, reaches, other=0)
        reaches &= (code >> 1) * ALIGN < end
    # Atomic only so that the thread need not wait for a read.
    tl.atomic_add(target + addresses, total * tl.full([], scale, total.dtype), owned, sem="relaxed")


def accumulate_in_order(
    panel: Tensor, target: Tensor, constants: Tensor, matrix: Matrix, corner: Corner
) -> None:
    settings = tiling(matrix, len(target))
    across = ceil_div(panel.shape[1], matrix.tile_columns)
    hashing = {name: settings.pop(name) for name in ("slots", "KEY_OF", "CODE_OF", "CODE")}
    piece = min(next_power_of_2(tile_size(matrix)), _BLOCK_ELEMENTS)
    step = max(_TILES_SORTED_AT_ONCE // across, 1) * matrix.tile_rows
    for top in range(0, len(panel), step):
        slab = panel[top : top + step]
        count = ceil_div(len(slab), matrix.tile_rows) * across
        codes, ordered, origins = (
            unfilled(target, (count,), dtype=dtype) for dtype in (*[code_dtype(len(target))] * 2, torch.int64)
        )
        launch(
            tile_codes_kernel,
            ceil_div(count, _BLOCK_ELEMENTS),
            codes,
            constants,
            count,
            across,
            (corner.row + top) // matrix.tile_rows,
            corner.column // matrix.tile_columns,
            **hashing,
            BLOCK=_BLOCK_ELEMENTS,
        )
        launch(
            sum_tiles_kernel,
            ceil_div(count * ceil_div(tile_size(matrix), piece), _BLOCK_ELEMENTS // piece),
            target,
            slab,
            *torch.sort(codes, stable=True, out=(ordered, origins)),
            count,
            across,
            *slab.shape,
            **settings,
            WIDTH=piece,
            BLOCK_PIECES=_BLOCK_ELEMENTS // piece,
        )
