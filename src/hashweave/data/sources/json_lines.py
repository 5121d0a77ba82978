"""JSON Lines. Python parses them, since Arrow takes long integers through a float."""

import contextlib
import functools
import json
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hashweave.data.chunks import Chunk, Fault, as_column
from hashweave.data.names import NameIndex, fold
from hashweave.data.sources.lines import WINDOWS_NOTICE, decode, read_blocks
from hashweave.data.sources.table import PendingChunk, Table
from hashweave.data.values.vectors import is_spark_vector
from hashweave.errors import InputError

_MOST_CELLS = 2**21
_MANY_KEYS = 1000  # past this, rare keys are taken for those of a map
_MANY_LATE_KEYS = 100
_SKIMMED_SHARE, _LEAST_SKIMMED = 8, 1000  # one line in this many, and as many lines of a chunk at least

_Row = dict[str, Any]


def flat_record(row: Mapping[str, Any], prefix: str = "") -> _Row:
    flat: _Row = {}
    for key, value in row.items():
        if not isinstance(value, dict) or is_spark_vector(value):
            flat[f"{prefix}{key}"] = value
        if isinstance(value, dict):
            flat |= flat_record(value, f"{prefix}{key}.")
    return flat


def _parse(text: str) -> _Row:
    row = json.loads(text)
    if not isinstance(row, dict):
        raise ValueError("the line is JSON, but not an object")
    return flat_record(row) if text.count("{") > 1 else row


def _keys(lines: Iterable[bytes]) -> dict[str, int]:
    """Each with its count of values. In the order of the fullest row, since writers leave out nulls."""
    orders: dict[tuple[str, ...], None] = {}
    filled: Counter[str] = Counter()
    for line in lines:
        with contextlib.suppress(ValueError, RecursionError):
            orders[tuple(row := _parse(decode(line)))] = None
            filled.update(key for key, value in row.items() if value is not None)
    spellings: dict[str, list[str]] = {}  # keys that are spelled alike are one, unless a row has both
    for order in sorted(orders, key=len, reverse=True):
        for key in order:
            if key not in (alike := spellings.setdefault(fold(key), [])) and all(
                own in order for own in alike
            ):
                alike.append(key)
    keys = [key for alike in spellings.values() for key in alike]
    null_objects = {key[:at] for key in keys for at, mark in enumerate(key) if mark == "."} - set(filled)
    return {key: filled[key] for key in keys if key not in null_objects}


class JsonLinesTable(Table):
    def __init__(self, path: Path, head: Sequence[bytes]) -> None:
        if not (keys := _keys(head)):
            raise InputError(f"{path} is not JSON Lines, which has one whole object with keys on each line")
        self._has_a_map = len(keys) > _MANY_KEYS
        if self._has_a_map:
            keys = {key: count for key, count in keys.items() if 20 * count >= len(head)}
        super().__init__(path, "JSON Lines", list(keys))
        self._first_keys = frozenset(keys)

    def locate(self, names: Sequence[str]) -> dict[str, str]:
        """Any key may first stand far down, and where it is absent it is null."""
        return dict(zip(names, names, strict=True)) | super().locate(names)

    def require(self, names: Sequence[str], hint: str = "") -> dict[str, str]:
        for block in read_blocks(self.path):  # a rare key may first stand far down
            if all(map(self.index.matches, names)):
                break
            wanted, later = NameIndex(names), _keys(block.lines())
            self._set_columns(
                [
                    *self.columns,
                    *(key for key in later if wanted.matches(key) and not self.index.matches(key)),
                ]
            )
        return super().require(names, hint)

    def _rows(self, chunk: Chunk, lines: Sequence[bytes], first_line: int) -> list[_Row]:
        rows, numbers, bad, message = [], [], [], ""
        for number, line in enumerate(lines, first_line):
            try:
                if text := decode(line).strip():
                    rows.append(_parse(text))
                    numbers.append(number)
                    if not text.isascii() and text.encode() not in line:
                        chunk.notices.setdefault(WINDOWS_NOTICE, number)
            except (ValueError, RecursionError) as error:
                cause = (
                    f"{error.msg} at character {error.colno}"
                    if isinstance(error, json.JSONDecodeError)
                    else error
                )
                bad.append(number)
                message = message or f"cannot read the JSON: {cause}"
        chunk.lines = np.array(numbers, np.int64)
        if bad:
            chunk.faults.append(Fault(np.array(bad), message))
        return rows

    def _chunk(self, lines: Sequence[bytes], first_line: int, spellings: Mapping[str, str]) -> Chunk:
        chunk = Chunk(f"{self.path}, line", np.empty(0), {})
        rows = self._rows(chunk, lines, first_line)
        strangers = set().union(*rows).difference(self._first_keys, spellings.values())
        retyped = NameIndex(sorted(strangers))
        chunk.columns = columns = {}
        for name, own in spellings.items():
            values = [row.get(own) for row in rows]
            for other in retyped.matches(own):
                values = [
                    row.get(other) if old is None else old for row, old in zip(rows, values, strict=True)
                ]
                strangers.discard(other)
            columns[name] = as_column(values)
        if strangers:
            filled = Counter(key for row in rows for key in row if key in strangers and row[key] is not None)
            least = (
                max(len(rows) / 20, _MANY_LATE_KEYS)
                if self._has_a_map or len(filled) > _MANY_LATE_KEYS
                else 0
            )
            chunk.new_columns = tuple(key for key, count in filled.items() if count > least)
            for key in list(filled)[:1]:
                line = next(
                    line for line, row in zip(chunk.lines, rows, strict=True) if row.get(key) is not None
                )
                chunk.notices[f"keys that the schema lacks are left out, such as {key!r}"] = int(line)
        return chunk

    def _line_runs(self, width: int) -> Iterator[tuple[list[bytes], int]]:
        step = max(1, _MOST_CELLS // max(1, width))
        for block in read_blocks(self.path):
            lines = block.lines()
            for at in range(0, len(lines), step):
                yield lines[at : at + step], block.first_line + at

    def read(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        for lines, first_line in self._line_runs(len(spellings)):
            yield functools.partial(self._chunk, lines, first_line, spellings)

    def skim(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        for lines, first_line in self._line_runs(len(spellings)):
            count = min(len(lines), max(len(lines) // _SKIMMED_SHARE, _LEAST_SKIMMED))
            places = sorted(random.Random(first_line).sample(range(len(lines)), count))
            yield functools.partial(self._chunk, [lines[place] for place in places], first_line, spellings)
