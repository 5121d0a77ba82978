"""Products with a hashed matrix. A small batch reads its tiles straight from the cached memory."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.addresses import with_sign
from hashweave.backends.cuda.launch import ceil_div, contiguous, launch, unfilled
from hashweave.backends.cuda.panels import accumulate, expand
from hashweave.backends.cuda.tiles import dot_precision, row_starts, tile_codes, tiling
from hashweave.backends.matrix import Matrix, outputs_and_depth
from hashweave.backends.panels import add_product_by_panels, multiply_by_panels

_LEAST_DOT = 16  # of each side of tl.dot
_FINISHED_PER_PROGRAM = 512


@triton.jit
def _finished(
    total: tl.tensor, scale: tl.tensor, bias: tl.tensor, outputs: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    total *= tl.full([], scale, tl.float32)
    if bias is not None:
        total += tl.load(bias + outputs, exists).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["batch", "slots"])
def multiply_kernel(
    result: tl.tensor,
    inputs: tl.tensor,
    memory: tl.tensor,
    bias: tl.tensor,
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
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    FLIPPED: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_BATCH: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    STEPS: tl.constexpr,
    SPLITS: tl.constexpr,
    VARIANT: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """A block's columns lie in one tile. With several splits of the depth, `result` takes each one's sums."""
    BLOCKS: tl.constexpr = (OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    BLOCK_ROWS: tl.constexpr = BLOCK_DEPTH if FLIPPED else BLOCK_OUTPUTS
    BLOCK_COLUMNS: tl.constexpr = BLOCK_OUTPUTS if FLIPPED else BLOCK_DEPTH
    first_output, split = tl.program_id(0) % BLOCKS * BLOCK_OUTPUTS, tl.program_id(0) // BLOCKS % SPLITS
    samples = tl.program_id(0) // (BLOCKS * SPLITS) * BLOCK_BATCH + tl.arange(0, BLOCK_BATCH)
    outputs = first_output + tl.arange(0, BLOCK_OUTPUTS)
    total = tl.zeros([BLOCK_OUTPUTS, BLOCK_BATCH], tl.float32)
    previous = tl.zeros([], CODE)
    for outer in range(STEPS // UNROLL):
        for inner in tl.static_range(UNROLL):
            step = outer * UNROLL + inner
            first_depth = (split * STEPS + step) * BLOCK_DEPTH
            depths = first_depth + tl.arange(0, BLOCK_DEPTH)
            in_depth = tl.full([BLOCK_DEPTH], True, tl.int1)
            if SPLITS * STEPS * BLOCK_DEPTH != DEPTH:
                in_depth = depths < DEPTH
            top, left = (first_depth, first_output) if FLIPPED else (first_output, first_depth)
            rows = top + tl.arange(0, BLOCK_ROWS)
            tile_row = top // TILE_ROWS if TILE_ROWS % BLOCK_ROWS == 0 else rows // TILE_ROWS
            codes = tile_codes(tile_row, left // TILE_COLUMNS, constants, slots, KEY_OF, CODE_OF, CODE)
            starts = row_starts(codes, rows, TILE_ROWS, TILE_COLUMNS, ALIGN)
            within = left // BLOCK_COLUMNS % (TILE_COLUMNS // BLOCK_COLUMNS) * BLOCK_COLUMNS + tl.arange(
                0, BLOCK_COLUMNS
            )
            # Past the last output, any weight will do: it lies in the memory, and its result is dropped.
            addresses = starts[None, :] + within[:, None] if FLIPPED else starts[:, None] + within[None, :]
            weights = tl.load(memory + addresses, in_depth[None, :], other=0).to(inputs.dtype.element_ty)
            values = tl.load(
                inputs + (samples[None, :] * DEPTH + depths[:, None]),
                (samples < batch)[None, :] & in_depth[:, None],
                other=0,
            )
            if TILE_ROWS % BLOCK_ROWS != 0:
                codes = codes[:, None]
            if (FLIPPED and TILE_ROWS % BLOCK_ROWS != 0) or VARIANT == 1:
                values = with_sign(values.to(tl.float32), codes, SIGNED).to(values.dtype)
                total = tl.dot(weights, values, total, input_precision=PRECISION)
            elif VARIANT == 2:
                weights = with_sign(weights, codes, SIGNED)
                total = tl.dot(weights, values, total, input_precision=PRECISION)
            elif VARIANT == 3:
                total = tl.dot(
                    weights, values, with_sign(total, codes ^ previous, SIGNED), input_precision=PRECISION
                )
                previous = codes
            else:
                total += with_sign(tl.dot(weights, values, input_precision=PRECISION), codes, SIGNED)
    if VARIANT == 3:
        total = with_sign(total, previous, SIGNED)
    if SPLITS == 1:
        total = _finished(total, scale, bias, outputs[:, None], (outputs < OUTPUTS)[:, None])
    places = ((split * batch + samples) * OUTPUTS)[None, :] + outputs[:, None]
    tl.store(result + places, total, (samples < batch)[None, :] & (outputs < OUTPUTS)[:, None])


@triton.jit(do_not_specialize=["batch"])
def sum_splits_kernel(
    result: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    batch: tl.int32,
    scale: tl.float64,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists, total = places < batch * OUTPUTS, tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + split * batch * OUTPUTS + places, exists)
    tl.store(result + places, _finished(total, scale, bias, places % OUTPUTS, exists), exists)


class Plan(NamedTuple):
    batch: int
    outputs: int
    depth: int
    splits: int
    stages: int
    warps: int = 4
    variant: int = 0
    unroll: int = 1


def _plan(inputs: Tensor, matrix: Matrix, flipped: bool) -> Plan | None:
    """The fused kernel's blocks, or None where panels are the faster."""
    columns = min(matrix.tile_columns & -matrix.tile_columns, 64)
    if len(inputs) > 64 or columns < _LEAST_DOT or inputs.dtype == torch.float64:
        return None
    return Plan(16, *((columns, 64) if flipped else (64, columns)), 2, 3)


