"""CSV, TSV and Criteo's layout: finds the delimiter and the header, and reads the rows below it."""

import contextlib
import csv
import functools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hashweave.config import DEFAULT_LABEL
from hashweave.data.chunks import Chunk, Fault, Fields
from hashweave.data.names import CRITEO_CATEGORICAL, CRITEO_NUMERIC, fold, repeated, some
from hashweave.data.prefetch import BufferPool
from hashweave.data.sources import scanner
from hashweave.data.sources.lines import MAX_ROW_BYTES, Block, InputFile, as_codes, read_blocks
from hashweave.data.sources.table import PendingChunk, Table
from hashweave.data.values.numbers import Mark
from hashweave.errors import InputError

_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars", "\x01": "Ctrl-A"}
_DOUBLE_COLON = "::"  # MovieLens's delimiter
_STAND_IN = "\x01"  # the one byte that the scan takes for it
_ROWS_SEEN = 200
_MAX_TITLE_ROWS = 30

_MAX_SIGNATURES = 64  # of the header's first names, by which the scan knows it again
_PROBLEMS = {
    scanner.WRONG_COUNT: "{} fields, where {} has {}",
    scanner.TEXT_AFTER_QUOTE: 'text follows the closing quote of field {}. Write a quote as ""',
    scanner.SWALLOWS_ROWS: "a quoted field takes in whole rows below it, so its quote seems a stray one",
    scanner.OPEN_QUOTE: "the quote that opens field {} is never closed",
}
_NOTICES = {  # by a row's kind, and whether it is kept
    (scanner.SEVERAL_LINES, True): "a quoted field runs over several lines, which are read as one row",
    (scanner.BLANK_FIELDS, False): "rows of blank fields are skipped",
    (scanner.BLANK_FIELDS, True): "rows of blank fields are read as rows of missing values",
}
_UNNAMED = re.compile(r"unnamed \d+")


class _Header(NamedTuple):
    names: tuple[str, ...]
    delimiter: str
    last_line: int  # 0 in Criteo's layout, which has no header and no quoting
    padded: bool = False  # whether spaces follow each delimiter
    title_lines: int = 0
    quoting: int = scanner.UNQUOTED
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
    header = [field.startswith(" ") for row in rows[:1] for field in row.fields[1:] if field]
    below = [field.startswith(" ") for row in rows[1:] for field in row.fields[1:] if field]
    return 2 * sum(header) > len(header) and 2 * sum(below) >= len(below)


def _quoting(lines: Sequence[str], delimiter: str) -> int:
    """Return ESCAPED if more lines are whole rows that way than the usual way."""
    mark = re.escape(delimiter)
    suspects = [line.rstrip("\r\n") for line in lines if '\\"' in line][:_ROWS_SEEN]

    def whole_rows(inside: str) -> int:
        field = rf'(?> *"(?:{inside})*+" *|(?! *")[^{mark}]*+)'
        return sum(re.fullmatch(rf"{field}(?:{mark}{field})*+", line) is not None for line in suspects)

    return scanner.ESCAPED if whole_rows(r'[^"\\]|\\.') > whole_rows('[^"]|""') else scanner.DOUBLED


def _header_by_one_mark(path: Path, lines: Sequence[str], folded: set[str]) -> _Header:
    names = _criteo_names(next(line for line in lines if line.strip()), folded)
    if names:
        return _Header(names, "\t", last_line=0)
    splits = {mark: _first_rows(lines, mark) for mark in _DELIMITERS}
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
        problem = f"line {header.first_line}: a header needs distinct names, but {repeated(names)} repeats"
        hint = "Only Criteo's layout, with tabs and 40 columns, and libsvm need none"
        raise InputError(f"{path}, {problem}. {hint}")
    title_lines = header.first_line - 1 if index else 0
    return _Header(names, delimiter, header.last_line, padded, title_lines, _quoting(lines, delimiter))


def _find_header(path: Path, lines: Sequence[str], wanted: Collection[str]) -> _Header:
    """Find the header among a file's first lines. `wanted` are names that it should hold."""
    folded = set(map(fold, wanted))
    candidates = [line for line in lines[: _MAX_TITLE_ROWS + 1] if line.strip()] or [""]
    for index, line in enumerate(candidates):
        names = {fold(name.strip(' "\r\n')) for name in line.split(_DOUBLE_COLON)}
        is_alone = index == 0 and not any(mark in line for mark in _DELIMITERS)
        if len(names) > 1 and (is_alone or names & folded):
            replaced = [text.replace(_DOUBLE_COLON, _STAND_IN) for text in lines]
            header = _header_by_one_mark(path, replaced, folded)
            if header.delimiter == _STAND_IN:
                # MovieLens has titles that start with a quote, and quotes no field.
                quoting = scanner.DOUBLED if '"' in line else scanner.UNQUOTED
                return header._replace(quoting=quoting, has_double_colons=True)
    return _header_by_one_mark(path, lines, folded)


