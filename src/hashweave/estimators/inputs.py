"""From the `X`, `y` and `sample_weight` of scikit-learn's protocol to a dataset's source and settings."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from hashweave.config import DEFAULT_LABEL
from hashweave.data.dataset import Source, as_paths
from hashweave.data.names import WEIGHT, fold, repeated, some
from hashweave.data.schema import Schema
from hashweave.data.sources.memory import MemoryTable, SparseMemoryTable, named_columns
from hashweave.data.values.labels import class_number, if_amounts
from hashweave.errors import InputError

logger = logging.getLogger(__name__)


def is_matrix(X: Any) -> bool:
    """Tell whether the columns have no names."""
    first = X[0] if isinstance(X, list | tuple) and X else X
    is_frame = hasattr(X, "columns") or hasattr(X, "__arrow_c_stream__")
    return not is_frame and not isinstance(first, Mapping | str | os.PathLike)


def checked_matrix(X: Any, has_ids: bool) -> Any:
    """Return a two-dimensional array or CSR matrix. Without text or ids, it holds numbers."""
    X = np.array(X, object) if isinstance(X, list | tuple) else X  # or one word would make all values text
    cells = X.flat if isinstance(X, np.ndarray) and X.dtype.kind in "OUS" else ()
    dtype = None if has_ids or any(isinstance(cell, str) for cell in cells) else "numeric"
    return check_array(X, accept_sparse="csr", dtype=dtype, ensure_all_finite=False)


def _column(table: MemoryTable, name: str) -> np.ndarray:
    parts = (pending().columns[name] for pending in table.read(table.require([name])))
    return np.concatenate([np.asarray(part, object if isinstance(part, list) else None) for part in parts])


def _unused_name(name: str, table: MemoryTable) -> str:
    return _unused_name(f"{name}_", table) if table.index.matches(name) else name


def as_tuple(names: str | Sequence[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _named_targets(y: Any, X: Any) -> str | tuple[str, ...] | None:
    """Return the columns that `y` names, or None if it holds values."""
    if isinstance(y, str):
        return y
    if not isinstance(y, list | tuple) or set(map(type, y)) != {str} or scipy.sparse.issparse(X):
        return None
    if as_paths(X):
        return tuple(y)
    table = MemoryTable(X)
    known = [bool(table.index.matches(name)) for name in y[: len(table.columns) + 1]]
    # Labels, too, may be spelled as some column is. But those would repeat.
    return tuple(y) if any(known) and len(set(y)) == len(y) <= len(table.columns) else None


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    if object in (first.dtype, second.dtype):  # whose blanks are of many kinds
        return list(map(str, first)) == list(map(str, second))
    return np.array_equal(first, second, equal_nan=True)


def _target_columns(y: Any) -> list[tuple[str, Any]]:
    """Return each column of `y` with its name, or a blank for one that has none."""
    if isinstance(y, Mapping) or hasattr(y, "columns"):
        is_named = all(isinstance(name, str) for name in (y.columns if hasattr(y, "iloc") else ()))
        return [(name * is_named, column) for name, column in named_columns(y)]
    if isinstance(getattr(y, "name", None), str):
        return [(y.name, y)]
    matrix = np.array(y, object) if isinstance(y, list | tuple) else np.asarray(y)
    return [("", column) for column in matrix.T] if matrix.ndim == 2 and matrix.shape[1] > 1 else [("", y)]


def _is_column_of(table: MemoryTable, name: str, values: Any) -> bool:
    """A series that was computed from a feature has its name too, so the values must tell."""
    if not name or name not in table.columns:
        return False
    return _are_equal(_column(table, name), _column(MemoryTable({name: values}), name))


def _matched(given: Sequence[str], known: Sequence[str]) -> Sequence[str] | None:
    """Return a model's name for each given target, or None if the names are all new."""
    by_fold = {fold(name).rstrip("_"): name for name in known}  # the mark is `_unused_name`'s
    found = [name if name in known else by_fold.get(fold(name).rstrip("_")) for name in given]
    if len(given) != len(known) or (any(found) and set(found) != set(known)):
        raise InputError(f"the model's targets are {some(known)}, and y has {some(given)}")
    return list(map(str, found)) if any(found) else None


def _named_values(y: Any, table: MemoryTable, known: Sequence[str]) -> dict[str, Any]:
    """Return the targets' columns, under the `known` names if there are any. None of them hides a feature."""
    columns = _target_columns(y)
    given = [name for name, _ in columns]
    is_inside = [_is_column_of(table, *pair) for pair in columns]
    if known and not all(is_inside):
        return dict(zip(_matched(given, known) or known, (values for _, values in columns), strict=True))
    named = {}
    for index, (name, values) in enumerate(columns):
        if not is_inside[index]:
            if name and table.index.matches(name):
                logger.warning(
                    f"X has a column {name!r} that is not y, and is a feature. drop= would hide it"
                )
            name = _unused_name(name or DEFAULT_LABEL + f"_{index}" * (len(columns) > 1), table)
        named[name] = values
    if len(named) < len(columns):
        raise InputError(f"y has several columns named {repeated(given)}")
    return named


def _as_classes(y: Any) -> tuple[pa.Array, np.ndarray]:
    """Return one label's column as text, and its classes."""
    values = column_or_1d(y, warn=True)
    if values.dtype == object and any(label is None or label != label for label in values):
        raise InputError("y has a missing label. Leave those rows out")
    if values.dtype.kind == "f" and (np.isfinite(values) & (values != values.round())).any():
        raise InputError(f"Unknown label type: y is continuous. {if_amounts()}")
    check_classification_targets(values)
    classes, codes = np.unique(values, return_inverse=True)
    return pa.array(list(map(str, classes)), pa.string()).take(codes), classes


