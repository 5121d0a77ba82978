"""The commands on each kind of input."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from sklearn.metrics import roc_auc_score

from hashweave.data.sources import lines
from tests.cli.support import SHARED, needs_shared, write_log


def tagged_rows(count, seed):
    """Synthetic. Each tag, one user and the price move the label."""
    generator = np.random.default_rng(seed)
    users = generator.integers(30, size=count).tolist()
    tags = [generator.choice(8, generator.integers(4), replace=False).tolist() for _ in range(count)]
    prices = generator.exponential(size=count)
    logits = (
        np.array([4 * np.mean([tag % 2 - 0.5 for tag in own] or [0]) for own in tags]) - np.log(prices) / 2
    )
    columns = {
        "customer": [2**60 + user if user else None for user in users],
        "town": [["Köln", "Nice, Alpes", 'the "Hague"', None][user % 4] for user in users],
        "tags": tags,
        "price": [price if user != 1 else None for price, user in zip(prices.tolist(), users, strict=True)],
        "label": (generator.logistic(size=count) < logits).tolist(),
    }
    return pa.table(columns), roc_auc_score(columns["label"], logits)


def write_csv(path, table, spell=str, **settings):
    with open(path, "w", newline="", encoding=settings.pop("encoding", "utf-8")) as file:
        writer = csv.writer(file, **settings)
        writer.writerow(table.column_names)
        for row in table.to_pylist():
            price = None if row["price"] is None else spell(row["price"])
            writer.writerow((row | {"tags": "|".join(map(str, row["tags"])), "price": price}).values())


@pytest.mark.parametrize("network", ["dcn", "linear"])
def test_the_same_rows_in_any_form_give_the_same_model_and_predictions(hashweave, monkeypatch, network):
    table, _ = tagged_rows(900, 0)
    write_csv("clean.csv", table)
    shouted = table.rename_columns([f" {name.upper()}" for name in table.column_names])
    write_csv(
        "excel.csv", table, lambda price: str(price).replace(".", ","), delimiter=";", encoding="cp1252"
    )
    Path("excel.csv").write_bytes(
        b"Report\r\n" + Path("excel.csv").read_bytes().replace(b"customer", b"CUSTOMER ")
    )
    Path("parts").mkdir()
    for index in range(3):
        pyarrow.parquet.write_table(shouted[300 * index : 300 * index + 300], f"parts/{5 * index}.parquet")
    with pa.output_stream("rows.jsonl.zst") as file:
        for row in table.to_pylist():
            file.write(json.dumps({key: own for key, own in row.items() if own is not None}).encode() + b"\n")
    monkeypatch.setattr(lines, "BLOCK_BYTES", 9000)
    forms = ("clean.csv", "excel.csv --encoding cp1252", "parts", "*.zst")
    printed = set()
    for form in forms:
        hashweave(f"train {form} --out m --overwrite --model {network} --epochs 1 --device cpu")
        printed |= {hashweave(f"predict m {other} --device cpu") for other in (form, forms[0])}
    assert len(printed) == 1
    assert len(set(printed.pop().split())) > 850


@pytest.mark.parametrize("network", ["dcn", "dlrm", "deepfm", "linear"])
def test_lists_are_learned(hashweave, real_device, network):
    write_csv("log.csv", tagged_rows(4000, 0)[0])
    table, best = tagged_rows(2000, 1)
    write_csv("test.csv", table)
    hashweave(f"train log.csv --out m --model {network} --budget 20kB --multi tags:| --device {real_device}")
    report = hashweave(f"evaluate m test.csv --json --device {real_device}")
    assert json.loads(report)["auc"] > best - 0.03  # the price alone is 0.19 short
    Path("test.csv").write_text(Path("test.csv").read_text().replace("|", "/"))
    assert hashweave(f"evaluate m test.csv --json --device {real_device} --multi tags:/") == report
    assert "cannot become 'list of ids'" in hashweave("predict m test.csv --multi town:/", fails=True)


@pytest.mark.slow
def test_sweep_takes_lists(hashweave, real_device):
    table, best = tagged_rows(3000, 0)
    write_csv("log.csv", table)
    hashweave(f"sweep log.csv --budgets 20kB --seeds 1 --epochs 6 --out s --device {real_device}")
    assert all(
        float(row["auc"]) > best - 0.07
        for row in csv.DictReader(Path("s/sweep.csv").read_text().splitlines())
    )


@pytest.mark.parametrize("network", ["dcn", "linear"])
def test_weights_count_as_repeats(hashweave, real_device, network):
    Path("log.csv").write_text("label,item,w\n" + "1,a,9e6\n0,a,1e6\n1,b,1e6\n0,b,4e6\n1,b,0\n" * 1000)
    hashweave(f"train log.csv --out m --weight w --model {network} --device {real_device}")
    Path("new.csv").write_text("label,item\n1,a\n0,b\n0,a\n")
    assert list(map(float, hashweave("predict m new.csv").split())) == pytest.approx(
        [0.9, 0.2, 0.9], abs=0.03
    )
    for name, rows, accuracy in (("log", 5000, 13 / 15), ("new", 3, 2 / 3)):
        report = json.loads(hashweave(f"evaluate m {name}.csv --json"))
        assert (report["rows"], report["accuracy"]) == (rows, pytest.approx(accuracy))
    assert "new.csv has no column 'w'" in hashweave("train log.csv new.csv --out n --weight w", fails=True)


@pytest.mark.parametrize("network", ["dcn", "dlrm", "linear"])
def test_numbers_alone(hashweave, real_device, network):
    Path("log.csv").write_text(
        "row,label,price\n" + "".join(f"{row},{row % 2},{row % 2}.5\n" for row in range(999))
    )
    assert "AUC 1.0000" in hashweave(
        f"train log.csv --out m --model {network} --epochs 4 --device {real_device}"
    )
    assert len(set(hashweave("predict m log.csv").split()[:998])) <= 4


def test_skipped_rows_are_counted_and_keep_their_lines(hashweave, monkeypatch):
    write_log("log.csv", 600, 0)
    header, *rows = Path("log.csv").read_text().splitlines()
    bad = [0, 1, 300, 603, 604]
    for place in bad:
        rows.insert(place, ["1,2", "1,x,1,r"][place % 2])
    Path("dirty.csv").write_text("\n".join([header, *rows]))
    monkeypatch.setattr(lines, "BLOCK_BYTES", 3000)
    monkeypatch.setattr("hashweave.tasks.base.Task.batch_size", 149)
    assert "dirty.csv, line 2: 2 fields" in hashweave("train dirty.csv --out m", fails=True)
    hashweave("train dirty.csv --out m --epochs 1 --skip-bad-rows")
    assert json.loads(Path("m/model.json").read_text())["training"]["skipped_rows"] == 5
    assert hashweave("evaluate m dirty.csv --skip-bad-rows") == hashweave("evaluate m log.csv")
    expected = hashweave("predict m log.csv").split()
    for place in bad:
        expected.insert(place, "nan")
    assert hashweave("predict m dirty.csv --skip-bad-rows").split() == expected


def test_inspect_shows_what_train_uses_and_saves(hashweave):
    write_log("log.csv", 600, 0)
    kind, _, *table = hashweave("inspect log.csv --categorical price").splitlines()
    assert kind == "log.csv: text with commas"
    assert [line.split()[:3] for line in table[1:]] == [
        ["user_id", "id", "its"],
        ["price", "id", "--categorical"],
        ["label", "label", "its"],
        ["request", "dropped", "unique"],
    ]
    hashweave("train log.csv --out m --epochs 1 --categorical price")
    assert "\n".join(table) in hashweave("inspect m")
    assert "with no flags" in hashweave("inspect m --drop price", fails=True)
    Path("unlabelled.csv").write_text("a,b\nx,1.5\n")
    assert [line.split()[:2] for line in hashweave("inspect unlabelled.csv").splitlines()[3:]] == [
        ["a", "id"],
        ["b", "number"],
    ]


@needs_shared
def test_real_logs_need_no_flag_but_the_label(hashweave):
    Path("data").symlink_to(SHARED)
    roles = dict(line.split()[:2] for line in hashweave("inspect data/retail_train.csv.gz").splitlines()[3:])
    assert [roles[name] for name in ("customer", "item", "quantity", "price")] == [
        "id",
        "id",
        "number",
        "number",
    ]
    hashweave("train data/avazu.csv.gz --label click --out m")
    saved = json.loads(Path("m/model.json").read_text())
    assert "unique to each row" in saved["schema"]["reasons"]["id"]
    assert saved["training"]["validation"]["auc"] > 0.65