class DelimitedTable(Table):
    def __init__(self, file: InputFile) -> None:
        self._header = header = _find_header(file.path, file.head, file.names)
        self._encoding = file.encoding
        marks = "double colons" if header.has_double_colons else _DELIMITERS[header.delimiter]
        kind = f"text with {marks}" if header.last_line else "Criteo's layout"
        super().__init__(file.path, kind, header.names)
        if header.title_lines:
            line = header.title_lines + 1
            self.notices.append(f"the header is on line {line}, and the text above it is passed over")
        if header.delimiter == ";":
            self.usual_mark = Mark.UNKNOWN
        # With no label to miss, a row of blank fields may be a real one, and must get its prediction.
        keeps_blanks = not self.index.matches(file.names[0]) or len(header.names) == 1
        mark = ord(header.delimiter)
        self._dialect = scanner.Dialect(mark, header.quoting, header.padded, len(header.names), keeps_blanks)
        names = [as_codes(name.encode()) for name in header.names[:_MAX_SIGNATURES] if header.last_line]
        self._signatures = np.array([scanner.name_signature(name, 0, len(name)) for name in names], np.int64)

    def _scan(
        self, block: Block, places: Mapping[str, int], buffers: BufferPool, is_last: bool
    ) -> tuple[PendingChunk, Block]:
        """Return the block's whole rows, and the text of one that it leaves unfinished."""
        bounds = buffers.empty(8 * len(block.text) + 8).view(np.int32)  # whose pages count only once written
        rows = np.empty((block.line_count, 5), np.int64)
        found = scanner.scan_rows(block, self._dialect, is_last, self._signatures, bounds, rows)
        count, used, end, line, are_all_good, is_ascii, is_bare = found
        bounds = bounds[:used].reshape(-1, self._dialect.columns, 2)
        unfinished = Block(block.text[end:], line, block.first_line + block.line_count - line)
        columns = Fields(block.text, bounds, places, is_ascii, is_bare)
        return functools.partial(self._chunk, columns, rows[:count], are_all_good), unfinished

    def _is_the_header(self, text: np.ndarray, line: int) -> bool:
        """Tell whether the text starts with the header, as joined files do. Raise if it is another header."""
        expected = [fold(name) for name in self._header.names if not _UNNAMED.fullmatch(name)]
        row = next(re.finditer(rb"[^\r\n]*", text.data))[0].decode(errors="replace")
        if self._dialect.columns == 1:  # where a value may well look like the name
            return row.strip('\ufeff" \r\n') == self.columns[0]
        rows = _first_rows([row.lstrip("\ufeff")], self._header.delimiter)
        names = [fold(name) for first in rows for name in first.names if name]
        are_mostly_known = len(set(names) & set(expected)) > max(1, min(len(names), len(expected)) / 2)
        has_numbers = any(re.fullmatch(r"[_+]?[0-9.,]+", name) for name in names)
        if names != expected and are_mostly_known and not has_numbers:
            problem = f"line {line}: another header begins, with the columns {some(names)}"
            raise InputError(f"{self.path}, {problem}. Give the files that were joined here one by one")
        return names == expected

    def _chunk(self, columns: Fields, rows: np.ndarray, are_all_good: bool) -> Chunk:
        chunk = Chunk(f"{self.path}, line", rows[:, 0], columns, fields=columns)
        if are_all_good:
            return chunk
        is_row = np.ones(len(rows), bool)
        for row in np.flatnonzero(rows[:, 4] >= 0):
            is_row[row] = not self._is_the_header(columns.text[rows[row, 4] :], rows[row, 0])
        if not is_row.all():
            columns.bounds = columns.bounds[is_row[rows[:, 3] == 1]]
        starts, kinds, counts, is_kept, _ = rows[is_row].T
        chunk.lines = starts[is_kept == 1]
        model = "the header" if self._header.last_line else "the first row"
        for kind, problem in _PROBLEMS.items():
            for count in counts[kinds == kind][:1]:
                message = problem.format(count, model, self._dialect.columns)
                chunk.faults.append(Fault(starts[kinds == kind], message))
        for (kind, kept), notice in _NOTICES.items():
            for line in starts[(kinds == kind) & (is_kept == kept)][:1]:
                chunk.notices[notice] = int(line)
        return chunk

    def _below_the_header(self) -> Iterator[Block]:
        for block in read_blocks(self.path, self._encoding):
            if self._header.has_double_colons:
                text = block.text.tobytes().replace(_DOUBLE_COLON.encode(), _STAND_IN.encode())
                block = block._replace(text=as_codes(text))
            above = self._header.last_line + 1 - block.first_line
            if above <= 0:
                yield block
            elif above < block.line_count:
                rest = block.text[sum(map(len, block.lines()[:above])) :]
                yield Block(rest, block.first_line + above, block.line_count - above, block.may_have_quotes)

    def _read(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        """Only quotes can carry a row past a block's end, so only blocks with them are scanned in turn."""
        indices = {name: index for index, name in enumerate(self.columns)}
        places = {name: indices[spelling] for name, spelling in spellings.items()}
        buffers = BufferPool()

        def unscanned(block: Block) -> Chunk:
            return self._scan(block, places, buffers, is_last=True)[0]()

        held: Block | None = None
        for block in self._below_the_header():
            if held:
                text = np.concatenate([held.text, block.text])
                block = Block(text, held.first_line, held.line_count + block.line_count)
            if self._header.quoting == scanner.UNQUOTED or not block.may_have_quotes:
                yield functools.partial(unscanned, block)
                continue
            pending, rest = self._scan(block, places, buffers, is_last=False)
            yield pending
            held = rest if len(rest.text) else None
            if held and len(held.text) > MAX_ROW_BYTES:
                yield functools.partial(unscanned, held)
                held = None
        if held:
            yield functools.partial(unscanned, held)
