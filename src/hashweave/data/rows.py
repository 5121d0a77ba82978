"""Rows as a model takes them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hashweave.data.batch import Bags, Batch, Inputs
from hashweave.data.schema import Schema
from hashweave.jit import compile_kernel
from hashweave.schemes.hashing import mix_all

BATCH_ENTRIES = 2**20


def record_dtype(schema: Schema) -> np.dtype:
    """Numbers stay in float64, which tells timestamps apart.

    One class is in `label`. Amounts, or several classes, are in `targets`, where a blank is NaN.
    """
    return np.dtype(
        [
            ("ids", np.int64, (len(schema.id_inputs),)),
            ("numbers", np.float64, (len(schema.number_inputs),)),
            ("targets", np.float64, (0 if schema.has_one_class else len(schema.targets),)),
            ("time", np.float64, (int(schema.has_time_aside),)),
            ("group", np.int64, (int(schema.group is not None),)),
            ("lengths", np.int32, (len(schema.lists) + schema.sparse,)),
            ("label", np.int32),
            ("weight", np.float32),
        ],
        align=True,
    )


def entry_dtype(schema: Schema) -> np.dtype:
    return np.dtype([("key", np.int64), *[("value", np.float32)] * schema.sparse])


def runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The indices from each start on, run after run."""
    ends = lengths.cumsum()
    return np.repeat(starts - ends + lengths, lengths) + np.arange(ends[-1] if len(ends) else 0)


