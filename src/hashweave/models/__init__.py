"""The models: a network on hashed or coded embeddings, a sparse linear model, a blend, or a recommender."""

from typing import Any

from hashweave.models.base import Model
from hashweave.models.blend import Blend
from hashweave.models.coded import CodedModel
from hashweave.models.hashed import HashedModel
from hashweave.models.linear import LinearModel
from hashweave.models.networks import network_names
from hashweave.models.retrieval.encoders import ENCODERS
from hashweave.models.retrieval.towers import TwoTowers
from hashweave.models.table import TableModel

_BY_SCHEME: dict[str, type[Model]] = {"robe": HashedModel, "codes": CodedModel, "table": TableModel}


def model_class(name: str) -> type[Model]:
    return TwoTowers if name in ENCODERS else LinearModel if name == "linear" else HashedModel


def row_model_names() -> list[str]:
    return [*network_names(), "linear"]


def saved_class(architecture: dict[str, Any]) -> type[Model]:
    kind = model_class(architecture["network"])
    if "linear" in architecture:
        return Blend
    return _BY_SCHEME[architecture["scheme"]] if kind is HashedModel else kind


def settings_of(architecture: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that a saved architecture was built with."""
    dim = {"dim": architecture["dim"]} if "dim" in architecture else {}
    return {"model": architecture["network"]} | dim | architecture.get("sizes", {})
