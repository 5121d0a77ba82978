"""Reads columns of lists of numbers or of ids: typed lists, Spark ML's vectors, and either as text."""

import ast
import contextlib
import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from hashweave.data.chunks import Column, as_column, as_list, plain, struct_fields
from hashweave.data.values.numbers import MISSING, Mark, decimal_mark, read_numbers
from hashweave.data.values.text import as_text, is_binary, is_list, is_text

SPARK_FIELDS = ("type", "size", "indices", "values")
_SPARSE_TEXT = r"^\s*\(\s*(\d+)\s*,\s*(\[[\d,\s]*\])\s*,\s*(\[[^\[\]]*\])\s*\)\s*$"  # (5,[0,2],[1.0,2.5])
_SPARK_JSON = r'^\s*\{\s*"type"\s*:.*"values"'
SPARK_TEXT = f"{_SPARSE_TEXT}|{_SPARK_JSON}"
_PARTS = pa.struct({"size": pa.int64(), "indices": pa.list_(pa.int64()), "values": pa.list_(pa.float64())})
_WRAPPING = r"np\.\w+\(|^\s*(array|tensor|DenseVector)\(|,\s*dtype=[\w.]+|[\[\]{}()]"

DEFAULT_SEPARATOR = "|"
# As Python, NumPy, JSON, Spark and PostgreSQL print lists.
IN_BRACKETS = r"""(?s)^\s*(\[([^\[\]]*|['"].*['"])\]|\{[^{}:]*\})\s*$"""
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMERAL = r"(-?[0-9][0-9.e+-]*|nan|None)(?=[\s,)]|$)"
_ITEM = re.compile(rf"(?:np\.\w+\()?(?:({_QUOTED})|{_NUMERAL})\)?|([^\s,][^,]*)", re.DOTALL)
_NULLS = ("None", "null", "NULL", "nan", "NaN", "<NA>")
_SHORTENED = r"(?s)^\s*\[.*[\s,]\.\.\.[\s,\]]"


class Vectors(NamedTuple):
    values: np.ndarray  # row after row
    rows: np.ndarray  # of each value
    places: np.ndarray  # of each value in its vector, which has zeros at all others
    lengths: np.ndarray  # by row, and 0 for a missing vector
    wrong: np.ndarray  # by row


def is_spark_vector(fields: Collection[str]) -> bool:
    """Tell a Spark vector by its fields' names. In JSON, a dense one has only `type` and `values`."""
    return "type" in fields and "values" in fields and set(fields) <= set(SPARK_FIELDS)


def _from_lists(lists: pa.Array) -> Vectors:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    rows = np.repeat(np.arange(len(lists)), lengths)
    items = pc.list_flatten(lists)
    numbers = read_numbers(items, decimal_mark([items], Mark.POINT))
    wrong = np.zeros(len(lists), bool)
    wrong[rows[numbers.wrong]] = True
    places = np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]
    return Vectors(numbers.values, rows, places, lengths, wrong)


def _from_structs(structs: pa.StructArray) -> Vectors:
    fields = struct_fields(structs)
    if "size" not in fields or "indices" not in fields or not is_list(fields["indices"]):
        return _from_lists(fields["values"])
    values, rows, places, lengths, wrong = _from_lists(fields["values"])
    indices = _from_lists(fields["indices"])
    is_sparse = fields["size"].is_valid().to_numpy(False)
    is_paired = is_sparse & (indices.lengths == lengths)
    places[is_paired[rows]] = np.nan_to_num(indices.values[is_paired[indices.rows]], nan=-1)
    lengths = np.where(is_sparse, fields["size"].fill_null(0).to_numpy(), lengths)
    wrong[rows[(places < 0) | (places >= lengths[rows])]] = True
    return Vectors(values, rows, places, lengths, wrong | (is_sparse & ~is_paired))


def _split(texts: pa.Array) -> pa.Array:
    texts = pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, _WRAPPING, ""))
    texts = pc.if_else(pc.is_in(pc.ascii_lower(texts), pa.array(MISSING)), None, texts)
    # Beside any other separator, a comma is a decimal mark.
    for evidence, separator in ((r"[;|]", r"[;|]"), (r"[\d.]\s+[-+\d.]", r",?\s+")):
        if pc.match_substring_regex(texts, evidence).true_count:
            return pc.split_pattern_regex(texts, separator)
    return pc.split_pattern(texts, ",")


