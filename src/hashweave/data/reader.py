"""The stream of rows that files give, with their bad rows refused or counted."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.ahead import run_ahead
from hashweave.data.buffers import Buffers
from hashweave.data.chunks import Chunk
from hashweave.data.convert import convert
from hashweave.data.files import Note, find_files
from hashweave.data.names import WEIGHT, some
from hashweave.data.readers import open_table
from hashweave.data.readers.fields import some_rows
from hashweave.data.readers.libsvm import LibsvmTable
from hashweave.data.readers.partitions import with_partitions
from hashweave.data.readers.table import PendingChunk, Table, with_blanks
from hashweave.data.rows import Rows
from hashweave.data.schema import Schema
from hashweave.data.shares import Place, file_owners
from hashweave.data.values.dates import date_order, read_dates
from hashweave.data.values.labels import Labels, LabelTexts
from hashweave.data.values.numbers import Mark, decimal_mark
from hashweave.data.values.text import as_text
from hashweave.errors import InputError
from hashweave.ranks import ALONE, Ranks

_MOST_SHOWN, _DOUBTED_ROWS = 5, 1000
_ROUNDED_ID = r"^[0-9]([.,][0-9]+)?[eE]\+[0-9]+$"
_OTHER_LIST = r"^[^\[{].*[,;| ]"


class _Converted(NamedTuple):
    place: Place
    chunk: Chunk
    rows: Rows
    new_labels: LabelTexts | None


_Task = Callable[[], _Converted]


def _converted(
    place: Place,
    source: Chunk | PendingChunk,
    schema: Schema,
    mark: Mark,
    labels: Labels | None,
    buffers: Buffers,
) -> _Converted:
    chunk = source if isinstance(source, Chunk) else source()
    rows = convert(chunk, schema, mark, buffers)
    new_labels = labels.fill_if_known(chunk, rows.records["label"]) if labels else None
    if labels and not new_labels:
        rows.count_classes()
    return _Converted(place, chunk, rows, new_labels)


def _notice_first(chunk: Chunk, names: Iterable[str], pattern: str, doubt: str) -> None:
    for name in names:
        texts = as_text(some_rows(chunk, name, np.arange(min(len(chunk.lines), _DOUBTED_ROWS))))[0].view(
            pa.binary()
        )
        if (matches := pc.match_substring_regex(texts, pattern)).true_count:
            row = pc.index(matches, True).as_py()
            chunk.notices[chunk.describe(name, row, doubt)] = int(chunk.lines[row])
            return


def _notice_doubtful_ids(chunk: Chunk, schema: Schema) -> None:
    _notice_first(chunk, schema.categorical, _ROUNDED_ID, "as if a spreadsheet had rounded its long ids")
    if schema.verbatim_ids:
        _notice_first(chunk, schema.categorical, r"^ +[^ ]|[^ ] +$", "whose outer spaces are part of the id")
    for name, separator in schema.lists.items():
        if separator and not pc.any(pc.match_substring(as_text(chunk.columns[name])[0], separator)).as_py():
            doubt = "which is read as one id. If it is a list, name its separator with --multi"
            _notice_first(chunk, [name], _OTHER_LIST, doubt)


def _with_date_orders(schema: Schema, table: Table, spellings: dict[str, str], first: Chunk) -> Schema:
    """For a model that has met no date such as 01/02/2024, the file's other dates must tell the order."""
    dates = dict(schema.dates)
    for name in dates:
        if not dates[name] and read_dates(first.columns[name], "").in_doubt.any():
            dates[name] = date_order(
                pending().columns[name] for pending in table.read({name: spellings[name]})
            )
    return schema if dates == schema.dates else dataclasses.replace(schema, dates=dates)


