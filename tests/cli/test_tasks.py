"""Regression, several targets, sequences and recommendation, from the command line."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score

import hashweave as hw
from hashweave.serving.encoder import RowEncoder
from hashweave.serving.padded import padded_inputs
from tests.cli.support import assert_same_run, copies_at_step, saved, write_log
from tests.estimators.support import browsing, episodes, tastes, watch_times

RECOMMEND = "--task recommend --dim 16 --epochs 2"
FORMS = [pytest.param("onnx", marks=pytest.mark.slow), "pt2"]


def run_graph(path, inputs):
    if path.endswith("pt2"):
        return torch.export.load(path).module()(*map(torch.from_numpy, inputs.values())).numpy()
    return pytest.importorskip("onnxruntime").InferenceSession(path).run(None, inputs)[0]


def test_a_recommender_from_files_to_its_lists(hashweave):
    log = tastes().replace({"item_id": {"g0-0": "=cmd", "g0-1": "a,b", "g0-2": "007"}})
    log.to_csv("log.csv", index=False)
    assert "of 80 items' ids" in hashweave(f"train log.csv --out m {RECOMMEND} --device cpu")
    model = hw.Recommender(dim=16, epochs=2, device="cpu").fit(log)
    assert np.array_equal(hw.load("m").item_vectors()[1], model.item_vectors()[1])
    Path("new.csv").write_text("User ID;Item ID\n+49;g0-5\n0012;\n")
    Path("few.csv").write_text('item_id\n=cmd\n"a,b"\n007\ng0-5\ng3-3\n')
    Path("not.csv").write_text("item_id\ng3-3\n")
    command = "recommend m new.csv -k 4 --allow few.csv --deny not.csv --device cpu"
    printed = pd.read_csv(io.StringIO(hashweave(command)), dtype=str)
    hashweave(f"{command} --out best.parquet")
    table = pd.read_parquet("best.parquet")
    assert table["user"].tolist() == ["+49"] * 3 + ["0012"] * 4 and set(table["item"][:3]) == {
        "=cmd",
        "a,b",
        "007",
    }
    assert (
        printed["user"][0] == "+49"
        and printed["item"].tolist() == table["item"].replace("=cmd", "'=cmd").tolist()
    )
    assert hashweave("recommend m not.csv --similar -k 1").splitlines()[1].startswith("g3-3,g3-")
    log[::2].to_csv("before.csv", index=False)
    log[1::2].to_csv("after.csv", index=False)
    report = json.loads(hashweave("evaluate m after.csv --history before.csv -k 5 --json --device cpu"))
    assert report == pytest.approx(hw.Recommender.load("m", "cpu").evaluate(log[::2], log[1::2], 5), abs=0.01)
    assert "mean model" in hashweave("inspect m") and "the item" in hashweave(
        "inspect log.csv --task recommend"
    )
    hashweave("train before.csv --out night --init-from m --epochs 1")
    assert hw.load("night").item_vectors()[1].shape == (80, 16)
    assert hw.load("m").recommend(log[:1], allow=Path("not.csv"))["item"].tolist() == ["g3-3"]
    Path("bare").write_text("1\n2\n")
    for command, message in {
        "recommend m new.csv --allow bare": "under the name 'item_id'",
        "recommend m new.csv --out best.xlsx": "It may end in .csv",
        "predict m new.csv": "Use recommend",
        "evaluate m after.csv": "--history",
        "recommend m new.csv --out new.csv": "would replace one of the inputs",
        "train log.csv --out n --init-from m --task classify": "has --task recommend",
        "train log.csv --out n --init-from m --time user_id": "has no --time",
        "train log.csv --out n --task recommend --weight user_id": "--weight applies to --task classify and",
        "train log.csv --out n --user user_id": "--user applies to --task recommend",
        "train log.csv --out n": "--task recommend",
    }.items():
        assert message in hashweave(command, fails=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("flags", ["", "--time step"])
def test_a_recommender_exports_a_user_tower_and_its_items(hashweave, flags, form):
    episodes(60).to_csv("log.csv", index=False)
    hashweave(f"train log.csv --out m {RECOMMEND} --batch-size 30 --budget 600 {flags}")
    hashweave(f"export m --out tower.{form}")
    items = pd.read_parquet("tower.items.parquet")
    rows = pd.Index(items["item"]).get_indexer(["3", "20", "4"])
    inputs = {"items": np.array([[*rows, -7], [99, 99, 99, 99]]), "lengths": np.array([3, 0])}
    scores = run_graph(f"tower.{form}", inputs) @ np.stack(items["vector"]).T
    histories = {"user_id": [0, 0, 0, 1], "item_id": ["3", "20", "4", None], "step": [1, 2, 3, None]}
    result = hw.load("m").recommend(histories, k=40, exclude_seen=False)
    found = scores[result["user"], pd.Index(items["item"]).get_indexer(result["item"])]
    np.testing.assert_allclose(found, result["score"], atol=1e-4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "flags",
    [
        "--loss squared",
        "--loss tweedie --model linear",
        "--task classify --model dlrm",
    ],
)
@pytest.mark.slow
def test_several_targets_and_a_sequence_export(hashweave, flags, form):
    frame = browsing(300)
    frame["other"] = (1.7e9 if "squared" in flags else 0) + frame["item"] % 3
    frame.to_csv("log.csv", index=False)
    task = "" if "--task" in flags else "--task regress"
    hashweave(
        f"train log.csv --out m {task} {flags} --label label,other --epochs 1"
        " --sequence last_items:| --sequence-length 8"
    )
    assert "outputs: label" in hashweave(f"export m --out m.{form}")
    predictor = hw.load("m")
    (rows,) = RowEncoder(predictor.model.schema).encode(frame)
    found = run_graph(f"m.{form}", padded_inputs(rows, predictor.model.schema))
    np.testing.assert_allclose(found, predictor.predict(frame), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "flags",
    [f"{RECOMMEND} --time step --budget 600", "--task regress --label step,item_id --loss huber --epochs 2"],
    ids=["recommend", "regress"],
)
def test_a_stopped_training_resumes_to_the_same_model(hashweave, flags):
    episodes(100).to_csv("log.csv", index=False)
    command = f"train log.csv {flags} --device cpu --batch-size 16"
    with copies_at_step(3, "unbroken") as copies:
        hashweave(f"{command} --out unbroken --checkpoint-every 3")
    assert len(copies) >= 2  # of the epochs, and of the last passes
    for folder in copies:
        hashweave(f"{command} --out {folder} --resume")
        assert "resuming after step 3" in hashweave.notes
        assert_same_run(folder, "unbroken")
    assert "already holds" in hashweave(f"{command} --out unbroken --resume")


def test_a_wrong_task_names_the_right_one(hashweave):
    frame, means, _ = watch_times()
    frame.assign(
        label=(200 * means).astype(int), rating=means.round(1), kind=np.where(means > 1, "a", "b"), one=1
    ).to_csv("log.csv", index=False)
    Path("log.svm").write_text("".join(f"{int(200 * mean)} 1:{mean}\n" for mean in means))
    for flags, message in {
        "log.csv --model linear": "as an amount would. To predict an amount, use --task regress",
        "log.svm": "use --task regress",
        "log.csv --label rating": "use --task regress",
        "log.csv --loss huber": "--loss applies to --task regress",
        "log.csv --label one": "use --task recommend",
        "log.csv --label kind --task regress": "use --task classify",
        "log.csv --task regress --negative-rate 0.5": "--negative-rate applies to --task classify",
        "log.csv --task regress --tweedie-power 1.2": "only to --loss tweedie",
    }.items():
        assert message in hashweave(f"train {flags} --out m", fails=True)
    hashweave("train log.csv --model linear --task classify --epochs 1 --out classes")
    assert len(hw.load("classes").classes) > 100
    assert "Use predict" in hashweave("recommend classes log.csv", fails=True)
    hashweave("train log.svm --task regress --out m")
    assert json.loads(hashweave("evaluate m log.svm --json"))["r2"] > 0.95
    assert "predicts amounts" in hashweave("predict m log.svm --labels", fails=True)


def test_groups_and_importances(hashweave):
    labels, _ = write_log("log.csv", 3000, 0)
    frame = pd.read_csv("log.csv")
    frame["query"] = pd.Series(np.arange(3000) // 10).where(frame.index % 7 > 0)
    frame["$noise$"] = np.random.default_rng(1).normal(size=3000)
    frame.to_csv("log.csv", index=False)
    hashweave("train log.csv --out m --model linear --drop query --epochs 2")
    report = json.loads(hashweave("evaluate m log.csv --group query --importance --plot rises.png --json"))
    predictor = hw.load("m")
    frame["chance"] = predictor.predict(frame)
    groups = [rows for _, rows in frame.groupby("query")]
    mixed = [rows for rows in groups if rows["label"].nunique() == 2]
    aucs = [roc_auc_score(rows["label"], rows["chance"]) for rows in mixed]
    assert report["gauc"] == pytest.approx(np.average(aucs, weights=list(map(len, mixed))))
    ndcgs = [ndcg_score([rows["label"]], [rows["chance"]]) for rows in groups if rows["label"].any()]
    assert report["ndcg"] == pytest.approx(np.mean(ndcgs))
    for name, rise in report["importance"].items():
        shuffled = frame.assign(**{name: np.random.default_rng(5).permutation(frame[name])})
        assert rise == pytest.approx(
            log_loss(labels, predictor.predict(shuffled)) - report["logloss"], rel=0.2, abs=0.002
        )
    assert Path("rises.png").read_bytes().startswith(b"\x89PNG")
    assert hashweave("evaluate m log.csv --importance").splitlines()[-3].startswith("user_id")
    assert "no column 'session'" in hashweave("evaluate m log.csv --group session", fails=True)


@pytest.mark.parametrize("flags", ["", "--drop when", "--categorical when"])
@pytest.mark.parametrize("as_dates", [False, True])
def test_validation_takes_the_latest_rows_of_a_named_column(hashweave, flags, as_dates):
    days = np.random.default_rng(0).permutation(400) % 50
    when = (
        (pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")).strftime("%d/%m/%Y") if as_dates else days
    )
    frame = pd.DataFrame(
        {"when": when, "x": days % 2, "label": np.where(days >= 45, 1000 + days % 2, days % 2)}
    )
    frame.to_csv("log.csv", index=False)
    hashweave(f"train log.csv --out m --task regress --model linear --epochs 1 --time when {flags}")
    assert "40 validation rows, the latest by 'when'" in hashweave.notes
    assert saved("m")["schema"]["scales"]["label"][0] < 1
    assert ("when" in hw.load("m").columns) == ("drop" not in flags)


@pytest.mark.parametrize("model", ["dcn", "linear"])
def test_fewer_negatives_leave_the_probabilities_calibrated(hashweave, model):
    generator = np.random.default_rng(0)
    users = generator.integers(10, size=40_000)
    chances = 0.01 * (1 + users)
    pd.DataFrame({"user_id": users, "label": generator.random(len(users)) < chances}).to_csv(
        "log.csv", index=False
    )
    hashweave(f"train log.csv --out m --model {model} --negative-rate 0.1 --single-model")
    record = saved("m")["training"]
    assert (
        record["rows"] == pytest.approx(36_000 * (0.055 + 0.0945), rel=0.05)
        and record["validation"]["rows"] == 4000
    )
    predicted = hw.load("m").predict({"user_id": range(10)})
    assert predicted.mean() == pytest.approx(0.055, rel=0.1) and predicted[9] > 4 * predicted[0]
    assert "keeps none" in hashweave("train log.csv --out n --negative-rate 1e-9", fails=True)


def test_of_two_named_classes_the_commoner_is_sampled(hashweave):
    labels = np.where(np.arange(1000) % 10 == 0, "click", "skip")
    pd.DataFrame({"x": np.arange(1000) % 7, "label": labels}).to_csv("log.csv", index=False)
    hashweave("train log.csv --out m --model linear --negative-rate 0.2 --epochs 1")
    assert "of the 810 rows of class 'skip' are kept" in hashweave.notes
