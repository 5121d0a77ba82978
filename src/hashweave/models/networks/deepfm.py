"""DeepFM (Guo et al., 2017): an MLP, beside a factorisation machine on the same vectors."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from hashweave.models.networks.base import Network, ReluLayers, place_columns

_DOT_SCALE = 4.0  # of the pairs' sum, over the root of their count


class DeepFm(Network):
    # A factorisation lives on many weak directions, which a step's noise and a shared slot drown.
    default_dim = 32
    chunk = 4
    l2 = 100.0
    ema_evaluations = 4
    max_gate: Tensor

    def __init__(self, inputs: int, features: int, dim: int, *, top: Sequence[int] = (256, 128)) -> None:
        super().__init__(top[-1])
        self.inputs = inputs
        self.dim = dim
        self.deep = ReluLayers([inputs + features * dim, *top])
        pairs = max(features * (features - 1) // 2, 1)
        # A gate lets a new column in gradually. Past this limit it would undo the vectors' penalty.
        self.register_buffer("max_gate", torch.tensor(_DOT_SCALE / pairs**0.5).sqrt())
        self.gates = nn.Parameter(self.max_gate.repeat(features))

    def encode(self, inputs: Tensor, vectors: Tensor) -> Tensor:
        return self.deep(torch.cat([inputs.to(vectors.dtype), vectors.flatten(1)], 1))

    def add_head(self, outputs: int) -> None:
        super().add_head(outputs)
        # Several outputs must not all get the same sum. Each weighs the products' elements its own way.
        self.mix = nn.Parameter(torch.randn(self.dim, outputs)) if outputs > 1 else None

    def forward(self, inputs: Tensor, vectors: Tensor) -> Tensor:
        gated = vectors.float() * self.gates.clamp(max=self.max_gate)[:, None]
        products = (gated.sum(1).square() - gated.square().sum(1)) / 2  # summed over all pairs
        return super().forward(inputs, vectors) + (
            products.sum(1) if self.mix is None else products @ self.mix
        )

    def take_over(self, old: Self, inputs: Tensor, features: Tensor) -> None:
        elements = self.inputs + self.dim * features[:, None] + torch.arange(self.dim)
        self.deep.take_over(old.deep, torch.cat([inputs, elements.flatten()]))
        place_columns(self.gates[None], old.gates[None], features)
        self.max_gate = old.max_gate
        self.head = old.head
        self.mix = old.mix
