"""DLRM (Naumov et al., 2019): an MLP on the dot product of every pair of vectors."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from hashweave.models.networks.base import Network, ReluLayers
from hashweave.ops.interaction import dot_interaction
from hashweave.ops.networks import alignment


class Dlrm(Network):
    def __init__(
        self,
        inputs: int,
        features: int,
        dim: int,
        *,
        bottom: Sequence[int] = (64,),
        top: Sequence[int] = (256, 128),
    ) -> None:
        super().__init__(top[-1])
        self.dim = dim
        # Without numbers, a learned constant stands in for them, which gives each id a direct effect.
        self.bottom = ReluLayers([inputs, *bottom, dim]) if inputs else None
        if not inputs:
            self.constant = nn.Parameter(torch.randn(dim))
        self.top = ReluLayers([dim + features * (features + 1) // 2, *top])

    def _interact(self, inputs: Tensor, vectors: Tensor) -> Tensor:
        dense = self.constant.expand(vectors.shape[0], -1) if self.bottom is None else self.bottom(inputs)
        return dot_interaction(dense, vectors, pad_to=alignment(vectors))

    def encode(self, inputs: Tensor, vectors: Tensor) -> Tensor:
        return self.top(self._interact(inputs, vectors))

    def forward(self, inputs: Tensor, vectors: Tensor) -> Tensor:
        if self.head.out_features > 1:
            return super().forward(inputs, vectors)
        return self.top(self._interact(inputs, vectors), (self.head.weight, self.head.bias))

    def take_over(self, old: Self, inputs: Tensor, features: Tensor) -> None:
        if self.bottom is None:
            self.constant = old.constant
        elif old.bottom is not None:
            self.bottom.take_over(old.bottom, inputs)
        else:  # as near to the constant as a ReLU comes
            last: Any = list(self.bottom.values())[-1]
            last.weight.zero_()
            last.bias.copy_(old.constant)
        vectors = torch.cat([features.new_zeros(1), features + 1])
        later, earlier = vectors[torch.tril_indices(len(vectors), len(vectors), -1)]
        pairs = later * (later - 1) // 2 + earlier
        self.top.take_over(old.top, torch.cat([torch.arange(self.dim), self.dim + pairs]))
        self.head = old.head
