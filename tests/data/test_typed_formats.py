"""Parquet and JSON Lines."""

import datetime
import decimal
import json

import numpy as np
import pyarrow as pa
import pytest

from hashweave.data.schema import Schema
from hashweave.data.sources import lines
from hashweave.errors import InputError
from tests.data.support import assert_is_clean, ids_of, infer, read

ITEM = Schema("label", (), ("item",))


def json_lines(values):
    return "".join(json.dumps({"item": value}) + "\n" for value in values)


def items(path):
    return read(path, ITEM, labelled=False).records["ids"][:, 0].tolist()


def test_the_clean_rows_in_each_format(write, any_blocks):
    assert_is_clean(
        read(write({"item": ["a", "007", None], "Label": [True, False, True], "price": [2.5, None, -3]}))
    )
    text = '\n{"label": true, "price": "2.5", "item": "a"}\r\n\n{"Item": "007", "label": 0}\n'
    text += '{"price": -3, "label": "yes"}'
    assert_is_clean(read(write(text)))
    assert_is_clean(read(write(text.encode("utf-16")), encoding="utf-16"))


@pytest.mark.parametrize(
    "content",
    [
        "item,other\n123,x\n,x\n",
        "item,other\n123.0,x\n,x\n",
        *(
            {"item": pa.array([123, None], kind)}
            for kind in (pa.int64(), pa.uint8(), pa.float64(), pa.float32())
        ),
        {"item": [123.0, float("nan")]},
        {"item": pa.array([decimal.Decimal("123.00"), None])},
        *({"item": pa.array(["123", None]).cast(kind)} for kind in (pa.large_string(), pa.binary())),
        {"item": pa.array(["123", None]).dictionary_encode()},
        *(
            json_lines(values)
            for values in ([123, None], [123.0, float("nan")], ["123", ""], [123, ""], [1.23e2, ""])
        ),
    ],
)
def test_an_id_is_the_same_in_every_form(write, content):
    assert items(write(content)) == ids_of("123", "")


def test_long_integers_never_pass_through_a_float(write):
    values = [16777216, 16777217, 2**53 + 1, 2**64 - 1, 2**64 - 2]
    expected = ids_of(*map(str, values))
    assert (
        items(write({"item": pa.array(values, pa.uint64())})) == items(write(json_lines(values))) == expected
    )
    assert items(write(json_lines([*values, 1.0, 10**30]))) == [*expected, *ids_of("1", str(10**30))]


@pytest.mark.parametrize("value", [1.5, 2.0**53, float("inf"), [1]])
def test_other_values_are_no_ids(write, value):
    with pytest.raises(InputError, match=r"rows, row 4: column 'item' holds .*, which is no id"):
        items(write({"item": [None, None, None, value]}))
    with pytest.raises(InputError, match=r"rows, line 2: column 'item' holds .*, which is no id"):
        items(write(json_lines(["a", value])))


def test_a_float32_that_has_merged_ids_is_refused(write):
    with pytest.raises(InputError, match="no id"):
        items(write({"item": pa.array([2.0**24], pa.float32())}))


def test_typed_dates_are_as_their_text(write):
    schema, moments = (
        Schema("label", ("a",), ("b",)),
        [datetime.datetime(1970, 1, 2), datetime.datetime(2026, 3, 4, 5, 6)],
    )
    text = "a,b\n1970-01-02,1970-01-02\n2026-03-04T05:06:00Z,2026-03-04 05:06:00\n"
    typed, written = (
        read(write(content), schema, labelled=False).records
        for content in ({"a": moments, "b": moments}, text)
    )
    assert typed.tobytes() == written.tobytes()
    assert typed["numbers"][0] == 86_400


def test_nested_fields_are_columns(write):
    users = [None, {"id": 7, "age": 30.5}]
    for content in (
        {"label": [0, 1], "user": users},
        "".join(json.dumps({"label": 1, "user": own}) + "\n" for own in users),
    ):
        schema = infer(path := write(content))
        assert (schema.numeric, schema.categorical) == (("user.age",), ("user.id",))
        assert read(path, schema).records["ids"][:, 0].tolist() == ids_of("", "7")


def test_a_key_that_starts_late_is_a_column(write, monkeypatch):
    monkeypatch.setattr(lines, "_HEAD_BYTES", 30)
    path = write('{"label": 1, "a": "x"}\n' * 9 + '{"label": 0, "item": "y"}\n')
    assert items(path) == ids_of(*[""] * 9, "y")
    assert infer(path).categorical == ("a", "item")
    read(path, Schema("label", (), ("a",)), notes=(notes := []))
    assert "line 10: keys that the schema lacks" in notes[0]
    assert "item" in infer(path, categorical=["item"]).categorical


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"item": 1}\n{"item": \n', "line 2: cannot read the JSON: Expecting value"),
        ('{"item": 1}\n\n[1]\n', "line 3: .* not an object"),
        ('{"item": 1}\n{"item": "\\ud800"}\n', "line 2: .* no id"),
        ('{"item": 1}\n' + "[" * 2000, "line 2: cannot read the JSON"),
        ('[\n  {"item": 1}\n]', "is one JSON array"),
        ('{\n  "item": 1\n}', "is not JSON Lines"),
        ('{"other": 1}', "has no column 'item'"),
        (b"PAR1\x15\0\xff", "damaged Parquet"),
    ],
    ids=range(8),
)
def test_bad_files(write, content, cause):
    with pytest.raises(InputError, match=cause):
        items(write(content))


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 25, reason="cannot write views to Parquet")
def test_rarer_arrow_types(write):
    tensor = pa.FixedShapeTensorArray.from_numpy_ndarray(np.full((2, 2), 0.5))
    columns = {
        "label": [0, 1],
        "item": pa.array([b"a", None], pa.binary_view()),
        "shop_id": pa.array([decimal.Decimal(0), decimal.Decimal(10)], pa.decimal128(38, 10)),
        "tags": pa.array([["a", "b"], None], pa.list_view(pa.string())),
        "vector": tensor,
        "counts": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int64())),
        "events": [[{"a": 1}], []],
    }
    rows = read(path := write(columns), schema := infer(path))
    assert schema.features == ("item", "shop_id", "tags", "vector")
    assert rows.records["ids"].tolist() == [ids_of("a", "0"), ids_of("", "10")]
    assert rows.entries["key"].tolist() == ids_of("a", "b")


def test_the_keys_of_a_map_do_not_become_columns(write):
    rows = ({"label": 1, "item": "ab"[row % 2], "seen": {f"k{row}": 1}} for row in range(2000))
    read(path := write("\n".join(map(json.dumps, rows))), schema := infer(path), notes=(notes := []))
    assert schema.features == ("item",)
    assert "are left out, such as 'seen.k0'" in notes[0]
