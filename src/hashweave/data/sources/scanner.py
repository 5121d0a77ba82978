"""Kernels that find the fields of delimited text."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import int64, types, uint64
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from hashweave.backends.cpu.vectors import element_pointer
from hashweave.data.chunks import text_kernel
from hashweave.data.sources.lines import NEWLINE, QUOTE, RETURN, Block
from hashweave.data.values.ids import is_ascii, is_bare
from hashweave.jit import helper

_SPACE, _COMMA, _TAB, _BACKSLASH = b" ,\t\\"
_ZERO, _NINE, _A, _Z = b"09az"
# How a field may hold a delimiter: not at all, or in quotes, with "" or Spark's \" for a quote.
UNQUOTED, DOUBLED, ESCAPED = range(3)
# What a row is. A bad one gives up its first line alone, so that a stray quote swallows no others.
GOOD, SEVERAL_LINES, BLANK_FIELDS, WRONG_COUNT, TEXT_AFTER_QUOTE, OPEN_QUOTE, SWALLOWS_ROWS = range(7)
_LANES = 64


class Dialect(NamedTuple):
    delimiter: int
    quoting: int
    padded: bool  # whether spaces follow each delimiter
    columns: int
    keeps_blank_rows: bool


@intrinsic
def _bits_where(_: Any, text: Any, at: Any, wanted: Any) -> Any:
    """Return a bit for each of the 64 bytes from `at` on, set if the tuple `wanted` holds the byte."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), _LANES)
        pointer = element_pointer(context, builder, text, arguments[0], arguments[1])
        loaded = builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)
        found = ir.IntType(_LANES)(0)
        for index in range(len(wanted)):
            value = builder.trunc(builder.extract_value(arguments[2], index), vector.element)
            copies = vector(None)
            for lane in range(_LANES):
                copies = builder.insert_element(copies, value, ir.IntType(32)(lane))
            matches = builder.icmp_unsigned("==", loaded, copies)
            found = builder.or_(found, builder.bitcast(matches, found.type))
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


@helper
def _ends_from(text: np.ndarray, at: int, delimiter: int) -> int:
    """Return a bit for each of the next 64 bytes that would end a field."""
    if at + _LANES <= len(text):
        return _bits_where(text, at, (delimiter, int64(NEWLINE), int64(RETURN)))
    ends = uint64(0)
    for place in range(at, len(text)):
        ends |= uint64((text[place] == delimiter) | ends_line(text[place])) << uint64(place - at)
    return ends


@helper
def _end_of_field(text: np.ndarray, at: int, delimiter: int, window: int, ends: int) -> tuple[int, int, int]:
    """Return a field's end. `ends` are those from `window` on, and both are returned for the next field."""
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
    """Tell whether a backslash before this byte is an escape."""
    return (byte == QUOTE) | (byte == _BACKSLASH)


@helper
def _past_quotes(text: np.ndarray, at: int, quoting: int) -> tuple[int, int]:
    """Return the place after the closing quote or -1, and the count of lines that end before it."""
    breaks = 0
    at += 1
    while at + 1 < len(text):
        byte = text[uint64(at)]
        if byte == QUOTE:
            at += 1
            if text[uint64(at)] != QUOTE or quoting == ESCAPED:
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
        start = bounds[index]
        end = bounds[index + 1]
        if ~start + 2 < end if start < 0 else _past_spaces(text, start) < end:
            return False
    return True


