"""Tight budgets, where `train` stores its embeddings as learned codes."""

import copy
import json
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest
import torch
from sklearn.metrics import roc_auc_score

import hashweave as hw
from hashweave.serving.encoder import RowEncoder
from hashweave.serving.padded import padded_inputs
from hashweave.training.callbacks import CheckpointManager
from tests.cli.support import assert_same_run, saved
from tests.cli.test_torchrun import on_ranks
from tests.serving.test_export import runner

BUDGET = 3000
SETTINGS = {"budget": BUDGET, "epochs": 3, "top": "16", "batch_size": 512, "embedding_learning_rate": 0.02}
FLAGS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in SETTINGS.items())
OLD, NEW = range(1500), range(5000, 5200)
EFFECTS = 2 * np.random.default_rng(0).normal(size=6000)


def log(users, count, seed):
    """Synthetic rows whose label follows the user."""
    generator = np.random.default_rng(seed)
    users = generator.choice(users, count)
    labels = (generator.logistic(size=count) < EFFECTS[users]).astype(int)
    return {
        "user": [f"u{user}" for user in users],
        "city": generator.choice(["a", "b"], count),
        "label": labels,
    }


def write(name, rows):
    pyarrow.csv.write_csv(pyarrow.table(rows), name)


def auc(folder, users):
    rows = log(users, 5000, 9)
    return roc_auc_score(rows["label"], hw.load(folder).predict(rows))


@pytest.fixture(scope="module")
def trained():
    return hw.Classifier(**SETTINGS, device="cpu").fit(log(OLD, 24_000, 0), "label")


def test_codes_beat_hashing_within_the_budget(hashweave, real_device, trained):
    write("log.csv", log(OLD, 24_000, 0))
    report = hashweave(f"train log.csv --out m {FLAGS} --device {real_device}")
    assert "They are learned codes" in report
    assert "Training took 301 kB of memory" in report  # three tables of 1,504 x 16, and 8 bytes a row
    hashed = re.findall(r"log loss (\S+)", hashweave.notes.split("get rows of their own")[0])
    assert saved("m")["training"]["validation"]["logloss"] < min(map(float, hashed)) - 0.01
    assert auc("m", OLD) > 0.82
    sizes = json.loads(hashweave("evaluate m log.csv --json"))
    assert 0.9 * BUDGET < sizes["embedding_bytes"] <= BUDGET
    state = hw.load("m").model.stored_state()
    stored = sum(tensor.nbytes for name, tensor in state.items() if name.startswith("embeddings"))
    assert 0 < stored - sizes["embedding_bytes"] < 500  # the settings, the names, and room for a header
    if real_device == "cpu":
        trained.save("fitted")
        assert saved("fitted")["weights_sha256"] == saved("m")["weights_sha256"]


def test_the_reported_figures_are_those_of_the_codes(trained):
    valid = log(OLD, 3000, 1)
    model = hw.Classifier(**SETTINGS).fit(log(OLD, 24_000, 0), "label", eval_set=valid)
    assert model.model_.architecture.scheme == "codes"
    assert model.validation_["logloss"] == pytest.approx(model.evaluate(valid)["logloss"], abs=1e-6)
    assert trained.feature_importances_[0] > 0.99


def test_the_hashed_model_stays_where_ids_tell_nothing(tmp_path):
    rows = log(OLD, 12_000, 0)
    model = hw.Classifier(**SETTINGS).fit(rows | {"label": rows["city"] == "a"}, "label")
    model.save(tmp_path)
    assert saved(tmp_path)["architecture"]["scheme"] == "robe"
    assert not list(tmp_path.glob("*.state"))


def test_torchs_default_dtype_changes_nothing(trained):
    rows = log(OLD, 24_000, 0)
    expected = trained.predict_proba(rows)
    torch.set_default_dtype(torch.float64)
    try:
        found = hw.Classifier(**SETTINGS, device="cpu").fit(rows, "label").predict_proba(rows)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(found, expected)


