"""Finds the delimiter and the header among the first lines of a CSV file."""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from hashweave.config import DEFAULT_LABEL
from hashweave.data.names import CRITEO_CATEGORICAL, CRITEO_NUMERIC, fold, repeated
from hashweave.data.sources.fields import DOUBLED, ESCAPED, UNQUOTED
from hashweave.errors import InputError

DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars", "\x01": "Ctrl-A"}
DOUBLE_COLON = "::"  # MovieLens's delimiter
STAND_IN = "\x01"  # the one byte that the scan takes for it
_ROWS_SEEN = 200
_MAX_TITLE_ROWS = 30


class Header(NamedTuple):
    names: tuple[str, ...]
    delimiter: str
    last_line: int  # 0 in Criteo's layout, which has no header and no quoting
    padded: bool = False  # whether spaces follow each delimiter
    title_lines: int = 0
    quoting: int = UNQUOTED
    has_double_colons: bool = False


class _Row(NamedTuple):
    fields: list[str]
    first_line: int
    last_line: int

    @property
    def names(self) -> list[str]:
        """The fields as names, without the # by which NumPy makes its header a comment."""
        first, *others = (field.strip().lstrip("\ufeff") for field in self.fields)
        return [re.sub(r"^#\s*(?=\w)", "", first), *others]


def _criteo_names(line: str, wanted: set[str]) -> tuple[str, ...] | None:
    fields = line.rstrip("\r\n").split("\t")
    features = CRITEO_NUMERIC + CRITEO_CATEGORICAL
    # Unnamed columns are numbered in the header that pandas writes.
    if fields == list(map(str, range(len(fields)))) or wanted.intersection(map(fold, fields)):
        return None
    if len(fields) == len(features) + 2 and not fields[-1]:  # a tab at each line's end
        names = _criteo_names("\t".join(fields[:-1]), wanted)
        return names and (*names, f"unnamed {len(fields)}")
    numbers = fields[: -len(CRITEO_CATEGORICAL)]
    # By the majority, so that a bad value in the first row is reported as that, and not as a strange header.
    if 2 * sum(re.fullmatch(r"[-+.0-9]*", field) is not None for field in numbers) <= len(numbers):
        return None
    return {len(features): features, len(features) + 1: (DEFAULT_LABEL, *features)}.get(len(fields))


def _first_rows(lines: Sequence[str], delimiter: str, skip_spaces: bool = True) -> list[_Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_spaces)
    line = 1
    rows: list[_Row] = []
    with contextlib.suppress(csv.Error):  # on a very long field; the rows before it will do
        for fields in reader:
            if "".join(fields).strip():
                rows.append(_Row(fields, line, reader.line_num))
            if len(rows) == _ROWS_SEEN:
                break
            line = reader.line_num + 1
    return rows


def _likeliest(rows: list[_Row], wanted: set[str]) -> tuple[tuple[int, ...], int]:
    """Return the merit and index of the likeliest header. A title has few fields, or many blank ones."""
    widths = Counter(len(row.fields) for row in rows)
    usual = max(widths, key=lambda width: (widths[width], width))

    def merit(index: int) -> tuple[int, ...]:
        row = rows[index]
        known = len(wanted.intersection(map(fold, [row.fields[0], *row.names])))
        # pandas gives its index no name.
        filled = sum(bool(field.strip()) for field in row.fields) + bool(known and not row.fields[0])
        is_full = len(row.fields) == usual > 1 and 2 * filled > usual
        is_comment = row.fields[0].startswith("#")
        return known, known and not is_comment, filled if known else 0, is_full, usual * is_full, -index

    return max((merit(index), index) for index in range(min(len(rows), _MAX_TITLE_ROWS + 1)))


def _is_padded(lines: Sequence[str], delimiter: str) -> bool:
    rows = _first_rows(lines, delimiter, skip_spaces=False)
    header, below = (
        [field.startswith(" ") for row in part for field in row.fields[1:] if field]
        for part in (rows[:1], rows[1:])
    )
    return 2 * sum(header) > len(header) and 2 * sum(below) >= len(below)


def _quoting(lines: Sequence[str], delimiter: str) -> int:
    """Return ESCAPED if more lines are whole rows that way than the usual way."""
    mark = re.escape(delimiter)
    suspects = [line.rstrip("\r\n") for line in lines if '\\"' in line][:_ROWS_SEEN]

    def whole_rows(inside: str) -> int:
        field = rf'(?> *"(?:{inside})*+" *|(?! *")[^{mark}]*+)'
        return sum(re.fullmatch(rf"{field}(?:{mark}{field})*+", line) is not None for line in suspects)

    return ESCAPED if whole_rows(r'[^"\\]|\\.') > whole_rows('[^"]|""') else DOUBLED


def _find_header(path: Path, lines: Sequence[str], folded: set[str]) -> Header:
    names = _criteo_names(next(line for line in lines if line.strip()), folded)
    if names:
        return Header(names, "\t", last_line=0)
    splits = {mark: _first_rows(lines, mark) for mark in DELIMITERS}
    choices = {mark: _likeliest(rows, folded) for mark, rows in splits.items() if rows}
    if not choices:
        raise InputError(f"{path} does not start with a header of column names")
    delimiter = max(choices, key=lambda mark: choices[mark][0])
    index = choices[delimiter][1]
    header, *rows = splits[delimiter][index:]
    width = len(header.fields)
    padded = width > 1 and _is_padded(lines[header.first_line - 1 :], delimiter)
    # Some programs end every row with a delimiter, but not the header.
    ends_blank = bool(rows) and all(len(row.fields) == width + 1 and not row.fields[-1] for row in rows)
    written = [*header.names, ""] if ends_blank else header.names
    # A name that the user gives may itself start with the mark of a comment.
    if fold(header.fields[0]) in folded:
        written[0] = header.fields[0].strip()
    names = tuple(name or f"unnamed {number}" for number, name in enumerate(written, 1))
    if repeated(names):
        raise InputError(
            f"{path}, line {header.first_line}: a header needs distinct names, but {repeated(names)} "
            "repeats. Only Criteo's layout, with tabs and 40 columns, and libsvm need none"
        )
    title_lines = header.first_line - 1 if index else 0
    return Header(names, delimiter, header.last_line, padded, title_lines, _quoting(lines, delimiter))


def find_header(path: Path, lines: Sequence[str], wanted: Collection[str]) -> Header:
    """Find the header among a file's first lines. `wanted` are names that it should hold."""
    folded = set(map(fold, wanted))
    candidates = [line for line in lines[: _MAX_TITLE_ROWS + 1] if line.strip()] or [""]
    for index, line in enumerate(candidates):
        names = {fold(name.strip(' "\r\n')) for name in line.split(DOUBLE_COLON)}
        is_alone = index == 0 and not any(mark in line for mark in DELIMITERS)
        if len(names) > 1 and (is_alone or names & folded):
            header = _find_header(path, [text.replace(DOUBLE_COLON, STAND_IN) for text in lines], folded)
            if header.delimiter == STAND_IN:
                # MovieLens has titles that start with a quote, and quotes no field.
                return header._replace(quoting=DOUBLED if '"' in line else UNQUOTED, has_double_colons=True)
    return _find_header(path, lines, folded)


def names_in(line: str, delimiter: str) -> list[str]:
    """Return the names that the line would give as a header, folded, and without blank ones."""
    rows = _first_rows([line.lstrip("\ufeff")], delimiter)
    return [fold(name) for name in rows[0].names if name] if rows else []
