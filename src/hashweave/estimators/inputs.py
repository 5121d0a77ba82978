"""From the `X`, `y` and `sample_weight` of scikit-learn's protocol to a dataset's source and settings."""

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
    is_text = isinstance(X, np.ndarray) and X.dtype.kind in "OUS" and str in map(type, X.astype(object).flat)
    dtype = None if is_text or has_ids else "numeric"
    return check_array(X, accept_sparse="csr", dtype=dtype, ensure_all_finite=False)


def label_texts(y: Any) -> tuple[np.ndarray, pa.Array]:
    """Return the distinct values of `y`, and all of it as text."""
    y = column_or_1d(y, warn=True)
    check_classification_targets(y)
    values, codes = np.unique(y, return_inverse=True)
    return values, pa.array(list(map(str, values)), pa.string()).take(codes)


def _unused_name(name: str, table: MemoryTable) -> str:
    return _unused_name(f"{name}_", table) if table.index.matches(name) else name


def as_source(X: Any, y: Any, sample_weight: Any, names: Mapping[str, Any]) -> tuple[Source, dict[str, Any]]:
    """Join the labels and the weights to `X`, as columns.

    `names` has the `label` and the `weight` that those columns must be called, where that is settled.
    Returns the source, and its `label`, `weight` and, if `y` holds values, `classes`.
    """
    if isinstance(y, list | tuple) and 0 < len(y) == sum(isinstance(name, str) for name in y):
        columns = () if as_paths(X) or scipy.sparse.issparse(X) else MemoryTable(X).columns
        if as_paths(X) or set(y) <= set(columns):
            if len(y) > 1:
                raise InputError(f"a model predicts one column, and y names {len(y)}")
            y = y[0]
    given = {"label": y, "weight": sample_weight}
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
        is_named = isinstance(getattr(y, "name", None), str) and y.name and not is_sparse
        settings["label"] = names.get("label") or (y.name if is_named else _unused_name(DEFAULT_LABEL, table))
        settings["classes"], extra[settings["label"]] = label_texts(y)
    if sample_weight is not None and "weight" not in settings:
        weights = np.asarray(sample_weight, np.float64)
        if weights.ndim != 1 or not weights.any():
            raise InputError("sample_weight must have one number for each row, and not all of them zero")
        name = WEIGHT if is_sparse else names.get("weight") or _unused_name("sample_weight", table)
        extra[name] = weights
        settings["weight"] = None if is_sparse else name
    return (SparseMemoryTable if is_sparse else MemoryTable)(X, extra), settings


def input_columns(schema: Schema) -> list[str]:
    """Return the columns of the `X` that a model was fitted on, in its order."""
    return [name for name, role in schema.roles.items() if role not in ("label", "weight")]


def typed_columns(X: Any) -> dict[str, str]:
    """Return the setting that a column's type calls for: a matrix holds numbers, and a category is an id."""
    if hasattr(X, "select_dtypes"):
        kinds = {
            str(name): kind.categories.dtype.kind for name, kind in X.select_dtypes("category").dtypes.items()
        }
        return {name: "categorical" for name in kinds if kinds[name] in "iu"}
    if not is_matrix(X) or scipy.sparse.issparse(X):
        return {}
    matrix = checked_matrix(X, has_ids=False)
    return dict.fromkeys(map(str, range(matrix.shape[1])), "numeric") if matrix.dtype.kind in "biuf" else {}


def class_values(table: MemoryTable, schema: Schema, values: Any) -> list[Any]:
    """Return a value for each of the schema's classes: one of those given, or else of the label's column."""
    if values is None:
        parts = (pending().columns[schema.label] for pending in table.read(table.require([schema.label])))
        distinct = (part if isinstance(part, list) else part.unique().to_pylist() for part in parts)
        values = set().union(*distinct)
    plain = (value.item() if isinstance(value, np.generic) else value for value in sorted(values, key=str))
    storable = (value for value in plain if isinstance(value, str | int | float))
    found = {class_number(str(value), schema.classes): value for value in storable}
    return [found.get(number, name) for number, name in enumerate(schema.class_names)]
