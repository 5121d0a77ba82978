import json

import numpy as np
import pyarrow as pa
import pytest
import torch

from hashweave.data.schema import Schema
from hashweave.errors import InputError
from hashweave.serving.encoder import RowEncoder
from tests.data.support import ids_of, infer, read

EXPECTED = [[0.5, 0, -2], [0, 0.25, 0], [np.nan] * 3]
VECTORS = Schema("label", (), (), vectors={"v": 3})
SPARK = [
    {"type": 1, "values": [0.5, 0.0, -2.0]},
    {"type": 0, "size": 3, "indices": [1], "values": [0.25]},
    None,
]
SPARK_TYPE = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def as_tsv(*values):
    return "label\tv\n" + "".join(f"1\t{value}\n" for value in values)


@pytest.mark.parametrize(
    "content",
    [
        {"label": [1] * 3, "v": [*EXPECTED[:2], None]},
        {"label": [1] * 3, "v": pa.array([*EXPECTED[:2], []], pa.large_list(pa.float32()))},
        {"label": [1] * 3, "v": pa.array(SPARK, SPARK_TYPE)},
        "".join(json.dumps({"label": 1, "v": vector}) + "\n" for vector in SPARK),
        "".join(json.dumps({"label": 1, "v": vector}) + "\n" for vector in [*EXPECTED[:2], None]),
        as_tsv("[0.5, 0, -2]", "[0, 0.25, 0]", ""),
        as_tsv("[ 0.5  0.  -2. ]", "[0.   0.25 0.  ]", "NA"),
        as_tsv("[np.float32(0.5), np.float32(0.0), np.float32(-2.0)]", "[0, 2.5e-1, 0]", "[]"),
        as_tsv("{0.5,0,-2}", "{0,0.25,0}", "\\N"),
        as_tsv("[0.5,0.0,-2.0]", "(3,[1],[0.25])", ""),
        as_tsv(*map(json.dumps, SPARK)),
        as_tsv("0.5|0|-2", "0|0.25|0", ""),
        as_tsv("0,5;0;-2", "0;0,25;0", ""),
        as_tsv("0.5 0 -2", "0 0.25 0", ""),
    ],
    ids=range(14),
)
def test_a_vector_in_each_form(write, content):
    schema = infer(path := write(content))
    assert (schema.features, schema.vectors) == (("v",), {"v": 3})
    np.testing.assert_array_equal(read(path, schema).records["numbers"], EXPECTED)


@pytest.mark.parametrize(
    "rows",
    [
        {"v": np.array(EXPECTED)},
        {"v": torch.tensor(EXPECTED)},
        {"v": [EXPECTED[0], "[0, 0.25, 0]", float("nan")]},
        {"v": pa.array(SPARK, SPARK_TYPE)},
        [{"v": vector} for vector in SPARK],
    ],
)
def test_a_vector_in_memory(rows):
    np.testing.assert_array_equal(next(RowEncoder(VECTORS).encode(rows)).records["numbers"], EXPECTED)


def test_lists_of_many_lengths_are_summed_up(write):
    path = write({"label": [1] * 3, "v": [[1.5, -1, 4], [2.5], []]})
    expected = [[3, 1.5, -1, 4, 4], [1, 2.5, 2.5, 2.5, 2.5], [0, *[np.nan] * 4]]
    np.testing.assert_array_equal(read(path, infer(path)).records["numbers"], expected)


def test_whole_numbers_are_ids_unless_they_cannot_be_or_a_flag_says_so(write):
    def schema_of(rows, **flags):
        return infer(write({"label": [1] * len(rows), "v": rows}), **flags)

    assert list(schema_of([[5, 9, -1], [7, -1, -1]]).lists) == ["v"]
    assert schema_of([[5, 9, -1], [7, -1, -1]], numeric=["v"]).vectors == {"v": 3}
    assert (
        schema_of([[5, -9, 1], [7, -3, 0]]).vectors == schema_of([[0, 1, 0], [1, 0, 0]]).vectors == {"v": 3}
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[1, 2]", "have 3 numbers each"),
        ("[1, x, 2]", "not a list of numbers"),
        ("[1 ... 2]", "printed with ..."),
        ("(3,[5],[1.0])", "not a list of numbers"),
    ],
)
def test_a_bad_vector_is_a_bad_row(write, text, cause):
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        read(write(as_tsv(text)), VECTORS)


def test_a_very_long_sparse_vector_gives_its_places_as_ids(write):
    vector = {"type": 0, "size": 2**18, "indices": [5, 99_999], "values": [1.0, 2.5]}
    for content in (
        {"label": [1], "v": pa.array([vector], SPARK_TYPE)},
        as_tsv("(262144,[5,99999],[1.0,2.5])"),
    ):
        schema = infer(path := write(content))
        assert schema.features == ("v",)
        assert read(path, schema).entries["key"].tolist() == ids_of("5", "99999")


def test_nulls_in_a_list_and_names_of_quantities(write):
    assert infer(write(as_tsv("[0.5, null]", "[None, 0.25]"))).vectors == {"v": 2}
    assert infer(write({"label": [1], "text_embedding": [[5, 9]], "prices": [[12]]})).vectors == {
        "text_embedding": 2,
        "prices": 1,
    }
