"""The forward: finds, reads and pools in one kernel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends import int8, value_checks
from hashweave.backends.cuda.addresses import (
    MUST_NAME_A_ROW,
    addressing,
    keying,
    number_pieces,
    number_rows,
    piece_columns,
    with_sign,
)
from hashweave.backends.cuda.launch import (
    TRITON_DTYPES,
    WARP,
    WARPS,
    Pieces,
    ceil_div,
    contiguous,
    cut_into_pieces,
    next_power_of_2,
    unfilled,
)
from hashweave.backends.cuda.launcher import Launcher, kept
from hashweave.backends.cuda.search import first_step_for, last_at_most
from hashweave.backends.lookup import Bags, BoundGather, Lookup, empty_results, field_count, sum_dtype

MUST_START_AT_ZERO = tl.constexpr(f"hashweave: {value_checks.MUST_START_AT_ZERO}")
MUST_NOT_FALL = tl.constexpr(f"hashweave: {value_checks.MUST_NOT_FALL}")
MUST_STAY_INSIDE = tl.constexpr(f"hashweave: {value_checks.MUST_STAY_INSIDE}")
INT8_BLOCK = tl.constexpr(int8.BLOCK)

# A tile's loop lasts as long as its longest bag. So in ragged bags, a first launch sums each
# aligned block of ids that lies wholly inside one bag, and the second takes that sum in place of its ids.
BLOCK = 128
_MIN_BLOCKS = 8  # fewer do not repay a launch
_RUN = 32


@triton.jit
def _bag_bounds(
    offsets: tl.tensor, bag: tl.tensor, live: tl.tensor, offset_count: tl.tensor, id_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each bag's start and length. A malformed bag fires an assert, and is empty so that it reads nothing."""
    start = tl.load(offsets + bag, live, other=0)
    has_next = live & (bag + 1 < offset_count)
    end = tl.where(has_next, tl.load(offsets + bag + 1, has_next, other=0), id_count)
    inside = (start <= id_count) & (end <= id_count)
    tl.device_assert((bag != 0) | (start == 0), MUST_START_AT_ZERO)
    tl.device_assert(inside, MUST_STAY_INSIDE)
    tl.device_assert(~inside | (start <= end), MUST_NOT_FALL)
    sound = live & inside & (start >= 0) & (start <= end)
    return tl.where(sound, start, 0).to(tl.int32), tl.where(sound, end - start, 0).to(tl.int32)


