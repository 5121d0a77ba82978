"""From datasets to cached training and validation rows, of which each rank has its share."""

import contextlib
import dataclasses
import logging
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from hashweave.data.cache import RowCache, row_cache
from hashweave.data.dataset import Dataset
from hashweave.data.holdout import MAX_VALIDATION_ROWS, hold_out, last_row_marks, rows_up_to
from hashweave.data.rows import Rows
from hashweave.data.schema import Schema
from hashweave.data.sharding import GatheredRows, InputOrder, even_out
from hashweave.data.values.labels import GatheredLabels, Labels, require_two_classes
from hashweave.distributed import Ranks
from hashweave.errors import setting

logger = logging.getLogger(__name__)

_OnRows = Callable[[int], None]


class DatasetStats(NamedTuple):
    """What a model is built from: the rows of all ranks, and what is known of them."""

    schema: Schema
    training: GatheredRows
    validation: GatheredRows
    all_rows: GatheredRows  # that the model will learn, the held-out ones too
    class_weights: np.ndarray
    device: torch.device  # on which to count


class DataSplits(NamedTuple):
    """The caches hold this rank's rows. All else is of all ranks."""

    schema: Schema
    training: RowCache
    validation: RowCache
    ranks: Ranks
    rows: int  # for training, as are the next two
    entries: int
    class_weights: np.ndarray
    is_held_out: bool  # whether the validation rows were part of the input, and are still to be learned
    record: dict[str, object]  # what a model folder notes of them

    @property
    def mean_weight(self) -> float:
        return float(self.class_weights.sum()) / self.rows

    def stats(self, device: torch.device) -> DatasetStats:
        caches = [self.training, self.validation]
        parts = ([0], [1], [0, 1] if self.is_held_out else [0])
        training, validation, all_rows = (GatheredRows(caches, each, self.ranks) for each in parts)
        return DatasetStats(self.schema, training, validation, all_rows, self.class_weights, device)

    def crc_fingerprint(self) -> list[str]:
        """Return the count and the CRC-32 of each rank's rows, by which checkpoint format 1 knows them."""
        words = []
        for cache in (self.training, self.validation):
            records = entries = 0
            for rows in cache.in_order():
                records = zlib.crc32(rows.records.view(np.uint8).data, records)
                entries = zlib.crc32(rows.entries.view(np.uint8).data, entries)
            words.append(f"{cache.count}-{records:08x}{entries:08x}")
        return self.ranks.all_gather_object(" ".join(words))


def _checksum(cache: RowCache, ranks: Ranks) -> str:
    """Tell these rows from any others, on any count of ranks."""
    return f"{sum(ranks.all_gather_object(cache.checksum)) % 2**64:016x}"


def _fill(
    cache: RowCache, dataset: Dataset, labels: Labels, on_rows: _OnRows, *, validates: bool = False
) -> InputOrder:
    counts = {}
    weightless = 0
    for place, rows in dataset.chunks(cache.schema, labels, needs_weights=not validates):
        kept = rows if cache.schema.weight is None else rows[rows.records["weight"] > 0]
        cache.append(kept)
        counts[place] = len(kept)
        weightless += len(rows) - len(kept)
        on_rows(len(rows))
        if validates and cache.count > MAX_VALIDATION_ROWS:
            break
    weightless = int(dataset.ranks.sum(weightless))
    if weightless:
        logger.info(f"left out {weightless:,} rows of weight 0")
    dataset.finish()
    order = InputOrder(counts, dataset.ranks)
    if validates and order.total > MAX_VALIDATION_ROWS:
        logger.info(f"validating on the first {MAX_VALIDATION_ROWS:,} rows of {setting('valid')} alone")
        cache.keep([], order.local_rows_before(MAX_VALIDATION_ROWS))
    return order


def _relabelled(rows: Rows, numbers: np.ndarray) -> Rows:
    rows.records["label"] = numbers[rows.records["label"]]
    return rows


def _fill_and_find_classes(
    cache: RowCache, dataset: Dataset, on_rows: _OnRows
) -> tuple[InputOrder, tuple[str, ...]]:
    labels = GatheredLabels(cache.schema.label)
    order = _fill(cache, dataset, labels, on_rows)
    classes, numbers = labels.settled(cache.class_counts, dataset.ranks)
    if numbers is None:
        logger.info("some labels are too rare to be classes, so the input is read again")
        cache.keep([])
        hint = f"It is too rare to be a class, unless {setting('classes')} names it"
        known = Labels(cache.schema.label, classes, hint)
        order = _fill(cache, dataset, known, on_rows)
        known.refuse_both_negatives(dataset.ranks)
    elif (numbers != np.arange(len(numbers))).any():
        cache.keep(_relabelled(rows, numbers) for rows in cache.in_order())
    if len(classes) > max(2, order.total / 5):
        logger.warning(f"{len(classes):,} classes in {order.total:,} rows: is the label an amount or an id?")
    return order, classes


def _require_two_classes(what: str, cache: RowCache, schema: Schema, ranks: Ranks, hint: str = "") -> None:
    cache.resize_class_counts(schema.class_count)
    require_two_classes(what, ranks.sum(cache.class_counts), schema.classes, hint)


@contextlib.contextmanager
def load_splits(
    dataset: Dataset,
    valid: Dataset | None,
    schema: Schema,
    on_rows: _OnRows,
    *,
    find_classes: bool,
    learned_up_to: str | None = None,
    as_released: bool = False,
) -> Iterator[DataSplits]:
    """Read the datasets into caches. Without `valid`, a tenth of the rows is held out.

    Args:
        find_classes: whether the labels tell the classes, or else the schema has them.
        on_rows: is told how many more rows have been read.
        learned_up_to: the marks of the last rows that an earlier model has learned.
        as_released: splits the rows as for a checkpoint of format 1.
    """
    ranks = dataset.ranks
    with row_cache(schema) as training, row_cache(schema) as validation:
        if find_classes:
            order, classes = _fill_and_find_classes(training, dataset, on_rows)
            schema = dataclasses.replace(schema, classes=classes)
        labels = Labels(schema.label, schema.classes)
        if valid is not None:  # early, as it is quick to fail
            _fill(validation, valid, labels, on_rows, validates=True)
        if not find_classes:
            order = _fill(training, dataset, labels, on_rows)
        labels.refuse_both_negatives(ranks)
        _require_two_classes("training rows", training, schema, ranks)
        record: dict[str, object] = {
            "input_checksum": _checksum(training, ranks) + _checksum(validation, ranks),
            "last_rows": last_row_marks(training, order),
            "skipped_rows": dataset.skipped + (valid.skipped if valid else 0),
        }
        origin = f"from {setting('valid')}"
        if valid is None:
            learned = rows_up_to(learned_up_to, training, order) if learned_up_to else 0
            origin = hold_out(training, validation, order, learned=learned, as_released=as_released)
        hint = f"Give more rows, or name others with {setting('valid')}."
        _require_two_classes("validation rows", validation, schema, ranks, hint)
        even_out(training, ranks)
        even_out(validation, ranks)
        rows, entries, held_out = ranks.sum([training.count, training.entry_count, validation.count]).tolist()
        if schema.classes:
            logger.info(schema.describe_classes())
        logger.info(f"{rows:,} training rows; {held_out:,} validation rows, {origin}")
        record |= {"rows": rows, "validation_checksum": _checksum(validation, ranks), "ranks": ranks.size}
        weights = ranks.sum(training.class_weights())
        yield DataSplits(schema, training, validation, ranks, rows, entries, weights, valid is None, record)
