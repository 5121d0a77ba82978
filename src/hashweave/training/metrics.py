"""AUC, log loss, accuracy and calibration, in the same memory for any number of rows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hashweave.errors import InputError
from hashweave.serving.score import probabilities

# Bins are even in asinh(logit): 1.5e-5 wide near 0, and still apart at a logit of 1,000.
_BINS, _REACH = 2**20, 8.0


class Metrics(NamedTuple):
    rows: int
    auc: float
    logloss: float
    accuracy: float
    calibration: float  # predicted positives over real ones


def require_both_classes(what: str, positives: int, count: int, hint: str = "") -> None:
    if count == 0:
        raise InputError(f"there are no {what}. {hint}".strip())
    if positives in (0, count):
        raise InputError(
            f"all {count:,} {what} have label {int(positives > 0)}: both classes are needed. {hint}".strip()
        )


def measure(batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> Metrics:
    """From batches of logits and labels."""
    histogram = np.zeros(2 * _BINS, np.int64)
    loss = predicted = correct = 0.0
    for logits, labels in batches:
        logits, positive = logits.astype(np.float64), labels == 1
        bins = ((np.arcsinh(logits) / _REACH + 1) * (_BINS / 2)).clip(0, _BINS - 1).astype(np.int64)
        np.add.at(histogram, bins + _BINS * positive, 1)
        loss += float(np.logaddexp(0, np.where(positive, -logits, logits)).sum())
        predicted += float(probabilities(logits).sum())
        correct += int(np.count_nonzero((logits > 0) == positive))
    rows, positives = int(histogram.sum()), int(histogram[_BINS:].sum())
    require_both_classes("rows", positives, rows)
    negatives_beaten = histogram[:_BINS].cumsum() - histogram[:_BINS] / 2  # a tie counts as a half
    auc = float((histogram[_BINS:] * negatives_beaten).sum()) / positives / (rows - positives)
    return Metrics(rows, auc, loss / rows, correct / rows, predicted / positives)
