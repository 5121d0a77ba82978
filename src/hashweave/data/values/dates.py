"""Reads dates and times, in their usual spellings, as seconds since 1970.

A time with an offset is taken in UTC, so that one instant is one value. Any other is taken as it is written.
"""

import contextlib
import datetime
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.chunks import Column
from hashweave.data.values.ids import hash_ids
from hashweave.data.values.numbers import MISSING, typed_numbers, without_blanks
from hashweave.data.values.text import as_text, plain

ORDERS = ("dmy", "mdy", "ymd")  # in which 01-02-03 can be read
TO_THE_HOUR = "ymdh"  # digits alone, as in 2024013118 or 24013118
DAY = 86_400

_EPOCH = datetime.date(1970, 1, 1)
_UNIX_TIMES = (1e8, 4.2e9)  # 1973 to 2103, in seconds. No two units' ranges overlap
_LAST_SHORT_YEAR = 68  # 69 is 1969, as in POSIX
_MONTHS = "jan feb m[aä]r apr ma[yi] jun jul aug sep o[ck]t nov de[cz]".split()  # noqa: SIM905
_MONTH_ENDING = r"(uary?|ruary?|ch|z|il|e|y|i|ust|t|tember|ober|ember)?"
_FILLER = re.compile(
    r"\b((mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?|of|at)\b|(?<=\d)(st|nd|rd|th)\b"
)
_ZONE_NAME = re.compile(r"\(.*\)|\[.*\]|\b[a-z]{1,4}t\b|\bmsk\b")
_YEAR_FIRST = re.compile(r"(\d{4})[-/.年] ?(\d\d?)[-/.月] ?(\d\d?)[.日]?|(\d{4})(\d\d)(\d\d)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)")
_CLOCK = (
    r"^(?P<before>.*?)(?:^|(?: at)?[t ,:_]+)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r"\pZ*(?:(?P<half>[ap])\.?m\b\.?)? *(?:z\b|utc|gmt)? *"
    r"(?:(?P<zone_hours>[-+]\d\d?):?(?P<zone_minutes>\d\d)?)?(?P<after>.*)$"
)
_NO_DATE = r"^0000-00-00"  # MySQL's


class Dates(NamedTuple):
    seconds: np.ndarray  # NaN where missing
    wrong: np.ndarray
    in_doubt: np.ndarray  # the order of day and month would decide, or the given one does not fit


def _days(year: str, month: str | int, day: str) -> float:
    """Since 1970, or NaN."""
    century = 0 if len(year) == 4 else 2000 if int(year) <= _LAST_SHORT_YEAR else 1900
    try:
        return (datetime.date(century + int(year), int(month), int(day)) - _EPOCH).days
    except ValueError:
        return np.nan


def _day_in_words(text: str) -> float:
    words = re.findall(r"[^\W\d]+", text)
    numbers = re.findall(r"\d+", text)
    if len(words) != 1 or len(numbers) != 2:
        return np.nan
    day, year = numbers[::-1] if len(numbers[0]) == 4 else numbers
    for month, start in enumerate(_MONTHS, 1):
        if re.fullmatch(start + _MONTH_ENDING, words[0]) and len(day) <= 2 and len(year) in (2, 4):
            return _days(year, month, day)
    return np.nan


@functools.lru_cache(2**16)
def _readings(before: str, after: str) -> tuple[float, ...]:
    """The day in each of the ORDERS, from the text on both sides of any time of day."""
    text = _FILLER.sub(" ", f"{before} {_ZONE_NAME.sub('', after)}").strip(" ,.:")
    if not text:  # a time of day alone
        return (0,) * len(ORDERS)
    match = _YEAR_FIRST.fullmatch(text)
    if match:
        return (_days(*filter(None, match.groups())),) * len(ORDERS)
    match = _YEAR_LAST.fullmatch(text)
    if not match:
        return (_day_in_words(text),) * len(ORDERS)
    first, mark, second, last = match.groups()
    if mark == "." and len(last) == 2 and len(text) < 8:  # 1.2.10 is a version
        return (np.nan,) * len(ORDERS)
    year_may_lead = mark == "-" and len(text) == 8 and len(last) == 2
    year_first = _days(first, second, last) if year_may_lead else np.nan
    return _days(last, second, first), _days(last, first, second), year_first


