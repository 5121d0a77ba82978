"""Reads a file's columns as Arrow text, and turns text into numbers."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hashweave.data.layout import Layout
from hashweave.data.records import BYTE_ORDER_MARK, Block, read_blocks
from hashweave.errors import InputError

_MISSING_NUMBER = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N"])


def parse_numbers(texts: pa.Array) -> np.ndarray:
    """float64, with NaN where a number is missing. Raises pyarrow.ArrowInvalid on other text."""
    texts = pc.ascii_trim_whitespace(texts)
    present = pc.if_else(pc.is_in(texts, _MISSING_NUMBER), pa.scalar(None, pa.string()), texts)
    return present.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _first_non_number(texts: pa.Array) -> int:
    low, high = 0, len(texts)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            parse_numbers(texts[low:middle])
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low


class TextRows(NamedTuple):
    path: Path
    lines: np.ndarray
    columns: dict[str, pa.Array]

    def error_at(self, row: int, column: str, problem: str) -> InputError:
        value = self.columns[column][row].as_py()
        return InputError(
            f"{self.path}, line {self.lines[row]}: column {column!r} holds {value[:60]!r}, {problem}"
        )

    def numbers(self, column: str, problem: str) -> np.ndarray:
        try:
            return parse_numbers(self.columns[column])
        except pa.ArrowInvalid:
            raise self.error_at(_first_non_number(self.columns[column]), column, problem) from None


def _parse(block: Block, layout: Layout, names: tuple[str, ...]) -> pa.Table:
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(BYTE_ORDER_MARK + block.text),  # Arrow drops one, which must not be a row's own
            pyarrow.csv.ReadOptions(column_names=layout.columns, block_size=len(block.text) + 4),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                quote_char=False if layout.is_criteo else '"',
                newlines_in_values=True,
                ignore_empty_lines=len(layout.columns) > 1,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), include_columns=names),
        )
    except pa.ArrowInvalid as error:
        first = len(block.text) - len(block.text.lstrip(b"\r\n"))
        try:
            block.text[first:].decode()
        except UnicodeDecodeError as fault:
            line = block.lines[0] + block.text.count(b"\n", first, first + fault.start)
            raise InputError(f"{layout.path}, line {line}: the text is not UTF-8. Save it as UTF-8") from None
        raise InputError(f"{layout.path}, from line {block.lines[0]}: {error}") from error


def read_text(layout: Layout, names: tuple[str, ...]) -> Iterator[TextRows]:
    """The named columns, a few megabytes of the file at a time."""
    layout.require(names)
    for block in read_blocks(layout.path, layout.delimiter, not layout.is_criteo, len(layout.columns)):
        table = _parse(block, layout, names)
        if len(table) != len(block.lines):
            raise InputError(f"{layout.path}, from line {block.lines[0]}: cannot tell where the rows end")
        header_rows = int(np.searchsorted(block.lines, layout.header_line, "right"))
        if len(table) > header_rows:
            columns = {name: table[name].combine_chunks()[header_rows:] for name in names}
            yield TextRows(layout.path, block.lines[header_rows:], columns)
