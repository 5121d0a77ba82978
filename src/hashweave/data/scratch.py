"""Bytes on disk that threads write and read side by side.

A file takes one writer at a time, which is slower than many cores parse. So stripes go to files in turns.
"""

import collections
import os
import tempfile
import threading
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from numba import types

from hashweave.backends.cpu.jit import compile_kernel
from hashweave.data.buffers import Buffers
from hashweave.data.checksum import Piece, joined_crc

STRIPE_BYTES = 2**24
_MOST_FILES = 8
_FEW_SPANS = 16
_WAITING_WRITES = 3  # for each file


_pread = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.intp, types.int64))


@compile_kernel
def _read_spans(files: np.ndarray, stripe_bytes: int, spans: np.ndarray, address: int) -> int:
    """Returns how many it has read whole. From Python, each read would wait for the GIL anew."""
    for index in range(len(spans)):
        at, end = spans[index]
        while at < end:
            stripe, start = divmod(at, stripe_bytes)
            position = stripe // len(files) * stripe_bytes + start
            count = _pread(files[stripe % len(files)], address, min(end - at, stripe_bytes - start), position)
            if count <= 0:
                return index
            at, address = at + count, address + count
    return len(spans)


class _File:
    def __init__(self) -> None:
        self.writer = ThreadPoolExecutor(1)
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.descriptor, self._seeking = self._file.fileno(), threading.Lock()

    def _write_some(self, values: np.ndarray, position: int) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self.descriptor, values.data, position)
        with self._seeking:
            self._file.seek(position)
            return self._file.write(values.data)

    def write(self, values: np.ndarray, position: int) -> None:
        while len(values):
            count = self._write_some(values, position)
            values, position = values[count:], position + count

    def _read_some(self, target: np.ndarray, position: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [target.data], position)
        with self._seeking:
            self._file.seek(position)
            return self._file.readinto(target.data) or 0

    def read(self, target: np.ndarray, position: int) -> None:
        while (count := self._read_some(target, position)) < len(target):
            if not count:
                raise OSError("the temporary file of the parsed rows has been cut short")
            target, position = target[count:], position + count

    def close(self) -> None:
        self.writer.shutdown(cancel_futures=True)
        self._file.close()


class Scratch:
    """Arrays are of bytes. One that is written must stay as it is, and can be read back after `flush`."""

    def __init__(self) -> None:
        self._width = min(torch.get_num_threads(), _MOST_FILES)
        self._files: list[_File] = []
        self._waiting: collections.deque[Future[None]] = collections.deque()
        self._sums: dict[int, Piece] = {}  # of each stripe's start, while it was written in order

    def _parts(self, values: np.ndarray, position: int) -> Iterator[tuple[np.ndarray, int, int]]:
        """Each with its stripe, and its start in that."""
        while len(values):
            stripe, start = divmod(position, STRIPE_BYTES)
            yield (part := values[: STRIPE_BYTES - start]), stripe, start
            values, position = values[len(part) :], position + len(part)

    def _place(self, stripe: int, start: int) -> tuple[_File, int]:
        return self._files[stripe % self._width], stripe // self._width * STRIPE_BYTES + start

    def _write_part(self, part: np.ndarray, stripe: int, start: int) -> None:
        file, position = self._place(stripe, start)
        file.write(part, position)
        crc, count = self._sums.pop(stripe, (0, 0))
        if start in (0, count):
            self._sums[stripe] = zlib.crc32(part.data, crc if start else 0), start + len(part)

    def write(self, values: np.ndarray, position: int) -> None:
        for part, stripe, start in self._parts(values, position):
            while len(self._files) <= stripe % self._width:
                self._files.append(_File())
            if self._width == 1:
                self._write_part(part, stripe, start)
                continue
            self._waiting.append(
                self._place(stripe, 0)[0].writer.submit(self._write_part, part, stripe, start)
            )
            self.flush(leaving=_WAITING_WRITES * self._width)

    def flush(self, leaving: int = 0) -> None:
        while len(self._waiting) > leaving:
            self._waiting.popleft().result()

    def read(self, target: np.ndarray, position: int) -> None:
        for part, stripe, start in self._parts(target, position):
            file, place = self._place(stripe, start)
            file.read(part, place)

    def read_spans(self, spans: np.ndarray, buffers: Buffers) -> np.ndarray:
        """Joined. `spans` is [count, 2]: each one's start and end."""
        edges = np.append(0, np.diff(spans).cumsum())
        values, done = buffers.empty(int(edges[-1])), 0
        if len(spans) > _FEW_SPANS and hasattr(os, "pread"):
            files = np.full(self._width, -1, np.intc)
            files[: len(self._files)] = [file.descriptor for file in self._files]
            done = _read_spans(files, STRIPE_BYTES, spans, values.ctypes.data)
        for index in range(done, len(spans)):  # which also names the cause of a failure
            self.read(values[edges[index] : edges[index + 1]], int(spans[index, 0]))
        return values

    def _sum_of(self, stripe: int, count: int) -> Piece:
        if (known := self._sums.get(stripe)) is not None and known[1] == count:
            return known
        self.read(values := np.empty(count, np.uint8), stripe * STRIPE_BYTES)
        return zlib.crc32(values.data), count

    def crc(self, size: int) -> int:
        """Of the first `size` bytes."""
        starts = enumerate(range(0, size, STRIPE_BYTES))
        return joined_crc(self._sum_of(stripe, min(STRIPE_BYTES, size - start)) for stripe, start in starts)

    def close(self) -> None:
        for file in self._files:
            file.close()
