"""Fused layers for the dense half of a recommendation model. They hash nothing."""

import torch
from torch import Tensor

from hashweave.arguments import positive
from hashweave.ops.interaction import check_interaction_settings, dot_interaction
from hashweave.ops.linear_relu import linear_relu


class DotInteraction(torch.nn.Module):
    """DLRM's interaction: the dense vector, followed by the dot product of every pair of vectors.

    Args:
        order: With `dense` as vector 0, "dlrm" lists the pairs as (1, 0), (2, 0), (2, 1), (3, 0), ... and
            "torchrec" as (0, 1), (0, 2), ..., (1, 2), ...
        pad_to: Zeros follow the products, up to a multiple of this width.

    Raises:
        ValueError: If `order` is unknown, or `pad_to` is below 1.

    Examples:
        >>> dense = torch.tensor([[1.0, 2.0]])
        >>> sparse = torch.tensor([[[3.0, 4.0], [5.0, 6.0]]])
        >>> hw.nn.DotInteraction(pad_to=2)(dense, sparse).tolist()
        [[1.0, 2.0, 11.0, 17.0, 39.0, 0.0]]
    """

    def __init__(self, order: str = "dlrm", pad_to: int = 1) -> None:
        super().__init__()
        self.order = order
        self.pad_to = check_interaction_settings(order, pad_to)

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        """Take the dot product of every pair of a sample's vectors.

        Args:
            dense: [batch, dim]: the dense features' vector.
            sparse: [batch, features, dim]: the embeddings.

        Returns:
            [batch, dim + features * (features + 1) / 2], and any padding: `dense`, then the products.

        Raises:
            TypeError: If the dtypes differ, or are no floats.
            ValueError: If the shapes or devices do not fit.
        """
        return dot_interaction(dense, sparse, order=self.order, pad_to=self.pad_to)

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows."""
        return f"order={self.order!r}, pad_to={self.pad_to}"


class LinearReLU(torch.nn.Module):
    """`torch.nn.Linear` and a ReLU in one kernel, with the former's arguments, first weights and state_dict.

    It is no subclass, since tools that rewrite a model's Linears would lose the ReLU.

    Args:
        in_features: The width of the input.
        out_features: The width of the output.
        bias: Whether to learn a bias.
        device: Where the parameters are made.
        dtype: The parameters' dtype: float32, bfloat16, float16 or float64.

    Raises:
        ValueError: If a width is below 1.

    Examples:
        >>> layer = hw.nn.LinearReLU(4, 3)
        >>> inputs = torch.randn(2, 4)
        >>> torch.allclose(layer(inputs), torch.relu(inputs @ layer.weight.T + layer.bias), atol=1e-6)
        True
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
        """Compute `relu(input @ weight.T + bias)`.

        Args:
            input: [..., in_features].

        Returns:
            [..., out_features].
        """
        if not torch.jit.is_scripting():
            return linear_relu(input, self.weight, self.bias)
        return torch.relu(torch.nn.functional.linear(input, self.weight, self.bias))
