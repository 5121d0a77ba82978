"""The measures of an order, against scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score, roc_auc_score

from hashweave.tasks.ranking import group_auc, group_ndcg, top_k_sums


@settings(max_examples=30)
@given(st.integers(0, 80), st.integers(1, 12), st.integers(0, 2**32))
def test_auc_and_ndcg_within_groups(rows, group_count, seed):
    generator = np.random.default_rng(seed)
    groups = generator.integers(group_count, size=rows) * -(2**59)
    scores = generator.integers(5, size=rows) / 4  # with many ties
    gains = generator.integers(4, size=rows) * 0.5
    labels = (gains > 0.5) * 1.0
    weights = generator.exponential(size=rows)
    masks = [groups == group for group in np.unique(groups)]
    mixed = [mask for mask in masks if 0 < labels[mask].mean() < 1]
    aucs = [roc_auc_score(labels[mask], scores[mask], sample_weight=weights[mask]) for mask in mixed]
    expected = np.average(aucs, weights=[weights[mask].sum() for mask in mixed]) if mixed else None
    assert group_auc(groups, scores, labels, weights) == pytest.approx(expected)
    ndcgs = [
        ndcg_score([gains[mask]], [scores[mask]]) for mask in masks if mask.sum() > 1 and gains[mask].any()
    ]
    assert group_ndcg(groups, scores, gains) == pytest.approx(np.mean(ndcgs) if ndcgs else None)


@pytest.mark.parametrize("k", [1, 3, 12, 50])
def test_recall_and_ndcg_at_k(k):
    hits = np.random.default_rng(k).random((20, 12)) < 0.3
    hits[:, 7] = True
    sums = top_k_sums(hits, hits.sum(1), [k])
    assert sums[f"recall@{k}"] == pytest.approx(sum(row[:k].sum() / row.sum() for row in hits))
    assert sums[f"ndcg@{k}"] / 20 == pytest.approx(ndcg_score(hits, np.tile(-np.arange(12), (20, 1)), k=k))
