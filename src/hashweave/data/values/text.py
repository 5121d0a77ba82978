"""Any column as text, the same whichever format it came from."""

import datetime
import decimal
import enum
import math
import re
import uuid
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.chunks import Column, plain

EXACT_FLOATS = 2**53
SPACES = (
    " \t\n\v\f\r\x1c\x1d\x1e\x1f\x85\xa0\u1680\u180e\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008"
    "\u2009\u200a\u200b\u2028\u2029\u202f\u205f\u2060\u3000\ufeff"
)
_NULLS_OF_PANDAS = ("NAType", "NaTType")
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_BINARY_TYPES = (pa.binary(), pa.large_binary())


def is_list(column: Column) -> bool:
    return not isinstance(column, list) and type(column.type) in _LIST_TYPES


def is_binary(column: pa.Array) -> bool:
    return column.type in _BINARY_TYPES or pa.types.is_fixed_size_binary(column.type)


def is_text(column: Column) -> bool:
    return not isinstance(column, list) and pa.types.is_string(column.type)


def _as_python(value: np.generic) -> Any:
    if isinstance(value, np.datetime64 | np.timedelta64):  # `item` would give nanoseconds as an integer
        return value.astype(f"{type(value).__name__}[us]").item()
    if isinstance(value, np.floating) and abs(value) >= 2 ** (np.finfo(value.dtype).nmant + 1):
        return math.inf  # it has already merged neighbouring ids
    return value.item()


def text_of(value: Any) -> str | None:
    """Return a value's text, or None for what is no id."""
    if isinstance(value, np.generic):
        value = _as_python(value)
    if isinstance(value, enum.Enum):
        value = value.value
    if type(value) is str:
        return value if value.isascii() or value.encode(errors="ignore").decode() == value else None
    if value is None or type(value).__name__ in _NULLS_OF_PANDAS:
        return ""
    if isinstance(value, float):
        is_whole = value.is_integer() and abs(value) < EXACT_FLOATS
        return "" if math.isnan(value) else str(int(value)) if is_whole else None
    if isinstance(value, bytes):
        return text_of(value.decode(errors="surrogateescape"))
    if isinstance(value, decimal.Decimal):
        return "" if value.is_nan() else re.sub(r"\.0+$", "", f"{value:f}")
    if isinstance(value, datetime.date | datetime.time):
        return as_text(pa.array([value]))[0][0].as_py()
    if type(value).__name__ == "Period":
        return str(value)
    # Of any other type, `str` might give what no file holds, such as tensor(7).
    return str(value).lower() if type(value) in (int, bool, uuid.UUID) else None


def _whole_floats(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    values = column.cast(pa.float64()).to_numpy(False)
    # A narrower float has already merged neighbouring ids above its own limit.
    limit = {pa.float16(): 2**11, pa.float32(): 2**24}.get(column.type, EXACT_FLOATS)
    whole = (np.abs(values) < limit) & (values == np.floor(values))
    texts = pa.array(np.where(whole, values, 0).astype(np.int64), mask=~whole).cast(pa.string())
    return texts.fill_null(""), ~whole & ~np.isnan(values)


def as_text(column: Column) -> tuple[pa.Array, np.ndarray]:
    """Return the text that is hashed, which is empty for a null, and which values are refused as ids."""
    column = plain(column)
    if isinstance(column, list):
        texts = pa.array(list(map(text_of, column)), pa.string())
        return texts.fill_null(""), texts.is_null().to_numpy(False)
    if pa.types.is_floating(column.type):
        return _whole_floats(column)
    if pa.types.is_nested(column.type):
        return pa.repeat("", len(column)), column.is_valid().to_numpy(False)
    if is_binary(column):
        column = column.cast(pa.binary()).view(pa.string())  # its bytes are hashed, be they UTF-8 or not
    elif pa.types.is_timestamp(column.type) or pa.types.is_time(column.type):
        column = pc.replace_substring_regex(column.cast(pa.string()), r"( 00:00:00(\.0+)?|\.0+)$", "")
    elif pa.types.is_decimal(column.type):
        column = pc.replace_substring_regex(column.cast(pa.string()), r"\.0+$|(^0)E-[0-9]+$", r"\1")
    texts = column if is_text(column) else column.cast(pa.string())
    return texts.fill_null("") if texts.null_count else texts, np.zeros(len(column), bool)


def holds(texts: pa.Array, marks: str) -> bool:
    """Tell whether any of these characters stands anywhere, in a hundredth of a pattern's time.

    It may be wrong where bytes stand in the place of a null.
    """
    _, offsets, data = texts.buffers()
    if not len(texts) or not data:
        return False
    places = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    raw = bytes(memoryview(data)[places[0] : places[-1]])
    return any(mark.encode() in raw for mark in marks)


def distinct_texts(texts: pa.Array, errors: str = "replace") -> tuple[list[str], np.ndarray]:
    """Return each text once, and each row's index among those."""
    encoded = texts.view(pa.binary()).dictionary_encode()
    distinct = [raw.decode(errors=errors) for raw in encoded.dictionary.to_pylist()]
    # `to_numpy` would import pandas.
    return distinct, np.frombuffer(encoded.indices.buffers()[1] or b"", np.int32, len(encoded))
