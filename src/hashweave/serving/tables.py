"""Results as tables, with a row for every row of the input, and the formats in which those are written."""

import bz2
import collections
import functools
import gzip
import itertools
import json
import logging
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hashweave.data.kept import IS_JSON, KeptColumns, as_json, as_written
from hashweave.data.names import repeated
from hashweave.errors import InputError, setting
from hashweave.tasks.base import RowTask
from hashweave.terminal import printable

logger = logging.getLogger(__name__)

_KINDS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
# Each of these formats may be several streams in a row.
_COMPRESSIONS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": functools.partial(gzip.compress, compresslevel=6, mtime=0),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": functools.partial(pa.compress, codec="zstd", asbytes=True),
}
_FOREIGN = r"\.(xlsx?|ods|json|np[yz]|feather|arrow|orc|avro|pkl|pickle|pt|h5|db|sqlite|zip|tar|7z|lz4)"
_FORMULA = r"[\s\"]*[-+=@]"  # as a spreadsheet takes the start of a cell
# Ids such as -x3F, +4712 and @name must come back as they were, so only what would compute is marked.
_COMPUTES = r"(?s)^[\s\"]*(=|[-+@].*[(|!]|[-+][0-9.]+[-+*/^][-+*/^0-9.]+$)"
_ROWS_IN_A_GROUP = 2**17


class Format(NamedTuple):
    kind: str = ""  # blank for plain text
    compress: Callable[[bytes], bytes] | None = None

    @classmethod
    def of(cls, out: Path | None) -> "Format":
        """Return what a file's suffix names."""
        name = Path(out.name.lower() if out else "")
        compression = _COMPRESSIONS.get(name.suffix)
        suffix = Path(name.stem).suffix if compression else name.suffix
        if re.fullmatch(_FOREIGN, suffix) or (compression and _KINDS.get(suffix) == "parquet"):
            written = ".csv, .tsv, .jsonl or .txt, each also with .gz, .bz2, .xz or .zst, or in .parquet"
            raise InputError(f"cannot write {out} in the format that its name says. It may end in {written}")
        return cls(_KINDS.get(suffix, ""), compression)


def _as_cell(name: str, is_csv: bool) -> str:
    """Return a name as one line that stays text, in a terminal or in a spreadsheet."""
    text = printable(" ".join(name.splitlines()))
    if re.match(_FORMULA, text) and not re.fullmatch(r"-[0-9]+", text):
        text = f"'{text}"
    if re.search(r'[,;"]' if is_csv else f"[,;]{_FORMULA}", text):
        # Where the other mark is the delimiter, quotes do not hold a cell together.
        text = re.sub(f"([,;])(?={_FORMULA})", r"\1'", text)
        text = '"{}"'.format(text.replace('"', '""')) if is_csv else text
    return text


def _column_names(task: RowTask, labels: bool) -> list[str]:
    schema = task.schema
    word = "prediction" if labels or schema.loss else "probability"
    parts = schema.targets if labels else schema.class_names if schema.has_one_class else task.output_names
    return [word] if task.outputs == 1 or len(parts) == 1 else [f"{word}_{part}" for part in parts]


def _likeliest(probabilities: np.ndarray, task: RowTask) -> list[pa.Array]:
    parts = np.split(probabilities, np.cumsum(task.schema.output_counts)[:-1], 1)
    columns = []
    for head, part in zip(task.schema.heads, parts, strict=True):
        best = part[:, 0] > 0.5 if head.class_count == 2 else part.argmax(1)
        indices = pa.array(best.astype(np.int32), mask=np.isnan(part[:, 0]))
        columns.append(pa.DictionaryArray.from_arrays(indices, pa.array(head.class_names)))
    return columns


def _with_gaps(
    batches: Iterable[np.ndarray], width: int, gaps: collections.deque[int]
) -> Iterator[np.ndarray]:
    done = 0
    for batch in batches:
        places = []
        while gaps and gaps[0] < done + len(batch):
            places.append(gaps.popleft() - done)
        yield np.insert(batch.reshape(-1, width), places, np.nan, 0)
        done += len(batch)
    yield np.full((len(gaps), width), np.nan)


