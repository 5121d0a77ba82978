"""What every reader gives: a file's column names, and chunks of those columns."""

import abc
import collections
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow as pa

from hashweave.data.chunks import Chunk
from hashweave.data.files import file_fingerprint
from hashweave.data.names import NameIndex, fold, some
from hashweave.data.values.numbers import Mark
from hashweave.errors import InputError

MAX_COLUMNS = 20_000

# Most of the work is put off, so that threads can share it.
PendingChunk = Callable[[], Chunk]


def with_constants(pending: PendingChunk, constants: Mapping[str, str]) -> Chunk:
    chunk = pending()
    repeated = {name: pa.repeat(value, len(chunk.lines)) for name, value in constants.items()}
    chunk.columns = collections.ChainMap(repeated, chunk.columns)  # type: ignore[arg-type]  # never written to
    return chunk


def with_blanks(pendings: Iterator[PendingChunk], names: Sequence[str]) -> Iterator[PendingChunk]:
    """For columns that the file lacks."""
    blanks = dict.fromkeys(names, "")
    return (functools.partial(with_constants, pending, blanks) for pending in pendings) if names else pendings


class Table(abc.ABC):
    usual_mark = Mark.LIKELY_POINT  # where the numbers do not tell
    is_sparse = False  # whether a row is libsvm's keys and values, and not named columns
    has_weights = False  # of such a table, as are the next two
    fields_share_indices = False
    keys_by_field = False

    def __init__(self, path: Path, kind: str, columns: Sequence[str], notices: Sequence[str] = ()) -> None:
        if len(columns) > MAX_COLUMNS:
            raise InputError(
                f"{path} has {len(columns):,} columns, and the limit is {MAX_COLUMNS:,}. "
                "For so many features, write libsvm"
            )
        self.path, self.kind, self.notices = path, kind, notices
        self._set_columns(columns)

    @property
    def nbytes(self) -> int:
        return self.path.stat().st_size

    @property
    def identity(self) -> object:
        """The same for one file, through any link."""
        status = self.path.stat()
        return status.st_dev, status.st_ino

    def fingerprint(self) -> str:
        return file_fingerprint(self.path)

    def expect_unlabelled(self, classes: Collection[str], was_weighted: bool) -> None:  # noqa: B027
        """Prepare to give rows that need no label, for a format in which that leaves a doubt."""

    def _set_columns(self, columns: Sequence[str]) -> None:
        self.columns, self.index = tuple(columns), NameIndex(columns)

    def find(self, name: str) -> str | None:
        """The file's own spelling of a column's name."""
        matches = self.index.matches(name)
        if len(matches) > 1:
            raise InputError(f"{self.path}: column {name!r} could be any of {some(matches)}")
        return matches[0] if matches else None

    def locate(self, names: Sequence[str]) -> dict[str, str]:
        """The spellings of those names that the file has."""
        found = {name: self.find(name) for name in names}
        # Of two columns that are spelled alike, one must not stand in for the other.
        return {
            name: spelling
            for name, spelling in found.items()
            if spelling is not None and (spelling == name or spelling not in found)
        }

    def require(self, names: Sequence[str], hint: str = "") -> dict[str, str]:
        """Each name's spelling in the file."""
        found = Table.locate(self, names)
        missing = [name for name in names if name not in found]
        if missing:
            present = f"Its columns are {some(self.columns)}"
            if len(self.columns) == 1 and self.kind.startswith("text"):
                hint = "Fields must be set apart by commas, tabs, semicolons, bars, :: or Ctrl-A."
            raise InputError(f"{self.path} has no column {some(missing)}. {present}. {hint}".strip())
        return found

    @abc.abstractmethod
    def read(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        """The columns that `require` found, a few megabytes of the file at a time."""

    def skim(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        """As `read`, for a sample: a format that is slow to parse may leave rows out."""
        return self.read(spellings)


def all_columns(tables: Sequence[Table], others: Sequence[str] = ()) -> list[str]:
    """The first file's, and then those that later files or `others` add, each in its first spelling."""
    columns = list(tables[0].columns)
    known = set(map(fold, columns))
    for name in (*(name for table in tables[1:] for name in table.columns), *others):
        if fold(name) not in known:
            known.add(fold(name))
            columns.append(name)
    return columns
