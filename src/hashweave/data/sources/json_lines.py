"""JSON Lines. Arrow parses each block, and Python only those that Arrow refuses or would get wrong."""

import contextlib
import functools
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from hashweave.data.chunks import Chunk, Fault, as_column, struct_fields
from hashweave.data.names import NameIndex, fold, parents_of
from hashweave.data.sources.lines import NEWLINE, RETURN, Block, InputFile, as_codes, read_blocks
from hashweave.data.sources.parquet import flat_columns
from hashweave.data.sources.table import PendingChunk, Table
from hashweave.data.values.lists import is_spark_vector
from hashweave.data.values.text import EXACT_FLOATS
from hashweave.errors import InputError

_MAX_CELLS = 2**21  # in a block
_MANY_KEYS = 1000  # past this, rare keys are taken for those of a map
_MANY_LATE_KEYS = 100
_OPENING, _CLOSING = b"{}"

_Row = dict[str, Any]


def flat_record(row: Mapping[str, Any], prefix: str = "") -> _Row:
    """Return a record with its nested keys as parent.key."""
    flat: _Row = {}
    for key, value in row.items():
        if not isinstance(value, dict) or is_spark_vector(value):
            flat[f"{prefix}{key}"] = value
        if isinstance(value, dict):
            flat |= flat_record(value, f"{prefix}{key}.")
    return flat


def _parse(text: str) -> _Row:
    row = json.loads(text)
    if not isinstance(row, dict):
        raise ValueError("the line is JSON, but not an object")
    return flat_record(row) if text.count("{") > 1 else row


def _keys(lines: Iterable[str]) -> dict[str, int]:
    """Count each key's values. Keys come in the order of the fullest row, since writers leave out nulls."""
    orders: dict[tuple[str, ...], None] = {}
    filled: Counter[str] = Counter()
    for line in lines:
        with contextlib.suppress(ValueError, RecursionError):
            row = _parse(line)
            orders[tuple(row)] = None
            filled.update(key for key, value in row.items() if value is not None)
    spellings: dict[str, list[str]] = {}  # keys that are spelled alike are one, unless a row has both
    for order in sorted(orders, key=len, reverse=True):
        for key in order:
            alike = spellings.setdefault(fold(key), [])
            if key not in alike and all(other in order for other in alike):
                alike.append(key)
    keys = [key for alike in spellings.values() for key in alike]
    null_objects = {parent for key in keys for parent in parents_of(key)} - set(filled)
    return {key: filled[key] for key in keys if key not in null_objects}


def _exact_fields(rows: pa.StructArray) -> pa.DataType:
    return pa.struct({name: _exact_type(field) for name, field in struct_fields(rows).items()})


def _exact_type(values: pa.Array) -> pa.DataType:
    """Return a type in which Arrow reads these values as they are written, or else refuses them."""
    if pa.types.is_struct(values.type):
        # Only each row's keys tell whether it is a Spark vector.
        return pa.null() if {"type", "values"} <= set(values.type.names) else _exact_fields(values)
    if pa.types.is_list(values.type):
        return pa.list_(_exact_type(values.values))
    if pa.types.is_floating(values.type) and (pc.max(pc.abs(values)).as_py() or 0) >= EXACT_FLOATS:
        return pa.uint64()  # they may be integers that the float has rounded
    return pa.string() if pa.types.is_timestamp(values.type) else values.type


