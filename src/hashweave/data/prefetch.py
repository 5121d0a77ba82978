"""Work on threads, a few tasks ahead of the one that is wanted, and the buffers that those threads fill."""

import collections
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch

_MAX_THREADS = 16
_MIN_POOLED_BYTES = 2**18  # the allocator itself keeps smaller arrays

_Result = TypeVar("_Result")


def prefetch_map(
    tasks: Iterable[Callable[[], _Result]], max_threads: int = _MAX_THREADS
) -> Iterator[_Result]:
    """Yield the tasks' results in order, computed on no more than torch's count of threads."""
    threads = min(torch.get_num_threads(), max_threads)
    if threads == 1:
        yield from (task() for task in tasks)
        return
    running: collections.deque[Future[_Result]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for task in tasks:
            running.append(pool.submit(task))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def prefetch(items: Iterator[_Result]) -> Iterator[_Result]:
    """Yield the items, of which none is None, while a thread draws the next."""
    with ThreadPoolExecutor(1) as thread:
        item = next(items, None)
        while item is not None:
            coming = thread.submit(next, items, None)
            yield item
            item = coming.result()


class BufferPool:
    """Reuses large arrays of much the same size, since threads that fault in fresh pages wait for each other.

    It holds no more than were once in use together.
    """

    def __init__(self) -> None:
        self._spare: collections.deque[np.ndarray] = collections.deque()

    def empty(self, size: int) -> np.ndarray:
        """Return bytes that come back to the pool once the array and all its views are gone."""
        if size < _MIN_POOLED_BYTES:
            return np.empty(size, np.uint8)
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = None
        if memory is None or not size <= len(memory) <= 2 * size:
            memory = np.empty(size + size // 16, np.uint8)
        # Through a memoryview, so that views have this array for their base, and not `memory`.
        lent = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(lent, _give_back, weakref.ref(self._spare), memory)
        return lent


def _give_back(pool: weakref.ref[collections.deque[np.ndarray]], memory: np.ndarray) -> None:
    # The reference is weak, or one array that outlives the reading would keep all the others' memory.
    spare = pool()
    if spare is not None:
        spare.append(memory)
