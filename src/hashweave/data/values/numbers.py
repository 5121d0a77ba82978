"""Reads columns as float64, with NaN where a number is missing."""

import contextlib
import datetime
import enum
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.chunks import Column, plain
from hashweave.data.values.text import SPACES, as_text, distinct_texts, holds, is_text

NUMBER = r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)"
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "?", "-", ".")
_TRUTH = {"true": 1.0, "false": 0.0}
_GROUPED = r"[-+]?[1-9][0-9]{0,2}([,' \xa0\u2009\u202f\u2019])[0-9]{3}(\1[0-9]{3})*(\.[0-9]*)?"
_EITHER_WAY = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"  # 1,234 and 1.234
_SWAP_MARKS = str.maketrans(".,", ",.")
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_VOTING_ROWS = 5000


class Mark(enum.Enum):
    """What is known of a file's decimal mark."""

    POINT = "point"
    COMMA = "comma"
    LIKELY_POINT = "likely point"  # 1.234 is near 1, and 1,234 is in doubt
    UNKNOWN = "unknown"


class Numbers(NamedTuple):
    values: np.ndarray
    wrong: np.ndarray
    in_doubt: np.ndarray  # the mark would decide


def _votes(texts: pa.Array, mark: str, other: str) -> int:
    """Count the numbers that can only be read with this decimal mark."""
    fraction = rf"([0-9]*|[0-9]{{1,3}}([{other}'\pZ][0-9]{{3}})+)[{mark}][0-9]+([eE][-+]?[0-9]+)?"
    millions = rf"[1-9][0-9]{{0,2}}([{other}][0-9]{{3}}){{2,}}"
    fits = pc.match_substring_regex(texts, rf"^\s*[-+\x{{2212}}]?({fraction}|{millions})\s*$")
    return pc.and_not(fits, pc.match_substring_regex(texts, rf"^\s*{_EITHER_WAY}\s*$")).true_count


def decimal_mark(columns: Iterable[Column], otherwise: Mark) -> Mark:
    """Return the mark that more of these columns' numbers need."""
    lead = 0  # of the point over the comma
    for column in map(plain, columns):
        if is_text(column) and holds(column, ".,"):
            marked = pc.filter(column, pc.match_substring_regex(column, "[.,]"))[:_VOTING_ROWS]
            lead += _votes(marked, ".", ",") - _votes(marked, ",", ".")
    return Mark.POINT if lead > 0 else Mark.COMMA if lead else otherwise


def _with_a_point(text: str) -> float | None:
    grouped = re.fullmatch(_GROUPED, text)
    if grouped:
        text = text.replace(grouped[1], "")
    return float(text) if re.fullmatch(NUMBER, text) else None


def _seconds(text: str) -> float | None:
    with contextlib.suppress(ValueError):
        if re.match(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text):
            moment = datetime.datetime.fromisoformat(text.upper())
            return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
    return None


def _parse(text: str, mark: Mark) -> tuple[float, bool, bool]:
    text = text.strip(SPACES).lower().replace("\u2212", "-")
    if text in MISSING or text in _TRUTH:
        return _TRUTH.get(text, math.nan), False, False
    may_be_comma = mark in (Mark.COMMA, Mark.UNKNOWN) or (mark is Mark.LIKELY_POINT and "," in text)
    by_point = None if mark is Mark.COMMA else _with_a_point(text)
    by_comma = _with_a_point(text.translate(_SWAP_MARKS)) if may_be_comma else None
    values = {value for value in (by_point, by_comma, _seconds(text)) if value is not None}
    in_doubt = len(values) > 1 and not text.endswith("nan")
    return next(iter(values)) if len(values) == 1 else math.nan, not values, in_doubt


def without_blanks(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(pc.binary_length(texts), 0), pa.scalar(None, pa.string()), texts)


def _by_arrow(texts: pa.Array, mark: Mark) -> np.ndarray | None:
    """Read plain numbers, which most columns hold. Return None if there is any other text."""
    if mark is Mark.UNKNOWN and pc.match_substring_regex(texts, f"^{_EITHER_WAY}$").true_count:
        return None
    if mark is Mark.COMMA:
        if holds(texts, "."):
            return None
        texts = pc.replace_substring(texts, ",", ".")
    with contextlib.suppress(pa.ArrowInvalid, UnicodeDecodeError):
        return without_blanks(texts).cast(pa.float64()).to_numpy(False)
    if mark is not Mark.UNKNOWN:
        texts = pc.ascii_lower(pc.ascii_trim_whitespace(texts))
        with contextlib.suppress(pa.ArrowInvalid, UnicodeDecodeError):
            present = pc.if_else(pc.is_in(texts, pa.array(MISSING)), pa.scalar(None, pa.string()), texts)
            return present.cast(pa.float64()).to_numpy(False)
    return None


def typed_numbers(column: pa.Array) -> np.ndarray | None:
    kind = column.type
    if pa.types.is_date(kind):
        return typed_numbers(column.cast(pa.timestamp("s")))
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return column.view(pa.int64()).cast(pa.float64(), safe=False).to_numpy(False) / PER_SECOND[kind.unit]
    if pa.types.is_decimal(kind):  # rounded as its digits would be
        return column.cast(pa.string()).cast(pa.float64()).to_numpy(False)
    if pa.types.is_boolean(kind):
        return column.cast(pa.float64()).to_numpy(False)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):  # a null makes NumPy's array one of floats
        return column.to_numpy(False).astype(np.float64, copy=False)
    return None


def _in_seconds(value: Any) -> Any:
    if isinstance(value, np.timedelta64):
        return value / np.timedelta64(1, "s")
    return value.total_seconds() if isinstance(value, datetime.timedelta) else value


def _from_python(values: list[Any], mark: Mark) -> Numbers:
    values = [_in_seconds(value) for value in values]
    is_float = np.array([isinstance(value, float | np.floating) for value in values], bool)
    texts, refused = as_text(values)
    numbers = read_numbers(texts, mark)
    floats = np.array([value if is_float[row] else 0 for row, value in enumerate(values)], np.float64)
    wrong = numbers.wrong | (refused & ~is_float)
    return Numbers(np.where(is_float, floats, numbers.values), wrong, numbers.in_doubt)


def read_numbers(column: Column, mark: Mark) -> Numbers:
    """Read a column as numbers. True and false are 1 and 0, and an ISO date is its seconds since 1970."""
    column = plain(column)
    if isinstance(column, list):
        return _from_python(column, mark)
    nowhere = np.zeros(len(column), bool)
    values = typed_numbers(column)
    if values is not None:
        return Numbers(values, nowhere, nowhere)
    texts, refused = as_text(column)
    values = _by_arrow(texts, mark)
    if values is not None:
        return Numbers(values, refused, nowhere)
    distinct, indices = distinct_texts(texts)
    parsed = np.array([_parse(text, mark) for text in distinct], np.float64).reshape(-1, 3)[indices]
    return Numbers(parsed[:, 0], parsed[:, 1] > 0, parsed[:, 2] > 0)
