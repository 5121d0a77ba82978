import json
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from tests.cli.support import SHARED, needs_shared, saved, write_log
from tests.support import run_python


@pytest.mark.parametrize("network", ["dcn", "dlrm"])
def test_train_evaluate_and_predict(hashweave, real_device, network):
    write_log("a.csv", 3000, 0)
    write_log("b.csv", 3000, 1)
    labels, best = write_log("test.csv", 5000, 2)
    hashweave(
        f"train a.csv b.csv --out m --budget 4010 --model {network} --drop request --device {real_device}"
    )
    report = json.loads(hashweave(f"evaluate m test.csv --json --device {real_device}"))
    assert list(report) == [
        "rows",
        "auc",
        "logloss",
        "accuracy",
        "calibration",
        "embedding_bytes",
        "model_bytes",
    ]
    assert report["rows"] == 5000
    assert 4000 < report["embedding_bytes"] <= 4010
    assert report["auc"] > best - 0.02

    printed = hashweave("predict m test.csv --device cpu")
    chances = np.array(printed.split(), float)
    assert (
        roc_auc_score(labels, chances),
        log_loss(labels, chances),
        chances.mean() / labels.mean(),
    ) == pytest.approx((report["auc"], report["logloss"], report["calibration"]), abs=1e-4)
    assert hashweave("predict m test.csv --out p.txt --device cpu") == ""
    assert Path("p.txt").read_text() == printed


@pytest.fixture
def model(hashweave):
    write_log("log.csv", 600, 0)
    hashweave("train log.csv --out m --budget 1kB --epochs 1 --device cpu")


def test_predict_takes_odd_values_new_ids_and_any_column_order(hashweave, model):
    rows = [
        ("x", f"new {index}", price)
        for index, price in enumerate(["-3", "-1", "", "1e30", "NaN", "inf", "-1e300"])
    ]
    Path("one.csv").write_text("request,user_id,price\n" + "".join(f"{a},{b},{c}\n" for a, b, c in rows))
    Path("two.csv").write_text(
        "price,label,user_id,request\n" + "".join(f"{c},?,{b},{a}\n" for a, b, c in rows[::-1])
    )
    chances = np.array(hashweave("predict m one.csv two.csv").split(), float).reshape(2, 7)
    assert ((chances > 0) & (chances < 1)).all()
    assert len(set(chances[0].round(5))) == 5  # a blank is as NaN, and 1e30 as inf
    np.testing.assert_allclose(chances[0], chances[1][::-1], rtol=1e-5)


def test_predict_keeps_what_its_destination_had(hashweave, model):
    Path("all.txt").write_text("earlier\n")
    with Path("all.txt").open("a") as file:
        hashweave(f"predict m log.csv --out /dev/fd/{file.fileno()}")
    assert Path("all.txt").read_text() == "earlier\n" + hashweave("predict m log.csv --out /dev/stdout")
    Path("all.txt").chmod(0o600)
    hashweave("predict m log.csv --out all.txt")
    assert Path("all.txt").stat().st_mode & 0o777 == 0o600


def test_rare_and_new_ids_share_a_prediction_and_a_large_budget_is_not_spent(hashweave):
    rows = [f"{row % 2},often {row % 2}\n{int(row % 10 > 0)},once {row}\n" for row in range(1000)]
    Path("log.csv").write_text("label,item\n" + "".join(rows))
    Path("new.csv").write_text("item\noften 0\noften 1\nonce 0\nonce 1\nnever\n")
    hashweave("train log.csv --out m")
    low, high, *rest = map(float, hashweave("predict m new.csv").split())
    assert low < 0.1 < 0.9 < high
    assert rest == pytest.approx([rest[0]] * 3, rel=1e-5)
    assert rest[0] == pytest.approx(0.9, abs=0.05)
    assert json.loads(hashweave("evaluate m log.csv --json"))["embedding_bytes"] < 30_000


def test_timestamps_keep_their_signal(hashweave):
    rows = (f"{row % 2},{1_700_000_000 + 3 * (row % 2)},a\n" for row in range(1000))
    Path("times.csv").write_text("label,time,item\n" + "".join(rows))
    assert "AUC 1.0000" in hashweave("train times.csv --out m --budget 1kB")


def test_a_seed_fixes_the_model(hashweave, model):
    def checksum(options):
        hashweave(f"train log.csv --out m --overwrite --budget 1kB --epochs 1 --device cpu {options}")
        return json.loads(Path("m/model.json").read_text())["weights_sha256"]

    assert checksum("--seed 1") == checksum("--seed 1") != checksum("--seed 2")


def test_training_stops_early_and_keeps_its_best_state(hashweave):
    write_log("noise.csv", 3000, 0, noise=True)
    write_log("valid.csv", 1000, 1, noise=True)
    best, last = re.search(
        r"epoch (\S+) of (\S+):", hashweave("train noise.csv --valid valid.csv --out m --budget 1MB")
    ).groups()
    assert float(best) < float(last) < 20
    recorded = json.loads(Path("m/model.json").read_text())["training"]["validation"]
    assert json.loads(hashweave("evaluate m valid.csv --json"))["logloss"] == pytest.approx(
        recorded["logloss"], rel=1e-6
    )


