"""CSV, TSV and Criteo's layout."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hashweave.data.chunks import Chunk, Fault, Fields
from hashweave.data.names import fold, some
from hashweave.data.prefetch import BufferPool
from hashweave.data.sources import fields, lines
from hashweave.data.sources.header import DELIMITERS, DOUBLE_COLON, ITS_STAND_IN, Header, names_in
from hashweave.data.sources.lines import Block
from hashweave.data.sources.table import PendingChunk, Table
from hashweave.data.values.numbers import Mark
from hashweave.errors import InputError

_MOST_SIGNS = 64
_UNNAMED = re.compile(r"unnamed \d+")


class _Scan(NamedTuple):
    text: np.ndarray
    bounds: np.ndarray  # [rows, columns, 2]
    rows: np.ndarray
    unfinished: Block
    are_all_good: bool
    is_ascii: bool
    is_bare: bool


def _is_utf8(text: np.ndarray) -> bool:
    offsets = np.array([0, len(text)], np.int32)
    whole = pa.Array.from_buffers(pa.binary(), 1, [None, pa.py_buffer(offsets), pa.py_buffer(text)])
    try:
        whole.cast(pa.string())
    except pa.ArrowInvalid:
        return False
    return True


def _decoded(chunk: Chunk, name: str) -> pa.Array:
    column = chunk.columns[name]
    assert isinstance(column, pa.Array)
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:
        encoded = column.dictionary_encode()
    texts: list[str | None] = []
    for raw in encoded.dictionary.to_pylist():
        try:
            texts.append(text := lines.decode(raw))
        except UnicodeDecodeError:
            texts.append(None)
            continue
        if lines.WINDOWS_NOTICE not in chunk.notices and text.encode() != raw:
            chunk.notices[lines.WINDOWS_NOTICE] = int(chunk.lines[column.index(raw).as_py()])
    result = pa.array(texts, pa.string()).take(encoded.indices)
    chunk.reject(name, result.is_null().to_numpy(False), "which is neither UTF-8 nor Windows-1252")
    return result.fill_null("")


def _header_signs(names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The `initials` and `names` of `scan_rows`."""
    first_names = names[:_MOST_SIGNS]
    starts = {case(name)[0] for name in first_names for case in (str.lower, str.upper)}
    if names:
        starts |= {*DELIMITERS, *'"# \ufeff'}
    initials = np.zeros(256, bool)
    initials[[start.encode()[0] for start in starts]] = True
    return initials, np.array(
        [fields.name_signature(lines.as_codes(name.encode())) for name in first_names], np.int64
    )


