"""Kernels that find the fields of delimited text, and copy them into Arrow columns."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from llvmlite import ir
from numba import int64, types, uint64
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from hashweave.backends.cpu.jit import compile_kernel, helper
from hashweave.backends.cpu.vectors import element_pointer
from hashweave.data.chunks import Chunk, Column, Fields
from hashweave.data.kernels import text_kernel
from hashweave.data.sources.lines import NEWLINE, RETURN
from hashweave.data.values.ids import is_ascii, is_bare
from hashweave.data.values.text import plain

_QUOTE, _SPACE, _COMMA, _TAB, _BACKSLASH = b'" ,\t\\'
_ZERO, _NINE, _A, _Z = b"09az"
# How a field may hold a delimiter: not at all, or in quotes, with "" or Spark's \" for a quote.
UNQUOTED, DOUBLED, ESCAPED = range(3)
# What a row is. A bad one gives up its first line alone, so that a stray quote swallows no others.
GOOD, SEVERAL_LINES, BLANK_FIELDS, WRONG_COUNT, TEXT_AFTER_QUOTE, OPEN_QUOTE, SWALLOWS_ROWS = range(7)
OFFSET_SHIFT = 32
_LANES = 64


@intrinsic
def _bits_where(_: Any, text: Any, at: Any, wanted: Any) -> Any:
    """A bit for each of the 64 bytes from `at` on, which is set if the tuple `wanted` holds the byte."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        byte, bits = ir.IntType(8), ir.IntType(_LANES)
        vector = ir.VectorType(byte, _LANES)
        pointer = element_pointer(context, builder, text, arguments[0], arguments[1])
        loaded, found = builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1), bits(0)
        for index in range(len(wanted)):
            value, copies = builder.trunc(builder.extract_value(arguments[2], index), byte), vector(None)
            for lane in range(_LANES):
                copies = builder.insert_element(copies, value, ir.IntType(32)(lane))
            found = builder.or_(found, builder.bitcast(builder.icmp_unsigned("==", loaded, copies), bits))
        return found

    return types.uint64(text, types.int64, wanted), generate


@helper
def ends_line(byte: int) -> bool:
    return (byte == NEWLINE) | (byte == RETURN)


@helper
def next_line(text: np.ndarray, at: int) -> int:
    while not ends_line(text[uint64(at)]):
        at += 1
    return at + 1 + (text[at] == RETURN and at + 1 < len(text) and text[at + 1] == NEWLINE)


@text_kernel
def past_line(text: np.ndarray, at: int) -> int:
    return next_line(text, at)


@helper
def _ends_from(text: np.ndarray, at: int, delimiter: int) -> int:
    """A bit for each of the next 64 bytes that would end a field."""
    if at + _LANES <= len(text):
        return _bits_where(text, at, (delimiter, int64(NEWLINE), int64(RETURN)))
    ends = uint64(0)
    for place in range(at, len(text)):
        ends |= uint64((text[place] == delimiter) | ends_line(text[place])) << uint64(place - at)
    return ends


@helper
def _end_of_field(text: np.ndarray, at: int, delimiter: int, window: int, ends: int) -> tuple[int, int, int]:
    """`ends` are those from `window` on. They serve several fields, so both are returned too."""
    while at - window >= _LANES or not ends >> uint64(at - window):
        at = window = max(at, window + _LANES)
        ends = _ends_from(text, at, delimiter)
    return at + int64(trailing_zeros(ends >> uint64(at - window))), window, ends


@helper
def _past_spaces(text: np.ndarray, at: int) -> int:
    while text[uint64(at)] == _SPACE:
        at += 1
    return at


@helper
def _is_escaped(byte: int) -> bool:
    """After a backslash."""
    return (byte == _QUOTE) | (byte == _BACKSLASH)


@helper
def _past_quotes(text: np.ndarray, at: int, quoting: int) -> tuple[int, int]:
    """From an opening quote: the place after the closing one or -1, and the lines that end in between."""
    breaks, at = 0, at + 1
    while at + 1 < len(text):
        byte = text[uint64(at)]
        if byte == _QUOTE:
            at += 1
            if text[uint64(at)] != _QUOTE or quoting == ESCAPED:
                return at, breaks
        elif byte == _BACKSLASH and quoting == ESCAPED and _is_escaped(text[uint64(at + 1)]):
            at += 1
        elif byte == NEWLINE or (byte == RETURN and text[at + 1] != NEWLINE):
            breaks += 1
        at += 1
    return -1, 0


@helper
def _has_blank_fields(text: np.ndarray, bounds: np.ndarray, first: int, last: int) -> bool:
    for index in range(first, last, 2):
        start, end = bounds[index], bounds[index + 1]
        if ~start + 2 < end if start < 0 else _past_spaces(text, start) < end:
            return False
    return True


