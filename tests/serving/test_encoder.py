"""Python's plain values take a short way to the model, which must give the rows that the long way does."""

import dataclasses
import datetime
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hashweave as hw
from hashweave.data.schema import Schema
from hashweave.serving.encoder import RowEncoder
from tests.serving.support import save_random_model

SEQUENCE = {"separator": " ", "candidate": "id", "length": 3}
SCHEMA = Schema(
    "label",
    ("number", "flag"),
    ("id", "truth"),
    {"tags": "|", "more": ","},
    dates={"day": "dmy"},
    vectors={"vector": 2},
    booleans=("flag", "truth"),
    sequences={"seen": SEQUENCE},
)
ROW = {"number": 1.5, "flag": True, "id": "a", "truth": "yes", "tags": ["x"], "more": None}
ROW |= {"day": "2024-02-29", "vector": [1.0, 2.0], "seen": "a b c d"}

_TEXTS = [
    "",
    " a ",
    "é",
    "e\u0301",
    "12.0",
    "007",
    "\\N",
    "a|b",
    "a,b",
    "[1, 2]",
    "a\0b",
    "\ud800",
    "\ta",
    "T",
]
_IDS = (
    st.sampled_from([*_TEXTS, "2024-01-31T18:30:00Z", None, True, 7.0, 7.5, np.nan, np.int64(3)])
    | st.integers()
)
_NUMBERS = (
    st.floats() | st.integers() | st.sampled_from([None, False, "", "-1.250", "1,5", "1e3", "NA", "9" * 400])
)
_MOMENTS = st.datetimes(
    datetime.datetime(1800, 1, 1),
    datetime.datetime(2200, 1, 1),
    timezones=st.sampled_from([None, datetime.UTC]),
)
_DATES = [
    "",
    "01/02/2024",
    "2024-01-31 18:30",
    "2024-01-31T23:30:00.5-05:30",
    "2023-02-29",
    "2024-01-31 24:00",
]
VALUES = {
    "number": _NUMBERS,
    "flag": _NUMBERS,
    "id": _IDS,
    "truth": _IDS,
    **dict.fromkeys(["tags", "more", "seen"], _IDS | st.lists(_IDS, max_size=5)),
    "day": _MOMENTS
    | _MOMENTS.map(str)
    | st.integers(10**8, 3 * 10**9)
    | st.integers(10**12, 3 * 10**12)
    | st.sampled_from([None, 0, 20240131, *_DATES]),
    "vector": st.none() | st.lists(_NUMBERS, min_size=1, max_size=3),
}


def encoded(schema, rows, **reading):
    try:
        (found,) = RowEncoder(schema).encode(rows, **reading)
    except ValueError as error:
        return str(error)
    records = found.records
    return [records[name].tolist() for name in ("ids", "lengths")], found.entries.tolist(), records["numbers"]


@pytest.mark.parametrize("name", VALUES)
@settings(max_examples=60)
@given(data=st.data(), verbatim=st.booleans(), decimal=st.sampled_from([None, "point", "comma"]))
def test_plain_values_give_what_any_others_do(name, data, verbatim, decimal):
    schema = dataclasses.replace(SCHEMA, verbatim_ids=verbatim)
    records = [ROW | {name: value} for value in data.draw(st.lists(VALUES[name], min_size=1, max_size=2))]
    columns = {key: [record[key] for record in records] for key in ROW}
    expected = encoded(schema, {key: tuple(values) for key, values in columns.items()}, decimal=decimal)
    for rows in (records, columns):
        found = encoded(schema, rows, decimal=decimal)
        assert found[:2] == expected[:2]
        if isinstance(found, tuple):
            np.testing.assert_allclose(found[2], expected[2], rtol=1e-15)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return hw.load(save_random_model(tmp_path_factory.mktemp("model"), "dcn"))


USER = {"price": 2.5, "age": 40, "user": 4, "item": "2", "tags": [2, 4], "seen": "6 8"}


@pytest.mark.parametrize(
    "change", [{}, {"tags": []}, {"tags": np.array([2, 6])}, {"other": [1, 2, 3]}, {"age": np.float32(3)}]
)
def test_a_single_dict_is_a_row(model, change):
    assert np.array_equal(model.predict(USER | change), model.predict([USER | change]))


