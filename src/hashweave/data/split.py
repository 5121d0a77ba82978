"""Holds validation rows out of the training rows."""

import functools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from hashweave.data.ahead import run_ahead
from hashweave.data.cache import RowCache
from hashweave.data.row_hashes import feature_hashes
from hashweave.data.rows import Rows
from hashweave.data.shares import Order
from hashweave.ranks import Ranks

MOST_VALIDATION_ROWS = 1_000_000
_VALIDATION_SHARE = 10  # one row in this many
_LEAST_NEW_ROWS = 100
# In a log that is in time order, these too come in runs and never return.
_PASSING = re.compile(
    r"date|time|day|hour|week|month|year|session|visit|request|query|search|order|invoice|impression"
)


def _lack_a_class(held: np.ndarray, whole: np.ndarray) -> bool:
    """By counts of each class: whether the held-out rows have only one, or all the rows of one."""
    return bool(np.count_nonzero(held) < 2 or ((held == whole) & (whole > 0)).any())


def _labels_are_unlike(last: np.ndarray, whole: np.ndarray) -> bool:
    """By counts of each class: whether the odds of one are off threefold, beyond chance."""
    size, rates = last.sum(), whole / whole.sum()
    if _lack_a_class(last, whole):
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
    return np.split(sum(tallies, np.zeros(classes + len(training.schema.id_inputs), np.int64)), [classes])


def _sorting_column(training: RowCache, start: int, has_runs: np.ndarray, ranks: Ranks) -> str | None:
    """A column whose ids come in runs, and in the last rows are nearly all new."""
    names = training.schema.categorical
    for index in np.flatnonzero(has_runs[: len(names)]):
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


_Choices = Iterable[tuple[Rows, np.ndarray]]  # all rows in order, and which of them are held out


def _move(choices: _Choices, training: RowCache, validation: RowCache) -> None:
    def kept() -> Iterator[Rows]:
        for rows, is_held in choices:
            validation.append(rows[is_held])
            yield rows[~is_held]

    training.keep(kept())


