"""Files and folders as other programs leave them. All data is synthetic."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from hashweave.data.files import find_files
from hashweave.data.schema import Schema
from hashweave.errors import InputError
from tests.data.support import CLEAN, assert_is_clean, ids_of, infer, read

SPARSE = Schema("label", (), (), sparse=True)


@pytest.mark.parametrize(
    "header",
    [
        "label,price,item",
        "\ufefflabel,price,item",
        '"label","price","item"',
        "Label, PRICE, Item",
        "# label,price,item",
    ],
)
@pytest.mark.parametrize("labelled", [True, False])
def test_a_repeated_header_is_no_row(write, any_blocks, header, labelled):
    rows = read(write(CLEAN.replace("0,,007", f"{header}\n0,,007") + header), labelled=labelled)
    assert rows.records["ids"][:, 0].tolist() == ids_of("a", "007", "")


def test_a_repeated_header_in_other_files(write):
    items = Schema("label", (), ("item",))
    for content in (
        "item\na\nitem\nItem\n",
        ",item\n0,a\n,item\n0,Item\n",
        "kind,item\nitem,a\nkind,item\nkind,Item2\n",
    ):
        assert len(read(write(content), items, labelled=False)) == 2
    with pytest.raises(InputError, match="line 3: another header begins"):
        read(write("user,item\na,b\nitem,user\nb,a\n"), items, labelled=False, skip_bad_rows=True)


@pytest.mark.parametrize("plain_rows", [0, 40_000])
def test_sparks_escapes(write, plain_rows):
    quoted = ['"a \\"b\\", c"', '"5\\""', '"\\"\\\\\\""', '"x\n\\"y\\""', '""']
    text = "label,price,item\n" + "1,2.5,abc\n" * plain_rows + "".join(f"1,2,{field}\n" for field in quoted)
    assert read(write(text)).records["ids"][plain_rows:, 0].tolist() == ids_of(
        'a "b", c', '5"', '"\\"', 'x\n"y"', ""
    )


def test_a_backslash_is_otherwise_text(write):
    rows = read(write('label,price,item\n1,2,"C:\\"\n1,2,"a\\\\b"\n1,2,"\\""x"""\n'))
    assert rows.records["ids"][:, 0].tolist() == ids_of("C:\\", "a\\\\b", '\\"x"')


def test_double_colons(write, any_blocks):
    assert_is_clean(read(write(CLEAN.replace(",", "::"))))
    title = '"Heat", again: 2'
    assert read(write(f"label::price::item\n1::2::{title}\n")).records["ids"].tolist() == [ids_of(title)]
    assert_is_clean(read(write("Ratings, 2024\n" + CLEAN.replace(",", "::").replace("item", '"item"'))))
    assert read(write("label,price,item\n1,2,fe80::1\n")).records["ids"].tolist() == [ids_of("fe80::1")]


@pytest.mark.parametrize("pair", ["tf", "TF", "YN", "yn"])
def test_labels_of_one_letter(write, pair):
    assert_is_clean(read(write(CLEAN.replace("\n1,", f"\n{pair[0]},").replace("\n0,", f"\n{pair[1]},"))))


@pytest.mark.parametrize(
    ("content", "weights"),
    [
        ("1 0:3:1 1:20:0.5\n0 0:4:1\n", [1, 1]),
        ("1:2.5 3:1 20:0.5\n0:0.5 4:1\n", [2.5, 0.5]),
        ("+1:2.5 qid:1 3:1 20:0.5\n-1 qid:1 4:1\n", [2.5, 1]),
        ("1:2 0:3:1 1:20:0.5\n0:3 0:4:1\n", [2, 3]),
    ],
)
def test_libffm_and_weighted_libsvm(write, content, weights):
    path = write(content)
    rows = read(path, infer(path))
    assert (rows.records["label"].tolist(), rows.records["weight"].tolist()) == ([1, 0], weights)
    assert rows.entries.tolist() == [(3, 1), (20, 0.5), (4, 1)]
    weighted = Schema("label", (), (), sparse=True, weight="weight")
    assert read(path, weighted, labelled=False).entries.tolist() == rows.entries.tolist()


def test_a_first_pair_is_not_taken_for_a_weight(write):
    path = write("1:0.5 2:1\n1:0.25 3:1\n")
    assert read(path, SPARSE, labelled=False).entries["key"].tolist() == [1, 2, 1, 3]
    with pytest.raises(InputError, match="may be label:weight or index:value"):
        read(path, Schema("label", (), (), sparse=True, weight="weight"), labelled=False)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("1 |user a b:0.5 |item c\n", "Vowpal Wabbit"),
        ("-1 2.0 'tag| a b\n", "Vowpal Wabbit"),
        ("# about\n1|f a b\n", "Vowpal Wabbit"),
        ("1 |a\n", "Vowpal Wabbit"),
        ("|f 3:1 5:2\n", "Vowpal Wabbit"),
        ("% about\n@RELATION x\n", "ARFF"),
        ("%%MatrixMarket matrix coordinate real general\n", "Matrix Market"),
        ("__label__a some text\n", "fastText"),
        ("<?xml version='1.0'?>\n", "XML"),
        (b"Obj\x01\x04", "Avro"),
        (b"ORC\x11\0\0", "ORC"),
        (b"\x80\x04\x95", "pickle"),
        (b"\x93NUMPY\x01", "NumPy"),
    ],
)
def test_other_formats_are_named(write, content, name):
    with pytest.raises(InputError, match=name):
        infer(write(content))


