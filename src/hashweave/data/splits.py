"""From datasets to cached training and validation rows, of which each rank has its share."""

import contextlib
import dataclasses
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from hashweave.data.cache import RowCache, row_cache
from hashweave.data.dataset import Dataset
from hashweave.data.holdout import MAX_VALIDATION_ROWS, hold_out, last_row_marks, rows_up_to
from hashweave.data.rows import Rows
from hashweave.data.schema import Schema
from hashweave.data.sharding import GatheredRows, InputOrder, even_out
from hashweave.data.targets import Targets, known_labels
from hashweave.data.values.labels import (
    MAX_CLASSES,
    GatheredLabels,
    Labels,
    if_amounts,
    refuse_amounts,
    require_two_classes,
)
from hashweave.distributed import Ranks
from hashweave.errors import InputError, setting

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


@dataclasses.dataclass(frozen=True)
class DataSplits:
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
    kept_share: float = dataclasses.field(
        default=1.0, kw_only=True
    )  # of the rows, where negatives are sampled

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
    cache: RowCache, dataset: Dataset, labels: Sequence[Labels], on_rows: _OnRows, *, validates: bool = False
) -> InputOrder:
    counts = {}
    weightless = 0
    targets = Targets(cache.schema, labels, reads_time=not validates)
    for place, rows in dataset.chunks(cache.schema, targets, needs_weights=not validates):
        kept = rows if cache.schema.weight is None else rows[rows.records["weight"] > 0]
        if cache.schema.other_targets:
            kept = kept[~np.isnan(kept.records["targets"]).all(1)]
        cache.append(kept)
        counts[place] = len(kept)
        weightless += len(rows) - len(kept)
        on_rows(len(rows))
        if validates and cache.count > MAX_VALIDATION_ROWS:
            break
    weightless = int(dataset.ranks.sum(weightless))
    if weightless:
        logger.info(
            f"left out {weightless:,} rows of weight 0{' or no target' * bool(cache.schema.other_targets)}"
        )
    dataset.finish()
    order = InputOrder(counts, dataset.ranks)
    if validates and order.total > MAX_VALIDATION_ROWS:
        logger.info(f"validating on the first {MAX_VALIDATION_ROWS:,} rows of {setting('valid')} alone")
        cache.keep([], order.local_rows_before(MAX_VALIDATION_ROWS))
    return order


def _relabelled(rows: Rows, numbers: Sequence[np.ndarray]) -> Rows:
    """Give each target's classes their final numbers."""
    if len(numbers) == 1:
        rows.records["label"] = numbers[0][rows.records["label"]]
    for column, final in zip(rows.records["targets"].T, numbers, strict=False):
        is_filled = ~np.isnan(column)
        column[is_filled] = final[column[is_filled].astype(np.int64)]
    return rows


def class_weights_by_target(stream: Iterable[Rows], targets: int, *, weighted: bool) -> np.ndarray:
    """Return [targets, MAX_CLASSES + 2]: the count or the weight of each target's classes."""
    totals = np.zeros((targets, MAX_CLASSES + 2))
    for rows in stream:
        for total, column in zip(totals, rows.records["targets"].T, strict=True):
            is_filled = ~np.isnan(column)
            weights = rows.records["weight"][is_filled] if weighted else None
            total += np.bincount(column[is_filled].astype(np.int64), weights, len(total))
    return totals


def _class_counts(cache: RowCache) -> Sequence[np.ndarray]:
    if cache.schema.has_one_class:
        return [cache.class_counts]
    return list(
        class_weights_by_target(cache.in_order(), len(cache.schema.targets), weighted=False).astype(int)
    )


def _refuse_both_negatives(labels: Sequence[Labels], ranks: Ranks) -> None:
    for each in labels:
        each.refuse_both_negatives(ranks)


def _fill_and_find_classes(cache: RowCache, dataset: Dataset, on_rows: _OnRows) -> tuple[InputOrder, Schema]:
    ranks = dataset.ranks
    names = cache.schema.targets
    labels = [GatheredLabels(name, may_be_blank=len(names) > 1) for name in names]
    order = _fill(cache, dataset, labels, on_rows)
    settled = [each.settled(counts, ranks) for each, counts in zip(labels, _class_counts(cache), strict=True)]
    schema = cache.schema.with_classes([classes for classes, _ in settled])
    numbers = [final for _, final in settled if final is not None]
    if "task" not in dataset.config.given():
        remedy = f"name them with {setting('classes')}, or on the command line name the task, classify"
        for head in schema.heads:
            refuse_amounts(head.label, head.classes, may_fill_a_range=schema.sparse, remedy=remedy)
    if len(numbers) < len(names):
        logger.info("some labels are too rare to be classes, so the input is read again")
        cache.keep([])
        known = known_labels(schema, f"It is too rare to be a class, unless {setting('classes')} names it")
        order = _fill(cache, dataset, known, on_rows)
        _refuse_both_negatives(known, ranks)
    elif any((final != np.arange(len(final))).any() for final in numbers):
        cache.keep(_relabelled(rows, numbers) for rows in cache.in_order())
    count = max(len(head.classes) for head in schema.heads)
    if count > max(2, order.total / 5):
        logger.warning(f"{count:,} classes in {order.total:,} rows: is the label an id? {if_amounts()}")
    if schema.other_targets:
        for head, counts in zip(schema.heads, _class_counts(cache), strict=True):
            require_two_classes(f"rows with a label in {head.label!r}", ranks.sum(counts), head.classes)
    return order, schema


