"""Layers that read their weights from a `hashweave.Memory`."""

from hashweave.nn.collection import HashedEmbeddingCollection
from hashweave.nn.embedding import HashedEmbedding, HashedEmbeddingBag

__all__ = ["HashedEmbedding", "HashedEmbeddingBag", "HashedEmbeddingCollection"]
