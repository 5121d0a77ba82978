"""From opened files to cached training and validation rows, of which each rank has its share."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from hashweave.data.batch import Batch
from hashweave.data.cache import Chained, RowCache, RowSource, row_cache
from hashweave.data.feed import pass_over
from hashweave.data.reader import Reader
from hashweave.data.row_hashes import last_rows, rows_up_to
from hashweave.data.rows import Rows
from hashweave.data.schema import Schema
from hashweave.data.shares import Order, Place, even_out
from hashweave.data.split import MOST_VALIDATION_ROWS, hold_out
from hashweave.data.values.labels import GatheredLabels, Labels
from hashweave.errors import InputError
from hashweave.ranks import Ranks
from hashweave.training.metrics import require_two_classes
from hashweave.training.source import Opened
from hashweave.training.watcher import Watcher

_OTHER_CLASSES = "For other classes, train anew with --model linear"


class Data(NamedTuple):
    """The rows are this rank's, and the sums are over all ranks."""

    schema: Schema
    training: RowCache
    validation: RowCache
    ranks: Ranks
    rows: int  # for training, as are the next two
    entries: int
    class_weights: np.ndarray
    skipped: int
    fingerprint: list[str]  # of each rank's rows
    is_split: bool = (
        False  # whether the validation rows were held out of the input, and are still to be learned
    )
    input_fingerprint: Sequence[str] = ()  # the same, before the split
    last_rows: str | None = None

    @property
    def mean_weight(self) -> float:
        return float(self.class_weights.sum()) / self.rows

    def survey(self, device: torch.device, sources: Sequence[RowSource] = ()) -> "Survey":
        """`sources` are the training and the validation rows of all ranks, where there are several."""
        training, validation = sources or (self.training, self.validation)
        return Survey(
            self.schema, training, validation if self.is_split else None, self.class_weights, device
        )


class Survey(NamedTuple):
    """What a model is built from: the rows of all ranks."""

    schema: Schema
    training: RowSource
    held_out: RowSource | None
    class_weights: np.ndarray
    device: torch.device

    @property
    def all_rows(self) -> RowSource:
        """All that the model will learn."""
        return self.training if self.held_out is None else Chained(self.training, self.held_out)

    def batches(self) -> Iterator[Batch]:
        return pass_over(self.training, self.device)


class _Filled(NamedTuple):
    order: Order
    skipped: int


def _fill(
    cache: RowCache,
    reader: Reader,
    pieces: Iterable[tuple[Place, Rows]],
    watcher: Watcher,
    most: int | None = None,
) -> _Filled:
    counts, weightless = {}, 0
    for place, rows in pieces:
        kept = rows if cache.schema.weight is None else rows[rows.records["weight"] > 0]
        cache.append(kept)
        counts[place] = len(kept)
        weightless += len(rows) - counts[place]
        watcher.advance(len(rows))
        if most is not None and cache.count > most:
            break
    if weightless := int(reader.ranks.sum(weightless)):
        watcher.note(f"left out {weightless:,} rows of weight 0")
    return _Filled(Order(counts, reader.ranks), reader.finish())


def _fill_validation(opened: Opened, labels: Labels, cache: RowCache, watcher: Watcher) -> int:
    if not opened.validation:
        return 0
    pieces = opened.reader.pieces(opened.validation, opened.schema, labels)
    order, skipped = _fill(cache, opened.reader, pieces, watcher, MOST_VALIDATION_ROWS)
    if order.total > MOST_VALIDATION_ROWS:
        watcher.note(f"validating on the first {MOST_VALIDATION_ROWS:,} rows of --valid alone")
        cache.keep([], order.own_rows_before(MOST_VALIDATION_ROWS))
    return skipped


def _fill_training(opened: Opened, labels: Labels, cache: RowCache, watcher: Watcher) -> _Filled:
    pieces = opened.reader.pieces(opened.training, opened.schema, labels, needs_weights=True)
    return _fill(cache, opened.reader, pieces, watcher)


