"""Several targets on one memory."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import hashweave as hw
from tests.cli.support import saved
from tests.estimators.support import clicks, quick, watch_times

TARGETS = ["label", "size", "bought"]


def funnel(count=2000):
    """`size` has three classes, and `bought` is blank where nothing was clicked."""
    frame = clicks(count)
    frame["size"] = np.array(["small", "large", "medium"])[frame["user_id"] % 3]
    frame["bought"] = pd.Series(np.where(frame["price"] < 0.5, "yes", "no")).where(frame["label"] == 1)
    return frame


@pytest.mark.parametrize("network", ["dcn", "dlrm", "deepfm", "linear"])
def test_each_head_learns_and_is_measured_on_its_own_rows(real_device, network):
    frame = funnel()
    model = quick(
        model=network,
        epochs=6,
        device=real_device,
        learning_rate=0.1 if network == "linear" else 0.01,
        batch_size=64,
    ).fit(frame, TARGETS)
    clicked, sizes, bought = model.predict_proba(frame)
    assert [list(each) for each in model.classes_] == [[0, 1], ["large", "medium", "small"], ["no", "yes"]]
    report = model.evaluate(frame, group="user_id")
    known = frame["bought"].notna()
    assert (report["rows"], report["bought/rows"]) == (len(frame), known.sum())
    assert report["label/auc"] == pytest.approx(
        metrics.roc_auc_score(frame["label"], clicked[:, 1]), abs=1e-4
    )
    assert report["size/logloss"] == pytest.approx(metrics.log_loss(frame["size"], sizes), rel=1e-4)
    assert report["bought/logloss"] == pytest.approx(
        metrics.log_loss(frame["bought"][known], bought[known]), rel=1e-4
    )
    assert report["label/auc"] > 0.85 and report["size/accuracy"] > 0.95 and report["bought/gauc"] > 0.95
    # Were a blank taken for "no", the cheap rows that nobody clicks would get a low chance.
    assert bought[~known & (frame["price"] < 0.3), 1].mean() > 0.7
    assert model.predict(frame[:1]).tolist() == [[frame["label"][0], frame["size"][0], frame["bought"][0]]]


def test_names_a_frame_and_the_command_line_give_one_model(hashweave):
    frame = funnel(600)
    frame.to_csv("log.csv", index=False)
    hashweave("train log.csv --out cli --label label,size,bought --epochs 2 --device cpu")
    quick().fit(frame, TARGETS).save("names")
    model = quick().fit(frame.drop(columns=TARGETS), frame[TARGETS])
    model.save("values")
    assert len({saved(folder)["weights_sha256"] for folder in ("cli", "names", "values")}) == 1
    assert model.evaluate(frame, frame[TARGETS[::-1]]) == model.evaluate(frame, frame[TARGETS].to_numpy())
    assert hw.load("cli").outputs == ("label=1", "size=large", "size=medium", "size=small", "bought=1")
    printed = np.loadtxt(hashweave("predict cli log.csv --device cpu").splitlines())
    np.testing.assert_allclose(printed[:, 1:4], model.predict_proba(frame)[1], atol=1e-6)
    first = hashweave("predict cli log.csv --labels --device cpu").splitlines()[0]
    assert first.split("\t")[:2] == list(map(str, model.predict(frame)[0, :2]))
    with pytest.raises(ValueError, match="targets are 'label', 'size', 'bought'"):
        model.evaluate(frame, ["label", "size"])


def test_amounts_of_unlike_scales_and_a_night_that_lacks_one():
    frame, means, generator = watch_times()
    prices = frame["price"].to_numpy()
    y = np.stack(
        [1e6 * means, np.where(generator.random(len(means)) < 0.5, np.nan, 1e-6 * np.log1p(prices))], 1
    )
    model = hw.Regressor(epochs=6, device="cpu", learning_rate=0.01).fit(
        frame, y, eval_set=(frame[:300], y[:300])
    )
    predicted = model.predict(frame)
    assert (
        metrics.r2_score(
            np.stack([1e6 * means, 1e-6 * np.log1p(prices)], 1), predicted, multioutput="raw_values"
        ).min()
        > 0.9
    )
    y[:, 1] = np.nan
    report = model.set_params(epochs=1).partial_fit(frame, y).evaluate(frame, y)
    assert report["label_0/r2"] > 0.9 and report["label_1/rmse"] is None


def test_a_head_whose_labels_are_all_early_still_validates():
    frame = funnel()
    frame.loc[1000:, "bought"] = None
    assert quick(epochs=1).fit(frame, TARGETS).validation_["bought/rows"] > 20


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (None, "no rows with a label in 'bought'"),
        ("yes", "that is one class"),
        ("none", "must be one class"),
        ([0.0, 1.0, None, 0.5] * 50, "row 3: .* must be one class"),
    ],
)
def test_a_target_that_cannot_be_learned_is_named(values, message):
    with pytest.raises(ValueError, match=message):
        quick().fit(funnel(200).assign(bought=values), TARGETS)


def test_targets_are_matched_by_name_whatever_their_case_and_order():
    frame = funnel(600)
    model = quick().fit(frame, TARGETS)
    expected = model.evaluate(frame, importance=True)
    shouting = frame.rename(columns=str.upper)
    names = [name.upper() for name in TARGETS[::-1]]
    assert model.evaluate(shouting, names, importance=True) == expected
    assert model.evaluate(frame.drop(columns=TARGETS), shouting[names], importance=True) == expected
    with_blanks = pd.concat([frame, frame.assign(**dict.fromkeys(TARGETS))])
    assert model.evaluate(with_blanks, importance=True)["importance"] == pytest.approx(expected["importance"])


def test_a_target_neither_hides_a_feature_nor_stays_as_one():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)))
    settings = {"model": "linear", "epochs": 1, "device": "cpu", "skip_bad_rows": True}
    assert hw.Regressor(**settings).fit(X, -X[[0, 1]]).n_features_in_ == 3
    frame = X.rename(columns=dict(enumerate("abc")))
    assert hw.Regressor(**settings).fit(frame, -frame[["a", "b"]]).n_features_in_ == 3
    frame.loc[5, "c"] = np.nan
    for y in (frame["c"], frame[["c"]], {"c": frame["c"].tolist()}, frame[["c", "b"]]):
        model = hw.Regressor(**settings).fit(frame, y)
        assert model.columns_["c"] == "label" and model.score(frame, y) < 0.1
