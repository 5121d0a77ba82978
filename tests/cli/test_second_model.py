"""Crosses and bins, which `train` tries where the first model's errors call for them."""

import numpy as np
import pytest

import hashweave as hw
from hashweave.serving.encoder import RowEncoder
from hashweave.serving.padded import padded_inputs
from tests.cli.support import assert_same_run, copies_at_step, saved
from tests.cli.test_codes import write
from tests.serving.test_export import runner

SETTINGS = {"epochs": 3, "top": "16", "dim": 4, "embedding_learning_rate": 0.02}
FLAGS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in SETTINGS.items())
EFFECTS = 2.5 * np.random.default_rng(0).normal(size=(40, 40))


def log(count, seed):
    """Synthetic rows whose label follows a pair of ids, and a number in a zigzag."""
    generator = np.random.default_rng(seed)
    users, items = generator.integers(40, size=(2, count))
    prices = generator.random(count)
    logits = EFFECTS[users, items] + 2 * (-1) ** (prices * 8).astype(int)
    return {
        "user": [f"u{user}" for user in users],
        "item": [f"i{item}" for item in items],
        "tags": generator.choice(["a|b", "b", "c|a|b"], count),
        "price": np.where(generator.random(count) < 0.05, np.nan, prices),
        "label": (generator.logistic(size=count) < logits).astype(int),
    }


@pytest.fixture(scope="module")
def trained():
    return hw.Classifier(**SETTINGS, device="cpu").fit(log(16_000, 0), "label")


def test_crosses_and_bins_are_found_and_kept(trained, real_device, tmp_path):
    model = trained if real_device == "cpu" else hw.Classifier(**SETTINGS).fit(log(16_000, 0), "label")
    model.save(tmp_path)
    architecture = saved(tmp_path)["architecture"]
    assert architecture["crosses"] == [["user", "item"]]
    assert architecture["bins"]["price"] == pytest.approx(np.arange(1, 16) / 16, abs=0.02)
    rows = log(4000, 1)
    assert model.evaluate(rows)["auc"] > 0.85
    np.testing.assert_allclose(hw.load(tmp_path).predict(rows), model.predict_proba(rows)[:, 1], atol=1e-5)


def test_the_exported_graph_derives_them_itself(hashweave, trained):
    pytest.importorskip("onnxruntime")
    trained.save("m")
    hashweave("export m --out graph.onnx")
    predictor = hw.load("m")
    rows = log(300, 1)
    rows["price"][:3] = [*predictor.model.architecture.bins["price"][:2], 1e300]
    inputs = padded_inputs(next(RowEncoder(predictor.model.schema).encode(rows)), predictor.model.schema)
    assert inputs["ids"].shape == (300, 2)
    np.testing.assert_allclose(runner("graph.onnx", "onnx")(inputs), predictor.predict(rows), atol=1e-5)


def test_they_outlive_a_night_with_new_columns(hashweave, trained):
    trained.save("old")
    rows = log(2000, 2)
    write(
        "night.csv",
        {"shop": rows["tags"] == "b", "city": rows["tags"].astype("U1")} | rows,
    )
    hashweave("train night.csv --init-from old --out m")
    assert {"shop", "city"} < set(hw.load("m").columns)
    assert hw.Classifier.load("m").evaluate(log(4000, 1))["auc"] > 0.85


def test_the_second_model_follows_a_resumed_first(hashweave):
    write("log.csv", log(16_000, 0))
    with copies_at_step(50, "unbroken") as copies:
        hashweave(f"train log.csv --out unbroken {FLAGS} --checkpoint-every 50 --device cpu")
    assert "a second model gets bins of 'price'; crosses of 'user and item'" in hashweave.notes
    assert len(copies) == 4
    for folder in copies[1:3]:
        hashweave(f"train log.csv --out {folder} --resume --device cpu")
        assert_same_run(folder, "unbroken")


def test_a_column_of_mostly_zeros_gets_bins_above_them():
    generator = np.random.default_rng(0)
    amounts = generator.random(16_000) * (generator.random(16_000) < 0.2)
    labels = np.where(amounts > 0, (amounts * 8).astype(int) % 2, generator.integers(2, size=16_000))
    model = hw.Classifier(**SETTINGS).fit({"amount": amounts, "label": labels}, "label")
    assert model.model_.architecture.bins["amount"] == pytest.approx(np.arange(1, 16) / 16, abs=0.04)


def test_the_second_network_stops_soon_after_the_epoch_at_which_the_first_was_best():
    def evaluations_after_the_best(**settings):
        model = hw.Classifier(
            **SETTINGS | {"epochs": 20, "embedding_learning_rate": 0.1} | settings, device="cpu"
        )
        losses = [result["logloss"] for result in model.fit(log(6000, 0), "label").history_]
        assert model.model_.architecture.crosses
        return len(losses) - 1 - np.argmin(losses)

    assert evaluations_after_the_best() < evaluations_after_the_best(patience=3) == 3


def test_no_second_model_is_trained_where_the_first_misses_nothing(hashweave):
    rows = log(8000, 0)
    write("log.csv", rows | {"label": np.random.default_rng(1).integers(2, size=8000)})
    hashweave(f"train log.csv --out m {FLAGS}")
    assert "second model" not in hashweave.notes
