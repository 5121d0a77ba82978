import json
import random
import shutil
from pathlib import Path

import pytest

from tests.support import ROOT


def write_day(name, day, new_ids=2):
    """Synthetic: each day has ids of its own, of which the odd ones are positive."""
    rows = (f"{row % new_ids % 2},{day}-{row % new_ids}\n" for row in range(2000))
    Path(name).write_text("click,item\n" + "".join(rows))


def chances(hashweave, folder, *items):
    Path("new.csv").write_text("\n".join(["item", *items]))
    return list(map(float, hashweave(f"predict {folder} new.csv").split()))


@pytest.mark.parametrize("network", ["dcn", "linear"])
def test_new_ids_get_in_and_old_ones_stay(hashweave, real_device, network):
    write_day("monday.csv", "a")
    write_day("tuesday.csv", "b")
    flags = f"--label click --model {network} --device {real_device}"
    hashweave(f"train monday.csv --out m {flags}")
    first, second = chances(hashweave, "m", "b-0", "b-1")
    assert first == pytest.approx(second, abs=1e-6)  # a matmul may round two equal rows apart
    hashweave(f"train tuesday.csv --out m --init-from m --overwrite {flags}")
    assert chances(hashweave, "m", "a-0", "a-1", "b-0", "b-1") == pytest.approx([0, 1, 0, 1], abs=0.2)


def auc(hashweave, folder, file):
    return json.loads(hashweave(f"evaluate {folder} {file} --json"))["auc"]


def write_users(name, users, rows):
    """Synthetic: the users of this file are its own, and the odd ones are positive."""
    chosen = random.Random(0).choices(range(users), k=rows)
    Path(name).write_text("label,user\n" + "".join(f"{user % 2},{name}-{user}\n" for user in chosen))


@pytest.mark.parametrize("network", ["dcn", "linear"])
def test_busy_nights_grow_the_model_and_forget_no_one(hashweave, real_device, network):
    days = {"monday": 50, "tuesday": 700, "wednesday": 1500}
    sizes = []
    for name, users in days.items():
        write_users(name, users, max(3000, 6 * users))
        start = "--init-from m --overwrite" if sizes else f"--model {network} --budget 2MB"
        hashweave(f"train {name} --out m --epochs 3 --device {real_device} {start}")
        sizes.append(json.loads(hashweave("evaluate m monday --json"))["embedding_bytes"])
    assert sizes[0] < sizes[1] < sizes[2] <= 2_000_000
    assert min(auc(hashweave, "m", name) for name in days) > 0.9


def test_new_ids_in_the_held_out_rows_evict_no_one(hashweave):
    write_users("monday", 100, 4000)
    write_users("late", 900, 2000)
    Path("early").write_text("label,user\n" + "0,monday-0\n1,monday-1\n" * 9000)
    hashweave("train monday --out m --epochs 3")
    hashweave("train early late --out n --init-from m --epochs 1")
    assert auc(hashweave, "n", "monday") > 0.99


@pytest.mark.parametrize("flags", ["--budget 30kB", "--budget 30kB --model linear"])
def test_a_night_stays_within_the_budget(hashweave, flags):
    write_users("monday", 20, 1000)
    write_users("tuesday", 5000, 15000)
    hashweave(f"train monday --out m --epochs 1 {flags}")
    hashweave("train tuesday --out n --init-from m --epochs 1")
    assert 15_000 < json.loads(hashweave("evaluate n tuesday --json"))["embedding_bytes"] <= 30_000