def _read_by_arrow(block: Block, schema: pa.Schema | None) -> tuple[pa.StructArray, np.ndarray]:
    """Return a block's rows and their lines. Raise ValueError unless each line is blank or one object."""
    text = block.text
    ends = np.flatnonzero(text == NEWLINE)
    starts = np.append(0, ends + 1)[:-1]
    ends -= text[ends - 1] == RETURN
    filled = np.flatnonzero(starts < ends)
    # Arrow ignores the ends of lines. But between } and {, one cannot be inside an object.
    are_objects = (text[starts[filled]] == _OPENING) & (text[ends[filled] - 1] == _CLOSING)
    if len(ends) != block.line_count or not len(filled) or not are_objects.all():
        raise ValueError("some line is no object")
    table = pyarrow.json.read_json(
        pa.BufferReader(text.data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pyarrow.json.ParseOptions(schema, unexpected_field_behavior="infer" if schema is None else "error"),
    )
    table.validate(full=True)  # an escape may be half of a surrogate pair
    if len(table) != len(filled):
        raise ValueError("some line has several objects")
    return table.to_struct_array().combine_chunks(), block.first_line + filled


class JsonLinesTable(Table):
    @staticmethod
    def recognizes(file: InputFile) -> bool:
        opening = "".join("".join(file.head[:100]).split(maxsplit=3)[:3])
        if opening.startswith("[{"):
            raise InputError(f"{file.path} is one JSON array. Write JSON Lines, with one object on each line")
        return opening.startswith(('{"', "{}")) or file.suffix in (".jsonl", ".ndjson")

    def __init__(self, file: InputFile) -> None:
        keys = _keys(file.head)
        if not keys:
            raise InputError(f"{file.path} is not JSON Lines, which has an object with keys on each line")
        self._has_a_map = len(keys) > _MANY_KEYS
        if self._has_a_map:
            keys = {key: count for key, count in keys.items() if 20 * count >= len(file.head)}
        super().__init__(file.path, "JSON Lines", list(keys))
        self._first_keys = frozenset(keys)
        self._null_keys = {key for key, count in keys.items() if not count}
        self._encoding = file.encoding
        head = "".join(file.head).encode()
        self._line_bytes = len(head) / len(file.head)
        self._schema = pa.schema([])  # of the keys that Arrow may meet. It changes the speed, and no value
        if not self._has_a_map:
            self._extend_schema(Block(as_codes(head), 1, len(file.head)))

    def locate(self, names: Sequence[str]) -> dict[str, str]:
        """Find every name: any key may first stand far down, and where it is absent it is null."""
        return dict(zip(names, names, strict=True)) | super().locate(names)

    def require(self, names: Sequence[str], hint: str = "") -> dict[str, str]:
        wanted = NameIndex(names)
        self.add_columns(name for name in names if self._null_keys.intersection(parents_of(name)))
        blocks = read_blocks(self.path, self._encoding)  # a rare key may first stand far down
        for block in itertools.takewhile(lambda _: not all(map(self.find, names)), blocks):
            keys = _keys(map(bytes.decode, block.lines()))
            self.add_columns(key for key in keys if wanted.matches(key) and not self.find(key))
        return super().require(names, hint)

    def _extend_schema(self, block: Block) -> None:
        with contextlib.suppress(ValueError, RecursionError, pa.ArrowException):
            found = pa.schema(_exact_fields(_read_by_arrow(block, None)[0]))
            self._schema = pa.unify_schemas([self._schema, found], promote_options="permissive")

    def _chunk(self, block: Block, spellings: Mapping[str, str]) -> Chunk:
        with contextlib.suppress(ValueError, RecursionError, pa.ArrowException):
            rows, lines = _read_by_arrow(block, self._schema)
            pairs = flat_columns(rows.type.names, rows.flatten())
            filled = [(key, column) for key, column in pairs if column.null_count < len(rows)]
            known = self._first_keys.union(spellings.values())
            found = {key: column for key, column in filled if key in known}
            if len(found) == len(filled) and _exact_fields(rows) == rows.type:
                nulls = pa.nulls(len(rows), pa.string())
                columns = {name: found.get(key, nulls) for name, key in spellings.items()}
                return Chunk(f"{self.path}, line", lines, columns)
        return self._chunk_by_python(block, spellings)

    def _chunk_by_python(self, block: Block, spellings: Mapping[str, str]) -> Chunk:
        rows: dict[int, _Row] = {}  # by their lines
        problems: dict[int, str] = {}
        for line, text in enumerate(map(bytes.decode, block.lines()), block.first_line):
            try:
                if text.strip():
                    rows[line] = _parse(text.strip())
            except json.JSONDecodeError as error:
                problems[line] = f"{error.msg} at character {error.colno}"
            except (ValueError, RecursionError) as error:
                problems[line] = str(error)
        strangers = set().union(*rows.values()).difference(self._first_keys, spellings.values())
        respelled = NameIndex(sorted(strangers))
        columns = {}
        for name, key in spellings.items():
            values = [row.get(key) for row in rows.values()]
            for other in respelled.matches(key):
                pairs = zip(rows.values(), values, strict=True)
                values = [row.get(other) if value is None else value for row, value in pairs]
                strangers.discard(other)
            columns[name] = as_column(values)
        chunk = Chunk(f"{self.path}, line", np.array(list(rows), np.int64), columns)
        if problems:
            message = f"cannot read the JSON: {problems[min(problems)]}"
            chunk.faults.append(Fault(np.array(list(problems)), message))
        if strangers:
            self._note_new_keys(chunk, rows, strangers)
        if not problems and not chunk.notices and len(strangers) <= _MANY_LATE_KEYS:
            self._extend_schema(block)  # but not by the keys of a map, each of which would be a column
        return chunk

    def _note_new_keys(self, chunk: Chunk, rows: dict[int, _Row], keys: set[str]) -> None:
        filled = Counter(key for row in rows.values() for key in row if key in keys and row[key] is not None)
        are_many = self._has_a_map or len(filled) > _MANY_LATE_KEYS
        min_count = max(len(rows) / 20, _MANY_LATE_KEYS) if are_many else 0
        chunk.new_columns = tuple(key for key, count in filled.items() if count > min_count)
        for key in list(filled)[:1]:
            line = next(line for line, row in rows.items() if row.get(key) is not None)
            chunk.notices[f"keys that the schema lacks are left out, such as {key!r}"] = line

    def _read(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        max_bytes = _MAX_CELLS * self._line_bytes / max(len(spellings), len(self.columns), 1)
        blocks = read_blocks(self.path, self._encoding, max_bytes)
        return (functools.partial(self._chunk, block, spellings) for block in blocks)
