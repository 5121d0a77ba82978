"""Some rows of a file as columns, with what is wrong with them."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numba import int64, uint64

from hashweave.jit import Kernel, compile_kernel, helper

MAX_IDS_IN_A_ROW = 1_000_000
_QUOTE = ord('"')
_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}

# Python's values stand in where no one Arrow type holds a column's exactly.
Column: TypeAlias = pa.Array | list[Any]


def as_column(values: list[Any]) -> Column:
    """Return the values in Arrow's form, if that changes none of them."""
    kinds = set(map(type, values)) - {type(None)} or {str}
    if len(kinds) == 1 and kinds <= _ARROW_TYPES.keys():
        with contextlib.suppress(OverflowError, UnicodeError):
            return pa.array(values, _ARROW_TYPES[kinds.pop()])
    return values


def as_list(column: Column) -> list[Any]:
    return column if isinstance(column, list) else column.to_pylist()


def struct_fields(structs: pa.StructArray) -> dict[str, pa.Array]:
    return dict(zip(structs.type.names, structs.flatten(), strict=True))


def plain(column: Column) -> Column:
    """Return the column without Arrow's other ways to hold the same values."""
    if isinstance(column, pa.DictionaryArray):
        values = plain(column.dictionary)
        return column.to_pylist() if isinstance(values, list) else values.take(column.indices)
    if isinstance(column, pa.ExtensionArray):
        name = column.type.extension_name
        if name == "pandas.period":  # whose stored number is no value that a file would hold
            return list(column.type.to_pandas_dtype().__from_arrow__(column))
        return column.to_pylist() if name == "arrow.uuid" else plain(column.storage)
    if isinstance(column, pa.Array) and column.type in (pa.large_string(), pa.string_view(), pa.null()):
        return column.cast(pa.string())
    if isinstance(column, pa.Array) and column.type == pa.binary_view():
        return column.cast(pa.binary())
    return column


class Fault(NamedTuple):
    """Rows that are bad in one way."""

    lines: np.ndarray
    message: str  # about the first


@functools.cache
def _source_digest() -> str:
    """Return a hash of the data package's code, whose kernels inline helpers from each other's files."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def text_kernel(function: Kernel) -> Any:
    """Compile a kernel that allocates nothing, so that Numba need not count references in every field."""
    kernel = compile_kernel(function, _source_digest(), fused=False)
    kernel.targetoptions["_nrt"] = False
    return kernel


@helper
def field_bounds(bounds: np.ndarray, row: int, column: int) -> tuple[int, int, bool]:
    """Return a field's start and end without its quotes, and whether it has them."""
    start = int64(bounds[row, uint64(column), 0])
    end = int64(bounds[row, uint64(column), 1])
    return (~start + 1, end - 1, True) if start < 0 else (start, end, False)


@compile_kernel
def _copy_column(text: np.ndarray, bounds: np.ndarray, column: int, offsets: np.ndarray) -> np.ndarray:
    size = 0
    for row in range(len(bounds)):
        start = bounds[row, column, 0]
        size += bounds[row, column, 1] - max(start, ~start)
    out = np.empty(size, np.uint8)
    offsets[0] = to = 0
    for row in range(len(bounds)):
        at, end, is_quoted = field_bounds(bounds, row, column)
        while at < end:
            out[uint64(to)] = byte = text[uint64(at)]
            at += 1 + (is_quoted & (byte == _QUOTE))
            to += 1
        offsets[row + 1] = to
    return out


def copy_column(text: np.ndarray, bounds: np.ndarray, column: int) -> pa.Array:
    """Copy one column's fields, without their quotes. `bounds` is [rows, columns, 2]."""
    offsets = np.empty(len(bounds) + 1, np.int32)
    out = _copy_column(text, bounds, column, offsets)
    return pa.Array.from_buffers(pa.string(), len(bounds), [None, pa.py_buffer(offsets), pa.py_buffer(out)])


@dataclass(eq=False)
class Fields(Mapping[str, pa.Array]):
    """Columns as they lie in a block of text. Each is copied out when it is asked for, as few ever are."""

    text: np.ndarray
    bounds: np.ndarray  # [rows, the file's columns, 2]: each field's start (~start, if it is quoted) and end
    places: Mapping[str, int]  # of the chunk's columns among the file's
    is_ascii: bool
    is_bare: bool  # so that every field outside quotes is a canonical id
    _copied: dict[str, pa.Array] = field(default_factory=dict)

    def __getitem__(self, name: str) -> pa.Array:
        if name not in self._copied:
            self._copied[name] = copy_column(self.text, self.bounds, self.places[name])
        return self._copied[name]

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


@dataclass
class Chunk:
    origin: str  # the file, and the word for a place in it: "a.csv, line"
    lines: np.ndarray  # where each row of the columns starts, counting from 1
    columns: Mapping[str, Column]
    faults: list[Fault] = field(default_factory=list)  # also of rows that could not be read at all
    notices: dict[str, int] = field(default_factory=dict)  # each with its first line
    fields: Fields | None = None  # a cheaper way to the same values
    new_columns: tuple[str, ...] = ()  # which these rows have, and the file's first do not

    def take(self, column: str, rows: np.ndarray) -> Column:
        """Return some rows of one column, without the cost of the others."""
        if self.fields and column in self.fields:
            bounds = self.fields.bounds[rows, self.fields.places[column]]
            return copy_column(self.fields.text, bounds[:, None].copy(), 0)
        values = plain(self.columns[column])
        return [values[row] for row in rows] if isinstance(values, list) else values.take(rows)

    def describe(self, column: str, row: int, problem: str) -> str:
        value = self.columns[column][row]
        try:
            value = value.as_py() if isinstance(value, pa.Scalar) else value
        except (ValueError, OverflowError):  # such as a time in nanoseconds
            value = f"a {self.columns[column][row].type}"
        shown = repr(value.decode(errors="replace") if isinstance(value, bytes) else value)
        return f"column {column!r} holds {shown[:60]}{'...' * (len(shown) > 60)}, {problem}"

    def reject(self, column: str, wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            self.faults.append(Fault(self.lines[wrong], self.describe(column, int(wrong.argmax()), problem)))

    def bad_lines(self) -> np.ndarray:
        return np.unique(np.concatenate([self.lines[:0], *(fault.lines for fault in self.faults)]))

    def are_good(self) -> np.ndarray:
        return ~np.isin(self.lines, self.bad_lines())

    def first_fault(self) -> str:
        fault = min(self.faults, key=lambda fault: fault.lines[0])
        return f"{self.origin} {fault.lines[0]}: {fault.message}"
