"""From files to cached training and validation rows."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hashweave.data.cache import RowCache
from hashweave.data.layout import DEFAULT_LABEL, detect_layout
from hashweave.data.rows import Rows, read_rows, row_dtype
from hashweave.data.schema import Schema, infer_schema
from hashweave.data.split import MOST_VALIDATION_ROWS, hold_out
from hashweave.training.loop import Watcher
from hashweave.training.metrics import require_both_classes


@dataclass(frozen=True)
class Source:
    files: Sequence[Path]
    valid: Sequence[Path] = ()
    label: str = DEFAULT_LABEL
    numeric: Sequence[str] = ()
    categorical: Sequence[str] = ()
    drop: Sequence[str] = ()


class Data(NamedTuple):
    schema: Schema
    training: RowCache
    validation: RowCache


def _first_rows(stream: Iterable[Rows], most: int, watcher: Watcher) -> Iterator[Rows]:
    left = most
    for rows in stream:
        yield rows[:left]
        left -= len(rows)
        if left < 0:
            watcher.note(f"validating on the first {most:,} rows of --valid alone")
            return


def _fill(source: Source, schema: Schema, training: RowCache, validation: RowCache, watcher: Watcher) -> None:
    streams = [(training, read_rows(source.files, schema))]
    if source.valid:
        streams.insert(
            0, (validation, _first_rows(read_rows(source.valid, schema), MOST_VALIDATION_ROWS, watcher))
        )
    watcher.start_stage("reading", None)
    for cache, stream in streams:
        for rows in stream:
            cache.append(rows)
            watcher.advance(len(rows))
    require_both_classes("training rows", training.positives, training.count)
    origin = "from --valid" if source.valid else hold_out(training, validation)
    require_both_classes(
        "validation rows",
        validation.positives,
        validation.count,
        "Give more rows, or name others with --valid.",
    )
    watcher.note(f"{training.count:,} training rows; {validation.count:,} validation rows, {origin}")


@contextlib.contextmanager
def cached(source: Source, watcher: Watcher) -> Iterator[Data]:
    layouts = [detect_layout(path) for path in source.files]
    schema = infer_schema(layouts[0], source.label, source.numeric, source.categorical, source.drop)
    watcher.note(f"numbers: {', '.join(schema.numeric) or 'none'}\nids: {', '.join(schema.categorical)}")
    if unused := set(itertools.chain(*(layout.columns for layout in layouts))) - set(layouts[0].columns):
        watcher.note(f"left out, since {source.files[0]} lacks them: {', '.join(sorted(unused))}")

    with tempfile.TemporaryFile() as training_file, tempfile.TemporaryFile() as validation_file:
        training, validation = (
            RowCache(file, row_dtype(schema)) for file in (training_file, validation_file)
        )
        _fill(source, schema, training, validation, watcher)
        yield Data(schema, training, validation)
