"""Columns that pass through a prediction untouched, such as a row's id."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from hashweave.data.chunks import Chunk, Column, as_list, plain
from hashweave.data.names import repeated
from hashweave.data.sources.parquet import ParquetTable
from hashweave.data.sources.table import Table
from hashweave.data.values.text import is_binary
from hashweave.errors import InputError, setting


def as_written(column: Column) -> pa.Array:
    """Return any values as text: lists and objects as JSON, and bytes that are no UTF-8 with escapes."""
    column = plain(column)
    needs_python = (pa.types.is_nested, pa.types.is_duration)
    if (
        isinstance(column, pa.Array)
        and not is_binary(column)
        and not any(test(column.type) for test in needs_python)
    ):
        return column.cast(pa.string())
    return pa.array(map(_text_of, as_list(column)), pa.string())


def _text_of(value: Any) -> str | None:
    if value is None or isinstance(value, bytes):
        return value if value is None else value.decode(errors="backslashreplace")
    is_json = isinstance(value, list | dict | bool)
    text = json.dumps(value, ensure_ascii=False, default=_text_of) if is_json else str(value)
    return text.encode(errors="backslashreplace").decode()


class KeptColumns:
    """A queue with a row for each of the input's, the skipped ones too.

    Parquet's columns keep their types. Those of text files are text, so that 007 stays 007.
    """

    def __init__(self, names: Sequence[str], tables: Sequence[Table]) -> None:
        first = tables[0]
        parts = ([name] if first.find(name) else map(str.strip, name.split(",")) for name in names)
        self.names = [name for part in parts for name in part]
        if repeated(self.names):
            raise InputError(f"{setting('keep')} names {repeated(self.names)} twice")
        types = [self._types_in(table) for table in tables]
        pairs = zip(self.names, map(set, zip(*types, strict=True)), strict=True)
        self._types = {name: kinds.pop() if len(kinds) == 1 else None for name, kinds in pairs}
        self._queue = pa.table({name: pa.nulls(0, kind or pa.string()) for name, kind in self._types.items()})

    def _types_in(self, table: Table) -> list[pa.DataType | None]:
        spellings = table.require(self.names)
        types = table.types if isinstance(table, ParquetTable) else {}
        return [types.get(spellings[name]) for name in self.names]

    def add(self, chunk: Chunk) -> None:
        """A row that could not be split into fields has nulls."""
        columns = {name: chunk.columns[name] for name in self.names}
        table = pa.table(
            {name: each if self._types[name] else as_written(each) for name, each in columns.items()}
        )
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
