"""A static function: it maps known 64-bit keys to values, and stores no key. docs/formats.md has its layout.

A key's value is the xor of three cells. Keys are split into shards of a few hundred, and each shard's cells
solve its keys' equations (Genuzio, Ottaviano and Vigna, 2016). That takes about 1.11 cells for each key, on
few keys as on many, and building holds only one range of the keys at a time.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from hashweave.schemes.bits import WORD_BITS, pack_fields, word_count
from hashweave.schemes.counting import KEYS_IN_A_RUN, count_keys, tally

PROBES = 3
PLACE_BITS = 16  # of the hash, for each probe
# A shard's word is the sum of the earlier shards' thirds, and below that the seed that solved it.
SEED_BITS = 8
MAX_CELL_BITS = 48
_KEYS_IN_A_SHARD = 700
CELLS_FOR_A_KEY = 1.105
# `count_keys` sums a repeated key's values, in float64. With this bit above each value, the sum shows it.
_ONCE = 2**MAX_CELL_BITS


class RepeatedKeyError(ValueError):
    def __init__(self, key: int) -> None:
        self.key = key


def _shard_count(keys: int) -> int:
    return max(round(keys / _KEYS_IN_A_SHARD), 1)


def estimated_bytes(keys: int, cell_bits: int) -> int:
    """Return a size that `build` seldom passes. Each shard's own depends on the seeds that it must try."""
    shards = _shard_count(keys)
    return 8 * (shards + 1 + word_count(int(CELLS_FOR_A_KEY * keys + 9) * cell_bits))


def _sorted_runs(batches: Iterable[tuple[np.ndarray, np.ndarray]], sizes: list[int]) -> Iterator[np.ndarray]:
    """Yield the keys with their values as runs for `count_keys`, and note the runs' sizes."""
    parts = (
        tally(keys[start : start + KEYS_IN_A_RUN], values[start : start + KEYS_IN_A_RUN] + _ONCE)
        for keys, values in batches
        for start in range(0, len(keys), KEYS_IN_A_RUN)
    )
    waiting = []
    count = 0
    for part in itertools.chain(parts, [None]):
        if part is not None:
            waiting.append(part)
            count += len(part)
        if waiting and (part is None or count >= KEYS_IN_A_RUN):
            run = np.concatenate(waiting)
            sizes.append(count)
            yield run.take(run["key"].argsort())
            waiting = []
            count = 0


def _whole_shards(ranges: Iterable[np.ndarray], shards: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield rising tallies again, with the bounds of their shards. Each shard comes once, even if empty."""
    held = tally(np.empty(0, np.uint64), np.empty(0, np.int64))
    done = 0
    for tallies in ranges:
        held = np.concatenate([held, tallies])
        numbers = (held["key"] >> 32) * shards >> 32
        if len(held):
            bounds = np.searchsorted(numbers, np.arange(done, int(numbers[-1]) + 1, dtype=np.uint64))
            yield held[: bounds[-1]], bounds
            held = held[bounds[-1] :]
            done = int(numbers[-1])
    yield held, np.array([0] + [len(held)] * (shards - done))


def _check_distinct(tallies: np.ndarray) -> None:
    is_repeated = tallies["count"] >= 2 * _ONCE
    is_repeated[1:] |= tallies["key"][1:] == tallies["key"][:-1]
    if is_repeated.any():
        raise RepeatedKeyError(int(tallies["key"][is_repeated][0]))


def build(batches: Iterable[tuple[np.ndarray, np.ndarray]], cell_bits: int) -> tuple[int, np.ndarray]:
    """Return the count of shards, and the words: one for each shard, one for their end, and the cells.

    Args:
        batches: uint64 keys, which are hashes, and their int64 values of `cell_bits` bits.
    """
    from hashweave.schemes.solver import solve_shards  # which brings Numba

    sizes: list[int] = []
    ranges = count_keys(_sorted_runs(batches, sizes))
    first = list(itertools.islice(ranges, 1))  # which reads all batches
    shards = _shard_count(sum(sizes))
    directory = []
    packed = []
    rest = np.empty(0, np.int64)  # cells that wait for more, with which they end on a whole word
    thirds_before = 0
    for tallies, bounds in _whole_shards(itertools.chain(first, ranges), shards):
        _check_distinct(tallies)
        thirds, seeds, cells = solve_shards(tallies["key"].copy(), tallies["count"] - _ONCE, bounds)
        directory.append((thirds_before + thirds.cumsum() - thirds) << SEED_BITS | seeds)
        thirds_before += int(thirds.sum())
        cells = np.concatenate([rest, cells])
        whole, rest = np.split(cells, [len(cells) // WORD_BITS * WORD_BITS])
        packed.append(pack_fields([whole], len(whole), cell_bits))
    end = np.array([thirds_before << SEED_BITS])
    return shards, np.concatenate([*directory, end, *packed, pack_fields([rest], len(rest), cell_bits)])


def are_sound(words: np.ndarray, shards: int, cell_bits: int) -> bool:
    """Return whether every probe lies inside the words. The kernels check no index."""
    if not 0 < shards < min(len(words), 2**32):
        return False
    starts = words[: shards + 1] >> SEED_BITS
    cell_words = word_count(PROBES * int(starts[-1]) * cell_bits)
    return starts[0] == 0 and bool((np.diff(starts) > 0).all()) and len(words) == shards + 1 + cell_words
