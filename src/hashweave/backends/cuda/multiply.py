"""Products with a hashed matrix. A small batch reads its tiles straight from the cached memory."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.addresses import with_sign
from hashweave.backends.cuda.launch import ceil_div, contiguous, dot_precision, is_amd, launch, unfilled
from hashweave.backends.cuda.panels import expand
from hashweave.backends.cuda.tiles import BLOCK_SIDE, block_columns, locate_block, tiling
from hashweave.backends.matrix import Matrix, outputs_and_depth
from hashweave.backends.panels import multiply_by_panels

_LARGE_MATRIX = 2**24  # weights; the panels of a smaller one stay in the cache
_PROGRAMS_TO_FILL = 128
_MAX_SPLITS = 32
_FEW_STEPS = 12  # they take less time than the launch that sums the splits
_STAGED_BYTES = (
    96 * 2**10
)  # fits the shared memory of every NVIDIA GPU since Ampere; older ones stage nothing
_STAGED_BYTES_ON_AMD = 64 * 2**10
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
) -> None:
    """With several splits of the depth, `result` takes each one's sums."""
    BLOCKS: tl.constexpr = (OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    BLOCK_ROWS: tl.constexpr = BLOCK_DEPTH if FLIPPED else BLOCK_OUTPUTS
    IN_ONE_TILE: tl.constexpr = TILE_ROWS % BLOCK_ROWS == 0
    output_block = tl.program_id(0) % BLOCKS
    split = tl.program_id(0) // BLOCKS % SPLITS
    samples = tl.program_id(0) // (BLOCKS * SPLITS) * BLOCK_BATCH + tl.arange(0, BLOCK_BATCH)
    outputs = output_block * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    total = tl.zeros([BLOCK_OUTPUTS, BLOCK_BATCH], tl.float32)
    # The sums carry the last tile's sign, which costs less than giving it to each weight.
    carried = tl.zeros([] if IN_ONE_TILE or FLIPPED else [BLOCK_OUTPUTS, 1], CODE)
    for step in range(STEPS):
        depth_block = split * STEPS + step
        depths = depth_block * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)
        in_depth = tl.full([BLOCK_DEPTH], True, tl.int1)
        if SPLITS * STEPS * BLOCK_DEPTH != DEPTH:
            in_depth = depths < DEPTH
        down, across = (depth_block, output_block) if FLIPPED else (output_block, depth_block)
        codes, starts, within = locate_block(
            down, across, constants, slots, KEY_OF, CODE_OF, CODE, TILE_ROWS, TILE_COLUMNS, ALIGN, BLOCK_ROWS,
            BLOCK_OUTPUTS if FLIPPED else BLOCK_DEPTH,
        )  # fmt: skip
        # Past the last output, any weight will do: it lies in the memory, and its result is dropped.
        addresses = starts[None, :] + within[:, None] if FLIPPED else starts[:, None] + within[None, :]
        weights = tl.load(memory + addresses, in_depth[None, :], other=0).to(inputs.dtype.element_ty)
        places = samples[None, :] * DEPTH + depths[:, None]
        values = tl.load(inputs + places, (samples < batch)[None, :] & in_depth[:, None], other=0)
        if not IN_ONE_TILE:
            codes = codes[:, None]
        if FLIPPED and not IN_ONE_TILE:  # the signs vary along the depth
            values = with_sign(values.to(tl.float32), codes, SIGNED).to(values.dtype)
        else:
            total = with_sign(total, codes ^ carried, SIGNED)
            carried = codes
        total = tl.dot(weights, values, total, input_precision=PRECISION)
    total = with_sign(total, carried, SIGNED)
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
    exists = places < batch * OUTPUTS
    total = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + split * batch * OUTPUTS + places, exists)
    tl.store(result + places, _finished(total, scale, bias, places % OUTPUTS, exists), exists)


class Plan(NamedTuple):
    batch: int
    outputs: int
    depth: int
    splits: int
    stages: int


def _max_samples(inputs: Tensor, matrix: Matrix, flipped: bool) -> int:
    """Return the batch beyond which panels are faster. On an H100, 8192 x 8192 in bfloat16 ties at 1,024."""
    hashes_each_row = flipped and matrix.tile_rows % BLOCK_SIDE != 0
    if hashes_each_row or matrix.tile_columns % BLOCK_SIDE:
        return 64
    return 1024 // inputs.itemsize if matrix.rows * matrix.columns >= _LARGE_MATRIX else 128


def _plan(inputs: Tensor, memory: Tensor, matrix: Matrix, flipped: bool) -> Plan | None:
    """The fused kernel's blocks, or None where panels serve."""
    batch = len(inputs)
    columns = block_columns(matrix, inputs)
    is_narrow = inputs.itemsize == 2
    if columns is None or batch > _max_samples(inputs, matrix, flipped):
        return None
    outputs, depth = outputs_and_depth(matrix, flipped)
    block_outputs, block_depth = (columns, BLOCK_SIDE) if flipped else (BLOCK_SIDE, columns)
    blocks = ceil_div(outputs, block_outputs)
    steps = ceil_div(depth, block_depth)
    block_batch = 16 if batch <= 16 else 128 if batch > 64 and blocks >= 64 and is_narrow else 64
    # A program that only streams weights keeps a multiprocessor busy alone. Others must take turns.
    only_streams = block_batch == 16 and is_narrow and matrix.tile_rows % BLOCK_SIDE == 0
    programs = _PROGRAMS_TO_FILL * (1 if only_streams else 4 if block_batch == 16 else 2)
    splits = min(programs // (blocks * ceil_div(max(batch, 1), block_batch)), steps // 4, _MAX_SPLITS)
    stage_bytes = block_depth * (block_outputs * memory.itemsize + block_batch * inputs.itemsize)
    capacity = _STAGED_BYTES_ON_AMD if is_amd() else _STAGED_BYTES
    stages = min(capacity // stage_bytes, 5 if is_narrow else 3)
    return Plan(block_batch, block_outputs, block_depth, max(splits, 1) if steps > _FEW_STEPS else 1, stages)


def multiply(
    inputs: Tensor, memory: Tensor, bias: Tensor | None, constants: Tensor, matrix: Matrix, flipped: bool
) -> Tensor:
    plan = _plan(inputs, memory, matrix, flipped)
    if plan is None:
        return multiply_by_panels(expand, inputs, memory, bias, constants, matrix, flipped)
    batch = len(inputs)
    outputs, depth = outputs_and_depth(matrix, flipped)
    bias = contiguous(bias)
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
        num_stages=plan.stages,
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
