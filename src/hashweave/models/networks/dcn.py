"""DCNv2 (Wang et al., 2021): low-rank cross layers, beside an MLP."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from hashweave.models.networks.base import Network, ReluLayers, place_columns
from hashweave.ops.networks import dcn_scores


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

    def forward(self, inputs: Tensor, vectors: Tensor) -> Tensor:
        if self.head.out_features > 1:
            return super().forward(inputs, vectors)
        cross = [(down.weight, up.weight, up.bias) for down, up in self.cross]
        return dcn_scores(inputs, vectors, cross, self.deep.weights(), (self.head.weight, self.head.bias))
