"""Finds a static function's cells, by Gaussian elimination over bits."""

import numpy as np
from numba import int64, uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from hashweave.jit import compile_kernel, helper
from hashweave.schemes.hashing import GOLDEN, SLOT_MULTIPLIER
from hashweave.schemes.static_function import PLACE_BITS, PROBES, SEED_BITS

# Such equations can be solved from 1.089 cells for each key on, if there are very many. A shard starts just
# above that, and each seed that fails adds a little.
_MIN_CELLS_FOR_A_KEY = 1.09
_GROWTH = 0.003


@helper
def _eliminate(keys: np.ndarray, values: np.ndarray, seed: int, third: int, rows: np.ndarray) -> bool:
    """Fill `rows`, so that row i is empty or starts at cell i. A row's last word is its value."""
    words = rows.shape[1] - 1
    row = np.empty(words + 1, np.uint64)
    for index in range(len(keys)):
        row[:] = 0
        row[words] = values[index]
        word = (keys[index] ^ (uint64(seed) * uint64(GOLDEN))) * uint64(SLOT_MULTIPLIER)
        for probe in range(PROBES):
            draw = int64(word >> uint64(64 - PLACE_BITS * (probe + 1)) & uint64(2**PLACE_BITS - 1))
            cell = probe * third + (draw * third >> PLACE_BITS)
            row[cell >> 6] |= uint64(1) << uint64(cell & 63)
        first = 0
        while first < words:
            if not row[first]:
                first += 1
                continue
            cell = 64 * first + int64(trailing_zeros(row[first]))
            if not rows[cell, first]:
                rows[cell] = row
                break
            for at in range(first, words + 1):
                row[at] ^= rows[cell, at]
        if first == words and row[words]:
            return False
    return True


@helper
def _substitute(rows: np.ndarray, cells: np.ndarray) -> None:
    """`cells` starts as zeros."""
    words = rows.shape[1] - 1
    for cell in range(len(rows) - 1, -1, -1):
        value = int64(rows[cell, words])
        for at in range(cell >> 6, words):
            word = rows[cell, at]
            while word:
                value ^= cells[64 * at + int64(trailing_zeros(word))]
                word &= word - uint64(1)
        cells[cell] = value


@compile_kernel
def solve_shards(
    keys: np.ndarray, values: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a third of each shard's count of cells, its seed, and the cells of all."""
    shards = len(bounds) - 1
    thirds = np.zeros(shards, np.int64)
    seeds = np.zeros(shards, np.int64)
    cells = np.zeros(2 * len(keys) + 2 * PROBES * shards, np.int64)
    filled = 0
    for shard in range(shards):
        start = bounds[shard]
        end = bounds[shard + 1]
        for seed in range(2**SEED_BITS):
            third = int((_MIN_CELLS_FOR_A_KEY + _GROWTH * seed) * (end - start) / PROBES) + 1
            rows = np.zeros((PROBES * third, (PROBES * third + 63) // 64 + 1), np.uint64)
            if _eliminate(keys[start:end], values[start:end], seed, third, rows):
                _substitute(rows, cells[filled:])
                thirds[shard] = third
                seeds[shard] = seed
                filled += PROBES * third
                break
        if not thirds[shard]:
            raise RuntimeError("no seed solves a shard of the static function. Try another seed for the ids")
    return thirds, seeds, cells[:filled]