def prediction_tables(
    batches: Iterable[np.ndarray],
    task: RowTask,
    gaps: collections.deque[int],
    kept: KeptColumns | None,
    *,
    labels: bool,
) -> Iterator[pa.Table]:
    """Yield at least one table. `gaps` records the dataset's skipped rows, each of which gets NaN or null."""
    names = [*(kept.names if kept else ()), *_column_names(task, labels)]
    if repeated(names):
        raise InputError(
            f"{setting('keep')} cannot pass {repeated(names)} on, which is the result's own name"
        )
    for predictions in _with_gaps(batches, task.outputs, gaps):
        results = _likeliest(predictions, task) if labels else list(predictions.T)
        table = pa.table(results, names[-len(results) :])
        if kept:
            passed = kept.pop(len(table))
            table = pa.table(
                [*passed.columns, *table.columns], schema=pa.schema([*passed.schema, *table.schema])
            )
        yield table


class Writer:
    """Writes tables that have the same columns, one below another.

    In text, the last `results` columns are predictions of so many `digits`, and the others stay as they are.
    """

    def __init__(self, form: Format, *, has_header: bool = True, results: int = 0, digits: int = 9) -> None:
        self._form = form
        self._has_header = has_header
        self._results = results
        self._number = f"%.{digits}g"
        self._delimiter = "," if form.kind == "csv" or (has_header and not form.kind) else "\t"
        self._marked: set[str] = set()

    def _result_cells(self, column: pa.Array) -> pa.Array:
        if pa.types.is_floating(column.type):
            return pa.array([self._number % value for value in column.to_numpy().tolist()], pa.string())
        names = [_as_cell(name, self._delimiter == ",") for name in column.dictionary.to_pylist()]
        return pa.array(names, pa.string()).take(column.indices).fill_null("nan")

    def _kept_cells(self, name: str, column: pa.Array) -> pa.Array:
        texts = as_written(column).fill_null("")
        if pc.match_substring_regex(texts, f"{_COMPUTES}|[,;]=").true_count:
            if name not in self._marked:
                logger.warning(
                    f"formulas in column {name!r} get a ' before them. Parquet keeps them as they are"
                )
            self._marked.add(name)
            starts = pc.match_substring_regex(texts, _COMPUTES)
            texts = pc.if_else(starts, pc.binary_join_element_wise("'", texts, ""), texts)
            texts = pc.replace_substring_regex(texts, "([,;])=", r"\1'=")
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
        return pc.if_else(pc.match_substring_regex(texts, f'[{self._delimiter}"\r\n]'), quoted, texts)

    def _lines(self, table: pa.Table) -> list[str]:
        if self._form.kind == "jsonl":
            return _json_lines(table)
        columns = [column.combine_chunks() for column in table.columns]
        kept = len(columns) - self._results
        cells = [
            *map(self._kept_cells, table.column_names, columns[:kept]),
            *map(self._result_cells, columns[kept:]),
        ]
        return pc.binary_join_element_wise(*cells, self._delimiter).to_pylist()

    def write(self, tables: Iterator[pa.Table], file: IO[bytes]) -> None:
        first = next(tables)
        tables = itertools.chain([first], tables)
        if self._form.kind == "parquet":
            _write_parquet(tables, first.schema, file)
            return
        header = self._delimiter.join(_as_cell(name, self._delimiter == ",") for name in first.column_names)
        headers = [[header]] if self._has_header and self._form.kind != "jsonl" else []
        is_terminal = file.isatty()
        for lines in itertools.chain(headers, map(self._lines, tables)):
            shown = ("\t".join(map(printable, line.split("\t"))) for line in lines) if is_terminal else lines
            content = "\n".join([*shown, ""]).encode()
            file.write(self._form.compress(content) if self._form.compress else content)
        file.flush()


def _json_lines(table: pa.Table) -> list[str]:
    parts: list[str | pa.Array] = []
    for field, column in zip(table.schema, table.columns, strict=True):
        values = column.combine_chunks()
        parts.append(f"{', ' if parts else '{'}{json.dumps(field.name, ensure_ascii=False)}: ")
        parts.append(values.fill_null("null") if field.metadata == IS_JSON else as_json(values))
    return pc.binary_join_element_wise(*parts, "}", "").to_pylist()


def _write_parquet(tables: Iterable[pa.Table], schema: pa.Schema, file: IO[bytes]) -> None:
    held: list[pa.Table] = []
    with pq.ParquetWriter(file, schema) as writer:
        for table in tables:
            held.append(table)
            if sum(map(len, held)) >= _ROWS_IN_A_GROUP:
                writer.write_table(pa.concat_tables(held))
                held.clear()
        if held:
            writer.write_table(pa.concat_tables(held))