def _require_rows(what: str, cache: RowCache, schema: Schema, ranks: Ranks, hint: str) -> None:
    """Raise unless there are rows, and two classes among those of a single label."""
    if schema.has_one_class:
        cache.resize_class_counts(schema.class_count)
        require_two_classes(what, ranks.sum(cache.class_counts), schema.classes, hint)
    elif not ranks.sum(cache.count):
        raise InputError(f"there are no {what}. {hint}".strip())


def _sample_negatives(cache: RowCache, schema: Schema, rate: float, ranks: Ranks) -> None:
    """Keep that share of the negative rows. They weigh for those left out, which keeps the calibration."""
    if not schema.has_one_class or schema.class_count > 2:
        raise InputError(f"{setting('negative_rate')} needs one label, of two classes")
    counts = ranks.sum(cache.class_counts)
    negative = int(counts.argmax()) if schema.classes else 0  # names such as click and skip do not tell
    generator = np.random.default_rng(ranks.rank)
    draws = ((rows, generator.random(len(rows))) for rows in cache.in_order())
    cache.keep(rows[(rows.records["label"] != negative) | (draw < rate)] for rows, draw in draws)
    before = int(counts[negative])
    after = int(ranks.sum(cache.class_counts)[negative])
    rows_of_it = f"{before:,} rows of class {schema.class_names[negative]!r}"
    if not after:
        raise InputError(f"{setting('negative_rate', rate)} keeps none of the {rows_of_it}")

    def reweighted(rows: Rows) -> Rows:
        rows.records["weight"][rows.records["label"] == negative] *= before / after
        return rows

    cache.keep(map(reweighted, cache.in_order()))
    cache.is_weighted = True
    logger.info(f"{after:,} of the {rows_of_it} are kept, and weigh for them all")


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
            order, schema = _fill_and_find_classes(training, dataset, on_rows)
        labels = known_labels(schema)
        if valid is not None:  # early, as it is quick to fail
            _fill(validation, valid, labels, on_rows, validates=True)
        if not find_classes:
            order = _fill(training, dataset, labels, on_rows)
        _refuse_both_negatives(labels, ranks)
        hint = f"To learn from interactions alone, use {setting('task', 'recommend')}"
        _require_rows("training rows", training, schema, ranks, hint * bool(order.total))
        if order.total == 1 and valid is None:
            raise InputError("the input is one sample, and a training needs more rows")
        record: dict[str, object] = {
            "input_checksum": _checksum(training, ranks) + _checksum(validation, ranks),
            "last_rows": last_row_marks(training, order),
            "skipped_rows": dataset.skipped + (valid.skipped if valid else 0),
        }
        origin = f"from {setting('valid')}"
        if valid is None:
            learned = rows_up_to(learned_up_to, training, order) if learned_up_to else 0
            options = {"as_released": as_released, "is_timed": dataset.config.time is not None}
            origin = hold_out(training, validation, order, learned=learned, **options)
        hint = f"Give more rows, or name others with {setting('valid')}."
        _require_rows("validation rows", validation, schema, ranks, hint)
        unsampled = int(ranks.sum(training.count))
        if (dataset.config.negative_rate or 1) < 1:
            _sample_negatives(training, schema, dataset.config.negative_rate or 1, ranks)
        even_out(training, ranks)
        even_out(validation, ranks)
        rows, entries, held_out = ranks.sum([training.count, training.entry_count, validation.count]).tolist()
        for line in schema.describe_classes().splitlines():
            logger.info(line)
        logger.info(f"{rows:,} training rows; {held_out:,} validation rows, {origin}")
        record |= {"rows": rows, "validation_checksum": _checksum(validation, ranks), "ranks": ranks.size}
        weights = ranks.sum(training.class_weights())
        yield DataSplits(
            schema,
            training,
            validation,
            ranks,
            rows,
            entries,
            weights,
            valid is None,
            record,
            kept_share=rows / unsampled,
        )
