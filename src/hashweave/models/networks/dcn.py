"""DCNv2 (Wang et al., 2021): low-rank cross layers, beside an MLP."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from hashweave.models.networks.base import Network, ReluLayers, alignment, padded, place_columns, project


def _cut(tensor: Tensor, width: int) -> tuple[Tensor, ...]:
    """Return the first columns and the rest. The backward of two slices would take five kernels."""
    return tensor.split([width, tensor.shape[1] - width], 1)


class DcnV2(Network):
    def __init__(
        self,
        inputs: int,
        features: int,
        dim: int,
        *,
        cross_layers: int = 2,
        cross_rank: int = 64,
        top: Sequence[int] = (256, 128),
    ) -> None:
        width = inputs + features * dim
        rank = min(cross_rank, width)
        super().__init__(width + top[-1])
        self.inputs = inputs
        self.dim = dim
        self.cross: Any = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            for _ in range(cross_layers)
        )
        self.deep = ReluLayers([width, *top])

    def encode(self, inputs: Tensor, vectors: Tensor) -> Tensor:
        crossed = first = torch.cat([inputs.to(vectors.dtype), vectors.flatten(1)], 1)
        for layer in self.cross:
            crossed = crossed + first * layer(crossed)
        return torch.cat([crossed, self.deep(first)], 1)

    def take_over(self, old: Self, inputs: Tensor, features: Tensor) -> None:
        elements = self.inputs + self.dim * features[:, None] + torch.arange(self.dim)
        columns = torch.cat([inputs, elements.flatten()])
        for (down, up), (old_down, old_up) in zip(self.cross, old.cross, strict=True):
            place_columns(down.weight, old_down.weight, columns)
            up.weight[columns, : old_up.in_features] = old_up.weight
            up.bias[columns] = old_up.bias
        self.deep.take_over(old.deep, columns)
        of_deep = torch.arange(self.cross[0][0].in_features, self.width)
        place_columns(self.head.weight, old.head.weight, torch.cat([columns, of_deep]))
        self.head.bias = old.head.bias

    def _crossed_score(self, first: Tensor, head: Tensor) -> Tensor:
        """Return head · x after the last layer, where each turns x into x + first * up(down(x)).

        Passes over rows of full width take most of the time, so two identities spare them. Each x is `first`
        times a factor. And head · (first * up(v)) is (first @ gate.T) · [v, 1], so the last x is never made.
        """
        (*downs, last_down), (*ups, last_up) = zip(*self.cross, strict=True)
        gate = head * torch.cat([last_up.weight.T, last_up.bias[None]])  # [rank + 1, width]
        readers = [*(down.weight for down in downs), torch.cat([last_down.weight, head])]  # of each x
        narrow, gated = _cut(project(first, torch.cat([readers[0], gate]), in_front=True), len(readers[0]))
        factor = None
        width = first.shape[1]
        for up, reader in zip(ups, readers[1:], strict=True):
            bias = padded(up.bias + 1 if factor is None else up.bias, width, in_front=True)
            wide = functional.linear(
                narrow[:, : up.in_features], padded(up.weight, width, -2, in_front=True), bias
            )
            factor = wide if factor is None else factor + wide
            narrow = project(first * factor, reader, in_front=True)
        narrow, of_x = _cut(narrow, last_up.in_features)
        gated, of_bias = _cut(gated, last_up.in_features)
        return torch.cat([narrow * gated, of_x, of_bias], 1).sum(1)

    def forward(self, inputs: Tensor, vectors: Tensor) -> Tensor:
        if self.head.out_features > 1:
            return super().forward(inputs, vectors)
        flat = vectors.flatten(1)
        width = self.inputs + flat.shape[1]
        # With the zeros in front, the vectors are aligned too.
        inputs = padded(inputs.to(flat.dtype), self.inputs + -width % alignment(flat), in_front=True)
        first = torch.cat([inputs, flat], 1)
        of_cross, of_deep = _cut(self.head.weight, width)
        deep = self.deep(first, in_front=True)
        return self._crossed_score(first, of_cross) + self.head.bias + project(deep, of_deep)[:, 0]
