"""The rows by which columns are judged, as text: the input's first, and others from all over it."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.chunks import Chunk, Column, as_list, plain
from hashweave.data.prefetch import prefetch_map
from hashweave.data.sharding import file_owners
from hashweave.data.sources.table import PendingChunk, Table, chunks_of
from hashweave.data.values.ids import BLANK_ID, hash_ids
from hashweave.data.values.lists import DEFAULT_SEPARATOR, Vectors, read_lists, read_vectors
from hashweave.data.values.numbers import MISSING
from hashweave.data.values.text import SPACES, as_text, is_list
from hashweave.distributed import Ranks
from hashweave.errors import InputError

OTHER_LIST = "[{}]"  # stands for a list of records or of lists, and for a map

_MAX_ROWS = 100_000
_MAX_VALUES = 2_000_000
_MIN_ROWS = 1000
_MAX_BYTES = 2**27
_MAX_ROWS_FOR_LATER_VALUES = 10_000_000
_MIN_ROWS_FOR_UNIQUENESS = 100  # among fewer, ids are unique by chance
_HASHES_FOR_UNIQUENESS = 200_000
# All of the first chunks are parsed, every second of as many more, every fourth of twice as many, and so on.
_FIRST_CHUNKS = 8
_MAX_RANDOM_ROWS = 20_000


def _vector_texts(vectors: Vectors) -> pa.Array:
    """Write vectors in brackets, or as Spark prints a sparse one. One that is wrong is null."""
    counts = np.bincount(vectors.rows, minlength=len(vectors.lengths))
    offsets = np.append(0, counts.cumsum())

    def joined(numbers: np.ndarray) -> pa.Array:
        return pc.binary_join(pa.ListArray.from_arrays(offsets, pa.array(numbers).cast(pa.string())), ",")

    values = joined(vectors.values)
    texts = pc.binary_join_element_wise("[", values, "]", "")
    is_sparse = counts != vectors.lengths
    if is_sparse.any():
        sizes = pa.array(vectors.lengths).cast(pa.string())
        parts = ("(", sizes, ",[", joined(vectors.places), "],[", values, "])")
        texts = pc.if_else(is_sparse, pc.binary_join_element_wise(*parts, ""), texts)
    return pc.if_else(vectors.wrong, None, texts)


def _holds_numbers(value: object) -> bool:
    if isinstance(value, list):
        return not any(isinstance(item, str) for item in value)
    return isinstance(value, dict)


def _list_texts(column: Column) -> pa.Array:
    """Write out lists of numbers, since those may be ids or not. Of other lists, the kind is enough."""
    kinds = pc.if_else(read_lists(column, DEFAULT_SEPARATOR).wrong, OTHER_LIST, "[]")
    if isinstance(column, list):
        numbers = [value if _holds_numbers(value) else None for value in column]
        written_out = pc.coalesce(_vector_texts(read_vectors(numbers)), kinds)
        return pc.if_else([value is not None for value in numbers], written_out, kinds)
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    holds_numbers = is_list(column) and any(check(column.type.value_type) for check in checks)
    is_vector = holds_numbers or pa.types.is_struct(column.type)
    return pc.coalesce(_vector_texts(read_vectors(column)), kinds) if is_vector else kinds


def _other_texts(column: Column) -> pa.Array:
    """Write the values that are no ids: fractions in full, and lists in brackets."""
    if not isinstance(column, list) and pa.types.is_nested(column.type):
        return _list_texts(column)
    values = as_list(column)
    texts = pa.array([None if isinstance(value, list | dict) else ascii(value) for value in values], "string")
    if not texts.null_count:
        return texts
    return pc.coalesce(texts, _list_texts([one if isinstance(one, list | dict) else [] for one in values]))


def sample_texts(column: Column) -> pa.Array:
    """Return the text by which a column is judged, so that no verdict depends on the file's format."""
    texts, refused = as_text(column)
    if refused.any():
        texts = pc.if_else(refused, _other_texts(plain(column)), texts)
    try:
        return texts.view(pa.binary()).cast(pa.string())
    except pa.ArrowInvalid:  # a binary column
        return pa.array([f"x{raw.hex()}" if raw else "" for raw in texts.view(pa.binary()).to_pylist()])


