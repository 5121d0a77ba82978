"""Counts 64-bit keys exactly in bounded memory: sorted runs go to a file, and are merged by ranges."""

import itertools
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import torch
from torch import Tensor

from hashweave.schemes.hashing import mix_tensor

_SKETCH_SIZE = 2**16
KEYS_IN_A_RUN = 2**19
KEYS_ON_A_GPU = 2**24  # waiting, and as many counted. Sorting them takes up to 2 GB
_SIGN_BIT = -(2**63)  # flipped, it makes torch sort words as unsigned
_KEYS_IN_THE_CACHE = 2**15
_RANGES = 256  # the keys are hashes, so each range gets about as many
_IN_MEMORY_BYTES = 2**22  # a smaller file never reaches the disk
_TALLY = np.dtype([("key", np.uint64), ("count", np.int64)])


def tally(keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
    tallies = np.empty(len(keys), _TALLY)
    tallies["key"] = keys
    tallies["count"] = counts
    return tallies


class DeviceCounter:
    """Counts the `mix` of int64 words where they are, and gives sorted runs of tallies for `count_keys`."""

    def __init__(self, device: torch.device) -> None:
        self._keys = torch.empty(0, dtype=torch.int64, device=device)
        self._counts = self._keys
        self._waiting: list[Tensor] = []
        self._waiting_count = 0

    def add(self, words: Tensor) -> Iterator[np.ndarray]:
        if self._waiting_count + len(words) > KEYS_ON_A_GPU:
            self._count_pending()
            if len(self._keys) > KEYS_ON_A_GPU:
                yield self.emptied()
        self._waiting.append(words)
        self._waiting_count += len(words)

    def _count_pending(self) -> None:
        if not self._waiting:
            return
        words, counts = torch.cat(self._waiting).unique(return_counts=True)
        self._waiting = []
        self._waiting_count = 0
        self._keys, places = torch.cat([self._keys, mix_tensor(words) ^ _SIGN_BIT]).unique(
            return_inverse=True
        )
        self._counts = torch.zeros_like(self._keys).index_add_(0, places, torch.cat([self._counts, counts]))

    def emptied(self, min_count: int = 1) -> np.ndarray:
        self._count_pending()
        run = torch.stack([self._keys ^ _SIGN_BIT, self._counts], 1)[self._counts >= min_count].cpu()
        self._keys = self._keys.new_empty(0)
        self._counts = self._keys
        return run.numpy().reshape(-1).view(_TALLY)


def _runs(batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    buffer = np.empty(KEYS_IN_A_RUN, np.uint64)
    filled = 0
    for keys in batches:
        if keys.dtype == _TALLY:
            yield keys
            continue
        while len(keys):
            taken = min(len(keys), len(buffer) - filled)
            buffer[filled : filled + taken] = keys[:taken]
            keys = keys[taken:]
            filled = filled + taken
            if filled == len(buffer):
                yield tally(*np.unique(buffer, return_counts=True))
                filled = 0
    yield tally(*np.unique(buffer[:filled], return_counts=True))


def _merged(parts: list[np.ndarray]) -> np.ndarray:
    tallies = np.concatenate([part.view(np.uint8) for part in parts]).view(_TALLY)
    if max(map(len, parts)) == len(tallies):
        return tallies
    keys, ranks = np.unique(tallies["key"], return_inverse=True)
    return tally(keys, np.bincount(ranks, tallies["count"], len(keys)))


def _read(file: IO[bytes], start: int, end: int) -> np.ndarray:
    file.seek(start * _TALLY.itemsize)
    return np.frombuffer(file.read((end - start) * _TALLY.itemsize), _TALLY)


def scratch_file() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)


def count_keys(batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Each distinct key with its count, a range of keys at a time. A batch is keys, or a run of tallies."""
    runs = (run for run in _runs(batches) if len(run))
    first_runs = list(itertools.islice(runs, 2))
    if len(first_runs) < 2:  # there is nothing to merge
        run = first_runs[0] if first_runs else np.empty(0, _TALLY)
        yield from np.split(run, range(_KEYS_IN_THE_CACHE, len(run), _KEYS_IN_THE_CACHE))
        return
    firsts = np.arange(_RANGES, dtype=np.uint64) * np.uint64(2**64 // _RANGES)
    with scratch_file() as file:
        edges = []
        written = 0
        for run in itertools.chain((first_runs.pop() for _ in range(2)), runs):
            edges.append(written + np.append(np.searchsorted(run["key"], firsts), len(run)))
            written += file.write(run.view(np.uint8).data) // _TALLY.itemsize
        for index in range(_RANGES):
            parts = [np.empty(0, _TALLY)]
            waiting = 0
            for run_edges in edges:
                parts.append(_read(file, int(run_edges[index]), int(run_edges[index + 1])))
                waiting += len(parts[-1])
                if waiting > max(KEYS_IN_A_RUN, len(parts[0])):
                    parts = [_merged(parts)]
                    waiting = 0
            yield _merged(parts)


def estimate_distinct(batches: Iterable[np.ndarray]) -> int:
    """Count distinct uint64 hashes by the lowest of them: exactly up to 2^16, and then to about 0.4%."""
    lowest = np.empty(0, np.uint64)
    bound = np.uint64(2**64 - 1)
    for hashes in batches:
        low = hashes[hashes <= bound]
        places = np.searchsorted(lowest, low)
        new = np.unique(low[np.append(lowest, bound)[places] != low])
        lowest = np.insert(lowest, np.searchsorted(lowest, new), new)[:_SKETCH_SIZE]
        bound = lowest[-1] if len(lowest) == _SKETCH_SIZE else bound
    return round(len(lowest) * 2**64 / (int(bound) + 1))


class Ranking:
    """Holds tallies in a file, and gives back the keys of the highest counts."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._keys_by_count = Counter[int]()

    def __len__(self) -> int:
        return self._keys_by_count.total()

    def add(self, tallies: np.ndarray) -> None:
        self._file.write(tallies.view(np.uint8).data)
        counts, keys = np.unique(tallies["count"], return_counts=True)
        self._keys_by_count.update(dict(zip(counts.tolist(), keys.tolist(), strict=True)))

    def top(self, wanted: int) -> Iterator[np.ndarray]:
        """Yield the `wanted` most frequent keys. Those that tie for the last places are sampled evenly."""
        cutoff = 0
        tied = 1
        places = wanted
        for cutoff, tied in sorted(self._keys_by_count.items(), reverse=True):  # noqa: B007
            if tied >= places:
                break
            places -= tied
        places = min(places, tied) if wanted < len(self) else tied
        seen = 0
        for start in range(0, len(self), _KEYS_IN_THE_CACHE):
            tallies = _read(self._file, start, start + _KEYS_IN_THE_CACHE)
            chosen = tallies["count"] > cutoff
            ties = np.flatnonzero(tallies["count"] == cutoff)
            chosen[ties] = np.diff(np.arange(seen, seen + len(ties) + 1) * places // tied) > 0
            seen += len(ties)
            yield tallies["key"][chosen]
