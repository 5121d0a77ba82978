"""Training further, and the columns that a model may gain by it. All data is synthetic."""

import numpy as np
import pandas as pd
import pytest

import hashweave as hw
from tests.estimators.support import clicks, quick

NETWORKS = ["dcn", "dlrm", "deepfm", "linear"]


def with_new_columns(frame):
    """One of each kind. They come to stand between the model's older inputs."""
    rows = np.arange(len(frame))
    return frame.assign(
        Shop=[f"s{row % 5}" for row in rows],
        weight_kg=rows % 7 / 2,
        opened=pd.Timestamp("2020-01-01") + pd.to_timedelta(rows % 90, "D"),
        vector=[[row % 3 / 4, 0.5] for row in rows],
        words=[["x", "y"][: 1 + row % 2] for row in rows],
    )


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("classes", [2, 3])
def test_new_columns_count_for_nothing_at_first(network, classes):
    frame = clicks().assign(born=pd.Timestamp("1990-05-05") + pd.to_timedelta(np.arange(1500) % 50, "D"))
    frame["label"] += (frame["price"] > 1) * (classes - 2)
    model = quick(model=network, cross_rank=500 if network == "dcn" else None).fit(frame)
    before = model.predict_proba(frame)
    wider = with_new_columns(frame)
    model.set_params(learning_rate=0, embedding_learning_rate=0, epochs=1).partial_fit(wider, eval_set=wider)
    assert len(model.columns_) == wider.shape[1] and "dropped" not in model.columns_.values()
    # A linear model's new ids may fall on trained slots, as any new id may.
    np.testing.assert_allclose(model.predict_proba(wider), before, atol=0.2 if network == "linear" else 1e-5)
    assert np.median(np.abs(model.predict_proba(wider) - before)) < 1e-5


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(("first", "second"), [("user_id", "price"), ("price", "user_id")])
def test_a_new_column_is_learned_and_the_old_one_kept(network, first, second):
    test = clicks(2000, 2)
    model = quick(model=network, epochs=8).fit(clicks(3000)[[first, "label"]])
    alone = model.evaluate(test)["auc"]
    model.partial_fit(clicks(3000, 1)[[first, second, "label"]]).save("m")
    model = hw.Classifier.load("m")
    assert model.evaluate(test)["auc"] > max(alone + 0.02, 0.89)
    assert model.evaluate(test[[first, "label"]])["auc"] > alone - 0.02


def test_a_dropped_column_stays_out_until_it_is_named(hashweave):
    clicks()[["price", "label"]].to_csv("old.csv", index=False)
    clicks()[["price", "user_id", "label"]].to_csv("new.csv", index=False)
    hashweave("train old.csv --out m --epochs 1")
    night = "train new.csv --out m --init-from m --overwrite --epochs 1"
    for flags, columns in (("--drop user_id", 1), ("", 1), ("--categorical user_id", 2)):
        hashweave(f"{night} {flags}")
        assert len(hw.load("m").columns) == columns
    assert "warning: the model gains the columns 'user_id'" in hashweave.notes


def test_classes_may_be_named_before_they_come():
    early = {"item": ["a", "b"] * 200}
    model = quick(model="linear", epochs=10).partial_fit(early, ["x", "y"] * 200, classes=["x", "y", "z"])
    model.partial_fit({"item": ["a", "c"] * 200}, ["x", "z"] * 200)
    assert model.predict({"item": ["a", "b", "c"]}).tolist() == ["x", "y", "z"]


@pytest.mark.parametrize(
    ("settings", "labels", "cause"),
    [
        ({"dim": 8}, [0, 1], "has dim=16, which cannot change"),
        ({}, [0, 2], "holds '2'"),
        ({"learning_rate": 1e30}, [0, 1], "NaN"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(settings, labels, cause):
    frame = clicks(600)
    model = quick().fit(frame)
    before = model.predict_proba(frame)
    with pytest.raises(ValueError, match=cause):
        model.set_params(**settings).partial_fit(with_new_columns(frame).drop(columns="label"), labels * 300)
    np.testing.assert_array_equal(model.predict_proba(frame), before)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_label_under_another_name_is_no_new_column(by_name):
    frame = clicks(600).rename(columns={"label": "click"})
    model = quick().fit(frame.drop(columns="click"), frame["click"].to_numpy())
    model.partial_fit(frame, "click" if by_name else frame["click"])
    assert model.feature_names_in_.tolist() == ["user_id", "price", "tags", "noise"]
    with pytest.raises(ValueError, match="reads column 'price' as a feature"):
        model.partial_fit(frame, "price")


def test_weights_may_come_and_go_on_a_matrix():
    frame = clicks(600)
    matrix = frame[["price", "noise"]].to_numpy()
    model = quick(model="dlrm", dim=8, budget="20kB")
    for weights in (np.ones(600), None, np.ones(600)):
        model.partial_fit(matrix, frame["label"], sample_weight=weights)
        assert model.predict(matrix).shape == (600,)
    model.set_params(model=None, dim=None, budget=None).partial_fit(matrix, frame["label"]).save("m")
    settings = hw.Classifier.load("m").get_params()
    assert (settings["model"], settings["dim"], settings["budget"]) == ("dlrm", 8, 20_000)


def test_a_new_category_of_integers_is_an_id():
    frame = clicks(600)
    model = quick().fit(frame).partial_fit(frame.assign(size=pd.Categorical(np.arange(600) % 4)))
    assert model.columns_["size"] == "id"
