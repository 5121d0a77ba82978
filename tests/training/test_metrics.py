import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from hashweave.data.schema import Schema
from hashweave.errors import InputError
from hashweave.tasks import row_task_for
from hashweave.tasks.base import Scored


def measure(batches, classes=()):
    task = row_task_for(Schema("label", (), (), classes=tuple(classes)))
    return tuple(task.measure(Scored(*map(torch.as_tensor, batch)) for batch in batches).values())


@pytest.mark.parametrize(
    "distort",
    [lambda x: x, lambda x: x / 200 - 3, lambda x: 100 * x, np.round, np.zeros_like],
    ids=["plain", "clustered", "saturated", "tied", "constant"],
)
def test_auc_is_within_a_ten_thousandth_of_exact(distort):
    generator = np.random.default_rng(0)
    signal = generator.normal(size=20_000)
    logits, labels = distort(signal).astype(np.float32), generator.logistic(size=20_000) < signal - 1
    weights = generator.exponential(size=20_000)
    batches = zip(*(np.array_split(own, 7) for own in (logits, labels.astype(int), weights)), strict=True)
    assert measure(batches)[1] == pytest.approx(
        roc_auc_score(labels, logits, sample_weight=weights), abs=1e-4
    )


def test_known_values():
    chances, labels = np.array([0.9, 0.6, 0.4, 0.2]), np.array([1, 0, 1, 0])
    metrics = measure([(np.log(chances / (1 - chances)), labels, np.ones(4))])
    assert metrics == pytest.approx((4, 0.75, -np.log([0.9, 0.4, 0.4, 0.8]).mean(), 0.5, 1.05))


@pytest.mark.parametrize(
    ("labels", "cause"), [([], "no rows"), ([0, 0], "have label 0"), ([1], "have label 1")]
)
def test_one_class_has_no_auc(labels, cause):
    with pytest.raises(InputError, match=cause):
        measure([(np.zeros(len(labels)), np.array(labels, int), np.ones(len(labels)))])


def test_many_classes_with_weights():
    logits = 1000 + np.log([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]])
    metrics = measure([(logits, np.array([1, 2]), np.array([1.0, 3.0]))], "abc")
    assert metrics == pytest.approx((2, None, -np.log(0.3 * 0.8**3) / 4, 0.75, (0.5 + 3 * 0.8) / 3))