@helper
def _looks_like_rows(text: np.ndarray, at: int, end: int, delimiter: int, columns: int) -> bool:
    """Whether each line would be a whole row without the quotes. A few commas may be so by chance."""
    lines = 0
    while at < end:
        following, fields = next_line(text, at), 1
        for place in range(at, following):
            fields += text[place] == delimiter
        if not ends_line(text[at]):
            if fields != columns:
                return False
            lines += 1
        at = following
    return columns > 1 and lines > (3 if delimiter == _COMMA and columns < 4 else 1)


@helper
def _scan_row(
    text: np.ndarray,
    at: int,
    delimiter: int,
    quoting: int,
    padded: bool,
    columns: int,
    bounds: np.ndarray,
    used: int,
) -> tuple[int, int, int, int]:
    """Its kind, count of fields, end, and the lines that end inside it."""
    start, fields, breaks = at, 0, 0
    window, ends = at - _LANES, uint64(0)
    while True:
        if padded:
            at = _past_spaces(text, at)
        place, fields = uint64(used + 2 * fields), fields + 1
        if quoting != UNQUOTED and text[uint64(at)] == _QUOTE:
            end, more_breaks = _past_quotes(text, at, quoting)
            if end < 0:
                return OPEN_QUOTE, fields, at, breaks
            bounds[place], at, breaks = ~at, _past_spaces(text, end), breaks + more_breaks
        else:
            bounds[place] = at
            at, window, ends = _end_of_field(text, at, delimiter, window, ends)
            end = at
        bounds[place + uint64(1)] = end
        if text[uint64(at)] != delimiter:
            break
        if breaks and fields >= columns:  # or each of its lines would be read to the file's end
            return WRONG_COUNT, fields + 1, at, breaks
        at += 1
    if not ends_line(text[uint64(at)]):
        kind = TEXT_AFTER_QUOTE
    elif _has_blank_fields(text, bounds, used, used + 2 * fields):
        kind = BLANK_FIELDS
    elif fields != columns:
        kind = WRONG_COUNT
    elif breaks:
        kind = SWALLOWS_ROWS if _looks_like_rows(text, start, at, delimiter, columns) else SEVERAL_LINES
    else:
        kind = GOOD
    return kind, fields, at, breaks


@helper
def _rewrite_escapes(text: np.ndarray, bounds: np.ndarray, first: int, last: int) -> None:
    """In place, so that all that follows knows one way to quote. No field grows by it."""
    for index in range(first, last, 2):
        if bounds[index] >= 0:
            continue
        at = to = ~bounds[index] + 1
        while at < bounds[index + 1] - 1:
            if text[at] == _BACKSLASH and _is_escaped(text[at + 1]):
                at += 1
                if text[at] == _QUOTE:
                    text[to] = _QUOTE
                    to += 1
            text[to] = text[at]
            at += 1
            to += 1
        text[to] = _QUOTE
        bounds[index + 1] = to + 1


@helper
def _signature(text: np.ndarray, start: int, end: int) -> int:
    """A hash that ignores ASCII's letter case and marks, and is 0 for a text of marks alone."""
    if end - start >= 3 and text[start] == 0xEF and text[start + 1] == 0xBB:  # a byte order mark
        start += 3
    signature = 0
    for at in range(start, end):
        byte = int64(text[uint64(at)])
        if byte >= 128 or _ZERO <= byte <= _NINE:
            signature = 257 * signature + byte
        elif _A <= byte | 32 <= _Z:
            signature = 257 * signature + (byte | 32)
    return signature


@text_kernel
def name_signature(text: np.ndarray) -> int:
    return _signature(text, 0, len(text))


@helper
def _may_be_a_header(text: np.ndarray, bounds: np.ndarray, first: int, last: int, names: np.ndarray) -> bool:
    """Whether the row's first two fields that are not blank have the signatures of names."""
    found = 0
    for index in range(first, last, 2):
        start = int64(bounds[uint64(index)])
        signature = _signature(text, max(start, ~start), int64(bounds[uint64(index + 1)]))
        if signature == 0:
            continue
        is_name = False
        for place in range(len(names)):
            is_name |= names[uint64(place)] == signature
        found += 1
        if not is_name or found == 2:
            return is_name
    return found > 0