def test_a_single_model_stays_hashed(hashweave):
    write("log.csv", log(OLD, 24_000, 0))
    hashweave(f"train log.csv --out m {FLAGS} --single-model")
    assert saved("m")["architecture"]["scheme"] == "robe"


@pytest.mark.parametrize("changes", [{}, {"epochs": 1, "batch_size": 2048}], ids=["early", "last"])
def test_a_callback_that_stops_ends_the_whole_training(changes):
    seen = []
    model = hw.Classifier(**SETTINGS | changes)
    model.fit(log(OLD, 24_000, 0), "label", callbacks=[lambda result: not seen.append(result)])
    assert len(seen) == len(model.history_) == 1


def test_ids_of_the_held_out_rows_get_codes():
    latest = log([*OLD[:100], *NEW[:100]], 2400, 1)
    rows = {name: np.append(earlier, latest[name]) for name, earlier in log(OLD, 24_000, 0).items()}
    model = hw.Classifier(**SETTINGS).fit(rows, "label")
    assert model.model_.architecture.scheme == "codes"
    assert model.evaluate(log(NEW[:100], 5000, 2))["auc"] > 0.75


def test_nights_learn_new_ids_and_keep_the_absent_ones(hashweave, trained, real_device):
    trained.save("m")
    before = auc("m", OLD)
    with pytest.warns(UserWarning, match="unknown"):
        assert auc("m", NEW) < 0.6
    for night in range(3):
        write(f"{night}.csv", log(NEW, 3000, night))
        hashweave(f"train {night}.csv --init-from m --out m --overwrite --device {real_device}")
    assert auc("m", NEW) > 0.8
    assert auc("m", OLD) > before - 0.02
    assert hw.load("m").model.embedding_bytes <= BUDGET
    assert len(list(Path("m").glob("*.state"))) == 1


@pytest.mark.slow
def test_many_small_nights_forget_nothing(trained):
    model = copy.deepcopy(trained)
    for night in range(10):
        model.partial_fit(log(OLD, 100, night + 1), "label")
    rows = log(OLD, 5000, 0)
    assert model.evaluate(rows)["auc"] > trained.evaluate(rows)["auc"] - 0.01


@pytest.mark.slow
def test_a_night_with_empty_lists_keeps_their_codes():
    rows = log(OLD, 24_000, 0)
    rows["tags"] = rows.pop("user")
    model = hw.Classifier(**SETTINGS, multi={"tags": "|"}).fit(rows, "label")
    before = model.evaluate(rows)["auc"]
    assert model.model_.architecture.scheme == "codes"
    model.partial_fit(
        {"tags": [""] * 3000, "city": rows["city"][:3000], "label": rows["label"][:3000]}, "label"
    )
    assert model.evaluate(rows)["auc"] > before - 0.01


def test_few_new_ids_pass_for_known_ones_where_all_were_frequent(trained):
    rows = {"user": [f"new{user}" for user in range(2000)], "city": ["a"] * 2000}
    with pytest.warns(UserWarning, match="unknown"):
        chances = trained.predict_proba(rows)[:, 1]
    assert (abs(chances - np.median(chances)) > 0.01).mean() < 0.05


def test_too_many_new_columns_are_refused_with_the_budget_that_they_need(trained):
    rows = log(OLD, 400, 1)
    with pytest.raises(ValueError, match=r"need a budget of 3\d\d\d bytes"):
        copy.deepcopy(trained).partial_fit(rows | {f"c{index}": rows["city"] for index in range(45)}, "label")


def test_a_pickle_trains_further_and_gains_columns(trained):
    model = pickle.loads(pickle.dumps(trained))
    rows = log(NEW, 4000, 1)
    rows = {"user": ["nobody"] * 4000, "city": rows["city"], "shop": rows["user"], "label": rows["label"]}
    model.partial_fit(rows, "label")
    assert model.evaluate(rows)["auc"] > 0.8
    old = log(OLD, 5000, 2)
    assert model.evaluate(old)["auc"] > trained.evaluate(old)["auc"] - 0.05


