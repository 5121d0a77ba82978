"""Layers that read their weights from a `hashweave.Memory`, and plain ones on the same kernels."""

from hashweave.nn.collection import HashedEmbeddingCollection
from hashweave.nn.embedding import HashedEmbedding, HashedEmbeddingBag
from hashweave.nn.index_linear import IndexLinear
from hashweave.nn.plain import Embedding, EmbeddingBag

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "HashedEmbedding",
    "HashedEmbeddingBag",
    "HashedEmbeddingCollection",
    "IndexLinear",
]
