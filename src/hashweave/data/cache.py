"""Parsed rows in temporary files, so that epochs can shuffle them in bounded memory."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from hashweave.data.prefetch import BufferPool, prefetch, prefetch_map
from hashweave.data.rows import Rows, Selection, entry_dtype, record_dtype
from hashweave.data.schema import Schema
from hashweave.data.spill import PagedArray, SpillFile
from hashweave.data.values.ids import BLANK_ID
from hashweave.errors import using_temp_files

# An epoch draws pages from all over the file at random, and shuffles the rows of a window of them.
PAGE_BYTES = 2**16
WINDOW_BYTES = 2**25
_READING_THREADS = 8
_TASK = "cache the parsed rows"


def _drop_ids(rows: Rows, share: float, generator: np.random.Generator, keeps_blanks: bool) -> Rows:
    """Replace a share of the ids with random ones, in place. In a sequence, a blank stands for no item."""
    for ids in (rows.records["ids"], rows.entries["key"]) if share else ():
        count = int(share * ids.size)
        places = tuple(generator.integers(length or 1, size=count) for length in ids.shape)
        random = generator.integers(2**63, size=count)
        ids[places] = np.where(ids[places] == BLANK_ID, BLANK_ID, random) if keeps_blanks else random
    return rows


class RowCache:
    """Its pages depend on the rows alone, and not on how they came in. So neither does a training."""

    def __init__(self, schema: Schema, records: SpillFile, entries: SpillFile) -> None:
        self.schema = schema
        self._records = PagedArray(records, record_dtype(schema))
        self._entries = PagedArray(entries, entry_dtype(schema))
        self.class_counts = np.zeros(2, np.int64)
        self.is_weighted = schema.weight is not None
        self.checksum = 0  # the sum of the rows' hashes, whatever their order

    @property
    def count(self) -> int:
        return self._records.count

    @property
    def entry_count(self) -> int:
        return self._entries.count

    @property
    def nbytes(self) -> int:
        return self._records.nbytes + self._entries.nbytes

    def resize_class_counts(self, classes: int) -> None:
        self.class_counts = np.pad(self.class_counts, (0, classes))[:classes]

    def _tally(self, rows: Rows, sign: int) -> None:
        counts, checksum = rows.tally()
        if len(counts) > len(self.class_counts):
            self.resize_class_counts(len(counts))
        self.class_counts[: len(counts)] += sign * counts
        self.checksum += sign * checksum

    def _page_starts(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Find them among these rows and their entries. A page ends with the row that has its last byte."""
        record_bytes = rows.records.itemsize
        size = rows.records.nbytes + rows.entries.nbytes
        # `arange` would hand the GIL over, on the one thread that all rows pass through.
        edges = np.fromiter(range(PAGE_BYTES - self.nbytes % PAGE_BYTES, size + 1, PAGE_BYTES), np.int64)
        if not len(rows.entries) and record_bytes <= PAGE_BYTES:  # with no pass over the rows
            return -(-edges // record_bytes), np.zeros_like(edges)
        sizes = np.arange(len(rows) + 1) * record_bytes + rows.offsets * rows.entries.itemsize
        starts = np.unique(np.searchsorted(sizes, edges))
        return starts, rows.offsets[starts]

    def append(self, rows: Rows) -> None:
        record_starts, entry_starts = self._page_starts(rows)
        with using_temp_files(_TASK):
            self._records.append(rows.records, record_starts)
            self._entries.append(rows.entries, entry_starts)
        self._tally(rows, 1)

    def _page_of(self, row: int) -> int:
        return bisect.bisect_right(self._records.starts, row) - 1

    def _read(self, pages: np.ndarray, size: int, threads: int = 1) -> Iterator[Rows]:
        """Read pages in runs of about `size` bytes, though a page of long rows is larger than others."""
        parts = [(array, array.spans(pages), BufferPool()) for array in (self._records, self._entries)]
        ends = np.cumsum(sum(np.diff(spans) for _, spans, _ in parts))
        count = -(-int(ends[-1]) // size)
        cuts = np.searchsorted(ends, np.arange(1, count) * (ends[-1] / max(count, 1))).tolist()

        def read(run: slice) -> Rows:
            return Rows(*(array.read(spans[run], buffers) for array, spans, buffers in parts))

        with using_temp_files(_TASK):
            self._records.file.flush()
            self._entries.file.flush()
        runs = (slice(start, end) for start, end in itertools.pairwise([0, *cuts, len(pages)]) if start < end)
        return prefetch_map((functools.partial(read, run) for run in runs), threads)

    def in_order(self, start: int = 0, *, size: int | None = None) -> Iterator[Rows]:
        first = self._page_of(start)
        skipped = start - self._records.starts[first]
        pages = np.arange(first, len(self._records.starts))
        for rows in self._read(pages, size or WINDOW_BYTES // 8, _READING_THREADS):
            if len(rows) > skipped:
                yield rows[skipped:]
            skipped = 0

    def class_weights(self) -> np.ndarray:
        if not self.is_weighted:
            return self.class_counts.astype(np.float64)
        total = np.zeros(len(self.class_counts))
        for rows in self.in_order():
            total += np.bincount(rows.records["label"], rows.records["weight"], len(total))
        return total

    def keep(self, stream: Iterable[Rows], start: int = 0) -> None:
        """Replace the rows from `start` on. `stream` may be drawn from `in_order(start)` as this runs."""
        kept = RowCache(self.schema, self._records.file, self._entries.file)
        page = self._page_of(start)
        for new, old in ((kept._records, self._records), (kept._entries, self._entries)):
            new.starts = old.starts[: page + 1]
            new.count = old.starts[page]
        kept.class_counts = self.class_counts.copy()
        kept.checksum = self.checksum
        kept.is_weighted = self.is_weighted
        for rows in self.in_order(kept.count):
            kept._tally(rows, -1)
        for rows in self._read(np.array([page]), WINDOW_BYTES):
            kept.append(rows[: start - kept.count])
        for rows in stream:
            kept.append(rows)
        vars(self).update(vars(kept))

    def shuffled_batches(
        self,
        batch_size: int,
        generator: np.random.Generator,
        *,
        threaded: bool = False,
        id_dropout: float = 0,
    ) -> Iterator[Selection]:
        """Yield every row once. Only the last batch may be short."""
        pages = generator.permutation(len(self._records.starts))
        read = self._read(pages, WINDOW_BYTES, _READING_THREADS if threaded else 1)
        dropped = (_drop_ids(rows, id_dropout, generator, bool(self.schema.sequences)) for rows in read)
        windows = ((rows, generator.permutation(len(rows))) for rows in dropped)
        parts = []
        lacking = batch_size
        for rows, order in prefetch(windows) if threaded else windows:
            while len(order):
                taken, order = np.split(order, [lacking])
                parts.append((rows, taken))
                lacking -= len(taken)
                if not lacking:
                    yield Selection(parts)
                    parts = []
                    lacking = batch_size
        if parts:
            yield Selection(parts)


@contextlib.contextmanager
def row_cache(schema: Schema) -> Iterator[RowCache]:
    with contextlib.closing(SpillFile()) as records, contextlib.closing(SpillFile()) as entries:
        yield RowCache(schema, records, entries)
