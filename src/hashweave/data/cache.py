"""Parsed rows in temporary files, so that epochs can shuffle them in bounded memory."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from hashweave.data.ahead import drawn_ahead, run_ahead
from hashweave.data.buffers import Buffers
from hashweave.data.rows import Rows, Selection, entry_dtype, record_dtype
from hashweave.data.schema import Schema
from hashweave.data.scratch import Scratch
from hashweave.data.shelf import Shelf
from hashweave.errors import on_scratch

# An epoch draws pages from all over the file at random, and shuffles the rows of a window of them.
PAGE_BYTES = 2**16
WINDOW_BYTES = 2**25
_READING_THREADS = 8
_TASK = "cache the parsed rows"


def _with_dropout(rows: Rows, share: float, generator: np.random.Generator) -> Rows:
    """In place."""
    for ids in (rows.records["ids"], rows.entries["key"]) if share else ():
        count = int(share * ids.size)
        places = tuple(generator.integers(length or 1, size=count) for length in ids.shape)
        ids[places] = generator.integers(2**63, size=count)
    return rows


class RowSource(Protocol):
    @property
    def count(self) -> int: ...
    @property
    def entry_count(self) -> int: ...
    def in_order(self, *, size: int | None = None) -> Iterator[Rows]: ...


class Chained:
    """The rows of one source, and then those of another."""

    def __init__(self, first: RowSource, second: RowSource) -> None:
        self._sources = (first, second)
        self.count = first.count + second.count
        self.entry_count = first.entry_count + second.entry_count

    def in_order(self, *, size: int | None = None) -> Iterator[Rows]:
        for source in self._sources:
            yield from source.in_order(size=size)


class RowCache:
    """Its pages depend on the rows alone, and not on how they came in. So neither does a training."""

    def __init__(self, schema: Schema, records: Scratch, entries: Scratch) -> None:
        self.schema = schema
        self._records, self._entries = (
            Shelf(records, record_dtype(schema)),
            Shelf(entries, entry_dtype(schema)),
        )
        self.class_counts = np.zeros(2, np.int64)

    @property
    def count(self) -> int:
        return self._records.count

    @property
    def entry_count(self) -> int:
        return self._entries.count

    @property
    def nbytes(self) -> int:
        return self._records.nbytes + self._entries.nbytes

    def widen_class_counts(self, classes: int) -> None:
        """So that `class_counts` is as long on every rank."""
        self.class_counts = np.pad(self.class_counts, (0, classes))[:classes]

    def _tally(self, rows: Rows, sign: int) -> None:
        counts = rows.count_classes()
        totals = np.zeros(max(len(counts), len(self.class_counts)), np.int64)
        totals[: len(self.class_counts)] = self.class_counts
        totals[: len(counts)] += sign * counts
        self.class_counts = totals

    def _page_starts(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Among these rows, and among their entries. A page ends with the row that reaches its last byte."""
        records, entries, size = self._records, self._entries, rows.records.nbytes + rows.entries.nbytes
        # `arange` would hand the GIL over, on the one thread that all rows pass through.
        edges = np.fromiter(range(PAGE_BYTES - self.nbytes % PAGE_BYTES, size + 1, PAGE_BYTES), np.int64)
        if not len(rows.entries) and records.dtype.itemsize <= PAGE_BYTES:  # with no pass over the rows
            return -(-edges // records.dtype.itemsize), np.zeros_like(edges)
        sizes = np.arange(len(rows) + 1) * records.dtype.itemsize + rows.offsets * entries.dtype.itemsize
        return (starts := np.unique(np.searchsorted(sizes, edges))), rows.offsets[starts]

    def append(self, rows: Rows) -> None:
        record_starts, entry_starts = self._page_starts(rows)
        with on_scratch(_TASK):
            self._records.append(rows.records, record_starts)
            self._entries.append(rows.entries, entry_starts)
        self._tally(rows, 1)

    def _flush(self) -> None:
        with on_scratch(_TASK):
            self._records.scratch.flush()
            self._entries.scratch.flush()

    def _page_of(self, row: int) -> int:
        return bisect.bisect_right(self._records.starts, row) - 1

    def _read(self, pages: np.ndarray, size: int, threads: int = 1) -> Iterator[Rows]:
        """In runs of about `size` bytes, though a page of long rows is larger than others."""
        records, entries, for_records, for_entries = self._records, self._entries, Buffers(), Buffers()
        record_spans, entry_spans = records.spans(pages), entries.spans(pages)
        ends = (np.diff(record_spans) + np.diff(entry_spans)).cumsum()
        count = -(-int(ends[-1]) // size)
        cuts = np.searchsorted(ends, np.arange(1, count) * (ends[-1] / max(count, 1))).tolist()

        def read(run: slice) -> Rows:
            return Rows(
                records.read(record_spans[run], for_records), entries.read(entry_spans[run], for_entries)
            )

        self._flush()
        runs = (slice(start, end) for start, end in itertools.pairwise([0, *cuts, len(pages)]) if start < end)
        return run_ahead((functools.partial(read, run) for run in runs), threads)

    def in_order(self, start: int = 0, *, size: int | None = None) -> Iterator[Rows]:
        first = self._page_of(start)
        skipped, pages = start - self._records.starts[first], np.arange(first, len(self._records.starts))
        for rows in self._read(pages, size or WINDOW_BYTES // 8, _READING_THREADS):
            if len(rows) > skipped:
                yield rows[skipped:]
            skipped = 0

    def class_weights(self) -> np.ndarray:
        if self.schema.weight is None:
            return self.class_counts.astype(np.float64)
        total = np.zeros(len(self.class_counts))
        for rows in self.in_order():
            total += np.bincount(rows.records["label"], rows.records["weight"], len(total))
        return total

    def fingerprint(self) -> str:
        """Tells whether a later run has the same rows in the same order."""
        self._flush()
        return f"{self.count}-{self._records.crc():08x}{self._entries.crc():08x}"

    def keep(self, batches: Iterable[Rows], start: int = 0) -> None:
        """Replaces the rows from `start` on. `batches` may be drawn from `in_order(start)` as this runs."""
        kept = RowCache(self.schema, self._records.scratch, self._entries.scratch)
        page = self._page_of(start)
        for shelf, own in ((kept._records, self._records), (kept._entries, self._entries)):
            shelf.starts, shelf.count = own.starts[: page + 1], own.starts[page]
        kept.class_counts = self.class_counts
        for rows in self.in_order(kept.count):
            kept._tally(rows, -1)
        for rows in self._read(np.array([page]), WINDOW_BYTES):
            kept.append(rows[: start - kept.count])
        for rows in batches:
            kept.append(rows)
        self._records, self._entries, self.class_counts = kept._records, kept._entries, kept.class_counts

    def shuffled_batches(
        self,
        batch_size: int,
        generator: np.random.Generator,
        *,
        reads_ahead: bool = False,
        id_dropout: float = 0,
    ) -> Iterator[Selection]:
        """Every row once. Only the last batch may be short. `id_dropout` of the ids become random ones."""
        pages, parts, lacking = generator.permutation(len(self._records.starts)), [], batch_size
        read = self._read(pages, WINDOW_BYTES, _READING_THREADS if reads_ahead else 1)
        windows = (
            (_with_dropout(rows, id_dropout, generator), generator.permutation(len(rows))) for rows in read
        )
        for rows, order in drawn_ahead(windows) if reads_ahead else windows:
            while len(order):
                parts.append((rows, taken := order[:lacking]))
                order, lacking = order[lacking:], lacking - len(taken)
                if not lacking:
                    yield Selection(parts)
                    parts, lacking = [], batch_size
        if parts:
            yield Selection(parts)


@contextlib.contextmanager
def row_cache(schema: Schema) -> Iterator[RowCache]:
    with contextlib.closing(Scratch()) as records, contextlib.closing(Scratch()) as entries:
        yield RowCache(schema, records, entries)
