"""From the fields of delimited text straight into records, for the columns whose values are all plain.

The others are left to `read_numbers`, `hash_ids` and `Labels`, which would give the same bits for these.
Each call into NumPy or Arrow hands the GIL over, and with many threads that costs more than the parsing.
"""

import itertools
import math
from collections.abc import Mapping

import numpy as np
from numba import int64, uint64

from hashweave.backends.cpu.jit import helper
from hashweave.data.chunks import Fields
from hashweave.data.kernels import text_kernel
from hashweave.data.rows import Rows, as_words
from hashweave.data.schema import Schema
from hashweave.data.values.ids import id_of, little_endian, may_not_be_canonical
from hashweave.data.values.numbers import Mark
from hashweave.data.values.text import EXACT_FLOATS

_QUOTE, _MINUS, _POINT, _COMMA, _ZERO = b'"-.,0'
_MOST_CHARACTERS = 18  # so many digits fit an int64
_LABEL_BYTES, _MOST_LABELS = 7, 16  # with its length, a label is then a word; each is tried in turn
_POWERS_OF_TEN = np.array([10**power for power in range(_MOST_CHARACTERS)], np.float64)  # all exact
_NAN_IF = np.array([0, math.nan])
_IN_EACH_BYTE = 0x0101010101010101
_ZEROS, _SIXES, _HIGH_HALVES = (np.uint64(byte * _IN_EACH_BYTE) for byte in (_ZERO, 6, 0xF0))


@helper
def _inside(bounds: np.ndarray, row: int, column: int) -> tuple[int, int, bool]:
    """A field's start and end without its quotes, and whether it has them."""
    start, end = int64(bounds[row, uint64(column), 0]), int64(bounds[row, uint64(column), 1])
    return (~start + 1, end - 1, True) if start < 0 else (start, end, False)


@helper
def _short_integer(text: np.ndarray, start: int, end: int) -> tuple[float, bool]:
    """As `_number`, for up to 7 digits, and with no branch on their count, which would be mispredicted."""
    if end < 8 or end - start > 7:
        return 0.0, False
    # A digit in each byte, the last one highest, with zeros for the bytes before the field.
    word = (little_endian(text, end - 8, 8) ^ _ZEROS) & ~(~uint64(0) >> uint64(8 * (end - start)))
    is_digits = (word | (word + _SIXES)) & _HIGH_HALVES == 0
    word = (word * uint64(10) + (word >> uint64(8))) & uint64(0x00FF00FF00FF00FF)
    word = (word * uint64(100) + (word >> uint64(16))) & uint64(0x0000FFFF0000FFFF)
    word = (word * uint64(10_000) + (word >> uint64(32))) & uint64(0xFFFFFFFF)
    return int64(word) + _NAN_IF[uint64(start == end)], is_digits


@helper
def _number(text: np.ndarray, start: int, end: int, mark: int, is_mark_known: bool) -> tuple[float, bool]:
    """The value of a blank, -12 or 12.5, and whether the text is such a one.

    The digits and the power of ten are both exact as floats, so that their quotient is rightly rounded.
    """
    if start == end:
        return math.nan, True
    is_negative = text[uint64(start)] == _MINUS
    start += is_negative
    if not 0 < end - start <= _MOST_CHARACTERS:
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
def _fill(
    text: np.ndarray,
    bounds: np.ndarray,
    is_ascii: bool,
    is_bare: bool,
    columns: np.ndarray,
    mark: int,
    is_mark_known: bool,
    numbers: np.ndarray,
    number_words: tuple[int, int],
    ids: np.ndarray,
    first_id_word: int,
    blank: np.ndarray,
) -> None:
    """`columns` are those of the numbers and then of the ids. Each that is not plain is set to -1."""
    first_number_word, number_count = number_words
    for row in range(len(bounds)):
        for word in range(first_number_word + number_count, len(blank)):
            ids[row, uint64(word)] = blank[uint64(word)]
        for index in range(number_count):
            if columns[uint64(index)] >= 0:
                start, end, _ = _inside(bounds, row, columns[uint64(index)])
                value, is_plain = _short_integer(text, start, end)
                if not is_plain:
                    value, is_plain = _number(text, start, end, mark, is_mark_known)
                numbers[row, uint64(first_number_word + index)] = value
                if not is_plain:
                    columns[index] = -1
        for index in range(number_count, len(columns)):
            if columns[uint64(index)] >= 0:
                start, end, is_quoted = _inside(bounds, row, columns[uint64(index)])
                ids[row, uint64(first_id_word + index - number_count)] = id_of(text, start, end)
                if (is_quoted or not is_bare) and may_not_be_canonical(text, start, end, is_ascii):
                    columns[index] = -1
                for at in range(start, end if is_quoted else start):
                    if text[uint64(at)] == _QUOTE:
                        columns[index] = -1


def fill_plain_columns(fields: Fields, schema: Schema, mark: Mark, records: np.ndarray) -> set[str]:
    """Returns the names of the columns of numbers and of ids that it has filled. What follows those in a
    record is made blank.
    """
    names = (*schema.numeric, *schema.categorical)
    columns = np.array([fields.places.get(name, -1) for name in names], np.int64)
    # As rows of words, since a record's own fields would be compiled for anew with each of their layouts.
    words, blank = as_words(records), as_words(Rows.blank(schema, 1).records)[0]
    layout = records.dtype.fields
    assert layout is not None
    first_number, first_id = (layout[name][1] // 8 for name in ("numbers", "ids"))
    marks = (_COMMA if mark is Mark.COMMA else _POINT, mark is not Mark.UNKNOWN)
    numbers = (words.view(np.float64), (first_number, len(schema.numeric)))
    _fill(
        fields.text,
        fields.bounds,
        fields.is_ascii,
        fields.is_bare,
        columns,
        *marks,
        *numbers,
        words,
        first_id,
        blank,
    )
    return {name for name, column in zip(names, columns.tolist(), strict=True) if column >= 0}


@text_kernel
def _fill_labels(
    text: np.ndarray, bounds: np.ndarray, column: int, known: np.ndarray, numbers: np.ndarray
) -> bool:
    for row in range(len(bounds)):
        start, end, _ = _inside(bounds, row, column)
        if end - start > _LABEL_BYTES:
            return False
        word, number = int64(little_endian(text, start, end - start)) << 3 | (end - start), -1
        for index in range(len(known)):
            number = known[index, 1] if known[index, 0] == word else number
        if number < 0:
            return False
        numbers[row] = number
    return True


def plain_labels(numbers: Mapping[str, int]) -> np.ndarray:
    """[count, 2]: the first few short texts, each as a word and with its number."""
    texts = ((text.encode(), number) for text, number in numbers.items() if '"' not in text)
    pairs = (
        (int.from_bytes(raw, "little") << 3 | len(raw), number)
        for raw, number in texts
        if len(raw) <= _LABEL_BYTES
    )
    return np.array(list(itertools.islice(pairs, _MOST_LABELS)), np.int64).reshape(-1, 2)


def fill_plain_labels(fields: Fields, column: str, known: np.ndarray, numbers: np.ndarray) -> bool:
    """Whether it found every row's label in `known`, which is from `plain_labels`."""
    return _fill_labels(fields.text, fields.bounds, fields.places[column], known, numbers)
