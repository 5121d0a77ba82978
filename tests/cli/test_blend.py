"""The linear model that `train` blends with the network, where that validates better."""

import copy
import json
import pickle
import sys

import numpy as np
import pytest

import hashweave as hw
from hashweave.serving.encoder import RowEncoder
from hashweave.serving.padded import padded_inputs
from tests.cli.support import assert_same_run, copies_at_step, saved
from tests.cli.test_codes import write
from tests.cli.test_torchrun import on_ranks
from tests.serving.test_export import runner

SETTINGS = {"epochs": 2, "top": "16", "dim": 4, "batch_size": 512}
FLAGS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in SETTINGS.items())
OLD, NEW = range(30_000), range(30_000, 31_000)
EFFECTS = 3 * np.random.default_rng(0).normal(size=31_000)


def log(users, count, seed):
    """Synthetic rows whose label follows the user. Most of the old ones occur once, if at all."""
    generator = np.random.default_rng(seed)
    users = generator.choice(users, count)
    return {
        "user_id": users,
        "city": generator.choice(["a", "b"], count),
        "price": generator.random(count),
        "label": (generator.logistic(size=count) < EFFECTS[users]).astype(int),
    }


ROWS = log(OLD, 24_000, 0)
TEST = log(OLD, 8000, 1)


@pytest.fixture(scope="module")
def trained():
    return hw.Classifier(**SETTINGS, device="cpu").fit(ROWS, "label")


def test_it_learns_what_the_network_misses(hashweave, trained, real_device):
    write("log.csv", ROWS)
    hashweave(f"train log.csv --out m {FLAGS} --device {real_device}")
    assert "of the blend" in hashweave.notes
    auc = hw.Classifier.load("m").evaluate(TEST)["auc"]
    alone = hw.Classifier(**SETTINGS, single_model=True).fit(ROWS, "label")
    assert auc > max(0.68, alone.evaluate(TEST)["auc"] + 0.03)
    assert "linear_share" in hashweave("inspect m")
    expected = trained.predict_proba(TEST)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(trained)).predict_proba(TEST), expected)
    assert trained.feature_importances_[0] > 0.9
    if real_device == "cpu":
        np.testing.assert_array_equal(hw.load("m").predict(TEST), expected[:, 1])


def test_the_held_out_rows_are_learned_after_they_have_judged(trained):
    held_out = {name: values[-2400:] for name, values in ROWS.items()}
    assert trained.validation_["auc"] < 0.75 < trained.evaluate(held_out)["auc"]


def test_the_reported_figures_are_the_blends_and_a_useless_night_changes_nothing():
    model = hw.Classifier(**SETTINGS).fit(ROWS, "label", eval_set=TEST)
    assert model.model_.architecture.linear_share > 0
    assert model.validation_["logloss"] == pytest.approx(model.evaluate(TEST)["logloss"], abs=1e-6)
    before = model.predict_proba(TEST)
    model.partial_fit(ROWS | {"label": 1 - ROWS["label"]}, "label", eval_set=TEST)
    np.testing.assert_allclose(model.predict_proba(TEST), before, atol=1e-6)


def test_a_night_with_validation_rows_is_judged_as_a_blend(trained):
    generator = np.random.default_rng(0)
    noise = log(OLD, 12_000, 3) | {"label": generator.integers(2, size=12_000)}
    model = copy.deepcopy(trained).partial_fit(noise, "label", eval_set=TEST)
    assert model.model_.record["best_epoch"] == 0
    # The ids that the night admits have left their default vector.
    np.testing.assert_allclose(model.predict_proba(TEST), trained.predict_proba(TEST), atol=0.01)
    once = log(NEW, 1000, 4) | {"user_id": np.array(NEW), "label": (EFFECTS[NEW] > 0).astype(int)}
    model.partial_fit(once, "label", eval_set=log(NEW, 2000, 5))
    assert model.evaluate(log(NEW, 4000, 6))["auc"] > 0.7
    assert model.model_.record["best_epoch"] > 0