def test_a_night_that_validates_worse_keeps_the_codes(hashweave, trained):
    trained.save("old")
    rows = log(OLD, 6000, 1)
    write("flipped.csv", rows | {"label": 1 - rows["label"]})
    write("valid.csv", log(OLD, 3000, 2))
    hashweave("train flipped.csv --valid valid.csv --init-from old --out m --device cpu")
    assert "its weights are kept" in hashweave.notes
    assert all(saved("m")[key] == saved("old")[key] for key in ("weights_sha256", "training_sha256"))


def test_serving_needs_no_list_of_ids_and_training_does(hashweave, trained):
    trained.save("m")
    write("log.csv", log(OLD, 500, 1))
    expected = hashweave("predict m log.csv")
    (state,) = Path("m").glob("training-*.state")
    state.write_bytes(state.read_bytes()[:-1])
    assert f"{state.name} does not match its checksum" in hashweave(
        "train log.csv --init-from m --out n", fails=True
    )
    assert hashweave("predict m log.csv") == expected
    state.unlink()
    assert hashweave("predict m log.csv") == expected
    assert "without its file training-*.state" in hashweave("train log.csv --init-from m --out n", fails=True)


def test_a_run_resumes_bit_for_bit_from_each_stage(hashweave, monkeypatch):
    write("log.csv", log(OLD, 24_000, 0))
    usual = CheckpointManager.on_step
    copies = {}

    def on_step(manager, trainer):
        usual(manager, trainer)
        stage = (trainer.model.architecture.scheme, "validation" in trainer.model.record)
        if trainer.step == 20:
            copies[stage] = shutil.copytree("unbroken", f"stage-{len(copies)}")

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointManager, "on_step", on_step)
        hashweave(f"train log.csv --out unbroken {FLAGS} --checkpoint-every 20 --device cpu")
    assert len(copies) == 4
    for folder in list(copies.values())[1:]:
        hashweave(f"train log.csv --out {folder} --resume --device cpu")
        assert "resuming after step 20" in hashweave.notes
        assert_same_run(folder, "unbroken")


@pytest.mark.parametrize("form", ["onnx", "pt2"])
@pytest.mark.slow
def test_lists_weights_and_many_classes_are_coded_and_exported(hashweave, form):
    pytest.importorskip("onnxruntime")
    generator = np.random.default_rng(0)
    tags = generator.integers(1200, size=(24_000, 2))
    rows = {
        "tags": [f"t{first}|t{second}" * bool(first % 50) for first, second in tags],
        "once": [f"o{row}" for row in range(len(tags))],
        "price": generator.random(len(tags)),
        "weight": 1e-6 * generator.integers(1, 4, len(tags)),
        "label": np.digitize(EFFECTS[tags].sum(1), [-1, 1]),
    }
    write("log.csv", rows)
    hashweave(f"train log.csv --out m {FLAGS} --multi tags:| --categorical once --weight weight")
    assert saved("m")["architecture"]["scheme"] == "codes"
    predictor = hw.load("m")
    rows = {name: values[:300] for name, values in rows.items()}
    expected = predictor.predict(rows)
    assert (expected.argmax(1) == rows["label"]).mean() > 0.75
    hashweave(f"export m --format {form} --out graph.{form}")
    inputs = padded_inputs(next(RowEncoder(predictor.model.schema).encode(rows)), predictor.model.schema)
    np.testing.assert_allclose(runner(f"graph.{form}", form)(inputs), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="torchrun is tested on Linux alone")
def test_two_ranks_learn_codes_and_go_on_from_them(hashweave):
    write("log.csv", log(OLD, 24_000, 0))
    write("night.csv", log(NEW, 4000, 1))
    statuses, notes = on_ranks(2, [f"train log.csv --out m {FLAGS}", "train night.csv --init-from m --out n"])
    assert statuses == [0, 0], notes
    assert saved("n")["architecture"]["scheme"] == "codes"
    assert min(auc("m", OLD), auc("n", OLD), auc("n", NEW)) > 0.8
