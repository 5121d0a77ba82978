"""Rows that a program holds: a dict of columns, a list of records, an Arrow table or a data frame."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from hashweave.data.chunks import Chunk, Column, as_column
from hashweave.data.names import KEYS, WEIGHT, fold, parents_of, repeated
from hashweave.data.sources.json_lines import flat_record
from hashweave.data.sources.parquet import flat_columns
from hashweave.data.sources.table import PendingChunk, Table
from hashweave.errors import InputError

_ROWS_IN_A_CHUNK = 2**15


def _columns_of_records(records: list[dict[str, Any]]) -> list[tuple[str, Any]]:
    """Return each key with its values. Keys that are spelled alike are one, unless a record has both."""
    spellings: dict[str, list[str]] = {}
    for key in dict.fromkeys(itertools.chain.from_iterable(records)):
        spellings.setdefault(fold(key), []).append(key)
    columns = []
    for keys in spellings.values():
        if len(keys) > 1 and all(sum(key in record for key in keys) < 2 for record in records):
            values = [next((record[key] for key in keys if key in record), None) for record in records]
            columns.append((keys[0], values))
        else:
            columns += [(key, [record.get(key) for record in records]) for key in keys]
    return columns


def _are_flat(records: Sequence[Mapping[Any, Any]]) -> bool:
    """Tell whether no record has another in it. A loop in Python would take longer than the model does."""
    if set(map(type, records)) != {dict} or set(map(type, set().union(*records))) != {str}:
        return False
    kinds = set(map(type, itertools.chain.from_iterable(map(dict.values, records))))  # type: ignore[arg-type]
    return not any(issubclass(kind, dict) for kind in kinds)


def named_columns(rows: Any) -> list[tuple[str, Any]]:
    if isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
        return _columns_of_records(list(rows) if _are_flat(rows) else [flat_record(row) for row in rows])
    if isinstance(rows, Mapping) or (hasattr(rows, "iloc") and hasattr(rows, "columns")):
        # Arrow would take a pandas frame's Python integers through a float.
        return [(str(name), column) for name, column in rows.items()]
    if hasattr(rows, "get_columns"):  # Polars, some of whose types Arrow lacks
        return [(column.name, column) for column in rows.get_columns()]
    if hasattr(rows, "__arrow_c_stream__") and not hasattr(rows, "iloc"):
        table = pa.table(rows)
        return list(zip(table.column_names, table.columns, strict=True))
    forms = "a dict of columns, a list of dicts, an Arrow table or a data frame"
    raise TypeError(f"rows must be {forms}, not {type(rows).__name__}")


def _with_nested_fields(name: str, values: Any) -> dict[str, Any]:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return dict(flat_columns([name], [values]))
    return dict(named_columns([{name: value} if isinstance(value, Mapping) else {} for value in values]))


def _column(name: str, values: Any) -> Column:
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if isinstance(values, list | tuple | range):
        return as_column(list(values))
    if not hasattr(values, "dtype") or not getattr(values, "shape", ()):
        forms = "a list or an array, with a value for each row"
        raise TypeError(f"column {name!r} must be {forms}, not {values!r:.60}")
    kind = getattr(getattr(values.dtype, "categories", values), "dtype", "")
    if str(kind).startswith("interval"):  # as pandas.cut makes
        return as_column([str(value) if value == value else None for value in values])
    if len(values.shape) == 1 and str(values.dtype) not in ("object", "category"):
        with contextlib.suppress(pa.ArrowException, TypeError):
            convert = pa.chunked_array if hasattr(values, "to_arrow") else pa.array
            return _column(name, convert(values))
    return as_column(list(values))


class MemoryTable(Table):
    """Only the columns that are asked for are looked into."""

    nbytes = 0

    def __init__(self, rows: Any, extra: Mapping[str, Any] | None = None) -> None:
        """`extra` are further columns, such as labels, which replace any of their names."""
        extra = extra or {}
        pairs = [*(pair for pair in named_columns(rows) if pair[0] not in extra), *extra.items()]
        self._values = dict(pairs)
        self._is_empty = isinstance(rows, list | tuple) and not rows
        super().__init__(Path("the input"), "rows in memory", [name for name, _ in pairs])

    def add_column(self, name: str, values: Any) -> None:
        self._values[name] = values
        self.add_columns([name])

    @property
    def identity(self) -> object:
        return id(self)

    def fingerprint(self) -> str:
        return str(self.columns)

    def add_nested_fields(self, names: Sequence[str]) -> None:
        """Make columns of the fields of those records in which these names may lie."""
        for root in {name.split(".")[0] for name in names if not self.index.matches(name)}:
            spelling = self.find(root)
            if spelling is not None:
                self._values |= _with_nested_fields(spelling, self._values[spelling])
                self.add_columns(self._values)
        for name in names:
            for parent in () if self.index.matches(name) else filter(None, map(self.find, parents_of(name))):
                if all(value is None for value in self._values[parent]):  # whose fields are all blank
                    self.add_column(name, self._values[parent])

    def require(self, names: Sequence[str], hint: str = "") -> dict[str, str]:
        if self._is_empty:
            return {}
        self.add_nested_fields(names)
        spellings = super().require(names, hint)
        if len(self._values) < len(self.columns):
            twice = repeated(name for name in self.columns if name in spellings.values())
            if twice:
                raise InputError(f"the input has several columns named {twice}")
        return spellings

    def _read(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        columns = {name: _column(key, self._values[key]) for name, key in spellings.items()}
        lengths = {len(column): name for name, column in columns.items()}
        if len(lengths) > 1:
            counts = ", and ".join(f"{name!r} has {length:,}" for length, name in lengths.items())
            raise InputError(f"the columns must have as many rows each, but {counts}")
        count = next(iter(lengths), 0)
        for start in range(0, count, _ROWS_IN_A_CHUNK):
            end = min(start + _ROWS_IN_A_CHUNK, count)
            parts = columns if end - start == count else {name: columns[name][start:end] for name in columns}
            yield functools.partial(Chunk, "row", np.arange(start, end), parts)


def _pairs_of_dicts(rows: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if not isinstance(rows, list | tuple) or not all(isinstance(row, Mapping) for row in rows):
        forms = "a list of {index: value} dicts or a sparse matrix"
        raise TypeError(f"a model of libsvm files takes {forms}, not {type(rows).__name__}")
    for number, row in enumerate(rows):
        for key, value in row.items():
            if not isinstance(key, int | np.integer) or not 0 <= key < 2**64:
                problem = "is not a whole number from 0 to 2^64 - 1"
                raise InputError(f"row {number}: the index {key!r:.60} {problem}")
            if not isinstance(value, int | float | np.integer | np.floating | np.bool_):
                raise InputError(f"row {number}: the value {value!r:.60} is not a number")
    keys = np.array([int(key) for row in rows for key in row], np.uint64)
    values = np.array([value for row in rows for value in row.values()], float)
    return np.cumsum([0, *map(len, rows)]), keys, values


def sparse_pairs(rows: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the offsets, keys and values of dicts, or of a sparse matrix of SciPy's or torch's."""
    if hasattr(rows, "tocsr") and rows.ndim == 2:
        matrix = rows.tocsr(copy=True)
        matrix.sum_duplicates()
        return matrix.indptr, matrix.indices, matrix.data
    if isinstance(rows, torch.Tensor) and rows.layout != torch.strided and rows.dim() == 2:
        matrix = rows.detach().cpu().double().to_sparse_coo().coalesce()
        places, keys = matrix.indices().numpy()
        return np.searchsorted(places, np.arange(len(rows) + 1)), keys, matrix.values().numpy()
    return _pairs_of_dicts(rows)


def libsvm_chunk(rows: Any) -> Chunk:
    """Return sparse rows as the chunk that a libsvm file of them would give."""
    offsets, keys, values = sparse_pairs(rows)
    entries = pa.StructArray.from_arrays([keys.astype(np.uint64), values.astype(float)], ["key", "value"])
    column = pa.LargeListArray.from_arrays(offsets.astype(np.int64), entries)
    return Chunk("row", np.arange(len(column)), {KEYS: column})


class SparseMemoryTable(MemoryTable):
    """A sparse matrix, read as a libsvm file is. `extra` may have its labels and weights."""

    is_sparse = True

    def __init__(self, matrix: Any, extra: Mapping[str, Any] | None = None) -> None:
        super().__init__(libsvm_chunk(matrix).columns, extra)
        self.kind = "a sparse matrix"
        self.has_weights = WEIGHT in self.columns