@helper
def _looks_like_rows(text: np.ndarray, at: int, end: int, delimiter: int, columns: int) -> bool:
    """Tell whether each line would be a whole row without the quotes. A few commas may be so by chance."""
    lines = 0
    while at < end:
        following = next_line(text, at)
        fields = 1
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
    text: np.ndarray, at: int, dialect: Dialect, quoting: int, bounds: np.ndarray, used: int
) -> Any:
    """Return a row's kind, its count of fields, its end, and the count of lines that end inside it."""
    delimiter, _, padded, columns, _ = dialect
    start = at
    fields = breaks = 0
    window = at - _LANES
    ends = uint64(0)
    while True:
        if padded:
            at = _past_spaces(text, at)
        place = uint64(used + 2 * fields)
        fields += 1
        if quoting != UNQUOTED and text[uint64(at)] == QUOTE:
            end, more_breaks = _past_quotes(text, at, quoting)
            if end < 0:
                return OPEN_QUOTE, fields, at, breaks
            bounds[place] = ~at
            at = _past_spaces(text, end)
            breaks += more_breaks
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
    """Turn Spark's escapes into doubled quotes in place, so that later code knows one way to quote."""
    for index in range(first, last, 2):
        if bounds[index] >= 0:
            continue
        at = to = ~bounds[index] + 1
        while at < bounds[index + 1] - 1:
            if text[at] == _BACKSLASH and _is_escaped(text[at + 1]):
                at += 1
                if text[at] == QUOTE:
                    text[to] = QUOTE
                    to += 1
            text[to] = text[at]
            at += 1
            to += 1
        text[to] = QUOTE
        bounds[index + 1] = to + 1


@text_kernel
def name_signature(text: np.ndarray, start: int, end: int) -> int:
    """Return a hash that ignores ASCII's letter case and marks, and is 0 for a text of marks alone."""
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


@helper
def _may_be_a_header(text: np.ndarray, bounds: np.ndarray, first: int, last: int, names: np.ndarray) -> bool:
    """Tell whether the row's first two fields that are not blank have the signatures of names."""
    found = 0
    for index in range(first, last, 2):
        start = int64(bounds[uint64(index)])
        signature = name_signature(text, max(start, ~start), int64(bounds[uint64(index + 1)]))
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
    block: Block, dialect: Dialect, is_last: bool, names: np.ndarray, bounds: np.ndarray, rows: np.ndarray
) -> tuple[int, int, int, int, bool, bool, bool]:
    """Find a block's rows, up to any quote that later text may close.

    `bounds` gets each field's start (~start, if it is quoted) and end. `rows` gets each row's line, kind and
    count of fields, whether it is in `bounds`, and its offset if it may be a header, or else -1. `names` are
    the signatures of the header's first names.

    Returns the counts of both, the offset and the line reached, whether all rows are good, whether the
    text is ASCII, and whether it `is_bare`.
    """
    text, line, _, _ = block
    delimiter, quoting, _, columns, keeps_blank_rows = dialect
    at = row_count = used = worst = 0
    while at < len(text):
        # The file's usual way first, then the other escape, then none: many writers of TSV never quote.
        way = quoting
        attempt = 0
        while True:
            kind, fields, end, breaks = _scan_row(text, at, dialect, way, bounds, used)
            is_open = kind == OPEN_QUOTE and not is_last
            if attempt == 0 and (kind < WRONG_COUNT or quoting == UNQUOTED or is_open):
                break
            if attempt == 3 or kind == GOOD or (attempt == 1 and kind == SEVERAL_LINES):
                break
            attempt += 1 + (attempt == 1 and delimiter != _TAB)
            way = DOUBLED + ESCAPED - quoting if attempt == 1 else UNQUOTED if attempt == 2 else quoting
        if is_open:
            break
        is_kept = kind <= SEVERAL_LINES or (kind == BLANK_FIELDS and keeps_blank_rows and fields == columns)
        if is_kept or kind != BLANK_FIELDS or fields > 1:
            is_whole = kind != OPEN_QUOTE and not breaks
            is_suspect = is_whole and _may_be_a_header(text, bounds, used, used + 2 * fields, names)
            for place, value in enumerate((line, kind, fields, int64(is_kept), at if is_suspect else -1)):
                rows[row_count, place] = value
            row_count += 1
            worst = max(worst, kind, int64(is_suspect))
        if is_kept:
            if way == ESCAPED:
                _rewrite_escapes(text, bounds, used, used + 2 * fields)
            at = end
            line += breaks
            used += 2 * fields
        at = next_line(text, at)
        line += 1
    bare = is_bare(text, delimiter)
    return row_count, used, at, line, worst == GOOD, bare or is_ascii(text), bare
