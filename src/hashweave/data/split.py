"""Holds validation rows out of the training rows."""

import functools
import re
from collections.abc import Iterator

import numpy as np

from hashweave.data.ahead import run_ahead
from hashweave.data.cache import RowCache
from hashweave.data.rows import Rows
from hashweave.data.shares import Order
from hashweave.ranks import Ranks

MOST_VALIDATION_ROWS = 1_000_000
_VALIDATION_SHARE = 10  # one row in this many
# In a log that is in time order, these too come in runs and never return.
_PASSING = re.compile(
    r"date|time|day|hour|week|month|year|session|visit|request|query|search|order|invoice|impression"
)


def _labels_are_unlike(last: np.ndarray, whole: np.ndarray) -> bool:
    """By counts of each class: whether the odds of one are off threefold, beyond chance."""
    size, rates = last.sum(), whole / whole.sum()
    if np.count_nonzero(last) < 2 or ((last == whole) & (whole > 0)).any():
        return True
    odds, usual = last / (size - last), rates / (1 - rates)
    is_chance = np.abs(last - size * rates) <= 4 * np.sqrt(size * rates * (1 - rates))
    return bool((~is_chance & ((odds > 3 * usual) | (3 * odds < usual))).any())


def _tally(rows: Rows, classes: int) -> np.ndarray:
    ids = rows.records["ids"]
    return np.append(np.bincount(rows.records["label"], minlength=classes), (ids[1:] == ids[:-1]).sum(0))


def _survey(training: RowCache, start: int) -> list[np.ndarray]:
    """From `start` on: the rows of each class, and for each column those that repeat the id above."""
    classes = len(training.class_counts)
    tallies = run_ahead(functools.partial(_tally, rows, classes) for rows in training.in_order(start))
    return np.split(sum(tallies, np.zeros(classes + len(training.schema.categorical), np.int64)), [classes])


def _sorting_column(training: RowCache, start: int, has_runs: np.ndarray, ranks: Ranks) -> str | None:
    """A column whose ids come in runs, and in the last rows are nearly all new."""
    names = training.schema.categorical
    for index in np.flatnonzero(has_runs):
        if _PASSING.search(names[index].casefold()):
            continue
        own = [np.unique(rows.records["ids"][:, index]) for rows in training.in_order(start)]
        ids = np.unique(np.concatenate(ranks.arrays(np.concatenate([np.empty(0, np.int64), *own]))))
        is_old, left = np.zeros(len(ids), np.int32), start
        for rows in training.in_order():
            if left <= 0 or len(ids) <= 1 or is_old.sum() > 1:
                break
            earlier, left = np.unique(rows.records["ids"][:left, index]), left - len(rows)
            is_old |= np.isin(ids, earlier, assume_unique=True)
        if np.count_nonzero(ranks.sum(is_old)) <= 1 < len(ids):  # one run may cross into the last rows
            return names[index]
    return None


def _hold_out_evenly(training: RowCache, validation: RowCache, size: int, ranks: Ranks) -> None:
    """Takes the same share of each class, at even steps through it."""
    by_rank = np.array(ranks.arrays(training.class_counts))
    totals, seen = by_rank.sum(0), by_rank[: ranks.rank].sum(0)
    quotas = np.minimum(np.maximum(1, size * totals // totals.sum()), totals - 1)

    def kept() -> Iterator[Rows]:
        for rows in training.in_order():
            labels = rows.records["label"]
            order, counts = np.argsort(labels, kind="stable"), np.bincount(labels, minlength=len(totals))
            places = np.empty(len(rows), np.int64)  # of each row in its class
            places[order] = np.arange(len(rows)) + (seen + counts - counts.cumsum())[labels[order]]
            seen[:] += counts
            held = (places + 1) * quotas[labels] // totals[labels] > places * quotas[labels] // totals[labels]
            validation.append(rows[held])
            yield rows[~held]

    training.keep(kept())


def hold_out(training: RowCache, validation: RowCache, order: Order, ranks: Ranks) -> str:
    """Moves a tenth of the rows, which must hold two classes or more, to `validation`. Says which it took."""
    size = min(max(1, order.total // _VALIDATION_SHARE), MOST_VALIDATION_ROWS)
    start = order.own_rows_before(order.total - size)
    last, repeats = _survey(training, start)
    if _labels_are_unlike(*ranks.sum([last, training.class_counts])):
        reason = "the labels of its last rows are unlike the rest"
    elif column := _sorting_column(training, start, ranks.sum(repeats) > size / 3, ranks):
        reason = f"it is sorted by {column!r}"
    else:
        # Logs are in time order, so their last rows are the most like what the model will meet.
        for rows in training.in_order(start):
            validation.append(rows)
        training.keep([], start)
        return "the last of the input"
    _hold_out_evenly(training, validation, size, ranks)
    return f"spread through the input, since {reason}"
