"""The kernel for plain columns must give what the general code gives, to the bit."""

import random

import numpy as np
import pytest
import torch

from hashweave.data import convert
from hashweave.data.convert import fill_plain_columns
from hashweave.data.prefetch import BufferPool
from hashweave.data.rows import Rows
from hashweave.data.schema import Schema
from hashweave.data.sources import lines
from hashweave.data.values.numbers import Mark
from hashweave.errors import InputError
from tests.data.support import ids_of, open_table, read

WORDS = """
0 -0 -0.0 +1 - + . -. 1. .5 -.5 007 -007 00.50 123.0 -123.0 123.00 .0 -.0 1.0.0 --1 1- 1-2
1e3 1E-3 1e+22 1e400 0x10 1_000 inf -inf NaN NA null ? true 2024-01-02 1/ :1 9: /
1.234 1,234 -1.234 0.123 1,5 1,234.5 1.234,5 1,234,567 12,34 1,,2 1..2
9999999 99999999 9007199254740992 9007199254740993 900719925474099.5 0.30000000000000004
"""
NASTY = [
    *WORDS.split(),
    *["", " ", " 1", "1 ", "1 000", '"', '1"', 'a""b', "\u22121", "\uff11", "é", "1\xb9", "1\0", "1\n"],
    *["9" * 18, "9" * 19, "1" + "0" * 40, "0." + "0" * 30 + "1", "x" * 31, "y" * 64, "z" * 200],
]


def plain_number(generator, mark):
    digits = "".join(generator.choices("0123456789", k=generator.randrange(1, 16)))
    at = generator.randrange(1, 2 * len(digits) + 1)
    number = generator.choice(["", "", "-"]) + digits[:at] + (digits[at:] and mark + digits[at:])
    return generator.choice([number, number, digits[:2], ""])


def as_field(value, delimiter, always):
    needs_quotes = always or any(mark in value for mark in (delimiter, '"', "\n"))
    return '"' + value.replace('"', '""') + '"' if needs_quotes else value


def outcome(path, schema, **settings):
    notes = []
    try:
        return read(path, schema, notes=notes, **settings).records.tobytes(), notes
    except InputError as error:
        return str(error), notes


@pytest.mark.parametrize(
    ("delimiter", "decimal"), [(",", None), (";", None), ("\t", "point"), (";", "comma")]
)
def test_the_general_code_agrees(write, monkeypatch, delimiter, decimal):
    """A nasty value is alone in its file, or another would take the column from the kernel."""
    generator, schema = random.Random(f"{delimiter}{decimal}"), Schema("label", ("a", "b"), ("c", "d"))
    for nasty in NASTY:
        mark = {"point": ".", "comma": ","}.get(decimal) or generator.choice(".,")
        rows = [[plain_number(generator, mark) for _ in range(4)] for _ in range(generator.choice([1, 20]))]
        row = generator.choice(rows)
        row[0] = row[2] = nasty
        quotes = generator.random() < 0.3
        fields = [[*(as_field(value, delimiter, quotes) for value in row), "1"] for row in rows]
        path = write("\n".join(map(delimiter.join, [[*"abcd", "label"], *fields])))
        settings = {"decimal": decimal, "skip_bad_rows": generator.random() < 0.5}
        with monkeypatch.context() as patch:
            patch.setattr(
                convert, "_started", lambda chunk, *_: (Rows.blank(schema, len(chunk.lines)), set())
            )
            expected = outcome(path, schema, **settings)
        assert outcome(path, schema, **settings) == expected, nasty


def test_plain_columns_are_the_kernels_and_rightly_rounded(write):
    generator, schema = random.Random(0), Schema("label", ("a", "b"), ("c",))
    texts = [plain_number(generator, ".") for _ in range(5000)]
    table = open_table(write("a,b,c\n" + "".join(f'{text},NA,"{text}"\n' for text in texts)), "label")
    chunk, records = next(table.read(table.require(schema.features)))(), Rows.blank(schema, 5000).records
    assert fill_plain_columns(chunk.fields, schema, Mark.POINT, records) == {"a", "c"}
    assert records["numbers"][:, 0].tobytes() == np.array([float(text or "nan") for text in texts]).tobytes()
    assert records["ids"][:, 0].tolist() == ids_of(*texts)


@pytest.mark.parametrize("seed", range(8))
def test_each_label_gets_its_class_whether_the_kernel_knows_it_or_not(write, monkeypatch, seed):
    generator = random.Random(seed)
    names = [
        "a",
        "a\0",
        "\0a",
        "ab",
        "ba",
        "abcdefg",
        "abcdefgh",
        "abcdefgi",
        "é",
        'a"b',
        'a""b',
        *"0123456789xy",
    ]
    classes = ["a", *generator.sample(names[1:], [1, 2, 4, len(names) - 1][seed % 4])]
    texts = [generator.choice(names if generator.random() < 0.02 else classes) for _ in range(300)]
    fields = [text if generator.random() < 0.7 else as_field(text, ",", always=True) for text in texts]
    path = write("label,c\n" + "".join(f"{field},x\n" for field in fields))
    monkeypatch.setattr(lines, "BLOCK_BYTES", 20)
    schema = Schema("label", (), ("c",), classes=tuple(classes))
    got = read(path, schema, skip_bad_rows=True).records["label"].tolist()
    assert got == [classes.index(text) for text in texts if text in classes]


def test_a_folder_gives_the_label_of_every_block(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 20)
    for label in "01":
        (folder := tmp_path / f"label={label}").mkdir()
        (folder / "rows.csv").write_text("c,d\n" + "x,y\n" * 500)
    assert read(tmp_path, Schema("label", (), ("c",))).records["label"].tolist() == [0] * 500 + [1] * 500


def test_a_label_is_known_by_all_its_bytes_and_no_quote(write, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 1)
    known = {'a""b': 0, "a": 1, '"a"': 1, "abcdefgh": 2, "é": 3}
    others = ['"a""b"', "a\0", "\0a", "", "abcdefg", "abcdefgi"]
    path = write("label,c\n" + "".join(f"{field},x\n" for field in [*known, *others, *known]))
    schema = Schema("label", (), ("c",), classes=('a""b', "a", "abcdefgh", "é"))
    assert read(path, schema, skip_bad_rows=True).records["label"].tolist() == 2 * list(known.values())


@pytest.mark.parametrize("is_short", [False, True])
def test_blocks_that_threads_read_are_the_file(write, monkeypatch, is_short):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    if is_short:
        monkeypatch.setattr(lines.os, "preadv", lambda *_: 1, raising=False)
    text = bytes(random.Random(0).choices(b'aaaaaa"\r\n', k=2000)) + b"b" * 70_000 + b"\r\n"
    blocks, line = list(lines.read_blocks(write(text), None, 701)), 1
    assert b"".join(block.text.tobytes() for block in blocks) == text
    for block in blocks:
        assert (block.first_line, block.line_count) == (line, len(block.lines()))
        assert block.may_have_quotes == (ord('"') in block.text)
        line += block.line_count
    assert line - 1 == len(text.splitlines())


def test_memory_is_lent_again_only_when_no_view_of_it_is_left():
    buffers = BufferPool()
    view = buffers.empty(2**20).view(np.int64)[:4].reshape(2, 2)
    address = view.ctypes.data
    other = buffers.empty(2**20)
    assert other.ctypes.data != address
    del view
    assert buffers.empty(2**20).ctypes.data == address