class Reader:
    def __init__(
        self, note: Note, *, skip_bad_rows: bool = False, decimal: str | None = None, ranks: Ranks = ALONE
    ) -> None:
        self._note, self._skips, self._mark = note, skip_bad_rows, Mark(decimal) if decimal else None
        self.ranks = ranks
        self._said: dict[str, str] = {}
        self._shown = self._given = self._skipped = 0

    def _say_once(self, subject: str, message: str) -> None:
        if subject not in self._said:
            self._said[subject] = message
            self._note(message)

    def open(self, paths: Sequence[Path], label: str, others: Sequence[str] = ()) -> list[Table]:
        tables = with_partitions([open_table(path, label, others) for path in find_files(paths, self._note)])
        for table in tables:
            if isinstance(table, LibsvmTable) and self._mark is Mark.COMMA:
                raise InputError(f"--decimal comma does not apply to {table.path}: libsvm has decimal points")
            for notice in table.notices:
                self._say_once(f"{table.path}: {notice}", f"{table.path}: {notice}")
        return tables

    def mark_of(self, table: Table, columns: Iterable[object]) -> Mark:
        return self._mark or decimal_mark(columns, table.usual_mark)

    def _tasks(
        self, schema: Schema, wanted: list[tuple[Table, dict[str, str]]], labels: Labels | None
    ) -> Iterator[_Task]:
        rank, size, buffers = self.ranks.rank, self.ranks.size, Buffers()
        owners = file_owners([table.path.stat().st_size for table, _ in wanted], size)
        for file, ((table, spellings), owner) in enumerate(zip(wanted, owners, strict=True)):
            if owner not in (None, rank):
                continue
            pendings = with_blanks(
                table.read(spellings), [name for name in schema.optional if name not in spellings]
            )
            pending = next(pendings, None)
            if pending is None:
                continue
            first = pending()
            file_schema = _with_date_orders(schema, table, spellings, first)
            _notice_doubtful_ids(first, schema)
            numeric = (name for name in (*schema.numeric, schema.weight) if name in first.columns)
            mark = self.mark_of(table, [first.columns[name] for name in numeric if name is not None])
            for index, source in enumerate(itertools.chain[Chunk | PendingChunk]([first], pendings)):
                if owner is not None or (file + index) % size == rank:
                    yield functools.partial(
                        _converted, Place(file, index), source, file_schema, mark, labels, buffers
                    )

    def _spellings(self, table: Table, schema: Schema, labelled: bool, needs_weights: bool) -> dict[str, str]:
        if schema.sparse != isinstance(table, LibsvmTable):
            needed = "libsvm" if schema.sparse else "named columns"
            raise InputError(f"{table.path} is {table.kind}, but the model reads {needed}")
        names = [name for name in schema.features if name not in schema.optional]
        if labelled:
            names.append(schema.label)
        if isinstance(table, LibsvmTable):
            table.keys_by_field = schema.keys_by_field
            if not labelled:
                table.expect_unlabelled(schema.classes, was_weighted=schema.weight is not None)
            return table.require([*names, WEIGHT] if labelled and table.has_weights else names)
        if labelled and schema.weight is not None:
            if needs_weights or table.find(schema.weight):
                names.append(schema.weight)
            else:
                self._note(f"{table.path} has no column {schema.weight!r}, so each of its rows weighs 1")
        optional = table.locate(schema.optional)
        lacking = [name for name in schema.optional if name not in optional]
        if lacking:
            self._say_once(
                str(lacking), f"{table.path} has no column {some(lacking)}, which is read as blank"
            )
        return table.require(names) | optional

    def _bad_lines(self, chunk: Chunk) -> np.ndarray:
        if not self._skips:
            raise InputError(f"{chunk.first_fault()}. --skip-bad-rows passes over such rows")
        for fault in sorted(chunk.faults, key=lambda fault: fault.lines[0])[: _MOST_SHOWN - self._shown]:
            message = f"skipping {chunk.origin} {fault.lines[0]}: {fault.message}"
            self._say_once(message, message)
            self._shown += 1
        return chunk.bad_lines()

    def _stream(
        self, tasks: Iterable[_Task], labels: Labels | None, gaps: collections.deque[int] | None
    ) -> Iterator[tuple[Place, Rows]]:
        """Each NumPy call on a large array would wait for the GIL anew, so a sound chunk needs none here."""
        for place, chunk, rows, new_labels in run_ahead(tasks):
            for notice, line in chunk.notices.items():
                self._say_once(chunk.origin + notice, f"{chunk.origin} {line}: {notice}")
            if labels and new_labels:
                labels.fill(chunk, new_labels, rows.records["label"])
            if chunk.faults:
                bad, is_good = self._bad_lines(chunk), chunk.are_good()
                rows, self._skipped = rows[is_good], self._skipped + len(bad)
                if gaps is not None:
                    gaps += (self._given + np.searchsorted(chunk.lines[is_good], bad)).tolist()
            self._given += len(rows)
            if len(rows):
                yield place, rows

    def pieces(
        self,
        tables: Sequence[Table],
        schema: Schema,
        labels: Labels | None,
        *,
        needs_weights: bool = False,
        gaps: collections.deque[int] | None = None,
    ) -> Iterator[tuple[Place, Rows]]:
        """This rank's good rows, in order. `finish` must follow. The columns are checked at the call.

        For each row that is skipped, `gaps` gets the count of good rows before it.
        """
        wanted = [
            (table, self._spellings(table, schema, labels is not None, needs_weights)) for table in tables
        ]
        return self._stream(self._tasks(schema, wanted, labels), labels, gaps)

    def finish(self) -> int:
        """Reports what all ranks have met, and returns the count of rows that they skipped."""
        for said in self.ranks.values(self._said):
            for subject, message in said.items():
                self._say_once(subject, message)
        given, skipped = self.ranks.sum([self._given, self._skipped]).tolist()
        self._given = self._skipped = 0
        if self._skips:
            self._note(f"skipped {skipped:,} bad {'row' if skipped == 1 else 'rows'} of {given + skipped:,}")
        return skipped

    def rows(
        self,
        tables: Sequence[Table],
        schema: Schema,
        labels: Labels | None,
        gaps: collections.deque[int] | None = None,
    ) -> Iterator[Rows]:
        pieces = self.pieces(tables, schema, labels, gaps=gaps)

        def finished() -> Iterator[Rows]:
            yield from (rows for _, rows in pieces)
            self.finish()

        return finished()

    def read(self, paths: Sequence[Path], schema: Schema, *, labelled: bool = True) -> Iterator[Rows]:
        """For a model that is already trained."""
        labels = Labels(schema.label, schema.classes) if labelled else None
        return self.rows(self.open(paths, schema.label, schema.features), schema, labels)
