"""From a chunk's columns to rows. What is wrong with a value goes into the chunk's faults."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numba import int64, uint64

from hashweave.data.chunks import MAX_IDS_IN_A_ROW, Chunk, Fields, field_bounds, text_kernel
from hashweave.data.names import KEYS, WEIGHT
from hashweave.data.prefetch import BufferPool
from hashweave.data.rows import Rows, as_words
from hashweave.data.schema import Schema
from hashweave.data.values import ids
from hashweave.data.values.dates import DateColumn, calendar_ids, date_order
from hashweave.data.values.lists import are_shortened, as_matrix, read_lists, read_vectors, summaries
from hashweave.data.values.numbers import Mark, decimal_mark, read_numbers
from hashweave.data.values.text import EXACT_FLOATS, as_text
from hashweave.errors import InputError, setting
from hashweave.jit import helper

_QUOTE, _MINUS, _POINT, _COMMA, _ZERO = b'"-.,0'
_MAX_CHARACTERS = 18  # so many digits fit an int64
_POWERS_OF_TEN = np.array([10**power for power in range(_MAX_CHARACTERS)], np.float64)  # all exact
_NAN_IF = np.array([0, math.nan])
_ZEROS, _SIXES, _HIGH_HALVES = (np.uint64(byte * 0x0101010101010101) for byte in (_ZERO, 6, 0xF0))

LARGEST = float(np.finfo(np.float32).max)  # keeps an infinity from swamping a standard deviation
_NO_ID = "which is no id: those are text or whole numbers, and a float is exact only below 2^53"
_UNORDERED = "whose day, month and year could be in another order"
_SHORTENED = "a list that was printed with ... for some items"


@helper
def _short_integer(text: np.ndarray, start: int, end: int) -> tuple[float, bool]:
    """As `_plain_number`, for up to 7 digits, with no branch on their count, which is hard to predict."""
    if end < 8 or end - start > 7:
        return 0.0, False
    # A digit in each byte, the last one highest, with zeros for the bytes before the field.
    word = (ids.little_endian(text, end - 8, 8) ^ _ZEROS) & ~(~uint64(0) >> uint64(8 * (end - start)))
    is_digits = (word | (word + _SIXES)) & _HIGH_HALVES == 0
    word = (word * uint64(10) + (word >> uint64(8))) & uint64(0x00FF00FF00FF00FF)
    word = (word * uint64(100) + (word >> uint64(16))) & uint64(0x0000FFFF0000FFFF)
    word = (word * uint64(10_000) + (word >> uint64(32))) & uint64(0xFFFFFFFF)
    return int64(word) + _NAN_IF[uint64(start == end)], is_digits


@helper
def _plain_number(
    text: np.ndarray, start: int, end: int, mark: int, is_mark_known: bool
) -> tuple[float, bool]:
    """Return the value of a blank, -12 or 12.5, and whether the text is such a one.

    The digits and the power of ten are both exact as floats, so that their quotient is rightly rounded.
    """
    if start == end:
        return math.nan, True
    is_negative = text[uint64(start)] == _MINUS
    start += is_negative
    if not 0 < end - start <= _MAX_CHARACTERS:
        return 0.0, False
    digits = decimals = 0
    for at in range(start, end):
        digit = int64(text[uint64(at)]) - _ZERO
        if uint64(digit) < uint64(10):
            digits = 10 * digits + digit
        elif text[uint64(at)] == mark and not decimals and start < at < end - 1:
            decimals = end - 1 - at
        else:
            return 0.0, False
    value = digits / _POWERS_OF_TEN[uint64(decimals)] if decimals else float(digits)
    return -value if is_negative else value, digits <= EXACT_FLOATS and (is_mark_known or decimals != 3)


@text_kernel
def _fill_plain(fields: Any, marks: Any, columns: np.ndarray, layout: Any, words: Any, blank: Any) -> None:
    """Fill records, as rows of words. `columns` are of the numbers and ids, and become -1 if not plain."""
    text, bounds, is_ascii, is_bare = fields
    first_number_word, number_count, first_id_word = layout
    numbers, hashes = words
    for row in range(len(bounds)):
        for word in range(first_number_word + number_count, len(blank)):
            hashes[row, uint64(word)] = blank[uint64(word)]
        for index in range(number_count):
            if columns[uint64(index)] >= 0:
                start, end, _ = field_bounds(bounds, row, columns[uint64(index)])
                value, is_plain = _short_integer(text, start, end)
                if not is_plain:
                    value, is_plain = _plain_number(text, start, end, marks[0], marks[1])
                numbers[row, uint64(first_number_word + index)] = value
                if not is_plain:
                    columns[index] = -1
        for index in range(number_count, len(columns)):
            if columns[uint64(index)] >= 0:
                start, end, is_quoted = field_bounds(bounds, row, columns[uint64(index)])
                hashes[row, uint64(first_id_word + index - number_count)] = ids.id_of(text, start, end)
                if (is_quoted or not is_bare) and ids.may_not_be_canonical(text, start, end, is_ascii):
                    columns[index] = -1
                for at in range(start, end if is_quoted else start):
                    if text[uint64(at)] == _QUOTE:
                        columns[index] = -1


def fill_plain_columns(fields: Fields, schema: Schema, mark: Mark, records: np.ndarray) -> set[str]:
    """Fill in the columns of numbers and ids whose values are all plain, and return their names.

    Later fields of a record are made blank. `read_numbers` and `hash_ids` would give the same bits, but each
    call into NumPy or Arrow hands the GIL over, and with many threads that costs more than the parsing.
    """
    names = (*schema.numeric, *schema.categorical)
    columns = np.array([fields.places.get(name, -1) for name in names], np.int64)
    # As rows of words, since a record's own fields would be compiled for anew with each of their layouts.
    words = as_words(records)
    blank = as_words(Rows.blank(schema, 1).records)[0]
    assert records.dtype.fields is not None
    first_number, first_id = (records.dtype.fields[name][1] // 8 for name in ("numbers", "ids"))
    layout = (first_number, len(schema.numeric), first_id)
    marks = (_COMMA if mark is Mark.COMMA else _POINT, mark is not Mark.UNKNOWN)
    arrays = (fields.text, fields.bounds, fields.is_ascii, fields.is_bare)
    _fill_plain(arrays, marks, columns, layout, (words.view(np.float64), words), blank)
    return {name for name, column in zip(names, columns.tolist(), strict=True) if column >= 0}


def _if_ids() -> str:
    return f". If the column holds ids, train with {setting('categorical')}"


def _refuse(chunk: Chunk, name: str, in_doubt: np.ndarray, problem: str) -> None:
    """Raise for what is the file's fault, and no reason to skip a row."""
    if in_doubt.any():
        row = int(in_doubt.argmax())
        raise InputError(f"{chunk.origin} {chunk.lines[row]}: {chunk.describe(name, row, problem)}")