def _evenly(training: RowCache, size: int, ranks: Ranks) -> _Choices:
    """The same share of each class, at even steps through it."""
    by_rank = np.array(ranks.arrays(training.class_counts))
    totals = by_rank.sum(0)
    seen = by_rank[: ranks.rank].sum(0)
    quotas = np.minimum(np.maximum(1, size * totals // totals.sum()), totals - 1)
    for rows in training.in_order():
        labels = rows.records["label"]
        order = np.argsort(labels, kind="stable")
        counts = np.bincount(labels, minlength=len(totals))
        places = np.empty(len(rows), np.int64)  # of each row in its class
        places[order] = np.arange(len(rows)) + (seen + counts - counts.cumsum())[labels[order]]
        seen += counts
        yield (
            rows,
            (places + 1) * quotas[labels] // totals[labels] > places * quotas[labels] // totals[labels],
        )


class _Latest:
    """The rows of the latest times. Of those that tie, it takes the last."""

    def __init__(self, training: RowCache, size: int, ranks: Ranks) -> None:
        self._training = training
        self._column = training.schema.number_inputs.index(str(training.schema.time))
        top = np.empty(0)
        for rows in training.in_order():
            top = np.append(top, self._times(rows))
            top = np.partition(top, -size)[-size:] if len(top) > 2 * size else top
        top = np.sort(np.concatenate(ranks.arrays(top)))[-size:]
        self._bound = top[0]
        ties = ranks.values(
            sum(int(np.sum(self._times(rows) == self._bound)) for rows in training.in_order())
        )
        self._ties_to_pass = sum(ties[ranks.rank :]) - np.count_nonzero(top == self._bound)

    def _times(self, rows: Rows) -> np.ndarray:
        return np.nan_to_num(rows.records["numbers"][:, self._column], nan=-np.inf)

    def count_earlier(self, start: int) -> int:
        """Of the rows from `start` on, those that are not among the latest."""
        return sum(int(np.sum(self._times(rows) < self._bound)) for rows in self._training.in_order(start))

    def __iter__(self) -> Iterator[tuple[Rows, np.ndarray]]:
        to_pass = self._ties_to_pass
        for rows in self._training.in_order():
            times = self._times(rows)
            ties = times == self._bound
            yield rows, (times > self._bound) | (ties & (ties.cumsum() > to_pass))
            to_pass -= np.count_nonzero(ties)


def _hold_out_twins(training: RowCache, validation: RowCache, ranks: Ranks) -> None:
    """An aggregated log has a weighted row for each label of the same features, and each tells of the others.

    Features that stand more often than there are labels are separate events, and stay where they are.
    """
    held = np.concatenate([np.empty(0, np.uint64), *map(feature_hashes, validation.in_order())])
    groups, held_counts = np.unique(np.concatenate(ranks.arrays(held)), return_counts=True)

    def groups_of(rows: Rows) -> np.ndarray:
        """With len(groups) for a row in none."""
        hashes = feature_hashes(rows)
        places = np.searchsorted(groups[:-1], hashes)
        return np.where(groups[places] == hashes, places, len(groups))

    if not len(groups):
        return
    counts = np.zeros(len(groups) + 1, np.int64)
    for rows in training.in_order():
        np.add.at(counts, groups_of(rows), 1)
    counts = ranks.sum(counts)
    are_twins = np.append(counts[:-1] + held_counts <= len(training.class_counts), False)
    if 0 < counts[are_twins].sum() < counts.sum():
        _move(((rows, are_twins[groups_of(rows)]) for rows in training.in_order()), training, validation)


def _hold_out_the_last(training: RowCache, validation: RowCache, start: int) -> None:
    for rows in training.in_order(start):
        validation.append(rows)
    training.keep([], start)


def _hold_out_the_latest(
    training: RowCache, validation: RowCache, size: int, start: int, ranks: Ranks
) -> bool:
    """Unless the times tell too little, or the latest rows have one class."""
    latest = _Latest(training, size, ranks)
    counts = np.zeros_like(training.class_counts)
    for rows, is_held in latest:
        counts += np.bincount(rows.records["label"][is_held], minlength=len(counts))
    if not ranks.sum(latest.count_earlier(0)) or _lack_a_class(*ranks.sum([counts, training.class_counts])):
        return False
    if ranks.sum(latest.count_earlier(start)):
        _move(latest, training, validation)
    else:
        _hold_out_the_last(training, validation, start)
    return True


def _hold_out_a_tenth(
    training: RowCache, validation: RowCache, order: Order, ranks: Ranks, learned: int
) -> str:
    size = min(max(1, order.total // _VALIDATION_SHARE), MOST_VALIDATION_ROWS)
    new = order.total - learned
    if learned and new >= min(size, _LEAST_NEW_ROWS):
        start = order.own_rows_before(order.total - min(size, new))
        if np.count_nonzero(ranks.sum(_survey(training, start)[0])) > 1:
            _hold_out_the_last(training, validation, start)
            return "the last of those that the earlier model has not learned"
    doubt = ". Warning: the earlier model has learned them, so their figures flatter" * bool(learned)
    start = order.own_rows_before(order.total - size)
    if training.schema.time is not None and _hold_out_the_latest(training, validation, size, start, ranks):
        return f"the latest by {training.schema.time!r}{doubt}"
    last, repeats = _survey(training, start)
    if _labels_are_unlike(*ranks.sum([last, training.class_counts])):
        reason = "the labels of its last rows are unlike the rest"
    elif column := _sorting_column(training, start, ranks.sum(repeats) > size / 3, ranks):
        reason = f"it is sorted by {column!r}"
    else:
        # Logs are in time order, so their last rows are the most like what the model will meet.
        _hold_out_the_last(training, validation, start)
        return f"the last of the input{doubt}"
    _move(_evenly(training, size, ranks), training, validation)
    return f"spread through the input, since {reason}{doubt}"


def hold_out(
    training: RowCache,
    validation: RowCache,
    order: Order,
    ranks: Ranks,
    *,
    twins: bool = True,
    learned: int = 0,
) -> str:
    """Moves a tenth of the rows, which must hold two classes or more, to `validation`. Says which it took.

    With `twins`, the rows of a weighted input take along those that have their features and another label.
    The input's first `learned` rows are those of an earlier training.
    """
    origin = _hold_out_a_tenth(training, validation, order, ranks, learned)
    if twins and training.schema.weight is not None:
        _hold_out_twins(training, validation, ranks)
    return origin
