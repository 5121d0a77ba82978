"""Ids. Each value has one canonical text, in whatever form it arrives, and its id is that text's hash.

The hash is Yann Collet's XXH64, with seed 0, of the text in UTF-8.
"""

import contextlib
import datetime
import decimal
import functools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import int8, uint8, uint64

from hashweave.data.chunks import Column, plain
from hashweave.data.values.numbers import PER_SECOND
from hashweave.data.values.text import SPACES, as_text, distinct_texts
from hashweave.jit import compile_kernel, helper

_PRIME_1 = np.uint64(0x9E3779B185EBCA87)
_PRIME_2 = np.uint64(0xC2B2AE3D27D4EB4F)
_PRIME_3 = np.uint64(0x165667B19E3779F9)
_PRIME_4 = np.uint64(0x85EBCA77C2B2AE63)
_PRIME_5 = np.uint64(0x27D4EB2F165667C5)
_MINUS, _POINT, _ZERO, _NINE, _SPACE, _BACKSLASH, _COLON, _NEWLINE, _RETURN = b"-.09 \\:\n\r"

BLANK_ID = np.int64(-1205034819632174695)  # XXH64 of no bytes
TRUTH = {"true": 1, "false": 0, "t": 1, "f": 0, "yes": 1, "no": 0, "y": 1, "n": 0, "1": 1, "0": 0}
_BINARY = re.compile("[\x00-\x08\x0e-\x1b\udc80-\udcff]")  # in which a byte that looks like a space counts
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d(?::\d\d)?)(\.\d+)? ?(Z|UTC|[-+]\d\d(?::?\d\d)?)?")
_TIME_OF_DAY = re.compile(r"\d\d:\d\d:\d\d\.\d+")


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
    at = start
    state = _PRIME_5
    if end - start >= 32:
        a = _PRIME_1 + _PRIME_2
        b = _PRIME_2
        c = uint64(0)
        d = uint64(0) - _PRIME_1
        while end - at >= 32:
            a = _absorb(a, little_endian(text, at, 8))
            b = _absorb(b, little_endian(text, at + 8, 8))
            c = _absorb(c, little_endian(text, at + 16, 8))
            d = _absorb(d, little_endian(text, at + 24, 8))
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
    """Return the end of 123 in 123.0, as which pandas writes an integer column that has blanks."""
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
    """Tell whether delimited text lacks every byte that `may_not_be_canonical` looks for."""
    found = uint8(0)
    for at in range(len(text)):
        byte = text[uint64(at)]
        ends_field = (byte == uint8(delimiter)) | (byte == uint8(_NEWLINE)) | (byte == uint8(_RETURN))
        is_odd = (int8(byte) <= int8(_SPACE)) | (byte == uint8(_BACKSLASH)) | (byte == uint8(_COLON))
        found = uint8(found | (is_odd & ~ends_field))
    return found == 0


@helper
def may_not_be_canonical(text: np.ndarray, start: int, end: int, all_is_ascii: bool) -> bool:
    """Return False only if `canonical_text` would leave it as it is."""
    if start == end:
        return False
    first = text[uint64(start)]
    if (first <= _SPACE) | (first == _BACKSLASH) | (text[uint64(end - 1)] <= _SPACE):
        return True
    if end - start >= 10 and text[uint64(start + 2)] == _COLON:  # a time of day, with a fraction
        return True
    if end - start >= 16 and text[uint64(start + 13)] == _COLON:  # a timestamp
        return True
    return not all_is_ascii and not is_ascii(text[start:end])


@compile_kernel
def _hash_texts(text: np.ndarray, offsets: np.ndarray, ids: np.ndarray, may_change: np.ndarray) -> None:
    all_is_ascii = is_ascii(text[offsets[0] : offsets[-1]])
    for row in range(len(ids)):
        start = np.int64(offsets[row])
        end = np.int64(offsets[row + 1])
        ids[row] = id_of(text, start, end)
        may_change[row] = may_not_be_canonical(text, start, end, all_is_ascii)


