"""Restates bags as one entry for each id, which is how the backward kernels read them."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.addresses import (
    MUST_NAME_A_ROW,
    ROW_CODING,
    keying,
    number_rows,
    row_code,
    row_coding,
)
from hashweave.backends.cuda.bitmap import mark_in_bitmap
from hashweave.backends.cuda.launch import ceil_div, contiguous, unfilled
from hashweave.backends.cuda.launcher import Launcher, kept
from hashweave.backends.cuda.search import last_at_most_nearby
from hashweave.backends.lookup import Bags, Lookup, field_count, readable_gradient

# Ids sorted together. On an H100, 256 merges too few repeats, and sorting 2,048 costs more than it saves.
GROUP = 512
_FINGERPRINT = tl.constexpr(0x9E3779B1)


class Entries(NamedTuple):
    """The tensors that describe a backward's entries, in the order in which its kernels take them."""

    grad: Tensor
    winners: Tensor | None  # laid out as grad is
    keys: Tensor
    sources: Tensor  # where the id's row of grad starts, in units; -1 for an id that counts in no row
    factors: Tensor | None  # the id's weight, times its share of a mean
    positions: Tensor | None  # in max mode: the id's place in the input, as `winners` names it
    unit: int  # elements; a constexpr, so that the compiler can prove wide loads aligned


class Marks(NamedTuple):
    """A bitmap in which to mark the rows that the entries touch, and the parameter that it stands for."""

    bitmap: Tensor | None
    numel: int
    width: int


_NO_MARKS = Marks(None, 0, 0)


