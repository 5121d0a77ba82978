"""The memory whose layers come closest to given matrices, by least squares.

Each weight reads one element, so the normal equations are diagonal: an element is the mean of the weights
that read it, each with its sign undone, and weighted by the square of its layer's scale. A table's bias is
left to itself: as a mean of many elements with random signs, it is near 0.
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
from hashweave.ops.table_bias import matrix_bias
from hashweave.schemes.robe import has_table_bias

_ELEMENTS_WIDENED_AT_ONCE = 2**22


class Target(NamedTuple):
    layer: Any  # a compressed one
    values: Tensor


def _squares(values: Tensor) -> float:
    return float(vector_norm(values, dtype=torch.float64)) ** 2


def root_mean_square(values: Tensor) -> float:
    slabs = values.split(max(_ELEMENTS_WIDENED_AT_ONCE // values.shape[1], 1))
    return math.sqrt(sum(map(_squares, slabs)) / values.numel())


def _without_padding(panel: Tensor, rows: slice, layer: Any) -> Tensor:
    if layer._zero_row is not None and rows.start <= layer._zero_row < rows.stop:
        panel[layer._zero_row - rows.start] = 0
    return panel


def fit(memory: Tensor, targets: list[Target]) -> None:
    """Writes the flat memory. Elements that no target reads keep their values."""
    kernels = kernels_beside(memory, backends.override.reference)
    sums, counts = (torch.zeros_like(memory, dtype=sum_dtype(memory.dtype)) for _ in range(2))
    for layer, values in targets:
        matrix = layer._matrix
        constants = layer._constants
        squared = matrix._replace(signed=False, scale=matrix.scale**2)
        for panel, corner, rows, columns in empty_panels(sums, matrix):
            kernels.accumulate(
                _without_padding(panel.copy_(values[rows, columns]), rows, layer),
                sums,
                constants,
                matrix,
                corner,
            )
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
    for panel, corner, rows, columns in empty_panels(
        memory.new_empty(0, dtype=sum_dtype(memory.dtype)), layer._matrix
    ):
        kernels.expand(panel, memory, layer._constants, layer._matrix, corner)
        if has_table_bias(layer.scheme):
            panel += matrix_bias(memory, layer._constants, layer._matrix, memory.dtype)[:, columns]
        missed += _squares(_without_padding(panel, rows, layer).sub_(values[rows, columns]))
        whole += _squares(values[rows, columns])
    return math.sqrt(missed / whole) if whole else math.inf
