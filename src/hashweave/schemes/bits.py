"""Fields of bits in a run of 64-bit words, lowest bit first."""

from collections.abc import Iterable

import numpy as np

WORD_BITS = 64


def word_count(bits: int) -> int:
    return -(-bits // WORD_BITS)


def pack_fields(parts: Iterable[np.ndarray], count: int, width: int) -> np.ndarray:
    """Return the int64 words that hold `count` fields of `width` bits, whose values come in parts."""
    words = np.zeros(word_count(count * width) + 1, np.uint64)
    done = 0
    for part in parts if width else ():
        values = part.astype(np.uint64)
        places, shifts = np.divmod(np.arange(done, done + len(part), dtype=np.uint64) * width, WORD_BITS)
        # Fields do not overlap, so a sum is an or. NumPy's `add.at` is much the faster.
        np.add.at(words, places, values << shifts)
        np.add.at(words, places + 1, values >> 1 >> (WORD_BITS - 1 - shifts))
        done += len(part)
    return words[:-1].view(np.int64)
