"""The memory's gradient.

Each thread owns a range of the memory, and adds the chunks that fall in it in the order of the ids. So there
are no atomics, and every run gives the same bits.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numba import int64, uint64
from torch import Tensor

from hashweave.backends.cpu.bags import flat, flat_winners, share
from hashweave.backends.cpu.entries import Entries, list_entries
from hashweave.backends.cpu.merge import merged_entries
from hashweave.backends.cpu.renumber import renumber_rows
from hashweave.backends.cpu.scatter_copies import scatter_in_copies
from hashweave.backends.cpu.threads import is_small, run
from hashweave.backends.cpu.vectors import CACHE_LINE, add_scaled, prefetch_near, read_scaled
from hashweave.backends.lookup import Bags, Lookup, chunk_count, sum_dtype
from hashweave.backends.rows import Contribution, RowGradient, in_rows, widest_row
from hashweave.jit import Kernel
from hashweave.pages import allocate

_CACHED_BYTES = 16 * 2**20  # copies of a larger memory push each other out of the cache
_MERGED_BYTES = 32 * 2**20  # malloc maps a larger buffer afresh, whose faults cost more than merging saves
_BLOCK = 1024
_PREFETCH_AHEAD = 16


def _scatter_kernel(dim: int, chunk: int, chunks: int, align: int, sign_bit: int, is_max: bool) -> Kernel:
    last_chunk = dim - (chunks - 1) * chunk

    def scatter_kernel(
        part: int, parts: int, target: np.ndarray, winners: np.ndarray, grad: np.ndarray, codes: np.ndarray,
        sources: np.ndarray, factors: np.ndarray, clears: bool,
    ) -> None:  # fmt: skip
        low, high = share(part, parts, (len(target) + align - 1) // align)
        low = low * align
        high = min(high * align, len(target))
        for at in range(low, high if clears else low):
            target[uint64(at)] = 0
        # With align < chunk, chunks from just below the range reach into it.
        first_code = 2 * (max(low - chunk + align, 0) // align)
        code_span = uint64(2 * ((high + align - 1) // align) - first_code)
        owned = np.empty(_BLOCK + _PREFETCH_AHEAD, np.uint64)
        signs = np.empty(2, target.dtype)
        signs[0] = 1
        signs[1] = -1
        for block in range(0, len(codes), _BLOCK):
            count = uint64(0)
            for origin in range(uint64(block), uint64(min(block + _BLOCK, len(codes)))):
                owned[count] = origin  # kept only if it counts: a branch here would be mispredicted
                count += uint64(uint64(codes[origin] - first_code) < code_span)
            for turn in range(int64(count)):
                if turn + _PREFETCH_AHEAD < int64(count):
                    origin = owned[uint64(turn + _PREFETCH_AHEAD)]
                    source = sources[origin // uint64(chunks)] + int64(origin % uint64(chunks)) * chunk
                    for line in range(0, min(chunk, 4 * CACHE_LINE), CACHE_LINE):
                        prefetch_near(target, (codes[origin] >> 1) * align + line)
                        prefetch_near(grad, source + line)
                origin = owned[uint64(turn)]
                entry = origin // uint64(chunks)
                index = int64(origin % uint64(chunks))
                code = codes[origin]
                address = (code >> 1) * align
                source = sources[entry] + index * chunk
                factor = factors[entry] * signs[uint64(code & sign_bit)]
                if is_max or (align < chunk and (address < low or address + chunk > high)):
                    width = chunk if index < chunks - 1 else last_chunk
                    for within in range(max(low - address, 0), min(high - address, width)):
                        if not is_max or winners[uint64(source + within)] == int64(entry):
                            target[uint64(address + within)] += read_scaled(grad, source + within, factor)
                else:
                    add_scaled(target, address, grad, source, factor, chunk, last_chunk, index == chunks - 1)

    return scatter_kernel


def _fill(
    target: Tensor, winners: Tensor | None, entries: Entries, lookup: Lookup, clears: bool = True
) -> Tensor:
    settings = (
        lookup.dim,
        lookup.chunk,
        chunk_count(lookup),
        lookup.align,
        int(lookup.signed),
        lookup.mode == "max",
    )
    elements = target.numel() * clears + len(entries.sources) * lookup.dim
    run(_scatter_kernel, settings, elements, flat(target), flat_winners(winners), *entries, clears)
    return target


def add_scatter(target: Tensor, grad: Tensor, winners: Tensor | None, bags: Bags, lookup: Lookup) -> None:
    _fill(target, winners, list_entries(grad, len(target), target.dtype, bags, lookup), lookup, clears=False)


def _entries_by_rows(part: Contribution, numel: int, width: int, dtype: torch.dtype) -> Entries:
    lookup = part.lookup
    is_small_enough = part.bags.ids.numel() * lookup.dim * dtype.itemsize < _MERGED_BYTES
    if width < lookup.dim and is_small_enough and lookup.mode != "max":
        return merged_entries(part, numel, width, dtype)
    return list_entries(part.grad, numel, dtype, part.bags, lookup, width)


def sum_rows(
    parts: Sequence[Contribution], numel: int, width: int, dtype: torch.dtype, in_order: bool = False
) -> RowGradient:
    """Sum the parts by touched row. The result is always deterministic, and has no spare rows."""
    listed = [_entries_by_rows(part, numel, width, dtype) for part in parts]
    indices = torch.from_numpy(renumber_rows([entries.codes for entries in listed], numel // width))
    values = allocate(parts[0].grad, (len(indices), width), dtype=dtype)
    for number, (part, entries) in enumerate(zip(parts, listed, strict=True)):
        _fill(values, part.winners, entries, in_rows(part.lookup, width), clears=number == 0)
    return RowGradient(values, indices)


def scatter_sparse(
    grad: Tensor, winners: Tensor | None, numel: int, dtype: torch.dtype, bags: Bags, lookup: Lookup
) -> tuple[Tensor, Tensor]:
    part = Contribution(grad, winners, bags, lookup)
    values, indices, _ = sum_rows([part], numel, widest_row(lookup), sum_dtype(dtype))
    assert indices is not None
    return indices.clone(), values.to(dtype)


def scatter(
    grad: Tensor, winners: Tensor | None, numel: int, dtype: torch.dtype, bags: Bags, lookup: Lookup
) -> Tensor:
    if lookup.scheme == "table" and dtype != sum_dtype(dtype):  # only the rows read need wide sums
        slots, rows = scatter_sparse(grad, winners, numel, dtype, bags, lookup)
        target = allocate(grad, (numel,), dtype=dtype).zero_()
        target.view(-1, lookup.dim)[slots] = rows
        return target
    target = allocate(grad, (numel,), dtype=sum_dtype(dtype))
    work = bags.ids.numel() * lookup.dim
    threads = 1 if is_small(numel + work) else torch.get_num_threads()
    # Copies take half the time of ranges where clearing and adding them is the smaller part of the work.
    repays = 2 * (threads - 1) * numel <= work and target.nbytes <= _CACHED_BYTES
    if lookup.mode != "max" and repays:
        scatter_in_copies(target, threads, grad, bags, lookup)
    else:
        _fill(target, winners, list_entries(grad, numel, target.dtype, bags, lookup), lookup)
    return target if dtype == target.dtype else target.to(dtype)
