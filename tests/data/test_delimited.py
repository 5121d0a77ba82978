import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hashweave.data.names import CRITEO_CATEGORICAL, CRITEO_NUMERIC
from hashweave.data.schema import Schema
from hashweave.data.sources import lines
from hashweave.errors import InputError
from tests.data.support import CLEAN, CRITEO, assert_is_clean, ids_of, infer, open_table, read

GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n \n\n"),
        "\ufeff" + CLEAN,
        *(CLEAN.replace(",", mark) for mark in ("\t", ";", "|", ", ")),
        GERMAN,
        "sep=;\r\n" + GERMAN.replace("\n", "\r\n;;\r\n"),
        "Clicks, by day, in euros\nLabel,bought\n\n" + CLEAN,
        "Übersicht;;\n;;\n" + GERMAN,
        CLEAN.replace("label,price,item", " Label,PRICE ,\xa0Item"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",\n").replace("item,", "item"),
        '"label","price","item"\n"1","2,5","a"\n"","",""\n"0","","007"\n"1","-3",""\n',
        ' item , note,label,price\n"a" ,"x,\n""y""",1.0, 2.5\n007,5" disk,0,NA\n,,1,-3e0\n',
    ],
)
def test_forms_of_one_file(write, any_blocks, content):
    assert_is_clean(read(write(content)))


def test_what_is_passed_over_is_noted_once(write, any_blocks):
    notes = []
    content = "A title\nlabel,price,item\n,,\n1,1,é\n,,\n0,2,é\n0,3,€\n"
    rows = read(path := write(content), notes=notes)
    assert rows.records["ids"][:, 0].tolist() == ids_of("é", "é", "€")
    assert sorted(note.removeprefix(str(path)) for note in notes) == [
        ", line 3: rows of blank fields are skipped",
        ": the header is on line 2, and the text above it is passed over",
    ]


@settings(max_examples=100)
@given(st.lists(st.tuples(*[st.text('a,"\r\n é\ufeff', max_size=5)] * 2), min_size=1), st.integers(1, 40))
def test_any_text_that_csv_can_write(write, monkeypatch, pairs, block_bytes):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block_bytes)
    file = io.StringIO()
    csv.writer(file).writerows([("a", "b"), *pairs])
    rows = read(write(file.getvalue()), Schema("label", (), ("a", "b"), verbatim_ids=True), labelled=False)
    assert rows.records["ids"].tolist() == [ids_of(*pair) for pair in pairs]


@settings(max_examples=200)
@given(st.text('1a,"\r\n ', max_size=40), st.integers(1, 40))
def test_where_blocks_are_cut_changes_nothing_even_in_broken_text(write, monkeypatch, text, block_bytes):
    path, results = write("label,price,item\n" + text), []
    for size in (block_bytes, 2**22):
        monkeypatch.setattr(lines, "BLOCK_BYTES", size)
        records = read(path, notes=(notes := []), skip_bad_rows=True).records
        results.append((records.tobytes(), notes[-1]))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("content", "texts"),
    [("u\na\n\nb\n", ["a", "", "b"]), ("\n\r\nu\na|b", ["a|b"]), ("u\n", []), ("u,v\n,\n\na,\n", ["", "a"])],
)
def test_without_a_label_a_row_of_blanks_is_a_row(write, content, texts):
    assert read(write(content), Schema("label", (), ("u",)), labelled=False).records["ids"][
        :, 0
    ].tolist() == ids_of(*texts)


def test_a_numbered_header_is_not_criteos_first_row(write):
    assert open_table(write("\t".join(map(str, range(40))) + "\n" + CRITEO), "0").columns[:2] == ("0", "1")


@pytest.mark.parametrize("labelled", [True, False])
def test_criteo_layout(write, labelled):
    schema = infer(write(CRITEO))
    assert (schema.numeric, schema.categorical) == (CRITEO_NUMERIC, CRITEO_CATEGORICAL)
    records = read(write(2 * (CRITEO if labelled else CRITEO[2:])), schema, labelled).records
    np.testing.assert_array_equal(records["numbers"], [[np.nan, *range(-1, 11)]] * 2)
    assert records["ids"][1, :3].tolist() == ids_of('"abc', "", "1e334bd3")


