"""`max_norm`: shortens the rows that a batch reads. The first id to claim a row does so, and no other."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_hip

from hashweave.backends.cuda.launch import ceil_div, launch, next_power_of_2
from hashweave.backends.lookup import NORM_MARGIN, Bags, Lookup

_TILE = 1024
_WIDEST = 128


@triton.jit(do_not_specialize=["id_count", "rows"])
def renormalize_kernel(
    table: tl.tensor,
    claims: tl.tensor,
    ids: tl.tensor,
    last_offset: tl.tensor,
    id_count: tl.int32,
    rows: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.tensor,
    max_norm: tl.float64,
    margin: tl.float64,
    power: tl.float64,
    NORM: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_IDS: tl.constexpr,
) -> None:
    """An id out of range is skipped here, and reported by the gather that follows."""
    position = tl.program_id(0) * TILE_IDS + tl.arange(0, TILE_IDS)
    live = position < id_count
    if last_offset is not None:
        live &= position < tl.load(last_offset)
    row = tl.load(ids + position, live, other=-1).to(tl.int64)
    live &= (row >= 0) & (row < rows)
    if is_hip():  # AMD's compiler lacks the exchange, for tensors under 2 GB
        claimed = tl.atomic_or(claims + row, 1, live, sem="relaxed")
    else:
        claimed = tl.atomic_xchg(claims + row, 1, live, sem="relaxed")
    live &= claimed == 0

    starts = table + (row * row_stride)[:, None]
    power = tl.full([], power, tl.float64)
    terms = tl.zeros([TILE_IDS, WIDTH], tl.float64)
    for first in range(0, DIM, WIDTH):
        columns = first + tl.arange(0, WIDTH)[None, :].to(tl.int64)
        stored = tl.load(starts + columns * column_stride, live[:, None] & (columns < DIM), other=0)
        sizes = tl.abs((stored if stored.dtype == tl.float64 else stored.to(tl.float32)).to(tl.float64))
        if NORM == "largest":
            terms = tl.maximum(terms, sizes, propagate_nan=tl.PropagateNan.ALL)
        elif NORM == "length":
            terms += sizes * sizes
        else:
            terms += tl.where(sizes == 0, 0, tl.exp(power * tl.log(tl.where(sizes == 0, 1, sizes))))
    total = tl.sum(terms, 1)
    if NORM == "largest":
        norm = tl.where(total == total, tl.max(terms, 1), total)
    elif NORM == "length":
        norm = tl.sqrt(total)
    else:
        norm = tl.where(total == 0, 0, tl.exp(tl.log(tl.where(total == 0, 1, total)) / power))

    max_norm = tl.full([], max_norm, tl.float64)
    factor = max_norm / (norm + tl.full([], margin, tl.float64))
    too_long = live & (norm > max_norm)
    for first in range(0, DIM, WIDTH):
        columns = first + tl.arange(0, WIDTH)[None, :].to(tl.int64)
        places = starts + columns * column_stride
        changes = too_long[:, None] & (columns < DIM)
        stored = tl.load(places, changes, other=0)
        wide = stored if stored.dtype == tl.float64 else stored.to(tl.float32)
        tl.store(places, (wide * factor[:, None]).to(wide.dtype).to(stored.dtype), changes)


def renormalize(table: Tensor, max_norm: float, norm_type: float, bags: Bags, lookup: Lookup) -> None:
    width = min(next_power_of_2(lookup.dim), _WIDEST)
    tile_ids = min(_TILE // width, _WIDEST)
    launch(
        renormalize_kernel,
        ceil_div(bags.ids.numel(), tile_ids),
        table,
        table.new_zeros(len(table), dtype=torch.int32),
        bags.ids.contiguous(),
        bags.offsets[-1:] if bags.offsets is not None and lookup.include_last_offset else None,
        bags.ids.numel(),
        len(table),
        *table.stride(),
        max_norm,
        NORM_MARGIN,
        norm_type,
        NORM={math.inf: "largest", 2: "length"}.get(norm_type, "power"),
        DIM=lookup.dim,
        WIDTH=width,
        TILE_IDS=tile_ids,
    )
