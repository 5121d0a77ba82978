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
from hashweave.data.sources.table import PendingChunk, Table
from hashweave.data.values.vectors import is_spark_vector
from hashweave.errors import InputError

MAGIC = b"PAR1"
_VALUES_IN_A_CHUNK, _BUFFER_BYTES = 2**19, 2**18
_SKIMMED_CHUNKS = 2  # worth of rows, from a row group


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

    def _chunk(self, batch: pa.Table, first_row: int, spellings: Mapping[str, str]) -> Chunk:
        flat: dict[str, pa.ChunkedArray] = {}
        for root, column in zip(batch.schema.names, batch.columns, strict=True):
            flat |= flat_columns(root, column)
        columns = {name: flat[spelling].combine_chunks() for name, spelling in spellings.items()}
        return Chunk(f"{self.path}, row", np.arange(first_row, first_row + len(batch)), columns)

    def _batches(
        self, file: pyarrow.parquet.ParquetFile, index: int, spellings: Mapping[str, str], use_threads: bool
    ) -> Iterator[pa.RecordBatch]:
        """Of one row group."""
        wanted = set(spellings.values())
        roots = list(dict.fromkeys(root for name, root in self._roots if name in wanted))
        group = file.metadata.row_group(index)
        values = sum(group.column(column).num_values for column in range(group.num_columns))
        size = max(1, _VALUES_IN_A_CHUNK * group.num_rows // max(1, values))
        return file.iter_batches(size, [index], roots, use_threads=use_threads)

    def read(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        row = 1
        with _opened(self.path) as file:
            for index in range(file.num_row_groups):
                for batch in self._batches(file, index, spellings, use_threads=False):
                    yield functools.partial(self._chunk, pa.Table.from_batches([batch]), row, spellings)
                    row += len(batch)

    def _skimmed(self, index: int, spellings: Mapping[str, str]) -> Chunk:
        generator = np.random.default_rng(index)
        with _opened(self.path) as file:
            rows = file.metadata.row_group(index).num_rows
            parts = [
                batch.filter(generator.random(len(batch)) < _SKIMMED_CHUNKS * len(batch) / rows)
                for batch in self._batches(file, index, spellings, use_threads=True)
            ]
        return self._chunk(pa.Table.from_batches(parts), 1, spellings)

    def skim(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        """Some rows of each row group, which is not decoded until they are asked for."""
        with _opened(self.path) as file:
            filled = [
                index for index in range(file.num_row_groups) if file.metadata.row_group(index).num_rows
            ]
        return (functools.partial(self._skimmed, index, spellings) for index in filled)
