"""The gradient of the per-sample weights."""

import torch
from torch import Tensor

from hashweave.backends.lookup import Bags, Lookup
from hashweave.backends.reference.entries import entry_gradients, list_entries
from hashweave.backends.reference.gather import read_vectors


def weights_gradient(grad: Tensor, memory: Tensor, bags: Bags, lookup: Lookup) -> Tensor:
    entries = list_entries(bags, lookup, memory.numel())
    vectors = read_vectors(memory, entries, lookup.scale)
    dots = (vectors * entry_gradients(grad, entries, vectors.dtype)).sum(1)
    return torch.where(entries.rows < len(entries.counts) - 1, dots, 0).view(bags.ids.shape)
