"""Arrow parses most blocks of JSON Lines. Whatever it makes of them, the rows are those of Python's json."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hashweave.data.schema import Schema
from hashweave.data.sources import lines
from hashweave.errors import InputError
from tests.data.support import ids_of, infer, read

ITEM = Schema("label", (), ("item",))
LONG = [2**53 + 1, 2**53 + 3, -(2**53) - 1, 2**63 + 1, 2**64 - 1, 2**64 + 1, 10**30 + 1]


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def ids(path, schema=ITEM, **settings):
    return read(path, schema, labelled=False, **settings).records["ids"][:, 0].tolist()


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([*LONG, 7, -7, 7.0, None, "a", "2024-01-31"]), min_size=1), st.integers(9, 99)
)
def test_long_integers_stay_exact_beside_any_other_value(write, monkeypatch, values, block_bytes):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block_bytes)
    expected = ids_of(*("" if value is None else str(value).removesuffix(".0") for value in values))
    assert ids(write(as_lines({"item": value} for value in values))) == expected
    nested = write(as_lines({"a": {"item": value}} for value in [1, *values]))
    assert ids(nested, Schema("label", (), ("a.item",)))[1:] == expected
    listed = read(write(as_lines([{"a": values}])), Schema("label", (), (), {"a": "|"}), labelled=False)
    assert listed.entries["key"].tolist() == [key for key in expected if [key] != ids_of("")]


@pytest.mark.parametrize("others", [{}, {"type": "click", "values": [1]}])  # as in a Spark vector
def test_ordinary_rows_are_not_parsed_in_python(write, monkeypatch, others):
    row = {"item": 2**64 - 1, "at": "2024-01-31T10:00:00", "user": {"tags": ["a"], "age": 1.5}, "none": None}
    path = write((as_lines([row | others, {"item": 1}]) + "\n").replace("\n", "\r\n") * 20_000)
    schema = Schema("label", ("user.age",), ("item", "at"), {"user.tags": "|"}, verbatim_ids=True)
    parsed = []
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(text) or json.JSONDecoder().decode(text))
    rows = read(path, schema, labelled=False)
    assert rows.records["ids"][-2].tolist() == ids_of(str(2**64 - 1), row["at"])
    assert len(parsed) < len(rows) / 5  # the first lines, which give the keys


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ('{"item": "b"}{"item": "c"}\n', 1),
        ('{"item":\n"b"}\n{"item": "b"} {"item": "c"}\n', 3),
        ("null\n", 1),
        ('{"item": "\\udc00"}\n', 1),
        ('{"item": "b",}\n', 1),
    ],
)
def test_each_line_must_be_one_object(write, any_blocks, text, count):
    path = write('{"item": "a"}\n\n' + text + '{"item": "z"}\n')
    with pytest.raises(InputError, match="rows, line 3: "):
        ids(path)
    notes = []
    assert ids(path, skip_bad_rows=True, notes=notes) == ids_of("a", "z")
    assert notes[-1].startswith(f"skipped {count} bad row")


def test_a_dotted_key_and_a_nested_one_are_one_column(write, any_blocks):
    path = write(as_lines([{"a.b": "x"}, {"a": {"b": "y"}}] * 2))
    assert ids(path, Schema("label", (), ("a.b",))) == ids_of("x", "y", "x", "y")


def test_keys_that_are_late_or_respelled_are_read_in_every_block(write, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 50_000)
    late = [{"label": 0, "Item": "b", "shop": "s"}] * 5000
    path = write(as_lines([{"label": 1, "item": "a"}] * 12_000 + late))
    schema = infer(path)
    assert schema.categorical == ("item", "shop")
    assert (
        read(path, schema).records["ids"][11_999:].tolist() == [ids_of("a", "")] + [ids_of("b", "s")] * 5000
    )
