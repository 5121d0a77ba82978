import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from tests.cli.support import SHARED, needs_shared, write_libsvm


@pytest.mark.parametrize(
    ("keys", "size"),
    [(range(30), 150), ([2**64 - 1, *range(2**31, 2**31 + 28), 3], 10_000)],
    ids=["own", "hashed"],
)
def test_two_classes(hashweave, real_device, keys, size):
    write_libsvm("train", 4000, 1, keys=keys)
    labels, logits = write_libsvm("test", 2000, 2, keys=keys)
    hashweave(f"train train --out m --budget 10kB --device {real_device}")
    assert ("from 2,000 on share the slots" in hashweave.notes) == (size == 10_000)
    report = json.loads(hashweave(f"evaluate m test --json --device {real_device}"))
    assert report["auc"] > roc_auc_score(labels, logits[:, 1] - logits[:, 0]) - 0.01
    assert report["embedding_bytes"] == size


def test_unknown_keys_zeros_and_wild_values(hashweave, real_device):
    write_libsvm("train", 1000, 1)
    Path("train").write_text("1 1:1e38 2:-inf\n" + Path("train").read_text())
    hashweave(f"train train --out m --device {real_device}")
    Path("new").write_text("1\n1 2:0\n1 30:5 9000000000:1\n1 3:nan\n0:1e30 1:inf 2:-1e300\n")
    *empty, wild = map(float, hashweave(f"predict m new --device {real_device}").split())
    assert empty == [empty[0]] * 4
    assert 0 <= wild <= 1


@pytest.mark.plots
def test_many_classes_in_a_file_sorted_by_label(hashweave, real_device):
    classes = ("-1", "0", "2", "10")
    write_libsvm("train", 4000, 1, classes, sort=True)
    labels, logits = write_libsvm("test", 2000, 2, classes)
    hashweave(f"train train --out m --device {real_device}")
    report = json.loads(hashweave("evaluate m test --json"))
    chances = np.loadtxt(hashweave("predict m test").splitlines())
    assert (
        report["accuracy"]
        == np.mean(chances.argmax(1) == labels)
        > np.mean(logits.argmax(1) == labels) - 0.02
    )
    assert (report["auc"], report["logloss"]) == (None, pytest.approx(log_loss(labels, chances)))
    assert hashweave("predict m test --labels").split() == [classes[best] for best in chances.argmax(1)]
    Path("new").write_text("3 1:1\n")
    assert "line 1: column 'label' holds '3', which is not among" in hashweave("evaluate m new", fails=True)
    assert "needs two classes" in hashweave("sweep train --budgets 1kB --out s", fails=True)


@pytest.mark.parametrize("network", ["linear", "dcn"])
def test_words_as_classes_and_ids_as_keys(hashweave, network):
    Path("log.csv").write_text("label,item\n" + "spam,a\nham,b\n" * 200)
    hashweave(f"train log.csv --out m --model {network}")
    assert "the probabilities are of class 'spam'" in hashweave.notes
    assert float(hashweave("predict m log.csv").split()[0]) > 0.9
    assert hashweave("predict m log.csv --labels").split()[:2] == ["spam", "ham"]


def test_sweep_has_no_baselines(hashweave):
    write_libsvm("train", 2000, 1)
    *_, last = hashweave("sweep train --budgets 32,1kB --seeds 1 --out s").splitlines()
    name, tight, ample = last.split()
    assert (name, float(tight) + 0.05 < float(ample)) == ("hashweave", True)


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        ("", "--model dcn", "Sparse rows train --model linear"),
        ("", "--weight w", "no columns for a setting to name"),
        ("", "--decimal comma", "libsvm has decimal points"),
        ("0.5 1:1", "", "line 101: column 'label' holds '0.5'"),
        ("l 1:1", "", "line 101: column 'label' holds 'l'"),
        ("11 1:1", "", "too rare to be a class"),
        ("".join(f"{label} 1:1\n" for label in range(9)) * 3, "--budget 32", "one key takes 37"),
    ],
)
def test_failures(hashweave, rows, flags, cause):
    Path("train").write_text("1 1:1\n0 2:1\n" * 50 + rows)
    assert cause in hashweave(f"train train --out m {flags}", fails=True)
    assert not Path("m").exists()


@needs_shared
@pytest.mark.parametrize(
    ("name", "metric", "least"),
    [("rcv1", "auc", 0.94), pytest.param("news20", "accuracy", 0.78, marks=pytest.mark.slow)],
)
def test_real_text(hashweave, real_device, name, metric, least):
    Path("data").symlink_to(SHARED)
    hashweave(f"train data/{name}_train.svm.gz --out m --device {real_device}")
    assert json.loads(hashweave(f"evaluate m data/{name}_test.svm.gz --json"))[metric] >= least


def test_stray_labels_are_skipped_on_request_and_spellings_merge(hashweave):
    Path("log.csv").write_text("label,item\n" + "spam,a\nham,b\nSPAM,a\n" * 100 + "hma,b\n")
    hashweave("train log.csv --out m --model linear --skip-bad-rows")
    assert "skipped 1 bad row of 301" in hashweave.notes
    saved = json.loads(Path("m/model.json").read_text())
    assert (saved["schema"]["classes"], saved["training"]["skipped_rows"]) == (["ham", "spam"], 1)


def test_files_with_0_and_files_with_minus_1_are_binary(hashweave):
    for name in ("0", "-1"):
        Path(f"day{name}").write_text(f"1 1:1\n{name} 2:1\n" * 100)
    assert "AUC 1.0000" in hashweave("train day0 day-1 --out m")


@pytest.mark.parametrize("form", ["libsvm", "csv"])
def test_dense_numbers_far_from_zero(hashweave, real_device, form):
    draw = np.random.default_rng(0)
    years, sizes = draw.integers(1990, 2020, 4000), draw.integers(1, 1000, 4000)
    logits = (years - 2005) / 5 - (sizes - 500) / 200
    labels = (draw.logistic(size=4000) < logits).astype(int)
    header, row = ("", "{} 1:{} 2:{}\n") if form == "libsvm" else ("label,age,size\n", "{},{},{}\n")
    Path("log").write_text(header + "".join(map(row.format, labels, years, sizes)))
    hashweave(f"train log --out m --model linear --device {real_device}")
    best = log_loss(labels, 1 / (1 + np.exp(-logits)))
    assert json.loads(hashweave("evaluate m log --json"))["logloss"] < best + 0.005
