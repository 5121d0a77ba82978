"""Reads dates and times, in their usual spellings, as seconds since 1970.

A time with an offset is taken in UTC, so that one instant is one value. Any other is taken as it is written.
"""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.chunks import Column, plain
from hashweave.data.values.canonical import id_texts
from hashweave.data.values.date_spellings import DAY, EPOCH, ORDERS, days_since_1970, read_spellings
from hashweave.data.values.ids import hash_ids
from hashweave.data.values.numbers import MISSING, typed_numbers, without_blanks
from hashweave.data.values.text import SPACES

TO_THE_HOUR = "ymdh"  # digits alone, as in 2024013118 or 24013118

_UNIX_TIMES = (1e8, 4.2e9)  # 1973 to 2103, in seconds. No two units' ranges overlap
_NO_DATE = r"^0000-00-00"  # MySQL's


class Dates(NamedTuple):
    seconds: np.ndarray  # NaN where missing
    wrong: np.ndarray
    in_doubt: np.ndarray  # the order of day and month would decide, or the given one does not fit


def _from_packed_digits(digits: np.ndarray) -> np.ndarray:
    """Numbers such as 20240131183000."""
    days, clock = np.divmod(digits, 10**6)
    hour, minute, second = clock // 10**4, clock // 100 % 100, clock % 100
    distinct, indices = np.unique(days, return_inverse=True)
    texts = (str(day) if 19000101 <= day <= 20991231 else "" for day in distinct.tolist())
    starts = np.array(
        [DAY * days_since_1970(text[:4], text[4:6], text[6:]) if text else np.nan for text in texts]
    )
    is_valid = (hour < 24) & (minute < 60) & (second < 60)
    return np.where(is_valid, starts[indices] + 3600 * hour + 60 * minute + second, np.nan)


def packed_dates(values: np.ndarray, order: str = "") -> np.ndarray:
    """Seconds for numbers such as 20240131 and 202401311830, and NaN for all others."""
    seconds = np.full(len(values), np.nan)
    for length in (8, 10, 12, 14) if order == TO_THE_HOUR else (8, 12, 14):
        chosen = (10 ** (length - 1) <= values) & (values < 10**length) & (values == np.floor(values))
        digits = values[chosen].astype(np.int64) * 10 ** (14 - length)
        if order == TO_THE_HOUR and length == 8:
            digits = 20 * 10**12 + digits // 100
        seconds[chosen] = _from_packed_digits(digits)
    # With milliseconds. A float rounds so many digits, by up to 2.
    chosen = (values >= 1e16) & (values < 1e17)
    seconds[chosen] = _from_packed_digits(
        values[chosen].astype(np.int64) // 1000 - (values[chosen] % 1e5 == 6e4)
    )
    return seconds


def _from_numbers(values: np.ndarray, order: str) -> Dates:
    """Packed digits, or Unix times in any unit. Logs write 0 or -1 for a time that they lack."""
    seconds = packed_dates(values, order)
    first, last = _UNIX_TIMES
    for unit in (1, 1e3, 1e6, 1e9):
        chosen = np.isnan(seconds) & (first * unit <= values) & (values < last * unit)
        seconds[chosen] = values[chosen] / unit
    is_missing = np.isnan(values) | (values == 0) | (values == -1)
    return Dates(seconds, np.isnan(seconds) & ~is_missing, np.zeros(len(values), bool))


def _as_texts(column: Column) -> tuple[pa.Array, np.ndarray]:
    if isinstance(column, list):
        column = [str(value) if isinstance(value, float | np.floating) else value for value in column]
    return id_texts(column)


def _typed(column: Column) -> pa.Array | None:
    """As Arrow's timestamps, dates or numbers, if it is such or its text is plain enough for Arrow."""
    if isinstance(column, list):
        return None
    kind = column.type
    if pa.types.is_string(kind):
        for target in (pa.timestamp("us"), pa.timestamp("us", "UTC"), pa.float64()):
            with contextlib.suppress(pa.ArrowInvalid, UnicodeDecodeError):
                without_blanks(column[:10]).cast(target)  # a failure takes long on a whole column
                return without_blanks(column).cast(target)
    checks = (pa.types.is_timestamp, pa.types.is_date, pa.types.is_integer, pa.types.is_floating)
    return column if any(check(kind) for check in checks) else None


class _Spelled(NamedTuple):
    texts: pa.Array  # each once
    indices: np.ndarray  # of each row's text
    readings: np.ndarray  # [texts, ORDERS]


