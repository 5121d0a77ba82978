"""An id is XXH64, with seed 0, of its UTF-8 text. The algorithm is Yann Collet's."""

import numpy as np
import pyarrow as pa
from numba import int8, uint8, uint64

from hashweave.backends.cpu.jit import compile_kernel, helper

_PRIME_1 = np.uint64(0x9E3779B185EBCA87)
_PRIME_2 = np.uint64(0xC2B2AE3D27D4EB4F)
_PRIME_3 = np.uint64(0x165667B19E3779F9)
_PRIME_4 = np.uint64(0x85EBCA77C2B2AE63)
_PRIME_5 = np.uint64(0x27D4EB2F165667C5)
_MINUS, _POINT, _ZERO, _NINE, _SPACE, _BACKSLASH, _COLON, _NEWLINE, _RETURN = b"-.09 \\:\n\r"


@helper
def _rotate(word: int, bits: int) -> int:
    return (word << uint64(bits)) | (word >> uint64(64 - bits))


@helper
def little_endian(text: np.ndarray, at: int, size: int) -> int:
    word = uint64(0)
    for byte in range(size):
        word |= uint64(text[uint64(at + byte)]) << uint64(8 * byte)
    return word


@helper
def _absorb(lane: int, word: int) -> int:
    return _rotate(lane + word * _PRIME_2, 31) * _PRIME_1


@helper
def _xxh64(text: np.ndarray, start: int, end: int) -> int:
    at, state = start, _PRIME_5
    if end - start >= 32:
        a, b, c, d = _PRIME_1 + _PRIME_2, _PRIME_2, uint64(0), uint64(0) - _PRIME_1
        while end - at >= 32:
            a, b = _absorb(a, little_endian(text, at, 8)), _absorb(b, little_endian(text, at + 8, 8))
            c, d = _absorb(c, little_endian(text, at + 16, 8)), _absorb(d, little_endian(text, at + 24, 8))
            at += 32
        state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _absorb(uint64(0), lane)) * _PRIME_1 + _PRIME_4
    state += uint64(end - start)
    while end - at >= 8:
        state = _rotate(state ^ _absorb(uint64(0), little_endian(text, at, 8)), 27) * _PRIME_1 + _PRIME_4
        at += 8
    if end - at >= 4:
        state = _rotate(state ^ (little_endian(text, at, 4) * _PRIME_1), 23) * _PRIME_2 + _PRIME_3
        at += 4
    for rest in range(at, end):
        state = _rotate(state ^ (uint64(text[uint64(rest)]) * _PRIME_5), 11) * _PRIME_1
    state = (state ^ (state >> uint64(33))) * _PRIME_2
    state = (state ^ (state >> uint64(29))) * _PRIME_3
    return state ^ (state >> uint64(32))


@helper
def _end_without_point_zero(text: np.ndarray, start: int, end: int) -> int:
    """pandas writes an integer column that has blanks as 123.0."""
    if end - start < 3 or text[uint64(end - 2)] != _POINT or text[uint64(end - 1)] != _ZERO:
        return end
    first_digit = start + (text[start] == _MINUS)
    for at in range(first_digit, end - 2):
        if not _ZERO <= text[at] <= _NINE:
            return end
    return end - 2 if first_digit < end - 2 else end


@helper
def id_of(text: np.ndarray, start: int, end: int) -> int:
    return _xxh64(text, start, _end_without_point_zero(text, start, end))


@helper
def is_ascii(text: np.ndarray) -> bool:
    bits = uint8(0)
    for at in range(len(text)):
        bits = uint8(bits | text[uint64(at)])
    return bits < 128


@helper
def is_bare(text: np.ndarray, delimiter: int) -> bool:
    """Whether delimited text lacks every byte that `may_not_be_canonical` looks for."""
    found = uint8(0)
    for at in range(len(text)):
        byte = text[uint64(at)]
        ends_field = (byte == uint8(delimiter)) | (byte == uint8(_NEWLINE)) | (byte == uint8(_RETURN))
        is_odd = (int8(byte) <= int8(_SPACE)) | (byte == uint8(_BACKSLASH)) | (byte == uint8(_COLON))
        found = uint8(found | (is_odd & ~ends_field))
    return found == 0


@helper
def may_not_be_canonical(text: np.ndarray, start: int, end: int, all_is_ascii: bool) -> bool:
    """False only if `canonical_text` would leave it as it is."""
    if start == end:
        return False
    first = text[uint64(start)]
    if (first <= _SPACE) | (first == _BACKSLASH) | (text[uint64(end - 1)] <= _SPACE):
        return True
    if end - start >= 10 and text[uint64(start + 2)] == _COLON:  # a time of day, with a fraction
        return True
    if end - start >= 16 and text[uint64(start + 13)] == _COLON:  # a timestamp
        return True
    if not all_is_ascii:
        for at in range(start, end):
            if text[uint64(at)] >= 128:
                return True
    return False


@compile_kernel
def _hash_texts(text: np.ndarray, offsets: np.ndarray, ids: np.ndarray, may_change: np.ndarray) -> int:
    all_is_ascii = is_ascii(text[offsets[0] : offsets[-1]])
    count = 0
    for row in range(len(ids)):
        start = np.int64(offsets[row])
        end = np.int64(offsets[row + 1])
        ids[row] = id_of(text, start, end)
        may_change[row] = may_not_be_canonical(text, start, end, all_is_ascii)
        count += may_change[row]
    return count


def hash_and_inspect(column: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """As `hash_ids`, and which texts may not be canonical, if any."""
    if column.null_count or not pa.types.is_string(column.type):
        column = column.cast(pa.string()).fill_null("")
    ids = np.empty(len(column), np.int64)
    if not len(column):
        return ids, None
    _, offsets, text = column.buffers()
    # Read-only throughout, so that one compiled kernel serves every buffer.
    starts = np.frombuffer(memoryview(offsets).toreadonly(), np.int32, len(column) + 1, 4 * column.offset)
    codes = np.frombuffer(memoryview(text or b"").toreadonly(), np.uint8)
    may_change = np.empty(len(column), bool)
    return ids, may_change if _hash_texts(codes, starts, ids, may_change) else None


def hash_ids(column: pa.Array) -> np.ndarray:
    """The int64 hashes of an Arrow column of text, as it stands. A null is the empty text."""
    return hash_and_inspect(column)[0]
