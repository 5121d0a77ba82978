"""Parquet. The fields of a struct are columns, named parent.field. A Spark vector is one itself too."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from hashweave.data.chunks import Chunk
from hashweave.data.names import repeated
from hashweave.data.sources.lines import InputFile
from hashweave.data.sources.pipe import Pipe
from hashweave.data.sources.table import PendingChunk, Table
from hashweave.data.values.lists import is_spark_vector
from hashweave.errors import InputError

_VALUES_IN_A_CHUNK = 2**19
_BUFFER_BYTES = 2**18
_SKIMMED_CHUNKS = 2  # worth of rows, from a row group


@contextlib.contextmanager
def _opened(path: Path | Pipe) -> Iterator[pyarrow.parquet.ParquetFile]:
    is_remote = not isinstance(path, Path)  # where few large requests are quicker than many small ones
    options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": is_remote, "page_checksum_verification": True}
    try:
        if isinstance(path, Pipe):  # Parquet has its index at the end
            source = pa.BufferReader(path.content)
        else:
            source = path.open("rb", buffering=0) if is_remote else pa.OSFile(str(path))
        with source as file:
            yield pyarrow.parquet.ParquetFile(file, **options)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is a damaged Parquet file: {error}") from error


def flat_columns(names: Iterable[str], columns: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yield Arrow's columns with their names, and a struct's fields in its place."""
    for name, column in zip(names, columns, strict=True):
        is_struct = pa.types.is_struct(column.type)
        if not is_struct or is_spark_vector(column.type.names):
            yield name, column
        if is_struct:
            yield from flat_columns([f"{name}.{field.name}" for field in column.type], column.flatten())


class ParquetTable(Table):
    @staticmethod
    def recognizes(file: InputFile) -> bool:
        with file.path.open("rb") as content:
            return content.read(5) in (b"PAR1\x15", b"PAR1")

    def __init__(self, file: InputFile) -> None:
        with _opened(file.path) as parquet:
            empty = [(field.name, pa.nulls(0, field.type)) for field in parquet.schema_arrow]
            leaves = [(root, *leaf) for root, nulls in empty for leaf in flat_columns([root], [nulls])]
            self._roots = [(name, root) for root, name, _ in leaves]
            self.types = {name: nulls.type for _, name, nulls in leaves}
            self._rows = [parquet.metadata.row_group(at).num_rows for at in range(parquet.num_row_groups)]
        super().__init__(file.path, "Parquet", [name for name, _ in self._roots])
        if repeated(self.columns):
            raise InputError(f"{self.path} needs distinct column names, but {repeated(self.columns)} repeats")

    def _chunk(self, batches: list[pa.RecordBatch], first_row: int, spellings: Mapping[str, str]) -> Chunk:
        table = pa.Table.from_batches(batches)
        flat = dict(flat_columns(table.column_names, table.columns))
        columns = {name: flat[spelling].combine_chunks() for name, spelling in spellings.items()}
        return Chunk(f"{self.path}, row", np.arange(first_row, first_row + len(table)), columns)

    def _batches(
        self, file: pyarrow.parquet.ParquetFile, index: int, spellings: Mapping[str, str], use_threads: bool
    ) -> Iterator[pa.RecordBatch]:
        """Return the batches of one row group."""
        wanted = set(spellings.values())
        roots = list(dict.fromkeys(root for name, root in self._roots if name in wanted))
        group = file.metadata.row_group(index)
        values = sum(group.column(column).num_values for column in range(group.num_columns))
        size = max(1, _VALUES_IN_A_CHUNK * group.num_rows // max(1, values))
        return file.iter_batches(size, [index], roots, use_threads=use_threads)

    def _read(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        row = 1
        with _opened(self.path) as file:
            for index in range(file.num_row_groups):
                for batch in self._batches(file, index, spellings, use_threads=False):
                    yield functools.partial(self._chunk, [batch], row, spellings)
                    row += len(batch)

    def _skimmed(self, index: int, spellings: Mapping[str, str]) -> Chunk:
        generator = np.random.default_rng(index)
        with _opened(self.path) as file:
            share = _SKIMMED_CHUNKS / max(self._rows[index], 1)
            batches = self._batches(file, index, spellings, use_threads=True)
            parts = [batch.filter(generator.random(len(batch)) < share * len(batch)) for batch in batches]
        return self._chunk(parts, 1, spellings)

    def _skim(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        """Yield some rows of each row group, which is not decoded until they are asked for."""
        return (functools.partial(self._skimmed, at, spellings) for at, rows in enumerate(self._rows) if rows)
