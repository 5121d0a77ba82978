"""Columns that pass through a prediction untouched, such as a row's id."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from hashweave.data.chunks import Chunk, Column, as_list, plain
from hashweave.data.names import repeated
from hashweave.data.sources.parquet import ParquetTable
from hashweave.data.sources.table import Table
from hashweave.data.values.text import is_binary
from hashweave.errors import InputError, setting

IS_JSON = {b"json": b"true"}  # the metadata of a column whose texts are JSON already


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _for_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if value is None or isinstance(value, int | str) else str(value)


def _json_values(column: Column) -> Iterator[Any]:
    column = plain(column)
    if isinstance(column, pa.Array) and pa.types.is_temporal(column.type):
        column = column.cast(pa.string())  # Python has no nanoseconds
    return map(_for_json, as_list(column))


def _texts(texts: Iterable[str | None]) -> pa.Array:
    """Half of a surrogate pair gets JSON's escape."""
    return pa.array([text and text.encode(errors="backslashreplace").decode() for text in texts], pa.string())


def as_json(column: Column) -> pa.Array:
    return _texts(json.dumps(value, ensure_ascii=False) for value in _json_values(column))


def as_written(column: Column) -> pa.Array:
    """Return any values as text: lists and objects as JSON, and bytes that are no UTF-8 with escapes."""
    column = plain(column)
    if isinstance(column, pa.Array) and not is_binary(column) and not pa.types.is_nested(column.type):
        return column.cast(pa.string())
    values = _json_values(column)
    return _texts(
        one if isinstance(one, str | None) else json.dumps(one, ensure_ascii=False) for one in values
    )


class KeptColumns:
    """A queue with a row for each of the input's, the skipped ones too.

    Parquet's columns keep their types. Those of text files are text, so that 007 stays 007.
    `for_json` makes all of them JSON, in which each value keeps its own type.
    """

    def __init__(self, names: Sequence[str], tables: Sequence[Table], *, for_json: bool) -> None:
        self.names = [name for value in names for name in tables[0].index.split(value)]
        if repeated(self.names):
            raise InputError(f"{setting('keep')} names {repeated(self.names)} twice")
        fields = []
        self._converters = []
        for name, *types in zip(self.names, *map(self._types_in, tables), strict=True):
            is_typed = types[0] is not None and len(set(types)) == 1 and not for_json
            fields.append(
                pa.field(name, types[0] if is_typed else pa.string(), metadata=IS_JSON if for_json else None)
            )
            self._converters.append(None if is_typed else as_json if for_json else as_written)
        self._queue = pa.table([pa.nulls(0, field.type) for field in fields], schema=pa.schema(fields))

    def _types_in(self, table: Table) -> list[pa.DataType | None]:
        spellings = table.require(self.names)
        types = table.types if isinstance(table, ParquetTable) else {}
        return [types.get(spellings[name]) for name in self.names]

    def add(self, chunk: Chunk) -> None:
        """A row that could not be split into fields has nulls."""
        pairs = zip(self._converters, map(chunk.columns.__getitem__, self.names), strict=True)
        columns = [convert(column) if convert else column for convert, column in pairs]
        table = pa.table(columns, schema=self._queue.schema)
        if chunk.faults:
            lines = np.union1d(chunk.lines, chunk.bad_lines())
            table = table.take(
                pa.array(np.searchsorted(chunk.lines, lines), mask=~np.isin(lines, chunk.lines))
            )
        self._queue = pa.concat_tables([self._queue, table])

    def pop(self, count: int) -> pa.Table:
        first = self._queue.slice(0, count)
        self._queue = self._queue.slice(count)
        return first
