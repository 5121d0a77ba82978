"""Cuts a text file into blocks of whole rows, and knows the line on which each row starts."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numba import uint64

from hashweave.backends.cpu.jit import compile_kernel
from hashweave.errors import InputError
from hashweave.sizes import format_size

BLOCK_BYTES = 2**22
LONGEST_ROW_BYTES = 16_000_000
BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_GZIP_MAGIC = b"\x1f\x8b"
_QUOTE, _RETURN, _NEWLINE = b'"\r\n'
_FIELD_START, _BARE, _QUOTED, _AFTER_QUOTE = range(4)
_WRONG_COUNT, _TEXT_AFTER_QUOTE = 1, 2


class Block(NamedTuple):
    text: bytes
    lines: np.ndarray  # where each row starts, counting from 1


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    """Opens a plain or gzipped file, whatever its name."""
    if not path.is_file():
        problem = "is not a regular file, and must be read twice" if path.exists() else "does not exist"
        raise InputError(f"{path} {'is a folder' if path.is_dir() else problem}")
    with path.open("rb") as file:
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is a damaged gzip file: {error}") from error


@compile_kernel
def _scan(
    text: np.ndarray, delimiter: int, quoting: bool, columns: int, line: int, lines: np.ndarray
) -> tuple[int, int, int, int, int]:
    """Fills `lines`, up to the first row that is bad or unfinished.

    Returns the count of rows before it, its offset and line, its fault or 0, and its count of fields.
    """
    rows, row_start, row_line, fields, state = 0, 0, line, 1, _FIELD_START
    for at in range(len(text)):
        byte = text[uint64(at)]
        if byte == _RETURN and (at + 1 == len(text) or text[at + 1] == _NEWLINE):
            continue
        if byte in (_NEWLINE, _RETURN):
            line += 1
            if state == _QUOTED:
                continue
            if fields > 1 or state != _FIELD_START or columns == 1:  # else the line is blank
                if fields != columns:
                    return rows, row_start, row_line, _WRONG_COUNT, fields
                lines[rows] = row_line
                rows += 1
            row_start, row_line, fields, state = at + 1, line, 1, _FIELD_START
        elif state == _QUOTED:
            state = _AFTER_QUOTE if byte == _QUOTE else _QUOTED
        elif byte == delimiter:
            fields, state = fields + 1, _FIELD_START
        elif quoting and byte == _QUOTE and state != _BARE:
            state = _QUOTED
        elif state == _AFTER_QUOTE:
            return rows, row_start, row_line, _TEXT_AFTER_QUOTE, fields
        else:
            state = _BARE
    return rows, row_start, row_line, 0, fields


def read_blocks(path: Path, delimiter: str, quoting: bool, columns: int) -> Iterator[Block]:
    """Every row, the header too. Blank lines are no rows, unless the file has one column."""
    with open_bytes(path) as file:
        fresh, unfinished = file.read(len(BYTE_ORDER_MARK)).removeprefix(BYTE_ORDER_MARK), b""
        fresh, line = fresh + file.read(BLOCK_BYTES), 1
        while fresh or unfinished:
            text = unfinished + (fresh or b"\n")
            lines = np.empty(len(text) // columns + 1, np.int64)
            rows, used, line, fault, fields = _scan(
                np.frombuffer(text, np.uint8), ord(delimiter), quoting, columns, line, lines
            )
            unfinished, place = text[used:], f"{path}, line {line}"
            if fault == _WRONG_COUNT:
                raise InputError(f"{place}: {fields} fields, where the first row has {columns}")
            if fault == _TEXT_AFTER_QUOTE:
                raise InputError(f"{place}: text follows the closing quote of field {fields}")
            if unfinished and not fresh:
                raise InputError(f"{place}: the quote that opens field {fields} is never closed")
            if len(unfinished) > LONGEST_ROW_BYTES:
                raise InputError(
                    f"{place}: a row is over {format_size(LONGEST_ROW_BYTES)}. Is a quote left open?"
                )
            if rows:
                yield Block(text[:used], lines[:rows])
            fresh = file.read(BLOCK_BYTES)
