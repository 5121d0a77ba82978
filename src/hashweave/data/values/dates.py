"""Reads dates and times, in their usual spellings, as seconds since 1970.

A time with an offset is taken in UTC, so that one instant is one value. Any other is taken as it is written.
"""

import contextlib
import datetime
import functools
import re
import zoneinfo
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.chunks import Column, plain, struct_fields
from hashweave.data.values.ids import hash_ids, id_texts
from hashweave.data.values.numbers import MISSING, Numbers, typed_numbers, without_blanks
from hashweave.data.values.text import SPACES, distinct_texts, is_text

ORDERS = ("dmy", "mdy", "ymd")  # in which 01/02/03 can be read
DAY = 86_400
EPOCH = datetime.date(1970, 1, 1)

_LAST_SHORT_YEAR = 68  # 69 is 1969, as in POSIX
_MONTHS = "jan feb m[aä]r apr ma[yi] jun jul aug sep o[ck]t nov de[cz]".split()  # noqa: SIM905
_MONTH_ENDING = r"(uary?|ruary?|ch|z|il|e|y|i|ust|t|tember|ober|ember)?"
_WEEKDAY = r"(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?"
_FILLER = re.compile(rf"\b({_WEEKDAY}|of|at)\b|(?<=\d)(st|nd|rd|th)\b")
_ZONE_NAME = re.compile(r"\(.*\)|\[.*\]|\b[a-z]+/[a-z_/-]+|\b([a-z]{1,4}t|msk|utc)\b")
_YEAR_FIRST = re.compile(r"(\d{4})[-/.年] ?(\d\d?)[-/.月] ?(\d\d?)[.日z]?|(\d{4})(\d\d)(\d\d)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)")
_CLOCK = (
    r"^(?P<before>.*?)(?:^|(?: at)?[t ,:_]+)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r"\pZ*(?:(?P<half>[ap])\.?m\b\.?)? *(?:z\b|utc|gmt)? *"
    r"(?:(?P<zone_hours>[-+]\d\d?):?(?P<zone_minutes>\d\d)?)?(?P<after>.*)$"
)
# Other ways to write a time of day, and the same with colons.
_CLOCK_SPELLINGS = {
    r"^(\d{8})[t_ -](\d\d)(\d\d)(\d\d)": r"\1 \2:\3:\4",
    r"^(\d{8})[t_ -](\d\d)(\d\d)(z|$)": r"\1 \2:\3",
    r"^(.{7,}\d)[ -](\d\d?)\.(\d\d)\.(\d\d)": r"\1 \2:\3:\4",
    r"^(.{7,}\d) (\d\d?)\.(\d\d)$": r"\1 \2:\3",
    r"([ ,]\d\d?)( ?[ap]\.?m\b)": r"\1:00\2",
}
# Hours from UTC. CST, IST, BST and others stand for several zones, so such a time is taken as it is written.
_ZONES = {
    **{"pst": -8, "pdt": -7, "mst": -7, "mdt": -6, "cdt": -5, "est": -5, "edt": -4, "brt": -3, "west": 1},
    **{"cet": 1, "cest": 2, "eet": 2, "eest": 3, "msk": 3, "hkt": 8, "sgt": 8, "jst": 9, "kst": 9},
    **{"aest": 10, "aedt": 11, "nzst": 12, "nzdt": 13},
}

TO_THE_HOUR = "ymdh"  # digits alone, as in 2024013118 or 24013118

_UNIX_TIMES = (1e8, 4.2e9)  # 1973 to 2103, in seconds. No two units' ranges overlap
_NO_DATE = "0000-00-00"  # MySQL's


def _days_since_1970(year: str, month: str | int, day: str) -> float:
    """Return the count of days, or NaN if there is no such day."""
    century = 0 if len(year) == 4 else 2000 if int(year) <= _LAST_SHORT_YEAR else 1900
    try:
        return (datetime.date(century + int(year), int(month), int(day)) - EPOCH).days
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
            return _days_since_1970(year, month, day)
    return np.nan


