"""From a chunk's columns to rows. What is wrong with a value goes into the chunk's faults."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.chunks import MAX_IDS_IN_A_ROW, Chunk
from hashweave.data.names import KEYS, WEIGHT
from hashweave.data.prefetch import BufferPool
from hashweave.data.rows import Rows, runs
from hashweave.data.schema import Schema
from hashweave.data.values.canonical import as_boolean_ids, canonical_ids, id_texts, with_boolean_digits
from hashweave.data.values.dates import calendar_ids, date_order, read_dates
from hashweave.data.values.ids import hash_ids
from hashweave.data.values.lists import are_shortened, read_lists
from hashweave.data.values.numbers import Mark, decimal_mark, read_numbers
from hashweave.data.values.plain_fields import fill_plain_columns
from hashweave.data.values.text import as_text
from hashweave.data.values.vectors import as_matrix, read_vectors, summaries
from hashweave.errors import InputError, setting

LARGEST = float(np.finfo(np.float32).max)  # keeps an infinity from swamping a spread
_NO_ID = "which is no id: those are text or whole numbers, and a float is exact only below 2^53"
_SHORTENED = "a list that was printed with ... for some items"
_BLANK_ID = np.int64(-1205034819632174695)  # XXH64 of no bytes


def _if_ids() -> str:
    return f". If the column holds ids, train with {setting('categorical')}"


def _refuse(chunk: Chunk, name: str, in_doubt: np.ndarray, problem: str) -> None:
    """For what is the file's fault, and no reason to skip a row."""
    if in_doubt.any():
        row = int(in_doubt.argmax())
        raise InputError(f"{chunk.origin} {chunk.lines[row]}: {chunk.describe(name, row, problem)}")


def _numbers(chunk: Chunk, name: str, mark: Mark, hint: str, is_boolean: bool = False) -> np.ndarray:
    column = chunk.columns[name]
    numbers = read_numbers(with_boolean_digits(column) if is_boolean else column, mark)
    if numbers.in_doubt.any():
        mark = decimal_mark([chunk.columns[name]], mark)
        numbers = read_numbers(chunk.columns[name], mark)
    hint_of_mark = f"Pass {setting('decimal', 'point')} or {setting('decimal', 'comma')}"
    _refuse(chunk, name, numbers.in_doubt, f"whose mark may set off decimals or thousands. {hint_of_mark}")
    example = "1234,5" if mark is Mark.COMMA else "1234.5"
    chunk.reject(name, numbers.wrong, f"which is not a number such as {example}{hint}")
    return numbers.values


def _weights(chunk: Chunk, name: str, mark: Mark) -> np.ndarray:
    weights = _numbers(chunk, name, mark, "")
    is_good = (weights >= 0) & (weights <= LARGEST)
    chunk.reject(name, ~is_good, "but a weight must be a finite number, 0 or more")
    return np.where(is_good, weights, 0)


def _ids(chunk: Chunk, name: str, schema: Schema) -> np.ndarray:
    texts, refused = (as_text if schema.verbatim_ids else id_texts)(chunk.columns[name])
    chunk.reject(name, refused, _NO_ID)
    return hash_ids(texts) if schema.verbatim_ids else canonical_ids(texts)


def _seconds(chunk: Chunk, name: str, order: str, placeholders: Sequence[str]) -> np.ndarray:
    column = chunk.columns[name]
    dates = read_dates(column, order, placeholders)
    if not order and dates.in_doubt.any():
        dates = read_dates(column, date_order([column]), placeholders)
    problem = (
        f"which is no date in the order {order}"
        if order
        else "whose day, month and year could be in another order"
    )
    _refuse(chunk, name, dates.in_doubt, f"{problem}. Pass {setting('date_order', 'dmy')}, mdy or ymd")
    chunk.reject(name, dates.wrong, f"which is not a date such as 2024-01-31 18:30{_if_ids()}")
    return dates.seconds


def _vector_inputs(chunk: Chunk, name: str, length: int) -> np.ndarray:
    vectors = read_vectors(chunk.columns[name])
    is_shortened = are_shortened(chunk.columns[name])
    chunk.reject(name, is_shortened, _SHORTENED)
    chunk.reject(name, vectors.wrong & ~is_shortened, "which is not a list of numbers such as [0.5, 1.25]")
    if not length:
        return summaries(vectors._replace(values=vectors.values.clip(-LARGEST, LARGEST)))
    chunk.reject(
        name, ~np.isin(vectors.lengths, (0, length)), f"but its vectors have {length:,} numbers each"
    )
    return as_matrix(vectors, length).clip(-LARGEST, LARGEST)


