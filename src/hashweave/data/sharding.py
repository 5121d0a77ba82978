"""Divides the input among ranks: first its reading, and then its rows, evenly."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hashweave.data.cache import RowCache
from hashweave.data.rows import Rows
from hashweave.distributed import Ranks

_MAX_SAMPLE_BYTES = 2**26


class Place(NamedTuple):
    """Where a chunk stands in the input."""

    file: int
    chunk: int


def file_owners(sizes: Sequence[int], rank_count: int) -> list[int | None]:
    """Give each file to a rank. None is for one that is too large: all then parse its chunks in turns."""
    owners: list[int | None] = [None] * len(sizes)
    loads = [0] * rank_count
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if sizes[index] <= 1.25 * sum(sizes) / rank_count:
            owner = loads.index(min(loads))
            owners[index] = owner
            loads[owner] += sizes[index]
    return owners


class InputOrder:
    """Where this rank's rows stand among those of all. A *run* is neighbouring rows that one rank has."""

    def __init__(self, counts: dict[Place, int], ranks: Ranks) -> None:
        shares = enumerate(ranks.all_gather_object(counts))
        chunks = sorted((place, rank, count) for rank, share in shares for place, count in share.items())
        grouped = itertools.groupby(chunks, lambda chunk: chunk[1])
        runs = [(rank, sum(count for _, _, count in run)) for rank, run in grouped]
        owners, sizes = np.array(runs, np.int64).reshape(-1, 2).T
        self.ranks = ranks
        self.total = int(sizes.sum())
        self._run_count = len(runs)
        self._runs = np.flatnonzero(owners == ranks.rank)
        self._sizes = sizes[self._runs]
        self._starts = sizes.cumsum()[self._runs] - self._sizes

    def position_of(self, row: int) -> int:
        """Return the position of one of this rank's rows among those of all."""
        ends = self._sizes.cumsum()
        run = np.searchsorted(ends, row, "right")
        return int(self._starts[run] + self._sizes[run] - (ends[run] - row))

    def local_rows_before(self, position: int) -> int:
        return int((position - self._starts).clip(0, self._sizes).sum())

    def _by_run(self, cache: RowCache) -> Iterator[tuple[int, Rows]]:
        ends = self._sizes.cumsum()
        passed = 0
        for rows in cache.in_order():
            while len(rows):
                run = np.searchsorted(ends, passed, "right")
                part = rows[: ends[run] - passed]
                yield self._runs[run], part
                rows = rows[len(part) :]
                passed += len(part)

    def enumerate_groups(
        self, cache: RowCache, groups_of: Callable[[Rows], np.ndarray], group_count: int
    ) -> Iterator[tuple[Rows, np.ndarray]]:
        """Yield the rows, with each one's count of earlier rows in its group, on any rank."""
        seen = np.zeros((self._run_count, group_count), np.int64)
        if self.ranks.size > 1:
            for run, rows in self._by_run(cache):
                seen[run] += np.bincount(groups_of(rows), minlength=group_count)
            seen = self.ranks.sum(seen)
            seen = seen.cumsum(0) - seen
        for run, rows in self._by_run(cache):
            groups = groups_of(rows)
            order = np.argsort(groups, kind="stable")
            counts = np.bincount(groups, minlength=group_count)
            numbers = np.empty(len(rows), np.int64)
            numbers[order] = np.arange(len(rows)) + (seen[run] + counts - counts.cumsum())[groups[order]]
            seen[run] += counts
            yield rows, numbers


def _send(stream: Iterable[Rows], to: int, ranks: Ranks) -> None:
    for rows in itertools.chain(stream, [None]):
        ranks.send(rows, to)


def _received(origin: int, ranks: Ranks) -> Iterator[Rows]:
    return iter(lambda: ranks.receive(origin), None)


def even_out(cache: RowCache, ranks: Ranks) -> None:
    """Move rows between the ranks, so that all take as many steps, whatever the files' sizes were."""
    counts = np.array(ranks.all_gather_object(cache.count))
    surpluses = counts - (counts.sum() + np.arange(ranks.size)[::-1]) // ranks.size
    for giver, taker in itertools.product(np.flatnonzero(surpluses > 0), np.flatnonzero(surpluses < 0)):
        count = int(min(surpluses[giver], -surpluses[taker]))
        surpluses[[giver, taker]] += -count, count
        if count and ranks.rank == giver:
            _send(cache.in_order(cache.count - count), int(taker), ranks)
            cache.keep([], cache.count - count)
        elif count and ranks.rank == taker:
            for rows in _received(int(giver), ranks):
                cache.append(rows)


class GatheredRows:
    """The rows of some caches on all ranks, as the first reads them. The others must be in `serve_rows`."""

    def __init__(self, caches: Sequence[RowCache], chosen: Sequence[int], ranks: Ranks) -> None:
        self._caches = {index: caches[index] for index in chosen}
        self._ranks = ranks
        counts = [[cache.count, cache.entry_count, cache.nbytes] for cache in self._caches.values()]
        self.count, self.entry_count, self._nbytes = ranks.sum(counts).sum(0).tolist()

    def in_order(self, *, size: int | None = None) -> Iterator[Rows]:
        """Yield all rows. The result must be read to its end."""
        for index, cache in self._caches.items():
            self._ranks.broadcast_object(index)
            yield from cache.in_order(size=size)
            for origin in range(1, self._ranks.size):
                yield from _received(origin, self._ranks)

    def sample(self, count: int) -> Rows:
        """Return about so many rows, or fewer if they are long. They are the same on every run."""
        return Rows.sampled(self.in_order(), min(count / self.count, _MAX_SAMPLE_BYTES / self._nbytes))


def serve_rows(caches: Sequence[RowCache], ranks: Ranks) -> None:
    """Send the first rank the rows that it reads, until it broadcasts None."""
    for index in iter(ranks.broadcast_object, None):
        _send(caches[index].in_order(), 0, ranks)
