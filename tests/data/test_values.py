"""Numbers, labels, lists and weights."""

import json

import numpy as np
import pytest

from hashweave.data.schema import Schema
from hashweave.errors import InputError
from tests.data.support import ids_of, read

PAIR, TAGS = Schema("label", ("a", "b"), ()), Schema("label", (), (), {"tags": "|", "more": " "})


def numbers(path, **settings):
    return read(path, PAIR, labelled=False, **settings).records["numbers"].ravel().tolist()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a;b\n1.234;2,5\n1,234;1.234.567,5\n", [1234, 2.5, 1.234, 1234567.5]),
        ("a;b\n1.234;2.5\n1,234;1,234,567.5\n", [1.234, 2.5, 1234, 1234567.5]),
        ("a\tb\n1.234\t0,250\n", [1234, 0.25]),
        ("a;b\n1\xa0234,5;\u22123,5E2\n", [1234.5, -350]),
        ("a,b\n1.234,1'234\nTRUE, false\n+1,.5\n", [1.234, 1234, 1, 0, 1, 0.5]),
        ("a,b\nN/A,NaN\n?,null\n", [np.nan] * 4),
        ("a,b\n0.30000000000000004,-1e999\n", [0.1 + 0.2, np.finfo("f").min]),
    ],
)
def test_numbers_as_people_write_them(write, content, expected):
    np.testing.assert_array_equal(numbers(write(content)), expected)


@pytest.mark.parametrize(("row", "point", "comma"), [("1.234;1", 1.234, 1234), ('"1,234",1', 1234, 1.234)])
def test_a_mark_in_doubt_is_never_guessed(write, row, point, comma):
    path = write(f"a{row[-2]}b\n{row}\n")
    with pytest.raises(InputError, match=r"line 2: column 'a' holds '1.234'.*decimal="):
        numbers(path, skip_bad_rows=True)
    assert [numbers(path, decimal=mark)[0] for mark in ("point", "comma")] == [point, comma]


@pytest.mark.parametrize("value", ["1.5", "1,2,3", "12.34,5", "$3", "5%", "1_000", "0x10", "2026-13-01"])
def test_other_numbers_are_refused(write, value):
    with pytest.raises(InputError, match=r"line 3: .* not a number such as 1234,5"):
        numbers(write(f"a;b\n0,5;0,5\n{value};1\n"))


@pytest.mark.parametrize(
    "pair", ["0 1", "-1 1", "-1 +1", "0.0 1.0", "0,0 1,0", "0E+00 1E+00", "FALSE True", "No YES"]
)
def test_labels(write, pair):
    path = write("label;a;b\n" + "".join(f" {label} ;1;1\n" for label in pair.split()))
    assert read(path, PAIR).records["label"].tolist() == [0, 1]


@pytest.mark.parametrize(
    "content",
    [
        "tags,more\na|7,1 2\n,\n b | |b|,  3\n",
        'tags,more\n"[\'a\', 7]",[1 2]\n[],[]\n"[""b"", None, \'b\']",[3.0]\n',
        {"tags": [["a", "7"], None, ["b", None, "b"]], "more": [[1.0, 2.0], [], [3.0]]},
        "\n".join(map(json.dumps, [{"tags": ["a", 7], "more": "1 2"}, {}, {"tags": "b|b", "more": 3}])),
    ],
)
def test_lists(write, content):
    rows = read(write(content), TAGS, labelled=False)
    assert rows.records["lengths"].tolist() == [[2, 2], [0, 0], [2, 1]]
    assert rows.entries["key"].tolist() == ids_of("a", "7", "1", "2", "b", "b", "3")
    bags = rows[np.array([2, 0])].inputs("cpu").bags
    assert bags.keys.tolist() == ids_of("b", "b", "a", "7", "3", "1", "2")
    assert bags.offsets.tolist() == [0, 2, 4, 5, 7]


def test_bad_lists(write):
    with pytest.raises(InputError, match=r"row 2: column 'more' holds .* no id"):
        read(write({"tags": [[], []], "more": [[1.0], [1.0, 0.5]]}), TAGS, labelled=False)
    with pytest.raises(InputError, match=r"line 2: column 'tags' .* limit of 1,000,000 ids"):
        read(write("tags,more\n" + "a|" * 10**6 + ",b\n"), TAGS, labelled=False)


def test_ids_that_look_damaged_are_noted(write):
    schema, notes = Schema("label", (), ("user",), {"tags": "|"}), []
    read(write("user,tags\n1.00001E+18,a;b\n"), schema, labelled=False, notes=notes)
    assert "a spreadsheet had rounded" in notes[0]
    assert "name its separator with multi" in notes[1]


@pytest.mark.parametrize("weight", ["-1", "", "inf", "heavy"])
def test_bad_weights(write, weight):
    with pytest.raises(InputError, match="line 3: column 'w'"):
        read(write(f"label,a,w\n1,1,0\n1,1,{weight}\n"), Schema("label", ("a",), (), weight="w"))


@pytest.mark.parametrize(
    ("printed", "items"),
    [
        ("[np.int64(1), np.str_('a b'), np.float64(nan)]", ["1", "a b"]),
        ("[ 1. 20. nan]", ["1", "20"]),
        ("['a' 'b[1]']", ["a", "b[1]"]),
        (r"""["caf\u00e9", 'it\'s', "\ud83d\ude00"]""", ["café", "it's", "\U0001f600"]),
        ("[Toy Story (1995), 1e334bd3, null]", ["Toy Story (1995)", "1e334bd3"]),
        ('{1,"a b",NULL}', ["1", "a b"]),
    ],
)
def test_lists_as_programs_print_them(write, printed, items):
    rows = read(write({"tags": [printed], "more": [""]}), TAGS, labelled=False)
    assert rows.entries["key"].tolist() == ids_of(*items)


def test_a_list_that_was_printed_short_is_refused(write):
    with pytest.raises(InputError, match=r"line 2: .* printed with \.\.\."):
        read(write("tags,more\n[0 1 2 ... 8 9],\n"), TAGS, labelled=False)
