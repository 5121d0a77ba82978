"""Any column as the text by which it is judged, so that no verdict depends on the file's format."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.chunks import Column, plain
from hashweave.data.values.lists import DEFAULT_SEPARATOR, read_lists
from hashweave.data.values.numbers import MISSING
from hashweave.data.values.text import SPACES, as_text, is_list
from hashweave.data.values.vectors import Vectors, read_vectors

OTHER_LIST = "[{}]"  # stands for a list of records or of lists, and for a map


def _vector_texts(vectors: Vectors) -> pa.Array:
    """In brackets, or as Spark prints a sparse vector. One that is wrong is null."""
    counts = np.bincount(vectors.rows, minlength=len(vectors.lengths))
    offsets = np.append(0, counts.cumsum())

    def joined(numbers: np.ndarray) -> pa.Array:
        return pc.binary_join(pa.ListArray.from_arrays(offsets, pa.array(numbers).cast(pa.string())), ",")

    values = joined(vectors.values)
    texts = pc.binary_join_element_wise("[", values, "]", "")
    is_sparse = counts != vectors.lengths
    if is_sparse.any():
        sizes = pa.array(vectors.lengths).cast(pa.string())
        sparse = pc.binary_join_element_wise(
            "(", sizes, ",[", joined(vectors.places), "],[", values, "])", ""
        )
        texts = pc.if_else(is_sparse, sparse, texts)
    return pc.if_else(vectors.wrong, None, texts)


def _holds_numbers(value: object) -> bool:
    return isinstance(value, dict) or (
        isinstance(value, list) and not any(isinstance(item, str) for item in value)
    )


def _list_texts(column: Column) -> pa.Array:
    """Lists of numbers are written out, since those may be ids or not. Of others, the kind is enough."""
    kinds = pc.if_else(read_lists(column, DEFAULT_SEPARATOR).wrong, OTHER_LIST, "[]")
    if isinstance(column, list):
        numbers = [value if _holds_numbers(value) else None for value in column]
        written_out = pc.coalesce(_vector_texts(read_vectors(numbers)), kinds)
        return pc.if_else([value is not None for value in numbers], written_out, kinds)
    if is_list(column):
        item = column.type.value_type
        holds_numbers = pa.types.is_integer(item) or pa.types.is_floating(item) or pa.types.is_decimal(item)
    else:
        holds_numbers = pa.types.is_struct(column.type)
    return pc.coalesce(_vector_texts(read_vectors(column)), kinds) if holds_numbers else kinds


def _for_judging(column: Column) -> pa.Array:
    """Text, with fractions written out and lists in brackets."""
    column = plain(column)
    texts, refused = as_text(column)
    if not refused.any():
        return texts.view(pa.binary())
    if not isinstance(column, list) and pa.types.is_nested(column.type):
        return pc.if_else(refused, _list_texts(column), "").view(pa.binary())
    values = column if isinstance(column, list) else column.to_pylist()
    is_nested = [isinstance(value, list | dict) for value in values]
    others = pa.array(
        ["" if nested else ascii(value) for value, nested in zip(values, is_nested, strict=True)]
    )
    if any(is_nested):
        nested_values: list[Any] = [
            value if nested else [] for value, nested in zip(values, is_nested, strict=True)
        ]
        others = pc.if_else(is_nested, _list_texts(nested_values), others)
    return pc.if_else(refused, others, texts).view(pa.binary())


def sample_texts(column: Column) -> pa.Array:
    texts = _for_judging(column)
    try:
        return texts.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([f"x{raw.hex()}" if raw else "" for raw in texts.to_pylist()])


def trimmed(sample: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """In lower case and without outer spaces, and which of them are not missing."""
    texts = pc.utf8_lower(pc.utf8_trim(sample, SPACES))
    return texts, ~pc.is_in(texts, pa.array(MISSING)).to_numpy(False)


def are_present(sample: pa.Array) -> np.ndarray:
    return trimmed(sample)[1]


def present_texts(sample: pa.Array) -> pa.Array:
    texts, is_present = trimmed(sample)
    return texts.filter(is_present)


def few_distinct(sample: pa.Array) -> pa.Array:
    """All its distinct texts, or else 50 of them."""
    distinct = sample[:1000].unique()
    return (distinct if len(distinct) >= 50 else sample.unique())[:50]
