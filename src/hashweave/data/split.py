"""Holds validation rows out of the training rows."""

import math

import numpy as np

from hashweave.data.cache import RowCache

MOST_VALIDATION_ROWS = 1_000_000
_VALIDATION_SHARE = 10  # one row in this many


def _plainly_unlike(positives: int, count: int, whole: RowCache) -> bool:
    """Whether the odds of a positive among `count` rows are off threefold from the whole's, beyond chance."""
    if positives in (0, count):
        return True
    rate = whole.positives / whole.count
    ratio = positives / (count - positives) / (rate / (1 - rate))
    return not 1 / 3 < ratio < 3 and abs(positives - count * rate) > 4 * math.sqrt(count * rate * (1 - rate))


def _hold_out_evenly(training: RowCache, validation: RowCache, size: int) -> None:
    """Takes the same share of each class, at even steps through it."""
    total, totals = training.count, (training.count - training.positives, training.positives)
    quotas, seen = [min(max(1, size * count // total), count - 1) for count in totals], [0, 0]
    kept = training.rewritten()
    for rows in training.in_order():
        held = np.zeros(len(rows), bool)
        for label in (0, 1):
            members = np.flatnonzero(rows["label"] == label)
            steps = np.arange(seen[label], seen[label] + len(members) + 1) * quotas[label] // totals[label]
            held[members] = np.diff(steps) > 0
            seen[label] += len(members)
        validation.append(rows[held])
        kept.append(rows[~held])
    training.count, training.positives = kept.count, kept.positives


def hold_out(training: RowCache, validation: RowCache) -> str:
    """Moves a tenth of the rows, which must hold both classes, to `validation`. Says which it took."""
    size = min(max(1, training.count // _VALIDATION_SHARE), MOST_VALIDATION_ROWS)
    start = training.count - size
    positives = sum(int(np.count_nonzero(rows["label"])) for rows in training.in_order(start))
    takes_a_whole_class = (
        positives == training.positives or size - positives == training.count - training.positives
    )
    if takes_a_whole_class or _plainly_unlike(positives, size, training):
        _hold_out_evenly(training, validation, size)
        return "spread through the input, since the labels of its last rows are unlike the rest"
    # Logs are in time order, so their last rows are the most like what the model will meet.
    for rows in training.in_order(start):
        validation.append(rows)
    training.count, training.positives = start, training.positives - positives
    return "the last of the input"
