"""The dot interaction. Autograd can differentiate both functions."""

import torch
from torch import Tensor

from hashweave.backends.interaction import interaction_width, pair_count
from hashweave.backends.lookup import sum_dtype


def _stacked(dense: Tensor, sparse: Tensor) -> Tensor:
    return torch.cat([dense[:, None], sparse], 1).to(sum_dtype(dense.dtype))


def _pair_places(count: int, by_upper: bool, device: torch.device) -> Tensor:
    """Return each pair's index in the flattened square of all products."""
    rows, columns = torch.triu_indices(count, count, 1) if by_upper else torch.tril_indices(count, count, -1)
    return (rows * count + columns).to(device)


def interact(dense: Tensor, sparse: Tensor, by_upper: bool, pad_to: int) -> Tensor:
    _, features, dim = sparse.shape
    stacked = _stacked(dense, sparse)
    products = (stacked @ stacked.mT).flatten(1)
    pairs = products.index_select(1, _pair_places(features + 1, by_upper, dense.device))
    padding = interaction_width(features, dim, pad_to) - dim - pair_count(features)
    return torch.nn.functional.pad(torch.cat([dense, pairs.to(dense.dtype)], 1), (0, padding))


def interaction_gradients(
    grad: Tensor, dense: Tensor, sparse: Tensor, by_upper: bool
) -> tuple[Tensor, Tensor]:
    batch, features, dim = sparse.shape
    stacked = _stacked(dense, sparse)
    count = features + 1
    grad = grad.to(stacked.dtype)
    triangle = grad.new_zeros(batch, count * count).index_add(
        1, _pair_places(count, by_upper, dense.device), grad[:, dim : dim + pair_count(features)]
    )
    triangle = triangle.view(batch, count, count)
    rows = (triangle + triangle.mT) @ stacked
    results = rows[:, 0] + grad[:, :dim], rows[:, 1:].clone(memory_format=torch.contiguous_format)
    return results[0].to(dense.dtype).contiguous(), results[1].to(dense.dtype)
