"""Dates and times as people and programs write them."""

import datetime
import functools
import re
import zoneinfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.values.numbers import without_blanks

ORDERS = ("dmy", "mdy", "ymd")  # in which 01/02/03 can be read
DAY = 86_400
EPOCH = datetime.date(1970, 1, 1)

_LAST_SHORT_YEAR = 68  # 69 is 1969, as in POSIX
_MONTHS = "jan feb m[aä]r apr ma[yi] jun jul aug sep o[ck]t nov de[cz]".split()  # noqa: SIM905
_MONTH_ENDING = r"(uary?|ruary?|ch|z|il|e|y|i|ust|t|tember|ober|ember)?"
_FILLER = re.compile(
    r"\b((mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?|of|at)\b|(?<=\d)(st|nd|rd|th)\b"
)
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


def days_since_1970(year: str, month: str | int, day: str) -> float:
    """NaN if there is no such day."""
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
            return days_since_1970(year, month, day)
    return np.nan


@functools.lru_cache(2**16)
def _readings(before: str, after: str) -> tuple[float, ...]:
    """The day in each of the ORDERS, from the text on both sides of any time of day."""
    text = _FILLER.sub(" ", f"{before} {_ZONE_NAME.sub('', after)}").strip(" ,.:")
    if not text:  # a time of day alone
        return (0,) * len(ORDERS)
    match = _YEAR_FIRST.fullmatch(text)
    if match:
        return (days_since_1970(*filter(None, match.groups())),) * len(ORDERS)
    match = _YEAR_LAST.fullmatch(text)
    if not match:
        return (_day_in_words(text),) * len(ORDERS)
    first, mark, second, last = match.groups()
    if mark == "." and len(last) == 2 and len(text) < 8:  # 1.2.10 is a version
        return (np.nan,) * len(ORDERS)
    year_may_lead = len(text) == 8 and len(last) == 2
    year_first = days_since_1970(first, second, last) if year_may_lead else np.nan
    return days_since_1970(last, second, first), days_since_1970(last, first, second), year_first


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


@functools.cache
def _regions() -> dict[str, str]:
    return {name.lower(): name for name in zoneinfo.available_timezones()}


def _in_utc(seconds: np.ndarray, zone: str) -> np.ndarray:
    """From the clocks of a zone such as jst or asia/tokyo."""
    if "/" not in zone:
        return seconds - 3600 * _ZONES.get(zone, 0)
    if zone not in _regions():
        return np.full_like(seconds, np.nan)
    whole = np.nan_to_num(seconds).astype(np.int64).ravel()
    local = pa.array(whole, pa.timestamp("s"))
    instants = pc.assume_timezone(local, _regions()[zone], ambiguous="earliest", nonexistent="latest")
    return seconds + (instants.view(pa.int64()).to_numpy() - whole).reshape(seconds.shape)


def read_spellings(texts: pa.Array) -> np.ndarray:
    """[rows, ORDERS]: seconds since 1970, or NaN. The texts are in lower case.

    Days repeat, so only those are read in Python.
    """
    for pattern, with_colons in _CLOCK_SPELLINGS.items():
        texts = pc.replace_substring_regex(texts, pattern, with_colons)
    clocks = pc.extract_regex(texts, _CLOCK)
    before = pc.coalesce(pc.struct_field(clocks, "before"), texts)
    after = pc.struct_field(clocks, "after").fill_null("")
    days = pc.binary_join_element_wise(before, after, "\0").dictionary_encode()
    readings = np.array([_readings(*text.split("\0", 1)) for text in days.dictionary.to_pylist()], float)
    seconds = DAY * readings.reshape(-1, len(ORDERS))[days.indices.to_numpy()]
    seconds[~pc.match_substring_regex(texts, r"\d").to_numpy(False)] = np.nan
    seconds += _seconds_of_the_day(clocks)[:, None]
    has_offset = pc.not_equal(pc.struct_field(clocks, "zone_hours"), "")
    zones = pc.struct_field(
        pc.extract_regex(pc.if_else(has_offset, "", after), "^ *(?P<zone>[a-z][a-z_/-]*)"), "zone"
    )
    for zone in zones.drop_null().unique().to_pylist():
        rows = pc.equal(zones, zone).fill_null(False).to_numpy(False)
        seconds[rows] = _in_utc(seconds[rows], zone)
    return seconds
