import gzip
import json
import lzma

import pyarrow as pa
import pytest

import hashweave as hw
from hashweave.data.schema import Schema
from hashweave.errors import InputError
from tests.data.support import CLEAN, SCHEMA, assert_is_clean, ids_of, read

# In Shift JIS, the second byte of 表 is a backslash's, and that of ポ a bar's.
WORDS = {"cp1251": "Москва", "shift_jis": "表ポ", "cp1252": "Köln€", "utf-16": "上海𠮷"}
COMPRESSIONS = [bytes, gzip.compress, lzma.compress, lambda data: pa.compress(data, "zstd", asbytes=True)]


def as_format(form, word):
    """Return a text of two rows, and its schema."""
    if form == "libsvm":
        return f"{word} 1:2.5 # {word}\nb 2:1\n", Schema("label", (), (), sparse=True, classes=("b", word))
    if form == "csv":
        return f'label,{word}\n1,"{word}"\n0,b\n', Schema("label", (), (word,))
    rows = [{"label": 1, word: word}, {"label": 0, word: "b"}]
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), Schema("label", (), (word,))


@pytest.mark.parametrize("form", ["csv", "jsonl", "libsvm"])
@pytest.mark.parametrize("encoding", WORDS)
def test_a_named_encoding_gives_the_rows_of_utf8(write, any_blocks, form, encoding):
    text, schema = as_format(form, WORDS[encoding])
    expected = read(write(text), schema)
    assert expected.records["label"].tolist() == [1, 0]
    assert form == "libsvm" or expected.records["ids"][:, 0].tolist() == ids_of(WORDS[encoding], "b")
    for compress in COMPRESSIONS:
        path = write(compress(text.encode(encoding)))
        rows = read(path, schema, encoding=encoding)
        assert rows.records.tobytes() == expected.records.tobytes()
        assert rows.entries.tobytes() == expected.entries.tobytes()
        with pytest.raises(InputError, match=r"rows, line 1: .* not UTF-8.*encoding='cp1252'.*'utf-16'"):
            read(path, schema)


@pytest.mark.parametrize("form", ["csv", "jsonl", "libsvm"])
@pytest.mark.parametrize("end", ["\n", ""])
def test_a_late_byte_that_is_not_utf8_is_never_skipped(write, form, end):
    text, schema = as_format(form, "a")
    good = text + text.splitlines(keepends=True)[-1] * 80_000
    line = good.count("\n") + 1
    with pytest.raises(InputError, match=f"rows, line {line}: the text is not UTF-8"):
        read(write(good.encode() + f"é{end}".encode("cp1252")), schema, skip_bad_rows=True)


@pytest.mark.parametrize("encoding", ["UTF8", "utf-8-sig", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_byte_order_mark_is_no_text(write, any_blocks, encoding):
    assert_is_clean(read(write(("\ufeff" + CLEAN).encode(encoding)), encoding=encoding))


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (CLEAN.encode("utf-16-le"), None),
        (CLEAN.encode("utf-16")[:-1], "utf-16"),
        (CLEAN.encode(), "utf-16"),
        (CLEAN.encode() + b"1,1,\x81\n", "cp1252"),
    ],
)
def test_text_in_another_encoding_than_the_named_one(write, content, encoding):
    with pytest.raises(InputError, match=f"rows: the text is not {encoding or 'UTF-8'}. Name its encoding"):
        read(write(content), SCHEMA, encoding=encoding, skip_bad_rows=True)


def test_text_that_is_marked_as_utf8_is_not_read_in_another_encoding(write):
    path = write("\ufeffrow,label,price,item\n1,1,2.5,Köln\n")
    with pytest.raises(InputError, match="byte order mark, so it is not cp1252"):
        read(path, encoding="cp1252")


@pytest.mark.parametrize("name", ["klingon", "hex"])
def test_an_unknown_encoding_is_refused(write, name):
    with pytest.raises(InputError, match=f"encoding cannot be '{name}': it must name a text encoding"):
        hw.Classifier(encoding=name).fit(write(CLEAN), "label")


def test_the_classifier_reads_its_encoding_when_it_predicts_too(write):
    path = write(("label,city\n" + "1,Омск\n0,Уфа\n" * 100).encode("cp1251"))
    model = hw.Classifier(model="linear", budget="10kB", encoding="cp1251", device="cpu").fit(path, "label")
    assert model.predict(path)[:2].tolist() == model.predict({"city": ["Омск", "Уфа"]}).tolist() == [1, 0]
