"""Sums a gradient by touched rows without a sort, at a cost that follows the batch.

Atomics add each id's share into scratch rows. The cheapest of three layouts says where a row's scratch is:

- In place, if the parameter is small beside the batch. The scratch is then the whole gradient.
- At its number among the touched rows, which a bitmap gives.
- At its place in a hash set, if the parameter is so large that even its bitmap would outweigh the batch.

Nothing outlives the call, so a NaN or an exception can leave nothing for the next one.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.addresses import GOLDEN, number_pieces, row_code, row_coding
from hashweave.backends.cuda.bitmap import MAX_CAPACITY, empty_bitmap, list_marked_rows
from hashweave.backends.cuda.entries import Entries, Marks, list_entries
from hashweave.backends.cuda.launch import ceil_div, unfilled
from hashweave.backends.cuda.launcher import Launcher, kept
from hashweave.backends.cuda.scatter import add_atomically, stretch_for
from hashweave.backends.cuda.sparse import sum_in_order
from hashweave.backends.lookup import Lookup
from hashweave.backends.rows import SPARE, Contribution, RowGradient, as_contribution, no_rows, row_visits

_VISITS_PER_PROGRAM = 512
_VISITS_PER_WHOLE_ROW = 4  # with more than these for each row of the parameter, most rows are touched
_SMALL_BYTES = 32 * 2**20  # clearing and reading so much takes less than the host needs for one more launch
_PLACES_PER_VISIT = 2  # in a hash set
_NO_ROW = tl.constexpr(SPARE)
_NEVER_FOUND = tl.constexpr(SPARE - 1)


@triton.jit
def _place_in_set(
    rows: tl.tensor, capacity: tl.tensor, row: tl.tensor, live: tl.tensor, lane: tl.tensor
) -> tl.tensor:
    """Finds each row's place by linear probing, and claims a free one for a row that has none."""
    row = row.to(tl.int64)
    word = tl.where(live, row, lane).to(tl.uint64) * GOLDEN
    place = tl.umulhi(word, tl.zeros_like(word) + capacity.to(tl.uint64)).to(tl.int64)
    seeks = live
    while tl.max(seeks.to(tl.int32)) > 0:
        # A compare-and-swap takes no mask, so lanes that have finished expect what no place holds.
        expected = tl.where(seeks, _NO_ROW, _NEVER_FOUND).to(tl.int64)
        found = tl.atomic_cas(rows + place, expected, row, sem="relaxed")
        seeks &= (found != _NO_ROW) & (found != row)
        place = tl.where(seeks, tl.where(place + 1 < capacity, place + 1, 0), place)
    return place


@triton.jit(do_not_specialize=["entry_count", "capacity", "slots"])
def claim_kernel(
    rows: tl.tensor,
    target_codes: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    constants: tl.tensor,
    entry_count: tl.int32,
    capacity: tl.int64,
    slots: tl.tensor,
    CODE_OF: tl.constexpr,
    CODE: tl.constexpr,
    CHUNK_ROWS: tl.constexpr,
    ALIGN_ROWS: tl.constexpr,
    VECTOR_ROWS: tl.constexpr,
    STRETCH: tl.constexpr,
    PER_PROGRAM: tl.constexpr,
) -> None:
    """Gives each row that the scatter will add to a place in the hash set `rows`."""
    entry, index = number_pieces(PER_PROGRAM, VECTOR_ROWS)
    live = entry < entry_count
    key = tl.load(keys + entry, live, other=0)
    has_next = live & ((entry + 1) % STRETCH != 0)
    is_last = tl.load(sources + entry + 1, has_next, other=-1) < 0
    is_last |= tl.load(keys + entry + 1, has_next, other=0) != key
    ends = (tl.load(sources + entry, live, other=-1) >= 0) & is_last
    code = row_code(key, index, constants, slots, CODE_OF, CODE, CHUNK_ROWS, ALIGN_ROWS)
    visit = tl.program_id(0).to(tl.int64) * PER_PROGRAM + tl.arange(0, PER_PROGRAM)
    place = _place_in_set(rows, capacity, code >> 1, ends, visit)
    tl.store(target_codes + visit, 2 * place + (code & 1), ends)


