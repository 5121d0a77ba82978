"""The forward. Autograd can differentiate it, and tracers see only PyTorch's own operators."""

import torch
from torch import Tensor

from hashweave.backends.int8 import read_int8, weight_count
from hashweave.backends.lookup import Bags, Lookup, batch_size, sum_dtype
from hashweave.backends.mixed import groups_of
from hashweave.backends.reference.entries import Entries, list_entries, sums_by_row


def read_vectors(memory: Tensor, entries: Entries, scale: float) -> Tensor:
    addresses = entries.addresses.reshape(-1)
    if memory.dtype == torch.int8:
        weights = read_int8(memory, addresses)
    else:  # widened before it is indexed, so that autograd too adds repeats in full precision
        weights = memory.reshape(-1).to(sum_dtype(memory.dtype)).index_select(0, addresses)
    return weights.view(entries.signs.shape) * entries.signs * scale


def _first_maxima(vectors: Tensor, entries: Entries) -> Tensor:
    """[rows + 1, dim]: the position of the first NaN, or else of the first maximum; -1 for no ids."""
    shape = (entries.counts.shape[0], vectors.shape[1])
    rows = entries.rows[:, None].expand_as(vectors)
    is_nan = vectors.isnan()
    has_nan = rows.new_zeros(shape).scatter_add(0, rows, is_nan.long()) > 0
    numbers = vectors.masked_fill(is_nan, -torch.inf)
    largest = vectors.new_full(shape, -torch.inf).scatter_reduce(0, rows, numbers, "amax")
    wins = is_nan | (~has_nan[entries.rows] & (vectors == largest[entries.rows]))
    none = vectors.shape[0]
    positions = torch.where(wins, torch.arange(none, device=vectors.device)[:, None], none)
    first = rows.new_full(shape, none).scatter_reduce(0, rows, positions, "amin")
    return torch.where(first == none, -1, first)


def _gather_groups(memory: Tensor, bags: Bags, lookup: Lookup) -> Tensor:
    wide = sum_dtype(memory.dtype)
    output = memory.new_zeros((batch_size(bags, lookup), lookup.features * lookup.dim), dtype=wide)
    for group_bags, group in groups_of(bags, lookup):
        vectors = gather(memory, wide, group_bags, group)[0]  # zeros, for a feature that no field has
        columns = torch.arange(output.shape[1], device=memory.device).unfold(0, group.dim, lookup.dim)
        output = output.index_add(1, columns.flatten(), vectors.flatten(1))
    return output.unflatten(1, (lookup.features, lookup.dim))


def gather(memory: Tensor, dtype: torch.dtype, bags: Bags, lookup: Lookup) -> tuple[Tensor, Tensor | None]:
    if lookup.group_dims:
        return _gather_groups(memory, bags, lookup).to(dtype), None
    entries = list_entries(bags, lookup, weight_count(memory))
    vectors = read_vectors(memory, entries, lookup.scale)
    if lookup.stages > 1:
        vectors = vectors.unflatten(1, (lookup.stages, lookup.dim)).sum(1)
    shape = (batch_size(bags, lookup), lookup.features, lookup.dim)
    if lookup.mode == "max":
        winners = _first_maxima(vectors.detach(), entries)[:-1]
        pooled = torch.nn.functional.pad(vectors, (0, 0, 1, 0)).gather(0, winners + 1)
        return pooled.view(shape).to(dtype), winners.view(shape).int()
    if bags.weights is not None:
        counted = entries.rows < shape[0] * shape[1]
        vectors = vectors * torch.where(counted, bags.weights.reshape(-1), 0).to(vectors.dtype)[:, None]
    if bags.offsets is None and lookup.padding_idx is None:
        width = bags.ids.shape[2]
        is_single = isinstance(width, int) and width == 1
        pooled = vectors if is_single else vectors.view(shape[0] * shape[1], width, lookup.dim).sum(1)
    else:
        pooled = sums_by_row(vectors, entries.rows, entries.counts.shape[0])[:-1]
    if lookup.mode == "mean":
        pooled = pooled / entries.counts[:-1].clamp(min=1)[:, None]
    return pooled.view(shape).to(dtype), None
