"""Tells what a dict stands for: one row, or columns beside values that all rows share."""

import itertools
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from hashweave.data.names import fold
from hashweave.data.schema import Schema
from hashweave.data.sources.json_lines import flat_record
from hashweave.errors import InputError

_SCALARS = {str, float, int, bool, type(None)}


def _is_many(value: Any) -> bool:
    if type(value) in _SCALARS:
        return False
    is_array = isinstance(value, pa.Array | pa.ChunkedArray) or bool(getattr(value, "shape", ()))
    return is_array or isinstance(value, list | tuple | range)


def _may_be_one_list(values: Any) -> bool:
    """A frame's series is a column by its type."""
    is_series = isinstance(values, pa.Array | pa.ChunkedArray) or hasattr(values, "name")
    return not is_series and any(each is not None and not _is_many(each) for each in values)


class Broadcaster:
    def __init__(self, schema: Schema) -> None:
        self._is_sparse = schema.sparse
        separators = schema.separators | dict.fromkeys(schema.vectors, "")
        # All names are folded. A nested field may also come inside its parent's column.
        self._separators = {fold(name): separator for name, separator in separators.items()}
        self._read = {fold(part) for name in schema.features for part in (name, name.partition(".")[0])}

    def as_rows(self, given: Any) -> tuple[Any, set[str]]:
        """Put a single dict in a list, and repeat the scalars that stand beside columns.

        Returns:
            The rows, and the folded names of the columns that repeat one value.
        """
        if not isinstance(given, Mapping) or hasattr(given, "tocsr"):  # one of SciPy's matrices is a dict
            return given, set()
        kinds = set(map(type, given.values()))
        if self._is_sparse or kinds <= _SCALARS:
            return [given], set()
        if kinds == {list} and not self._separators:
            return given, set()
        flat = flat_record(given) if dict in kinds else given
        read = {key: value for key, value in flat.items() if fold(str(key)) in self._read}
        scalars = {key: value for key, value in read.items() if not _is_many(value)}
        lists = {key: read[key] for key in read if key not in scalars and fold(str(key)) in self._separators}
        columns = [value for key, value in read.items() if key not in scalars and key not in lists]
        if not columns and scalars and self._are_one_rows(lists):
            return [given], set()
        count = max(map(len, columns or lists.values()), default=0)
        repeated = {key: [value] * count for key, value in scalars.items()}
        for key, values in lists.items():
            if scalars and _may_be_one_list(values):
                raise InputError(
                    f"column {key!r} holds lists, and stands beside columns and scalars. Give it a list for "
                    "each row, as in [[...], [...]], or one for all rows, as in [[...]]"
                )
            if len(values) == 1 and count != 1 and _is_many(next(iter(values))):
                repeated[key] = list(values) * count
        return {**flat, **repeated}, {fold(str(key)) for key in repeated}

    def _are_one_rows(self, lists: dict[Any, Any]) -> bool:
        """Tell whether these values, of columns that hold lists, are one row's items and not many rows."""
        if any(map(_is_many, itertools.chain(*lists.values()))):
            return False
        for key, values in lists.items():
            separator = self._separators[fold(str(key))]
            if separator and any(isinstance(each, str) and separator in each for each in values):
                raise InputError(
                    f"column {key!r} may be one row's list, or a list for each row as text. "
                    "Pass a list of dicts, with one for each row"
                )
        return not any(hasattr(values, "name") for values in lists.values())