@triton.jit
def _find_in_groups(
    field_features: tl.tensor,
    field: tl.tensor,
    FIELDS: tl.constexpr,
    UNIT: tl.constexpr,
    GROUP_DIMS: tl.constexpr,
    GROUP_MEANS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each field's feature, the units in its vector, and whether it takes a mean. No units, to skip it."""
    feature = tl.zeros_like(field)
    units = tl.zeros_like(field)
    is_mean = field < 0
    for group in tl.static_range(len(GROUP_DIMS)):
        found = tl.load(field_features + group * FIELDS + field).to(tl.int32)
        feature = tl.maximum(feature, found)
        units = tl.where(found >= 0, GROUP_DIMS[group] // UNIT, units)
        if GROUP_MEANS[group]:
            is_mean |= found >= 0
    return feature, units, is_mean


@triton.jit
def _read(
    memory: tl.tensor, at: tl.tensor, readable: tl.tensor, EXPONENTS_AT: tl.constexpr, SUM: tl.constexpr
) -> tl.tensor:
    weights = tl.load(memory + at, readable, other=0).to(SUM)
    if EXPONENTS_AT is not None:
        exponents = tl.load(memory + EXPONENTS_AT + at // INT8_BLOCK, readable, other=0).to(tl.int32)
        weights *= ((exponents + 127) << 23).to(tl.float32, bitcast=True)
    return weights


@triton.jit(
    debug=True,
    do_not_specialize=[
        "batch", "length", "id_count", "offset_count", "first_step", "outer_batch",
        "padding", "rows", "first_id", "slots",
    ],
)  # fmt: skip
def gather_kernel(
    memory: tl.tensor,
    output: tl.tensor,
    winners: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    field_features: tl.tensor,
    constants: tl.tensor,
    outer_offsets: tl.tensor,
    block_sums: tl.tensor,
    batch: tl.int32,
    length: tl.int32,
    id_count: tl.int32,
    offset_count: tl.int32,
    first_step: tl.int32,
    outer_batch: tl.int32,
    padding: tl.tensor,
    rows: tl.tensor,
    first_id: tl.tensor,
    slots: tl.tensor,
    scale: tl.float64,
    KEY_OF: tl.constexpr,
    CODE_OF: tl.constexpr,
    CODE: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    ALIGN: tl.constexpr,
    SIGNED: tl.constexpr,
    FEATURES: tl.constexpr,
    UNIT: tl.constexpr,
    GROUP_DIMS: tl.constexpr,
    GROUP_MEANS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK_PIECES: tl.constexpr,
    PIECES: tl.constexpr,
    FIELDS: tl.constexpr,
    INPUT_FIELDS: tl.constexpr,
    MODE: tl.constexpr,
    SUM: tl.constexpr,
    TILE_IDS: tl.constexpr,
    TILE_PIECES: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    OPEN_ENDED: tl.constexpr,
    STAGES: tl.constexpr,
    EXPONENTS_AT: tl.constexpr,
) -> None:
    """With `outer_offsets`, the bags are blocks, and those that no outer bag holds whole are skipped."""
    # Bags are taken RUN samples of one field at a time: neighbours in `offsets`, and close in the output.
    item, piece = number_pieces(TILE_PIECES, PIECES)
    field = item // RUN % FIELDS
    sample = item // (RUN * FIELDS) * RUN + item % RUN
    live = sample < batch
    if offsets is None:
        start = (sample * FIELDS + field) * length
        if outer_offsets is not None:
            after = last_at_most(outer_offsets, start, offset_count, first_step) + 1
            end = tl.load(outer_offsets + after, after < offset_count, other=0)
            live &= tl.where(after < offset_count, start + length <= end, OPEN_ENDED)
            field = tl.where(live, (after - 1) // outer_batch, 0)
        count = tl.where(live, length, 0)
    else:
        start, count = _bag_bounds(offsets, field * batch + sample, live, offset_count, id_count)
    feature = field
    within, columns, exists = piece_columns(piece, DIM, CHUNK, WIDTH, CHUNK_PIECES)
    if GROUP_DIMS is not None:
        feature, units, is_mean = _find_in_groups(
            field_features, field, INPUT_FIELDS, UNIT, GROUP_DIMS, GROUP_MEANS
        )
        exists &= columns < (units * UNIT)[:, None]
        live &= piece // CHUNK_PIECES * CHUNK < units * UNIT
        count = tl.where(live, count, 0)
    elif field_features is not None:
        feature = tl.load(field_features + field).to(tl.int32)
        live &= feature >= 0
        feature = tl.maximum(feature, 0)
        count = tl.where(live, count, 0)
    whole_count = count

    scale = tl.full([], scale, SUM)
    pooled = tl.zeros([TILE_PIECES, WIDTH], SUM)
    winner = tl.full([TILE_PIECES, WIDTH], -1, tl.int32)
    counted = tl.zeros([TILE_PIECES, TILE_IDS], tl.int32)
    stray = tl.zeros([TILE_PIECES, TILE_IDS], tl.int1)
    if block_sums is not None:
        first_block = (start + BLOCK - 1) // BLOCK
        blocks = tl.maximum((start + count) // BLOCK - first_block, 0)
        count -= blocks * BLOCK
        max_blocks = tl.max(blocks)
        taken = 0
        while taken < max_blocks:
            block = taken + tl.arange(0, TILE_IDS)[None, :]
            at = ((first_block[:, None] + block).to(tl.int64) * DIM)[:, :, None] + columns[:, None, :]
            summed = (block < blocks[:, None])[:, :, None] & exists[:, None, :]
            pooled += tl.sum(tl.load(block_sums + at, summed, other=0), 1)
            taken += TILE_IDS
    longest = tl.max(count)
    done = 0
    while done < longest:
        # [pieces, ids, elements]: in this order Triton keeps a bag's ids in one thread, where a sum is free.
        step = done + tl.arange(0, TILE_IDS)[None, :]
        position = start[:, None] + step
        present = step < count[:, None]
        if block_sums is not None:
            position += tl.where(position >= first_block[:, None] * BLOCK, blocks[:, None] * BLOCK, 0)
        bag_ids = tl.load(ids + position, present, other=0).to(tl.int64)
        if padding is not None:
            present &= bag_ids != padding
        if rows is not None:
            bag_ids, inside = number_rows(bag_ids, rows, first_id)
            stray |= present & ~inside
            present &= inside
        keys = KEY_OF(bag_ids, feature[:, None], constants)
        code = CODE_OF(keys, (piece // CHUNK_PIECES)[:, None], constants, slots).to(CODE)
        code = tl.where(present, code, -1)[:, :, None]
        readable = (code >= 0) & exists[:, None, :]
        vectors = _read(memory, (code >> 1) * ALIGN + within[:, None, :], readable, EXPONENTS_AT, SUM)
        vectors = with_sign(vectors, code, SIGNED)
        if STAGES > 1:
            for stage in range(1, STAGES):
                index = stage * (DIM // CHUNK) + piece // CHUNK_PIECES
                slot = CODE_OF(keys, index[:, None], constants, slots).to(CODE)[:, :, None] >> 1
                vectors += _read(memory, slot * ALIGN + within[:, None, :], readable, EXPONENTS_AT, SUM)
        if weights is not None:
            vectors *= tl.load(weights + position, present, other=0).to(SUM)[:, :, None]
        if MODE == "max":
            vector = tl.reshape(vectors, [TILE_PIECES, WIDTH]) * scale  # TILE_IDS is 1
            beats = (winner < 0) | (vector > pooled) | ((vector != vector) & (pooled == pooled))
            beats &= tl.reshape(readable, [TILE_PIECES, WIDTH])
            pooled = tl.where(beats, vector, pooled)
            winner = tl.where(beats, start[:, None] + done, winner)
        else:
            pooled += tl.sum(vectors, 1)
            counted += present.to(tl.int32)
        done += TILE_IDS
    if rows is not None:
        tl.device_assert(~stray, MUST_NAME_A_ROW)

    if outer_offsets is not None:
        target = (sample.to(tl.int64) * DIM)[:, None] + columns  # a block has one sum, whatever its table
    else:
        target = ((sample.to(tl.int64) * FEATURES + feature) * UNIT)[:, None] + columns
    writable = live[:, None] & exists
    if MODE == "max":
        tl.store(winners + target, winner, writable)
    else:
        pooled *= scale
    if MODE == "mean":
        divisor = tl.sum(counted, 1)
        if block_sums is not None:
            divisor += blocks * BLOCK
        pooled /= tl.maximum(divisor, 1).to(SUM)[:, None]
    if GROUP_DIMS is not None and outer_offsets is None:
        pooled /= tl.where(is_mean, tl.maximum(whole_count, 1), 1).to(SUM)[:, None]
    # Streaming past the cache keeps the memory in it, which saves 8% on a large output.
    tl.store(output + target, pooled.to(output.dtype.element_ty), writable, eviction_policy="evict_first")


def _tile(pieces: Pieces, itemsize: int, mean_length: int, lookup: Lookup) -> dict[str, int]:
    """Choose a tile's shape, so that a thread has several loads in flight: of one long bag, or of several."""
    per_warp = pieces.per_warp(itemsize)
    mode = lookup.mode
    if pieces.per_vector == 1 and per_warp == WARP and mean_length >= WARP and mode != "max":
        return {"TILE_IDS": WARP, "TILE_PIECES": WARPS}  # a vector to a lane, and a bag to a warp
    # Enough for each lane to hash a piece of its own. With fewer, lanes repeat hashes: up to thrice the time.
    # A table has no hash to share, and with 8 its forward takes a fifth longer.
    loads = 2 if lookup.scheme == "table" else min(max(WARP // per_warp, 2), 8 if itemsize == 8 else WARP)
    tile_ids = 1 if mode == "max" else min(next_power_of_2(mean_length), 8)
    return {"TILE_IDS": tile_ids, "TILE_PIECES": per_warp * WARPS * max(loads // tile_ids, 1)}


def _widest_dim(lookup: Lookup) -> int:
    return max(lookup.group_dims) if lookup.group_dims else lookup.dim


@kept
def _launcher(
    lookup: Lookup, numel: int, dtype: torch.dtype, input_fields: int, mean_length: int, in_blocks: bool
) -> Launcher:
    if in_blocks:
        lookup = lookup._replace(mode="sum", scale=1.0)
    widest = lookup._replace(dim=_widest_dim(lookup))
    pieces = cut_into_pieces(widest)
    return Launcher(
        gather_kernel,
        **keying(lookup),
        **addressing(widest, numel),
        **pieces.constexprs(),
        **_tile(pieces, max(dtype.itemsize, 2), mean_length, lookup),
        FEATURES=lookup.features,
        UNIT=lookup.dim,
        GROUP_DIMS=lookup.group_dims or None,
        GROUP_MEANS=lookup.group_means or None,
        FIELDS=1 if in_blocks else input_fields,
        INPUT_FIELDS=input_fields,
        MODE=lookup.mode,
        SUM=TRITON_DTYPES[sum_dtype(dtype)],
        RUN=_RUN,
        BLOCK=BLOCK,
        OPEN_ENDED=in_blocks and not lookup.include_last_offset,
        STAGES=lookup.stages,
        EXPONENTS_AT=numel if dtype == torch.int8 else None,
    )


Launch = tuple[Launcher, tuple[Any, ...]]  # with its arguments


def _programs(launcher: Launcher, batch: int) -> int:
    fixed = launcher.fixed
    return ceil_div(ceil_div(batch, _RUN) * _RUN * fixed["FIELDS"] * fixed["PIECES"], fixed["TILE_PIECES"])


def _bags_launch(
    memory: Tensor, output: Tensor, winners: Tensor | None, bags: Bags, lookup: Lookup, sums: Tensor | None
) -> Launch:
    batch = output.shape[0]
    id_count = bags.ids.numel()
    fields = field_count(bags, lookup)
    mean_length = min(id_count // (batch * fields or 1), WARP)  # all longer ones get the same tile
    launcher = _launcher(lookup, int8.weight_count(memory), memory.dtype, fields, mean_length, False)
    offset_count = 0 if bags.offsets is None else bags.offsets.numel()
    sizes = (batch, bags.ids.shape[-1], id_count, offset_count, 0, 0)
    return launcher, (_programs(launcher, batch), memory, output, winners, *bags, None, sums, *sizes)


def _blocks_launch(memory: Tensor, sums: Tensor, batch: int, bags: Bags, lookup: Lookup) -> Launch:
    ids, offsets, *others = bags
    assert offsets is not None
    blocks = sums.shape[0]
    fields = field_count(bags, lookup)
    launcher = _launcher(lookup, int8.weight_count(memory), memory.dtype, fields, WARP, True)
    sizes = (blocks, BLOCK, blocks * BLOCK, offsets.numel(), first_step_for(offsets.numel()), batch)
    return launcher, (
        _programs(launcher, blocks),
        memory,
        sums,
        None,
        ids,
        None,
        *others,
        offsets,
        None,
        *sizes,
    )


def _empty_block_sums(memory: Tensor, batch: int, bags: Bags, lookup: Lookup) -> Tensor | None:
    """Allocate the blocks' sums, or return None if no first launch will sum the blocks."""
    count = bags.ids.numel()
    if bags.offsets is None or count < _MIN_BLOCKS * BLOCK or not batch:
        return None
    adds_up = lookup.mode == "sum" or (lookup.mode == "mean" and lookup.padding_idx is None)
    if not adds_up or (lookup.scheme != "table" and count == batch * field_count(bags, lookup)):
        return None
    return unfilled(memory, (count // BLOCK, _widest_dim(lookup)), dtype=sum_dtype(memory.dtype))


def gather(memory: Tensor, dtype: torch.dtype, bags: Bags, lookup: Lookup) -> tuple[Tensor, Tensor | None]:
    output, winners = empty_results(bags, lookup, dtype, unfilled)
    memory = memory.contiguous()
    bags = Bags._make(map(contiguous, bags))
    sums = _empty_block_sums(memory, output.shape[0], bags, lookup)
    if sums is not None:
        launcher, arguments = _blocks_launch(memory, sums, output.shape[0], bags, lookup)
        launcher(*arguments)
    launcher, arguments = _bags_launch(memory, output, winners, bags, lookup, sums)
    launcher(*arguments)
    return output, winners


def bind_gather(memory: Tensor, output: Tensor, bags: Bags, lookup: Lookup) -> BoundGather | None:
    """The gather that gave `output`, for other tensors of the same kinds."""
    are_dense = all(tensor is None or tensor.is_contiguous() for tensor in (memory, *bags))
    if not are_dense or lookup.mode == "max":
        return None
    sums = _empty_block_sums(memory, len(output), bags, lookup)
    launcher, arguments = _bags_launch(memory, output, None, bags, lookup, sums)
    pool_bags = launcher.bind(*arguments)
    if pool_bags is None:
        return None
    shape = tuple(output.shape)
    dtype = output.dtype

    def gather_again(memory: Tensor, bags: Bags, sums: Tensor | None = None) -> Tensor | None:
        fresh = unfilled(memory, shape, dtype=dtype)
        return fresh if pool_bags(memory, fresh, None, *bags, None, sums) else None

    if sums is None:
        return gather_again
    launcher, arguments = _blocks_launch(memory, sums, len(output), bags, lookup)
    sum_blocks = launcher.bind(*arguments)
    if sum_blocks is None:
        return None
    sums_shape = tuple(sums.shape)
    wide = sums.dtype

    def gather_in_two_launches(memory: Tensor, bags: Bags) -> Tensor | None:
        ids, offsets, *others = bags
        sums = unfilled(memory, sums_shape, dtype=wide)
        has_summed = sum_blocks(memory, sums, None, ids, None, *others, offsets)
        return gather_again(memory, bags, sums) if has_summed else None

    return gather_in_two_launches
