"""One text for each value, in whatever form it arrives. Its hash is the value's id."""

import contextlib
import datetime
import decimal
import functools
import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.chunks import Column, plain
from hashweave.data.values.ids import hash_and_inspect, hash_ids
from hashweave.data.values.numbers import PER_SECOND
from hashweave.data.values.text import SPACES, as_text

TRUTH = {"true": 1, "false": 0, "t": 1, "f": 0, "yes": 1, "no": 0, "y": 1, "n": 0, "1": 1, "0": 0}
_BINARY = re.compile("[\x00-\x08\x0e-\x1b\udc80-\udcff]")  # in which a byte that looks like a space counts
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d(?::\d\d)?)(\.\d+)? ?(Z|UTC|[-+]\d\d(?::?\d\d)?)?")
_TIME_OF_DAY = re.compile(r"\d\d:\d\d:\d\d\.\d+")


def _timestamp(day: str, clock: str, fraction: str | None, zone: str | None) -> str:
    moment = datetime.datetime.fromisoformat(f"{day}T{clock}{(zone or 'Z').replace('UTC', 'Z')}")
    text = moment.astimezone(datetime.UTC).replace(tzinfo=None).isoformat(" ")
    return (text + (fraction or "").rstrip("0").rstrip(".")).removesuffix(" 00:00:00")


def canonical_spaces(text: str) -> str:
    """Composed, and without outer spaces of any kind."""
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
    ids, may_change = hash_and_inspect(texts)
    if may_change is not None:
        encoded = texts.view(pa.binary()).filter(may_change).dictionary_encode()
        distinct = [
            canonical_text(raw.decode(errors="surrogateescape")).encode(errors="surrogateescape")
            for raw in encoded.dictionary.to_pylist()
        ]
        ids[may_change] = hash_ids(pa.array(distinct).view(pa.string()))[encoded.indices.to_numpy()]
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
    """The id of each spelling, in rising order, and that of the `true` or `false` which it stands for."""
    spellings = sorted({case(text) for text in TRUTH for case in (str.lower, str.upper, str.title)})
    ids = hash_ids(pa.array(spellings))
    meanings = hash_ids(pa.array(["true" if TRUTH[text.lower()] else "false" for text in spellings]))
    order = ids.argsort()
    return ids[order], meanings[order]


def as_boolean_ids(ids: np.ndarray) -> np.ndarray:
    """Other ids stay as they are."""
    spellings, meanings = _boolean_ids()
    places = np.searchsorted(spellings[:-1], ids)
    return np.where(spellings[places] == ids, meanings[places], ids)


def with_boolean_digits(column: Column) -> Column:
    """Text such as t or No becomes 1 or 0."""
    column = plain(column)
    if isinstance(column, list):
        return [
            TRUTH.get(value.strip(SPACES).lower(), value) if isinstance(value, str) else value
            for value in column
        ]
    if not pa.types.is_string(column.type):
        return column
    places = pc.index_in(pc.ascii_lower(pc.utf8_trim(column, SPACES)), pa.array(list(TRUTH)))
    return pc.coalesce(pa.array(list(map(str, TRUTH.values()))).take(places), column)
