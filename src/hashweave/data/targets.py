"""What a labelled row has beside its features: classes or amounts, and any time or group."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hashweave.data.chunks import Chunk
from hashweave.data.convert import LARGEST, ids_of, numbers_of, seconds_of
from hashweave.data.schema import Schema
from hashweave.data.values.labels import BLANK, Labels
from hashweave.data.values.numbers import Mark
from hashweave.errors import setting

LOG_LINKED = ("poisson", "tweedie")
_MIN_TOTAL = 4  # times the largest term


def known_labels(schema: Schema, hint: str = "") -> list[Labels]:
    """Return a reader for each target whose classes the schema has."""
    heads = () if schema.loss else schema.heads
    return [Labels(head.label, head.classes, hint, may_be_blank=len(heads) > 1) for head in heads]


def times_of(chunk: Chunk, schema: Schema, mark: Mark) -> np.ndarray:
    """Read the column of times, where that is no feature."""
    name = str(schema.time)
    if schema.time_order is None:
        return numbers_of(chunk, name, mark)
    return seconds_of(chunk, name, schema.time_order, ())


def _ends_in_a_total(amounts: np.ndarray) -> bool:
    """A sum that is no larger than some of its terms could be chance, and would do little harm."""
    terms = amounts[:-1][np.isfinite(amounts[:-1])]
    if not len(terms) or not abs(amounts[-1]) > _MIN_TOTAL * np.abs(terms).max():
        return False
    return math.isclose(amounts[-1], terms.sum(), rel_tol=1e-4)


def _amounts(chunk: Chunk, name: str, schema: Schema, mark: Mark) -> np.ndarray:
    amounts = numbers_of(chunk, name, mark, f". To predict a class, use {setting('task', 'classify')}")
    if not schema.other_targets:
        chunk.reject(name, np.isnan(amounts), "but the one target of a row cannot be blank")
    chunk.reject(name, np.abs(amounts) > LARGEST, f"but an amount must lie within {LARGEST:.2g} of 0")
    if schema.loss in LOG_LINKED:
        chunk.reject(name, amounts < 0, f"but {setting('loss', schema.loss)} needs amounts of 0 or more")
    if _ends_in_a_total(amounts):
        is_last = np.arange(len(amounts)) == len(amounts) - 1
        chunk.reject(name, is_last, "which is the sum of all above it, as in a spreadsheet's row of totals")
    return amounts


class Targets:
    """Reads them into records. `columns` are those that it needs."""

    def __init__(self, schema: Schema, labels: Sequence[Labels], *, reads_time: bool = False) -> None:
        self._schema = schema
        self._labels = labels
        self._reads_time = reads_time and schema.has_time_aside
        others = (schema.time if self._reads_time else None, schema.group)
        self.columns = [*schema.targets, *(name for name in others if name is not None)]

    def _class_numbers(self, records: np.ndarray) -> Any:
        return [records["label"]] if self._schema.has_one_class else records["targets"].T[: len(self._labels)]

    def _mark_blanks(self, records: np.ndarray) -> None:
        if len(self._labels) > 1:
            records["targets"][records["targets"] == BLANK] = np.nan

    def fill(self, chunk: Chunk, records: np.ndarray, mark: Mark) -> Any:
        """Do what any thread can. Unless the result is None, `finish` must get it."""
        schema = self._schema
        for index, name in enumerate(schema.targets if schema.loss else ()):
            records["targets"][:, index] = _amounts(chunk, name, schema, mark)
        if self._reads_time:
            records["time"][:, 0] = times_of(chunk, schema, mark)
        if schema.group is not None:
            records["group"][:, 0] = ids_of(chunk, schema.group, schema)
        pairs = zip(self._labels, self._class_numbers(records), strict=True)
        new = [labels.fill_known(chunk, numbers) for labels, numbers in pairs]
        self._mark_blanks(records)
        return new if any(new) else None

    def finish(self, chunk: Chunk, records: np.ndarray, new: Any) -> None:
        """Number the labels that were new. Chunks must come in their order."""
        for labels, texts, numbers in zip(self._labels, new, self._class_numbers(records), strict=True):
            if texts:
                labels.fill_new(chunk, texts, numbers)
        self._mark_blanks(records)
