"""How kernels find a hashed matrix's tiles, and the precision of their matmuls."""

from typing import Any

import torch
import triton
import triton.language as tl

from hashweave.backends.cuda.addresses import SCHEMES
from hashweave.backends.cuda.launch import TRITON_DTYPES
from hashweave.backends.lookup import code_dtype
from hashweave.backends.matrix import Matrix, tile_slots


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


def dot_precision(dtype: torch.dtype) -> str:
    return (
        "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    )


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
