"""From the raw rows that a program holds to those that a model takes.

Arrow's functions take microseconds each, and a column needs dozens. So plain Python values are encoded here,
all columns at once. Anything else goes the way of a file's values, which gives the same rows.
"""

import datetime
import functools
import itertools
import operator
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hashweave.data.chunks import MAX_IDS_IN_A_ROW
from hashweave.data.convert import LARGEST, convert, fill_sequence, with_pairs
from hashweave.data.inference.overrides import with_date_order
from hashweave.data.names import fold, parents_of, some
from hashweave.data.rows import Rows, entry_dtype, record_dtype
from hashweave.data.schema import Schema
from hashweave.data.sources.memory import MemoryTable, sparse_pairs
from hashweave.data.values import ids
from hashweave.data.values.dates import TO_THE_HOUR, calendar_ids, unix_seconds
from hashweave.data.values.numbers import Mark, decimal_mark
from hashweave.data.values.text import text_of
from hashweave.errors import InputError

_MAX_PLAIN_ROWS = 2**12
_NUMBERS = {float, int, bool, type(None), np.float64, np.int64, np.int32}
_SCALARS = _NUMBERS | {str}
_PLAIN_NUMBERS = re.compile(r"(?:(?:-?[0-9]+(?:\.[0-9]+)?)?\0)*+")  # each of which ends in a NUL
_ISO_DATE = re.compile(
    r"(19|20)\d\d-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+]\d\d:[0-5]\d)?)?", re.ASCII
)
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)


class _NotPlain(Exception):
    pass


def _from_records(records: list[dict[str, Any]], names: Sequence[str]) -> list[Any]:
    if len(names) < 2:
        return [record[name] for record in records for name in names]
    return functools.reduce(operator.iadd, map(operator.itemgetter(*names), records), [])


def _from_columns(columns: dict[str, list[Any]], names: Sequence[str]) -> list[Any]:
    return functools.reduce(operator.iadd, zip(*map(columns.__getitem__, names), strict=True), [])


def _plain_numbers(values: Sequence[Any], may_have_text: bool) -> np.ndarray:
    kinds = set(map(type, values))
    if not kinds <= (_SCALARS if may_have_text else _NUMBERS):
        raise _NotPlain
    if str in kinds:
        if not _PLAIN_NUMBERS.fullmatch("\0".join([*(one for one in values if type(one) is str), ""])):
            raise _NotPlain
        values = [(float(one) if one else None) if type(one) is str else one for one in values]
    return np.minimum(np.maximum(np.array(values, np.float64), -LARGEST), LARGEST)


def _plain_texts(values: Sequence[Any]) -> Any:
    kinds = set(map(type, values))
    if kinds <= {str}:
        return values
    if not kinds <= _SCALARS:
        raise _NotPlain
    texts = [one if type(one) is str else str(one) if type(one) is int else text_of(one) for one in values]
    if None in texts:
        raise _NotPlain
    return texts


def _plain_items(value: Any, separator: str) -> list[str]:
    if type(value) is str:
        if not separator or "[" in value or "{" in value:
            raise _NotPlain
        value = value.split(separator)
    elif value is None:
        return []
    elif type(value) is not list or not separator:
        raise _NotPlain
    return [text.strip(" ") for text in _plain_texts(value)]


def _plain_seconds(value: Any) -> float:
    if type(value) is str and _ISO_DATE.fullmatch(value):
        value = datetime.datetime.fromisoformat(value)
    if type(value) is datetime.datetime:
        return (value.replace(tzinfo=value.tzinfo or datetime.UTC) - _EPOCH) // _MICROSECOND / 1e6
    seconds = np.nan if value is None else unix_seconds(value) if type(value) is int else None
    if seconds is None:
        raise _NotPlain
    return seconds


