"""The rows by which columns are judged: the input's first, and others from all over it."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hashweave.data.chunks import Chunk
from hashweave.data.inference.texts import are_present, sample_texts
from hashweave.data.prefetch import prefetch_map
from hashweave.data.sharding import file_owners
from hashweave.data.sources.table import PendingChunk, Table, chunks_of
from hashweave.data.values.ids import hash_ids
from hashweave.data.values.text import as_text
from hashweave.distributed import Ranks
from hashweave.errors import InputError

_MOST_ROWS, _MOST_VALUES, _LEAST_ROWS = 100_000, 2_000_000, 1000
_MOST_BYTES, _MOST_ROWS_FOR_LATER_VALUES = 2**27, 10_000_000
_LEAST_ROWS_FOR_UNIQUENESS = 100  # among fewer, ids are unique by chance
_HASHES_FOR_UNIQUENESS = 200_000
# All of the first chunks are parsed, every second of as many more, every fourth of twice as many, and so on.
_FIRST_CHUNKS = 8
_MOST_SPREAD_ROWS = 20_000


class Sample(NamedTuple):
    columns: dict[str, pa.Array]  # as text, and blank in a file that lacks one
    new_columns: list[str]  # that no file's first rows have
    is_all: bool  # whether the input has no other rows


def first_rows(tables: Sequence[Table], names: Sequence[str]) -> Sample:
    """Their count does not depend on the format."""
    lacking = min(_MOST_ROWS, max(_LEAST_ROWS, _MOST_VALUES // max(1, len(names))))
    parts: list[list[pa.Array]] = []
    new_columns: list[str] = []
    fault = ""
    size = 0
    for chunk in chunks_of(tables, names):
        fault = fault or (chunk.first_fault() if chunk.faults else "")
        new_columns += chunk.new_columns
        if len(chunk.lines):
            parts.append([pa.concat_arrays([sample_texts(chunk.columns[name][:lacking])]) for name in names])
            size += sum(part.nbytes for part in parts[-1])
            lacking -= len(chunk.lines)
        if lacking <= 0 or size > _MOST_BYTES:
            break
    if not parts:
        raise InputError(fault or f"{tables[0].path} has a header but no rows")
    columns = dict(zip(names, map(pa.concat_arrays, zip(*parts, strict=True)), strict=True))
    return Sample(columns, new_columns, is_all=lacking > 0 and size <= _MOST_BYTES)


def _chosen_chunks(
    tables: Sequence[Table], names: Sequence[str], ranks: Ranks
) -> Iterator[tuple[PendingChunk, int]]:
    """Some of this rank's, with its last. Each comes with the count of chunks that it stands for."""
    owners = file_owners([table.nbytes for table in tables], ranks.size)
    pendings = (
        pending
        for table, owner in zip(tables, owners, strict=True)
        if owner in (None, ranks.rank)
        for index, pending in enumerate(table.read(table.locate(names), names, skims=True))
        if owner is not None or index % ranks.size == ranks.rank
    )
    last = None
    waiting = 0
    for count, last in enumerate(pendings):
        waiting += 1
        if waiting >= 2 ** (count // _FIRST_CHUNKS).bit_length():
            yield last, waiting
            waiting = 0
    if last is not None and waiting:
        yield last, waiting


def _parsed(pending: PendingChunk, weight: int) -> tuple[Chunk, int]:
    return pending(), weight


class _Reservoir:
    """The rows of the lowest random keys, in the input's order."""

    def __init__(self, names: Sequence[str], capacity: int, seed: int) -> None:
        self._capacity = capacity
        self._generator = np.random.default_rng(seed)
        self._bound = np.inf  # above which no key can be among them
        self._keys = np.empty(0)
        self._parts = {name: [pa.array([], pa.string())] for name in names}

    def _tighten(self, keys: np.ndarray) -> None:
        if len(keys) > self._capacity:
            self._bound = min(self._bound, np.partition(keys, self._capacity)[self._capacity])

    def _compact(self) -> None:
        is_kept = self._keys < self._bound
        self._keys = self._keys[is_kept]
        self._parts = {name: [pa.concat_arrays(parts).filter(is_kept)] for name, parts in self._parts.items()}

    def add(self, chunk: Chunk, weight: int) -> None:
        keys = self._generator.random(len(chunk.lines)) / weight
        self._tighten(np.append(self._keys, keys[keys < self._bound]))
        rows = np.flatnonzero(keys < self._bound)
        self._keys = np.append(self._keys, keys[rows])
        for name, parts in self._parts.items():
            parts.append(sample_texts(chunk.take(name, rows)))
        if len(self._keys) > 2 * self._capacity:
            self._compact()

    def columns(self, ranks: Ranks) -> dict[str, pa.Array]:
        """From the rows of all ranks."""
        self._compact()
        if ranks.size > 1:
            for name, (column,) in self._parts.items():
                self._parts[name] = [
                    pa.array(share, pa.string()) for share in ranks.all_gather_object(column.to_pylist())
                ]
            self._keys = ranks.concatenate(self._keys)
            self._bound = np.inf
            self._tighten(self._keys)
            self._compact()
        return {name: parts[0] for name, parts in self._parts.items()}


def _filled_ids(texts: pa.Array) -> np.ndarray:
    ids = hash_ids(texts)
    return ids[ids != hash_ids(pa.array([""]))]


def is_unique(texts: pa.Array) -> bool:
    """But for a few blanks. Where there are many, being blank says something."""
    ids = _filled_ids(texts)
    return len(texts) >= _LEAST_ROWS_FOR_UNIQUENESS and len(np.unique(ids)) == len(ids) >= 0.95 * len(texts)


def _lowest(ids: np.ndarray) -> np.ndarray:
    """A sample by value, which has an id's repeats if it has the id."""
    return (
        ids
        if len(ids) <= _HASHES_FOR_UNIQUENESS
        else np.partition(ids, _HASHES_FOR_UNIQUENESS)[:_HASHES_FOR_UNIQUENESS]
    )


def spread_rows(
    tables: Sequence[Table], first: Sample, unique: Sequence[str], ranks: Ranks
) -> tuple[Sample, list[str]]:
    """Rows from the whole input, and those of the columns `unique` in which still no value repeats."""
    names = list(first.columns)
    reservoir = _Reservoir(names, min(len(first.columns[names[0]]), _MOST_SPREAD_ROWS), ranks.rank)
    hashes = dict.fromkeys(unique, np.empty(0, np.int64))
    new_columns: list[str] = []
    tasks = (functools.partial(_parsed, *chosen) for chosen in _chosen_chunks(tables, names, ranks))
    for chunk, weight in prefetch_map(tasks):
        reservoir.add(chunk, weight)
        new_columns += chunk.new_columns
        for name, ids in hashes.items():
            hashes[name] = _lowest(np.append(ids, _filled_ids(as_text(chunk.columns[name])[0])))
    joined = {name: ranks.concatenate(ids) for name, ids in hashes.items()}
    new_columns = [name for share in ranks.all_gather_object(new_columns) for name in share]
    still_unique = [name for name, ids in joined.items() if len(np.unique(ids)) == len(ids)]
    return Sample(reservoir.columns(ranks), new_columns, is_all=False), still_unique


def later_values(tables: Sequence[Table], names: Sequence[str]) -> dict[str, pa.Array]:
    """Of columns that are too rare for the samples to have any."""
    if not names:
        return {}
    parts = {name: [pa.array([], pa.string())] for name in names}
    rows = 0
    for chunk in chunks_of((table for table in tables if table.locate(names)), names):
        short = [name for name in names if sum(map(len, parts[name])) < _LEAST_ROWS]
        for name in short:
            texts = sample_texts(chunk.columns[name])
            parts[name].append(texts.filter(are_present(texts)))
        rows += len(chunk.lines)
        if not short or rows > _MOST_ROWS_FOR_LATER_VALUES:
            break
    found = {name: pa.concat_arrays(parts[name])[:_LEAST_ROWS] for name in names}
    return {name: texts for name, texts in found.items() if len(texts)}
