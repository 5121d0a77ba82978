"""Some rows of a file as columns, with what is wrong with them."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

MAX_IDS_IN_A_ROW = 1_000_000
_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}

# Python's values stand in where no one Arrow type holds a column's exactly.
Column: TypeAlias = pa.Array | list[Any]


def as_column(values: list[Any]) -> Column:
    """In Arrow's form, if that changes no value."""
    kinds = set(map(type, values)) - {type(None)} or {str}
    if len(kinds) == 1 and (kind := _ARROW_TYPES.get(kinds.pop())):
        with contextlib.suppress(OverflowError, UnicodeError):
            return pa.array(values, kind)
    return values


class Fault(NamedTuple):
    """Rows that are bad in one way."""

    lines: np.ndarray
    message: str  # about the first


class Fields(NamedTuple):
    """Columns as they lie in a block of UTF-8 text."""

    text: np.ndarray
    bounds: np.ndarray  # [rows, the file's columns, 2]: each field's start (~start, if it is quoted) and end
    places: Mapping[str, int]  # of the chunk's columns among the file's
    is_ascii: bool = False
    is_bare: bool = False  # so that every field outside quotes is a canonical id


@dataclass
class Chunk:
    origin: str  # the file, and the word for a place in it: "a.csv, line"
    lines: np.ndarray  # where each row of the columns starts, counting from 1
    columns: Mapping[str, Column]
    faults: list[Fault] = field(default_factory=list)  # also of rows that could not be read at all
    notices: dict[str, int] = field(default_factory=dict)  # each with its first line
    fields: Fields | None = None  # a cheaper way to the same values
    new_columns: tuple[str, ...] = ()  # which these rows have, and the file's first do not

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