@functools.lru_cache(2**16)
def _readings(before: str, after: str) -> tuple[float, ...]:
    """Return the day in each of the ORDERS, from the text on both sides of any time of day."""
    text = _FILLER.sub(" ", f"{before} {_ZONE_NAME.sub('', after)}").strip(" ,.:")
    if not text:  # a time of day alone
        return (0,) * len(ORDERS)
    match = _YEAR_FIRST.fullmatch(text)
    if match:
        return (_days_since_1970(*filter(None, match.groups())),) * len(ORDERS)
    match = _YEAR_LAST.fullmatch(text)
    if not match:
        return (_day_in_words(text),) * len(ORDERS)
    first, mark, second, last = match.groups()
    if mark == "." and len(last) == 2 and len(text) < 8:  # 1.2.10 is a version
        return (np.nan,) * len(ORDERS)
    year_may_lead = len(text) == 8 and len(last) == 2
    year_first = _days_since_1970(first, second, last) if year_may_lead else np.nan
    return _days_since_1970(last, second, first), _days_since_1970(last, first, second), year_first


def _number(texts: pa.Array) -> np.ndarray:
    return without_blanks(pc.replace_substring(texts, ",", ".")).cast(pa.float64()).fill_null(0).to_numpy()


def _seconds_of_the_day(clock: dict[str, pa.Array]) -> np.ndarray:
    names = ("hour", "minute", "second", "zone_hours", "zone_minutes")
    hour, minute, second, zone_hours, zone_minutes = (_number(clock[name]) for name in names)
    half = clock["half"].fill_null("").to_numpy(False)
    is_valid = (hour <= np.where(half == "", 24, 12)) & (minute < 60) & (second < 61)
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "p"))
    offset = 60 * zone_hours + np.copysign(zone_minutes, zone_hours)
    return np.where(is_valid, 60 * (60 * hour + minute - offset) + second, np.nan)


@functools.cache
def _regions() -> dict[str, str]:
    return {name.lower(): name for name in zoneinfo.available_timezones()}


def _in_utc(seconds: np.ndarray, zone: str) -> np.ndarray:
    """Convert the times of a zone such as jst or asia/tokyo."""
    if "/" not in zone:
        return seconds - 3600 * _ZONES.get(zone, 0)
    if zone not in _regions():
        return np.full_like(seconds, np.nan)
    whole = np.nan_to_num(seconds).astype(np.int64).ravel()
    local = pa.array(whole, pa.timestamp("s"))
    instants = pc.assume_timezone(local, _regions()[zone], ambiguous="earliest", nonexistent="latest")
    return seconds + (instants.view(pa.int64()).to_numpy() - whole).reshape(seconds.shape)


def _read_spellings(texts: pa.Array) -> np.ndarray:
    """Return [rows, ORDERS] of seconds since 1970, or NaN. The texts are in lower case.

    Days repeat, so only those are read in Python.
    """
    for pattern, with_colons in _CLOCK_SPELLINGS.items():
        texts = pc.replace_substring_regex(texts, pattern, with_colons)
    clock = struct_fields(pc.extract_regex(texts, _CLOCK))
    after = clock["after"].fill_null("")
    before = pc.coalesce(clock["before"], texts)
    days, indices = distinct_texts(pc.binary_join_element_wise(before, after, "\0"))
    readings = np.array([_readings(*text.split("\0", 1)) for text in days], float)
    seconds = DAY * readings.reshape(-1, len(ORDERS))[indices]
    seconds[~pc.match_substring_regex(texts, r"\d").to_numpy(False)] = np.nan
    seconds += _seconds_of_the_day(clock)[:, None]
    has_offset = pc.not_equal(clock["zone_hours"], "")
    zones = pc.extract_regex(pc.if_else(has_offset, "", after), "^ *(?P<zone>[a-z][a-z_/-]*)").flatten()[0]
    for zone in zones.drop_null().unique().to_pylist():
        rows = pc.equal(zones, zone).fill_null(False).to_numpy(False)
        seconds[rows] = _in_utc(seconds[rows], zone)
    return seconds


