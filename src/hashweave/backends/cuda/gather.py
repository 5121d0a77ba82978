"""The forward: finds, reads and pools in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends import offsets as offset_rules
from hashweave.backends.cuda.addresses import SCHEMES, addressing, number_pieces, piece_columns, with_sign
from hashweave.backends.cuda.launch import (
    TRITON_DTYPES,
    WARP,
    WARPS,
    Pieces,
    ceil_div,
    contiguous,
    cut_into_pieces,
    launch,
    next_power_of_2,
    unfilled,
)
from hashweave.backends.lookup import Bags, Lookup, empty_results, field_count, sum_dtype

MUST_START_AT_ZERO = tl.constexpr(f"hashweave: {offset_rules.MUST_START_AT_ZERO}")
MUST_NOT_FALL = tl.constexpr(f"hashweave: {offset_rules.MUST_NOT_FALL}")
MUST_STAY_INSIDE = tl.constexpr(f"hashweave: {offset_rules.MUST_STAY_INSIDE}")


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


@triton.jit(debug=True, do_not_specialize=["batch", "length", "id_count", "offset_count", "slots", "padding"])
def gather_kernel(
    memory: tl.tensor,
    output: tl.tensor,
    winners: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    field_features: tl.tensor,
    constants: tl.tensor,
    batch: tl.int32,
    length: tl.int32,
    id_count: tl.int32,
    offset_count: tl.int32,
    padding: tl.tensor,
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
    WIDTH: tl.constexpr,
    CHUNK_PIECES: tl.constexpr,
    PIECES: tl.constexpr,
    FIELDS: tl.constexpr,
    MODE: tl.constexpr,
    SUM: tl.constexpr,
    TILE_IDS: tl.constexpr,
    TILE_PIECES: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    # Bags are taken RUN samples of one field at a time: neighbours in `offsets`, and close in the output.
    item, piece = number_pieces(TILE_PIECES, PIECES)
    field = item // RUN % FIELDS
    sample = item // (RUN * FIELDS) * RUN + item % RUN
    live = sample < batch
    if offsets is None:
        start, count = (sample * FIELDS + field) * length, tl.where(live, length, 0)
    else:
        start, count = _bag_bounds(offsets, field * batch + sample, live, offset_count, id_count)
    feature = field
    if field_features is not None:
        feature = tl.load(field_features + field).to(tl.int32)
        live &= feature >= 0
        feature, count = tl.maximum(feature, 0), tl.where(live, count, 0)

    within, columns, exists = piece_columns(piece, DIM, CHUNK, WIDTH, CHUNK_PIECES)
    scale = tl.full([], scale, SUM)
    pooled = tl.zeros([TILE_PIECES, WIDTH], SUM)
    winner = tl.full([TILE_PIECES, WIDTH], -1, tl.int32)
    counted = tl.zeros([TILE_PIECES, TILE_IDS], tl.int32)
    longest, done = tl.max(count), 0
    while done < longest:
        # [pieces, ids, elements]: in this order Triton keeps a bag's ids in one thread, where a sum is free.
        step = done + tl.arange(0, TILE_IDS)[None, :]
        position, present = start[:, None] + step, step < count[:, None]
        bag_ids = tl.load(ids + position, present, other=0).to(tl.int64)
        if padding is not None:
            present &= bag_ids != padding
        keys = KEY_OF(bag_ids, feature[:, None], constants)
        code = CODE_OF(keys, (piece // CHUNK_PIECES)[:, None], constants, slots).to(CODE)
        code = tl.where(present, code, -1)[:, :, None]
        readable = (code >= 0) & exists[:, None, :]
        vectors = tl.load(memory + ((code >> 1) * ALIGN + within[:, None, :]), readable, other=0).to(SUM)
        vectors = with_sign(vectors, code, SIGNED)
        if weights is not None:
            vectors *= tl.load(weights + position, present, other=0).to(SUM)[:, :, None]
        if MODE == "max":
            vector = tl.reshape(vectors, [TILE_PIECES, WIDTH]) * scale  # TILE_IDS is 1
            beats = (winner < 0) | (vector > pooled) | ((vector != vector) & (pooled == pooled))
            beats &= tl.reshape(readable, [TILE_PIECES, WIDTH])
            pooled, winner = tl.where(beats, vector, pooled), tl.where(beats, start[:, None] + done, winner)
        else:
            pooled += tl.sum(vectors, 1)
            counted += present.to(tl.int32)
        done += TILE_IDS

    target = ((sample.to(tl.int64) * FEATURES + feature) * DIM)[:, None] + columns
    writable = live[:, None] & exists
    if MODE == "max":
        tl.store(winners + target, winner, writable)
    else:
        pooled *= scale
    if MODE == "mean":
        pooled /= tl.maximum(tl.sum(counted, 1), 1).to(SUM)[:, None]
    # Streaming past the cache keeps the memory in it, which saves 8% on a large output.
    tl.store(output + target, pooled.to(output.dtype.element_ty), writable, eviction_policy="evict_first")


def _tile(pieces: Pieces, itemsize: int, mean_length: int, mode: str) -> dict[str, int]:
    """A thread has several loads in flight: of one bag if bags are long, else of several bags."""
    per_warp = pieces.per_warp(itemsize)
    # Enough for each lane to hash a piece of its own. With fewer, lanes repeat hashes: twice the time.
    loads = min(max(WARP // per_warp, 2), 8)
    tile_ids = 1 if mode == "max" else min(next_power_of_2(mean_length), 8)
    return {"TILE_IDS": tile_ids, "TILE_PIECES": per_warp * WARPS * max(loads // tile_ids, 1), "RUN": 32}


def gather(memory: Tensor, dtype: torch.dtype, bags: Bags, lookup: Lookup) -> tuple[Tensor, Tensor]:
    output, winners = empty_results(bags, lookup, dtype, unfilled)
    batch, fields, id_count = output.shape[0], field_count(bags, lookup), bags.ids.numel()
    pieces = cut_into_pieces(lookup)
    tile = _tile(pieces, memory.element_size(), id_count // max(batch * fields, 1), lookup.mode)
    items = ceil_div(batch, tile["RUN"]) * tile["RUN"] * fields
    launch(
        gather_kernel,
        ceil_div(items * pieces.per_vector, tile["TILE_PIECES"]),
        memory.contiguous(),
        output,
        winners if lookup.mode == "max" else None,
        *map(contiguous, bags),
        batch,
        bags.ids.shape[-1],
        id_count,
        0 if bags.offsets is None else len(bags.offsets),
        lookup.padding_idx,
        **addressing(lookup, memory.numel()),
        **pieces.constexprs(),
        **tile,
        KEY_OF=SCHEMES[lookup.scheme].key_of,
        FEATURES=lookup.features,
        FIELDS=fields,
        MODE=lookup.mode,
        SUM=TRITON_DTYPES[sum_dtype(memory.dtype)],
    )
    return output, winners
