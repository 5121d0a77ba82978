"""A saved model, for use inside a program."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from hashweave.data.convert import convert
from hashweave.data.inference.flags import with_date_order
from hashweave.data.readers.memory import MemoryTable, libsvm_chunk
from hashweave.data.readers.table import with_blanks
from hashweave.data.rows import Rows
from hashweave.data.schema import Schema
from hashweave.data.values.numbers import Mark, decimal_mark
from hashweave.errors import InputError
from hashweave.forks import limit_threads_if_forked
from hashweave.serving.folder import load_model
from hashweave.serving.score import probabilities, score
from hashweave.serving.unknown_ids import LEAST_IDS, UnknownIds

_ROWS_FOR_UNKNOWN_IDS = 64  # of each piece. 200 would add a tenth to the time of such a call


def rows_from_memory(rows: Any, schema: Schema, decimal: str | None = None) -> Iterator[Rows]:
    if decimal not in (None, "point", "comma") or (schema.sparse and decimal == "comma"):
        allowed = "'point'" if schema.sparse else "'point' or 'comma'"
        raise ValueError(f"decimal must be None or {allowed}, not {decimal!r}")
    if schema.sparse:
        chunks = iter([libsvm_chunk(rows)])
    else:
        table = MemoryTable(rows)
        present = table.locate(schema.optional)
        absent = [name for name in schema.optional if name not in present and "." not in name]
        spellings = table.require([name for name in schema.features if name not in absent] or schema.features)
        chunks = (pending() for pending in with_blanks(table.read(spellings), absent))
    mark = Mark(decimal) if decimal else None
    for chunk in chunks:
        mark = mark or decimal_mark((chunk.columns[name] for name in schema.numeric), Mark.LIKELY_POINT)
        converted = convert(chunk, schema, mark)
        if chunk.faults:
            raise InputError(chunk.first_fault())
        yield converted


class Predictor:
    """What `hashweave.load` returns. Nothing in it changes, so any number of threads may share one."""

    def __init__(self, folder: str | os.PathLike[str], device: torch.device | str = "cpu") -> None:
        place = torch.device(device)
        if place.type == "cuda" and (place.index or 0) >= torch.cuda.device_count():
            raise InputError(f"there is no {place}: this machine shows {torch.cuda.device_count()} GPUs")
        limit_threads_if_forked()
        self._model = load_model(Path(folder), place).requires_grad_(False)

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that `predict` needs."""
        return () if self._model.schema.sparse else self._model.schema.features

    @property
    def classes(self) -> tuple[str, ...]:
        return self._model.schema.class_names

    def _watched(self, pieces: Iterator[Rows]) -> Iterator[Rows]:
        """Warns at their end of each column in which far more ids are unknown than were in validation."""
        unknown = None
        for rows in pieces:
            if len(rows) >= LEAST_IDS:
                unknown = unknown or UnknownIds(self._model)
                unknown.add(rows, _ROWS_FOR_UNKNOWN_IDS)
            yield rows
        for name in unknown.strange_columns(self._model.unknown_in_validation) if unknown else ():
            # Without the figures, so that Python shows it once for each column.
            warnings.warn(
                f"far more ids of column {name!r} are unknown to the model than in validation", stacklevel=2
            )

    def predict(
        self,
        rows: Any,
        *,
        decimal: Literal["point", "comma"] | None = None,
        date_order: Literal["dmy", "mdy", "ymd"] | None = None,
    ) -> np.ndarray:
        """Float64 probabilities: [rows] of the second of two classes, or else [rows, classes].

        Args:
            rows: raw values, as a dict of columns, a list of dicts, an Arrow table or a data frame.
                A model of libsvm files takes a list of {index: value} dicts, or a sparse matrix.
            decimal: the decimal mark of numbers that are given as text.
            date_order: that of dates such as 01/02/2024, if it is not the training's.
        """
        limit_threads_if_forked()
        model, classes = self._model, len(self.classes)
        pieces = self._watched(rows_from_memory(rows, with_date_order(model.schema, date_order), decimal))
        with torch.autocast(model.device.type, enabled=False):
            batches = [probabilities(scored.logits) for scored in score(model, pieces)]
        return np.concatenate(batches) if batches else np.empty((0, classes) if classes > 2 else 0)

    def __repr__(self) -> str:
        model = self._model
        return f"Predictor({model.architecture.network}, {len(self.classes)} classes, on {model.device})"