def _hash_and_inspect(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes, and which texts may not be canonical."""
    if column.null_count or not pa.types.is_string(column.type):
        column = column.cast(pa.string()).fill_null("")
    ids = np.empty(len(column), np.int64)
    may_change = np.empty(len(column), bool)
    if len(column):
        _, offsets, text = column.buffers()
        # Read-only throughout, so that one compiled kernel serves every buffer.
        starts = np.frombuffer(memoryview(offsets).toreadonly(), np.int32, len(column) + 1, 4 * column.offset)
        _hash_texts(np.frombuffer(memoryview(text or b"").toreadonly(), np.uint8), starts, ids, may_change)
    return ids, may_change


def hash_ids(column: pa.Array) -> np.ndarray:
    """Return the int64 hashes of an Arrow column of text, as it stands. A null is the empty text."""
    return _hash_and_inspect(column)[0]


def _timestamp(day: str, clock: str, fraction: str | None, zone: str | None) -> str:
    moment = datetime.datetime.fromisoformat(f"{day}T{clock}{(zone or 'Z').replace('UTC', 'Z')}")
    text = moment.astimezone(datetime.UTC).replace(tzinfo=None).isoformat(" ")
    return (text + (fraction or "").rstrip("0").rstrip(".")).removesuffix(" 00:00:00")


def canonical_spaces(text: str) -> str:
    """Return the text composed, and without outer spaces of any kind."""
    return unicodedata.normalize("NFC", text.strip(SPACES))


def canonical_text(text: str) -> str:
    if _BINARY.search(text):
        return text
    text = canonical_spaces(text)
    if _TIME_OF_DAY.fullmatch(text):
        return text.rstrip("0").rstrip(".")
    timestamp = _TIMESTAMP.fullmatch(text)
    if timestamp:
        with contextlib.suppress(ValueError, OverflowError):
            return _timestamp(*timestamp.groups())
    return "" if text == "\\N" else text


def canonical_ids(texts: pa.Array) -> np.ndarray:
    ids, may_change = _hash_and_inspect(texts)
    if np.count_nonzero(may_change):
        distinct, indices = distinct_texts(texts.filter(may_change), errors="surrogateescape")
        canonical = [canonical_text(text).encode(errors="surrogateescape") for text in distinct]
        ids[may_change] = hash_ids(pa.array(canonical).view(pa.string()))[indices]
    return ids


@functools.partial(compile_kernel, nogil=False)  # to hand the GIL over takes longer than a request's ids do
def _hash_joined(text: np.ndarray, ids: np.ndarray, may_change: np.ndarray) -> int:
    """Hash texts that each end in a NUL. Return how many may not be canonical, or -1 if some hold a NUL."""
    all_is_ascii = is_ascii(text)
    start = doubts = 0
    for row in range(len(ids)):
        end = start
        while text[uint64(end)]:
            end += 1
        ids[row] = id_of(text, start, end)
        may_change[row] = may_not_be_canonical(text, start, end, all_is_ascii)
        doubts += may_change[row]
        start = end + 1
    return doubts if start == len(text) else -1


def ids_of_texts(texts: Sequence[str], *, verbatim: bool = False) -> np.ndarray:
    """As `canonical_ids`, or if `verbatim` as `hash_ids`, for Python's strings.

    Raises:
        TypeError: some value is no string.
        ValueError: some string holds a NUL, or is not valid Unicode.
    """
    ids = np.empty(len(texts), np.int64)
    may_change = np.empty(len(texts), bool)
    text = np.frombuffer(("\0".join(texts) + "\0" * bool(texts)).encode(), np.uint8)
    doubts = _hash_joined(text, ids, may_change)
    if doubts < 0:
        raise ValueError("a text holds a NUL")
    if doubts and not verbatim:
        canonical = [canonical_text(texts[row]) for row in may_change.nonzero()[0].tolist()]
        ids[may_change] = ids_of_texts(canonical, verbatim=True)
    return ids


def _seconds_text(count: int, per_second: int) -> str:
    return f"{decimal.Decimal(count) / per_second:f}"


def _in_one_unit(value: object) -> object:
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        return value.astimezone(datetime.UTC)  # pyarrow 18 cannot write a zone such as -05:00
    if isinstance(value, np.timedelta64):
        value = value.astype("timedelta64[us]").item()
    if isinstance(value, datetime.timedelta):
        return _seconds_text(value // datetime.timedelta(microseconds=1), PER_SECOND["us"])
    return value


def id_texts(column: Column) -> tuple[pa.Array, np.ndarray]:
    """As `as_text`, but a time is in UTC, and a duration is its seconds."""
    if isinstance(column, pa.StringArray) and not column.null_count:
        return column, np.zeros(len(column), bool)
    column = plain(column)
    if isinstance(column, list):
        return as_text(list(map(_in_one_unit, column)))
    if pa.types.is_timestamp(column.type) and column.type.tz is not None:
        column = column.cast(pa.timestamp(column.type.unit))
    if pa.types.is_duration(column.type):
        per_second = PER_SECOND[column.type.unit]
        counts = column.view(pa.int64()).to_pylist()
        return as_text([None if count is None else _seconds_text(count, per_second) for count in counts])
    return as_text(column)


@functools.cache
def _boolean_ids() -> tuple[np.ndarray, np.ndarray]:
    """Return the id of each spelling, in rising order, and that of the `true` or `false` which it means."""
    spellings = [case(text) for text in TRUTH for case in (str.lower, str.upper, str.title)]
    ids, order = np.unique(hash_ids(pa.array(spellings)), return_index=True)
    return ids, hash_ids(pa.array(["true" if TRUTH[text.lower()] else "false" for text in spellings]))[order]


def as_boolean_ids(ids: np.ndarray) -> np.ndarray:
    """Turn the id of each spelling of a boolean into that of true or false."""
    spellings, meanings = _boolean_ids()
    places = np.searchsorted(spellings[:-1], ids)
    return np.where(spellings[places] == ids, meanings[places], ids)


def with_boolean_digits(column: Column) -> Column:
    """Turn text such as t or No into 1 or 0."""
    column = plain(column)
    if isinstance(column, list):
        return [TRUTH.get(one.strip(SPACES).lower(), one) if isinstance(one, str) else one for one in column]
    if not pa.types.is_string(column.type):
        return column
    places = pc.index_in(pc.ascii_lower(pc.utf8_trim(column, SPACES)), pa.array(list(TRUTH)))
    return pc.coalesce(pa.array(list(map(str, TRUTH.values()))).take(places), column)
