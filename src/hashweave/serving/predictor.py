"""A saved model, for use inside a program."""

import collections
import dataclasses
import itertools
import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch

from hashweave.data.dataset import Dataset
from hashweave.data.inference.overrides import with_overrides
from hashweave.data.kept import KeptColumns
from hashweave.data.loader import to_device
from hashweave.data.names import NameIndex, fold, some
from hashweave.data.rows import Reservoir, Rows, in_batches
from hashweave.data.schema import Schema
from hashweave.data.values.ids import BLANK_ID
from hashweave.errors import InputError, setting
from hashweave.forks import limit_threads_if_forked
from hashweave.io import model_folder
from hashweave.models.base import Model
from hashweave.models.retrieval.towers import TwoTowers
from hashweave.models.unknown_ids import MIN_IDS, UnknownIds
from hashweave.paths import as_path
from hashweave.serving.broadcasting import Broadcaster
from hashweave.serving.encoder import RowEncoder
from hashweave.serving.few_rows import FewRows
from hashweave.serving.retriever import Retriever
from hashweave.tasks import row_task_for
from hashweave.tasks.base import Metrics, Scored, require_finite, score
from hashweave.tasks.importance import permutation_importances

logger = logging.getLogger(__name__)

_ROWS_FOR_UNKNOWN_IDS = 64  # of each piece. 200 would add a tenth to the time of such a call
_ROWS_FOR_IMPORTANCE = 2**15


