"""Hive and Spark move a column out of the files, and into the names of their folders: country=DE."""

import functools
import os
import urllib.parse
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from hashweave.data.names import NameIndex
from hashweave.data.sources.table import PendingChunk, Table, with_constants

_NULL = "__HIVE_DEFAULT_PARTITION__"


def _partition_of(path: Path) -> dict[str, str]:
    names = (name for name in Path(os.path.abspath(path)).parent.parts if "=" in name[1:])
    pairs = (map(urllib.parse.unquote, name.split("=", 1)) for name in names)
    return {key: "" if value == _NULL else value for key, value in pairs}


class _PartitionedTable(Table):
    """Lists the keys that vary between the files, and gives the others to whoever asks for them."""

    def __init__(self, file: Table, partition: dict[str, str], varying: Collection[str]) -> None:
        self._file, self.usual_mark = file, file.usual_mark
        self._constants = {key: value for key, value in partition.items() if not file.index.matches(key)}
        self._keys = NameIndex(self._constants)
        columns = [*file.columns, *(key for key in self._constants if key in varying)]
        super().__init__(file.path, file.kind, columns, file.notices)

    def find(self, name: str) -> str | None:
        return next(iter(self._keys.matches(name)), None) or self._file.find(name)

    def require(self, names: Sequence[str], hint: str = "") -> dict[str, str]:
        keys = {name: own[0] for name in names if (own := self._keys.matches(name))}
        found = keys | self._file.require([name for name in names if name not in keys], hint)
        self._set_columns(list(dict.fromkeys([*self.columns, *found.values()])))
        return found

    def locate(self, names: Sequence[str]) -> dict[str, str]:
        keys = {name: self._keys.matches(name)[0] for name in names if self._keys.matches(name)}
        return keys | self._file.locate([name for name in names if name not in keys])

    def _with_keys(
        self, read: Callable[[Mapping[str, str]], Iterator[PendingChunk]], spellings: Mapping[str, str]
    ) -> Iterator[PendingChunk]:
        constants = {name: self._constants[key] for name, key in spellings.items() if key in self._constants}
        for pending in read({name: spellings[name] for name in spellings if name not in constants}):
            yield functools.partial(with_constants, pending, constants)

    def read(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        return self._with_keys(self._file.read, spellings)

    def skim(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        return self._with_keys(self._file.skim, spellings)


def with_partitions(tables: Sequence[Table]) -> list[Table]:
    partitions = [_partition_of(table.path) for table in tables]
    varying = {key for key in set().union(*partitions) if len({own.get(key) for own in partitions}) > 1}
    return [
        _PartitionedTable(table, own, varying) if own and not table.is_sparse else table
        for table, own in zip(tables, partitions, strict=True)
    ]
