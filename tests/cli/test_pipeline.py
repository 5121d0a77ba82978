"""`predict` as a step of a pipeline: pipes, `--keep`, and the formats of `--out`."""

import contextlib
import csv
import gzip
import io
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hashweave as hw
from tests.serving.support import save_random_model

IDS = [
    "007",
    "1e5",
    "NA",
    "",
    " a b ",
    "a,b",
    'say "hi"',
    "two\nlines",
    "é",
    "-x3F",
    "+4712",
    "@name",
    "1" * 25,
    "1.50",
]


@pytest.fixture
def log(hashweave):
    save_random_model(Path("m"), "dcn", "ids")
    frame = pd.DataFrame({"Row Id": IDS, "user": range(len(IDS)), "item": "2"})
    frame.to_csv("log.csv", index=False)
    return frame


@contextlib.contextmanager
def named_pipe(content):
    def write():
        with contextlib.suppress(BrokenPipeError), open("pipe", "wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)

    os.mkfifo("pipe")
    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    yield "pipe"
    os.remove("pipe")


def read_csv(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_every_format_comes_through_a_pipe(hashweave, log):
    expected = hashweave("predict m log.csv --keep row_id")
    text = Path("log.csv").read_bytes()
    forms = [text, gzip.compress(text), pa.compress(text, "zstd", asbytes=True), log.to_parquet()]
    for content in (*forms, log.to_json(orient="records", lines=True).encode()):
        with named_pipe(content) as pipe:
            assert hashweave(f"predict m {pipe} --keep row_id") == expected
    with named_pipe(text.decode().encode("utf-16")) as pipe:
        assert hashweave("predict m log.csv --keep row_id") == hashweave(
            f"predict m {pipe} --keep row_id --encoding utf-16"
        )
    with named_pipe(b"") as pipe:
        assert "pipe is empty" in hashweave(f"predict m {pipe}", fails=True)
    assert "only once" in hashweave("predict m - -", fails=True)
    assert "Save it as one" in hashweave("train - --out n", fails=True)


def test_standard_input(hashweave, log):
    command = [sys.executable, "-m", "hashweave", "predict", "m", "-", "--keep", "user", "--device", "cpu"]
    printed = subprocess.run(
        command, input=Path("log.csv").read_bytes(), capture_output=True, check=True
    ).stdout
    assert printed.decode() == hashweave("predict m log.csv --keep user --device cpu")


def test_a_pipe_longer_than_its_kept_start(hashweave, log):
    blocks = (
        b"".join(b"%d,2,%s\n" % (1000 * block + row, b"x" * 1000) for row in range(1000))
        for block in range(70)
    )
    with named_pipe([b"user,item,note\n", *blocks]) as pipe:
        hashweave(f"predict m {pipe} --keep user --out out.parquet")
    table = pd.read_parquet("out.parquet")
    assert table["user"].tolist() == list(map(str, range(70_000)))
    np.testing.assert_allclose(
        table["probability"], hw.load("m").predict({"user": table["user"], "item": "2"}), atol=1e-6
    )


@pytest.mark.parametrize(
    "name", ["out.csv", "out.tsv", "out.CSV.gz", "out.jsonl", "out.parquet", "out.tsv.zst", "out"]
)
def test_kept_columns_are_untouched_in_every_format(hashweave, log, name):
    hashweave(f"predict m log.csv --keep row_id,user --keep item --out {name}")
    if name.endswith("parquet"):
        table = pd.read_parquet(name)
    elif name.endswith("jsonl"):
        table = pd.DataFrame(map(json.loads, Path(name).read_text().splitlines()))
    else:
        table = pd.read_csv(
            pa.input_stream(name), sep="\t" if "tsv" in name else ",", dtype=str, keep_default_na=False
        )
    assert list(table) == ["row_id", "user", "item", "probability"]
    assert table["row_id"].tolist() == IDS and table["user"].tolist() == list(map(str, log["user"]))
    np.testing.assert_allclose(table["probability"].astype(float), hw.load("m").predict(log), atol=1e-6)


def test_parquet_keeps_its_types_and_json_its_long_integers(hashweave, log):
    kept = {
        "id": pa.array([2**64 - 1, None], pa.uint64()),
        "at": pa.array([1, 2], pa.timestamp("ns", "UTC")),
        "tags": [[1], []],
    }
    source = pa.table(kept | {"user": [1, 2], "item": pa.array(["2", "4"]).dictionary_encode()})
    pq.write_table(source, "log.parquet")
    hashweave("predict m log.parquet log.parquet --keep id,at,tags,user,item --out out.parquet")
    assert pq.read_table("out.parquet").drop_columns("probability")[2:].equals(pq.read_table("log.parquet"))
    assert read_csv(hashweave("predict m log.parquet --keep id,tags"))[1][:2] == [str(2**64 - 1), "[1]"]
    Path("log.jsonl").write_text(
        "".join(f'{{"id": {id}, "user": 1, "item": 2}}\n' for id in (2**70 + 1, "null", '"07"'))
    )
    assert [row[0] for row in read_csv(hashweave("predict m log.jsonl --keep id"))] == [
        "id",
        str(2**70 + 1),
        "",
        "07",
    ]


def test_formulas_stay_text(hashweave, log):
    formulas = ["=1+1", "@SUM(A1)", "-2+3+cmd|' /C calc'!A0", "+1+1", " =A1"]
    log[:6].assign(id=[*formulas, "a;=A1"]).to_csv("log.csv", index=False)
    assert [row[0] for row in read_csv(hashweave("predict m log.csv --keep id"))[1:]] == [
        *(f"'{each}" for each in formulas),
        "a;'=A1",
    ]
    assert "Parquet keeps them" in hashweave.notes
    hashweave("predict m log.csv --keep id --out out.parquet")
    assert pd.read_parquet("out.parquet")["id"].tolist()[:5] == formulas


def test_skipped_rows_keep_their_places(hashweave):
    save_random_model(Path("m"), "dcn", "numbers")
    Path("log.csv").write_text("id,price\nfirst,x\na,1\ntoo,many,fields\nb,2\nlast,y\n")
    rows = read_csv(hashweave("predict m log.csv --keep id --skip-bad-rows"))[1:]
    assert [name for name, _ in rows] == ["first", "a", "", "b", "last"]
    a, b = hw.load("m").predict({"price": [1, 2]})
    np.testing.assert_allclose([float(value) for _, value in rows], [np.nan, a, np.nan, b, np.nan], atol=1e-6)
    hashweave("predict m log.csv --labels --skip-bad-rows --out out.parquet")
    assert pd.read_parquet("out.parquet")["prediction"].isna().tolist() == [True, False, True, False, True]
    Path("log.csv").write_text("id,price\n")
    assert hashweave("predict m log.csv --keep id") == "id,probability\n"


def test_the_suffix_sets_the_delimiter_of_many_classes(hashweave):
    save_random_model(Path("m"), "linear", "libsvm")
    Path("log.svm").write_text("a 1:2\nb 3:1\n")
    printed = hashweave("predict m log.svm")
    for name, mark in {"out.csv": ",", "out.tsv": "\t", "out.txt": "\t"}.items():
        hashweave(f"predict m log.svm --out {name}")
        assert Path(name).read_text() == printed.replace("\t", mark) and printed.count("\t") == 4
    assert hashweave("predict m log.svm --keep label").startswith(
        "label,probability_a,probability_b,probability_c\na,"
    )


def test_mistakes_write_nothing(hashweave, log):
    log.assign(probability=1).to_csv("log.csv", index=False)
    for flags, message in {
        "--keep nope --out out.csv": "has no column 'nope'",
        "--keep user,user --out out.csv": "twice",
        "--keep probability --out out.csv": "the result's own name",
        "--out out.xlsx": "It may end in .csv",
        "--out out.parquet.gz": "It may end in .csv",
    }.items():
        assert message in hashweave(f"predict m log.csv {flags}", fails=True)
    assert sorted(os.listdir()) == ["log.csv", "m"]


def test_json_keeps_each_values_type(hashweave, log):
    ids = [7, "7", 2**70, None, True, [1.5, None], "\ud800"]
    Path("log.jsonl").write_text("".join(json.dumps({"id": id, "user": 1, "item": 2}) + "\n" for id in ids))
    hashweave("predict m log.jsonl --keep id --out out.jsonl")
    assert [json.loads(line)["id"] for line in Path("out.jsonl").read_text().splitlines()] == ids
    odd = {"raw": [b"\xffa"], "list": [[1.0, np.nan]], "time": pa.array([1], pa.time64("ns"))}
    pq.write_table(pa.table(odd | {"user": [1], "item": [2]}), "log.parquet")
    hashweave("predict m log.parquet --keep raw,list,time --out out.jsonl")
    *kept, _ = json.loads(Path("out.jsonl").read_text()).values()
    assert kept == ["\\xffa", [1.0, None], "00:00:00.000000001"]
    assert hashweave("predict m log.csv --out -") == hashweave("predict m log.csv")


def test_a_null_record_is_blank_in_a_file_of_one_line(hashweave):
    rows = [{"device": {"os": "ab"[row % 2]} if row % 5 else None, "label": row % 2} for row in range(200)]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("one.jsonl").write_text(json.dumps(rows[0]))
    hashweave("train log.jsonl --out m --model linear --epochs 1")
    expected = float(hashweave("predict m log.jsonl").split()[0])
    assert float(hashweave("predict m one.jsonl")) == pytest.approx(expected, abs=1e-6)
    assert hw.load("m").predict({"device": None}) == pytest.approx([expected], abs=1e-6)
