"""Layers that read their weights from a `hashweave.Memory`, and plain ones on the same kernels."""

from hashweave.nn.bag_collection import HashedEmbeddingBagCollection
from hashweave.nn.collection import HashedEmbeddingCollection
from hashweave.nn.dense import DotInteraction, LinearReLU
from hashweave.nn.embedding import HashedEmbedding, HashedEmbeddingBag
from hashweave.nn.index_linear import IndexLinear
from hashweave.nn.linear import HashedLinear
from hashweave.nn.plain import Embedding, EmbeddingBag

__all__ = [
    "DotInteraction",
    "Embedding",
    "EmbeddingBag",
    "HashedEmbedding",
    "HashedEmbeddingBag",
    "HashedEmbeddingBagCollection",
    "HashedEmbeddingCollection",
    "HashedLinear",
    "IndexLinear",
    "LinearReLU",
]