def _add_dates_and_vectors(chunk: Chunk, schema: Schema, records: np.ndarray) -> None:
    number = len(schema.numeric)
    place = len(schema.categorical)
    for name, order in schema.dates.items():
        seconds = _seconds(chunk, name, order, schema.placeholders.get(name, ()))
        records["numbers"][:, number] = seconds
        number += 1
        for ids in calendar_ids(seconds):
            records["ids"][:, place] = ids
            place += 1
    for name, length in schema.vectors.items():
        inputs = _vector_inputs(chunk, name, length)
        records["numbers"][:, number : number + inputs.shape[1]] = inputs
        number += inputs.shape[1]


def _add_lists(chunk: Chunk, schema: Schema, rows: Rows) -> Rows:
    lengths, keys = rows.records["lengths"], []
    for index, (name, separator) in enumerate(schema.lists.items()):
        lists = read_lists(chunk.columns[name], separator)
        chunk.reject(name, lists.wrong, f"an item of {_NO_ID}")
        chunk.reject(name, are_shortened(chunk.columns[name]), _SHORTENED)
        ids = hash_ids(lists.texts) if schema.verbatim_ids else canonical_ids(lists.texts)
        is_filled = ids != _BLANK_ID
        lengths[:, index] = np.bincount(lists.rows[is_filled], minlength=len(rows))
        keys.append(ids[is_filled])
    for row in np.flatnonzero(lengths.sum(1) > MAX_IDS_IN_A_ROW):
        problem = f"and the row has more than the limit of {MAX_IDS_IN_A_ROW:,} ids"
        chunk.reject(list(schema.lists)[lengths[row].argmax()], np.arange(len(rows)) == row, problem)
    starts = lengths.cumsum().reshape(lengths.shape) - lengths
    entries = np.empty(lengths.sum(), rows.entries.dtype)
    for index, own in enumerate(keys):
        entries["key"][runs(starts[:, index], lengths[:, index])] = own
    return Rows(rows.records, entries)


def _add_pairs(column: pa.ListArray, rows: Rows) -> Rows:
    """A value of zero is as an absent one, and so is NaN."""
    keys, values = (part.to_numpy() for part in pc.list_flatten(column).flatten())
    values = values.clip(-LARGEST, LARGEST).astype(np.float32)
    is_kept = np.abs(values) > 0
    offsets = column.offsets.to_numpy()
    rows.records["lengths"][:, 0] = np.diff(np.concatenate([[0], is_kept.cumsum()])[offsets - offsets[0]])
    entries = np.empty(np.count_nonzero(is_kept), rows.entries.dtype)
    entries["key"], entries["value"] = keys.view(np.int64)[is_kept], values[is_kept]
    return Rows(rows.records, entries)


def _started(chunk: Chunk, schema: Schema, mark: Mark, buffers: BufferPool | None) -> tuple[Rows, set[str]]:
    """With the names of the columns that are filled already. Other numbers and ids may hold anything."""
    if buffers is None:
        return Rows.blank(schema, len(chunk.lines)), set()
    one, count = Rows.blank(schema, 1), len(chunk.lines)
    memory = buffers.empty(count * one.records.itemsize)
    rows = Rows(memory.view(one.records.dtype), one.entries)
    if chunk.fields:
        return rows, fill_plain_columns(chunk.fields, schema, mark, rows.records)
    memory.reshape(count, one.records.itemsize)[:] = one.records.view(np.uint8)
    return rows, set()


def _fill(table: np.ndarray, columns: dict[int, np.ndarray]) -> None:
    if columns:
        chosen = slice(None) if len(columns) == table.shape[1] else list(columns)
        table[:, chosen] = np.stack(list(columns.values())).T


def convert(chunk: Chunk, schema: Schema, mark: Mark, buffers: BufferPool | None = None) -> Rows:
    """All but the labels. Rows weigh 1 if the chunk has no weights."""
    rows, done = _started(chunk, schema, mark, buffers)
    records = rows.records
    numbers = {
        index: _numbers(chunk, name, mark, _if_ids(), name in schema.booleans).clip(-LARGEST, LARGEST)
        for index, name in enumerate(schema.numeric)
        if name not in done
    }
    _fill(records["numbers"], numbers)
    ids = {
        index: _ids(chunk, name, schema) for index, name in enumerate(schema.categorical) if name not in done
    }
    _fill(records["ids"], ids)
    for index, name in enumerate(schema.categorical):
        if name in schema.booleans:
            records["ids"][:, index] = as_boolean_ids(records["ids"][:, index])
    _add_dates_and_vectors(chunk, schema, records)
    weight = WEIGHT if schema.sparse else schema.weight
    if weight is not None and weight in chunk.columns:
        records["weight"] = _weights(chunk, weight, mark)
    if schema.sparse:
        return _add_pairs(chunk.columns[KEYS], rows)
    return _add_lists(chunk, schema, rows) if schema.lists else rows
