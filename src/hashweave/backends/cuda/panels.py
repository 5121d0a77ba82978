"""Writes a panel of a hashed matrix, and adds a panel of its gradient to the memory's."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.addresses import with_sign
from hashweave.backends.cuda.launch import ceil_div, launch, next_power_of_2
from hashweave.backends.cuda.panels_ordered import accumulate_in_order
from hashweave.backends.cuda.tiles import row_starts, tile_codes, tiling
from hashweave.backends.matrix import Corner, Matrix

_BLOCK_ELEMENTS = 4096
_BLOCK_COLUMNS = 128


@triton.jit(do_not_specialize=["height", "first_row", "first_tile_column", "slots"])
def panel_kernel(
    panel: tl.tensor,
    memory: tl.tensor,
    constants: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    first_row: tl.int64,
    first_tile_column: tl.int64,
    slots: tl.tensor,
    scale: tl.float64,
    KEY_OF: tl.constexpr,
    CODE_OF: tl.constexpr,
    CODE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
    SIGNED: tl.constexpr,
    ADDS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_PIECES: tl.constexpr,
) -> None:
    """A piece is WIDTH neighbouring weights of one row and one tile."""
    SUM: tl.constexpr = tl.float64 if memory.dtype.element_ty == tl.float64 else tl.float32
    TILE_PIECES: tl.constexpr = (TILE_COLUMNS + WIDTH - 1) // WIDTH
    blocks_across = tl.cdiv(tl.cdiv(width, TILE_COLUMNS) * TILE_PIECES, BLOCK_PIECES)
    local = tl.arange(0, BLOCK_ROWS * BLOCK_PIECES)
    top = (tl.program_id(0) // blocks_across).to(tl.int64) * BLOCK_ROWS
    row = top + local // BLOCK_PIECES
    piece = tl.program_id(0) % blocks_across * BLOCK_PIECES + local % BLOCK_PIECES
    if TILE_ROWS % BLOCK_ROWS == 0:
        tile_row = (first_row + top) // TILE_ROWS
    else:
        tile_row = (first_row + row) // TILE_ROWS
    codes = tile_codes(
        tile_row, first_tile_column + piece // TILE_PIECES, constants, slots, KEY_OF, CODE_OF, CODE
    )

    within = (piece % TILE_PIECES * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]
    columns = (piece // TILE_PIECES * TILE_COLUMNS)[:, None] + within
    exists = (row < height)[:, None] & (columns < width)
    if TILE_COLUMNS % WIDTH != 0:
        exists &= within < TILE_COLUMNS
    in_memory = memory + (row_starts(codes, row, TILE_ROWS, TILE_COLUMNS, ALIGN)[:, None] + within)
    in_panel = panel + ((row * width)[:, None] + columns)
    factors = with_sign(tl.full(codes.shape, scale, SUM), codes, SIGNED)[:, None]
    if ADDS:
        tl.atomic_add(in_memory, tl.load(in_panel, exists).to(SUM) * factors, exists, sem="relaxed")
    else:
        tl.store(in_panel, tl.load(in_memory, exists).to(SUM) * factors, exists)


def _move(
    panel: Tensor, memory: Tensor, constants: Tensor, matrix: Matrix, corner: Corner, adds: bool
) -> None:
    height, width = panel.shape
    piece = min(next_power_of_2(matrix.tile_columns), _BLOCK_COLUMNS)
    pieces = ceil_div(width, matrix.tile_columns) * ceil_div(matrix.tile_columns, piece)
    block_rows = _BLOCK_ELEMENTS // _BLOCK_COLUMNS
    block_pieces = _BLOCK_COLUMNS // piece
    launch(
        panel_kernel,
        ceil_div(height, block_rows) * ceil_div(pieces, block_pieces),
        panel,
        memory,
        constants,
        height,
        width,
        corner.row,
        corner.column // matrix.tile_columns,
        **tiling(matrix, memory.numel()),
        ADDS=adds,
        WIDTH=piece,
        BLOCK_ROWS=block_rows,
        BLOCK_PIECES=block_pieces,
    )


def expand(panel: Tensor, memory: Tensor, constants: Tensor, matrix: Matrix, corner: Corner) -> None:
    _move(panel, memory, constants, matrix, corner, adds=False)


def accumulate(panel: Tensor, target: Tensor, constants: Tensor, matrix: Matrix, corner: Corner) -> None:
    if torch.are_deterministic_algorithms_enabled():
        accumulate_in_order(panel, target, constants, matrix, corner)
    else:
        _move(panel, target, constants, matrix, corner, adds=True)
