"""Which column is the label, which are numbers and which are ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.layout import CRITEO_NUMERIC, Layout
from hashweave.data.text import parse_numbers, read_text
from hashweave.errors import InputError

_ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|ids|key|code|hash|zip)$)|[a-z]I[Dd]$")
_NUMBER = r"^\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?\s*$"
# As spreadsheets show numbers: 1,5 or 1,234.50 or 1 234 or $12 or 12 kg.
_DRESSED_NUMBER = r"^\s*[-+]?[$€£]?[0-9]+([,.'\pZ][0-9]{3})*([.,][0-9]+)?(\pZ?[%$€£]|\pZ\pL{1,3})?\s*$"


@dataclass(frozen=True)
class Schema:
    label: str
    numeric: tuple[str, ...]
    categorical: tuple[str, ...]


def _count(texts: pa.Array, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(texts, pattern)).as_py()


def _is_numeric(layout: Layout, name: str, texts: pa.Array) -> bool:
    if layout.is_criteo:
        return name in CRITEO_NUMERIC
    if _ID_NAME.search(name):
        return False
    try:
        values = parse_numbers(texts)
    except pa.ArrowInvalid:
        # Numbers with a few typos, or in a local format, must not quietly become ids. Reading them as
        # numbers names the first bad value, and the flag that settles it.
        return _count(texts, f"{_NUMBER}|{_DRESSED_NUMBER}") >= 0.99 * _count(texts, r"\S")
    has_leading_zeros = _count(texts, r"^0[0-9]+$") > 0
    return not has_leading_zeros and not np.isnan(values).all()


def infer_schema(
    layout: Layout, label: str, numeric: Sequence[str], categorical: Sequence[str], drop: Sequence[str]
) -> Schema:
    """The columns that no flag names are judged by their name and by the file's first block."""
    layout.require((label,), "Name the label's column with --label.")
    numeric, categorical, drop = map(layout.split_names, (numeric, categorical, drop))
    named = (label, *numeric, *categorical, *drop)
    layout.require(named)
    if twice := sorted({name for name in named if named.count(name) > 1}):
        raise InputError(f"{twice} may stand only once among --label, --numeric, --categorical and --drop")
    features = tuple(name for name in layout.columns if name != label and name not in drop)
    sample = next(read_text(layout, (label, *features)), None)
    if sample is None:
        raise InputError(f"{layout.path} has a header but no rows")
    numbers = tuple(
        name
        for name in features
        if name in numeric or (name not in categorical and _is_numeric(layout, name, sample.columns[name]))
    )
    if len(numbers) == len(features):
        raise InputError(f"{layout.path} has no column of ids to embed. Name them with --categorical")
    return Schema(label, numbers, tuple(name for name in features if name not in numbers))
