"""Tells ids from quantities by the values, where the name does not say.

An id taken for a number loses all its signal, and a number taken for an id little. So doubt favours ids.
"""

import math

import numpy as np

_LEAST_DISTINCT = 20
_LEAST_ROWS_EACH = 2
_UNIX_TIMES, _LONGEST_LOG = (9e8, 2.3e9), 7e8  # in seconds
_CLIPPED_SQUARE = 9.0  # so that one step or peak in a number's effect does not pass for an id's


def _neighbours_differ(values: np.ndarray, counts: np.ndarray, positives: np.ndarray) -> bool:
    """Whether a value's share of positives is further from its two neighbours' than chance explains."""
    rate, is_common = positives.sum() / counts.sum(), counts >= _LEAST_ROWS_EACH
    values, counts, shares = values[is_common], counts[is_common], (positives / counts)[is_common]
    if len(values) < 7 or not 0 < rate < 1:
        return False
    toward_next = (values[1:-1] - values[:-2]) / (values[2:] - values[:-2])
    residuals = shares[1:-1] - (1 - toward_next) * shares[:-2] - toward_next * shares[2:]
    chance = 1 / counts[1:-1] + (1 - toward_next) ** 2 / counts[:-2] + toward_next**2 / counts[2:]
    squares = np.minimum(residuals**2 / (chance * rate * (1 - rate)), _CLIPPED_SQUARE)
    return bool(squares.mean() > 1.2 + 8 / math.sqrt(len(squares)))


def _repeat_in_isolation(values: np.ndarray, counts: np.ndarray) -> bool:
    steps = np.diff(values)
    is_far = steps > 3 * np.gcd.reduce(steps)  # round numbers have neighbours too
    is_alone = np.append(True, is_far) & np.append(is_far, True)
    repeats = counts - 1
    return bool(repeats.sum() > 0.1 * counts.sum() and repeats[is_alone].sum() > 0.5 * repeats.sum())


def _are_evenly_spread(integers: np.ndarray, within: float) -> bool:
    low, *quartiles, high = np.quantile(integers, [0, 0.25, 0.5, 0.75, 1])
    return bool(np.abs((np.array(quartiles) - low) / max(high - low, 1) - [0.25, 0.5, 0.75]).max() < within)


def _are_in_order(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool(max(np.sum(steps >= 0), np.sum(steps <= 0)) > 0.9 * len(steps))


def _in_seconds(values: np.ndarray) -> np.ndarray | None:
    first, last = _UNIX_TIMES
    units = (
        unit for unit in (1, 1e3, 1e6, 1e9) if first < values.min() / unit and values.max() / unit < last
    )
    return next((values / unit for unit in units), None)


def are_in_the_range_of_times(values: np.ndarray) -> bool:
    return _in_seconds(values) is not None


def are_times(values: np.ndarray) -> bool:
    """Account numbers fall in the same range, but are not in order, and are far apart or repeat."""
    seconds = _in_seconds(values)
    if seconds is None:
        return False
    share = len(np.unique(values)) / len(values)
    return share > 0.01 if _are_in_order(values) else share > 0.5 and np.ptp(seconds) < _LONGEST_LOG


def fill_their_range(values: np.ndarray) -> bool:
    return bool(np.ptp(values) < 2 * len(values))


def could_number_the_rows(values: np.ndarray, is_positive: np.ndarray) -> bool:
    """Large amounts never repeat either, but they are skewed, or tell something of the label."""
    if fill_their_range(values) or _are_in_order(values):
        return True
    centred, labels = values - values.mean(), is_positive - is_positive.mean()
    tells = abs(centred @ labels) > 4 * math.sqrt(len(values)) * centred.std() * labels.std()
    return not tells and _are_evenly_spread(values, within=0.15)


def why_ids(integers: np.ndarray, is_positive: np.ndarray) -> str | None:
    """None if they seem to be quantities."""
    values, inverse, counts = np.unique(integers, return_inverse=True, return_counts=True)
    if len(values) >= _LEAST_DISTINCT and _repeat_in_isolation(values, counts):
        return "integers that repeat, while those next to them do not occur"
    if _neighbours_differ(values, counts, np.bincount(inverse, is_positive)):
        return "integers whose labels are unlike those of the next integers"
    if 2 * len(values) > len(integers):
        return None
    low, high = np.quantile(integers, [0.1, 0.9])
    if low >= 1000 and high < 10 * low and len(integers) > 20 * len(values) and np.gcd.reduce(values) % 10:
        return "repeating integers of about one length, as codes are"
    if len(values) > 200 and values[0] >= 0 and _are_evenly_spread(integers, within=0.05):
        return "many integers, evenly spread"
    return None
