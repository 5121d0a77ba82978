"""How kernels find a hashed matrix's tiles."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.addresses import SCHEMES
from hashweave.backends.cuda.launch import MIN_DOT_SIZE, TRITON_DTYPES
from hashweave.backends.lookup import code_dtype
from hashweave.backends.matrix import Matrix, tile_slots

BLOCK_SIDE = 64


def tiling(matrix: Matrix, numel: int) -> dict[str, Any]:
    """The arguments of every kernel that calls `tile_codes` and `row_starts`."""
    return {
        "slots": tile_slots(matrix, numel),
        "scale": matrix.scale,
        "KEY_OF": SCHEMES[matrix.scheme].key_of,
        "CODE_OF": SCHEMES[matrix.scheme].code_of,
        "CODE": TRITON_DTYPES[code_dtype(numel)],
        "TILE_ROWS": matrix.tile_rows,
        "TILE_COLUMNS": matrix.tile_columns,
        "ALIGN": matrix.align,
        "SIGNED": matrix.signed,
    }


def block_columns(matrix: Matrix, values: Tensor) -> int | None:
    """The width of a fused kernel's blocks, which divides a tile's. None if no such kernel fits."""
    columns = min(matrix.tile_columns & -matrix.tile_columns, BLOCK_SIDE)
    fits_32_bits = max(len(values), 128) * max(matrix.rows, matrix.columns) < 2**30
    has_wide_loads = columns >= MIN_DOT_SIZE and matrix.align % 8 == 0
    return columns if has_wide_loads and values.dtype != torch.float64 and fits_32_bits else None


@triton.jit
def tile_codes(
    tile_row: tl.tensor,
    tile_column: tl.tensor,
    constants: tl.tensor,
    slots: tl.tensor,
    KEY_OF: tl.constexpr,
    CODE_OF: tl.constexpr,
    CODE: tl.constexpr,
) -> tl.tensor:
    return CODE_OF(KEY_OF(tile_row.to(tl.int64), 0, constants), tile_column, constants, slots).to(CODE)


@triton.jit
def row_starts(
    codes: tl.tensor,
    rows: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """Where these rows of the matrix start in the tiles of these codes."""
    return (codes >> 1) * ALIGN + (rows % TILE_ROWS).to(tl.int32) * TILE_COLUMNS


@triton.jit
def locate_block(
    down: tl.tensor, across: tl.tensor, constants: tl.tensor, slots: tl.tensor, KEY_OF: tl.constexpr,
    CODE_OF: tl.constexpr, CODE: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A block's code, or each row's if it spans tiles; its rows' starts; its columns' places in a tile."""
    IN_A_TILE: tl.constexpr = TILE_COLUMNS // COLUMNS
    rows = down * ROWS + tl.arange(0, ROWS)
    tile_row = down * ROWS // TILE_ROWS if TILE_ROWS % ROWS == 0 else rows // TILE_ROWS
    codes = tile_codes(tile_row, across // IN_A_TILE, constants, slots, KEY_OF, CODE_OF, CODE)
    within = across % IN_A_TILE * COLUMNS + tl.arange(0, COLUMNS)
    return codes, row_starts(codes, rows, TILE_ROWS, TILE_COLUMNS, ALIGN), within
