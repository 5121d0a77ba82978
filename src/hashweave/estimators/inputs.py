"""From the `X`, `y` and `sample_weight` of scikit-learn's protocol to a dataset's source and settings."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from hashweave.config import DEFAULT_LABEL
from hashweave.data.dataset import Source
from hashweave.data.names import WEIGHT
from hashweave.data.schema import Schema
from hashweave.data.sources.memory import MemoryTable, SparseMemoryTable
from hashweave.data.values.labels import class_number
from hashweave.errors import InputError


def as_paths(X: Any) -> list[Any] | None:
    items = X if isinstance(X, list | tuple) else [X]
    return list(items) if items and isinstance(items[0], str | os.PathLike) else None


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


def _as_one_name(y: Any, X: Any) -> Any:
    """Take a list of column names for the name that it holds."""
    if not isinstance(y, list | tuple) or set(map(type, y)) != {str} or scipy.sparse.issparse(X):
        return y
    if not as_paths(X) and not set(y) <= set(MemoryTable(X).columns):
        return y
    if len(y) > 1:
        raise InputError(f"a model predicts one column, and y names {len(y)}")
    return y[0]


def as_source(X: Any, y: Any, sample_weight: Any, names: Mapping[str, Any]) -> tuple[Source, dict[str, Any]]:
    """Join labels and weights that are given as values to `X`, under the `label` and `weight` of `names`.

    Returns the source, and its `label`, `weight` and, if `y` holds values, `classes`.
    """
    given = {"label": _as_one_name(y, X), "weight": sample_weight}
    settings: dict[str, Any] = {key: value for key, value in given.items() if isinstance(value, str)}
    paths = as_paths(X)
    if paths:
        if any(value is not None and not isinstance(value, str) for value in given.values()):
            raise InputError("with files, y and sample_weight must be the names of their columns")
        return paths, settings
    is_sparse = scipy.sparse.issparse(X)
    table = MemoryTable({} if is_sparse else X)
    extra = {}
    if y is not None and "label" not in settings:
        labels = column_or_1d(y, warn=True)
        if labels.dtype == object and any(label is None or label != label for label in labels):
            raise InputError("y has a missing label. Leave those rows out")
        check_classification_targets(labels)
        name = y.name if isinstance(getattr(y, "name", None), str) and not is_sparse else ""
        # A series that was computed from a feature has its name too, so the values must tell.
        if name not in table.columns or not np.array_equal(_column(table, name), labels):
            name = names.get("label") or _unused_name(name or DEFAULT_LABEL, table)
        settings["label"] = name
        settings["classes"], codes = np.unique(labels, return_inverse=True)
        extra[name] = pa.array(list(map(str, settings["classes"])), pa.string()).take(codes)
    if sample_weight is not None and "weight" not in settings:
        weights = np.asarray(sample_weight, np.float64)
        if weights.ndim != 1 or not weights.any():
            raise InputError("sample_weight must have one number for each row, and not all of them zero")
        name = WEIGHT if is_sparse else names.get("weight") or _unused_name("sample_weight", table)
        extra[name] = weights
        settings["weight"] = None if is_sparse else name
    return (SparseMemoryTable if is_sparse else MemoryTable)(X, extra), settings


def retargeted(schema: Schema, source: Source, settings: Mapping[str, Any]) -> Schema:
    """Adapt a trained schema to rows whose labels and weights are in other columns, or absent."""
    label = settings.get("label", schema.label)
    if label in schema.features:
        raise InputError(f"the model reads column {label!r} as a feature, so y cannot name it")
    old = {schema.label, schema.weight or schema.label}
    gone = {name for name in old if isinstance(source, MemoryTable) and not source.find(name)}
    weight = settings.get("weight", None if schema.weight in gone else schema.weight)
    reasons = {name: reason for name, reason in schema.reasons.items() if name not in gone}
    weight = WEIGHT if schema.sparse else weight
    return dataclasses.replace(schema, label=label, weight=weight, reasons=reasons)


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
