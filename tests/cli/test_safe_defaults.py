"""Default runs learn every row, leak no label, and name what they cannot know. All data is synthetic."""

import csv
import datetime
import json
import random
import warnings
from pathlib import Path

import pytest

import hashweave as hw
from tests.cli.support import saved
from tests.support import ROOT


def write(name, header, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def clicks(count):
    draw = random.Random(0)
    return [(int(draw.random() < item / 30), f"item{item}") for item in draw.choices(range(30), k=count)]


@pytest.mark.parametrize("flags", ["", "--model linear", "--model dlrm", "--init-from old"])
def test_the_held_out_rows_are_learned_but_not_before_they_are_reported(hashweave, real_device, flags):
    write("old.csv", ["label", "item"], clicks(4500))
    write("log.csv", ["label", "item"], clicks(4500) + [(1, "hit"), (0, "flop")] * 250)
    if "old" in flags:
        hashweave("train old.csv --out old --epochs 5")
    hashweave(f"train log.csv --out m --device {real_device} {flags}")
    assert saved("m")["training"]["validation"]["logloss"] > 0.65
    hit, flop = hw.load("m").predict({"item": ["hit", "flop"]})
    assert hit > flop + 0.3


@pytest.mark.parametrize("seed", range(3))
def test_unknown_ids_among_the_held_out_rows_do_not_end_the_training(hashweave, seed):
    newest = [*clicks(200), *[(1, "hit"), (0, "flop")] * 200]
    write("log.csv", ["label", "item"], clicks(5400) + random.Random(0).sample(newest, len(newest)))
    hashweave(f"train log.csv --out m --seed {seed}")
    hit, flop, unknown = hw.load("m").predict({"item": ["hit", "flop", "never seen"]})
    assert hit > flop + 0.3
    assert unknown == pytest.approx(0.5, abs=0.15)


def test_a_night_validates_on_rows_that_its_parent_has_not_learned(hashweave):
    draw = random.Random(0)
    rows = [(draw.randrange(2), f"item{draw.randrange(2000)}") for _ in range(5150)]
    write("log.csv", ["label", "item"], rows[:5000])
    hashweave("train log.csv --out m --model linear --epochs 1")
    write("log.csv", ["label", "item"], rows[1000:])
    nightly = "train log.csv --out m --init-from m --epochs 1 --overwrite --resume"
    hashweave(nightly)
    assert saved("m")["training"]["validation"]["rows"] == 150
    assert "already holds the model of this training" in hashweave(nightly)


def test_a_log_in_time_order_is_split_by_time_though_its_users_come_in_runs(hashweave):
    rows = [(row // 20 % 2, 1_700_000_000 + 60 * row, f"u{row // 20}") for row in range(2000)]
    write("log.csv", ["label", "ts", "user"], rows)
    hashweave("train log.csv --out m --model linear --epochs 1")
    assert saved("m")["training"]["unknown_ids"] == {"user": 1}


def test_a_night_is_learned_even_if_its_last_rows_cannot_show_that(hashweave):
    write("old.csv", ["label", "item"], clicks(3000))
    write("log.csv", ["label", "item"], [(1, "hit")] * 2400 + [(0, "flop")] * 1200 + clicks(400))
    hashweave("train old.csv --out old --epochs 5")
    hashweave("train log.csv --out m --init-from old")
    hit, flop = hw.load("m").predict({"item": ["hit", "flop"]})
    assert hit > flop + 0.3


def test_valid_rows_are_never_learned(hashweave):
    Path("logs").mkdir()
    write("logs/1.csv", ["label", "item"], clicks(1000))
    write("logs/2.csv", ["label", "item"], [(1, "hit"), (0, "flop")] * 200)
    hashweave("train logs logs/1.csv --valid logs/2.csv --out m --model linear --epochs 2")
    assert saved("m")["training"]["rows"] == 1000
    assert saved("m")["training"]["validation"]["auc"] == 0.5
    assert "names all the training files" in hashweave("train logs --valid logs --out n", fails=True)


@pytest.mark.parametrize("order", ["by label", "shuffled", "in pairs"])
def test_twins_fall_on_one_side(hashweave, order):
    """Each item is in one pair. With its twin trained on, a held-out row would get the wrong label."""
    rows = [(label, f"item{item}", 1 + item % 3) for item in range(1005) for label in (0, 1)]
    rows = {"by label": sorted(rows), "shuffled": random.Random(0).sample(rows, len(rows))}.get(order, rows)
    write("log.csv", ["label", "item", "count"], rows)
    hashweave("train log.csv --out m --weight count --model linear --epochs 2")
    assert saved("m")["training"]["validation"]["auc"] == pytest.approx(0.5, abs=1e-9)


def test_weighted_events_are_no_twins(hashweave):
    write("log.csv", ["label", "item", "count"], [(*row, 2) for row in clicks(2000)])
    hashweave("train log.csv --out m --weight count --model linear --epochs 1")
    assert saved("m")["training"]["validation"]["rows"] == 200


@pytest.mark.parametrize("spell", [str, lambda day: int(day.timestamp())])
def test_a_shuffled_log_is_split_by_time(hashweave, spell):
    """An item lives for one day, so only a random split could know the held-out ones."""
    start = datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)
    rows = [
        (row % 2, spell(start + datetime.timedelta(row // 100)), f"{row // 100}-{row % 2}x")
        for row in range(2000)
    ]
    write("log.csv", ["label", "time", "item"], random.Random(0).sample(rows, len(rows)))
    hashweave("train log.csv --out m --model linear --epochs 2")
    assert "200 validation rows, the latest by 'time'" in hashweave.notes
    assert saved("m")["training"]["unknown_ids"] == {"item": 1}


@pytest.mark.parametrize("network", ["dcn", "linear"])
def test_dates_and_vectors_are_learned(hashweave, network):
    def rows(first_day):
        for row in range(2500):
            when = datetime.datetime(2024, 1, 1) + datetime.timedelta(first_day, minutes=37 * row)
            vector = [random.Random(row).gauss(0, 1), row % 7 / 8]
            votes = (when.weekday() >= 5) + (when.hour >= 18) + (vector[0] > 1)
            yield int(votes > 0), f"{when:%d/%m/%Y %I:%M %p}", vector

    write("log.csv", ["label", "shown", "embedding"], rows(0))
    write("later.csv", ["label", "shown", "embedding"], rows(100))
    hashweave(f"train log.csv --out m --model {network} --epochs 8")
    assert json.loads(hashweave("evaluate m later.csv --json"))["auc"] > 0.97


@pytest.mark.parametrize(
    "command",
    [
        "train log --out m --label a --label b",
        "train log --out m --out=n",
        "train log --out m --weight a --weight b",
        "sweep log --out m --budgets 1MB --budgets 2MB",
        "predict m log --out a --out b",
    ],
)
def test_no_option_drops_a_value(hashweave, command):
    assert "it takes one value" in " ".join(hashweave(command, fails=True).replace("\u2502", "").split())


@pytest.mark.parametrize("network", ["dcn", "linear"])
def test_a_column_of_strange_ids_is_named(hashweave, network):
    rows = [
        (row % 2, ["Paris", "Rome"][row % 2], f"u{row // 2}", "a|b" if row % 3 else "c")
        for row in range(2000)
    ]
    write("log.csv", ["label", "city", "user", "tags"], rows)
    hashweave(f"train log.csv --out m --epochs 1 --model {network}")
    write("same.csv", ["label", "city", "user", "tags"], [(*row[:2], f"new{row[2]}", row[3]) for row in rows])
    write(
        "new.csv",
        ["label", "city", "user", "tags"],
        [(row[0], row[1].upper(), row[2], "A|B") for row in rows],
    )
    for command in ("predict", "evaluate"):
        hashweave(f"{command} m same.csv")
        assert "unknown" not in hashweave.notes
        hashweave(f"{command} m new.csv")
        assert ["'city'" in hashweave.notes, "'user'" in hashweave.notes, "'tags'" in hashweave.notes] == [
            1,
            0,
            1,
        ]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hw.load("m").predict({"city": ["ROME"] * 100, "user": ["u1"] * 100, "tags": ["c"] * 100})
    assert [str(each.message).split("'")[1] for each in caught] == ["city"]


def test_names_and_classes_stay_text(hashweave):
    classes = ["=cmd()", "-1", "a,@b", "\x1b[2Jc"]
    write(
        "log.csv",
        ["label", "it\x1b[31m\nem\x9b"],
        [(name, f"x{index}") for index, name in enumerate(classes)] * 100,
    )
    shown = hashweave("train log.csv --out m --model linear") + hashweave.notes
    shown += hashweave("inspect log.csv") + hashweave("inspect m") + hashweave("predict m log.csv --labels")
    shown += hashweave("train log.csv --out n --drop x", fails=True)
    assert "it\\x1b[31m\\nem\\x9b" in shown
    assert not {"\x1b", "\x9b"} & set(shown)
    hashweave("predict m log.csv --labels --out results.csv")
    with Path("results.csv").open() as file:
        assert list(csv.reader(file))[:4] == [["'=cmd()"], ["-1"], ["a,'@b"], ["\\x1b[2Jc"]]


def test_a_model_of_the_release_keeps_its_reading(hashweave):
    model = hw.load(ROOT / "tests/fixtures/format-3/linear")
    schema = saved(ROOT / "tests/fixtures/format-3/linear")["schema"]
    rows = {name: [None, None] for name in model.columns} | {
        name: ["", "\\N"] for name in schema["categorical"]
    }
    first, second = model.predict(rows)
    assert first != second