def as_words(records: np.ndarray) -> np.ndarray:
    """[rows, width]. NumPy moves these without holding the GIL, which it holds for records."""
    return records.view(np.int64).reshape(len(records), records.itemsize // 8)


@compile_kernel
def _hash_words(words: np.ndarray, width: int) -> np.ndarray:
    """Hash the first `width` words of each row."""
    hashes = np.zeros(len(words), np.uint64)
    for row in range(len(words)):
        state = np.uint64(0)
        for column in range(width):
            state = (state ^ np.uint64(words[row, column])) * np.uint64(0x9E3779B97F4A7C15)
            state ^= state >> np.uint64(32)
        hashes[row] = state
    return hashes


class Rows:
    """A record for each row, and the entries of its lists. Two arrays are all that a shuffle need move."""

    def __init__(self, records: np.ndarray, entries: np.ndarray) -> None:
        self.records = records
        self.entries = entries
        self._offsets: np.ndarray | None = None
        self._tally: tuple[np.ndarray, int] | None = None

    @classmethod
    def blank(cls, schema: Schema, count: int) -> Self:
        records = np.zeros(count, record_dtype(schema))
        records["weight"] = 1
        return cls(records, np.empty(0, entry_dtype(schema)))

    def with_lists(self, keys: Sequence[np.ndarray]) -> "Rows":
        """Return these records with each list column's keys, whose `lengths` they have already."""
        lengths = self.records["lengths"]
        starts = lengths.cumsum().reshape(lengths.shape) - lengths
        entries = np.empty(lengths.sum(), self.entries.dtype)
        for index, column in enumerate(keys):
            entries["key"][runs(starts[:, index], lengths[:, index])] = column
        return Rows(self.records, entries)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        # As bytes, for speed.
        records = np.concatenate([part.records.view(np.uint8) for part in parts])
        entries = np.concatenate([part.entries.view(np.uint8) for part in parts])
        return cls(records.view(parts[0].records.dtype), entries.view(parts[0].entries.dtype))

    @staticmethod
    def sampled(stream: Iterable["Rows"], share: float) -> "Rows":
        """Return about that share of the rows, the same on every run."""
        generator = np.random.default_rng(0)
        return Rows.joined([rows[generator.random(len(rows)) < share] for rows in stream])

    def __len__(self) -> int:
        return len(self.records)

    @property
    def offsets(self) -> np.ndarray:
        """[rows + 1]: where each row's entries start."""
        if self._offsets is None:
            offsets = np.zeros(len(self) + 1, np.int64)
            if len(self.entries):
                np.cumsum(self.records["lengths"].sum(1), out=offsets[1:])
            self._offsets = offsets  # only now, as another thread may look
        return self._offsets

    def hashes(self, *, labelled: bool = False) -> np.ndarray:
        """Return a uint64 for each row. Unless `labelled`, its targets and its weight do not count."""
        records = self.records
        fields = ("ids", "numbers", "targets") if labelled else ("ids", "numbers")
        hashes = _hash_words(as_words(records), sum(records[name].shape[1] for name in fields))
        if len(self.entries):
            keys = mix_all(self.entries["key"].view(np.uint64) + np.uint64(1))
            if "value" in (self.entries.dtype.names or ()):
                keys = mix_all(keys + self.entries["value"].view(np.uint32))
            hashes += np.diff(np.append(np.uint64(0), keys.cumsum())[self.offsets])
        if labelled:
            weights = records["weight"].view(np.uint32).astype(np.uint64) << np.uint64(32)
            hashes = mix_all(hashes + weights + records["label"].view(np.uint32))
        return hashes

    def tally(self) -> tuple[np.ndarray, int]:
        """Return each class's count, and the sum of the hashes. It is kept, so the labels must be final."""
        if self._tally is None:
            self._tally = np.bincount(self.records["label"]), int(self.hashes(labelled=True).sum())
        return self._tally

    def __getitem__(self, chosen: slice | np.ndarray) -> "Rows":
        """By a slice, a mask or indices."""
        if isinstance(chosen, slice):
            start, stop, _ = chosen.indices(len(self))
            ends = self.offsets[[start, stop]] if len(self.entries) else (0, 0)
            return Rows(self.records[chosen], self.entries[slice(*ends)])
        indices = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return Rows(self.records.take(indices), self._entries_of(indices))

    def _entries_of(self, indices: np.ndarray) -> np.ndarray:
        if not len(self.entries):
            return self.entries
        starts = self.offsets[indices]
        return self.entries.take(runs(starts, self.offsets[indices + 1] - starts))

    def _by_list(self) -> tuple[np.ndarray, np.ndarray]:
        """The entries and their offsets, in the order of `Bags`."""
        lengths = self.records["lengths"].astype(np.int64)
        offsets = np.concatenate([[0], lengths.T.cumsum()])
        if lengths.shape[1] == 1:
            return self.entries, offsets
        starts = lengths.cumsum().reshape(lengths.shape) - lengths
        return self.entries.take(runs(starts.T.ravel(), lengths.T.ravel())), offsets

    def _bags(self) -> Bags | None:
        if not self.records["lengths"].shape[1]:
            return None
        entries, offsets = self._by_list()
        values = torch.from_numpy(entries["value"].copy()) if "value" in (entries.dtype.names or ()) else None
        return Bags(torch.from_numpy(entries["key"].copy()), values, torch.from_numpy(offsets))

    def as_batch(self) -> Batch:
        """On the CPU, where it shares these records."""
        width = self.records.itemsize // 8
        # NumPy gives an empty array any strides.
        words = torch.from_numpy(as_words(self.records)).as_strided((len(self), width), (width, 1))
        return Batch(self.records.dtype, words, self._bags())

    def id_columns(self) -> list[np.ndarray]:
        return [column.numpy() for column in self.as_batch().id_columns()]

    def inputs(self, device: torch.device) -> Inputs:
        return self.as_batch().map(lambda tensor: tensor.to(device)).inputs()


class Selection:
    """Rows chosen from several arrays. Copying them is left to another thread, and is done once."""

    def __init__(self, parts: Iterable[tuple[Rows, np.ndarray]]) -> None:
        self._parts = list(parts)

    def __len__(self) -> int:
        return sum(len(indices) for _, indices in self._parts)

    @classmethod
    def whole(cls, rows: Rows) -> Self:
        return cls([(rows, np.arange(len(rows)))])

    def as_batch(self, *, pinned: bool = False) -> Batch:
        layout = self._parts[0][0].records.dtype
        start = 0
        words = torch.empty(len(self), layout.itemsize // 8, dtype=torch.int64, pin_memory=pinned)
        for rows, indices in self._parts:
            target = words.numpy()[start : start + len(indices)]
            as_words(rows.records).take(indices, 0, target, "clip")  # any other mode writes to a buffer first
            start += len(indices)
        entries = np.concatenate([rows._entries_of(indices) for rows, indices in self._parts])
        batch = Batch(layout, words, Rows(words.numpy().reshape(-1).view(layout), entries)._bags())
        return batch.map(Tensor.pin_memory) if pinned else batch


class Reservoir:
    """An even sample of a stream of unknown length, the same on every run."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._generator = np.random.default_rng(0)
        self._parts: list[Rows] = []
        self._draws = np.empty(0)

    def add(self, rows: Rows) -> None:
        self._parts.append(rows)
        self._draws = np.append(self._draws, self._generator.random(len(rows)))
        if len(self._draws) > 2 * self._size:
            self.rows()

    def rows(self) -> Rows:
        kept = np.sort(np.argsort(self._draws)[: self._size])
        self._parts = [Rows.joined(self._parts)[kept]]
        self._draws = self._draws[kept]
        return self._parts[0]


def in_batches(stream: Iterable[Rows], size: int) -> Iterator[Rows]:
    """Of `size` rows, or fewer if those are long. No result depends on where a reader cut the rows."""
    held: list[Rows] = []
    count = entries = 0
    for rows in stream:
        start = 0
        while start < len(rows):
            full = int(np.searchsorted(rows.offsets, rows.offsets[start] + BATCH_ENTRIES - entries))
            part = rows[start : min(start + size - count, full)]
            held.append(part)
            start += len(part)
            count += len(part)
            entries += len(part.entries)
            if count == size or entries >= BATCH_ENTRIES:
                yield Rows.joined(held)
                held = []
                count = entries = 0
    if held:
        yield Rows.joined(held)
