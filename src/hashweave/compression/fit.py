"""The memory whose layers come closest to given matrices, by least squares.

Each weight reads one element, so the normal equations are diagonal: an element is the mean of the weights
that read it, each with its sign undone, and weighted by the square of its layer's scale. A table's bias
stands for the mean of its rows, and the rows for what that leaves.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from hashweave import backends
from hashweave.backends import kernels_beside
from hashweave.backends.lookup import sum_dtype
from hashweave.backends.panels import empty_panels
from hashweave.backends.reference.addresses import locate
from hashweave.ops.table_bias import bias_id, matrix_bias
from hashweave.schemes.robe import has_table_bias

_ELEMENTS_WIDENED_AT_ONCE = 2**22


class Target(NamedTuple):
    layer: Any  # a compressed one
    values: Tensor


def _squares(values: Tensor) -> float:
    return float(vector_norm(values, dtype=torch.float64)) ** 2


def _slabs(values: Tensor) -> tuple[Tensor, ...]:
    return values.split(max(_ELEMENTS_WIDENED_AT_ONCE // values.shape[1], 1))


def root_mean_square(values: Tensor) -> float:
    return math.sqrt(sum(map(_squares, _slabs(values))) / values.numel())


def _add_bias(sums: Tensor, counts: Tensor, target: Target) -> Tensor:
    """Add the equations of a table's bias, which every row reads. Return the mean row."""
    layer, values = target
    total = torch.stack([slab.sum(0, dtype=sums.dtype) for slab in _slabs(values)]).sum(0)
    ids = bias_id(sums.device)
    lookup = layer._lookup._replace(rows=None)
    addresses, signs = locate(ids, torch.zeros_like(ids), layer._constants, lookup, len(sums))
    sums.index_add_(0, addresses[0], lookup.scale * signs[0] * total)
    counts.index_add_(0, addresses[0], torch.full_like(total, len(values) * lookup.scale**2))
    return total / len(values)


def _without_padding(panel: Tensor, rows: slice, layer: Any) -> Tensor:
    if layer._zero_row is not None and rows.start <= layer._zero_row < rows.stop:
        panel[layer._zero_row - rows.start] = 0
    return panel


def fit(memory: Tensor, targets: list[Target]) -> None:
    """Writes the flat memory. Elements that no target reads keep their values."""
    kernels = kernels_beside(memory, backends.override.reference)
    sums, counts = (torch.zeros_like(memory, dtype=sum_dtype(memory.dtype)) for _ in range(2))
    for target in targets:
        layer, values = target
        mean = _add_bias(sums, counts, target) if has_table_bias(layer.scheme) else None
        matrix = layer._matrix
        constants = layer._constants
        squared = matrix._replace(signed=False, scale=matrix.scale**2)
        for panel, corner, rows, columns in empty_panels(sums, matrix):
            panel.copy_(values[rows, columns])
            if mean is not None:
                panel -= mean[columns]
            kernels.accumulate(_without_padding(panel, rows, layer), sums, constants, matrix, corner)
            kernels.accumulate(
                _without_padding(panel.fill_(1), rows, layer), counts, constants, squared, corner
            )
    torch.where(counts > 0, sums.div_(counts).to(memory.dtype), memory, out=memory)


def fit_error(memory: Tensor, target: Target) -> float:
    """The norm of the difference from the target, over the target's. Infinite for a target of zeros."""
    layer, values = target
    kernels = kernels_beside(memory, backends.override.reference)
    missed = 0.0
    whole = 0.0
    like = memory.new_empty(0, dtype=sum_dtype(memory.dtype))
    for panel, corner, rows, columns in empty_panels(like, layer._matrix):
        kernels.expand(panel, memory, layer._constants, layer._matrix, corner)
        if has_table_bias(layer.scheme):
            panel += matrix_bias(memory, layer._constants, layer._matrix, memory.dtype)[:, columns]
        missed += _squares(_without_padding(panel, rows, layer).sub_(values[rows, columns]))
        whole += _squares(values[rows, columns])
    return math.sqrt(missed / whole) if whole else math.inf