def _number(parts: pa.StructArray, name: str) -> np.ndarray:
    texts = pc.replace_substring(pc.struct_field(parts, name), ",", ".")
    return without_blanks(texts).cast(pa.float64()).fill_null(0).to_numpy()


def _seconds_of_the_day(clocks: pa.StructArray) -> np.ndarray:
    hour, minute, second = (_number(clocks, name) for name in ("hour", "minute", "second"))
    half = pc.struct_field(clocks, "half").fill_null("").to_numpy(False)
    is_valid = (hour <= np.where(half == "", 24, 12)) & (minute < 60) & (second < 61)
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "p"))
    zone_hours = _number(clocks, "zone_hours")
    offset = 60 * zone_hours + np.copysign(_number(clocks, "zone_minutes"), zone_hours)
    return np.where(is_valid, 60 * (60 * hour + minute - offset) + second, np.nan)


def _from_spellings(texts: pa.Array) -> np.ndarray:
    """[rows, ORDERS]: seconds, or NaN. Days repeat, so only those are read in Python."""
    texts = pc.replace_substring_regex(texts, r"^(\d{8})t(\d\d)(\d\d)(\d\d)", r"\1 \2:\3:\4")
    clocks = pc.extract_regex(texts, _CLOCK)
    before = pc.coalesce(pc.struct_field(clocks, "before"), texts)
    after = pc.struct_field(clocks, "after").fill_null("")
    days = pc.binary_join_element_wise(before, after, "\0").dictionary_encode()
    readings = np.array([_readings(*text.split("\0", 1)) for text in days.dictionary.to_pylist()], float)
    seconds = DAY * readings.reshape(-1, len(ORDERS))[days.indices.to_numpy()]
    is_word = pc.invert(pc.match_substring_regex(texts, r"\d")).to_numpy(False)
    seconds[is_word] = np.nan
    return seconds + _seconds_of_the_day(clocks)[:, None]


def _from_packed_digits(digits: np.ndarray) -> np.ndarray:
    """Numbers such as 20240131183000."""
    days, clock = np.divmod(digits, 10**6)
    hour, minute, second = clock // 10**4, clock // 100 % 100, clock % 100
    distinct, indices = np.unique(days, return_inverse=True)
    texts = (str(day) if 19000101 <= day <= 20991231 else "" for day in distinct.tolist())
    starts = np.array([DAY * _days(text[:4], text[4:6], text[6:]) if text else np.nan for text in texts])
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
    return as_text(column)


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
    distinct = pc.utf8_lower(pc.utf8_trim_whitespace(distinct))
    return _Spelled(distinct, encoded.indices.to_numpy(), _from_spellings(distinct))


def _differ(readings: np.ndarray) -> np.ndarray:
    return np.fmin.reduce(readings, 1) < np.fmax.reduce(readings, 1)


def read_dates(column: Column, order: str) -> Dates:
    """`order` is one of ORDERS, TO_THE_HOUR, or blank if it is not known."""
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
    is_missing = pc.or_(pc.is_in(distinct, pa.array(MISSING)), pc.match_substring_regex(distinct, _NO_DATE))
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
    has_dots = False
    for column in map(plain, columns):
        if _typed(column) is not None:
            continue
        texts, _, readings = _spelled(_as_texts(column)[0])
        is_read = ~np.isnan(readings)
        fits &= is_read[is_read.any(1)].all(0)
        has_dots |= pc.match_substring_regex(texts.filter(_differ(readings)), r"^\d+\.").true_count > 0
        if fits.sum() <= 1:
            break
    if fits[0] and has_dots:  # those who write 01.02.2024 put the day first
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
    parts = (rest // 3600, (days + _EPOCH.weekday()) % 7 + 1, day_of_month, months.astype(np.int64) % 12 + 1)
    return [_ids_of_numbers()[np.where(is_missing, -1, part)] for part in parts]
