"""Rows as a model takes them, and the stream of them that files give."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hashweave.data.ids import hash_ids
from hashweave.data.layout import detect_layout
from hashweave.data.schema import Schema
from hashweave.data.text import TextRows, read_text

# A record array with the fields of `row_dtype`. One array is all that a shuffle or a cache need move.
Rows = np.ndarray

# Numbers stay in float64, which tells timestamps apart. The bound keeps an infinity from swamping a spread.
_LARGEST = float(np.finfo(np.float32).max)


def row_dtype(schema: Schema) -> np.dtype:
    ids, numbers = (
        ("ids", np.int64, (len(schema.categorical),)),
        ("numbers", np.float64, (len(schema.numeric),)),
    )
    return np.dtype([ids, numbers, ("label", np.float32)], align=True)


def to_tensors(rows: Rows, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """numbers [rows, numeric], ids [rows, categorical] and labels [rows]."""
    numbers, ids, labels = (
        torch.from_numpy(rows[field].copy()).to(device) for field in ("numbers", "ids", "label")
    )
    return numbers, ids, labels


def _convert(text: TextRows, schema: Schema, labelled: bool) -> Rows:
    rows = np.zeros(len(text.lines), row_dtype(schema))
    if labelled:
        problem = "but a label must be 0 or 1"
        rows["label"] = labels = text.numbers(schema.label, problem).clip(-_LARGEST, _LARGEST)
        if (wrong := (labels != 0) & (labels != 1)).any():
            raise text.error_at(int(wrong.argmax()), schema.label, problem)
    for index, name in enumerate(schema.numeric):
        problem = "which is not a number such as 1234.5. If the column holds ids, train with --categorical"
        rows["numbers"][:, index] = text.numbers(name, problem).clip(-_LARGEST, _LARGEST)
    rows["ids"] = np.stack([hash_ids(text.columns[name]) for name in schema.categorical]).T
    return rows


def read_rows(paths: Sequence[Path], schema: Schema, *, labelled: bool = True) -> Iterator[Rows]:
    """All rows, in order. Every file's header is checked at the call, before any row is read."""
    names = (*([schema.label] if labelled else []), *schema.numeric, *schema.categorical)
    layouts = [detect_layout(path) for path in paths]
    for layout in layouts:
        layout.require(names)
    return (_convert(text, schema, labelled) for layout in layouts for text in read_text(layout, names))
