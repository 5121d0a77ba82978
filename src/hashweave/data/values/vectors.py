"""Reads a column of lists of numbers: typed lists, Spark ML's vectors, and either of them as text."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from hashweave.data.chunks import Column, plain
from hashweave.data.values.numbers import MISSING, Mark, decimal_mark, read_numbers
from hashweave.data.values.text import as_text, is_list, is_text

SPARK_FIELDS = ("type", "size", "indices", "values")
SPARSE_TEXT = r"^\s*\(\s*(\d+)\s*,\s*(\[[\d,\s]*\])\s*,\s*(\[[^\[\]]*\])\s*\)\s*$"  # (5,[0,2],[1.0,2.5])
SPARK_JSON = r'^\s*\{\s*"type"\s*:.*"values"'
_PARTS = pa.struct({"size": pa.int64(), "indices": pa.list_(pa.int64()), "values": pa.list_(pa.float64())})
_WRAPPING = r"np\.\w+\(|^\s*(array|tensor|DenseVector)\(|,\s*dtype=[\w.]+|[\[\]{}()]"


class Vectors(NamedTuple):
    values: np.ndarray  # row after row
    rows: np.ndarray  # of each value
    places: np.ndarray  # of each value in its vector, which has zeros at all others
    lengths: np.ndarray  # by row, and 0 for a missing vector
    wrong: np.ndarray  # by row


def is_spark_vector(fields: Collection[str]) -> bool:
    """By the names of a struct's fields. In JSON, a dense one has only these two."""
    return "type" in fields and "values" in fields and set(fields) <= set(SPARK_FIELDS)


def _from_lists(lists: pa.Array) -> Vectors:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    rows = np.repeat(np.arange(len(lists)), lengths)
    items = pc.list_flatten(lists)
    numbers = read_numbers(items, decimal_mark([items], Mark.POINT))
    wrong = np.zeros(len(lists), bool)
    wrong[rows[numbers.wrong]] = True
    return Vectors(
        numbers.values, rows, np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows], lengths, wrong
    )


def _from_structs(structs: pa.StructArray) -> Vectors:
    fields = dict(zip([field.name for field in structs.type], structs.flatten(), strict=True))
    values, rows, places, lengths, wrong = _from_lists(fields["values"])
    if "size" not in fields or "indices" not in fields or not is_list(fields["indices"]):
        return Vectors(values, rows, places, lengths, wrong)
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
    """Raises TypeError or ValueError for what is no vector."""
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
    if isinstance(value, str) and re.match(SPARK_JSON, value):
        return _parts(json.loads(value))
    sparse = re.match(SPARSE_TEXT, value) if isinstance(value, str) else None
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
    if isinstance(column, list):
        return _from_python(column)
    if is_list(column):
        return _from_lists(column)
    if pa.types.is_struct(column.type) and is_spark_vector([field.name for field in column.type]):
        return _from_structs(column)
    if is_text(column) and not pc.match_substring_regex(column, f"{SPARSE_TEXT}|{SPARK_JSON}").true_count:
        return _from_lists(_split(column))
    return _from_python(column.to_pylist())


def as_matrix(vectors: Vectors, length: int) -> np.ndarray:
    """[rows, length]. A row is NaN unless its vector has that length."""
    fits = (vectors.lengths == length) & ~vectors.wrong
    matrix = np.zeros((len(fits), length))
    matrix[~fits] = np.nan
    chosen = fits[vectors.rows]
    matrix[vectors.rows[chosen], vectors.places[chosen]] = vectors.values[chosen]
    return matrix


def summaries(vectors: Vectors) -> np.ndarray:
    """[rows, 5]: the count, mean, least, greatest and last of each vector's numbers."""
    is_present = ~np.isnan(vectors.values)
    values = vectors.values[is_present]
    rows, starts, counts = np.unique(vectors.rows[is_present], return_index=True, return_counts=True)
    table = np.full((len(vectors.lengths), 5), np.nan)
    table[:, 0] = 0
    if len(rows):
        sums, least, greatest = (each.reduceat(values, starts) for each in (np.add, np.minimum, np.maximum))
        table[rows] = np.stack([counts, sums / counts, least, greatest, values[starts + counts - 1]], 1)
    return table
