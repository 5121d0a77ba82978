"""Files or rows in memory, as a stream of parsed rows. Bad rows are refused or counted."""

import collections
import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.config import DataConfig
from hashweave.data.chunks import Chunk
from hashweave.data.convert import convert
from hashweave.data.files import find_files
from hashweave.data.kept import KeptColumns
from hashweave.data.names import WEIGHT, some
from hashweave.data.prefetch import BufferPool, prefetch_map
from hashweave.data.rows import Rows
from hashweave.data.schema import Schema
from hashweave.data.sharding import Place, file_owners
from hashweave.data.sources import open_table
from hashweave.data.sources.lines import InputFile
from hashweave.data.sources.pipe import Pipe
from hashweave.data.sources.table import PendingChunk, Table, add_partitions, chunks_of
from hashweave.data.targets import Targets, known_labels
from hashweave.data.values.dates import DateColumn, date_order
from hashweave.data.values.numbers import Mark, decimal_mark
from hashweave.data.values.text import as_text
from hashweave.distributed import ALONE, Ranks
from hashweave.errors import InputError, setting
from hashweave.paths import as_path

logger = logging.getLogger(__name__)

Source: TypeAlias = Table | Sequence[str | os.PathLike[str]]  # rows in memory, or files, folders and patterns
Gaps: TypeAlias = collections.deque[int] | None

_MAX_SHOWN = 5
_DOUBTED_ROWS = 1000
_ROUNDED_ID = r"^[0-9]([.,][0-9]+)?[eE]\+[0-9]+$"
_OTHER_LIST = r"^[^\[{].*[,;| ]"

_Converted: TypeAlias = tuple[Place, Chunk, Rows, Any]  # with what is left to do for the targets


def as_paths(rows: Any) -> list[Any] | None:
    """Return the paths, if `rows` is one or a list of them."""
    items = rows if isinstance(rows, list | tuple) else [rows]
    return list(items) if items and isinstance(items[0], str | os.PathLike) else None


def _files_and_pipes(paths: Iterable[Any]) -> Iterator[Any]:
    for are_pipes, run in itertools.groupby(paths, lambda path: isinstance(path, Pipe)):
        given = list(run)
        yield from given if are_pipes else find_files(list(map(as_path, given)))


def _notice_first(chunk: Chunk, names: Iterable[str], pattern: str, doubt: str) -> None:
    for name in names:
        texts, _ = as_text(chunk.take(name, np.arange(min(len(chunk.lines), _DOUBTED_ROWS))))
        row = pc.index(pc.match_substring_regex(texts.view(pa.binary()), pattern), True).as_py()
        if row >= 0:
            chunk.notices[chunk.describe(name, row, doubt)] = int(chunk.lines[row])
            return


def _notice_doubtful_ids(chunk: Chunk, schema: Schema) -> None:
    _notice_first(chunk, schema.categorical, _ROUNDED_ID, "as if a spreadsheet had rounded its long ids")
    if schema.verbatim_ids:
        _notice_first(chunk, schema.categorical, r"^ +[^ ]|[^ ] +$", "whose outer spaces are part of the id")
    for name, separator in schema.separators.items():
        if separator and not pc.match_substring(as_text(chunk.columns[name])[0], separator).true_count:
            flag = setting("multi" if name in schema.lists else "sequence")
            doubt = f"which is read as one id. If it is a list, name its separator with {flag}"
            _notice_first(chunk, [name], _OTHER_LIST, doubt)


def scan_date_order(tables: Sequence[Table], name: str) -> str:
    """Read a column of dates until it tells their order of day, month and year. Blank if it never does."""
    return date_order(DateColumn(chunk.columns[name]) for chunk in chunks_of(tables, [name]))


