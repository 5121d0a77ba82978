import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from hashweave.data.inference import sample
from hashweave.data.inference.words import hint_of
from hashweave.data.sources import lines
from hashweave.errors import InputError
from tests.data.support import infer, read

ROWS = 4000


def as_csv(columns, delimiter=","):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([columns, *zip(*columns.values(), strict=True)])
    return file.getvalue()


@pytest.fixture(scope="module")
def columns():
    """Synthetic, and by the role that each should get. The letters are names that say nothing."""
    draw = np.random.default_rng(0)
    small, counts, ranks = draw.integers(40, size=ROWS), draw.poisson(4, ROWS), draw.zipf(1.3, ROWS) % 1000
    labels = draw.logistic(size=ROWS) < draw.normal(size=40)[small] + counts / 2 - 2
    roles = {
        "label": {"label": labels.astype(int)},
        "id": {
            "user_id": counts,
            "customer": counts,
            "a": small,
            "b": draw.integers(-(2**31), 2**31, 1000)[ranks],
            "c": draw.integers(500, size=ROWS),
            "d": 1001 + counts,
            "e": [f"{count:05}" for count in counts],
            "f": [f"{count}1e33412" for count in counts],
            "g": 2**62 + counts,
            "h": [f"{count}|x" for count in counts],
            "u": draw.integers(10**9, 2 * 10**9, 1000)[ranks],
            "v": [f"{{{count}-AB}}" for count in counts],
            "w": [f"the {rank}th, {count}{rank}, thing" for count, rank in zip(counts, ranks, strict=True)],
        },
        "number": {
            "quantity": small,
            "i": counts,
            "j": draw.normal(size=ROWS),
            "k": draw.lognormal(5, 2, ROWS).astype(int),
            "m": labels,
            "n": 100 * draw.poisson(50, ROWS),
            "o": [None if count == 0 else float(count) for count in counts],
            "x": draw.lognormal(22, 2, ROWS).astype(int),
            "y": draw.integers(10**12, size=ROWS) + 10**11 * labels,
            "z": [f"{int(value):,}" for value in draw.lognormal(14, 2, ROWS)],
            "lipid": draw.normal(size=ROWS),
        },
        "list of ids": {"p": ["|".join("abcdef"[:count]) for count in counts]}
        | {
            f"p{index}": [mark.join(map(str, draw.integers(100, 999, count))) for count in counts]
            for index, mark in enumerate(";, ")
        },
        "dropped": {
            "id": np.arange(ROWS),
            "q": draw.permutation(ROWS),
            "row_num": np.arange(ROWS),
            "aa": [None if row < 9 else int(draw.integers(10**15)) for row in range(ROWS)],
            "r": [f"r{row}" for row in range(ROWS)],
        },
        "list of numbers": {"ab": [str([count / 7, 0.5]) for count in counts]},
        "date": {
            "l": 1_700_000_000 + 7 * np.arange(ROWS),
            "s": [f"2026-01-{1 + count:02}" for count in counts],
            "t": [f"{1 + count}.1.2026 10:30" for count in counts],
        },
    }
    table = {name: np.asarray(values).tolist() for own in roles.values() for name, values in own.items()}
    return table, {name: role for role, own in roles.items() for name in own}


@pytest.mark.parametrize("form", ["csv", "parquet", "json"])
def test_each_column_gets_its_role_in_every_format(tmp_path, columns, form):
    (table, roles), path = columns, tmp_path / "rows"
    if form == "parquet":
        pyarrow.parquet.write_table(pa.table(table), path)
    else:
        path.write_text(
            as_csv(table) if form == "csv" else "\n".join(map(json.dumps, pa.table(table).to_pylist()))
        )
    schema = infer(path)
    assert schema.roles == roles
    assert "unique to each row" in schema.reasons["id"]
    assert list(schema.lists.values()) == list("|;, ")


@pytest.mark.parametrize(
    ("hint", "names"),
    [
        ("id", "user_id userId USERID id_user user_id_new price_id zip C_KEY"),
        ("entity", "customer Customer_No itemnumber age_group device_type"),
        ("number", "quantity user_id_count user_age itemCount num_items clicks_per_user times_bought_before"),
        ("time", "timestamp created_at order_date"),
        (None, "paid is_valid bid C14 x"),
    ],
)
def test_what_names_say(hint, names):
    assert {name: hint_of(name) for name in names.split()} == dict.fromkeys(names.split(), hint)


