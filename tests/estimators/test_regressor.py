import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import metrics

import hashweave as hw
from tests.cli.support import saved
from tests.estimators.support import quick, watch_times


def regressor(**settings):
    return hw.Regressor(**{"epochs": 6, "device": "cpu", "top": [32], "learning_rate": 0.01} | settings)


def relative_error(predicted, means):
    return np.sqrt(np.mean((predicted - means) ** 2)) / means.std()


@pytest.mark.parametrize(("offset", "scale"), [(0, 1e-25), (1.7e9, 1), (-3e30, 1e30)])
def test_any_scale_gives_the_same_model(offset, scale):
    frame, means, generator = watch_times()
    amounts = means + generator.normal(size=len(means)) / 3
    usual = regressor().fit(frame, amounts).predict(frame)
    scaled = regressor().fit(frame, offset + scale * amounts).predict(frame)
    assert relative_error(usual, means) < 0.25
    np.testing.assert_allclose((scaled - offset) / scale, usual, atol=0.02)


@pytest.mark.parametrize(("loss", "factor"), [("poisson", 0.3), ("poisson", 1e4), ("tweedie", 100)])
def test_a_log_link_learns_positive_and_calibrated_means(real_device, loss, factor):
    frame, means, generator = watch_times(4000)
    counts = generator.poisson(means * (factor if loss == "poisson" else 1))
    amounts = counts if loss == "poisson" else generator.gamma(2 * counts, factor / 2)
    model = regressor(loss=loss, device=real_device).fit(frame, amounts)
    predicted = model.predict(frame)
    assert predicted.min() > 0 and relative_error(predicted / factor, means) < 0.4
    report = model.evaluate(frame, amounts)
    assert (
        report["calibration"] == pytest.approx(predicted.sum() / amounts.sum()) == pytest.approx(1, abs=0.1)
    )
    # Up to its unit, the loss is scikit-learn's deviance.
    halves = (slice(None, 2000), slice(2000, None))
    power = 1 if loss == "poisson" else 1.5
    deviances = [
        metrics.mean_tweedie_deviance(amounts[half], predicted[half], power=power) for half in halves
    ]
    losses = [model.evaluate(frame[half], amounts[half])["loss"] for half in halves]
    assert losses[0] / losses[1] == pytest.approx(deviances[0] / deviances[1], rel=1e-4)


def test_counts_that_hardly_vary_are_learned():
    frame, means, generator = watch_times()
    model = regressor(loss="poisson").fit(frame, generator.poisson(1e8 + 1e5 * means))
    assert relative_error((model.predict(frame) - 1e8) / 1e5, means) < 0.25


def test_hubers_loss_is_not_led_by_outliers():
    frame, means, generator = watch_times()
    amounts = np.where(generator.random(len(means)) < 0.02, 1e9, means)
    assert relative_error(regressor(loss="huber").fit(frame, amounts).predict(frame), means) < 0.25


def test_metrics_are_scikit_learns():
    frame, means, generator = watch_times()
    weights = generator.exponential(size=len(means)).astype(np.float32)
    model = regressor(epochs=1).fit(frame, 1e6 + means, sample_weight=weights)
    report = model.evaluate(frame, 1e6 + means, weights, group="user_id")
    pair = (1e6 + means, model.predict(frame))
    assert report["rmse"] == pytest.approx(metrics.root_mean_squared_error(*pair, sample_weight=weights))
    assert report["mae"] == pytest.approx(metrics.mean_absolute_error(*pair, sample_weight=weights))
    assert report["r2"] == pytest.approx(metrics.r2_score(*pair, sample_weight=weights))
    masks = [frame["user_id"] == user for user in range(30)]
    ndcg = np.mean([metrics.ndcg_score([pair[0][mask]], [pair[1][mask]]) for mask in masks])
    assert 1 - report["ndcg"] == pytest.approx(1 - ndcg, rel=1e-3)