def trimmed(sample: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the texts in lower case and without outer spaces, and which of them are not missing."""
    texts = pc.utf8_lower(pc.utf8_trim(sample, SPACES))
    return texts, ~pc.is_in(texts, pa.array(MISSING)).to_numpy(False)


def present_texts(sample: pa.Array) -> pa.Array:
    texts, is_present = trimmed(sample)
    return texts.filter(is_present)


def few_distinct(sample: pa.Array) -> set[str]:
    """Return the `present_texts` among its first 50 distinct ones."""
    distinct = sample[:1000].unique()
    return set(present_texts((distinct if len(distinct) >= 50 else sample.unique())[:50]).to_pylist())


class Sample(NamedTuple):
    columns: dict[str, pa.Array]  # as text, and blank in a file that lacks one
    new_columns: list[str]  # that no file's first rows have
    is_all: bool  # whether the input has no other rows


def first_rows(tables: Sequence[Table], names: Sequence[str]) -> Sample:
    """Return the input's first rows, whose count does not depend on the format."""
    lacking = min(_MAX_ROWS, max(_MIN_ROWS, _MAX_VALUES // max(1, len(names))))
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
        if lacking <= 0 or size > _MAX_BYTES:
            break
    if not parts:
        raise InputError(fault or f"{tables[0].path} has a header but no rows")
    columns = dict(zip(names, map(pa.concat_arrays, zip(*parts, strict=True)), strict=True))
    return Sample(columns, new_columns, is_all=lacking > 0 and size <= _MAX_BYTES)


def _chosen_chunks(tables: Sequence[Table], names: list[str], ranks: Ranks) -> Iterator[Any]:
    """Yield tasks that give some of this rank's chunks and its last, each with how many it stands for."""
    owners = file_owners([table.nbytes for table in tables], ranks.size)
    pendings = (
        pending
        for table, owner in zip(tables, owners, strict=True)
        if owner in (None, ranks.rank)
        for index, pending in enumerate(table.read(table.locate(names), names, skims=True))
        if owner is not None or index % ranks.size == ranks.rank
    )
    waiting = 0
    for count, pending in enumerate(pendings):
        waiting += 1
        if waiting >= 2 ** (count // _FIRST_CHUNKS).bit_length():
            yield functools.partial(_parsed, pending, waiting)
            waiting = 0
    if waiting:
        yield functools.partial(_parsed, pending, waiting)


def _parsed(pending: PendingChunk, weight: int) -> tuple[Chunk, int]:
    return pending(), weight


def _filled_ids(texts: pa.Array) -> np.ndarray:
    ids = hash_ids(texts)
    return ids[ids != BLANK_ID]


def is_unique(texts: pa.Array) -> bool:
    """Tell whether no value repeats, but for a few blanks. Among many, being blank says something."""
    ids = _filled_ids(texts)
    return len(texts) >= _MIN_ROWS_FOR_UNIQUENESS and len(np.unique(ids)) == len(ids) >= 0.95 * len(texts)


def random_rows(tables: Sequence[Table], first: Sample, unique: list[str], ranks: Ranks) -> Sample:
    """Return rows from the whole input, in its order. Columns in which a value repeats leave `unique`."""
    names = list(first.columns)
    capacity = min(len(first.columns[names[0]]), _MAX_RANDOM_ROWS)
    generator = np.random.default_rng(ranks.rank)
    # A reservoir: each row draws a key, and those of the lowest keys stay.
    rows = pa.table(first.columns)[:0]
    keys = np.empty(0)
    # The lowest hashes are a sample by value, which has an id's repeats if it has the id.
    hashes = dict.fromkeys(unique, np.empty(0, np.int64))
    new_columns: list[str] = []
    for chunk, weight in prefetch_map(_chosen_chunks(tables, names, ranks)):
        keys = np.append(keys, generator.random(len(chunk.lines)) / weight)
        kept = np.sort(keys.argsort()[:capacity])
        fresh = {name: sample_texts(chunk.take(name, kept[kept >= len(rows)] - len(rows))) for name in names}
        rows = pa.concat_tables([rows.take(kept[kept < len(rows)]), pa.table(fresh)])
        keys = keys[kept]
        new_columns += chunk.new_columns
        for name, ids in hashes.items():
            more = _filled_ids(as_text(chunk.columns[name])[0])
            hashes[name] = np.sort(np.append(ids, more))[:_HASHES_FOR_UNIQUENESS]
    for name, ids in zip(hashes, map(ranks.concatenate, hashes.values()), strict=True):
        if len(np.unique(ids)) < len(ids):
            unique.remove(name)
    new_columns = [name for share in ranks.all_gather_object(new_columns) for name in share]
    kept = np.sort(ranks.concatenate(keys).argsort()[:capacity])
    rows = pa.concat_tables(ranks.all_gather_object(rows)).take(kept)
    return Sample({name: rows[name].combine_chunks() for name in names}, new_columns, is_all=False)


def later_values(tables: Sequence[Table], names: Sequence[str]) -> dict[str, pa.Array]:
    """Find values of columns that are too rare for the samples to have any."""
    found = dict.fromkeys(names, pa.array([], pa.string()))
    rows = 0
    for chunk in chunks_of((table for table in tables if table.locate(names)), names):
        short = [name for name in names if len(found[name]) < _MIN_ROWS]
        for name in short:
            texts = sample_texts(chunk.columns[name])
            found[name] = pa.concat_arrays([found[name], texts.filter(trimmed(texts)[1])])
        rows += len(chunk.lines)
        if not short or rows > _MAX_ROWS_FOR_LATER_VALUES:
            break
    return {name: texts[:_MIN_ROWS] for name, texts in found.items() if len(texts)}
