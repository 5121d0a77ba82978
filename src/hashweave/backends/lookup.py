"""What every backend's gather and scatter are given.

A scheme is two functions in each backend's addresses.py. Its *key* function turns an id and its feature
into a 64-bit key; equal keys have equal vectors. Its *code* function turns a key and a chunk's index into
`2 * slot + negative`: that chunk is the memory's run from `slot * align`, negated if `negative` is 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

NORM_MARGIN = 1e-7  # added to a row's norm before `max_norm` is divided by it


class Lookup(NamedTuple):
    """The settings of a lookup. Kernels are specialised on them, so none varies with the batch.

    Layers build these tuples anew: in torch 2.11, a result of `_replace` cannot outlive a graph break.
    """

    scheme: str  # a name in the backend's SCHEMES
    dim: int
    chunk: int
    align: int
    signed: bool
    scale: float
    features: int
    mode: str = "sum"
    padding_idx: int | None = None
    include_last_offset: bool = False
    sparse: bool = False
    rows: int | None = None  # if given, `id - first_id` must be a row's number, and is what the scheme sees
    first_id: int = 0
    reads_padding: bool = False  # the padding id gives its vector, and lacks only a gradient
    by_frequency: bool = False  # an id's gradient is divided by its count in the batch
    stages: int = 1  # a vector is the sum of so many, whose chunks' indices count on from one to the next
    codebook_numel: int = 0  # if not 0, the memory must have exactly so many elements
    group_dims: tuple[int, ...] = ()  # for tables that differ in dim or pooling: see mixed.py
    group_means: tuple[bool, ...] = ()


class Bags(NamedTuple):
    """The tensors of a lookup, but for the memory. Its result is [batch, features, dim]."""

    ids: Tensor  # [batch, features, length] without offsets; with them flat, and feature-major
    offsets: Tensor | None  # where bag `field * batch + sample` starts
    weights: Tensor | None  # shaped as ids
    field_features: Tensor | None  # each input field's feature, or -1 to skip it; None if they are the same
    constants: Tensor | None  # int64 words for the scheme's functions; for Robe, a salt for each feature


# A gather whose settings are fixed, for a memory and bags of the kinds that it was made for. It gives None if
# it cannot serve them after all.
BoundGather = Callable[[Tensor, Bags], Tensor | None]


def table_lookup(
    rows: int | None, dim: int, *, mode: str = "sum", padding_idx: int | None = None,
    include_last_offset: bool = False, sparse: bool = False, first_id: int = 0, reads_padding: bool = False,
    by_frequency: bool = False,
) -> Lookup:  # fmt: skip
    """A plain table: the scheme whose one chunk is the row that the id names."""
    return Lookup(
        "table", dim, dim, dim, False, 1.0, 1, mode, padding_idx, include_last_offset, sparse, rows, first_id,
        reads_padding, by_frequency,
    )  # fmt: skip


def forward_lookup(lookup: Lookup) -> Lookup:
    is_changed = lookup.reads_padding and lookup.padding_idx is not None
    return lookup._replace(padding_idx=None) if is_changed else lookup


def side_by_side(lookup: Lookup) -> Lookup:
    """Return the lookup whose vectors are its stages' vectors, one after another."""
    return lookup if lookup.stages == 1 else lookup._replace(dim=lookup.stages * lookup.dim, stages=1)


def chunk_count(lookup: Lookup) -> int:
    return -(-lookup.dim // lookup.chunk)


def slot_count(lookup: Lookup, numel: int) -> int:
    """Return the number of starts at which a whole chunk fits."""
    return (numel - lookup.chunk) // lookup.align + 1


def field_count(bags: Bags, lookup: Lookup) -> int:
    return lookup.features if bags.field_features is None else bags.field_features.shape[-1]


def batch_size(bags: Bags, lookup: Lookup) -> int:
    if bags.offsets is None:
        return bags.ids.shape[0]
    return (bags.offsets.shape[0] - int(lookup.include_last_offset)) // field_count(bags, lookup)


def ids_in_bags(bags: Bags, lookup: Lookup) -> Tensor | None:
    """Return which ids lie before the last offset, or None if all must."""
    if bags.offsets is None or not lookup.include_last_offset:
        return None
    return torch.arange(bags.ids.shape[0], device=bags.ids.device) < bags.offsets[-1]


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def code_dtype(numel: int) -> torch.dtype:
    """The narrowest type that holds every code and address of a memory."""
    return torch.int32 if numel < 2**30 else torch.int64


def empty_results(
    bags: Bags, lookup: Lookup, dtype: torch.dtype, allocate: Callable[..., Tensor] = Tensor.new_empty
) -> tuple[Tensor, Tensor | None]:
    """Allocate the pooled vectors, and in max mode the position of the id that won each element."""
    shape = (batch_size(bags, lookup), lookup.features, lookup.dim)
    winners = allocate(bags.ids, shape, dtype=torch.int32) if lookup.mode == "max" else None
    return allocate(bags.ids, shape, dtype=dtype), winners


def readable_gradient(grad: Tensor, lookup: Lookup) -> tuple[Tensor, tuple[int, int]]:
    """The gradient with dense rows, and its strides between samples and between features.

    A slice of a concatenation costs no copy, except in max mode, where it shares an index with `winners`.
    """
    if lookup.mode == "max" or (grad.stride(2) != 1 and lookup.dim > 1):
        grad = grad.contiguous()
    batch, features, _ = grad.shape
    return grad, (grad.stride(0) if batch > 1 else 0, grad.stride(1) if features > 1 else 0)
