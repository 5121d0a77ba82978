"""Parsed rows in a temporary file, so that epochs can shuffle them in bounded memory."""

import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from hashweave.data.rows import Rows
from hashweave.errors import InputError

# An epoch draws pages from all over the file at random, and shuffles the rows of a window of them.
PAGE_BYTES = 2**16
WINDOW_BYTES = 2**25


def scratch_error(task: str, error: OSError) -> InputError:
    return InputError(
        f"cannot {task} in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder with more room"
    )


class RowCache:
    def __init__(self, file: IO[bytes], dtype: np.dtype) -> None:
        self._file, self._dtype = file, dtype
        self.count = self.positives = 0

    def _rows_in(self, size: int) -> int:
        return max(1, size // self._dtype.itemsize)

    def append(self, rows: Rows) -> None:
        try:
            self._file.seek(self.count * self._dtype.itemsize)
            self._file.write(rows.tobytes())
            self._file.flush()
        except OSError as error:
            raise scratch_error("cache the parsed rows", error) from error
        self.count += len(rows)
        self.positives += int(np.count_nonzero(rows["label"]))

    def rewritten(self) -> "RowCache":
        """An empty cache on the same file, to be filled with rows that this one has already given."""
        return RowCache(self._file, self._dtype)

    def _read(self, start: int, count: int) -> bytes:
        self._file.seek(start * self._dtype.itemsize)
        return self._file.read(min(count, self.count - start) * self._dtype.itemsize)

    def in_order(self, start: int = 0) -> Iterator[Rows]:
        step = self._rows_in(WINDOW_BYTES // 8)
        for first in range(start, self.count, step):
            yield np.frombuffer(self._read(first, step), self._dtype)

    def shuffled_batches(self, batch_size: int, generator: np.random.Generator) -> Iterator[Rows]:
        """Every row once. Only the last batch may be short."""
        page = self._rows_in(PAGE_BYTES)
        starts = generator.permutation(np.arange(0, self.count, page))
        left_over = b""
        for window in np.array_split(starts, max(1, -(-self.count // self._rows_in(WINDOW_BYTES)))):
            rows = np.frombuffer(
                b"".join([left_over, *(self._read(start, page) for start in window)]), self._dtype
            )
            order = generator.permutation(len(rows))
            whole = len(rows) - len(rows) % batch_size
            for first in range(0, whole, batch_size):
                yield rows.take(order[first : first + batch_size])
            left_over = rows.take(order[whole:]).tobytes()
            del rows  # before the next window is read
        if left_over:
            yield np.frombuffer(left_over, self._dtype)
