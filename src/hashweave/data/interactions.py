"""A log of who had which item, as each user's history. The ids' spellings are kept beside their hashes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.chunks import Chunk, Column
from hashweave.data.dataset import Dataset
from hashweave.data.rows import Rows, runs
from hashweave.data.schema import Schema
from hashweave.data.targets import Targets, times_of
from hashweave.data.values.ids import BLANK_ID, id_texts
from hashweave.data.values.numbers import Mark
from hashweave.data.values.text import is_binary
from hashweave.errors import InputError
from hashweave.schemes.hashing import mix_all


class Names(NamedTuple):
    """Distinct ids, each as it was first written."""

    keys: np.ndarray
    texts: pa.Array  # as bytes
    kind: str  # of the column that held them: "text", "integer" or "binary"

    def take(self, places: np.ndarray) -> "Names":
        return Names(self.keys[places], self.texts.take(places), self.kind)

    def of(self, keys: np.ndarray) -> "Names":
        """Return these, all of which it must have."""
        order = np.argsort(self.keys)
        return self.take(order[np.searchsorted(self.keys[order], keys)])

    def then(self, later: "Names") -> "Names":
        """Return the distinct ids of both."""
        kinds = {names.kind for names in (self, later) if len(names.keys)}
        texts = pa.concat_arrays([self.texts, later.texts])
        joined = Names(np.append(self.keys, later.keys), texts, kinds.pop() if len(kinds) == 1 else "text")
        return joined.take(np.sort(np.unique(joined.keys, return_index=True)[1]))


NO_NAMES = Names(np.empty(0, np.int64), pa.array([], pa.large_binary()), "text")


def typed_ids(texts: pa.Array, kind: str) -> pa.Array:
    """Return ids as that kind, if that changes none of them, or else as text."""
    with contextlib.suppress(pa.ArrowInvalid):
        texts = texts if kind == "binary" else texts.cast(pa.large_string())
    for integers in (pa.int64(), pa.uint64()) if kind == "integer" else ():
        with contextlib.suppress(pa.ArrowInvalid):
            numbers = texts.cast(integers)
            if not pc.equal(numbers.cast(texts.type), texts).false_count:
                return numbers
    return texts


def _kind(column: Column) -> str:
    if isinstance(column, list):
        return "integer" if all(isinstance(value, int | float | np.number) for value in column) else "text"
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return "integer"
    return "binary" if is_binary(column) else "text"


def _names_in(chunk: Chunk, name: str, keys: np.ndarray) -> Names:
    firsts = np.sort(np.unique(keys, return_index=True)[1])
    firsts = firsts[keys[firsts] != BLANK_ID]
    column = chunk.take(name, firsts)
    return Names(keys[firsts], id_texts(column)[0].view(pa.binary()).cast(pa.large_binary()), _kind(column))


class _Reader(Targets):
    """Reads the times, refuses blanks, and gathers the spellings of each column of ids."""

    def __init__(self, schema: Schema, may_lack_items: bool) -> None:
        super().__init__(schema, [])
        self.columns = [] if schema.time is None else [schema.time]
        self._may_lack_items = may_lack_items
        self._parts: list[list[Names]] = [[] for _ in schema.categorical]

    def fill(self, chunk: Chunk, records: np.ndarray, mark: Mark) -> Any:
        names = self._schema.categorical
        are_blank = records["ids"].T == BLANK_ID
        problem = "but an interaction needs a user and an item"
        if len(names) > 1:
            chunk.reject(names[0], are_blank[0], problem)
        if not self._may_lack_items:
            chunk.reject(names[-1], are_blank[-1], problem)
        for name in self.columns:
            records["time"][:, 0] = times_of(chunk, self._schema, mark)
            chunk.reject(name, np.isnan(records["time"][:, 0]) & ~are_blank[-1], "but each item needs a time")
        return [_names_in(chunk, name, keys) for name, keys in zip(names, records["ids"].T, strict=True)]

    def finish(self, chunk: Chunk, records: np.ndarray, new: Any) -> None:
        for index, names in enumerate(new):
            parts = self._parts[index]
            parts.append(names)
            # Merging parts of like sizes keeps the work near linear, and the memory near the distinct ids'.
            while len(parts) > 1 and 2 * len(parts[-1].keys) >= len(parts[-2].keys):
                parts[-2:] = [parts[-2].then(parts[-1])]

    def names(self, column: int) -> Names:
        return functools.reduce(Names.then, self._parts[column], NO_NAMES)


def _read(
    dataset: Dataset, schema: Schema, may_lack_items: bool, on_rows: Callable[[int], None]
) -> tuple[np.ndarray, _Reader]:
    reader = _Reader(schema, may_lack_items)
    parts = [Rows.blank(schema, 0)]
    for _, rows in dataset.chunks(schema, reader):
        parts.append(Rows(rows.records.copy(), rows.entries))
        on_rows(len(rows))
    dataset.finish()
    return Rows.joined(parts).records, reader


def read_items(dataset: Dataset, schema: Schema) -> Names:
    """Read the column of items alone, and return the distinct ones in their order."""
    for table in dataset.tables:
        if table.is_sparse or (not table.find(schema.categorical[1]) and table.columns):
            raise InputError(
                f"{table.path} needs a column of items, under the name {schema.categorical[1]!r}"
            )
    records, reader = _read(dataset, Schema("", (), schema.categorical[1:]), True, lambda _: None)
    names = reader.names(0)
    return names.take(np.flatnonzero(np.isin(names.keys, records["ids"])))  # and none of a skipped row


@dataclasses.dataclass(frozen=True)
class Histories:
    """Lists of items, one after another."""

    keys: np.ndarray
    lengths: np.ndarray

    @classmethod
    def empty(cls, count: int) -> Self:
        return cls(np.empty(0, np.int64), np.zeros(count, np.int64))

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def owners(self) -> np.ndarray:
        """Each item's list."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    @property
    def places(self) -> np.ndarray:
        """Each item's place in its list, from 0."""
        return np.arange(len(self.keys)) - np.repeat(self.starts, self.lengths)

    def pairs(self) -> np.ndarray:
        """Return a hash of each item with its list."""
        return mix_all(self.keys.view(np.uint64)) + self.owners.astype(np.uint64)

    def where(self, is_kept: np.ndarray) -> Self:
        return type(self)(self.keys[is_kept], np.bincount(self.owners[is_kept], minlength=len(self)))

    def are_first(self) -> np.ndarray:
        """Tell which items have not stood earlier in their list."""
        is_first = np.zeros(len(self.keys), bool)
        is_first[np.unique(self.pairs(), return_index=True)[1]] = True
        return is_first

    def distinct(self) -> Self:
        return self.where(self.are_first())

    def without(self, others: "Histories") -> Self:
        """Return each list's distinct items, but for those of the same list among the others."""
        return self.where(self.are_first() & ~np.isin(self.pairs(), others.pairs()))

    def take(self, lists: np.ndarray) -> Self:
        """Return these lists. -1 stands for an empty one."""
        lengths = np.append(self.lengths, 0)[lists]
        return type(self)(self.keys[runs(np.append(self.starts, 0)[lists], lengths)], lengths)

    def pieces(self, size: int) -> Iterator[Self]:
        """Yield so many lists at a time."""
        ends = np.append(0, self.lengths.cumsum())
        for start in range(0, len(self), size):
            stop = min(start + size, len(self))
            yield type(self)(self.keys[ends[start] : ends[stop]], self.lengths[start:stop])


