"""Divides the input among ranks: first its reading, and then its rows, evenly."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hashweave.data.cache import RowCache
from hashweave.data.rows import Rows, entry_dtype, record_dtype
from hashweave.ranks import Ranks


class Place(NamedTuple):
    """Of a chunk in the input."""

    file: int
    chunk: int


def file_owners(sizes: Sequence[int], rank_count: int) -> list[int | None]:
    """None for a file too large for one rank. All then pass through it, and parse its chunks in turns."""
    owners: list[int | None] = [None] * len(sizes)
    loads, fair_share = [0] * rank_count, sum(sizes) / rank_count
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if sizes[index] <= 1.25 * fair_share:
            owners[index] = owner = loads.index(min(loads))
            loads[owner] += sizes[index]
    return owners


class Order:
    """Where this rank's rows stand among those of all."""

    def __init__(self, counts: dict[Place, int], ranks: Ranks) -> None:
        shares = ranks.values([[*place, count] for place, count in counts.items()])
        pieces = sorted((*piece, rank) for rank, share in enumerate(shares) for piece in share)
        sizes, owners = np.array(pieces, np.int64).reshape(-1, 4).T[2:]
        self.total = int(sizes.sum())
        self._starts, self._sizes = (
            (sizes.cumsum() - sizes)[owners == ranks.rank],
            sizes[owners == ranks.rank],
        )

    def place_of(self, row: int) -> int:
        """Of one of this rank's rows, among those of all."""
        ends = self._sizes.cumsum()
        piece = np.searchsorted(ends, row, "right")
        return int(self._starts[piece] + self._sizes[piece] - (ends[piece] - row))

    def own_rows_before(self, row: int) -> int:
        return int((row - self._starts).clip(0, self._sizes).sum())


def _send(stream: Iterable[Rows], to: int, ranks: Ranks) -> None:
    for rows in stream:
        ranks.send(rows.records, to)
        ranks.send(rows.entries, to)
    ranks.send(np.empty(0), to)


def _received(like: RowCache, origin: int, ranks: Ranks) -> Iterator[Rows]:
    while len(records := ranks.receive(record_dtype(like.schema), origin)):
        yield Rows(records, ranks.receive(entry_dtype(like.schema), origin))


def even_out(cache: RowCache, ranks: Ranks) -> None:
    """Then all ranks take as many steps, whatever the files' sizes were."""
    counts = np.array(ranks.values(cache.count))
    surpluses = counts - (counts.sum() + np.arange(ranks.size)[::-1]) // ranks.size
    for giver, taker in itertools.product(np.flatnonzero(surpluses > 0), np.flatnonzero(surpluses < 0)):
        if not (count := int(min(surpluses[giver], -surpluses[taker]))):
            continue
        surpluses[[giver, taker]] += -count, count
        if ranks.rank == giver:
            _send(cache.in_order(cache.count - count), int(taker), ranks)
            cache.keep([], cache.count - count)
        elif ranks.rank == taker:
            for rows in _received(cache, int(giver), ranks):
                cache.append(rows)


class AllRows:
    """A cache's rows on all ranks, which the first reads to build the model. The others must be in `lend`."""

    def __init__(self, caches: Sequence[RowCache], index: int, ranks: Ranks) -> None:
        self._cache = caches[index]
        self._index = index
        self._ranks = ranks
        self.count, self.entry_count = ranks.sum([self._cache.count, self._cache.entry_count]).tolist()

    def in_order(self, *, size: int | None = None) -> Iterator[Rows]:
        """Must be read to its end."""
        self._ranks.value_of_the_first(self._index)
        yield from self._cache.in_order(size=size)
        for origin in range(1, self._ranks.size):
            yield from _received(self._cache, origin, self._ranks)


def lend(caches: Sequence[RowCache], ranks: Ranks) -> None:
    """Sends the first rank the rows that it reads, until it calls `release`."""
    for index in iter(ranks.value_of_the_first, None):
        _send(caches[index].in_order(), 0, ranks)


def release(ranks: Ranks) -> None:
    ranks.value_of_the_first(None)