@kept
def _launcher(lookup: Lookup, numel: int, width: int, stretch: int) -> Launcher:
    coding = row_coding(lookup, numel, width)
    return Launcher(claim_kernel, **coding, STRETCH=stretch, PER_PROGRAM=_VISITS_PER_PROGRAM)


def _claim_places(rows: Tensor, entries: Entries, part: Contribution, numel: int, width: int) -> Tensor:
    """Returns the code of each visit's place."""
    launcher = _launcher(part.lookup, numel, width, stretch_for(entries))
    count = entries.keys.numel()
    codes = unfilled(rows, (count * launcher.fixed["VECTOR_ROWS"],), dtype=torch.int64)
    programs = ceil_div(codes.numel(), _VISITS_PER_PROGRAM)
    launcher(programs, rows, codes, entries.keys, entries.sources, part.bags.constants, count, rows.numel())
    return codes


def _entries(part: Contribution, dtype: torch.dtype, **marking: Marks) -> Entries:
    return list_entries(part.grad, part.winners, dtype, part.bags, part.lookup, grouped=True, **marking)


def _sum_in_place(parts: Sequence[Contribution], numel: int, width: int, dtype: torch.dtype) -> RowGradient:
    values = parts[0].grad.new_full((numel // width, width), -0.0, dtype=dtype)
    for part in parts:
        add_atomically(values, _entries(part, dtype), numel, part.bags, part.lookup)
    return RowGradient(values, None)


def _sum_by_bitmap(
    parts: Sequence[Contribution], numel: int, width: int, dtype: torch.dtype, capacity: int
) -> RowGradient:
    bitmap = empty_bitmap(parts[0].grad, numel // width)
    listed = [(part, _entries(part, dtype, marks=Marks(bitmap, numel, width))) for part in parts]
    gradient = list_marked_rows(bitmap, capacity, width, dtype)
    for part, entries in listed:
        add_atomically(gradient.values, entries, numel, part.bags, part.lookup, width=width, bitmap=bitmap)
    return gradient


def _sum_by_hash_set(
    parts: Sequence[Contribution], numel: int, width: int, dtype: torch.dtype, capacity: int
) -> RowGradient:
    indices = parts[0].grad.new_full((capacity,), SPARE, dtype=torch.int64)
    values = indices.new_zeros((capacity, width), dtype=dtype)
    for part in parts:
        entries = _entries(part, dtype)
        codes = _claim_places(indices, entries, part, numel, width)
        add_atomically(values, entries, numel, part.bags, part.lookup, width=width, target_codes=codes)
    return RowGradient(values, indices)


def _sum_sorted(parts: Sequence[Contribution], numel: int, width: int, dtype: torch.dtype) -> RowGradient:
    sums = [sum_in_order(part, numel, width, dtype) for part in parts]
    if len(sums) == 1:
        return RowGradient(*sums[0])
    values = torch.cat([values for values, _ in sums])
    indices = torch.cat([indices for _, indices in sums])
    return RowGradient(*sum_in_order(as_contribution(values, indices), numel, width, dtype))


def sum_rows(
    parts: Sequence[Contribution], numel: int, width: int, dtype: torch.dtype, in_order: bool = False
) -> RowGradient:
    rows = numel // width
    visits = sum(row_visits(part, width) for part in parts)
    if not visits:
        return no_rows(width, dtype, parts[0].grad.device)
    if in_order or torch.are_deterministic_algorithms_enabled():
        return _sum_sorted(parts, numel, width, dtype)
    if rows * _VISITS_PER_WHOLE_ROW <= visits or numel * dtype.itemsize <= _SMALL_BYTES:
        return _sum_in_place(parts, numel, width, dtype)
    # A bitmap is passed over four times, which moves a byte for each row.
    places = _PLACES_PER_VISIT * visits
    if rows <= places * (width * dtype.itemsize + 8) and min(rows, visits) <= MAX_CAPACITY:
        return _sum_by_bitmap(parts, numel, width, dtype, min(rows, visits))
    return _sum_by_hash_set(parts, numel, width, dtype, places)
