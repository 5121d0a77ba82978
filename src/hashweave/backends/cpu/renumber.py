"""Numbers the distinct rows of a batch, so that their gradients lie side by side."""

import numpy as np
from numba import int64, uint64

from hashweave.backends.cpu.addresses import count_ones
from hashweave.backends.cpu.bags import share
from hashweave.backends.cpu.threads import run
from hashweave.jit import Kernel
from hashweave.schemes.hashing import GOLDEN

_WORDS_PER_CODE = 4  # past this, a hash set of the codes costs less than a bit for every row


def _mark_kernel() -> Kernel:
    def mark_kernel(part: int, parts: int, codes: np.ndarray, marks: np.ndarray) -> None:
        for code in codes:
            if code >= 0:
                marks[uint64(code >> 7)] |= uint64(1) << uint64(code >> 1 & 63)

    return mark_kernel


def _count_kernel() -> Kernel:
    def count_kernel(part: int, parts: int, marks: np.ndarray, before: np.ndarray) -> None:
        found = 0
        for index in range(len(marks)):
            before[index] = found
            found += count_ones(marks[index])
        before[len(marks)] = found

    return count_kernel


def _rank_kernel() -> Kernel:
    def rank_kernel(
        part: int, parts: int, codes: np.ndarray, marks: np.ndarray, before: np.ndarray, rows: np.ndarray
    ) -> None:
        """Number and list the distinct rows. Threads that meet at one write the same number."""
        first, last = share(part, parts, len(codes))
        for at in range(uint64(first), uint64(last)):
            code = codes[at]
            if code >= 0:
                index = uint64(code >> 7)
                lower = (uint64(1) << uint64(code >> 1 & 63)) - uint64(1)
                rank = int64(before[index]) + count_ones(marks[index] & lower)
                rows[uint64(rank)] = code >> 1
                codes[at] = 2 * rank + (code & 1)

    return rank_kernel


def _hash_set_kernel() -> Kernel:
    def hash_set_kernel(
        part: int, parts: int, codes: np.ndarray, places: np.ndarray, shift: int, rows: np.ndarray,
        found: np.ndarray,
    ) -> None:  # fmt: skip
        """Numbers rows as they first appear. A place holds a row's number, or -1."""
        for at in range(len(codes)):
            code = codes[at]
            if code >= 0:
                place = uint64(code >> 1) * uint64(GOLDEN) >> uint64(shift)
                while places[place] >= 0 and rows[uint64(places[place])] != code >> 1:
                    place = (place + uint64(1)) & uint64(len(places) - 1)
                if places[place] < 0:
                    places[place] = found[0]
                    rows[found[0]] = code >> 1
                    found[0] += 1
                codes[at] = 2 * places[place] + (code & 1)

    return hash_set_kernel


def renumber_rows(code_lists: list[np.ndarray], row_count: int) -> np.ndarray:
    """Returns the distinct rows, and points the codes at their places in that list."""
    visits = sum(map(len, code_lists))
    words = -(-row_count // 64)
    dtype = code_lists[0].dtype
    rows = np.empty(min(visits, row_count), np.int64)
    if words > _WORDS_PER_CODE * visits:
        bits = visits.bit_length() + 1
        places = np.full(2**bits, -1, dtype)
        found = np.zeros(1, np.int64)
        for codes in code_lists:
            run(_hash_set_kernel, (), 0, codes, places, 64 - bits, rows, found)
        return rows[: found[0]]

    marks = np.zeros(words, np.uint64)
    before = np.empty(words + 1, dtype)
    for codes in code_lists:
        run(_mark_kernel, (), 0, codes, marks)
    run(_count_kernel, (), 0, marks, before)
    for codes in code_lists:
        run(_rank_kernel, (), 2 * len(codes), codes, marks, before, rows)
    return rows[: before[-1]]
