"""Holds validation rows out of the training rows. Any count of ranks holds out the same ones."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from hashweave.data.cache import RowCache
from hashweave.data.prefetch import prefetch_map
from hashweave.data.rows import Rows
from hashweave.data.sharding import InputOrder, Place
from hashweave.distributed import Ranks
from hashweave.errors import InputError

MAX_VALIDATION_ROWS = 1_000_000
_VALIDATION_SHARE = 10  # one row in this many
_MIN_NEW_ROWS = 100
_MARKED_ROWS = 32
# In a log that is in time order, these too come in runs and never return.
_PASSING = re.compile(
    r"date|time|day|hour|week|month|year|session|visit|request|query|search|order|invoice|impression"
)


_Choices = Iterable[tuple[Rows, np.ndarray]]  # all rows in order, and which of them are held out


def _marks(rows: Rows) -> bytes:
    """Return a byte for each row, which is too little to tell its values by."""
    return rows.hashes(labelled=True).astype(np.uint8).tobytes()


def last_row_marks(cache: RowCache, order: InputOrder) -> str | None:
    """Return the marks of the input's last rows, if one rank has them all."""
    start = order.local_rows_before(order.total - _MARKED_ROWS)
    marks = b"".join(map(_marks, cache.in_order(start))) if cache.count - start == _MARKED_ROWS else b""
    return max(order.ranks.all_gather_object(marks)).hex() or None


def rows_up_to(marks: str, cache: RowCache, order: InputOrder) -> int:
    """Count the rows up to the last place at which an earlier input's last rows stand. 0 if they do not."""
    found = 0
    passed = 0
    recent = b""
    for rows in cache.in_order():
        recent = recent[-_MARKED_ROWS:] + _marks(rows)
        passed += len(rows)
        place = recent.rfind(bytes.fromhex(marks))
        if place >= 0:
            found = order.position_of(passed - len(recent) + place + _MARKED_ROWS - 1) + 1
    return max(order.ranks.all_gather_object(found))


def _lack_a_second_class(held: np.ndarray, whole: np.ndarray) -> bool:
    """Rows whose targets are amounts, or several, all count as of one class."""
    return int(np.count_nonzero(held)) < min(2, int(np.count_nonzero(whole)))


def _lack_a_class(held: np.ndarray, whole: np.ndarray) -> bool:
    """Tell from class counts whether the held-out rows have only one class, or all the rows of one."""
    return _lack_a_second_class(held, whole) or bool(((held == whole) & (whole > 0)).any())


def _labels_are_unlike(last: np.ndarray, whole: np.ndarray) -> bool:
    """Tell from class counts whether the odds of one are off threefold, beyond chance."""
    if _lack_a_class(last, whole):
        return True
    size = last.sum()
    rates = whole / whole.sum()
    odds = last / (size - last)
    usual = rates / (1 - rates)
    is_chance = np.abs(last - size * rates) <= 4 * np.sqrt(size * rates * (1 - rates))
    return bool((~is_chance & ((odds > 3 * usual) | (3 * odds < usual))).any())


