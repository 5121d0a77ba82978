"""`sweep`, and the log and plot that `train` leaves."""

import csv
import importlib.util
import json
import statistics
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import hashweave as hw
from hashweave.data.schema import Schema
from hashweave.models.neural import Architecture
from hashweave.models.table import FrequentRows
from hashweave.schemes.hashing import table_salts
from hashweave.training import sweep
from hashweave.training.baselines import Baseline
from tests.cli.support import write_log


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def assert_is_drawn(path):
    if importlib.util.find_spec("matplotlib"):
        assert Path(path).read_bytes().startswith(b"\x89PNG")


@pytest.mark.plots
def test_train_leaves_a_log_and_a_plot(hashweave, monkeypatch):
    write_log("log.csv", 3000, 0)
    hashweave("train log.csv --out m --epochs 6 --device cpu")  # a GPU's checks are in bfloat16
    log, record = rows_of("m/learning-curve.csv"), json.loads(Path("m/model.json").read_text())["training"]
    best = min(log, key=lambda row: float(row["logloss"]))
    assert [float(row["epoch"]) for row in log] == [1, 2, 3, 4, 5, 6]
    assert (float(best["epoch"]), float(best["auc"])) == (record["best_epoch"], record["validation"]["auc"])
    assert 0.5 < float(log[-1]["training_logloss"]) < float(log[0]["training_logloss"]) < 0.7
    assert_is_drawn("m/learning-curve.png")

    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    hashweave("train log.csv --out m --epochs 1 --overwrite")
    assert len(rows_of("m/learning-curve.csv")) == 1
    assert not Path("m/learning-curve.png").exists()


def test_train_does_not_replace_a_users_file_of_that_name(hashweave):
    write_log("learning-curve.csv", 600, 0)
    assert "learning-curve.csv already exists" in hashweave("train learning-curve.csv --out .", fails=True)
    assert "one of the inputs" in hashweave("train learning-curve.csv --out . --overwrite", fails=True)
    assert len(rows_of("learning-curve.csv")) == 600


def test_the_calibration_curve_is_of_the_weighted_validation_rows(hashweave):
    Path("log.csv").write_text("label,item,w\n" + "0,a,1\n0,a,1\n1,a,2\n1,b,3\n0,b,1\n" * 200)
    Path("valid.csv").write_text(Path("log.csv").read_text())
    hashweave("train log.csv --valid valid.csv --weight w --model linear --out m")
    predicted, observed = json.loads(Path("m/model.json").read_text())["training"]["calibration_curve"]
    np.testing.assert_allclose(predicted, hw.load("m").predict({"item": ["a", "b"]}), atol=1e-5)
    assert observed == [0.5, 0.75]


def test_sweep(hashweave, real_device):
    write_log("log.csv", 3000, 0)
    options = f"log.csv --epochs 4 --drop request --device {real_device}"
    printed = hashweave(f"sweep {options} --budgets 10kB,300 --seeds 2 --out s")
    results = rows_of("s/sweep.csv")
    assert len({(row["method"], row["budget"], row["seed"]) for row in results}) == len(results) == 13 * 2 * 2
    assert all(int(row["embedding_bytes"]) <= int(row["budget"]) for row in results)

    def aucs(method, budget):
        return [
            float(row["auc"]) for row in results if (row["method"], int(row["budget"])) == (method, budget)
        ]

    for kind in (
        "hashing trick",
        "frequency cut-off",
    ):  # for 40 users, 300 bytes hold 4 rows, or 36 in 4 bits
        crowded = max(aucs(f"{kind}, dim 16, 32 bits", 300))
        assert crowded + 0.03 < min(aucs(f"{kind}, dim 16, 32 bits", 10_000))
        assert crowded + 0.03 < min(aucs(f"{kind}, dim 16, 4 bits", 300))
    (line,) = (line for line in printed.splitlines() if line.startswith("hashweave"))
    assert line.split()[1::2] == [f"{statistics.mean(aucs('hashweave', size)):.4f}" for size in (300, 10_000)]
    assert_is_drawn("s/sweep.png")

    hashweave(f"train {options} --budget 300 --seed 1 --out m")
    trained = json.loads(Path("m/model.json").read_text())["training"]["validation"]["auc"]
    assert trained == pytest.approx(aucs("hashweave", 300)[1], abs=0 if real_device == "cpu" else 0.01)
    assert "already exists" in hashweave(f"sweep {options} --budgets 1kB --out s", fails=True)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.01), (4, 0.12)])
def test_a_baseline_keeps_no_more_values_than_its_bits_hold(bits, error):
    schema = Schema("label", (), ("item",))
    model = Baseline(schema, Architecture("dcn", {}, 16, 16, 640, "float32", "robe"))
    model.bits = bits
    trained = model.embedding_weight.detach().clone()
    model.load_stored_state(model.stored_state())
    assert max(len(block.unique()) for block in model.embedding_weight.split(64)) <= 2**bits
    assert 0 < (model.embedding_weight - trained).norm() < error * trained.norm()
    assert model.embedding_bytes == 80 * bits + 10


def test_an_interrupted_sweep_keeps_its_finished_runs(hashweave, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    write_log("log.csv", 600, 0)
    monkeypatch.setattr(sweep.baselines, "hashing_trick", interrupt)
    hashweave("sweep log.csv --budgets 1kB --epochs 1 --out s", fails=True)
    assert [row["method"] for row in rows_of("s/sweep.csv")] == ["hashweave"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--budgets 1kB,much --out s", "is not a size"),
        ("--budgets 100 --out s", "which need 128"),
        ("--budgets 1kB --out log.csv/s", "is not a folder"),
    ],
)
def test_bad_sweeps(hashweave, options, cause):
    write_log("log.csv", 600, 0)
    assert cause in hashweave(f"sweep log.csv {options}", fails=True)
    assert not Path("s").exists()


def test_frequent_ids_have_rows_of_their_own():
    salts = table_salts(0, ("a", "b"))
    keys, order = (torch.tensor([-7, 5]) ^ salts).sort()
    weight = torch.cat([order, torch.tensor([2, 3])]).float()[:, None]
    table = FrequentRows(Schema("label", (), ("a", "b")), weight, keys)
    ids = torch.tensor([[-7, 5], [5, -7], [(2**63 - 1) ^ salts[0], 0]])
    assert table(ids)[..., 0].tolist() == [[0, 1], [2, 3], [2, 3]]
    bags = table(torch.tensor([-7, 5, 5, 5, 0]), torch.tensor([0, 2, 2, 3, 5]))
    assert bags[..., 0].tolist() == [[1, 1], [0, 2]]
