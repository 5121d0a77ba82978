"""What the networks share.

They compute in the vectors' dtype. In 16 bits, zeros widen the odd widths to what the tensor cores need.
Those of the weights are added at each call, so that a saved model is the same from any device.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

from torch import Tensor, nn
from torch.nn import functional

from hashweave.errors import InputError
from hashweave.nn import LinearReLU
from hashweave.ops.linear_relu import linear_relu


def alignment(tensor: Tensor) -> int:
    return 8 if tensor.dtype.itemsize == 2 else 1


def padded(tensor: Tensor, width: int, dim: int = -1, *, in_front: bool = False) -> Tensor:
    """Pad with zeros to a width. `dim` counts from the end."""
    lacking = width - tensor.shape[dim]
    sides = (lacking, 0) if in_front else (0, lacking)
    return functional.pad(tensor, (0, 0) * (-1 - dim) + sides) if lacking else tensor


def project(inputs: Tensor, weight: Tensor, *, in_front: bool = False) -> Tensor:
    """Multiply by a weight. Columns of zeros may follow the result's. `in_front` is where the inputs' are."""
    columns = inputs.shape[1] - weight.shape[1]
    rows = -len(weight) % alignment(inputs)
    padding = (*((columns, 0) if in_front else (0, columns)), 0, rows)
    return functional.linear(inputs, functional.pad(weight, padding) if columns or rows else weight)


def place_columns(new: Tensor, old: Tensor, columns: Tensor) -> None:
    """Give a wider weight the old one's columns at these places, and zeros elsewhere."""
    new.zero_()
    new[: len(old), columns] = old


class ReluLayers(nn.ModuleDict):
    """An MLP through these widths, with a ReLU after each layer."""

    def __init__(self, widths: Sequence[int]) -> None:
        # Saved models number the layers 0, 2, 4, ...
        super().__init__({str(2 * index): LinearReLU(*pair) for index, pair in enumerate(pairwise(widths))})

    def take_over(self, old: Any, columns: Tensor) -> None:
        first: Any = self["0"]
        place_columns(first.weight, old["0"].weight, columns)
        self.load_state_dict(old.state_dict() | {"0.weight": first.weight})

    def forward(self, values: Tensor, in_front: bool = False) -> Tensor:
        layer: Any
        for layer in self.values():
            values = linear_relu(values, padded(layer.weight, values.shape[1], in_front=in_front), layer.bias)
        return values


class Network(nn.Module):
    """Encodes a row's features as one vector of `width` elements, which the task's linear head reads.

    A subclass is built as `cls(inputs, features, dim, **sizes)`. Its keyword-only arguments are its sizes.
    """

    head: nn.Linear  # the model adds it

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def encode(self, inputs: Tensor, vectors: Tensor) -> Tensor:
        """Map float32 inputs [rows, inputs] and vectors [rows, features, dim] to [rows, width]."""
        raise NotImplementedError

    def take_over(self, old: Self, inputs: Tensor, features: Tensor) -> None:
        """Compute what a network with fewer columns did, whose inputs and features are at these places."""
        raise InputError(f"a {type(self).__name__} network cannot gain columns: drop them, or train anew")

    def forward(self, inputs: Tensor, vectors: Tensor) -> Tensor:
        outputs = self.head.out_features
        # For a narrower product, a CPU's BLAS rounds a row by its place in the batch.
        weight = padded(self.head.weight, max(outputs, 32) if outputs > 1 else 1, -2)
        return project(self.encode(inputs, vectors), weight)[:, :outputs].squeeze(1) + self.head.bias