@text_kernel
def scan_rows(
    text: np.ndarray,
    delimiter: int,
    quoting: int,
    padded: bool,
    columns: int,
    keep_blank: bool,
    is_last: bool,
    line: int,
    initials: np.ndarray,
    names: np.ndarray,
    bounds: np.ndarray,
    rows: np.ndarray,
) -> tuple[int, int, int, int, bool, bool, bool]:
    """Fills `bounds` with each field's start (~start, if it is quoted) and end, and `rows` with each row's
    line, kind, count of fields and whether it is in `bounds`. If it may be a header, the count's high bits
    are its offset plus 1.
    `initials` tells the bytes with which a header may start, and `names` are its first names' signatures.

    Stops at a quote that later text may close. Returns the counts of both, the offset and line reached,
    whether all rows are good, whether the text is ASCII, and whether it `is_bare`.
    """
    at = row_count = used = worst = 0
    while at < len(text):
        # The file's own way first, then the other escape, then none: many writers of TSV never quote.
        way = quoting
        attempt = 0
        while True:
            kind, fields, end, breaks = _scan_row(text, at, delimiter, way, padded, columns, bounds, used)
            is_open = kind == OPEN_QUOTE and not is_last
            if attempt == 0 and (kind < WRONG_COUNT or quoting == UNQUOTED or is_open):
                break
            if attempt == 3 or kind == GOOD or (attempt == 1 and kind == SEVERAL_LINES):
                break
            attempt += 1 + (attempt == 1 and delimiter != _TAB)
            way = DOUBLED + ESCAPED - quoting if attempt == 1 else UNQUOTED if attempt == 2 else quoting
        if is_open:
            break
        is_kept = kind <= SEVERAL_LINES or (kind == BLANK_FIELDS and keep_blank and fields == columns)
        if is_kept or kind != BLANK_FIELDS or fields > 1:
            rows[row_count, 0], rows[row_count, 1], rows[row_count, 2] = line, kind, fields
            rows[row_count, 3] = is_kept
            is_whole = kind != OPEN_QUOTE and not breaks
            if (
                initials[uint64(text[uint64(at)])]
                and is_whole
                and _may_be_a_header(text, bounds, used, used + 2 * fields, names)
            ):
                rows[row_count, 2] = fields | (at + 1) << OFFSET_SHIFT
                worst = max(worst, SEVERAL_LINES)
            row_count, worst = row_count + 1, max(worst, kind)
        if is_kept:
            if way == ESCAPED:
                _rewrite_escapes(text, bounds, used, used + 2 * fields)
            at, line, used = end, line + breaks, used + 2 * fields
        at, line = next_line(text, at), line + 1
    bare = is_bare(text, delimiter)
    return row_count, used, at, line, worst == GOOD, bare or is_ascii(text), bare


@compile_kernel
def _copy_column(text: np.ndarray, bounds: np.ndarray, column: int, offsets: np.ndarray) -> np.ndarray:
    size = 0
    for row in range(len(bounds)):
        start = bounds[row, column, 0]
        size += bounds[row, column, 1] - max(start, ~start)
    out = np.empty(size, np.uint8)
    offsets[0] = to = 0
    for row in range(len(bounds)):
        at, end = int64(bounds[row, column, 0]), int64(bounds[row, column, 1])
        is_quoted = at < 0
        if is_quoted:
            at, end = ~at + 1, end - 1
        while at < end:
            out[uint64(to)] = byte = text[uint64(at)]
            at, to = at + 1 + (is_quoted & (byte == _QUOTE)), to + 1
        offsets[row + 1] = to
    return out


def copy_column(text: np.ndarray, bounds: np.ndarray, column: int) -> pa.Array:
    """As binary, and without its quotes. `bounds` is [rows, columns, 2]."""
    offsets = np.empty(len(bounds) + 1, np.int32)
    out = _copy_column(text, bounds, column, offsets)
    return pa.Array.from_buffers(pa.binary(), len(bounds), [None, pa.py_buffer(offsets), pa.py_buffer(out)])


class LazyColumns(Mapping[str, pa.Array]):
    """Each is copied out when it is first asked for, which a plain column seldom is."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self._copied: dict[str, pa.Array] = {}

    def __getitem__(self, name: str) -> pa.Array:
        if name not in self._copied:
            text, bounds, places, *_ = self._fields
            self._copied[name] = copy_column(text, bounds, places[name]).view(pa.string())
        return self._copied[name]

    def __contains__(self, name: object) -> bool:
        return name in self._fields.places

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields.places)

    def __len__(self) -> int:
        return len(self._fields.places)


def some_rows(chunk: Chunk, name: str, rows: np.ndarray) -> Column:
    """Of one column, without the cost of the others."""
    if chunk.fields and name in chunk.fields.places:
        bounds = chunk.fields.bounds[rows, chunk.fields.places[name]]
        return copy_column(chunk.fields.text, bounds[:, None].copy(), 0).view(pa.string())
    column = plain(chunk.columns[name])
    return [column[row] for row in rows] if isinstance(column, list) else column.take(rows)