def _target_moments(
    training: RowCache, start: int, ranks: Ranks
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each target's count, mean and variance, from `start` on."""

    def total(term: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        sums = (np.nansum(term(rows.records["targets"]), 0) for rows in training.in_order(start))
        return ranks.sum(sum(sums, np.zeros(len(training.schema.targets))))

    counts = total(np.isfinite)
    means = total(np.asarray) / counts.clip(1)
    return counts, means, total(lambda targets: (targets - means) ** 2) / counts.clip(1)


def _targets_are_unlike(training: RowCache, start: int, ranks: Ranks) -> bool:
    """Tell whether one hardly varies in the last rows, or is off by half a deviation, beyond chance."""
    counts, last_means, last_variances = _target_moments(training, start, ranks)
    _, means, variances = _target_moments(training, 0, ranks)
    is_off = (last_means - means) ** 2 > variances * np.maximum(1 / 4, 16 / counts.clip(1))
    return bool((is_off | (last_variances < 1e-6 * variances)).any())


def _tally(rows: Rows, classes: int) -> np.ndarray:
    ids = rows.records["ids"]
    return np.append(np.bincount(rows.records["label"], minlength=classes), (ids[1:] == ids[:-1]).sum(0))


def _count_classes_and_repeats(training: RowCache, start: int, ranks: Ranks) -> list[np.ndarray]:
    """From `start` on, count the rows of each class, and for each column those that repeat the id above."""
    classes = len(training.class_counts)
    tallies = prefetch_map(functools.partial(_tally, rows, classes) for rows in training.in_order(start))
    total = sum(tallies, np.zeros(classes + len(training.schema.id_inputs), np.int64))
    return np.split(ranks.sum(total), [classes])


def _sorting_column(training: RowCache, start: int, has_runs: np.ndarray, ranks: Ranks) -> str | None:
    """Find a column whose ids come in runs, and in the last rows are nearly all new."""
    names = training.schema.categorical
    for index in np.flatnonzero(has_runs[: len(names)]):
        if _PASSING.search(names[index].casefold()):
            continue
        parts = [np.unique(rows.records["ids"][:, index]) for rows in training.in_order(start)]
        ids = np.unique(ranks.concatenate(np.concatenate([np.empty(0, np.int64), *parts])))
        is_old = np.zeros(len(ids), np.int32)
        left = start
        for rows in training.in_order():
            if left <= 0 or len(ids) <= 1 or is_old.sum() > 1:
                break
            is_old |= np.isin(ids, np.unique(rows.records["ids"][:left, index]), assume_unique=True)
            left -= len(rows)
        if np.count_nonzero(ranks.sum(is_old)) <= 1 < len(ids):  # one run may cross into the last rows
            return names[index]
    return None


def _move(choices: _Choices, training: RowCache, validation: RowCache) -> None:
    def kept() -> Iterator[Rows]:
        for rows, is_held in choices:
            validation.append(rows[is_held])
            yield rows[~is_held]

    training.keep(kept())


def _stratified(training: RowCache, size: int, order: InputOrder) -> _Choices:
    """Choose the same share of each class, at even steps through it."""
    totals = order.ranks.sum(training.class_counts)
    quotas = np.minimum(np.maximum(1, size * totals // totals.sum()), totals - 1)
    for rows, numbers in order.enumerate_groups(training, lambda rows: rows.records["label"], len(totals)):
        quota = quotas[rows.records["label"]]
        total = totals[rows.records["label"]]
        yield rows, (numbers + 1) * quota // total > numbers * quota // total


def _hold_out_the_last(training: RowCache, validation: RowCache, start: int) -> None:
    for rows in training.in_order(start):
        validation.append(rows)
    training.keep([], start)


def _hold_out_the_latest(training: RowCache, validation: RowCache, size: int, order: InputOrder) -> bool:
    """Take the latest rows, and the last of those that tie. Return False if that would not do."""
    ranks = order.ranks
    schema = training.schema
    field = "time" if schema.has_time_aside else "numbers"
    column = 0 if schema.has_time_aside else schema.number_inputs.index(str(schema.time))

    def times(rows: Rows) -> np.ndarray:
        return np.nan_to_num(rows.records[field][:, column], nan=-np.inf)

    top = np.empty(0)
    for rows in training.in_order():
        top = np.append(top, times(rows))
        top = np.partition(top, -size)[-size:] if len(top) > 2 * size else top
    top = np.sort(ranks.concatenate(top))[-size:]
    bound = top[0]
    ties = ranks.sum(sum(np.count_nonzero(times(rows) == bound) for rows in training.in_order()))
    if ties + np.count_nonzero(top > bound) == order.total:  # no row is earlier
        return False
    first_held_tie = ties - np.count_nonzero(top == bound)

    def choices() -> _Choices:
        for rows, numbers in order.enumerate_groups(training, lambda rows: (times(rows) == bound) * 1, 2):
            yield rows, (times(rows) > bound) | ((times(rows) == bound) & (numbers >= first_held_tie))

    counts = np.zeros_like(training.class_counts)
    for rows, is_held in choices():
        counts += np.bincount(rows.records["label"][is_held], minlength=len(counts))
    if _lack_a_class(*ranks.sum([counts, training.class_counts])):
        return False
    start = order.local_rows_before(order.total - size)
    if ranks.sum(sum(np.count_nonzero(times(rows) < bound) for rows in training.in_order(start))):
        _move(choices(), training, validation)
    else:
        _hold_out_the_last(training, validation, start)
    return True


def _hold_out_twins(training: RowCache, validation: RowCache, ranks: Ranks) -> None:
    """An aggregated log has a weighted row for each label of the same features, and each tells of the others.

    Features that stand more often than there are labels are separate events, and stay where they are.
    """
    held = np.concatenate([np.empty(0, np.uint64), *map(Rows.hashes, validation.in_order())])
    groups, held_counts = np.unique(ranks.concatenate(held), return_counts=True)

    def groups_of(rows: Rows) -> np.ndarray:
        """With len(groups) for a row in none."""
        hashes = rows.hashes()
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


def _hold_out_a_tenth(
    training: RowCache,
    validation: RowCache,
    order: InputOrder,
    learned: int,
    as_released: bool,
    is_timed: bool,
) -> str:
    ranks = order.ranks
    size = min(max(1, order.total // _VALIDATION_SHARE), MAX_VALIDATION_ROWS)
    new = order.total - learned
    whole = ranks.sum(training.class_counts)
    if learned and new >= min(size, _MIN_NEW_ROWS):
        start = order.local_rows_before(order.total - min(size, new))
        if not _lack_a_second_class(_count_classes_and_repeats(training, start, ranks)[0], whole):
            _hold_out_the_last(training, validation, start)
            return "the last of those that the earlier model has not learned"
    doubt = ". Warning: the earlier model has learned them, so their figures flatter" * bool(learned)
    if training.schema.time is not None and _hold_out_the_latest(training, validation, size, order):
        return f"the latest by {training.schema.time!r}{doubt}"
    if is_timed:
        problem = "the rows tie, or the latest lack a class, or hold all of one"
        raise InputError(f"validation cannot take the latest rows by {training.schema.time!r}: {problem}")
    start = order.local_rows_before(order.total - size)
    last, repeats = _count_classes_and_repeats(training, start, ranks)
    has_one_class = training.schema.has_one_class
    if _labels_are_unlike(last, whole) if has_one_class else _targets_are_unlike(training, start, ranks):
        reason = "the labels of its last rows are unlike the rest"
    else:
        column = _sorting_column(training, start, repeats > size / 3, ranks)
        reason = f"it is sorted by {column!r}"
        if column is None:
            # Logs are in time order, so their last rows are the most like what the model will meet.
            _hold_out_the_last(training, validation, start)
            return f"the last of the input{doubt}"
    if as_released:  # which counted the rows rank after rank
        order = InputOrder({Place(ranks.rank, 0): training.count}, ranks)
    _move(_stratified(training, size, order), training, validation)
    return f"spread through the input, since {reason}{doubt}"


def hold_out(
    training: RowCache,
    validation: RowCache,
    order: InputOrder,
    *,
    learned: int = 0,
    as_released: bool = False,
    is_timed: bool = False,
) -> str:
    """Move a tenth of the rows to `validation`. Say which they are.

    The input's first `learned` rows are those of an earlier training. `is_timed` insists on the latest.
    """
    origin = _hold_out_a_tenth(training, validation, order, learned, as_released, is_timed)
    if training.schema.weight is not None and not as_released:
        _hold_out_twins(training, validation, order.ranks)
    return origin