def _spelled(texts: pa.Array) -> _Spelled:
    encoded = texts.view(pa.binary()).dictionary_encode()
    try:
        distinct = encoded.dictionary.cast(pa.string())
    except pa.ArrowInvalid:
        distinct = pa.array([raw.decode(errors="replace") for raw in encoded.dictionary.to_pylist()])
    distinct = pc.utf8_lower(pc.utf8_trim(distinct, SPACES))
    return _Spelled(distinct, encoded.indices.to_numpy(), read_spellings(distinct))


def _differ(readings: np.ndarray) -> np.ndarray:
    return np.fmin.reduce(readings, 1) < np.fmax.reduce(readings, 1)


def read_dates(column: Column, order: str, placeholders: Sequence[str] = ()) -> Dates:
    """`order` is one of ORDERS, TO_THE_HOUR, or blank if it is not known. `placeholders` are missing."""
    column = plain(column)
    typed = _typed(column)
    if typed is not None:
        values = typed_numbers(typed)
        assert values is not None
        nowhere = np.zeros(len(values), bool)
        return (
            Dates(values, nowhere, nowhere)
            if pa.types.is_temporal(typed.type)
            else _from_numbers(values, order)
        )
    texts, refused = _as_texts(column)
    distinct, indices, readings = _spelled(texts)
    seconds = np.fmin.reduce(readings, 1)
    in_doubt = _differ(readings)
    if order in ORDERS:
        in_doubt = np.isnan(readings[:, ORDERS.index(order)]) & ~np.isnan(seconds)
        seconds = np.where(in_doubt, seconds, readings[:, ORDERS.index(order)])
    is_missing = pc.or_(
        pc.is_in(distinct, pa.array([*MISSING, *placeholders])), pc.match_substring_regex(distinct, _NO_DATE)
    )
    wrong = np.isnan(seconds) & ~is_missing.to_numpy(False)
    is_number = pc.match_substring_regex(distinct, r"^-?\d+(\.\d+)?(e\+?\d+)?$")
    places = is_number.to_numpy(False)
    numbers = _from_numbers(distinct.filter(is_number).cast(pa.float64()).to_numpy(), order)
    seconds[places] = numbers.seconds
    wrong[places] = numbers.wrong
    return Dates(seconds[indices], wrong[indices] | refused, in_doubt[indices])


def date_order(columns: Iterable[Column]) -> str:
    """The one order in which all of them can be read, or else blank. It stops as soon as that is known."""
    fits = np.ones(len(ORDERS), bool)
    ends = np.full((2, len(ORDERS)), np.nan)  # the first and the last date, in each order
    marks: set[str] = set()
    for column in map(plain, columns):
        if _typed(column) is not None:
            continue
        texts, _, readings = _spelled(_as_texts(column)[0])
        is_read = ~np.isnan(readings)
        fits &= is_read[is_read.any(1)].all(0)
        differ = _differ(readings)
        marks.update(
            pc.replace_substring_regex(texts.filter(differ), r"(?s)^[^-/.]*(.).*", r"\1").unique().to_pylist()
        )
        ends = np.stack([extreme.reduce([*ends, *readings[differ]]) for extreme in (np.fmin, np.fmax)])
        if fits[:2].sum() <= 1 and (marks or fits.sum() <= 1):
            break
    spans = ends[1] - ends[0]
    # The year seldom leads beside slashes or dots. But if it does, taking days for years scatters the dates.
    if fits[:2].any() and "-" not in marks and not spans[2] < spans[:2][fits[:2]].min():
        fits[2] = False
    if fits[0] and not fits[2] and "." in marks:  # those who write 01.02.2024 put the day first
        return ORDERS[0]
    return ORDERS[fits.argmax()] if fits.sum() == 1 else ""


@functools.cache
def _ids_of_numbers() -> np.ndarray:
    """Of 0 to 31, and at index -1 of a blank."""
    return hash_ids(pa.array([*map(str, range(32)), ""]))


def calendar_ids(seconds: np.ndarray) -> list[np.ndarray]:
    """The ids of the hour, the weekday (Monday is 1), the day of the month and the month."""
    is_missing = np.isnan(seconds)
    days, rest = np.divmod(np.floor(np.nan_to_num(seconds)).astype(np.int64), DAY)
    months = days.astype("datetime64[D]").astype("datetime64[M]")
    day_of_month = days - months.astype("datetime64[D]").astype(np.int64) + 1
    parts = (rest // 3600, (days + EPOCH.weekday()) % 7 + 1, day_of_month, months.astype(np.int64) % 12 + 1)
    return [_ids_of_numbers()[np.where(is_missing, -1, part)] for part in parts]
