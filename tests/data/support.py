import contextlib
import logging

import numpy as np
import pyarrow as pa

from hashweave.config import DataConfig
from hashweave.data.dataset import Dataset
from hashweave.data.inference import infer_schema
from hashweave.data.rows import Rows
from hashweave.data.schema import Schema
from hashweave.data.values.ids import hash_ids

SCHEMA = Schema("label", ("price",), ("item",))
CLEAN = "label,price,item\n1,2.5,a\n0,,007\n1,-3,\n"
CRITEO = "\t".join(["1", "", *map(str, range(-1, 11)), '"abc', "", *["1e334bd3"] * 24]) + "\n"


@contextlib.contextmanager
def logged(messages):
    """Appends the library's log to a list."""
    logger = logging.getLogger("hashweave")
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def read(path, schema=SCHEMA, labelled=True, notes=None, **settings):
    with logged([] if notes is None else notes):
        dataset = Dataset([path], DataConfig(**settings), schema)
        return Rows.joined([Rows.blank(schema, 0), *dataset.rows(schema, labelled=labelled)])


def open_table(path, label):
    return Dataset([path], DataConfig(label=label)).tables[0]


def infer(path, **settings):
    return infer_schema(Dataset([path], DataConfig(**settings)))


def ids_of(*texts):
    return hash_ids(pa.array(texts, pa.string())).tolist()


def assert_is_clean(rows):
    assert rows.records["label"].tolist() == [1, 0, 1]
    np.testing.assert_array_equal(rows.records["numbers"][:, 0], [2.5, np.nan, -3])
    assert rows.records["ids"][:, 0].tolist() == ids_of("a", "007", "")