def test_growing_changes_no_prediction(hashweave):
    """Validation on the old day keeps the starting weights, since the new day's labels are noise."""
    keys = [3, 4, *(2**40 + key for key in range(20))]
    Path("monday.svm").write_text("".join(f"{index % 2} {key}:1\n" for index, key in enumerate(keys)) * 100)
    Path("tuesday.svm").write_text(
        "".join(f"1 {2**41 + key}:1\n0 {keys[1 + key % 2 * 2]}:1\n" for key in range(2000))
    )
    write_users("monday.csv", 20, 2000)
    Path("tuesday.csv").write_text(
        "label,user\n" + "".join(f"1,new-{user // 2}\n0,monday.csv-1\n" for user in range(2000))
    )
    for suffix, network in (("svm", "linear"), ("csv", "linear"), ("csv", "dcn")):
        hashweave(f"train monday.{suffix} --out m --model {network} --epochs 8 --overwrite")
        hashweave(
            f"train tuesday.{suffix} --valid monday.{suffix} --out n --init-from m --epochs 1 --overwrite"
        )
        assert "no evaluation beat the model" in hashweave.notes
        before, after = (json.loads(hashweave(f"evaluate {name} monday.{suffix} --json")) for name in "mn")
        assert after["embedding_bytes"] > 4 * before["embedding_bytes"]
        assert after["logloss"] == pytest.approx(before["logloss"], rel=1e-6)


@pytest.mark.parametrize("key", [50, 2**40])
def test_a_linear_model_grows_for_new_keys(hashweave, key):
    Path("monday").write_text("0 0:0.001\n1 1:0.001\n" * 500)
    Path("tuesday").write_text(f"0 {key}:1e6\n1 {key + 1}:1e6\n" * 500)
    hashweave("train monday --out m")
    hashweave("train tuesday --out n --init-from m")
    for day in ("monday", "tuesday"):
        assert json.loads(hashweave(f"evaluate n {day} --json"))["logloss"] < 0.05


def test_a_model_of_the_release_trains_on(hashweave):
    shutil.copytree(ROOT / "tests/fixtures/format-3/dcn", "old")
    schema = json.loads(Path("old/model.json").read_text())["schema"]
    names = [schema["label"], *schema["numeric"], *schema["categorical"], *schema["lists"]]
    Path("log.csv").write_text(
        "\n".join([",".join(names), *(",".join([str(row % 2)] * len(names)) for row in range(2000))])
    )
    assert "AUC 1.0000" in hashweave("train log.csv --out new --init-from old --drop w")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model dlrm", "has --model dcn, which cannot change"),
        ("--budget 100", "cannot shrink"),
        ("--drop item", "column 'item' is 'id', and cannot become 'dropped'"),
        ("--drop nonsense", "there is no column 'nonsense'"),
        ("--label item", "cannot become 'label'"),
    ],
)
def test_flags_cannot_change_the_model(hashweave, flags, cause):
    write_day("log.csv", "a")
    hashweave("train log.csv --out m --label click --epochs 1")
    assert cause in hashweave(f"train log.csv --out n --init-from m {flags}", fails=True)


@pytest.mark.parametrize("network", ["dcn", "linear"])
def test_a_day_that_teaches_nothing_leaves_the_model_as_it_was(hashweave, network):
    write_day("monday.csv", "a")
    Path("flipped.csv").write_text("click,item\n" + "1,a-0\n0,a-1\n" * 500)
    hashweave(f"train monday.csv --out m --label click --model {network} --epochs 2")
    hashweave("train flipped.csv --valid monday.csv --out n --init-from m --epochs 2")
    assert "no evaluation beat the model" in hashweave.notes
    assert chances(hashweave, "n", "a-0", "a-1") == chances(hashweave, "m", "a-0", "a-1")


def test_weights_can_come_and_go(hashweave):
    write_day("plain.csv", "a")
    Path("weighted.csv").write_text("click,item,w\n" + "0,a-0,2\n1,a-1,1\n" * 100)
    hashweave("train plain.csv --out m --label click --epochs 1")
    for flags, weight in (("weighted.csv --weight w", "w"), ("plain.csv --drop w", None)):
        hashweave(f"train {flags} --out m --init-from m --overwrite --epochs 1")
        assert json.loads(Path("m/model.json").read_text())["schema"]["weight"] == weight
