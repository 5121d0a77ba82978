"""CSV, TSV and Criteo's layout."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from hashweave.data.chunks import Chunk, Fault, Fields
from hashweave.data.names import fold, some
from hashweave.data.prefetch import BufferPool
from hashweave.data.sources import fields, lines
from hashweave.data.sources.header import DELIMITERS, DOUBLE_COLON, STAND_IN, find_header, names_in
from hashweave.data.sources.lines import Block, InputFile
from hashweave.data.sources.table import PendingChunk, Table
from hashweave.data.values.numbers import Mark
from hashweave.errors import InputError

_MAX_SIGNATURES = 64  # of the header's first names, by which the scan knows it again
_PROBLEMS = {
    fields.WRONG_COUNT: "{} fields, where {} has {}",
    fields.TEXT_AFTER_QUOTE: 'text follows the closing quote of field {}. Write a quote as ""',
    fields.SWALLOWS_ROWS: "a quoted field takes in whole rows below it, so its quote seems a stray one",
    fields.OPEN_QUOTE: "the quote that opens field {} is never closed",
}
_NOTICES = {  # by a row's kind, and whether it is kept
    (fields.SEVERAL_LINES, True): "a quoted field runs over several lines, which are read as one row",
    (fields.BLANK_FIELDS, False): "rows of blank fields are skipped",
    (fields.BLANK_FIELDS, True): "rows of blank fields are read as rows of missing values",
}
_UNNAMED = re.compile(r"unnamed \d+")


class _Scan(NamedTuple):
    columns: Fields
    rows: np.ndarray
    are_all_good: bool
    unfinished: Block


class DelimitedTable(Table):
    def __init__(self, file: InputFile) -> None:
        self._header = header = find_header(file.path, file.head, file.names)
        self._encoding = file.encoding
        marks = "double colons" if header.has_double_colons else DELIMITERS[header.delimiter]
        kind = f"text with {marks}" if header.last_line else "Criteo's layout"
        super().__init__(file.path, kind, header.names)
        if header.title_lines:
            line = header.title_lines + 1
            self.notices.append(f"the header is on line {line}, and the text above it is passed over")
        if header.delimiter == ";":
            self.usual_mark = Mark.UNKNOWN
        # With no label to miss, a row of blank fields may be a real one, and must get its prediction.
        keeps_blank_rows = not self.index.matches(file.names[0]) or len(header.names) == 1
        self._dialect = fields.Dialect(
            ord(header.delimiter), header.quoting, header.padded, len(header.names), keeps_blank_rows
        )
        names = [lines.as_codes(name.encode()) for name in header.names[:_MAX_SIGNATURES] if header.last_line]
        self._signatures = np.array([fields.name_signature(name, 0, len(name)) for name in names], np.int64)

    def _scan(self, block: Block, places: Mapping[str, int], buffers: BufferPool, is_last: bool) -> _Scan:
        bounds = buffers.empty(8 * len(block.text) + 8).view(np.int32)  # whose pages count only once written
        rows = np.empty((block.line_count, 5), np.int64)
        found = fields.scan_rows(block, self._dialect, is_last, self._signatures, bounds, rows)
        count, used, end, line, are_all_good, is_ascii, is_bare = found
        bounds = bounds[:used].reshape(-1, self._dialect.columns, 2)
        unfinished = Block(block.text[end:], line, block.first_line + block.line_count - line)
        columns = Fields(block.text, bounds, places, is_ascii, is_bare)
        return _Scan(columns, rows[:count], are_all_good, unfinished)

    def _is_the_header(self, text: np.ndarray, line: int) -> bool:
        """Tell whether the text starts with the header, as joined files do. Raise if it is another header."""
        expected = [fold(name) for name in self._header.names if not _UNNAMED.fullmatch(name)]
        row = next(re.finditer(rb"[^\r\n]*", text.data))[0].decode(errors="replace")
        if self._dialect.columns == 1:  # where a value may well look like the name
            return row.strip('\ufeff" \r\n') == self.columns[0]
        names = names_in(row, self._header.delimiter)
        are_mostly_known = len(set(names) & set(expected)) > max(1, min(len(names), len(expected)) / 2)
        if (
            names != expected
            and are_mostly_known
            and not any(re.fullmatch(r"[_+]?[0-9.,]+", name) for name in names)
        ):
            raise InputError(
                f"{self.path}, line {line}: another header begins, with the columns {some(names)}. "
                "Give the files that were joined here one by one"
            )
        return names == expected

    def _chunk(self, scan: _Scan) -> Chunk:
        columns, rows, are_all_good, _ = scan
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
        for block in lines.read_blocks(self.path, self._encoding):
            if self._header.has_double_colons:
                text = block.text.tobytes().replace(DOUBLE_COLON.encode(), STAND_IN.encode())
                block = block._replace(text=lines.as_codes(text))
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
            return self._chunk(self._scan(block, places, buffers, is_last=True))

        held: Block | None = None
        for block in self._below_the_header():
            if held:
                text = np.concatenate([held.text, block.text])
                block = Block(text, held.first_line, held.line_count + block.line_count)
            if self._header.quoting == fields.UNQUOTED or not block.may_have_quotes:
                yield functools.partial(unscanned, block)
                continue
            scan = self._scan(block, places, buffers, is_last=False)
            yield functools.partial(self._chunk, scan)
            held = scan.unfinished if len(scan.unfinished.text) else None
            if held and len(held.text) > lines.MAX_ROW_BYTES:
                yield functools.partial(unscanned, held)
                held = None
        if held:
            yield functools.partial(unscanned, held)
