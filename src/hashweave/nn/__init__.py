"""Layers that read their weights from a `hashweave.Memory`, and plain ones on the same kernels."""

from hashweave.nn import averaging, ddp, fsdp, functional_call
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

# torch's wrappers know only parameters and buffers. These hooks leave every other model as it is.
averaging.install()
ddp.install()
fsdp.install()
functional_call.install()
