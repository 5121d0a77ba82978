"""Real processes, started by torchrun."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import hashweave as hw
from hashweave.data.sharding import file_owners
from tests.cli.support import assert_same_run, saved, write_libsvm, write_log
from tests.estimators.support import episodes, tastes
from tests.support import ROOT, torchrun

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torchrun is tested on Linux alone")


def on_ranks(count, commands):
    """Checks that the replicas were alike after every step. Returns the exit statuses, and stderr."""
    Path("commands").write_text("\n".join(commands))
    result = torchrun(count, ROOT / "tests/cli/rank.py")
    assert result.returncode == 0, result.stderr
    first, *others = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(count))
    assert others == [first] * (count - 1)
    return [own["status"] for own in first], result.stderr


def chances(hashweave, folder, file):
    return np.loadtxt(hashweave(f"predict {folder} {file} --device cpu").splitlines())


def write_inputs():
    write_log("one-batch", 252, 0)
    write_log("valid", 50, 3)
    write_libsvm("one-batch.svm", 32, 0, ("a", "b", "c"))
    write_libsvm("valid.svm", 50, 1, ("a", "b", "c"))
    Path("days").mkdir()
    for day, count in enumerate([9000, 3, 1500, 1500]):
        write_log(f"days/{day}", count, day + 10)
    Path("days/none").write_text("user_id,price,label\n")
    with Path("days/3").open("a") as file:
        file.write("\n1,cheap,1,r\n")
    write_log("test", 5000, 1)
    write_libsvm("sorted.svm", 3000, 1, ("-1", "0", "1"), sort=True)
    rows = Path("days/0").read_text().splitlines()
    Path("by-user").write_text("\n".join([rows[0], *sorted(rows[1:])]))
    twins = (f"{label},2024-01-{1 + item % 28:02},i{item},2\n" for label in (0, 1) for item in range(1503))
    Path("twins").write_text("label,day,item,count\n" + "".join(twins))
    log = episodes(45).sort_index()
    log.assign(odd=(log["item_id"] % 2).where(log.index % 3 > 0), ring=log["item_id"] % 3).to_csv(
        "episodes", index=False
    )
    tastes(101).to_csv("tastes", index=False)  # the second rank's last batch is empty
    write_log("odd", 2 * 256 + 57, 2)  # 513 to train on: the second rank's last batch is empty


def test_two_ranks_match_one_process(hashweave, monkeypatch):
    monkeypatch.setattr("hashweave.models.neural.ID_DROPOUT", 0)
    write_inputs()
    steps = {
        "dcn": "one-batch --valid valid --batch-size 256 --epochs 1",
        "dlrm": "one-batch --valid valid --batch-size 256 --epochs 2 --model dlrm --multi request:-",
        "linear": "one-batch.svm --valid valid.svm --batch-size 32 --epochs 1",
    }
    runs = {
        "days": "days --skip-bad-rows --epochs 4",
        "next": "test --init-from days-{} --epochs 1",
        "sorted": "sorted.svm --epochs 3",
        "later": "sorted.svm --init-from sorted-{} --epochs 1",
        "by-user": "by-user --epochs 1",
        "twins": "twins --epochs 1 --weight count",
        "odd": "odd --epochs 2 --multi request:-",
        "odd-linear": "odd --epochs 2 --model linear --multi request:-",
        "heads": "episodes --label odd,ring --categorical item_id --epochs 2",
    }
    recommend = "--task recommend --dim 8 --budget 1kB --epochs 2 --batch-size"
    others = {
        "amounts": "episodes --task regress --label odd,ring --loss huber --categorical item_id --epochs 1",
        "fewer": "test --negative-rate 0.5 --epochs 1",
        "mean": f"tastes {recommend} 10",
        "ordered": f"episodes {recommend} 4 --time step",
    }
    commands = [f"train {own.format(2)} --out {name}-2" for name, own in (steps | runs | others).items()]
    statuses, notes = on_ranks(2, commands)
    assert statuses == [0] * 16, notes
    validations = {name: saved(f"{name}-2")["training"]["validation"] for name in others}
    assert saved("amounts-2")["schema"]["scales"]["ring"] == pytest.approx([1, 1.4826])
    assert validations["amounts"]["rows"] == 27 and validations["fewer"]["rows"] == 500
    assert validations["mean"]["users"] == 25 and validations["mean"]["recall@10"] > 0.8
    assert validations["ordered"]["users"] == 11 and validations["ordered"]["recall@10"] > 0.6
    assert notes.count("skipping days/3, line 1502") == notes.count("skipped 1 bad row of 12,004") == 1
    assert "it is sorted by 'user_id'" in notes
    assert "the latest by 'day'" in notes
    for name, flags in (steps | runs).items():
        hashweave(f"train {flags.format(1)} --out {name}-1 --device cpu")
        one, two = saved(f"{name}-1"), saved(f"{name}-2")
        assert (one["schema"], one["architecture"]) == (two["schema"], two["architecture"])
        if name == "twins":  # the ranks may take other rows of the day at the split
            assert two["training"]["validation"]["auc"] == pytest.approx(0.5, abs=1e-9)
            continue
        for key in ("rows", "skipped_rows", "batch_size"):
            assert one["training"][key] == two["training"][key]
        assert one["training"]["validation"]["rows"] == two["training"]["validation"]["rows"]
        if name in steps:
            file = flags.split()[0]
            np.testing.assert_allclose(
                *(chances(hashweave, f"{name}-{ranks}", file) for ranks in (1, 2)), atol=2e-6
            )
            assert two["training"]["validation"] == pytest.approx(one["training"]["validation"], abs=1e-5)
    one, two = (json.loads(hashweave(f"evaluate days-{ranks} test --json"))["auc"] for ranks in (1, 2))
    assert two == pytest.approx(one, abs=0.005)
    assert two > 0.75


@pytest.mark.slow
def test_three_ranks_stop_together_and_resume_bit_for_bit(hashweave):
    write_log("log", 6000, 0)
    Path("mixed").write_text("label,a\n" + "0,a\n1,b\n" * 511 + "-1,a\n1,b\n" * 300)
    train = "train log --epochs 2 --out"
    commands = [f"{train} unbroken", f"{train} stopped", f"{train} stopped --resume"]
    statuses, notes = on_ranks(
        3, [*commands, "train mixed --out no --classes 0 --classes 1", f"{train} no --seed RANK"]
    )
    assert statuses == [0, 143, 0, 1, 1], notes
    assert "rank 1 has other settings than rank 0" in notes
    assert "mixed has both 0 and -1 as labels" in notes
    assert_same_run("stopped", "unbroken")
    assert "already holds the model of this training" in hashweave(f"{train} unbroken --resume")


def test_the_command_itself(hashweave, real_device):
    """On a GPU this is NCCL, with one rank."""
    write_log("log", 3000, 0)
    result = torchrun(
        1 + (real_device == "cpu"), "-m", "hashweave", "train", "log", "--out", "m", "--device", real_device
    )
    assert (result.returncode, result.stdout.count("Saved m")) == (0, 1), result.stderr
    assert not re.search(r"hashweave/.*Warning", result.stderr)
    hashweave("train log --out alone --device cpu")
    aucs = [saved(folder)["training"]["validation"]["auc"] for folder in ("m", "alone")]
    assert aucs[0] == pytest.approx(aucs[1], abs=0.005)
    assert hw.load("m").predict({"user_id": [3], "price": [0.1]}) > 0.8


@pytest.mark.slow
def test_a_bad_row_on_one_rank_ends_all(hashweave):
    write_log("a", 600, 0)
    Path("b").write_text(Path("a").read_text() + "\n1,1,maybe,r")
    result = torchrun(2, "-m", "hashweave", "train", "a", "b", "--out", "m", "--device", "cpu")
    assert result.returncode
    assert "error: b, line 602: column 'label' holds 'maybe'" in result.stderr


def test_files_go_to_the_least_loaded_rank_or_to_all():
    assert file_owners([5, 9, 4, 1], 2) == [1, 0, 1, 0]
    assert file_owners([100, 3, 2], 2) == [None, 0, 1]
    assert file_owners([7], 1) == [0]


def test_a_checkpoint_resumes_on_another_count_of_ranks(hashweave):
    """Each item is in few rows, so a row that went unlearned would show. The splits differ in kind."""
    items = np.random.default_rng(0).permutation(6000) // 2
    logs = {
        "last": [f"{item % 2},i{item},2024-01-01" for item in items],
        "sorted": sorted(f"{item % 2},i{item},2024-01-01" for item in items),
        "latest": [f"{item % 2},i{item},2024-01-0{1 + row % 7}" for row, item in enumerate(items)],
    }
    commands = {}
    for (name, rows), network in zip(logs.items(), ("dcn", "linear", "linear"), strict=True):
        Path(name).mkdir()
        Path(f"{name}.csv").write_text("\n".join(["label,item,day", *rows]))
        commands[name] = f"train {name}.csv --model {network} --epochs 1 --resume --out {name}/stopped"
    statuses, notes = on_ranks(2, commands.values())
    assert statuses == [143] * 3, notes
    for name, command in commands.items():
        hashweave(f"{command} --device cpu")
        assert "it ran on 2 ranks" in hashweave.notes
        assert "resuming after step 16" in hashweave.notes
        if name != "last":
            chances = hw.load(f"{name}/stopped").predict(
                {"item": [f"i{item}" for item in items], "day": [None] * 6000}
            )
            assert np.mean((chances > np.median(chances)) == items % 2) > 0.99