def _parts(value: Any) -> dict[str, Any]:
    """Return a vector's fields, as Spark has them. Raise TypeError or ValueError for what is no vector."""
    if isinstance(value, torch.Tensor):
        value = value.double().numpy(force=True)
    if hasattr(value, "toArray"):  # PySpark's
        value = value.toArray()
    if isinstance(value, Mapping):
        if not is_spark_vector(value):
            raise ValueError(value)
        indices = value.get("indices")
        if indices is None:
            return _parts(value["values"])
        return _parts(value["values"]) | {"size": int(value["size"]), "indices": list(map(int, indices))}
    if isinstance(value, list | tuple | np.ndarray):
        numbers = np.asarray(value, np.float64)
        if numbers.ndim != 1:
            raise ValueError(value)
        return {"values": numbers}
    if isinstance(value, str) and re.match(_SPARK_JSON, value):
        return _parts(json.loads(value))
    sparse = re.match(_SPARSE_TEXT, value) if isinstance(value, str) else None
    if sparse:
        return _parts(dict(zip(SPARK_FIELDS, (0, *map(json.loads, sparse.groups())), strict=True)))
    texts, refused = as_text([str(value) if isinstance(value, float) else value])
    vector = _from_lists(_split(texts))
    if refused[0] or vector.wrong[0]:
        raise ValueError(value)
    return {"values": vector.values}


def _from_python(values: list[Any]) -> Vectors:
    parts: list[dict[str, Any] | None] = [None] * len(values)
    wrong = np.zeros(len(values), bool)
    for row, value in enumerate(values):
        try:
            parts[row] = None if value is None else _parts(value)
        except (KeyError, TypeError, ValueError, OverflowError):
            wrong[row] = True
    vectors = _from_structs(pa.array(parts, _PARTS))
    return vectors._replace(wrong=vectors.wrong | wrong)


def read_vectors(column: Column) -> Vectors:
    column = plain(column)
    if is_list(column):
        return _from_lists(column)
    if isinstance(column, pa.StructArray) and is_spark_vector(column.type.names):
        return _from_structs(column)
    if is_text(column) and not pc.match_substring_regex(column, SPARK_TEXT).true_count:
        return _from_lists(_split(column))
    return _from_python(as_list(column))


def as_matrix(vectors: Vectors, length: int) -> np.ndarray:
    """Return [rows, length], in which a row is NaN unless its vector has that length."""
    fits = (vectors.lengths == length) & ~vectors.wrong
    matrix = np.zeros((len(fits), length))
    matrix[~fits] = np.nan
    chosen = fits[vectors.rows]
    matrix[vectors.rows[chosen], vectors.places[chosen]] = vectors.values[chosen]
    return matrix


def summaries(vectors: Vectors) -> np.ndarray:
    """Return [rows, 5]: the count, mean, min, max and last of each vector's numbers."""
    is_present = ~np.isnan(vectors.values)
    values = vectors.values[is_present]
    rows, starts, counts = np.unique(vectors.rows[is_present], return_index=True, return_counts=True)
    table = np.full((len(vectors.lengths), 5), np.nan)
    table[:, 0] = 0
    sums, lows, highs = (each.reduceat(values, starts) for each in (np.add, np.minimum, np.maximum))
    table[rows] = np.stack([counts, sums / counts, lows, highs, values[starts + counts - 1]], 1)
    return table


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
    """Tell which lists have ... for their middle, as NumPy and pandas print long ones."""
    column = plain(column)
    if not is_text(column):
        return np.zeros(len(column), bool)
    return pc.match_substring_regex(column, _SHORTENED).fill_null(False).to_numpy(False)


def _flattened(column: Column, separator: str) -> tuple[Column, np.ndarray]:
    if is_text(column) and not pc.match_substring_regex(column, IN_BRACKETS).true_count:
        column = pc.split_pattern(column, separator)
    elif isinstance(column, list) or is_text(column) or is_binary(column):
        lists = [_items(value, separator) for value in as_list(column)]
        rows = np.repeat(np.arange(len(lists)), np.fromiter(map(len, lists), np.int64))
        return as_column([item for items in lists for item in items]), rows
    if not is_list(column):
        return column, np.arange(len(column))
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    return pc.list_flatten(column), np.repeat(np.arange(len(column)), lengths)


def read_lists(column: Column, separator: str) -> Lists:
    """Read a column as lists of ids. Items lose the spaces around them, and blank ones are left out.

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
