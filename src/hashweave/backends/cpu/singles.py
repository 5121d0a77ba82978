"""The fast path for runs of bags that hold one id each, as most features of a click log do."""

import numpy as np
from numba import njit, uint64

from hashweave.backends.cpu.addresses import code_of, key_of, prefetch_codes
from hashweave.backends.cpu.bags import bag_bounds
from hashweave.backends.cpu.vectors import CACHE_LINE, prefetch_near

# Samples taken at a time for each field. Their part of the memory stays in cache, and so do their rows.
RUN = 256
_AHEAD = 8
_NARROW_SLOTS = 2**30


# Inlined before types are inferred, so that `scheme` stays a constant.
@njit(inline="always")
def locate_singles(
    scheme: str, chunks: int, ragged: bool, padded: bool, keys: np.ndarray, codes: np.ndarray, slots: int,
    ids: np.ndarray, offsets: np.ndarray, constants: np.ndarray, batch: int, length: int, padding: int,
    fields: int, field: int, feature: int, first_sample: int, count: int,
) -> bool:  # fmt: skip
    """If every bag of the run has one id, fills codes[index * RUN + bag]. Loops this plain vectorise."""
    start = bag_bounds(ragged, offsets, length, batch, fields, first_sample, field)[0]
    last_start, end = bag_bounds(ragged, offsets, length, batch, fields, first_sample + count - 1, field)
    singles = slots < _NARROW_SLOTS and end - last_start == 1 and (not ragged or end - start == count)
    if singles:
        first_bag = field * batch + first_sample
        step = 1 if ragged else fields
        for bag in range(count):
            if scheme == "id codes":  # whose key waits for its cells, where a row's codes are read later
                ahead = min(bag + 2 * _AHEAD, count - 1)
                prefetch_codes(scheme, ids[uint64(start + ahead * step)], feature, constants)
            id_ = ids[uint64(start + bag * step)]
            keys[uint64(bag)] = key_of(scheme, id_, feature, constants)
            if ragged:
                singles &= offsets[uint64(first_bag + bag)] == start + bag
            if padded:
                singles &= id_ != padding
    if singles:
        for index in range(chunks):
            for bag in range(count):
                codes[uint64(index * RUN + bag)] = code_of(
                    scheme, keys[uint64(bag)], index, constants, np.int32(slots)
                )
    return singles


@njit(inline="always")
def prefetch_chunk(memory: np.ndarray, codes: np.ndarray, at: int, align: int, chunk: int) -> None:
    """Asks for the chunk a few bags after codes[at]. A stale code there is harmless."""
    for line in range(0, min(chunk, 2 * CACHE_LINE), CACHE_LINE):
        prefetch_near(memory, (codes[uint64(at + _AHEAD)] >> 1) * align + line)


@njit(inline="always")
def run_scratch(chunks: int) -> tuple[np.ndarray, np.ndarray]:
    return np.empty(RUN, np.int64), np.empty(chunks * RUN + _AHEAD, np.int32)