def as_source(
    X: Any, y: Any, sample_weight: Any, task: str, targets: Sequence[str] = (), weight: str | None = None
) -> tuple[Source, dict[str, Any]]:
    """Join targets and weights that are given as values to `X`, under these names if there are any.

    Returns the source, and its `label`, `weight` and, if `y` holds the values of one label, `classes`.
    """
    named = {
        "label": _named_targets(y, X),
        "weight": sample_weight if isinstance(sample_weight, str) else None,
    }
    settings: dict[str, Any] = {key: names for key, names in named.items() if names is not None}
    has_values = y is not None and "label" not in settings
    has_weights = sample_weight is not None and "weight" not in settings
    paths = as_paths(X)
    if paths and (has_values or has_weights):
        raise InputError("with files, y and sample_weight must be the names of their columns")
    if paths:
        return paths, settings
    is_sparse = scipy.sparse.issparse(X)
    table = MemoryTable({} if is_sparse else X)
    extra: dict[str, Any] = {}
    if has_values:
        extra = _named_values(y, table, targets)
        first, *others = extra
        if not others and task == "classify":
            extra[first], settings["classes"] = _as_classes(extra[first])
        elif not others:
            extra[first] = column_or_1d(extra[first], warn=True)
        settings["label"] = tuple(extra)
    if has_weights:
        weights = np.asarray(sample_weight, np.float64)
        if weights.ndim != 1 or not weights.any():
            raise InputError("sample_weight must have one number for each row, and not all of them zero")
        name = WEIGHT if is_sparse else weight or _unused_name("sample_weight", table)
        extra[name] = weights
        settings["weight"] = None if is_sparse else name
    return (SparseMemoryTable if is_sparse else MemoryTable)(X, extra), settings


def add_groups(source: Source, groups: Any) -> str:
    """Join each row's group to rows in memory, and return the name of their column."""
    if not isinstance(source, MemoryTable):
        raise InputError("with files, group must be the name of a column")
    name = _unused_name("group", source)
    source.add_column(name, groups)
    return name


def _renamed_targets(schema: Schema, given: tuple[str, ...]) -> Schema:
    """Targets are matched by their names, or if those are all new, by their order."""
    old = schema.targets
    if len(given) == 1 < len(old):
        given = tuple(name.strip() for name in given[0].split(","))
    matched = _matched(given, old)
    if matched is not None and all(fold(new) == fold(name) for new, name in zip(given, matched, strict=True)):
        return schema
    if matched is not None:
        given = tuple(given[matched.index(name)] for name in old)
    features = [name for name in given if name in schema.features]
    if features:
        raise InputError(f"the model reads column {features[0]!r} as a feature, so y cannot name it")
    others = dict(zip(given[1:], schema.other_targets.values(), strict=True))
    scales = dict(zip(given, schema.scales.values(), strict=False))
    return dataclasses.replace(schema, label=given[0], other_targets=others, scales=scales)


def retargeted(schema: Schema, source: Source, settings: Mapping[str, Any]) -> Schema:
    """Adapt a trained schema to rows whose targets and weights are in other columns, or absent."""
    old = {*schema.targets, schema.weight or schema.label}
    gone = {name for name in old if isinstance(source, MemoryTable) and not source.find(name)}
    weight = settings.get("weight", None if schema.weight in gone else schema.weight)
    reasons = {name: reason for name, reason in schema.reasons.items() if name not in gone}
    schema = _renamed_targets(schema, as_tuple(settings.get("label", schema.targets)))
    return dataclasses.replace(schema, weight=WEIGHT if schema.sparse else weight, reasons=reasons)


def input_columns(schema: Schema) -> list[str]:
    """Return the columns of the `X` that a model was fitted on, in its order."""
    return [name for name, role in schema.roles.items() if role not in ("label", "weight")]


def typed_columns(X: Any) -> dict[str, str]:
    """Return the setting that a column's type calls for, where its values could mislead."""
    if hasattr(X, "select_dtypes"):
        blank = [name for name, column in X.select_dtypes("floating").items() if column.isna().all()]
        kinds = dict.fromkeys([*blank, *X.select_dtypes("timedelta")], "numeric")
        for name, kind in X.select_dtypes("category").dtypes.items():
            if str(kind.categories.dtype).lower().startswith(("int", "uint", "interval")):
                kinds[name] = "categorical"
        return {str(name): kind for name, kind in kinds.items()}
    if not is_matrix(X) or scipy.sparse.issparse(X):
        return {}
    matrix = checked_matrix(X, has_ids=False)
    return dict.fromkeys(map(str, range(matrix.shape[1])), "numeric") if matrix.dtype.kind in "biuf" else {}


def class_values(table: MemoryTable, schema: Schema, values: Any) -> list[Any]:
    """Return a value for each of the schema's classes: one of those given, or else of the label's column."""
    values = set(_column(table, schema.label).tolist() if values is None else np.asarray(values).tolist())
    storable = (value for value in sorted(values, key=str) if isinstance(value, str | int | float))
    found = {class_number(str(value), schema.classes): value for value in storable}
    return [found.get(number, name) for number, name in enumerate(schema.class_names)]
