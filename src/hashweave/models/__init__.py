"""The models: a network on hashed or coded embeddings, a sparse linear model, or a blend of two."""

from typing import Any

from hashweave.data.schema import Schema
from hashweave.errors import InputError, setting
from hashweave.models.base import Model
from hashweave.models.blend import Blend
from hashweave.models.coded import CodedModel
from hashweave.models.hashed import HashedModel
from hashweave.models.linear import LinearModel
from hashweave.models.networks import network_names
from hashweave.models.table import TableModel

_BY_SCHEME: dict[str, type[Model]] = {"robe": HashedModel, "codes": CodedModel, "table": TableModel}


def model_class(name: str) -> type[Model]:
    names = [*network_names(), "linear"]
    if name not in names:
        raise InputError(f"{setting('model')} must be one of {', '.join(names)}, not {name!r}")
    return LinearModel if name == "linear" else HashedModel


def saved_class(architecture: dict[str, Any]) -> type[Model]:
    kind = model_class(architecture["network"])
    if "linear" in architecture:
        return Blend
    return _BY_SCHEME[architecture["scheme"]] if kind is HashedModel else kind


def default_model(schema: Schema) -> str:
    return "linear" if schema.sparse else "dcn"


def settings_of(architecture: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that a saved architecture was built with."""
    dim = {"dim": architecture["dim"]} if "dim" in architecture else {}
    return {"model": architecture["network"]} | dim | architecture.get("sizes", {})
