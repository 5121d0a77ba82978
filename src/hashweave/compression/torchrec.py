"""Turns TorchRec's EmbeddingBagCollections into hashed ones, around the tables that `compress` replaces."""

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


def schemes_for(collections: dict[nn.Module, list[Weight]]) -> dict[Weight, Robe]:
    """Choose one chunk for all of a collection's tables, as a single launch needs."""
    return {
        weight: common_scheme(Robe(), [table.as_matrix.shape[1] for table in tables])
        for tables in collections.values()
        for weight in tables
    }


def install_collection(module: Any) -> None:
    """Change a TorchRec collection's class in place, after its tables have been replaced."""
    module.__class__ = HashedEmbeddingBagCollection
    module._set_up(output_dtype=None)
