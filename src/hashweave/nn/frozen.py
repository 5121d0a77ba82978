"""Weights that are only served. Lookups read them as stored, in 8, 16 or 32 bits, and give float32."""

import torch
from torch import Tensor

from hashweave import backends
from hashweave.backends.int8 import weight_count
from hashweave.backends.lookup import Bags, Lookup, table_lookup


def look_up_frozen(weight: Tensor, bags: Bags, lookup: Lookup) -> Tensor:
    """Return [batch, features, dim], without a gradient."""
    kernels = backends.kernels_beside(weight, backends.uses_reference())
    return kernels.gather(weight, torch.float32, bags, lookup)[0]


class FrozenMemory(torch.nn.Module):
    """Takes the place of a `Memory` of `numel` weights."""

    def __init__(self, weight: Tensor, numel: int) -> None:
        super().__init__()
        if weight.dim() != 1 or weight_count(weight) != numel:
            raise ValueError(f"a {weight.dtype} memory of {list(weight.shape)} does not hold {numel} weights")
        self.weight = torch.nn.Parameter(weight, requires_grad=False)


class FrozenIndexLinear(FrozenMemory):
    """Takes the place of an `IndexLinear`, whose weight it has flat."""

    def __init__(self, weight: Tensor, in_features: int, bias: Tensor) -> None:
        super().__init__(weight, in_features * len(bias))
        self.bias = bias
        self._lookup = table_lookup(in_features, len(bias))

    def forward(self, keys: Tensor, values: Tensor, offsets: Tensor) -> Tensor:
        bags = Bags(keys, offsets, values, None, None)
        return look_up_frozen(self.weight, bags, self._lookup).squeeze(1) + self.bias