def test_ids_alone_and_a_file_sorted_by_label(hashweave):
    Path("sorted.csv").write_text("label,item\n" + "0,a\n" * 700 + "1,b\n" * 300)
    for network in ("dcn", "dlrm"):
        assert "AUC 1.0000" in hashweave(f"train sorted.csv --out {network} --model {network} --budget 1kB")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train log.csv absent.csv --out n", "absent.csv does not exist"),
        ("train zeros.csv --out n", "have label 0"),
        ("train log.csv --valid zeros.csv --out n", "validation rows have label 0"),
        ("train header.csv --out n", "no rows"),
        ("train log.csv --out m", "--overwrite"),
        ("train log.csv --out log.csv/n", "is not a folder"),
        ("train log.csv --out n --label click", "no column 'click'"),
        ("train log.csv --out n --drop typo", "no column 'typo'"),
        ("train log.csv --out n --drop price --numeric price", "only once"),
        ("train log.csv --out n --drop user_id,price", "no column left to learn from"),
        ("train log.csv --out n --budget 8B", "greater than or equal to 32"),
        ("train log.csv --out n --valid absent.csv --valid log.csv", "absent.csv does not exist"),
        ("train log.csv --out n --budget lots", "is not a size"),
        ("train log.csv --out n --device cuda:99", "not available"),
        ("evaluate m zeros.csv", "have label 0"),
        ("evaluate n log.csv", "n is not a model"),
        ("predict m log.csv --out log.csv", "would replace"),
        ("predict m log.csv bad.csv --out n", "bad.csv, line 2"),
    ],
)
def test_failures_exit_with_the_cause_and_leave_nothing(hashweave, model, command, cause):
    header = "user_id,price,label,request\n"
    for name, rows in {"zeros": "1,1,0,a\n" * 50, "header": "", "bad": "1,x,0,a\n"}.items():
        Path(f"{name}.csv").write_text(header + rows)
    assert cause in hashweave(command, fails=True)
    assert not Path("n").exists()


def test_only_the_memory_that_is_used_must_fit(hashweave, monkeypatch):
    write_log("log.csv", 600, 0)
    hashweave("train log.csv --out m --budget 999TB --epochs 1")
    monkeypatch.setattr("hashweave.models.base.TRAINING_COPIES", 10**9)
    assert "Lower --budget" in hashweave("train log.csv --out n", fails=True)


def test_a_full_disk_while_counting_names_the_remedy(hashweave, monkeypatch):
    def full():
        raise OSError(28, "No space left on device")

    write_log("log.csv", 600, 0)
    monkeypatch.setattr("hashweave.schemes.admission.scratch_file", full)
    assert "No space left on device. Set TMPDIR" in hashweave("train log.csv --out m", fails=True)


def test_a_loss_that_turns_nan_saves_no_model(hashweave):
    write_log("log.csv", 2000, 0)
    assert "NaN" in hashweave("train log.csv --out m --budget 1kB --learning-rate 1e30", fails=True)
    assert not Path("m").exists()


def test_demo_learns_the_planted_signal(hashweave, real_device):
    printed = hashweave(f"demo --rows 20000 --device {real_device}")
    reached, best = map(float, re.findall(r"0\.\d{4}", printed))
    assert 0.68 < reached < best < 0.9
    assert "MB; full tables would need 2.16 GB" in printed


def test_doctor_as_a_module():
    result = run_python("import runpy; runpy.run_module('hashweave', run_name='__main__')", "doctor")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"cpu .*: numba backend.*\n  self-test passed", result.stdout)
    assert re.search(r"cuda: none\. \w|cuda:0 .*: triton backend.*\n  self-test passed", result.stdout)


@needs_shared
@pytest.mark.slow
def test_real_criteo_rows_in_100_kilobytes(hashweave, real_device):
    Path("data").symlink_to(SHARED)
    hashweave(f"train data/criteo_train.tsv.gz --budget 100kB --out m --device {real_device}")
    report = json.loads(hashweave(f"evaluate m data/criteo_test.tsv.gz --json --device {real_device}"))
    assert report["rows"] == 4169
    assert 99_990 < report["embedding_bytes"] <= 100_000
    assert report["auc"] >= 0.745


def test_flags_shape_the_model(hashweave, real_device):
    _, best = write_log("log.csv", 3000, seed=0)
    flags = f"--model dlrm --dim 36 --bottom 9,5 --top 7 --batch-size 50 --epochs 3 --device {real_device}"
    hashweave(f"train log.csv --out m {flags}")
    architecture, training = saved("m")["architecture"], saved("m")["training"]
    assert (architecture["dim"], architecture["chunk"], training["batch_size"]) == (36, 16, 50)
    assert architecture["sizes"] == {"bottom": [9, 5], "top": [7]}
    assert json.loads(hashweave("evaluate m log.csv --json"))["auc"] > best - 0.03
    assert "already holds the model" in hashweave(f"train log.csv --out m {flags} --resume")
    for command, cause in {
        "--out m --resume --top 8": "trained with other settings",
        "--out n --init-from m --bottom 9": "has --bottom 9,5, which cannot change",
        "--out n --model linear --dim 8": "--dim does not apply to --model linear",
        "--out n --bottom 8": "--bottom does not apply to --model dcn",
        "--out n --model dlrm --bottom 8 --drop price": "no numeric column",
        "--out n --dim 512 --budget 100": "too little for --dim 512",
        "--out n --top 8,,4": "--top cannot be '8,,4'",
    }.items():
        assert cause in hashweave(f"train log.csv {command}", fails=True)