@pytest.mark.parametrize("kind", [list, tuple, np.array, pd.Series])
@pytest.mark.parametrize("count", [1, 2, 60])
def test_scalars_beside_columns_are_repeated(model, kind, count):
    items = list(map(str, range(count)))
    expected = model.predict([USER | {"item": item} for item in items])
    for tags in ([[2, 4]], "2|4", pd.Series(["2|4"] * count)):
        assert np.array_equal(model.predict(USER | {"item": kind(items), "tags": tags}), expected)
    respelled = {key.upper(): value for key, value in USER.items()} | {"ITEM": kind(items), "TAGS": "2|4"}
    assert np.array_equal(model.predict(respelled), expected)


def test_no_candidates_and_candidates_that_differ_in_lists_alone(model):
    assert model.predict(USER | {"item": [], "tags": [[2, 4]]}).shape == (0,)
    lists = [[2], [4, 6], []]
    assert np.array_equal(
        model.predict(USER | {"tags": lists}), model.predict([USER | {"tags": each} for each in lists])
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"item": ["2", "4", "6"]}, r"'tags' holds lists.*for all rows, as in \[\[\.\.\.\]\]"),
        ({"item": ["2", "4"]}, "'tags' holds lists"),  # as many items as candidates
        ({"item": ["2", "4"], "tags": np.array([2, 4])}, "'tags' holds lists"),
        ({"tags": ["2|4", "6"]}, "may be one row's list, or a list for each row"),
        ({"item": ["2", "4"], "user": [1], "tags": "2"}, "as many rows each"),
        ({"price": "cheap"}, "row 0: column 'price' holds 'cheap'"),
    ],
)
def test_what_is_in_doubt_is_refused(model, change, message):
    with pytest.raises(ValueError, match=message):
        model.predict(USER | change)


def test_one_new_user_is_no_reason_to_warn(tmp_path):
    model = hw.load(save_random_model(tmp_path, "dcn", "ids"))
    model.model.record["unknown_ids"] = {"user": 0.0, "item": 0.0}
    with warnings.catch_warnings(action="error"):
        model.predict({"user": "new", "item": ["2", "4"] * 50})
    with pytest.warns(UserWarning, match="column 'item'"):
        model.predict({"user": "2", "item": [f"new {number}" for number in range(100)]})


def test_optional_and_nested_columns_may_be_left_out():
    schema = Schema("label", ("price", "place.x"), ("user", "device.os"), optional=("price", "place.x"))
    blanks = {"user": "a", "price": None, "place": {"x": None}, "device": {"os": None}}
    with warnings.catch_warnings(action="error"):
        for rows in ([{"user": "a", "device": None}], {"user": ["a"], "device": [None], "place": [None]}):
            np.testing.assert_equal(encoded(schema, rows), encoded(schema, [blanks]))
    assert "no column 'device.os'" in encoded(schema, [{"user": "a", "device": "phone"}])
    with pytest.warns(UserWarning, match="lack 'price'.* have 'prise'"):
        encoded(schema, [{"user": "a", "device": None, "place": None, "prise": 3}])


def test_an_estimator_takes_a_dict_with_any_settings_and_follows_its_weights():
    model = hw.Classifier(epochs=1, skip_bad_rows=True, verbose=False, device="cpu")
    model.fit({"user": ["a", "b"] * 100}, [0, 1] * 100)
    alone = model.predict_proba({"user": "a"})
    np.testing.assert_allclose(
        model.set_params(skip_bad_rows=False).predict_proba({"user": "a"}), alone, atol=1e-6
    )
    with torch.no_grad():
        model.model_.bias.add_(1)
    changed = model.predict_proba({"user": ["a"] * 20})[:1]
    np.testing.assert_allclose(model.predict_proba({"user": "a"}), changed, atol=1e-6)
    assert changed[0, 1] > alone[0, 1] + 0.01


def test_a_dict_of_keys_is_a_row_unless_it_is_a_matrix(tmp_path):
    model = hw.load(save_random_model(tmp_path, "linear", "libsvm"))
    expected = model.predict([{1: 2.0}, {0: 3.0}])
    assert np.array_equal(model.predict({1: 2.0}), expected[:1])
    assert np.array_equal(model.predict(scipy.sparse.dok_array([[0, 2.0], [3.0, 0]])), expected)