class Predictor:
    """What `hashweave.load` returns for a classifier or a regressor. Any number of threads may share one."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.task = row_task_for(model.schema)
        self.broadcaster = Broadcaster(model.schema)
        self._encoder = RowEncoder(model.schema)
        self._few_rows = FewRows(model) if model.device.type == "cpu" else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the model as its folder would."""
        return _unpickled, (*model_folder.serialize(self.model), self.model.device)

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns that `predict` needs."""
        return () if self.model.schema.sparse else self.model.schema.features

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes, in the order of the probabilities. Of two, the probability is the second's.

        A model of amounts or of several targets has none.
        """
        return self.model.schema.class_names if self.model.schema.has_one_class else ()

    @property
    def outputs(self) -> tuple[str, ...]:
        """The name of each column of the result: a target's, or `target=class`."""
        return tuple(self.task.output_names)

    def predict_batches(self, stream: Iterable[Rows]) -> Iterator[np.ndarray]:
        """Yield the predictions of rows from `read`."""
        limit_threads_if_forked()
        device = self.model.device
        for rows in in_batches(stream, self.task.batch_size):
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                logits = self.model(*rows.inputs(device)).cpu()
            require_finite(np.isfinite(logits.numpy()).all())
            yield self.task.link(logits).numpy()

    def join(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.empty((0, self.task.outputs) if self.task.outputs > 1 else 0), *batches])

    def _watched(self, stream: Iterator[Rows], repeated: set[str]) -> Iterator[Rows]:
        """At their end, warn of each column in which far more ids are unknown than were in validation."""
        unknown = None
        for rows in stream:
            if len(rows) >= MIN_IDS:
                unknown = unknown or UnknownIds(self.model)
                unknown.add(rows, _ROWS_FOR_UNKNOWN_IDS)
            yield rows
        for name in unknown.strange_columns() if unknown else ():
            if fold(name) in repeated:  # one new user is no sign of anything
                continue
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
        """Compute the probabilities or the amounts of raw rows.

        Args:
            rows: a dict that is one row, a list of such dicts, a dict of columns, an Arrow table or a data
                frame. Beside columns, a scalar is repeated for every row, and so is a list inside a list
                of its own. A model of libsvm files takes {index: value} dicts, or a sparse matrix.
            decimal: the decimal mark of numbers that are given as text.
            date_order: that of dates such as 01/02/2024, if it is not the training's.

        Returns:
            Float64 [rows] for an amount or for the second of two classes, or else [rows, outputs].

        Raises:
            ValueError: a column is missing, or a value is bad. The message names both.
        """
        limit_threads_if_forked()
        rows, repeated = self.broadcaster.as_rows(rows)
        stream = self._encoder.encode(rows, decimal, date_order)
        first = list(itertools.islice(stream, 2))
        predictions = self._few_rows.predict(first[0]) if self._few_rows and len(first) == 1 else None
        if predictions is not None:
            return predictions
        return self.join(self.predict_batches(self._watched(itertools.chain(first, stream), repeated)))

    def read(
        self,
        dataset: Dataset,
        schema: Schema | None = None,
        *,
        labelled: bool,
        gaps: collections.deque[int] | None = None,
        kept: KeptColumns | None = None,
        group: str | None = None,
    ) -> Iterator[Rows]:
        """Yield a dataset's rows as the model takes them, and then name the columns of strange ids."""
        unknown = UnknownIds(self.model)
        schema = with_overrides(schema or self.model.schema, dataset.config)
        if group is not None and schema.sparse:
            raise InputError(f"{setting('group')} needs named columns, and the model reads sparse rows")
        if group is not None:
            schema = dataclasses.replace(
                schema, group=(NameIndex(schema.features).matches(group) or [group])[0]
            )
        for rows in dataset.rows(schema, labelled=labelled, gaps=gaps, kept=kept):
            unknown.add(rows)
            yield rows
        for message in unknown.strange_columns().values():
            logger.warning(message)

    def _in_groups(self, scores: list[Scored], groups: list[np.ndarray]) -> Metrics:
        """A row whose group is blank is in none."""
        scored = Scored(*map(torch.cat, zip(*scores, strict=True)))
        ids = torch.from_numpy(np.concatenate(groups))
        counts = (scored.weights > 0) & (ids != int(BLANK_ID))
        return self.task.measure_in_groups(Scored(*(part[counts] for part in scored)), ids[counts])

    def evaluate(self, stream: Iterable[Rows], *, importance: bool = False) -> Metrics:
        """Return the task's metrics on labelled rows from `read`, and the model's bytes.

        Rows that were read with a group are also ranked within those, for which all scores are held.
        """
        limit_threads_if_forked()
        model = self.model
        if importance and model.schema.sparse:
            raise InputError(f"{setting('importance')} needs named columns, and the model reads sparse rows")
        groups: list[np.ndarray] = []
        scores: list[Scored] = []
        sample = Reservoir(_ROWS_FOR_IMPORTANCE)

        def noted() -> Iterator[Rows]:
            for rows in in_batches(stream, self.task.batch_size):
                groups.extend(rows.records["group"].T.copy())
                if importance:
                    sample.add(rows[rows.records["weight"] > 0])
                yield rows

        def kept() -> Iterator[Scored]:
            for scored in score(model, to_device(noted(), model.device)):
                if groups:
                    scores.append(Scored(*(part.to("cpu", copy=True) for part in scored)))
                yield scored

        with torch.autocast(model.device.type, enabled=False):
            metrics = self.task.measure(kept())
            metrics |= self._in_groups(scores, groups) if groups else {}
            metrics |= {name: getattr(model, name) for name in ("embedding_bytes", "model_bytes")}
            return metrics | (
                {"importance": permutation_importances(model, sample.rows())} if importance else {}
            )

    def __repr__(self) -> str:
        model = self.model
        predicts = f"{len(self.classes)} classes" if self.classes else some(model.schema.targets)
        return f"Predictor({model.architecture.network}, {predicts}, on {model.device})"


def _unpickled(description: dict[str, Any], contents: dict[str, bytes], device: torch.device) -> Predictor:
    tensors = safetensors.torch.load(contents["weights"])
    return Predictor(model_folder.frozen_model(description, tensors).to(device))


def load_predictor(folder: str | os.PathLike[str], device: torch.device | str) -> Predictor | Retriever:
    place = torch.device(device)
    if place.type == "cuda" and (place.index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no {place}: this machine shows {torch.cuda.device_count()} GPUs")
    limit_threads_if_forked()
    model = model_folder.load_frozen_model(as_path(folder), place)
    return Retriever(model) if isinstance(model, TwoTowers) else Predictor(model)
