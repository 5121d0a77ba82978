"""One value is one id, in whatever form it arrives."""

import dataclasses
import datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hashweave.data.schema import Schema
from hashweave.data.values.ids import canonical_ids, canonical_text
from hashweave.serving.encoder import RowEncoder
from tests.data.support import ids_of, infer, read

IDS = Schema("label", (), ("v",))
NOON = datetime.datetime(2024, 1, 2, 12, 0, 0, 500_000)


def in_memory(column, schema=IDS):
    return next(RowEncoder(schema).encode({"v": column})).records


def as_tsv(texts):
    return "label\tv\n" + "".join(f"1\t{text}\n" for text in texts)


@pytest.mark.parametrize(
    ("canonical", "texts"),
    [
        ("Bern", [" Bern ", "\xa0Bern\u3000", "\u200bBern\ufeff"]),
        ("Z\xfcrich", ["Zu\u0308rich"]),
        ("\ud55c", ["\u1112\u1161\u11ab"]),
        ("", ["\\N", " ", "\xa0"]),
        ("7", [" 7.0", "7 "]),
        ("2024-01-02 12:00:00.5", ["2024-01-02T12:00:00.500000Z", "2024-01-02 14:00:00.5+02:00"]),
        ("2024-01-02", ["2024-01-02 00:00:00.000", "2024-01-02T00:00"]),
    ],
)
def test_texts_of_one_value(write, canonical, texts):
    expected = ids_of(canonical) * len(texts)
    for content in (as_tsv(texts), {"label": [1] * len(texts), "v": texts}):
        assert read(write(content), IDS).records["ids"][:, 0].tolist() == expected
        verbatim = read(write(content), dataclasses.replace(IDS, verbatim_ids=True))
        assert verbatim.records["ids"][:, 0].tolist() == ids_of(*texts)
    listed = next(RowEncoder(Schema("label", (), (), {"v": "|"})).encode({"v": [texts]}))
    assert listed.entries["key"].tolist() == (expected if canonical else [])


def test_what_still_counts(write):
    texts = ["NA", "na", "null", "a b", "a  b", "007", "7", "\\n", "True", "true", ""]
    assert read(write(as_tsv(texts)), IDS).records["ids"][:, 0].tolist() == ids_of(*texts)
    assert len(set(in_memory(pa.array([b"\0\0\t", b"\0\0\n", b"\0\0 "]))["ids"][:, 0])) == 3


def test_times_and_durations_of_any_unit():
    for unit in ("ms", "us", "ns"):
        for zone in (None, "UTC", "America/Lima"):
            column = pa.array([NOON], pa.timestamp(unit, zone))
            assert in_memory(column)["ids"].tolist() == [ids_of("2024-01-02 12:00:00.5")]
        length = datetime.timedelta(seconds=90)
        for column in (pa.array([length], pa.duration(unit)), [length]):
            assert in_memory(column)["ids"].tolist() == [ids_of("90")]
    assert in_memory([NOON.time()])["ids"].tolist() == [ids_of("12:00:00.5")]


@settings(max_examples=100)
@given(
    st.lists(st.text("a1:-.T \\N0e\u0301\xa0", max_size=20) | st.datetimes().map(str) | st.times().map(str))
)
def test_the_quick_check_misses_no_text_that_would_change(texts):
    assert canonical_ids(pa.array(texts, pa.string())).tolist() == ids_of(*map(canonical_text, texts))


SPELLINGS = [["True", "False"], ["t", "f"], ["TRUE", "FALSE"], ["Y", "N"], ["yes", "no"], ["1", "0"]]


@pytest.mark.parametrize("trained", SPELLINGS)
def test_booleans_in_any_spelling(write, trained):
    path = write(as_tsv([*trained, ""]))
    served = [*(pair + [None] for pair in SPELLINGS), [True, False, None], [1.0, 0.0, np.nan]]  # noqa: RUF005
    for column in served:
        assert in_memory(column, infer(path, categorical=["v"]))["ids"][:, 0].tolist() == ids_of(
            "true", "false", ""
        )
        np.testing.assert_array_equal(in_memory(column, infer(path))["numbers"][:, 0], [1, 0, np.nan])


@pytest.mark.parametrize("texts", [["F", "M"], ["t", "f", "n", "y"], ["N"], ["0", "1", "2"]])
def test_codes_are_no_booleans(write, texts):
    assert not infer(write(as_tsv(texts))).booleans


def test_booleans_beside_another_value_or_spaces(write):
    schema = infer(write(as_tsv(["True", "False", "unknown"])))
    assert in_memory([True, "f", "unknown"], schema)["ids"][:, 0].tolist() == ids_of(
        "true", "false", "unknown"
    )
    path = write(as_tsv(["t\xa0", "\u200bf"]))
    assert read(path, infer(path)).records["numbers"][:, 0].tolist() == [1, 0]
