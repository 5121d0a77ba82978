"""`hw.Classifier` among scikit-learn's tools."""

import numpy as np
import pytest
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris, load_wine
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import hashweave as hw
from tests.estimators.support import clicks, quick

# As for scikit-learn's own SGDClassifier.
NOT_EXACT = "a weight and a repeated row have the same expected gradient, but fall into other batches"
ROUNDING = "on some CPUs, float32 products depend on the count of rows by just over the check's 1e-7"


@pytest.mark.parametrize(
    "model",
    [
        quick(top=[32], cross_layers=1, learning_rate=0.03),
        pytest.param(hw.Classifier(device="cpu"), marks=pytest.mark.slow),
        pytest.param(hw.Classifier(model="linear", device="cpu"), marks=pytest.mark.slow),
        pytest.param(hw.Regressor(device="cpu"), marks=pytest.mark.slow),
    ],
    ids=["small", "default", "linear", "regressor"],
)
def test_the_estimator_checks(model):
    expected = {f"check_sample_weight_equivalence_on_{kind}_data": NOT_EXACT for kind in ("dense", "sparse")}
    expected["check_methods_subset_invariance"] = ROUNDING
    results = check_estimator(model, expected_failed_checks=expected, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


def test_a_row_alone_gets_the_chances_that_it_has_among_others():
    X, y = load_iris(return_X_y=True)
    model = quick().fit(X, y)
    alone = [model.predict_proba(row[None])[0] for row in X[::10]]
    np.testing.assert_allclose(alone, model.predict_proba(X)[::10], atol=1e-6)


@pytest.mark.parametrize("load", [load_iris, load_wine])
def test_the_defaults_learn_a_small_table(load):
    assert cross_val_score(hw.Classifier(device="cpu"), *load(return_X_y=True), cv=3).mean() > 0.9


def test_pipelines_and_a_grid_search():
    frame = clicks()
    labels = frame.pop("label")
    encoder = make_column_transformer((OneHotEncoder(), ["user_id"]), (StandardScaler(), ["price"]))
    assert (
        cross_val_score(make_pipeline(encoder, quick()), frame, labels, cv=2, scoring="roc_auc").min() > 0.85
    )
    grid = {"learning_rate": np.array([0, 0.01]), "batch_size": np.array([64])}
    search = GridSearchCV(
        quick(embedding_learning_rate=0), grid, scoring="neg_log_loss", cv=2, error_score="raise"
    )
    assert search.fit(frame, labels).best_params_["learning_rate"] == 0.01
    assert search.predict(frame).shape == labels.shape