def numbers_of(
    chunk: Chunk, name: str, mark: Mark, hint: str = "", *, has_booleans: bool = False
) -> np.ndarray:
    """Read a column as numbers. `hint` ends the message about a value that is none."""
    column = ids.with_boolean_digits(chunk.columns[name]) if has_booleans else chunk.columns[name]
    numbers = read_numbers(column, mark)
    if numbers.in_doubt.any():
        mark = decimal_mark([column], mark)
        numbers = read_numbers(column, mark)
    hint_of_mark = f"Pass {setting('decimal', 'point')} or {setting('decimal', 'comma')}"
    _refuse(chunk, name, numbers.in_doubt, f"whose mark may set off decimals or thousands. {hint_of_mark}")
    example = "1234,5" if mark is Mark.COMMA else "1234.5"
    chunk.reject(name, numbers.wrong, f"which is not a number such as {example}{hint}")
    return numbers.values


def _numbers(chunk: Chunk, name: str, schema: Schema, mark: Mark) -> np.ndarray:
    """Read a numeric feature, or else the weights."""
    is_feature = name != (WEIGHT if schema.sparse else schema.weight)
    values = numbers_of(chunk, name, mark, _if_ids() * is_feature, has_booleans=name in schema.booleans)
    if is_feature:
        return values.clip(-LARGEST, LARGEST)
    is_good = (values >= 0) & (values <= LARGEST)
    chunk.reject(name, ~is_good, "but a weight must be a finite number, 0 or more")
    return np.where(is_good, values, 0)


def ids_of(chunk: Chunk, name: str, schema: Schema) -> np.ndarray:
    texts, refused = (as_text if schema.verbatim_ids else ids.id_texts)(chunk.columns[name])
    chunk.reject(name, refused, _NO_ID)
    return ids.hash_ids(texts) if schema.verbatim_ids else ids.canonical_ids(texts)


def seconds_of(
    chunk: Chunk, name: str, order: str, placeholders: Sequence[str], hint: str = ""
) -> np.ndarray:
    column = DateColumn(chunk.columns[name])
    dates = column.read(date_order([column]) if not order and column.needs_an_order else order, placeholders)
    problem = f"which is no date in the order {order}" if order else _UNORDERED
    _refuse(chunk, name, dates.in_doubt, f"{problem}. Pass {setting('date_order', 'dmy')}, mdy or ymd")
    chunk.reject(name, dates.wrong, f"which is not a date such as 2024-01-31 18:30{hint}")
    return dates.values


def _vector_inputs(chunk: Chunk, name: str, length: int) -> np.ndarray:
    vectors = read_vectors(chunk.columns[name])
    is_shortened = are_shortened(chunk.columns[name])
    chunk.reject(name, is_shortened, _SHORTENED)
    chunk.reject(name, vectors.wrong & ~is_shortened, "which is not a list of numbers such as [0.5, 1.25]")
    if not length:
        return summaries(vectors._replace(values=vectors.values.clip(-LARGEST, LARGEST)))
    fits = np.isin(vectors.lengths, (0, length))
    chunk.reject(name, ~fits, f"but its vectors have {length:,} numbers each")
    return as_matrix(vectors, length).clip(-LARGEST, LARGEST)


