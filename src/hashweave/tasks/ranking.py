"""Measures of an order: AUC and NDCG within groups of rows, and recall and NDCG of the top k."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class _Ranked(NamedTuple):
    """Rows sorted by group, and in each by falling score."""

    order: np.ndarray
    groups: np.ndarray  # numbered from 0, as are the ties
    ties: np.ndarray  # rows of one group and one score
    places: np.ndarray  # in the group, from 0


def _ranked(groups: np.ndarray, scores: np.ndarray) -> _Ranked:
    order = np.lexsort((-scores, groups))
    starts_group = np.append(True, groups[order][1:] != groups[order][:-1])[: len(order)]
    starts_tie = starts_group | np.append(True, scores[order][1:] != scores[order][:-1])[: len(order)]
    numbers = starts_group.cumsum() - 1
    places = np.arange(len(order)) - np.flatnonzero(starts_group)[numbers]
    return _Ranked(order, numbers, starts_tie.cumsum() - 1, places)


def _discounts(places: np.ndarray) -> np.ndarray:
    return 1 / np.log2(places + 2)


def group_auc(
    groups: np.ndarray, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> float | None:
    """Return the mean AUC of the groups that have both classes, each weighted by its rows."""
    order, numbers, ties, places = _ranked(groups, scores)
    positives = (weights * labels)[order]
    negatives = (weights * (1 - labels))[order]
    before = positives.cumsum() - positives
    first_of_tie = np.searchsorted(ties, ties)
    above = (
        before[first_of_tie] - before[np.arange(len(order)) - places] + np.bincount(ties, positives)[ties] / 2
    )
    wins, positive, negative = (
        np.bincount(numbers, each) for each in (negatives * above, positives, negatives)
    )
    has_both = (positive > 0) & (negative > 0)
    if not has_both.any():
        return None
    aucs = wins[has_both] / (positive * negative)[has_both]
    return float(np.average(aucs, weights=(positive + negative)[has_both]))


def group_ndcg(groups: np.ndarray, scores: np.ndarray, gains: np.ndarray) -> float | None:
    """Return the mean NDCG of the groups that have two rows and a gain. Rows that tie share their places."""
    order, numbers, ties, places = _ranked(groups, scores)
    shared = (np.bincount(ties, gains[order]) / np.bincount(ties))[ties]
    found = np.bincount(numbers, shared * _discounts(places))
    ideal = np.bincount(numbers, gains[_ranked(groups, gains).order] * _discounts(places))
    counts = (ideal > 0) & (np.bincount(numbers) > 1)
    return float(np.mean(found[counts] / ideal[counts])) if counts.any() else None


def top_k_sums(hits: np.ndarray, relevant: np.ndarray, cuts: Iterable[int]) -> dict[str, float]:
    """Sum the users' recall and NDCG at each k.

    `hits` is [users, ranks], true where the item at a rank is one of the user's `relevant` many.
    """
    sums = {}
    for k in cuts:
        top = hits[:, :k]
        ideals = _discounts(np.arange(min(k, relevant.max(initial=0)))).cumsum()
        sums[f"recall@{k}"] = float((top.sum(1) / relevant).sum())
        found = top @ _discounts(np.arange(top.shape[1]))
        sums[f"ndcg@{k}"] = float((found / ideals[relevant.clip(max=k) - 1]).sum())
    return sums
