"""A saved model, for use inside a program."""

import collections
import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
import torch

from hashweave.data.convert import convert
from hashweave.data.dataset import Dataset
from hashweave.data.inference.overrides import with_date_order, with_overrides
from hashweave.data.loader import to_device
from hashweave.data.rows import Rows, in_batches
from hashweave.data.schema import Schema
from hashweave.data.sources.memory import MemoryTable, libsvm_chunk
from hashweave.data.values.numbers import Mark, decimal_mark
from hashweave.errors import InputError
from hashweave.forks import limit_threads_if_forked
from hashweave.io.model_folder import load_model
from hashweave.models.base import Model
from hashweave.models.unknown_ids import MIN_IDS, UnknownIds
from hashweave.paths import as_path
from hashweave.tasks import task_for
from hashweave.tasks.base import Metrics, require_finite, score

logger = logging.getLogger(__name__)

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
        chunks = (pending() for pending in table.read(spellings, absent))
    mark = Mark(decimal) if decimal else None
    for chunk in chunks:
        mark = mark or decimal_mark((chunk.columns[name] for name in schema.numeric), Mark.LIKELY_POINT)
        converted = convert(chunk, schema, mark)
        if chunk.faults:
            raise InputError(chunk.first_fault())
        yield converted


class Predictor:
    """What `hashweave.load` returns. Nothing in it changes, so any number of threads may share one."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._task = task_for(model.schema)

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that `predict` needs."""
        return () if self.model.schema.sparse else self.model.schema.features

    @property
    def classes(self) -> tuple[str, ...]:
        """Their names, in the order of the probabilities."""
        return self.model.schema.class_names

    def predict_batches(self, stream: Iterable[Rows]) -> Iterator[np.ndarray]:
        """Yield the probabilities of rows from `read`."""
        limit_threads_if_forked()
        device = self.model.device
        for rows in in_batches(stream, self._task.batch_size):
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                logits = self.model(*rows.inputs(device)).cpu()
            require_finite(np.isfinite(logits.numpy()).all())
            yield self._task.link(logits).numpy()

    def join(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.empty((0, self._task.outputs) if self._task.outputs > 1 else 0), *batches])

    def _watched(self, stream: Iterator[Rows]) -> Iterator[Rows]:
        """At their end, warn of each column in which far more ids are unknown than were in validation."""
        unknown = None
        for rows in stream:
            if len(rows) >= MIN_IDS:
                unknown = unknown or UnknownIds(self.model)
                unknown.add(rows, _ROWS_FOR_UNKNOWN_IDS)
            yield rows
        for name in unknown.strange_columns() if unknown else ():
            # Without the figures, so that Python shows it once for each column.
            message = f"far more ids of column {name!r} are unknown to the model than in validation"
            warnings.warn(message, stacklevel=2)

    def predict(
        self,
        rows: Any,
        *,
        decimal: Literal["point", "comma"] | None = None,
        date_order: Literal["dmy", "mdy", "ymd"] | None = None,
    ) -> np.ndarray:
        """Compute the probabilities of raw rows.

        Args:
            rows: a dict of columns, a list of dicts, an Arrow table or a data frame. A model of libsvm files
                takes a list of {index: value} dicts, or a sparse matrix.
            decimal: the decimal mark of numbers that are given as text.
            date_order: that of dates such as 01/02/2024, if it is not the training's.

        Returns:
            Float64 [rows] for the second of two classes, or else [rows, classes].

        Raises:
            ValueError: a column is missing, or a value is bad. The message names both.
        """
        limit_threads_if_forked()
        stream = rows_from_memory(rows, with_date_order(self.model.schema, date_order), decimal)
        return self.join(self.predict_batches(self._watched(stream)))

    def read(
        self,
        dataset: Dataset,
        schema: Schema | None = None,
        *,
        labelled: bool,
        gaps: collections.deque[int] | None = None,
    ) -> Iterator[Rows]:
        """Yield a dataset's rows as the model takes them, and then name the columns of strange ids."""
        unknown = UnknownIds(self.model)
        schema = with_overrides(schema or self.model.schema, dataset.config)
        for rows in dataset.rows(schema, labelled=labelled, gaps=gaps):
            unknown.add(rows)
            yield rows
        for message in unknown.strange_columns().values():
            logger.warning(message)

    def evaluate(self, stream: Iterable[Rows]) -> Metrics:
        """Return the task's metrics on labelled rows from `read`, and the model's bytes."""
        limit_threads_if_forked()
        batches = to_device(in_batches(stream, self._task.batch_size), self.model.device)
        with torch.autocast(self.model.device.type, enabled=False):
            metrics = self._task.measure(score(self.model, batches))
        return metrics | {name: getattr(self.model, name) for name in ("embedding_bytes", "model_bytes")}

    def __repr__(self) -> str:
        model = self.model
        return f"Predictor({model.architecture.network}, {len(self.classes)} classes, on {model.device})"


def load_predictor(folder: str | os.PathLike[str], device: torch.device | str) -> Predictor:
    place = torch.device(device)
    if place.type == "cuda" and (place.index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no {place}: this machine shows {torch.cuda.device_count()} GPUs")
    limit_threads_if_forked()
    return Predictor(load_model(as_path(folder), place).requires_grad_(False))