class RowEncoder:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._features = schema.features
        self._record = record_dtype(schema)
        self._no_entries = np.empty(0, entry_dtype(schema))
        self._separators = schema.separators
        self._booleans = [place for place, name in enumerate(schema.categorical) if name in schema.booleans]

    def _ids(self, values: Sequence[Any]) -> np.ndarray:
        try:
            return ids.ids_of_texts(values, verbatim=self._schema.verbatim_ids)
        except TypeError:
            return ids.ids_of_texts(_plain_texts(values), verbatim=self._schema.verbatim_ids)

    def _fill_lists(self, rows: Rows, values_of: Callable[[Sequence[str]], list[Any]]) -> Rows:
        """Add the lists and the sequences."""
        schema = self._schema
        separators = itertools.cycle(self._separators.values())
        lists = list(map(_plain_items, values_of(list(self._separators)), separators))
        hashes = self._ids(list(itertools.chain.from_iterable(lists)))
        if len(hashes) > MAX_IDS_IN_A_ROW:
            raise _NotPlain
        is_filled = hashes != ids.BLANK_ID
        owners = np.arange(len(lists)).repeat(list(map(len, lists)))[is_filled]
        hashes = hashes[is_filled]
        lengths = np.bincount(owners, minlength=len(lists))
        row, column = np.divmod(owners, len(self._separators))
        for place, name in enumerate(schema.sequences, len(schema.lists)):
            is_its = column == place
            fill_sequence(rows.records["ids"][:, schema.sequence_span(name)], hashes[is_its], row[is_its])
        rows.records["lengths"] = lengths.reshape(len(rows), -1)[:, : len(schema.lists)]
        return Rows(rows.records, hashes[column < len(schema.lists)].view(self._no_entries.dtype))

    def _blank(self, count: int) -> Rows:
        records = np.zeros(count, self._record)
        records["weight"] = 1
        return Rows(records, self._no_entries)

    def _plain_rows(
        self, count: int, values_of: Callable[[Sequence[str]], list[Any]], mark: Mark | None
    ) -> Rows:
        """`values_of` returns those of some columns, row after row."""
        schema = self._schema
        rows = self._blank(count)
        numbers = [_plain_numbers(values_of(schema.numeric), mark is not Mark.COMMA).reshape(count, -1)]
        hashes = [self._ids(values_of(schema.categorical)).reshape(count, -1)]
        if self._booleans:
            hashes[0][:, self._booleans] = ids.as_boolean_ids(hashes[0][:, self._booleans])
        for name, order in schema.dates.items():
            if order == TO_THE_HOUR:
                raise _NotPlain
            seconds = np.array(list(map(_plain_seconds, values_of([name]))))
            numbers.append(seconds[:, None])
            hashes.append(np.array(calendar_ids(seconds)).T)
        for name, length in schema.vectors.items():
            vectors = values_of([name])
            if not length or any(type(vector) is not list or len(vector) != length for vector in vectors):
                raise _NotPlain
            numbers.append(_plain_numbers(list(itertools.chain(*vectors)), False).reshape(count, -1))
        np.concatenate(numbers, 1, rows.records["numbers"])
        np.concatenate(
            hashes, 1, rows.records["ids"][:, : len(schema.id_inputs) - len(schema.sequence_items)]
        )
        return self._fill_lists(rows, values_of) if self._separators else rows

    def _sparse_rows(self, given: Any) -> Rows:
        offsets, keys, values = sparse_pairs(given)
        return with_pairs(self._blank(len(offsets) - 1), offsets, keys, values)

    def _if_plain(self, given: Any, mark: Mark | None) -> Rows | None:
        """Encode lists of plain values under the model's very names. Errors are left to the general way."""
        try:
            if type(given) is list and 0 < len(given) <= _MAX_PLAIN_ROWS and set(map(type, given)) == {dict}:
                return self._plain_rows(len(given), functools.partial(_from_records, given), mark)
            if type(given) is dict and all(type(given[name]) is list for name in self._features):
                (count,) = {len(given[name]) for name in self._features}
                if 0 < count <= _MAX_PLAIN_ROWS:
                    return self._plain_rows(count, functools.partial(_from_columns, given), mark)
        except (_NotPlain, KeyError, ValueError, OverflowError):
            pass
        return None

    def _absent(self, table: MemoryTable) -> list[str]:
        """Return the optional features that the rows lack."""
        schema = self._schema
        table.add_nested_fields(schema.optional)
        present = table.locate(schema.optional)
        absent = [name for name in schema.optional if name not in present]
        if absent:
            known = {fold(part) for name in schema.roles for part in (name, *parents_of(name))}
            strangers = [name for name in table.columns if fold(name) not in known]
            if strangers:
                message = f"the rows lack {some(absent)}, which is read as blank. They have {some(strangers)}"
                warnings.warn(f"{message}, which the model does not know", stacklevel=2)
        return absent

    def encode(self, given: Any, decimal: str | None = None, date_order: str | None = None) -> Iterator[Rows]:
        """Yield rows for a dict of columns, a list of dicts, a table, a frame or a sparse matrix."""
        schema = with_date_order(self._schema, date_order)
        if decimal not in (None, "point", "comma") or (schema.sparse and decimal == "comma"):
            allowed = "'point'" if schema.sparse else "'point' or 'comma'"
            raise ValueError(f"decimal must be None or {allowed}, not {decimal!r}")
        mark = Mark(decimal) if decimal else None
        rows = self._sparse_rows(given) if schema.sparse else self._if_plain(given, mark)
        if rows is not None:
            yield rows
            return
        table = MemoryTable(given)
        absent = self._absent(table)
        spellings = table.require([name for name in schema.features if name not in absent] or schema.features)
        for pending in table.read(spellings, absent):
            chunk = pending()
            mark = mark or decimal_mark((chunk.columns[name] for name in schema.numeric), Mark.LIKELY_POINT)
            rows = convert(chunk, schema, mark)
            if chunk.faults:
                raise InputError(chunk.first_fault())
            yield rows