@pytest.mark.parametrize("kind", ["blend", "linear"])
def test_new_columns_of_ids_count_for_nothing_and_low_rates_move_nothing(trained, kind):
    def with_shops(rows):
        shops = np.random.default_rng(0).integers(40, size=(3, len(rows["city"])))
        return rows | {f"shop{number}_id": ids for number, ids in enumerate(shops)}

    if kind == "linear":
        trained = hw.Classifier(model="linear", epochs=1, budget="300kB").fit(ROWS, "label")
    model = copy.deepcopy(trained).set_params(learning_rate=1e-9, embedding_learning_rate=1e-9)
    model.partial_fit(with_shops(log(OLD, 3000, 2)), "label")
    changes = np.abs(model.predict_proba(with_shops(TEST)) - trained.predict_proba(TEST))
    assert np.mean(changes > 0.01) < 0.02  # the few users whose slots the shops take


def test_a_callback_that_stops_a_night_stops_the_linear_model_too(trained):
    class Stop(hw.Callback):
        def on_stage(self, name, rows):
            stages.append(name)

        def on_evaluation(self, trainer, result):
            trainer.should_stop = trainer.step > 0

    stages = []
    copy.deepcopy(trained).partial_fit(log(NEW, 3000, 1), "label", callbacks=[Stop()])
    assert stages.count("training") == 1


def test_the_network_stays_alone_where_it_is_better(hashweave):
    city, shop = np.random.default_rng(0).integers(2, size=(2, 24_000))
    labels = city ^ shop ^ (ROWS["price"] < 0.2)
    write("log.csv", {"city_id": city, "shop_id": shop, "label": labels})
    hashweave(f"train log.csv --out m {FLAGS} --learning-rate 0.01 --embedding-learning-rate 0.02")
    assert "no blend validates better" in hashweave.notes
    assert "linear" not in saved("m")["architecture"]


def test_nights_teach_both_and_keep_to_the_budget(hashweave):
    write("log.csv", ROWS)
    hashweave(f"train log.csv --out 0 {FLAGS} --budget 600kB")
    before = hw.Classifier.load("0").evaluate(TEST)["auc"]
    for night in (1, 2):
        rows = log(NEW, 3000, night)
        write("night.csv", rows | {"shop": rows["city"]})
        hashweave(f"train night.csv --init-from {night - 1} --out {night} --epochs 2")
    model = hw.Classifier.load("2")
    assert model.model_.architecture.linear_share == saved("0")["architecture"]["linear_share"]
    old, new = (model.evaluate(rows | {"shop": rows["city"]}) for rows in (TEST, log(NEW, 4000, 9)))
    assert old["auc"] > before - 0.03
    assert new["auc"] > 0.8
    state = model.model_.stored_state()
    stored = sum(tensor.nbytes for name, tensor in state.items() if "embeddings" in name or "keys" in name)
    assert stored - 500 < new["embedding_bytes"] <= 600_000


@pytest.mark.parametrize("flags", ["log.csv", "night.csv --init-from old"])
def test_it_resumes_before_and_after_the_linear_model(hashweave, trained, flags):
    write("log.csv", ROWS)
    write("night.csv", log(NEW, 12_000, 1))
    trained.save("old")
    with copies_at_step(20, "unbroken") as copies:
        hashweave(f"train {flags} --out unbroken {FLAGS} --checkpoint-every 20 --device cpu")
    assert "linear" in saved("unbroken")["architecture"]
    assert len(copies) == 2
    for folder in copies:
        hashweave(f"train {flags} --out {folder} {FLAGS} --resume --device cpu")
        assert_same_run(folder, "unbroken")


@pytest.mark.parametrize(
    ("flags", "error"), [("", 1e-5), pytest.param("--int8", 0.02, marks=pytest.mark.slow)]
)
def test_the_exported_graph_holds_both(hashweave, trained, flags, error):
    pytest.importorskip("onnxruntime")
    trained.save("m")
    hashweave(f"export m --out graph.onnx {flags}")
    predictor = hw.load("m")
    rows = log(OLD, 300, 1)
    inputs = padded_inputs(next(RowEncoder(predictor.model.schema).encode(rows)), predictor.model.schema)
    np.testing.assert_allclose(runner("graph.onnx", "onnx")(inputs), predictor.predict(rows), atol=error)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="torchrun is tested on Linux alone")
def test_two_ranks_blend_alike(hashweave):
    write("log.csv", ROWS)
    write("test.csv", TEST)
    statuses, notes = on_ranks(2, [f"train log.csv --out m {FLAGS}", "train log.csv --init-from m --out n"])
    assert statuses == [0, 0], notes
    assert "linear" in saved("n")["architecture"]
    assert json.loads(hashweave("evaluate m test.csv --json"))["auc"] > 0.68