def test_bars_are_not_taken_for_namespaces(write):
    assert_is_clean(read(write(CLEAN.replace(",", " | "))))
    assert len(read(write("|label|price|item|a b\n0|1|2|a|b\n"))) == 1


def names_found(*paths):
    return [path.name for path in find_files(list(map(Path, paths)))]


def test_unfinished_tasks_are_passed_over_however_they_are_named(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "a/kept.csv",
        "_temporary/x.csv",
        "a/_temporary/0/x.csv",
        ".staging/x.csv",
        "a/x.csv._COPYING_",
    ):
        write(CLEAN, f"logs/{name}")
    for paths in (["logs/**/*"], ["logs/*/*.csv"], ["logs"], ["logs/_temporary/x.csv", "logs/a/kept.csv"]):
        assert names_found(*paths) == ["kept.csv"]
    assert names_found("logs/_temporary/*.csv") == ["x.csv"]


def test_a_partition_key_at_any_depth(write, tmp_path):
    for item in "ab":
        write("label,price\n1,2\n", f"logs/item={item}/batch/part-0")
    assert read(tmp_path / "logs", infer(tmp_path / "logs")).records["ids"][:, 0].tolist() == ids_of("a", "b")


def write_delta(write, *commits, configuration=None):
    for name in ("a", "b c", "d"):
        write({"label": [1]}, f"table/{name}")
    about = {"metaData": {"partitionColumns": [], "configuration": configuration or {}}}
    for version, actions in commits:
        path = write("\n".join(map(json.dumps, [about, *actions])), f"table/_delta_log/{version:020}.json")
    return path.parent.parent


def added(path, **others):
    return {"add": {"path": path, **others}}


def test_a_delta_table_gives_its_live_files(write):
    table = write_delta(write, (0, [added("a"), added("b%20c")]), (1, [{"remove": {"path": "a"}}]))
    assert (
        names_found(table) == names_found(table / "*") == names_found(table / "a", table / "b c") == ["b c"]
    )
    (table / "_delta_log" / f"{0:020}.json").unlink()
    with pytest.raises(InputError, match=r"Delta table .* commit 0 is missing"):
        names_found(table)
    checkpoint = pa.Table.from_pylist([added("a"), added("d")])
    pyarrow.parquet.write_table(checkpoint, table / "_delta_log" / f"{0:020}.checkpoint.parquet")
    assert names_found(table) == ["d"]


def test_tables_that_cannot_be_read_are_named(write, tmp_path):
    with pytest.raises(InputError, match=r"Delta table .* deletion vectors"):
        names_found(write_delta(write, (0, [added("a", deletionVector={"cardinality": 1})])))
    with pytest.raises(InputError, match=r"Delta table .* maps its columns"):
        names_found(write_delta(write, (0, [added("a")]), configuration={"delta.columnMapping.mode": "name"}))
    for name, record in {"Iceberg": "metadata/v1.metadata.json", "Hudi": ".hoodie/hoodie.properties"}.items():
        write("{}", f"{name[0]}/{record}")
        write({"label": [1]}, f"{name[0]}/data/part-0")
        with pytest.raises(InputError, match=name):
            names_found(tmp_path / name[0] / "data")


def test_a_column_that_some_files_lack_is_blank_there(write, tmp_path):
    write("label,item\n1,a\n", "logs/1.csv")
    write({"label": [1], "Item": ["b"], "price": [2.5], "shop": ["c"]}, "logs/2.parquet")
    write("label,item,price\n1,c,4.5\n", "logs/3.csv")
    schema = infer(tmp_path / "logs", categorical=["shop"])
    records = read(tmp_path / "logs", schema).records
    np.testing.assert_array_equal(records["numbers"][:, 0], [np.nan, 2.5, 4.5])
    assert records["ids"].tolist() == [ids_of("a", ""), ids_of("b", "c"), ids_of("c", "")]


def test_a_column_that_was_renamed_is_refused(write, tmp_path):
    write("label,user\n1,a\n", "logs/1.csv")
    write("label,uid\n1,a\n", "logs/2.csv")
    with pytest.raises(InputError, match=r"2.csv has no column 'user'"):
        read(tmp_path / "logs", infer(tmp_path / "logs"))


def test_a_row_of_names_with_a_label_is_a_row(write):
    assert len(read(write("item,kind,label\nkind,item,0\n"), Schema("label", (), ("item",)))) == 1


def test_fields_that_count_their_indices_anew_keep_them_apart(write):
    path = write("1 0:0:1 1:1:1\n0 0:1:1 1:0:1\n")
    assert read(path, infer(path)).entries["key"].tolist() == [0, 2**40 + 1, 1, 2**40]


def test_a_label_is_never_read_as_a_feature_nor_a_feature_as_a_label(write):
    with pytest.raises(InputError, match="may be label:weight or index:value"):
        read(write("1:3 3:1\n0:2 4:1\n" * 5), SPARSE, labelled=False)
    with pytest.raises(InputError, match="column 'label' holds ''"):
        read(write("0:1 3:1\n1:1 4:1\n"), SPARSE)


def test_a_stream_gives_the_files_that_it_has_committed(write):
    write(CLEAN, "stream/failed")
    folder = write(CLEAN, "stream/done").parent
    write('v1\n{"path": "file:///anywhere/done", "action": "add"}', "stream/_spark_metadata/0")
    assert names_found(folder) == ["done"]