def test_uniqueness_is_not_judged_by_the_sample_alone(write, monkeypatch):
    monkeypatch.setattr(sample, "_MAX_ROWS", 200)
    path = write(as_csv({"label": [0, 1] * 300, "user": [*range(300)] * 2, "row": range(600)}))
    assert infer(path).roles == {"label": "label", "user": "id", "row": "dropped"}
    assert infer(path, categorical=["row"]).categorical == ("user", "row")


def test_flags_override_and_are_spelled_freely(write):
    path = write('Y,User ID,paid,"a,b",a,b,t:s,w\n1,1,3,x,x,x,x y,1\n')
    schema = infer(
        path,
        label="y",
        numeric=["user_id"],
        categorical=["PAID"],
        drop=["a,b", "b"],
        multi=["t:s:space"],
        weight="W",
    )
    assert (schema.label, schema.numeric, schema.categorical) == ("Y", ("User ID",), ("paid", "a"))
    assert (schema.lists, schema.weight) == ({"t:s": " "}, "w")
    with pytest.raises(InputError, match="'paid' may stand only once"):
        infer(path, label="y", numeric=["paid"], weight="Paid")
    with pytest.raises(InputError, match="a column and its separator"):
        infer(path, label="y", multi=["a"])


def test_tables_ignore_letter_case_unless_it_tells_columns_apart(write):
    assert infer(write("label,User ID,Item,item\n1,a,a,a\n")).id_tables == {
        "User ID": "user_id",
        "Item": "Item",
        "item": "item",
    }


@pytest.mark.parametrize(
    "values",
    [["$1,234.50"], ["12 kg", "5%"], ["1.5"] * 20 + ["oops"], ["1"] * 200 + ["l"], ["1.5", "#DIV/0!"]],
)
def test_nearly_numeric_columns_do_not_become_ids(write, values):
    path = write("label;x;item\n" + "".join(f"1;{value};a\n" for value in values))
    with pytest.raises(InputError, match="not a number"):
        read(path, infer(path))


def test_a_column_that_starts_after_the_sample_is_judged_by_its_values(write, monkeypatch):
    monkeypatch.setattr(sample, "_MAX_ROWS", 200)
    assert infer(write(as_csv({"label": [0, 1] * 300, "x": [None] * 500 + [0.5] * 100}))).numeric == ("x",)


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_columns_kind_holds_for_the_whole_input(tmp_path, monkeypatch, form):
    monkeypatch.setattr(sample, "_MAX_ROWS", 500)
    monkeypatch.setattr(lines, "BLOCK_BYTES", 2000)

    def turning(first, later):
        return [str(first(row) if row < 3000 else later(row)) for row in range(4500)]

    table = {
        "label": [0, 1] * 2250,
        "a": turning(lambda row: row % 5, lambda row: f"x{row % 5}"),
        "b": turning(lambda row: f"x{row % 5}", lambda row: "|".join("pqrs"[: 1 + row % 4])),
        "c": turning(lambda row: "", lambda row: row / 8),
        "d": turning(lambda row: f"u{row}", lambda row: f"u{row - 3000}"),
        "e": turning(lambda row: "tf"[row % 2], lambda row: "tfu"[row % 3]),
        "f": turning(lambda row: f"r{row}", lambda row: f"r{row}"),
    }
    path = tmp_path / "rows"
    if form == "csv":
        path.write_text(as_csv(table))
    else:
        pyarrow.parquet.write_table(pa.table(table), path, row_group_size=300)
    schema = infer(path)
    assert list(schema.roles.values()) == ["label", "id", "list of ids", "number", "id", "id", "dropped"]
    assert not schema.booleans


def test_integers_that_repeat_unevenly_are_ids_and_heaped_amounts_are_not(tmp_path):
    draw = np.random.default_rng(0)
    count = 20_000
    popularity = 1 / np.arange(5, 4005)
    numbers = draw.permutation(np.append(np.arange(3600), 10**5 + np.arange(400)))  # side by side, and skewed
    amounts = draw.lognormal(6, 1, count).astype(int)
    heaped = np.select(
        [draw.random(count) < 0.5, draw.random(count) < 0.5],
        [amounts // 5 * 5, amounts // 10 * 10 + 9],
        amounts,
    )
    table = {
        "label": draw.integers(2, size=count).tolist(),
        "a": draw.choice(numbers, count, p=popularity / popularity.sum()).tolist(),
        "b": heaped.tolist(),
    }
    (tmp_path / "rows").write_text(as_csv(table))
    schema = infer(tmp_path / "rows")
    assert schema.roles == {"label": "label", "a": "id", "b": "number"}
    assert "far more common" in schema.reasons["a"]
