"""Turns TorchRec's EmbeddingBagCollections into hashed ones, around the tables that `compress` replaces."""

import math
from typing import Any

from torch import nn

from hashweave.compression.choose import Weight
from hashweave.nn.bag_collection import HashedEmbeddingBagCollection, common_scheme
from hashweave.schemes import Robe


def find_collections(model: nn.Module, hashed: list[Weight]) -> dict[nn.Module, list[Weight]]:
    """Each collection with its hashed tables, but for tied ones. A subclass keeps its own forward."""
    untied = {weight.holders[0].module: weight for weight in hashed if len(weight.holders) == 1}
    found = {}
    for module in model.modules():
        kind = type(module)
        if kind.__name__ == "EmbeddingBagCollection" and kind.__module__.startswith("torchrec.modules."):
            weights = [untied[table] for table in module.modules() if table in untied]
            if weights:
                found[module] = weights
    return found


def common_settings(weights: list[Weight], spreads: dict[Weight, float]) -> tuple[Robe, float]:
    """One launch needs one chunk and one spread. Each table counts alike, as it does in the output."""
    scheme = common_scheme(Robe(), [weight.as_matrix.shape[1] for weight in weights])
    return scheme, math.hypot(*(spreads[weight] for weight in weights)) / math.sqrt(len(weights))


def install_collection(module: Any) -> None:
    """The module changes class, as its tables have."""
    module.__class__ = HashedEmbeddingBagCollection
    module._set_up(output_dtype=None)