def _items(chunk: Chunk, name: str, separator: str, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids in a column of lists, and the row of each."""
    lists = read_lists(chunk.columns[name], separator)
    chunk.reject(name, lists.wrong, f"an item of {_NO_ID}")
    chunk.reject(name, are_shortened(chunk.columns[name]), _SHORTENED)
    hashes = ids.hash_ids(lists.texts) if schema.verbatim_ids else ids.canonical_ids(lists.texts)
    is_filled = hashes != ids.BLANK_ID
    return hashes[is_filled], lists.rows[is_filled]


def fill_sequence(out: np.ndarray, hashes: np.ndarray, rows: np.ndarray) -> None:
    """Write each row's last items, the latest first, and then blanks. `rows` has the row of each item."""
    ages = np.bincount(rows, minlength=len(out)).cumsum()[rows] - 1 - np.arange(len(rows))
    is_kept = ages < out.shape[1]
    out[:] = ids.BLANK_ID
    out[rows[is_kept], ages[is_kept]] = hashes[is_kept]


def _add_lists(chunk: Chunk, schema: Schema, rows: Rows) -> Rows:
    lengths = rows.records["lengths"]
    keys = []
    for index, (name, separator) in enumerate(schema.lists.items()):
        hashes, owners = _items(chunk, name, separator, schema)
        lengths[:, index] = np.bincount(owners, minlength=len(rows))
        keys.append(hashes)
    for row in np.flatnonzero(lengths.sum(1) > MAX_IDS_IN_A_ROW):
        problem = f"and the row has more than the limit of {MAX_IDS_IN_A_ROW:,} ids"
        chunk.reject(list(schema.lists)[lengths[row].argmax()], np.arange(len(rows)) == row, problem)
    return rows.with_lists(keys)


def with_pairs(rows: Rows, offsets: np.ndarray, keys: np.ndarray, values: np.ndarray) -> Rows:
    """Add libsvm's pairs to the rows. A value of zero is as an absent one, and so is NaN."""
    values = values.astype(np.float64, copy=False).clip(-LARGEST, LARGEST).astype(np.float32)
    is_kept = np.abs(values) > 0
    rows.records["lengths"][:, 0] = np.diff(np.concatenate([[0], is_kept.cumsum()])[offsets - offsets[0]])
    entries = np.empty(np.count_nonzero(is_kept), rows.entries.dtype)
    entries["key"] = keys[is_kept].astype(np.int64)
    entries["value"] = values[is_kept]
    return Rows(rows.records, entries)


def _started(chunk: Chunk, schema: Schema, mark: Mark, buffers: BufferPool | None) -> tuple[Rows, set[str]]:
    """Return new rows, and the columns that are filled already. Other numbers and ids may hold anything."""
    if buffers is None or not chunk.fields:
        return Rows.blank(schema, len(chunk.lines)), set()
    empty = Rows.blank(schema, 0)
    records = buffers.empty(len(chunk.lines) * empty.records.itemsize).view(empty.records.dtype)
    return Rows(records, empty.entries), fill_plain_columns(chunk.fields, schema, mark, records)


def convert(chunk: Chunk, schema: Schema, mark: Mark, buffers: BufferPool | None = None) -> Rows:
    """Convert the features and the weights. Rows weigh 1 if the chunk has no weights."""
    rows, done = _started(chunk, schema, mark, buffers)
    numbers = rows.records["numbers"].T
    hashes = rows.records["ids"].T
    for index, name in enumerate(schema.numeric):
        if name not in done:
            numbers[index] = _numbers(chunk, name, schema, mark)
    for index, name in enumerate(schema.categorical):
        if name not in done:
            hashes[index] = ids_of(chunk, name, schema)
        if name in schema.booleans:
            hashes[index] = ids.as_boolean_ids(hashes[index])
    words = schema.placeholders
    dates = [
        seconds_of(chunk, name, order, words.get(name, ()), _if_ids()) for name, order in schema.dates.items()
    ]
    if dates:
        calendar = np.concatenate(list(map(calendar_ids, dates)))
        hashes[len(schema.categorical) :][: len(calendar)] = calendar
    for name in schema.sequences:
        items = _items(chunk, name, schema.separators[name], schema)
        fill_sequence(rows.records["ids"][:, schema.sequence_span(name)], *items)
    vectors = [_vector_inputs(chunk, name, length).T for name, length in schema.vectors.items()]
    if dates or vectors:
        numbers[len(schema.numeric) :] = np.vstack([*dates, *vectors])
    weight = WEIGHT if schema.sparse else schema.weight
    if weight is not None and weight in chunk.columns:
        rows.records["weight"] = _numbers(chunk, weight, schema, mark)
    if schema.sparse:
        pairs: Any = chunk.columns[KEYS]
        keys, values = (part.to_numpy() for part in pc.list_flatten(pairs).flatten())
        return with_pairs(rows, pairs.offsets.to_numpy(), keys, values)
    return _add_lists(chunk, schema, rows) if schema.lists else rows
