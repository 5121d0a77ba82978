import csv
import gzip
import io

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hashweave.data import records
from hashweave.data.ids import hash_ids
from hashweave.data.layout import CRITEO_CATEGORICAL, CRITEO_NUMERIC, detect_layout
from hashweave.data.rows import read_rows
from hashweave.data.schema import Schema, infer_schema
from hashweave.errors import InputError

SCHEMA = Schema("label", ("price",), ("item",))
CLEAN = "label,price,item\n1,2.5,a\n0,,007\n1,-3,\n"
CRITEO = "\t".join(["1", "", *map(str, range(-1, 11)), '"abc', "", *["1e334bd3"] * 24]) + "\n"


@pytest.fixture
def write(tmp_path):
    def write_file(content):
        (tmp_path / "rows.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "rows.csv"

    return write_file


def read(path, schema=SCHEMA, **settings):
    return np.concatenate(list(read_rows([path], schema, **settings)))


def ids_of(*texts):
    return hash_ids(pa.array(texts, pa.string())).tolist()


@pytest.mark.parametrize("block_bytes", [1, 7, 2**22])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        gzip.compress(CLEAN.encode(), mtime=0),
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        ' item , note,label,price\n"a","x,\n""y""",1.0, 2.5\n007,5" disk,0,NA\n,,1,-3e0\n',
    ],
)
def test_forms_of_one_file(write, monkeypatch, content, block_bytes):
    monkeypatch.setattr(records, "BLOCK_BYTES", block_bytes)
    rows = read(write(content))
    assert rows["label"].tolist() == [1, 0, 1]
    np.testing.assert_array_equal(rows["numbers"][:, 0], [2.5, np.nan, -3])
    assert rows["ids"][:, 0].tolist() == ids_of("a", "007", "")


@settings(max_examples=100)
@given(st.lists(st.tuples(*[st.text('a,"\r\n é\ufeff', max_size=5)] * 2), min_size=1), st.integers(1, 40))
def test_any_text_that_csv_can_write(write, monkeypatch, pairs, block_bytes):
    monkeypatch.setattr(records, "BLOCK_BYTES", block_bytes)
    file = io.StringIO()
    csv.writer(file).writerows([("a", "b"), *pairs])
    rows = read(write(file.getvalue()), Schema("label", (), ("a", "b")), labelled=False)
    assert rows["ids"].tolist() == [ids_of(*pair) for pair in pairs]


@pytest.mark.parametrize(
    ("content", "texts"), [("u\na\n\nb\n", ["a", "", "b"]), ("\n\r\nu\na", ["a"]), ("u\n", [])]
)
def test_a_blank_line_after_the_header_of_one_column_is_a_row(write, content, texts):
    blocks = read_rows([write(content)], Schema("label", (), ("u",)), labelled=False)
    assert [id_ for rows in blocks for id_ in rows["ids"][:, 0]] == ids_of(*texts)


def test_names_with_commas_and_numbered_headers(write):
    layout = detect_layout(write('label,"a,b",a,b,c\n1,x,x,x,x\n'))
    assert infer_schema(layout, "label", (), (), ["a,b", "b, c"]).categorical == ("a",)
    assert not detect_layout(write("\t".join(map(str, range(40))) + "\n" + CRITEO)).is_criteo


@pytest.mark.parametrize("labelled", [True, False])
def test_criteo_layout(write, labelled):
    schema = infer_schema(detect_layout(write(CRITEO)), "label", (), (), ())
    assert schema == Schema("label", CRITEO_NUMERIC, CRITEO_CATEGORICAL)
    rows = read(write(2 * (CRITEO if labelled else CRITEO[2:])), schema, labelled=labelled)
    np.testing.assert_array_equal(rows["numbers"], [[np.nan, *range(-1, 11)]] * 2)
    assert rows["ids"][1, :3].tolist() == ids_of('"abc', "", "1e334bd3")


@pytest.mark.parametrize("block_bytes", [5, 2**22])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN + "\n1,2\n", "line 6: 2 fields, where the first row has 3"),
        (CLEAN + '1,1,"x\ny"\n1,2,b,c\n', "line 7: 4 fields"),
        (CLEAN + "1,cheap,b\n", "line 5: column 'price' holds 'cheap'"),
        (CLEAN + "2,1,b\n", "line 5: column 'label' holds '2', but a label must be 0 or 1"),
        (CLEAN + ",1,b\n", "line 5: column 'label' holds ''"),
        (CLEAN + "yes,1,b\n", "line 5: column 'label' holds 'yes'"),
        (CLEAN + '1,1,"b\n0,1,c\n', "line 5: the quote that opens field 3 is never closed"),
        (CLEAN + '1,1,"b\n0,1,"c"\n', "line 5: text follows the closing quote of field 3"),
        ((CLEAN + "1,1,é\n").encode("cp1252"), "line 5: the text is not UTF-8"),
        (CLEAN.encode("utf-16"), "is UTF-16"),
        (b"PAR1\x00\xff\xfe", "is not UTF-8 text"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged gzip"),
        ("label,price\n1,2\n", "has no column 'item'"),
        ("label,price,item,item\n1,2,a,b\n", "'item' repeats"),
        ("\n", "is empty"),
    ],
)
def test_bad_files_name_the_place_and_the_cause(write, monkeypatch, content, cause, block_bytes):
    monkeypatch.setattr(records, "BLOCK_BYTES", block_bytes)
    with pytest.raises(InputError, match=f"rows.csv.*{cause}"):
        read(write(content))


def test_an_endless_row_is_refused(write):
    with pytest.raises(InputError, match="line 5: a row is over 16 MB"):
        read(write(CLEAN + '1,1,"' + "x" * 17_000_000))


def test_schema_is_inferred_and_flags_override_it(write):
    layout = detect_layout(
        write("y,user_id,itemId,paid,post,hex,blank,amount\n1,1,2,3,01234,1e334bd3,,2.5\n")
    )
    ids = ("user_id", "itemId", "post", "hex", "blank")
    assert infer_schema(layout, "y", (), (), ()) == Schema("y", ("paid", "amount"), ids)
    assert infer_schema(layout, "y", ["user_id"], ["paid"], [*ids[1:], "amount"]) == Schema(
        "y", ("user_id",), ("paid",)
    )


@pytest.mark.parametrize(
    "values",
    [["1,5", "2"], ["1.234,5", "1\xa0234"], ["$1,234.50"], ["12 kg", "5%"], ["1.5"] * 200 + ["oops"]],
)
def test_nearly_numeric_columns_do_not_become_ids(write, values):
    path = write("label;price;item\n" + "".join(f"1;{value};a\n" for value in values))
    with pytest.raises(InputError, match="not a number"):
        read(path, infer_schema(detect_layout(path), "label", (), (), ()))