@triton.jit
def _order_by_key(keys: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """An order that puts equal keys side by side. Equal fingerprints of other keys only cost a merge."""
    fingerprint = (keys ^ (keys >> 32)).to(tl.uint32) * _FINGERPRINT
    return (tl.sort(fingerprint // GROUP * GROUP + tl.arange(0, GROUP).to(tl.uint32)) % GROUP).to(tl.int32)


@triton.jit(
    debug=True,
    do_not_specialize=[
        "batch", "length", "id_count", "offset_count", "sample_stride", "feature_stride",
        "padding", "rows", "first_id", "slots",
    ],
)  # fmt: skip
def entries_kernel(
    keys: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    positions: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    field_features: tl.tensor,
    constants: tl.tensor,
    counted_before: tl.tensor,
    bitmap: tl.tensor,
    batch: tl.int32,
    length: tl.int32,
    id_count: tl.int32,
    offset_count: tl.int32,
    sample_stride: tl.tensor,
    feature_stride: tl.tensor,
    padding: tl.tensor,
    rows: tl.tensor,
    first_id: tl.tensor,
    slots: tl.tensor,
    KEY_OF: tl.constexpr,
    CODE_OF: tl.constexpr,
    CODE: tl.constexpr,
    CHUNK_ROWS: tl.constexpr,
    ALIGN_ROWS: tl.constexpr,
    VECTOR_ROWS: tl.constexpr,
    FIELDS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPED: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    entry = tl.program_id(0) * GROUP + tl.arange(0, GROUP)
    position = tl.minimum(entry, id_count - 1)
    counts = entry < id_count
    if offsets is None:
        if GROUPED:
            # Feature-major, so that a group holds the ids of one table.
            field = position // (batch * length)
            rest = position % (batch * length)
            position = (rest // length * FIELDS + field) * length + rest % length
        bag = position // length
        sample = bag // FIELDS
        feature = bag % FIELDS
        start = bag * length
        end = (bag + 1) * length
    else:
        first = tl.program_id(0) * GROUP
        bag = last_at_most_nearby(offsets, position, first, first + (GROUP - 1), offset_count)
        counts &= bag < batch * FIELDS
        sample = bag % batch
        feature = tl.minimum(bag // batch, FIELDS - 1)
        if field_features is not None:
            feature = tl.load(field_features + feature).to(tl.int32)
            counts &= feature >= 0
        start = tl.load(offsets + bag)
        end = tl.where(bag + 1 < offset_count, tl.load(offsets + bag + 1, bag + 1 < offset_count), id_count)
    group_ids = tl.load(ids + position).to(tl.int64)
    if padding is not None:
        counts &= group_ids != padding
    if rows is not None:
        group_ids, inside = number_rows(group_ids, rows, first_id)
        tl.device_assert(inside | ~counts, MUST_NAME_A_ROW)
        counts &= inside
    key = KEY_OF(group_ids, tl.maximum(feature, 0), constants)
    source = sample.to(tl.int64) * sample_stride + feature.to(tl.int64) * feature_stride
    source = tl.where(counts, source.to(sources.dtype.element_ty), -1)

    if weights is not None:
        factor = tl.load(weights + position).to(factors.dtype.element_ty)
    elif MEAN:
        factor = tl.full([GROUP], 1, factors.dtype.element_ty)
    if MEAN:
        if counted_before is not None:
            start = tl.load(counted_before + tl.minimum(tl.maximum(start, 0), id_count))
            end = tl.load(counted_before + tl.minimum(tl.maximum(end, 0), id_count))
        factor /= tl.maximum(end - start, 1).to(factors.dtype.element_ty)

    if GROUPED:
        order = _order_by_key(key, GROUP)
        key = tl.gather(key, order, 0)
        source = tl.gather(source, order, 0)
        if factors is not None:
            factor = tl.gather(factor, order, 0)
        if positions is not None:
            position = tl.gather(position, order, 0)
    tl.store(keys + entry, key)
    tl.store(sources + entry, source)
    if factors is not None:
        tl.store(factors + entry, factor)
    if positions is not None:
        tl.store(positions + entry, position)

    if bitmap is not None:
        # In this kernel, the atomics wait while other programs search and sort.
        lane = tl.arange(0, GROUP)
        before = tl.maximum(lane - 1, 0)
        is_repeat = (lane > 0) & (tl.gather(key, before, 0) == key) & (tl.gather(source, before, 0) >= 0)
        for index in range(VECTOR_ROWS):
            indices = tl.full([GROUP], index, tl.int32)
            code = row_code(key, indices, constants, slots, CODE_OF, CODE, CHUNK_ROWS, ALIGN_ROWS)
            mark_in_bitmap(bitmap, code >> 1, (source >= 0) & ~is_repeat)


def _counted_before(ids: Tensor, lookup: Lookup) -> Tensor | None:
    """For a mean with padding: how many real ids precede each position."""
    if lookup.mode != "mean" or lookup.padding_idx is None:
        return None
    counted = ids.reshape(-1).long() != lookup.padding_idx
    return torch.nn.functional.pad(counted.cumsum(0, dtype=torch.int32), (1, 0))


@kept
def _launcher(lookup: Lookup, fields: int, group: int, grouped: bool, numel: int, width: int) -> Launcher:
    """Build the launcher. Without a bitmap the width is 0, so that one kernel serves every memory."""
    return Launcher(
        entries_kernel,
        **keying(lookup),
        **(row_coding(lookup, numel, width) if width else dict.fromkeys(ROW_CODING)),
        FIELDS=fields,
        GROUP=group,
        GROUPED=grouped,
        MEAN=lookup.mode == "mean",
    )


def list_entries(
    grad: Tensor,
    winners: Tensor | None,
    dtype: torch.dtype,
    bags: Bags,
    lookup: Lookup,
    *,
    grouped: bool,
    marks: Marks = _NO_MARKS,
) -> Entries:
    """Entries in the order of the ids, or `grouped` so that nearby repeats are neighbours.

    They are padded to whole groups with entries that count in no row.
    """
    grad, strides = readable_gradient(grad, lookup)
    ids = bags.ids
    batch = grad.shape[0]
    groups = ceil_div(ids.numel(), GROUP) if batch else 0
    size = groups * GROUP
    unit = math.gcd(*strides, lookup.dim, 8)
    span = batch * strides[0] + lookup.features * strides[1] + lookup.dim
    entries = Entries(
        grad,
        contiguous(winners) if lookup.mode == "max" else None,
        unfilled(ids, (size,), dtype=torch.int64),
        unfilled(ids, (size,), dtype=torch.int32 if span < 2**31 else torch.int64),
        unfilled(ids, (size,), dtype=dtype) if bags.weights is not None or lookup.mode == "mean" else None,
        unfilled(ids, (size,), dtype=torch.int32) if lookup.mode == "max" else None,
        unit,
    )
    offset_count = 0 if bags.offsets is None else bags.offsets.numel()
    _launcher(lookup, field_count(bags, lookup), GROUP, grouped, marks.numel, marks.width)(
        groups,
        entries.keys,
        entries.sources,
        entries.factors,
        entries.positions,
        *map(contiguous, bags),
        _counted_before(ids, lookup),
        marks.bitmap,
        batch,
        ids.shape[-1],
        ids.numel(),
        offset_count,
        strides[0] // unit,
        strides[1] // unit,
    )
    return entries


@triton.jit
def load_shares(
    grad: tl.tensor,
    winners: tl.tensor,
    factors: tl.tensor,
    positions: tl.tensor,
    UNIT: tl.constexpr,
    entry: tl.tensor,
    source: tl.tensor,
    columns: tl.tensor,
    exists: tl.tensor,
    SUM: tl.constexpr,
) -> tl.tensor:
    """[entries, columns]: the part of its row's gradient that falls to each entry."""
    readable = (source >= 0)[:, None] & exists
    at = (source * UNIT)[:, None] + columns
    values = tl.load(grad + at, readable, other=0, eviction_policy="evict_first").to(SUM)
    if factors is not None:
        values *= tl.load(factors + entry, source >= 0, other=0)[:, None]
    if winners is not None:
        position = tl.load(positions + entry, source >= 0, other=0)
        values = tl.where(tl.load(winners + at, readable, other=-1) == position[:, None], values, 0)
    return values
