"""The codes of a plain table's rows, back to back. docs/formats.md states the layout.

A row has `min_stages + step * tier` stages, with a tier of two bits. So its codes start after a count of
stages that follows from the sum of the earlier rows' tiers, which is stored for each word of tiers.
"""

import numpy as np

from hashweave.schemes.bits import WORD_BITS, pack_fields, word_count

# The words are this header, the tiers, their sums, the codes, and a spare word for reads that overhang.
BITS, CHUNKS, ROWS, MIN_STAGES, STEP, SUM_BITS, SUMS_AT, CODES_AT = range(8)
HEADER = 8
TIERS = 4
ROWS_IN_A_WORD = 32
# A key is the place of the row's first bit, and below that its count of codes.
COUNT_BITS = 16
# For summing a word's tiers: into its nibbles, then its bytes, and then its top byte.
PAIRS = 0x3333333333333333
NIBBLES = 0x0F0F0F0F0F0F0F0F
BYTES = 0x0101010101010101
_CODES_AT_ONCE = 2**20


def _sum_bits(rows: int, step: int) -> int:
    return ((TIERS - 1) * rows).bit_length() if step else 0


def _header(bits: int, chunks: int, rows: int, min_stages: int, step: int) -> list[int]:
    tier_words = -(-rows // ROWS_IN_A_WORD) if step else 0
    sum_bits = _sum_bits(rows, step)
    sums_at = HEADER + tier_words
    codes_at = sums_at + word_count(tier_words * sum_bits)
    return [bits, chunks, rows, min_stages, step, sum_bits, WORD_BITS * sums_at, WORD_BITS * codes_at]


def _words_for(code_bits: int) -> int:
    """With the spare word. Reads of rows that have no codes need one more."""
    return max(word_count(code_bits), 1) + 1


def packed_bytes(rows: int, code_bits: int, *, has_tiers: bool) -> int:
    """Return the size of a table whose rows have so many bits of codes in all."""
    return _header(0, 0, rows, 0, has_tiers)[CODES_AT] // 8 + 8 * _words_for(code_bits)


def _tier_sums(tiers: np.ndarray, sum_bits: int) -> np.ndarray:
    in_words = np.add.reduceat(tiers, np.arange(0, len(tiers), ROWS_IN_A_WORD), dtype=np.int64)
    return pack_fields([in_words.cumsum() - in_words], len(in_words), sum_bits)


def pack_rows(codes: np.ndarray, bits: int, stages: np.ndarray) -> np.ndarray:
    """Return the words for codes of [rows, stages, chunks], of which each row keeps its first `stages`."""
    rows, max_stages, chunks = codes.shape
    levels = np.unique(stages)
    min_stages = int(levels[0])
    step = int(np.gcd.reduce(levels - min_stages))
    if levels[-1] > min_stages + (TIERS - 1) * step:
        raise ValueError(
            f"the rows' stages must lie on {TIERS} evenly spaced counts, such as 0, 2, 4 and 6, "
            f"but they are {levels.tolist()}"
        )
    parts = [np.array(_header(bits, chunks, rows, min_stages, step))]
    size = max(_CODES_AT_ONCE // (max_stages * chunks), 1)
    blocks = [slice(start, start + size) for start in range(0, rows, size)]
    if step:
        tiers = ((stages - min_stages) // step).astype(np.uint8)
        parts.append(pack_fields((tiers[block] for block in blocks), rows, 2))
        parts.append(_tier_sums(tiers, _sum_bits(rows, step)))
    kept = (codes[block][np.arange(max_stages) < stages[block, None]].ravel() for block in blocks)
    count = int(stages.sum(dtype=np.int64)) * chunks
    packed = pack_fields(kept, count, bits)
    return np.concatenate([*parts, packed, [0] * (_words_for(count * bits) - len(packed))])


def are_sound(words: np.ndarray, max_stages: int) -> bool:
    """Return whether every row's codes lie inside the words. The kernels check no index."""
    if len(words) <= HEADER:
        return False
    header = words[:HEADER].tolist()
    bits, chunks, rows, min_stages, step = header[:SUM_BITS]
    if min(header) < 0 or not rows or header != _header(*header[:SUM_BITS]):
        return False
    sums_at = header[SUMS_AT] // WORD_BITS
    codes_at = header[CODES_AT] // WORD_BITS
    if codes_at >= len(words):
        return False
    tiers = (words[HEADER:sums_at].view(np.uint8)[:, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3).ravel()
    if step and not np.array_equal(words[sums_at:codes_at], _tier_sums(tiers, header[SUM_BITS])):
        return False
    stages = rows * min_stages + step * int(tiers.sum(dtype=np.int64))
    is_whole = len(words) == codes_at + _words_for(stages * chunks * bits)
    return is_whole and min_stages + step * int(tiers.max(initial=0)) <= max_stages