def _from_packed_digits(digits: np.ndarray) -> np.ndarray:
    """Return the seconds of numbers such as 20240131183000."""
    days, clock = np.divmod(digits, 10**6)
    hour, minute, second = (clock // scale % 100 for scale in (10**4, 100, 1))
    distinct, indices = np.unique(days, return_inverse=True)
    starts = np.array([_days_since_1970(text[:4], text[4:6], text[6:]) for text in map(str, distinct)], float)
    is_valid = (days >= 19000101) & (days <= 20991231) & (hour < 24) & (minute < 60) & (second < 60)
    return np.where(is_valid, DAY * starts[indices] + 3600 * hour + 60 * minute + second, np.nan)


def packed_dates(values: np.ndarray, order: str = "") -> np.ndarray:
    """Return seconds for numbers such as 20240131 and 202401311830, and NaN for all others."""
    seconds = np.full(len(values), np.nan)
    for length in (8, 10, 12, 14) if order == TO_THE_HOUR else (8, 12, 14):
        chosen = (10 ** (length - 1) <= values) & (values < 10**length) & (values == np.floor(values))
        digits = values[chosen].astype(np.int64) * 10 ** (14 - length)
        if order == TO_THE_HOUR and length == 8:
            digits = 20 * 10**12 + digits // 100
        seconds[chosen] = _from_packed_digits(digits)
    # With milliseconds. A float rounds so many digits, by up to 2.
    chosen = (values >= 1e16) & (values < 1e17)
    digits = values[chosen].astype(np.int64) // 1000 - (values[chosen] % 1e5 == 6e4)
    seconds[chosen] = _from_packed_digits(digits)
    return seconds


def _from_numbers(values: np.ndarray, order: str) -> Numbers:
    """Read packed digits, or Unix times in any unit. Logs write 0 or -1 for a time that they lack."""
    seconds = packed_dates(values, order)
    first, last = _UNIX_TIMES
    for unit in (1, 1e3, 1e6, 1e9):
        chosen = np.isnan(seconds) & (first * unit <= values) & (values < last * unit)
        seconds[chosen] = values[chosen] / unit
    is_missing = np.isnan(values) | (values == 0) | (values == -1)
    return Numbers(seconds, np.isnan(seconds) & ~is_missing, np.zeros(len(values), bool))


def unix_seconds(number: int) -> float | None:
    """Read a Unix time in seconds or milliseconds, unless it may be a packed date, as from 19 on."""
    unit = 1000 if number >= 10**12 else 1
    return number / unit if 10**9 <= number // unit < 19 * 10**8 else None


def _typed(column: Column) -> pa.Array | None:
    """Return the column as Arrow's timestamps, dates or numbers, if it is such or its text is plain."""
    if isinstance(column, list):
        return None
    if is_text(column):
        for target in (pa.timestamp("us"), pa.timestamp("us", "UTC"), pa.float64()):
            with contextlib.suppress(pa.ArrowInvalid, UnicodeDecodeError):
                without_blanks(column[:10]).cast(target)  # a failure takes long on a whole column
                return without_blanks(column).cast(target)
    checks = (pa.types.is_timestamp, pa.types.is_date, pa.types.is_integer, pa.types.is_floating)
    return column if any(check(column.type) for check in checks) else None


class DateColumn:
    """A column that is parsed once, and can then be read in any order of day, month and year."""

    def __init__(self, column: Column) -> None:
        column = plain(column)
        self.typed = _typed(column)
        self.needs_an_order = False
        if self.typed is not None:
            return
        if isinstance(column, list):
            column = [str(value) if isinstance(value, float | np.floating) else value for value in column]
        texts, self._refused = id_texts(column)
        distinct, self._indices = distinct_texts(texts)
        self.texts = pc.utf8_lower(pc.utf8_trim(pa.array(distinct, pa.string()), SPACES))  # each once
        self.readings = _read_spellings(self.texts)  # [texts, ORDERS]
        self.is_ambiguous = np.fmin.reduce(self.readings, 1) < np.fmax.reduce(self.readings, 1)
        self.needs_an_order = bool(self.is_ambiguous.any())

    def read(self, order: str, placeholders: Sequence[str] = ()) -> Numbers:
        """Read it in one of ORDERS, TO_THE_HOUR, or blank if it is unknown. `placeholders` are missing.

        A date is in doubt if the order of day and month would decide, or if the given one does not fit.
        """
        if self.typed is not None:
            values = typed_numbers(self.typed)
            assert values is not None
            nowhere = np.zeros(len(values), bool)
            is_temporal = pa.types.is_temporal(self.typed.type)
            return Numbers(values, nowhere, nowhere) if is_temporal else _from_numbers(values, order)
        seconds = np.fmin.reduce(self.readings, 1)
        in_doubt = self.is_ambiguous
        if order in ORDERS:
            in_doubt = np.isnan(self.readings[:, ORDERS.index(order)]) & ~np.isnan(seconds)
            seconds = np.where(in_doubt, seconds, self.readings[:, ORDERS.index(order)])
        is_word = pc.is_in(self.texts, pa.array([*MISSING, *placeholders]))
        wrong = np.isnan(seconds) & ~pc.or_(is_word, pc.starts_with(self.texts, _NO_DATE)).to_numpy(False)
        is_number = pc.match_substring_regex(self.texts, r"^-?\d+(\.\d+)?(e\+?\d+)?$").to_numpy(False)
        numbers = self.texts.filter(is_number).cast(pa.float64()).to_numpy()
        seconds[is_number], wrong[is_number], _ = _from_numbers(numbers, order)
        return Numbers(seconds[self._indices], wrong[self._indices] | self._refused, in_doubt[self._indices])


def date_order(columns: Iterable[DateColumn]) -> str:
    """Return the one order in which all can be read, or else blank. It stops as soon as that is known."""
    fits = np.ones(len(ORDERS), bool)
    ends = np.full((2, len(ORDERS)), np.nan)  # the first and the last date, in each order
    marks: set[str] = set()
    for column in (column for column in columns if column.typed is None):
        is_read = ~np.isnan(column.readings)
        fits &= is_read[is_read.any(1)].all(0)
        texts = column.texts.filter(column.is_ambiguous)
        marks.update(pc.replace_substring_regex(texts, r"(?s)^[^-/.]*(.).*", r"\1").unique().to_pylist())
        readings = np.concatenate([ends, column.readings[column.is_ambiguous]])
        ends = np.stack([np.fmin.reduce(readings), np.fmax.reduce(readings)])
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
    """Return the ids of 0 to 31, and at index -1 that of a blank."""
    return hash_ids(pa.array([*map(str, range(32)), ""]))


def calendar_ids(seconds: np.ndarray) -> list[np.ndarray]:
    """Return the ids of the hour, the weekday (Monday is 1), the day of the month and the month."""
    is_missing = np.isnan(seconds)
    days, rest = np.divmod(np.floor(np.nan_to_num(seconds)).astype(np.int64), DAY)
    months = days.astype("datetime64[D]").astype("datetime64[M]")
    day_of_month = days - months.astype("datetime64[D]").astype(np.int64) + 1
    parts = (rest // 3600, (days + EPOCH.weekday()) % 7 + 1, day_of_month, months.astype(np.int64) % 12 + 1)
    return [_ids_of_numbers()[np.where(is_missing, -1, part)] for part in parts]