BAD_ROWS = [
    ("1,2\n", "2 fields, where the header has 3"),
    ("1,2,b,c\n", "4 fields"),
    ("1,cheap,b\n", "column 'price' holds 'cheap'"),
    ("2,1,b\n", "column 'label' holds '2', but a label must be 0/1"),
    ("-1,1,b\n", "earlier rows have 0 for the negative class"),
    (",1,b\n", "column 'label' holds ''"),
    ('1,1,"b\n', "the quote that opens field 3 is never closed"),
    ('1,"1"2,b\n', "text follows the closing quote of field 2"),
]


@pytest.mark.parametrize(("row", "cause"), BAD_ROWS)
def test_a_bad_row_stops_the_run_or_is_counted(write, any_blocks, row, cause):
    head = 'label,price,item\n1,2.5,"a"\n\n0,,007\n'
    path = write(head + row + "1,-3,\n")
    with pytest.raises(InputError, match=f"rows, line 5: .*{cause}"):
        read(path)
    assert_is_clean(read(path, notes=(notes := []), skip_bad_rows=True))
    assert "line 5" in notes[0]
    assert notes[1:] == ["skipped 1 bad row of 4"]


def test_a_stray_quote_swallows_no_other_row(write, any_blocks):
    path = write('label,price,item\n1,"1,x\n1,2.5,a\n0,,007\n0,1",y,z\n1,-3,\n')
    assert_is_clean(read(path, notes=(notes := []), skip_bad_rows=True))
    assert notes[-1] == "skipped 2 bad rows of 5"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN + '1,1,"x\r\ny"\n1,x,b\n1\n', "line 7: column 'price'"),
        (b"PK\3\4" + bytes(30), "Excel workbook"),
        ("label,price\n1,2\n", "has no column 'item'"),
        ("label,price,item,item\n1,2,a,b\n", "'item' repeats"),
        ("label,price,Item,ITEM\n1,2,a,b\n", "could be any of 'Item', 'ITEM'"),
        ("\n", "is empty"),
    ],
)
def test_bad_files_name_the_cause(write, any_blocks, content, cause):
    with pytest.raises(InputError, match=f"rows.*{cause}"):
        read(write(content))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: CLEAN + "1,1," + "x" * 17_000_000, "line 5: the line is over the limit of 16 MB"),
        (lambda: CLEAN + '1,1,"' + ("x" * 999 + "\n") * 21_000, "line 5: the quote .* is never closed"),
        (
            lambda: CLEAN.replace("item", ",".join(map(str, range(20_000)))),
            "20,002 columns, and the limit is 20,000",
        ),
    ],
)
def test_limits(write, make, cause):
    with pytest.raises(InputError, match=cause):
        read(write(make()))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", "\x01"),
        "# " + CLEAN,
        "# columns: day,label,price,item\n" + CLEAN,
        'label, price, item\n1, 2.5, "a"\n0,,007\n1, -3, \n',
    ],
)
def test_forms_that_other_programs_write(write, content):
    assert_is_clean(read(write(content)))


def test_two_stray_quotes_do_not_make_one_row_of_many(write, any_blocks):
    path = write('label;price;item\n1;1;"12 inch\n1;2.5;a\n\n0;;007\n0;1;disk 5"\n')
    with pytest.raises(InputError, match="line 2: a quoted field takes in whole rows"):
        read(path)
    assert len(read(path, skip_bad_rows=True)) == 3
    assert len(read(write('label,price,item\n1,1,"a\nb"\n'), notes=(notes := []))) == 1
    assert "line 2: a quoted field runs over several lines" in notes[0]


def test_tabs_need_no_quoting(write, any_blocks):
    texts = ['"12 inch', "a", 'disk 5"', '"Heat" again', '"open']
    rows = read(write("label\titem\tprice\n" + "".join(f"1\t{text}\t1\n" for text in texts)))
    assert rows.records["ids"][:, 0].tolist() == ids_of(*texts)


def test_criteo_with_a_tab_at_each_end_and_a_header_that_looks_like_it(write):
    assert infer(write(CRITEO.replace("\n", "\t\n"))).categorical == CRITEO_CATEGORICAL
    header = "\t".join(["label", *map(str, range(1980, 2019))])
    assert open_table(write(f"{header}\n{CRITEO}"), "label").columns[1] == "1980"
