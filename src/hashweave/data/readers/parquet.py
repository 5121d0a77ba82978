"""Parquet. The fields of a struct are columns, named parent.field. A Spark vector is one itself too."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from hashweave.data.chunks import Chunk
from hashweave.data.names import some
from hashweave.data.readers.table import PendingChunk, Table
from hashweave.data.values.vectors import is_spark_vector
from hashweave.errors import InputError

MAGIC = b"PAR1"
_VALUES_IN_A_CHUNK, _BUFFER_BYTES = 2**19, 2**18


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[pyarrow.parquet.ParquetFile]:
    try:
        with pyarrow.parquet.ParquetFile(
            path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is a damaged Parquet file: {error}") from error


def _is_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and is_spark_vector([field.name for field in kind])


def flat_columns(name: str, column: pa.ChunkedArray) -> dict[str, pa.ChunkedArray]:
    if not pa.types.is_struct(column.type):
        return {name: column}
    columns = {name: column} if _is_vector(column.type) else {}
    for field, child in zip(column.type, column.flatten(), strict=True):
        columns |= flat_columns(f"{name}.{field.name}", child)
    return columns


def _flat_names(field: pa.Field) -> list[str]:
    if not pa.types.is_struct(field.type):
        return [field.name]
    names = [name for child in field.flatten() for name in _flat_names(child)]
    return [field.name, *names] if _is_vector(field.type) else names


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        with _opened(path) as file:
            schema = file.schema_arrow
        self._roots = [(name, field.name) for field in schema for name in _flat_names(field)]
        names = [name for name, _ in self._roots]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"{path} needs distinct column names, but {some(repeated)} repeats")
        super().__init__(path, "Parquet", names)

    def _chunk(self, batch: pa.RecordBatch, first_row: int, spellings: Mapping[str, str]) -> Chunk:
        flat: dict[str, pa.ChunkedArray] = {}
        for root, column in zip(batch.schema.names, batch.columns, strict=True):
            flat |= flat_columns(root, pa.chunked_array([column]))
        columns = {name: flat[spelling].chunk(0) for name, spelling in spellings.items()}
        return Chunk(f"{self.path}, row", np.arange(first_row, first_row + len(batch)), columns)

    def read(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        wanted, row = set(spellings.values()), 1
        roots = list(dict.fromkeys(root for name, root in self._roots if name in wanted))
        with _opened(self.path) as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                values = sum(group.column(column).num_values for column in range(group.num_columns))
                size = max(1, _VALUES_IN_A_CHUNK * group.num_rows // max(1, values))
                for batch in file.iter_batches(size, [index], roots, use_threads=False):
                    yield functools.partial(self._chunk, batch, row, spellings)
                    row += len(batch)
