"""Reads a column of lists of ids: typed lists, text with a separator, or text in brackets."""

import ast
import contextlib
import json
import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from hashweave.data.chunks import Column, as_column, plain
from hashweave.data.values.text import as_text, is_binary, is_list, is_text
from hashweave.data.values.vectors import read_vectors

DEFAULT_SEPARATOR = "|"
# As Python, NumPy, JSON, Spark and PostgreSQL print lists.
IN_BRACKETS = r"""(?s)^\s*(\[([^\[\]]*|['"].*['"])\]|\{[^{}:]*\})\s*$"""
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ITEM = re.compile(
    rf"(?:np\.\w+\()?(?:({_QUOTED})|(-?[0-9][0-9.e+-]*|nan|None)(?=[\s,)]|$))\)?|([^\s,][^,]*)", re.DOTALL
)
_NULLS = ("None", "null", "NULL", "nan", "NaN", "<NA>")
_SHORTENED = r"(?s)^\s*\[.*[\s,]\.\.\.[\s,\]]"


class Lists(NamedTuple):
    texts: pa.Array  # row after row
    rows: np.ndarray  # of each
    wrong: np.ndarray  # by row


def _unquoted(quoted: str) -> str:
    if "\\" in quoted:
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError):
                return parse(quoted)
    return quoted[1:-1]


def _items(value: Any, separator: str) -> list[Any]:
    if isinstance(value, torch.Tensor):
        value = value.numpy(force=True)
    if isinstance(value, list | tuple | set | frozenset) or (isinstance(value, np.ndarray) and value.ndim):
        return list(value)
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        return [value]
    if not re.match(IN_BRACKETS, value):
        return value.split(separator)
    return [
        _unquoted(quoted) if quoted else number.removesuffix(".") or word
        for quoted, number, word in _ITEM.findall(value.strip()[1:-1])
        if (number or word.strip()) not in _NULLS
    ]


def are_shortened(column: Column) -> np.ndarray:
    """NumPy and pandas print ... for the most of a long list."""
    if not is_text(column := plain(column)):
        return np.zeros(len(column), bool)
    return pc.match_substring_regex(column, _SHORTENED).fill_null(False).to_numpy(False)


def _flattened(column: Column, separator: str) -> tuple[Column, np.ndarray]:
    if not isinstance(column, list) and is_binary(column):
        column = column.to_pylist()
    if is_text(column) and not pc.any(pc.match_substring_regex(column, IN_BRACKETS)).as_py():
        column = pc.split_pattern(column, separator)
    elif is_text(column) or isinstance(column, list):
        lists = [
            _items(value, separator) for value in (column if isinstance(column, list) else column.to_pylist())
        ]
        rows = np.repeat(np.arange(len(lists)), np.array(list(map(len, lists)), np.int64))
        return as_column([item for items in lists for item in items]), rows
    if not is_list(column):
        return column, np.arange(len(column))
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    return pc.list_flatten(column), np.repeat(np.arange(len(column)), lengths)


def read_lists(column: Column, separator: str) -> Lists:
    """Items lose the spaces around them, and blank ones are left out.

    Without a separator the column holds vectors, and the items are the places at which those are not 0.
    """
    if not separator:
        vectors = read_vectors(column)
        is_set = np.abs(vectors.values) > 0
        return Lists(pa.array(vectors.places[is_set]).cast(pa.string()), vectors.rows[is_set], vectors.wrong)
    items, rows = _flattened(plain(column), separator)
    texts, refused = as_text(items)
    wrong = np.zeros(len(column), bool)
    wrong[rows[refused]] = True
    texts = pc.ascii_trim(texts, " ")
    is_kept = pc.greater(pc.binary_length(texts), 0)
    return Lists(texts.filter(is_kept), rows[is_kept.to_numpy(False)], wrong)