class DelimitedTable(Table):
    def __init__(self, path: Path, header: Header, label: str) -> None:
        self._header = header
        self._has_header = header.last_line > 0
        marks = "double colons" if header.has_double_colons else DELIMITERS[header.delimiter]
        kind = f"text with {marks}" if self._has_header else "Criteo's layout"
        title = f"the header is on line {header.title_lines + 1}, and the text above it is passed over"
        super().__init__(path, kind, header.names, [title] if header.title_lines else [])
        if header.delimiter == ";":
            self.usual_mark = Mark.UNKNOWN
        # With no label to miss, a row of blank fields may be a real one, and must get its prediction.
        self._keeps_blank_rows = not self.index.matches(label) or len(self.columns) == 1
        self._header_signs = _header_signs(header.names if self._has_header else ())

    def _scan(self, block: Block, buffers: BufferPool, is_last: bool) -> _Scan:
        text, header = block.text, self._header
        bounds = buffers.empty(8 * len(text) + 8).view(np.int32)  # whose pages count only once written
        rows = np.empty((block.line_count, 4), np.int64)
        settings = (
            ord(header.delimiter),
            header.quoting,
            header.padded,
            len(self.columns),
            self._keeps_blank_rows,
        )
        found = fields.scan_rows(
            text, *settings, is_last, block.first_line, *self._header_signs, bounds, rows
        )
        count, used, end, line, *findings = found
        unfinished = Block(block.text[end:], line, block.first_line + block.line_count - line)
        bounds = bounds[:used].reshape(-1, len(self.columns), 2)
        return _Scan(text, bounds, rows[:count], unfinished, *findings)

    def _is_the_header(self, text: np.ndarray, start: int, line: int) -> bool:
        """Files that were joined end to end repeat it. Raises if it is there with other columns."""
        expected = [fold(name) for name in self.columns if not _UNNAMED.fullmatch(name)]
        row = lines.decode_or_replace(text[start : fields.past_line(text, start)].tobytes())
        if len(self.columns) == 1:  # where a value may well look like the name
            return row.strip('\ufeff" \r\n') == self.columns[0]
        names = names_in(row, self._header.delimiter)
        are_most = len(set(names) & set(expected)) > max(1, min(len(names), len(expected)) / 2)
        if names != expected and are_most and not any(re.fullmatch(r"[_+]?[0-9.,]+", name) for name in names):
            raise InputError(
                f"{self.path}, line {line}: another header begins, with the columns {some(names)}. "
                "Give the files that were joined here one by one"
            )
        return names == expected

    def _without_headers(self, scan: _Scan) -> _Scan:
        is_header = np.zeros(len(scan.rows), bool)
        offsets = (scan.rows[:, 2] >> fields.OFFSET_SHIFT) - 1
        for row in np.flatnonzero(offsets >= 0):
            is_header[row] = self._is_the_header(scan.text, offsets[row], scan.rows[row, 0])
        scan.rows[:, 2] &= 2**fields.OFFSET_SHIFT - 1
        if not is_header.any():
            return scan
        return scan._replace(rows=scan.rows[~is_header], bounds=scan.bounds[~is_header[scan.rows[:, 3] == 1]])

    def _chunk(self, source: Block | _Scan, wanted: Mapping[str, int], buffers: BufferPool) -> Chunk:
        scan = source if isinstance(source, _Scan) else self._scan(source, buffers, is_last=True)
        if not scan.are_all_good:
            scan = self._without_headers(scan)
        starts, _, _, is_kept = scan.rows.T
        chunk = Chunk(f"{self.path}, line", starts if scan.are_all_good else starts[is_kept == 1], {})
        if scan.is_ascii or _is_utf8(scan.text):
            chunk.fields = Fields(scan.text, scan.bounds, wanted, scan.is_ascii, scan.is_bare)
            chunk.columns = fields.LazyColumns(chunk.fields)
        else:
            chunk.columns = {
                name: fields.copy_column(scan.text, scan.bounds, wanted[name]) for name in wanted
            }
            chunk.columns = {name: _decoded(chunk, name) for name in wanted}
        if not scan.are_all_good:
            self._report(scan, chunk)
        return chunk

    def _report(self, scan: _Scan, chunk: Chunk) -> None:
        starts, kinds, counts, is_kept = scan.rows.T
        model = "the header" if self._has_header else "the first row"
        for kind, message in (
            (fields.WRONG_COUNT, f"{{}} fields, where {model} has {len(self.columns)}"),
            (
                fields.TEXT_AFTER_QUOTE,
                'text follows the closing quote of field {}. Write a quote as ""',
            ),
            (
                fields.SWALLOWS_ROWS,
                "a quoted field takes in whole rows below it, so its quote seems a stray one",
            ),
            (fields.OPEN_QUOTE, "the quote that opens field {} is never closed"),
        ):
            if (wrong := kinds == kind).any():
                chunk.faults.append(Fault(starts[wrong], message.format(counts[wrong][0])))
        if (is_long := kinds == fields.SEVERAL_LINES).any():
            chunk.notices["a quoted field runs over several lines, which are read as one row"] = int(
                starts[is_long][0]
            )
        for kept, fate in ((0, "skipped"), (1, "read as rows of missing values")):
            if (blank := (kinds == fields.BLANK_FIELDS) & (is_kept == kept)).any():
                chunk.notices[f"rows of blank fields are {fate}"] = int(starts[blank][0])

    def _below_the_header(self) -> Iterator[Block]:
        for block in lines.read_blocks(self.path):
            if self._header.has_double_colons:
                text = block.text.tobytes().replace(DOUBLE_COLON.encode(), ITS_STAND_IN.encode())
                block = block._replace(text=lines.as_codes(text))
            above = self._header.last_line + 1 - block.first_line
            if above <= 0:
                yield block
            elif above < block.line_count:
                rest = block.text[sum(map(len, block.lines(keepends=True)[:above])) :]
                yield Block(rest, block.first_line + above, block.line_count - above, block.may_have_quotes)

    def _sources(self, buffers: BufferPool) -> Iterator[Block | _Scan]:
        """Only quotes can carry a row past a block's end, so only blocks with them are scanned in turn."""
        held: Block | None = None
        for block in self._below_the_header():
            if held:
                text = np.concatenate([held.text, block.text])
                block = Block(text, held.first_line, held.line_count + block.line_count)
            if self._header.quoting == fields.UNQUOTED or not block.may_have_quotes:
                yield block
                continue
            yield (scan := self._scan(block, buffers, is_last=False))
            held = scan.unfinished if len(scan.unfinished.text) else None
            if held and len(held.text) > lines.LONGEST_ROW_BYTES:
                yield held
                held = None
        if held:
            yield held

    def read(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        places = {name: index for index, name in enumerate(self.columns)}
        wanted = {name: places[own] for name, own in spellings.items()}
        buffers = BufferPool()
        return (functools.partial(self._chunk, source, wanted, buffers) for source in self._sources(buffers))