def test_the_command_line_gives_the_same_model(hashweave):
    frame, means, _ = watch_times()
    frame["seconds"] = 1.7e9 + 100 * means.round(3)
    frame.to_csv("log.csv", index=False)
    hashweave("train log.csv --out cli --task regress --label seconds --loss huber --epochs 2 --device cpu")
    model = hw.Regressor(loss="huber", epochs=2, device="cpu").fit(frame, "seconds")
    model.save("python")
    assert saved("cli")["weights_sha256"] == saved("python")["weights_sha256"]
    printed = np.loadtxt(hashweave("predict cli log.csv --device cpu").splitlines())
    np.testing.assert_allclose(printed, model.predict(frame), rtol=0, atol=1e-3)
    loaded = pickle.loads(pickle.dumps(hw.Regressor.load("cli", "cpu")))
    assert loaded.loss == "huber" and loaded.score(frame, "seconds") == pytest.approx(
        model.score(frame, frame["seconds"])
    )
    with pytest.raises(ValueError, match=r"hw.Regressor.load"):
        hw.Classifier.load("cli")


def test_a_night_keeps_the_scale_and_learns_new_users():
    frame, means, _ = watch_times(3000)
    is_old = frame["user_id"] < 20
    model = regressor().fit(frame[is_old], 50 * means[is_old])
    before = relative_error(model.predict(frame[~is_old]) / 50, means[~is_old])
    model.partial_fit(frame, 50 * means)
    assert relative_error(model.predict(frame[~is_old]) / 50, means[~is_old]) < 0.3 < before
    with pytest.raises(ValueError, match="loss='squared'"):
        model.set_params(loss="huber").partial_fit(frame, means)


def test_rows_sorted_by_their_target_validate_on_all_of_its_range():
    frame, means, _ = watch_times()
    order = np.argsort(means)
    assert regressor().fit(frame.iloc[order], means[order]).validation_["r2"] > 0.9


def test_a_sparse_matrix_trains_a_linear_model():
    X = scipy.sparse.random(1500, 20, 0.3, random_state=0, format="csr")
    y = 1000 + X @ np.arange(20.0)
    assert hw.Regressor(device="cpu").fit(X, y).score(X, y) > 0.95


@pytest.mark.parametrize(
    ("loss", "value", "message"),
    [
        ("squared", None, "row 7: .* cannot be blank"),
        ("squared", "inf", "row 7: .* must lie within"),
        ("squared", "long", "row 7: .* not a number .* use hw.Classifier"),
        ("poisson", "-1", "row 7: .*loss='poisson' needs amounts of 0 or more"),
    ],
)
def test_a_bad_target_is_named_or_skipped(loss, value, message):
    frame, means, _ = watch_times(200)
    frame["amount"] = pd.Series([*map(str, means[:7]), value, *map(str, means[8:])], dtype=object)
    with pytest.raises(ValueError, match=message):
        regressor(loss=loss).fit(frame, "amount")
    skipping = regressor(loss=loss, epochs=1, skip_bad_rows=True).fit(frame, "amount")
    clean = regressor(loss=loss, epochs=1).fit(frame.drop(index=7), "amount")
    assert np.array_equal(skipping.predict(frame), clean.predict(frame))


def test_a_constant_target_and_a_wrong_estimator_are_refused():
    frame, means, _ = watch_times()
    with pytest.raises(ValueError, match=r"is 0.1 in all training rows"):
        regressor().fit(frame, np.full(len(frame), 0.1))
    for amounts in (means, (300 * means).astype(int)):
        with pytest.raises(ValueError, match=r"hw.Regressor"):
            quick(model="linear").fit(frame, amounts)
        with pytest.raises(ValueError, match=r"hw.Regressor"):
            quick(model="linear").fit(frame.assign(label=amounts))


def test_labels_that_fill_their_range_are_classes():
    frame, _, _ = watch_times(600)
    assert len(quick(model="linear", epochs=1).fit(frame, np.arange(600) % 150).classes_) == 150


def test_a_spreadsheets_row_of_totals_is_no_target():
    frame, means, _ = watch_times(200)
    frame["revenue"] = (100 * means).round(2)
    pd.concat([frame, frame.sum().to_frame().T.assign(user_id="Total")]).to_csv("log.csv", index=False)
    with pytest.raises(ValueError, match=r"line 202: .* row of totals"):
        regressor().fit("log.csv", "revenue")
