"""The memory's gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hashweave.backends.lookup import Bags, Lookup, sum_dtype
from hashweave.backends.reference.entries import entry_gradients, list_entries
from hashweave.backends.rows import Contribution, RowGradient, widest_row


def _contributions(
    grad: Tensor, winners: Tensor | None, numel: int, dtype: torch.dtype, bags: Bags, lookup: Lookup
) -> tuple[Tensor, Tensor]:
    """Flat addresses, and what to add at each, for the ids that count."""
    entries = list_entries(bags, lookup, numel)
    values = entry_gradients(grad, entries, dtype) * entries.signs * lookup.scale
    if bags.weights is not None:
        values = values * bags.weights.reshape(-1, 1).to(dtype)
    if lookup.mode == "mean":
        values = values / entries.counts[entries.rows, None]
    if lookup.mode == "max":
        assert winners is not None
        positions = torch.arange(len(values), device=grad.device)[:, None]
        values = torch.where(entry_gradients(winners, entries, torch.int64) == positions, values, 0)
    counted = entries.rows < len(entries.counts) - 1
    return entries.addresses[counted].reshape(-1), values[counted].reshape(-1)


def add_scatter(target: Tensor, grad: Tensor, winners: Tensor | None, bags: Bags, lookup: Lookup) -> None:
    target.index_add_(0, *_contributions(grad, winners, len(target), target.dtype, bags, lookup))


def scatter(
    grad: Tensor, winners: Tensor | None, numel: int, dtype: torch.dtype, bags: Bags, lookup: Lookup
) -> Tensor:
    addresses, values = _contributions(grad, winners, numel, sum_dtype(dtype), bags, lookup)
    return values.new_zeros(numel).index_add_(0, addresses, values).to(dtype)


def sum_rows(
    parts: Sequence[Contribution], numel: int, width: int, dtype: torch.dtype, in_order: bool = False
) -> RowGradient:
    """The gradient of several lookups in one parameter. `in_order` asks for the same bits on every run."""
    shares = [_contributions(part.grad, part.winners, numel, dtype, part.bags, part.lookup) for part in parts]
    addresses = torch.cat([addresses for addresses, _ in shares])
    indices, ranks = torch.unique(addresses // width, return_inverse=True)
    values = addresses.new_zeros((len(indices), width), dtype=dtype)
    values.view(-1).index_add_(
        0, ranks * width + addresses % width, torch.cat([share for _, share in shares])
    )
    return RowGradient(values, indices)


def scatter_sparse(
    grad: Tensor, winners: Tensor | None, numel: int, dtype: torch.dtype, bags: Bags, lookup: Lookup
) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO gradient, in the widest rows that the lookup allows."""
    part = Contribution(grad, winners, bags, lookup)
    values, indices, _ = sum_rows([part], numel, widest_row(lookup), sum_dtype(dtype))
    assert indices is not None
    return indices, values.to(dtype)
