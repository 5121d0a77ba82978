"""Fused layers for the dense half of a recommendation model. They hash nothing."""

import torch
from torch import Tensor

from hashweave.arguments import positive
from hashweave.ops.interaction import check_interaction_settings, dot_interaction
from hashweave.ops.linear_relu import linear_relu


class DotInteraction(torch.nn.Module):
    """Maps dense [batch, dim] and sparse [batch, features, dim] to `dense`, then every pair's dot product.

    Args:
        order: with `dense` as vector 0, "dlrm" lists the pairs as (1, 0), (2, 0), (2, 1), (3, 0), ... and
            "torchrec" as (0, 1), (0, 2), ..., (1, 2), ...
        pad_to: zeros follow, up to a multiple of this width.
    """

    def __init__(self, order: str = "dlrm", pad_to: int = 1) -> None:
        super().__init__()
        self.order = order
        self.pad_to = check_interaction_settings(order, pad_to)

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        return dot_interaction(dense, sparse, order=self.order, pad_to=self.pad_to)

    def extra_repr(self) -> str:
        return f"order={self.order!r}, pad_to={self.pad_to}"


class LinearReLU(torch.nn.Module):
    """`torch.nn.Linear` and a ReLU, with the former's arguments, first weights and state_dict.

    It is no subclass, since tools that rewrite a model's Linears would lose the ReLU.
    """

    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = positive("in_features", in_features)
        self.out_features = positive("out_features", out_features)
        drawn = torch.nn.Linear(self.in_features, self.out_features, bias, device, dtype)
        self.weight = drawn.weight
        self.register_parameter("bias", drawn.bias)

    reset_parameters = torch.nn.Linear.reset_parameters
    extra_repr = torch.nn.Linear.extra_repr

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return linear_relu(input, self.weight, self.bias)
        return torch.relu(torch.nn.functional.linear(input, self.weight, self.bias))