def _renumber(cache: RowCache, numbers: np.ndarray) -> None:
    def renumbered() -> Iterator[Rows]:
        for rows in cache.in_order():
            rows.records["label"] = numbers[rows.records["label"]]
            yield rows

    if (numbers != np.arange(len(numbers))).any():
        cache.keep(renumbered())


def _fill_and_gather_classes(opened: Opened, cache: RowCache, watcher: Watcher) -> tuple[_Filled, Schema]:
    labels = GatheredLabels(opened.schema.label)
    filled = _fill_training(opened, labels, cache, watcher)
    classes, numbers = labels.settled(cache.class_counts, opened.reader.ranks)
    if numbers is None:
        watcher.note("some labels are too rare to be classes, so the input is read again")
        cache.keep([])
        filled = _fill_training(
            opened, Labels(opened.schema.label, classes, "It is too rare to be a class"), cache, watcher
        )
    else:
        _renumber(cache, numbers)
    if len(classes) > max(2, (rows := filled.order.total) / 5):
        watcher.note(f"{len(classes):,} classes in {rows:,} rows: is the label an amount or an id?")
    return filled, dataclasses.replace(opened.schema, classes=classes)


def _require_two_classes(what: str, cache: RowCache, schema: Schema, ranks: Ranks, hint: str = "") -> None:
    cache.widen_class_counts(schema.class_count)
    require_two_classes(what, ranks.sum(cache.class_counts), schema.classes, hint)


def _split(opened: Opened, training: RowCache, validation: RowCache, order: Order) -> str:
    source = opened.source
    ranks = opened.reader.ranks
    learned = rows_up_to(source.learned_up_to, training, order, ranks) if source.learned_up_to else 0
    return hold_out(training, validation, order, ranks, twins=not source.as_released, learned=learned)


@contextlib.contextmanager
def cached(opened: Opened, watcher: Watcher, *, gather_classes: bool = False) -> Iterator[Data]:
    schema, ranks = opened.schema, opened.reader.ranks
    with row_cache(schema) as training, row_cache(schema) as validation:
        watcher.start_stage("reading", None)
        if gather_classes:
            filled, schema = _fill_and_gather_classes(opened, training, watcher)
        labels = Labels(schema.label, schema.classes, "" if schema.classes else _OTHER_CLASSES)
        skipped = _fill_validation(opened, labels, validation, watcher)  # early, as it is quick to fail
        if not gather_classes:
            filled = _fill_training(opened, labels, training, watcher)
        if mixed := labels.files_with_both_negatives(ranks):  # which no one rank has seen
            raise InputError(f"{mixed[0].rpartition(',')[0]} has both 0 and -1 as labels. {_OTHER_CLASSES}")
        _require_two_classes("training rows", training, schema, ranks)
        inputs = ranks.values(f"{training.fingerprint()} {validation.fingerprint()}")
        ending = last_rows(training, filled.order, ranks)
        origin = "from --valid" if opened.validation else _split(opened, training, validation, filled.order)
        _require_two_classes(
            "validation rows", validation, schema, ranks, "Give more rows, or name others with --valid."
        )
        for cache in (training, validation):
            even_out(cache, ranks)
        rows, entries, held_out = ranks.sum([training.count, training.entry_count, validation.count]).tolist()
        if schema.classes:
            watcher.note(schema.describe_classes())
        watcher.note(f"{rows:,} training rows; {held_out:,} validation rows, {origin}")
        fingerprint = ranks.values(f"{training.fingerprint()} {validation.fingerprint()}")
        class_weights, skipped = ranks.sum(training.class_weights()), skipped + filled.skipped
        yield Data(
            schema=schema,
            training=training,
            validation=validation,
            ranks=ranks,
            rows=rows,
            entries=entries,
            class_weights=class_weights,
            skipped=skipped,
            fingerprint=fingerprint,
            is_split=not opened.validation,
            input_fingerprint=inputs,
            last_rows=ending,
        )