def multiply(
    inputs: Tensor, memory: Tensor, bias: Tensor | None, constants: Tensor, matrix: Matrix, flipped: bool
) -> Tensor:
    plan = _plan(inputs, matrix, flipped)
    if plan is None:
        return multiply_by_panels(expand, inputs, memory, bias, constants, matrix, flipped)
    batch, (outputs, depth), bias = len(inputs), outputs_and_depth(matrix, flipped), contiguous(bias)
    result = unfilled(inputs, (batch, outputs), dtype=inputs.dtype)
    sums = (
        result if plan.splits == 1 else unfilled(inputs, (plan.splits, batch, outputs), dtype=torch.float32)
    )
    launch(
        multiply_kernel,
        ceil_div(outputs, plan.outputs) * plan.splits * ceil_div(batch, plan.batch),
        sums,
        inputs.contiguous(),
        memory,
        bias,
        constants,
        batch,
        **tiling(matrix, memory.numel()),
        OUTPUTS=outputs,
        DEPTH=depth,
        FLIPPED=flipped,
        PRECISION=dot_precision(inputs.dtype),
        BLOCK_BATCH=plan.batch,
        BLOCK_OUTPUTS=plan.outputs,
        BLOCK_DEPTH=plan.depth,
        STEPS=ceil_div(depth, plan.depth * plan.splits),
        SPLITS=plan.splits,
        VARIANT=plan.variant,
        UNROLL=plan.unroll,
        num_stages=plan.stages,
        num_warps=plan.warps,
    )
    if plan.splits > 1:
        launch(
            sum_splits_kernel,
            ceil_div(result.numel(), _FINISHED_PER_PROGRAM),
            result,
            sums,
            bias,
            batch,
            matrix.scale,
            OUTPUTS=outputs,
            SPLITS=plan.splits,
            BLOCK=_FINISHED_PER_PROGRAM,
        )
    return result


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
    """One block holds the whole batch."""
    ACROSS: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    top, across = tl.program_id(0) // ACROSS * BLOCK_ROWS, tl.program_id(0) % ACROSS
    rows, columns = top + tl.arange(0, BLOCK_ROWS), across * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    samples, in_rows, in_columns = (
        tl.arange(0, BLOCK_BATCH),
        (rows < ROWS)[:, None],
        (columns < COLUMNS)[None, :],
    )
    product = tl.dot(
        tl.load(
            left + (samples[None, :] * ROWS + rows[:, None]), in_rows & (samples < batch)[None, :], other=0
        ),
        tl.load(
            right + (samples[:, None] * COLUMNS + columns[None, :]),
            in_columns & (samples < batch)[:, None],
            other=0,
        ),
        input_precision=PRECISION,
    )
    TILE_BLOCKS: tl.constexpr = TILE_COLUMNS // BLOCK_COLUMNS
    tile_row = top // TILE_ROWS if TILE_ROWS % BLOCK_ROWS == 0 else rows // TILE_ROWS
    codes = tile_codes(tile_row, across // TILE_BLOCKS, constants, slots, KEY_OF, CODE_OF, CODE)
    within = across % TILE_BLOCKS * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    addresses = row_starts(codes, rows, TILE_ROWS, TILE_COLUMNS, ALIGN)[:, None] + within[None, :]
    factors = with_sign(tl.full([BLOCK_ROWS], scale, tl.float32), codes, SIGNED)[:, None]
    tl.atomic_add(target + addresses, product * factors, in_rows & in_columns, sem="relaxed")


def add_product(target: Tensor, left: Tensor, right: Tensor, constants: Tensor, matrix: Matrix) -> None:
    plan = _plan(right, matrix, False)
    if plan is None or len(right) > plan.batch or torch.are_deterministic_algorithms_enabled():
        add_product_by_panels(accumulate, target, left, right, constants, matrix)
        return
    launch(
        add_product_kernel,
        ceil_div(matrix.rows, plan.outputs) * ceil_div(matrix.columns, plan.depth),
        target,
        left.contiguous(),
        right.contiguous(),
        constants,
        len(right),
        **tiling(matrix, len(target)),
        ROWS=matrix.rows,
        COLUMNS=matrix.columns,
        PRECISION=dot_precision(right.dtype),
        BLOCK_BATCH=plan.batch,
        BLOCK_ROWS=plan.outputs,
        BLOCK_COLUMNS=plan.depth,
    )
