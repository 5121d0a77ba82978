import datetime
import decimal
import enum
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
import torch

import hashweave as hw
from hashweave.data.schema import Schema
from hashweave.serving.encoder import RowEncoder
from tests.data.support import ids_of, read
from tests.serving.support import random_rows, save_random_model
from tests.support import run_python


def from_file(model, path):
    return model.join(model.predict_batches([read(path, model.model.schema, labelled=False)]))


def ids(values, name="item"):
    (rows,) = RowEncoder(Schema("label", (), (name,))).encode({"item": values})
    return rows.records["ids"][:, 0].tolist()


@pytest.mark.parametrize("network", ["dcn", "linear"])
def test_every_form_of_rows_gives_what_a_file_does(tmp_path, real_device, network):
    model, columns = hw.load(str(save_random_model(tmp_path, network)), real_device), random_rows(100)
    table = pa.table(columns)
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    expected = from_file(model, path)
    retyped = {name.upper(): column for name, column in reversed(columns.items())} | {
        "AGE": torch.tensor(columns["age"]),
        "ITEM": np.array(columns["item"]),
        "TAGS": ["|".join(map(str, tags)) for tags in columns["tags"]],
        "other": object(),
    }
    chunked = pa.concat_tables([table[:7], table[7:]])
    for rows in (columns, retyped, chunked, table.to_batches()[0], table.to_pylist()):
        np.testing.assert_array_equal(model.predict(rows), expected)
    with torch.autocast(real_device, torch.bfloat16):
        np.testing.assert_array_equal(model.predict(columns), expected)
    assert model.predict([]).shape == model.predict(table[:0]).shape == (0,)
    assert (model.classes, set(model.columns)) == (("0", "1"), set(columns))


def test_data_frames(tmp_path):
    pandas = pytest.importorskip("pandas")
    model, columns = hw.load(save_random_model(tmp_path, "dcn")), random_rows(100)
    frame = pandas.DataFrame(columns, index=range(100, 0, -1))
    for types in ({}, {"user": "Int64", "item": "category"}, {"user": "category", "item": "string"}, object):
        np.testing.assert_array_equal(model.predict(frame.astype(types)), model.predict(columns))
    assert ids(pandas.period_range("2026-03-04", periods=1).to_series()) == ids_of("2026-03-04")
    assert ids(pandas.Series([2**64 + 1, pandas.NA, pandas.NaT])) == ids_of(str(2**64 + 1), "", "")


def test_python_values_are_the_ids_that_a_file_would_give():
    day = datetime.date(2026, 3, 4)
    values = [np.int8(7), 7.0, b"7", decimal.Decimal("7.00"), np.str_("7"), True, np.nan, 2**64, day]
    assert ids(values) == ids_of(*"77777", "true", "", str(2**64), "2026-03-04")
    assert ids([np.datetime64(day, "ns")]) == ids(np.array([day], "datetime64[ns]")) == ids_of("2026-03-04")
    nested = [{"id": 7}, None]
    assert ids(nested, "item.id") == ids(pa.array(nested), "item.id") == ids_of("7", "")


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"item": {"a", "b"}}, ValueError, "row 0: .* no id"),
        ({"item": ["a"]}, ValueError, "'item' has 1"),
        ({"price": [1, "cheap"]}, ValueError, "row 1: column 'price' holds 'cheap'"),
        ({"price": [1, "1,234"]}, ValueError, "may set off decimals or thousands"),
        *(
            ({"user": ["a", own]}, ValueError, "row 1: .* no id")
            for own in (1.5, torch.tensor(1), np.float32(2**24))
        ),
        ({"user": None}, ValueError, "has no column 'user'"),
    ],
)
def test_bad_rows(tmp_path, change, error, cause):
    rows = {name: column for name, column in (random_rows(2) | change).items() if column is not None}
    with pytest.raises(error, match=cause):
        hw.load(save_random_model(tmp_path, "dcn")).predict(rows)


def test_a_libsvm_model_takes_dicts_and_sparse_matrices(tmp_path):
    model, dense = (
        hw.load(save_random_model(tmp_path, "linear", "libsvm")),
        np.array([[0, 2, 0, 0.5], [0] * 4]),
    )
    (path := tmp_path / "rows.svm").write_text("a 1:2 3:0.5\nb\n")
    for rows in ([{3: 0.5, 1: 2, 0: 0}, {}], scipy.sparse.coo_array(dense), torch.tensor(dense).to_sparse()):
        np.testing.assert_allclose(model.predict(rows), from_file(model, path), rtol=1e-6)
    assert model.predict([]).shape == (0, 3)
    for rows, cause in (
        ([{"1": 1}], "index '1'"),
        ([{-1: 1}], "index -1"),
        ([{1: "x"}], "value 'x'"),
        (dense, "dicts"),
    ):
        with pytest.raises((TypeError, ValueError), match=cause):
            model.predict(rows)


def test_threads_share_a_model(tmp_path, real_device):
    model = hw.load(save_random_model(tmp_path, "dlrm"), real_device)
    requests = [random_rows(count) for count in (1, 7, 200, 5000)] * 10
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(model.predict, requests))
    for rows, answer in zip(requests, answers, strict=True):
        np.testing.assert_array_equal(answer, model.predict(rows))


def test_other_spellings_of_the_same_rows(tmp_path):
    model = hw.load(save_random_model(tmp_path, "linear"))
    row = {"price": 1234, "age": 2.5, "user": 2, "item": "4", "tags": [2, 4], "seen": [6]}
    other = {
        "price": "1.234",
        "age": "2,5",
        "user": enum.IntEnum("User", "a b").b,
        "tags": b"2|4",
        "seen": torch.tensor([6]),
    }
    spans = {"price": datetime.timedelta(seconds=1234), "age": np.timedelta64(2_500_000_000, "ns")}
    retyped = {name.upper(): value for name, value in row.items()}
    np.testing.assert_allclose(model.predict([row | other]), model.predict([row]))
    np.testing.assert_allclose(model.predict([row | spans, retyped]), model.predict([row, row]))
    assert ids(pa.DictionaryArray.from_arrays([0, None], pa.array(["a"], pa.string_view()))) == ids_of(
        "a", ""
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.slow
def test_a_forked_worker_predicts(tmp_path):
    result = run_python(
        """
        import os, signal, sys, torch, hashweave as hw
        from tests.serving.support import random_rows
        model, rows = hw.load(sys.argv[1]), random_rows(5000)
        expected = model.predict(rows)
        if not os.fork():
            signal.alarm(120)
            os._exit(int(abs(model.predict(rows) - expected).max() > 1e-6))
        assert os.wait()[1] == 0
        """,
        save_random_model(tmp_path, "dcn"),
        OMP_NUM_THREADS="2",
    )
    assert result.returncode == 0, result.stderr
