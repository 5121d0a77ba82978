"""Opens a training's files, and settles their schema."""

import dataclasses
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hashweave.data.files import glimpse
from hashweave.data.inference import infer_schema
from hashweave.data.inference.flags import ColumnFlags
from hashweave.data.names import WEIGHT, NameIndex, some
from hashweave.data.reader import Reader
from hashweave.data.readers.libsvm import LibsvmTable
from hashweave.data.readers.table import Table, all_columns
from hashweave.data.schema import Schema
from hashweave.errors import InputError
from hashweave.ranks import ALONE, Ranks
from hashweave.training.watcher import Watcher


@dataclass(frozen=True)
class Source:
    files: Sequence[Path]
    valid: Sequence[Path] = ()
    columns: ColumnFlags = field(default_factory=ColumnFlags)
    skip_bad_rows: bool = False
    decimal: str | None = None
    as_released: bool = False  # the rows are to be those of a checkpoint in format 1
    learned_up_to: str | None = None  # the last rows of the earlier model's input

    @property
    def arguments(self) -> list[str]:
        """Those that a command needs to read the same rows, given their schema."""
        valid = [word for path in self.valid for word in ("--valid", str(path))]
        decimal = ["--decimal", str(self.decimal)] if self.decimal else []
        return [*map(str, self.files), *valid, *decimal, *["--skip-bad-rows"] * self.skip_bad_rows]


class Opened(NamedTuple):
    """The files' headers and schema, before their rows are read."""

    reader: Reader
    schema: Schema
    training: list[Table]
    validation: list[Table]
    glimpse: str  # of all the files
    source: Source

    @property
    def paths(self) -> list[Path]:
        return [table.path for table in (*self.training, *self.validation)]


def _identity(table: Table) -> tuple[int, int]:
    """The same through any link."""
    status = table.path.stat()
    return status.st_dev, status.st_ino


def _each_once(tables: Sequence[Table], validation: Sequence[Table], watcher: Watcher) -> list[Table]:
    """A row that stood on both sides of the split would flatter the validation figures."""
    held_out = set(map(_identity, validation))
    kept: dict[tuple[int, int], Table] = {}
    for table in tables:
        if _identity(table) in held_out:
            watcher.note(f"{table.path} is --valid, so it is not trained on")
        elif kept.setdefault(_identity(table), table) is not table:
            watcher.note(f"{table.path} is given twice, and is read once")
    if not kept:
        raise InputError(
            "--valid names all the training files. Leave it out, and a tenth of their rows validates"
        )
    return list(kept.values())


def open_source(
    source: Source, watcher: Watcher, schema: Schema | None = None, ranks: Ranks = ALONE
) -> Opened:
    """Infers a schema, unless an earlier model brings its own."""
    reader = Reader(watcher.note, skip_bad_rows=source.skip_bad_rows, decimal=source.decimal, ranks=ranks)
    names = (source.columns.label_name, ()) if schema is None else (schema.label, schema.features)
    training = reader.open(source.files, *names)
    validation = reader.open(source.valid, *names)
    if not source.as_released:
        training = _each_once(training, validation, watcher)
    glimpses = [[glimpse(table.path) for table in tables] for tables in (training, validation)]
    ranks.require_agreement("files", glimpses)
    ranks.require_agreement(
        "flags", [dataclasses.asdict(source.columns), source.skip_bad_rows, source.decimal]
    )
    if schema is None:
        schema = infer_schema(reader, training, source.columns)
    else:
        schema = source.columns.agreeing(schema, all_columns(training))
    if schema.sparse and any(isinstance(table, LibsvmTable) and table.has_weights for table in training):
        schema = dataclasses.replace(schema, weight=WEIGHT)
    watcher.note(schema.describe(most=50))
    if not schema.features:
        raise InputError(f"{training[0].path} has no column left to learn from")
    known = NameIndex(schema.roles)
    unused = [] if schema.sparse else [name for name in all_columns(training) if not known.matches(name)]
    if unused:
        watcher.note(f"left out, since the schema lacks them: {some(unused)}")
    checksum = f"{zlib.crc32(str(glimpses).encode()):08x}"
    return Opened(reader, schema, training, validation, checksum, source)
