"""Arrays in temporary files, which threads write and read side by side."""

import array
import collections
import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from numba import types

from hashweave.data.prefetch import BufferPool
from hashweave.jit import compile_kernel

STRIPE_BYTES = 2**24
# A file takes one writer at a time. On 16 cores, 20M rows were read in 5.2 s with one, and in 2.7 s with 8.
_MAX_FILES = 8
_WAITING_WRITES = 3  # for each file

_pread = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.intp, types.int64))


@compile_kernel
def _read_spans(files: np.ndarray, stripe_bytes: int, spans: np.ndarray, address: int) -> int:
    """Return how many spans were read whole. From Python, each read would wait for the GIL anew."""
    for index in range(len(spans)):
        at, end = spans[index]
        while at < end:
            stripe, start = divmod(at, stripe_bytes)
            position = stripe // len(files) * stripe_bytes + start
            count = _pread(files[stripe % len(files)], address, min(end - at, stripe_bytes - start), position)
            if count <= 0:
                return index
            at += count
            address += count
    return len(spans)


class _Shard:
    """One of the files, with the thread that writes it."""

    def __init__(self) -> None:
        self.writer = ThreadPoolExecutor(1)
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self._seeking = threading.Lock()

    def write(self, values: np.ndarray, position: int) -> None:
        with self._seeking:
            self.file.seek(position)
            self.file.write(values.data)
            self.file.flush()

    def read(self, target: np.ndarray, position: int) -> None:
        with self._seeking:
            self.file.seek(position)
            if self.file.readinto(target.data) < len(target):
                raise OSError("the temporary file of the parsed rows has been cut short")


class SpillFile:
    """Bytes in stripes, which go to several files in turns. They can be read back after `flush`."""

    def __init__(self) -> None:
        self._shards = [_Shard() for _ in range(min(torch.get_num_threads(), _MAX_FILES))]
        self._waiting: collections.deque[Future[None]] = collections.deque()

    def _parts(self, values: np.ndarray, position: int) -> Iterator[tuple[_Shard, np.ndarray, int]]:
        """Cut bytes at the stripes' ends. Each part comes with its file, and its position in that."""
        while len(values):
            stripe, start = divmod(position, STRIPE_BYTES)
            turn, shard = divmod(stripe, len(self._shards))
            part = values[: STRIPE_BYTES - start]
            yield self._shards[shard], part, turn * STRIPE_BYTES + start
            values = values[len(part) :]
            position += len(part)

    def write(self, values: np.ndarray, position: int) -> None:
        """Start a write. The values must stay as they are."""
        for shard, part, start in self._parts(values, position):
            self._waiting.append(shard.writer.submit(shard.write, part, start))
            self.flush(leaving=_WAITING_WRITES * len(self._shards))

    def flush(self, leaving: int = 0) -> None:
        while len(self._waiting) > leaving:
            self._waiting.popleft().result()

    def read(self, spans: np.ndarray, buffers: BufferPool) -> np.ndarray:
        """Return the spans' bytes, joined. `spans` is [count, 2]: each one's start and end."""
        edges = np.append(0, np.diff(spans).cumsum())
        values = buffers.empty(int(edges[-1]))
        done = 0
        if hasattr(os, "pread"):
            files = np.array([shard.file.fileno() for shard in self._shards], np.intc)
            done = _read_spans(files, STRIPE_BYTES, spans, values.ctypes.data)
        for index in range(done, len(spans)):  # which also names the cause of a failure
            for shard, part, start in self._parts(values[edges[index] : edges[index + 1]], spans[index, 0]):
                shard.read(part, start)
        return values

    def close(self) -> None:
        for shard in self._shards:
            shard.writer.shutdown(cancel_futures=True)
            shard.file.raw.close()  # a flush could only repeat a failed write's error


class PagedArray:
    """An array in a SpillFile, which is read by pages."""

    def __init__(self, file: SpillFile, dtype: np.dtype) -> None:
        self.file = file
        self.dtype = dtype
        self.starts = array.array("q", [0])  # of the pages
        self.count = 0

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def append(self, values: np.ndarray, page_starts: np.ndarray) -> None:
        self.file.write(values.view(np.uint8), self.nbytes)
        self.starts.extend((self.count + page_starts).tolist())
        self.count += len(values)

    def spans(self, pages: np.ndarray) -> np.ndarray:
        """Return [pages, 2]: each one's start and end, in bytes."""
        edges = np.append(self.starts, self.count) * self.dtype.itemsize
        return np.stack([edges[pages], edges[pages + 1]], 1)

    def read(self, spans: np.ndarray, buffers: BufferPool) -> np.ndarray:
        # Neighbours are joined.
        breaks = np.flatnonzero(spans[1:, 0] != spans[:-1, 1])
        joined = np.stack([spans[np.append(0, breaks + 1), 0], spans[np.append(breaks, -1), 1]], 1)
        return self.file.read(joined, buffers).view(self.dtype)
