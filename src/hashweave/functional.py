"""Layers as functions. The hashed ones take a memory's weight."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hashweave._compat import is_traced, never_compiled
from hashweave.backends.lookup import Lookup
from hashweave.memory import Memory
from hashweave.ops.checks import check_tensor
from hashweave.ops.interaction import dot_interaction
from hashweave.ops.lookup import look_up
from hashweave.ops.prepare import (
    check_memory_suits,
    lasting_copy,
    make_lookup,
    reshaped,
    shared_constants,
    single_ids,
    table_bags,
)
from hashweave.ops.table_bias import look_up_with_bias
from hashweave.schemes.base import Scheme
from hashweave.schemes.hashing import UNNAMED_TABLE, table_salt
from hashweave.schemes.robe import Robe, has_table_bias

__all__ = ["dot_interaction", "embedding", "embedding_bag"]

_tensors_by_scheme = WeakIdKeyDictionary()


@never_compiled
def _scheme_tensors(scheme: Scheme, dim: int, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """A scheme's constants and fixed memory on a device, made once for as long as the scheme lives."""
    kept = {} if is_traced() else _tensors_by_scheme.setdefault(scheme, {})
    key = (dim, device, torch.get_default_dtype())
    if key not in kept:
        constants = scheme._filled_in(dim, UNNAMED_TABLE, lambda seed: int(seed or 0))._constants(
            dim, UNNAMED_TABLE
        )
        fixed = None if scheme._learns else lasting_copy(scheme._fixed_memory(), device, key[2])
        kept[key] = lasting_copy(constants, device), fixed
    return kept[key]


def _weight_and_constants(
    ids: Tensor, memory: Memory | Tensor | None, scheme: Scheme, lookup: Lookup
) -> tuple[Tensor, Tensor]:
    check_memory_suits(scheme, memory is not None, lookup.sparse)
    if getattr(scheme, "seed", 0) is None:
        raise ValueError("a function has no layer to take a seed from: pass Robe(seed=...), or layer.scheme")
    weight = ids if memory is None else memory.weight if isinstance(memory, Memory) else memory
    check_tensor("the ids" if memory is None else "the memory", weight)
    if isinstance(scheme, Robe):
        return weight, shared_constants((table_salt(int(scheme.seed or 0), ""),), weight.device)
    constants, fixed = _scheme_tensors(scheme, lookup.dim, weight.device)
    return weight if fixed is None else fixed, constants


def embedding(
    input: Tensor,
    memory: Memory | Tensor | None,
    embedding_dim: int,
    *,
    scheme: Scheme,
    padding_idx: int | None = None,
    scale: float = 1.0,
    sparse: bool = False,
) -> Tensor:
    """Look up each id's vector in a memory, as `hashweave.nn.HashedEmbedding` does.

    Args:
        input: Int32 or int64 ids of any shape.
        memory: A `Memory`, or any tensor of floats. None with `RandomSigns`.
        embedding_dim: The length of a vector.
        scheme: Where each id's weights lie. It must have a seed, as a layer's `scheme` has.
        padding_idx: An id that gives zeros and gets no gradient.
        scale: Multiplies every vector.
        sparse: Gives the memory a sparse gradient, so that a step moves only the rows that were read.

    Returns:
        [..., embedding_dim].

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If the scheme has no seed, or shapes, settings or devices do not fit.

    Examples:
        >>> layer = hw.nn.HashedEmbedding(hw.Memory("4kB"), 16)
        >>> ids = torch.tensor([7, 10**15])
        >>> torch.equal(hw.functional.embedding(ids, layer.memory, 16, scheme=layer.scheme), layer(ids))
        True
    """
    lookup = make_lookup(scheme, embedding_dim, padding_idx=padding_idx, scale=scale, sparse=sparse)
    weight, constants = _weight_and_constants(input, memory, scheme, lookup)
    read = look_up_with_bias if has_table_bias(scheme) else look_up
    return reshaped(read(weight, single_ids(input, constants), lookup), *input.shape, lookup.dim)


def embedding_bag(
    input: Tensor,
    memory: Memory | Tensor | None,
    embedding_dim: int,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
    *,
    scheme: Scheme,
    mode: str = "sum",
    padding_idx: int | None = None,
    include_last_offset: bool = False,
    scale: float = 1.0,
    sparse: bool = False,
) -> Tensor:
    """Pool bags of ids from a memory, as `hashweave.nn.HashedEmbeddingBag` does.

    Args:
        input: Int32 or int64 ids: [bags, length], or flat with `offsets`.
        memory: A `Memory`, or any tensor of floats. None with `RandomSigns`.
        embedding_dim: The length of a vector.
        offsets: The start of each bag among flat ids, or None for ids of [bags, length].
        per_sample_weights: A factor for each id, shaped as the ids. It needs mode="sum".
        scheme: Where each id's weights lie. It must have a seed, as a layer's `scheme` has.
        mode: How a bag is pooled: "sum", "mean" or "max". An empty bag gives zeros.
        padding_idx: An id that gives zeros, counts in no mean and gets no gradient.
        include_last_offset: `offsets` ends with the end of the last bag. Ids past that are left out.
        scale: Multiplies every vector.
        sparse: Gives the memory a sparse gradient, so that a step moves only the rows that were read.

    Returns:
        [bags, embedding_dim].

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If the scheme has no seed, or shapes, settings or devices do not fit.

    Examples:
        >>> scheme = hw.schemes.Robe(signed=False, seed=0)
        >>> hw.functional.embedding_bag(torch.tensor([[1, 2, 3]]), torch.ones(100), 4, scheme=scheme).tolist()
        [[3.0, 3.0, 3.0, 3.0]]
    """
    lookup = make_lookup(
        scheme,
        embedding_dim,
        mode=mode,
        padding_idx=padding_idx,
        include_last_offset=include_last_offset,
        scale=scale,
        sparse=sparse,
    )
    weight, constants = _weight_and_constants(input, memory, scheme, lookup)
    read = look_up_with_bias if has_table_bias(scheme) else look_up
    return read(weight, table_bags(input, offsets, per_sample_weights, constants), lookup, squeezes=True)