class Dataset:
    """The tables of an input, of which this rank reads its share.

    A trained model's `schema` helps to tell a file's header from a title above it.
    """

    def __init__(
        self, source: Source, config: DataConfig, schema: Schema | None = None, ranks: Ranks = ALONE
    ) -> None:
        self.config = config
        self.ranks = ranks
        self.skipped = 0  # by all ranks, in the last reading that was finished
        self._said: dict[str, str] = {}
        self._shown = self._given = self._skipped = 0
        if isinstance(source, Table):
            self.tables = [source]
            return
        names = config.named_targets if schema is None else [*filter(None, schema.targets), *schema.features]
        paths = _files_and_pipes(source)
        self.tables = [open_table(InputFile(path, config.encoding, names)) for path in paths]
        add_partitions(self.tables)
        for table in self.tables:
            if table.is_sparse and config.decimal == "comma":
                comma = setting("decimal", "comma")
                raise InputError(f"{comma} does not apply to {table.path}: libsvm has decimal points")
            for notice in table.notices:
                self._say_once(f"{table.path}: {notice}")

    @property
    def paths(self) -> list[Path]:
        return [table.path for table in self.tables]

    def leave_out_repeats(self, valid: "Dataset | None") -> None:
        """Keep each file once, and none of `valid`: a row on both sides of the split would flatter."""
        held_out = {table.identity for table in valid.tables} if valid else set()
        kept: dict[object, Table] = {}
        for table in self.tables:
            if table.identity in held_out:
                logger.info(f"{table.path} is {setting('valid')}, so it is not trained on")
            elif kept.setdefault(table.identity, table) is not table:
                logger.info(f"{table.path} is given twice, and is read once")
        if not kept:
            hint = "Leave it out, and a tenth of their rows validates"
            raise InputError(f"{setting('valid')} names all the training files. {hint}")
        self.tables = list(kept.values())

    def _say_once(self, message: str, subject: str = "") -> None:
        """Log a message, unless it or another on the same subject has been logged."""
        if (subject or message) not in self._said:
            self._said[subject or message] = message
            logger.info(message)

    def mark_of(self, table: Table, columns: Iterable[object]) -> Mark:
        return Mark(self.config.decimal) if self.config.decimal else decimal_mark(columns, table.usual_mark)

    def _tasks(
        self, schema: Schema, wanted: list[tuple[Table, dict[str, str]]], targets: Targets | None
    ) -> Iterator[Callable[[], _Converted]]:
        def converted(place: Place, source: Chunk | PendingChunk, schema: Schema, mark: Mark) -> _Converted:
            chunk = source if isinstance(source, Chunk) else source()
            rows = convert(chunk, schema, mark, buffers)
            unfinished = targets.fill(chunk, rows.records, mark) if targets else None
            if targets and unfinished is None:
                rows.tally()  # here, on one of many threads
            return place, chunk, rows, unfinished

        rank = self.ranks.rank
        buffers = BufferPool()
        owners = file_owners([table.nbytes for table, _ in wanted], self.ranks.size)
        for file, ((table, spellings), owner) in enumerate(zip(wanted, owners, strict=True)):
            pendings = table.read(spellings, schema.optional)
            pending = next(pendings, None) if owner in (None, rank) else None
            if pending is None:
                continue
            first = pending()
            # For a model that has met no date such as 01/02/2024, the file's other dates must tell the order.
            unordered = (name for name, order in schema.dates.items() if not order)
            doubts = (name for name in unordered if DateColumn(first.columns[name]).needs_an_order)
            orders = {name: scan_date_order([table], name) for name in doubts}
            file_schema = dataclasses.replace(schema, dates=schema.dates | orders) if orders else schema
            _notice_doubtful_ids(first, schema)
            numeric = first.columns.keys() & {
                *schema.numeric,
                schema.weight,
                *schema.targets * bool(schema.loss),
            }
            mark = self.mark_of(table, [first.columns[name] for name in numeric])
            for index, source in enumerate(itertools.chain[Chunk | PendingChunk]([first], pendings)):
                if owner is not None or (file + index) % self.ranks.size == rank:
                    yield functools.partial(converted, Place(file, index), source, file_schema, mark)

    def _spellings(
        self, table: Table, schema: Schema, targets: Targets | None, needs_weights: bool
    ) -> dict[str, str]:
        labelled = targets is not None
        if schema.sparse != table.is_sparse:
            needed = "libsvm" if schema.sparse else "named columns"
            raise InputError(f"{table.path} is {table.kind}, but the model reads {needed}")
        names = [name for name in schema.features if name not in schema.optional]
        names += [name for name in (targets.columns if targets else ()) if name not in names]
        if table.is_sparse:
            table.keys_by_field = schema.keys_by_field
            if not labelled:
                table.expect_unlabelled(schema.classes, was_weighted=schema.weight is not None)
            return table.require([*names, WEIGHT] if labelled and table.has_weights else names)
        if labelled and schema.weight is not None:
            if needs_weights or table.find(schema.weight):
                names.append(schema.weight)
            else:
                logger.info(f"{table.path} has no column {schema.weight!r}, so each of its rows weighs 1")
        optional = table.locate(schema.optional)
        lacking = [name for name in schema.optional if name not in optional]
        if lacking:
            message = f"{table.path} has no column {some(lacking)}, which is read as blank"
            self._say_once(message, str(lacking))
        return table.require(names) | optional

    def _bad_lines(self, chunk: Chunk) -> np.ndarray:
        if not self.config.skip_bad_rows:
            raise InputError(f"{chunk.first_fault()}. {setting('skip_bad_rows', True)} passes over such rows")
        for fault in sorted(chunk.faults, key=lambda fault: fault.lines[0])[: _MAX_SHOWN - self._shown]:
            self._say_once(f"skipping {chunk.origin} {fault.lines[0]}: {fault.message}")
            self._shown += 1
        return chunk.bad_lines()

    def chunks(
        self,
        schema: Schema,
        targets: Targets | None,
        *,
        needs_weights: bool = False,
        gaps: Gaps = None,
        kept: KeptColumns | None = None,
    ) -> Iterator[tuple[Place, Rows]]:
        """Yield this rank's good rows, in order, once all files' columns are checked. `finish` must follow.

        For each row that is skipped, `gaps` gets the count of good rows before it.
        """
        wanted = [(table, self._spellings(table, schema, targets, needs_weights)) for table in self.tables]
        if kept:
            wanted = [(table, table.require(kept.names) | spellings) for table, spellings in wanted]
        # Each NumPy call on a large array would wait for the GIL anew, so a sound chunk needs none here.
        for place, chunk, rows, unfinished in prefetch_map(self._tasks(schema, wanted, targets)):
            for notice, line in chunk.notices.items():
                self._say_once(f"{chunk.origin} {line}: {notice}", chunk.origin + notice)
            if targets and unfinished is not None:
                targets.finish(chunk, rows.records, unfinished)
            if kept:
                kept.add(chunk)
            if chunk.faults:
                bad = self._bad_lines(chunk)
                is_good = chunk.are_good()
                rows = rows[is_good]
                self._skipped += len(bad)
                if gaps is not None:
                    gaps += (self._given + np.searchsorted(chunk.lines[is_good], bad)).tolist()
            self._given += len(rows)
            if len(rows):
                yield place, rows

    def finish(self) -> None:
        """Report what all ranks have met."""
        for said in self.ranks.all_gather_object(self._said):
            for subject, message in said.items():
                self._say_once(message, subject)
        given, self.skipped = self.ranks.sum([self._given, self._skipped]).tolist()
        self._given = self._skipped = 0
        if self.config.skip_bad_rows:
            rows = "row" if self.skipped == 1 else "rows"
            logger.info(f"skipped {self.skipped:,} bad {rows} of {given + self.skipped:,}")

    def rows(
        self, schema: Schema, *, labelled: bool = True, gaps: Gaps = None, kept: KeptColumns | None = None
    ) -> Iterator[Rows]:
        """Yield the rows for a model that is already trained."""
        targets = Targets(schema, known_labels(schema)) if labelled else None
        yield from (rows for _, rows in self.chunks(schema, targets, gaps=gaps, kept=kept))
        self.finish()
