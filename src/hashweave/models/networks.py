"""The dense halves. Each maps inputs [rows, n] and vectors [rows, features, dim] to logits [rows].

They compute in the vectors' dtype. In 16 bits, zeros widen the odd widths to what the tensor cores need.
Those of the weights are added at each call, so that a saved model is the same from any device.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hashweave.nn import LinearReLU
from hashweave.ops.interaction import dot_interaction
from hashweave.ops.linear_relu import linear_relu


def _alignment(vectors: Tensor) -> int:
    return 8 if vectors.dtype.itemsize == 2 else 1


def _widened(tensor: Tensor, width: int, dim: int = -1, *, in_front: bool = False) -> Tensor:
    """`dim` counts from the end."""
    lacking = width - tensor.shape[dim]
    sides = (lacking, 0) if in_front else (0, lacking)
    return functional.pad(tensor, (0, 0) * (-1 - dim) + sides) if lacking else tensor


def _project(inputs: Tensor, weight: Tensor, *, in_front: bool = False) -> Tensor:
    """Columns of zeros may follow the result's. `in_front` says where those of the inputs are."""
    columns, rows = inputs.shape[1] - weight.shape[1], -len(weight) % _alignment(inputs)
    padding = (*((columns, 0) if in_front else (0, columns)), 0, rows)
    return functional.linear(inputs, functional.pad(weight, padding) if columns or rows else weight)


def _score(inputs: Tensor, weight: Tensor) -> Tensor:
    """[rows], for a weight of one row."""
    return _project(inputs, weight)[:, 0]


def _cut(tensor: Tensor, width: int) -> tuple[Tensor, ...]:
    """The first columns and the rest. The backward of two slices would take five kernels."""
    return tensor.split([width, tensor.shape[1] - width], 1)


class _ReluLayers(nn.ModuleDict):
    def __init__(self, widths: Sequence[int]) -> None:
        """Saved models number the layers 0, 2, 4, ..."""
        super().__init__({str(2 * index): LinearReLU(*pair) for index, pair in enumerate(pairwise(widths))})

    def forward(self, values: Tensor, in_front: bool = False) -> Tensor:
        layer: Any
        for layer in self.values():
            weight = _widened(layer.weight, values.shape[1], in_front=in_front)
            values = linear_relu(values, weight, layer.bias)
        return values


class Dlrm(nn.Module):
    """DLRM (Naumov et al., 2019): an MLP on the dot product of every pair of vectors."""

    def __init__(
        self, inputs: int, features: int, dim: int, bottom: Sequence[int], top: Sequence[int]
    ) -> None:
        super().__init__()
        # Without numbers, a learned constant stands in for them, which gives each id a direct effect.
        self.bottom = _ReluLayers([inputs, *bottom, dim]) if inputs else None
        if not inputs:
            self.constant = nn.Parameter(torch.randn(dim))
        self.top = _ReluLayers([dim + features * (features + 1) // 2, *top])
        self.head = nn.Linear(top[-1], 1)

    def forward(self, inputs: Tensor, vectors: Tensor) -> Tensor:
        step, width = _alignment(vectors), inputs.shape[1]
        if self.bottom is None:
            dense = self.constant.expand(vectors.shape[0], -1)
        else:
            dense = self.bottom(_widened(inputs, width + -width % step))
        return (
            _score(self.top(dot_interaction(dense, vectors, pad_to=step)), self.head.weight) + self.head.bias
        )


class DcnV2(nn.Module):
    """DCNv2 (Wang et al., 2021): low-rank cross layers, beside an MLP."""

    def __init__(
        self, inputs: int, features: int, dim: int, layers: int, rank: int, deep: Sequence[int]
    ) -> None:
        super().__init__()
        width = inputs + features * dim
        rank = min(rank, width)
        self.cross = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width)) for _ in range(layers)
        )
        self.deep = _ReluLayers([width, *deep])
        self.head = nn.Linear(width + deep[-1], 1)

    def _crossed_score(self, first: Tensor, head: Tensor) -> Tensor:
        """head · x after the last layer, where each turns x into x + first * up(down(x)).

        Passes over rows of full width take most of the time, so two identities spare them. Each x is `first`
        times a factor. And head · (first * up(v)) is (first @ gate.T) · [v, 1], so the last x is never made.
        """
        cross: Any = self.cross
        (*downs, last_down), (*ups, last_up) = zip(*cross, strict=True)
        gate = head * torch.cat([last_up.weight.T, last_up.bias[None]])  # [rank + 1, width]
        readers = [*(down.weight for down in downs), torch.cat([last_down.weight, head])]  # of each x
        stacked = _project(first, torch.cat([readers[0], gate]), in_front=True)
        (narrow, gated), factor, width = _cut(stacked, len(readers[0])), None, first.shape[1]
        for up, reader in zip(ups, readers[1:], strict=True):
            bias = _widened(up.bias + 1 if factor is None else up.bias, width, in_front=True)
            wide = functional.linear(
                narrow[:, : up.in_features], _widened(up.weight, width, -2, in_front=True), bias
            )
            factor = wide if factor is None else factor + wide
            narrow = _project(first * factor, reader, in_front=True)
        (narrow, of_x), (gated, of_bias) = (_cut(part, last_up.in_features) for part in (narrow, gated))
        return torch.cat([narrow * gated, of_x, of_bias], 1).sum(1)

    def forward(self, inputs: Tensor, vectors: Tensor) -> Tensor:
        flat, count = vectors.flatten(1), inputs.shape[1]
        width = count + flat.shape[1]
        # With the zeros in front, the vectors are aligned too.
        inputs = _widened(inputs.to(flat.dtype), count + -width % _alignment(flat), in_front=True)
        first = torch.cat([inputs, flat], 1)
        of_cross, of_deep = _cut(self.head.weight, width)
        deep = self.deep(first, in_front=True)
        return self._crossed_score(first, of_cross) + self.head.bias + _score(deep, of_deep)
