"""What every reader gives: a file's column names, and chunks of those columns."""

import abc
import collections
import functools
import os
import urllib.parse
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow as pa

from hashweave.data.chunks import Chunk
from hashweave.data.names import NameIndex, fold, some
from hashweave.data.values.numbers import Mark
from hashweave.errors import InputError

MAX_COLUMNS = 20_000
_FINGERPRINT_BYTES = 2**16

# Most of the work is put off, so that threads can share it.
PendingChunk = Callable[[], Chunk]


def _with_constants(pending: PendingChunk, constants: Mapping[str, str]) -> Chunk:
    chunk = pending()
    repeated = {name: pa.repeat(value, len(chunk.lines)) for name, value in constants.items()}
    chunk.columns = collections.ChainMap(repeated, chunk.columns)  # type: ignore[arg-type]  # never written to
    return chunk


class Table(abc.ABC):
    """One file's rows. A reader sets the columns, and implements `_read`."""

    usual_mark = Mark.LIKELY_POINT  # where the numbers do not tell
    is_sparse = False  # whether a row is libsvm's keys and values, and not named columns
    has_weights = False  # of such a table, as are the next two
    fields_share_indices = False
    keys_by_field = False

    def __init__(self, path: Path, kind: str, columns: Sequence[str]) -> None:
        if len(columns) > MAX_COLUMNS:
            problem = f"has {len(columns):,} columns, and the limit is {MAX_COLUMNS:,}"
            raise InputError(f"{path} {problem}. For so many features, write libsvm")
        self.path = path
        self.kind = kind
        self.notices: list[str] = []
        self.partition: dict[str, str] = {}  # the columns that its folders' names give it
        self.columns: tuple[str, ...] = ()
        self.add_columns(columns)

    @property
    def nbytes(self) -> int:
        return self.path.stat().st_size

    @property
    def identity(self) -> object:
        """A value that is the same for one file, through any link."""
        status = self.path.stat()
        return status.st_dev, status.st_ino

    def fingerprint(self) -> str:
        """Return the size and a checksum of both ends, which tell most files apart."""
        with self.path.open("rb") as file:
            head = file.read(_FINGERPRINT_BYTES)
            file.seek(max(0, self.nbytes - _FINGERPRINT_BYTES))
            return f"{self.nbytes}-{zlib.crc32(head + file.read()):08x}"

    def expect_unlabelled(self, classes: Collection[str], was_weighted: bool) -> None:  # noqa: B027
        """Prepare to give rows that need no label, for a format in which that leaves a doubt."""

    def add_columns(self, names: Iterable[str]) -> None:
        known = set(self.columns)
        self.columns += tuple(name for name in names if name not in known)
        self.index = NameIndex(self.columns)

    def find(self, name: str) -> str | None:
        """Return the file's spelling of a column's name."""
        matches = self.index.matches(name) or NameIndex(self.partition).matches(name)
        if len(matches) > 1:
            raise InputError(f"{self.path}: column {name!r} could be any of {some(matches)}")
        return matches[0] if matches else None

    def locate(self, names: Sequence[str]) -> dict[str, str]:
        """Return the spellings of those names that the file has."""
        wanted = set(names)
        pairs = ((name, self.find(name)) for name in names)
        # Of two columns that are spelled alike, one must not stand in for the other.
        return {name: key for name, key in pairs if key is not None and (key == name or key not in wanted)}

    def require(self, names: Sequence[str], hint: str = "") -> dict[str, str]:
        """Return each name's spelling in the file. Raise if one is missing."""
        found = Table.locate(self, names)
        missing = [name for name in names if name not in found]
        if missing:
            present = f"Its columns are {some(self.columns)}"
            if len(self.columns) == 1 and self.kind.startswith("text"):
                hint = "Fields must be set apart by commas, tabs, semicolons, bars, :: or Ctrl-A."
            raise InputError(f"{self.path} has no column {some(missing)}. {present}. {hint}".strip())
        if self.partition:
            self.add_columns(found.values())
        return found

    @abc.abstractmethod
    def _read(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        """Yield the columns of these spellings under their names, a few megabytes at a time."""

    def _skim(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        """As `_read`, for a sample: a format that can skip rows cheaply may leave some out."""
        return self._read(spellings)

    def read(
        self, spellings: Mapping[str, str], optional: Iterable[str] = (), *, skims: bool = False
    ) -> Iterator[PendingChunk]:
        """Yield the columns that `require` or `locate` found, and blanks for any other `optional` ones."""
        constants = {name: "" for name in optional if name not in spellings}
        constants |= {name: self.partition[key] for name, key in spellings.items() if key in self.partition}
        stored = {name: key for name, key in spellings.items() if name not in constants}
        for pending in self._skim(stored) if skims else self._read(stored):
            yield functools.partial(_with_constants, pending, constants) if constants else pending


def chunks_of(tables: Iterable[Table], names: Sequence[str]) -> Iterator[Chunk]:
    """Yield these columns of all the tables. One that a table lacks is blank there."""
    return (pending() for table in tables for pending in table.read(table.locate(names), names))


def _hive_partition(path: Path) -> dict[str, str]:
    """Return the columns that Hive and Spark have moved into the names of folders, as in country=DE."""
    partition = {}
    for folder in (Path(os.path.abspath(path)) if isinstance(path, Path) else path).parent.parts:
        if "=" in folder[1:]:
            try:
                key, value = (urllib.parse.unquote_to_bytes(half).decode() for half in folder.split("=", 1))
            except UnicodeError as error:
                raise InputError(f"{path}: cannot read the partition {folder!r}: {error}") from None
            partition[key] = "" if value == "__HIVE_DEFAULT_PARTITION__" else value
    return partition


def add_partitions(tables: Sequence[Table]) -> None:
    """Give the tables their folders' columns. Only those that vary among the files are listed unasked."""
    partitions = [{} if table.is_sparse else _hive_partition(table.path) for table in tables]
    varying = {key for key in set().union(*partitions) if len({each.get(key) for each in partitions}) > 1}
    for table, partition in zip(tables, partitions, strict=True):
        table.partition = {key: value for key, value in partition.items() if not table.index.matches(key)}
        table.add_columns(key for key in table.partition if key in varying)


def all_columns(tables: Sequence[Table], others: Sequence[str] = ()) -> list[str]:
    """Return the first file's columns, and then those that later files or `others` add."""
    spellings: dict[str, str] = {}
    for name in (*(name for table in tables for name in table.columns), *others):
        spellings.setdefault(fold(name), name)
    return list(dict.fromkeys([*tables[0].columns, *spellings.values()]))
