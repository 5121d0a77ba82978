"""The hashed layers as functions of a memory's weight."""

from torch import Tensor

from hashweave.memory import Memory
from hashweave.ops.checks import check_tensor
from hashweave.ops.lookup import look_up
from hashweave.ops.prepare import make_lookup, shared_constants, single_ids, table_bags
from hashweave.schemes.hashing import table_salt
from hashweave.schemes.robe import Robe

__all__ = ["embedding", "embedding_bag"]


def _weight_and_salt(memory: Memory | Tensor, scheme: Robe) -> tuple[Tensor, Tensor]:
    weight = memory.weight if isinstance(memory, Memory) else memory
    check_tensor("the memory", weight)
    if scheme.seed is None:
        raise ValueError("a function has no layer to take a seed from: pass Robe(seed=...), or layer.scheme")
    return weight, shared_constants((table_salt(int(scheme.seed), ""),), weight.device)


def embedding(
    input: Tensor,
    memory: Memory | Tensor,
    embedding_dim: int,
    *,
    scheme: Robe,
    padding_idx: int | None = None,
    scale: float = 1.0,
    sparse: bool = False,
) -> Tensor:
    """What `hashweave.nn.HashedEmbedding` computes. The scheme must have a seed."""
    lookup = make_lookup(scheme, embedding_dim, padding_idx=padding_idx, scale=scale, sparse=sparse)
    weight, salt = _weight_and_salt(memory, scheme)
    return look_up(weight, single_ids(input, salt), lookup).view(*input.shape, lookup.dim)


def embedding_bag(
    input: Tensor,
    memory: Memory | Tensor,
    embedding_dim: int,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
    *,
    scheme: Robe,
    mode: str = "sum",
    padding_idx: int | None = None,
    include_last_offset: bool = False,
    scale: float = 1.0,
    sparse: bool = False,
) -> Tensor:
    """What `hashweave.nn.HashedEmbeddingBag` computes. The scheme must have a seed."""
    lookup = make_lookup(
        scheme,
        embedding_dim,
        mode=mode,
        padding_idx=padding_idx,
        include_last_offset=include_last_offset,
        scale=scale,
        sparse=sparse,
    )
    weight, salt = _weight_and_salt(memory, scheme)
    return look_up(weight, table_bags(input, offsets, per_sample_weights, salt), lookup).squeeze(1)
