"""The memory's gradient from a product. For a small batch, each block goes from registers to its tile."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.addresses import with_sign
from hashweave.backends.cuda.launch import ceil_div, dot_precision, launch
from hashweave.backends.cuda.panels import accumulate
from hashweave.backends.cuda.tiles import BLOCK_SIDE, block_columns, locate_block, tiling
from hashweave.backends.matrix import Matrix
from hashweave.backends.panels import add_product_by_panels

_MAX_SAMPLES = {2: 256, 4: 128}  # by the factors' item size; beyond these, panels are faster on an H100


@triton.jit(do_not_specialize=["batch", "slots"])
def add_product_kernel(
    target: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    constants: tl.tensor,
    batch: tl.int32,
    slots: tl.tensor,
    scale: tl.float64,
    KEY_OF: tl.constexpr,
    CODE_OF: tl.constexpr,
    CODE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
    SIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_BATCH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    down = tl.program_id(0) // ACROSS
    across = tl.program_id(0) % ACROSS
    rows = (down * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    columns = (across * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    first = batch * 0
    while first < batch:
        samples = first + tl.arange(0, BLOCK_BATCH)
        lefts = tl.load(
            left + (samples[None, :] * ROWS + rows), (rows < ROWS) & (samples < batch)[None, :], other=0
        )
        exists = (columns < COLUMNS) & (samples < batch)[:, None]
        rights = tl.load(right + (samples[:, None] * COLUMNS + columns), exists, other=0)
        total = tl.dot(lefts, rights, total, input_precision=PRECISION)
        first += BLOCK_BATCH
    codes, starts, within = locate_block(
        down, across, constants, slots, KEY_OF, CODE_OF, CODE, TILE_ROWS, TILE_COLUMNS, ALIGN, BLOCK_ROWS,
        BLOCK_COLUMNS,
    )  # fmt: skip
    total *= with_sign(tl.full([BLOCK_ROWS], scale, tl.float32), codes, SIGNED)[:, None]
    addresses = target + (starts[:, None] + within[None, :])
    tl.atomic_add(addresses, total, (rows < ROWS) & (columns < COLUMNS), sem="relaxed")


def add_product(target: Tensor, left: Tensor, right: Tensor, constants: Tensor, matrix: Matrix) -> None:
    batch = len(right)
    columns = block_columns(matrix, right)
    if (
        columns is None
        or batch > _MAX_SAMPLES[right.itemsize]
        or torch.are_deterministic_algorithms_enabled()
    ):
        add_product_by_panels(accumulate, target, left, right, constants, matrix)
        return
    launch(
        add_product_kernel,
        ceil_div(matrix.rows, BLOCK_SIDE) * ceil_div(matrix.columns, columns),
        target,
        left.contiguous(),
        right.contiguous(),
        constants,
        batch,
        **tiling(matrix, len(target)),
        ROWS=matrix.rows,
        COLUMNS=matrix.columns,
        PRECISION=dot_precision(right.dtype),
        BLOCK_BATCH=16 if batch <= 16 else 64,
        BLOCK_ROWS=BLOCK_SIDE,
        BLOCK_COLUMNS=columns,
    )