class Interactions(NamedTuple):
    users: Names  # in the order in which they first appear
    histories: Histories  # one for each user, with the latest item last
    items: Names
    times: np.ndarray  # of the histories' items, or none

    def histories_of(self, users: np.ndarray) -> Histories:
        """Return those of other users, by their keys. One who is not here has an empty one."""
        order = np.argsort(self.users.keys)
        places = np.append(order, -1)[np.searchsorted(self.users.keys[order], users)]
        return self.histories.take(np.where(np.append(self.users.keys, 0)[places] == users, places, -1))


def read_interactions(
    dataset: Dataset,
    schema: Schema,
    *,
    may_lack_items: bool = False,
    on_rows: Callable[[int], None] = lambda _: None,
) -> Interactions:
    """Read all rows. Items of one time, or without times, keep the input's order.

    With `may_lack_items`, a row with a blank item only names a user.
    """
    records, reader = _read(dataset, schema, may_lack_items, on_rows)
    users, items = records["ids"].T
    keys, firsts, numbers = np.unique(users, return_index=True, return_inverse=True)
    by_appearance = np.argsort(firsts)
    numbers = np.argsort(by_appearance)[numbers]
    order = np.lexsort((*records["time"].T, numbers))
    histories = Histories(items[order], np.bincount(numbers, minlength=len(keys)))
    is_item = histories.keys != BLANK_ID
    times = records["time"][order[is_item]].ravel()
    return Interactions(
        reader.names(0).of(keys[by_appearance]), histories.where(is_item), reader.names(1), times
    )
