"""What the networks share. They compute in the vectors' dtype."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar, Self

from torch import Tensor, nn
from torch.nn import functional

from hashweave.errors import InputError
from hashweave.nn import LinearReLU
from hashweave.ops.networks import alignment, mlp, padded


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

    def weights(self) -> list[Any]:
        return [(layer.weight, layer.bias) for layer in self.values()]

    def forward(self, values: Tensor, head: Sequence[Tensor] = ()) -> Tensor:
        """`head` may hold the weight and bias of one output, which is then the result."""
        return mlp(values, self.weights(), head)


class Network(nn.Module):
    """Encodes a row's features as one vector of `width` elements, which the task's linear head reads.

    A subclass is built as `cls(inputs, features, dim, **sizes)`. Its keyword-only arguments are its sizes.
    """

    # On four logs, some other dims from 4 to 32 and shorter chunks validated better on one, but none on all.
    default_dim: ClassVar[int] = 16
    chunk: ClassVar[int | None] = None  # of the hashed memory, where it divides the dim. By default Robe's
    l2: ClassVar[float] = 10.0
    ema_evaluations: ClassVar[int] = 1  # how far back the moving average of the weights reaches
    # The model adds these.
    head: nn.Linear
    attentions: nn.ModuleList

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def add_head(self, outputs: int) -> None:
        self.head = nn.Linear(self.width, outputs)

    def encode(self, inputs: Tensor, vectors: Tensor) -> Tensor:
        """Map float32 inputs [rows, inputs] and vectors [rows, features, dim] to [rows, width]."""
        raise NotImplementedError

    def take_over(self, old: Self, inputs: Tensor, features: Tensor) -> None:
        """Compute what a network with fewer columns did, whose inputs and features are at these places."""
        raise InputError(f"a {type(self).__name__} network cannot gain columns: drop them, or train anew")

    def forward(self, inputs: Tensor, vectors: Tensor) -> Tensor:
        outputs = self.head.out_features
        encoded = self.encode(inputs, vectors)
        # For a narrower product, a CPU's BLAS rounds a row by its place in the batch.
        rows = max(outputs, 32) if outputs > 1 else 1
        weight = padded(self.head.weight, rows + -rows % alignment(encoded), -2)
        return functional.linear(encoded, weight)[:, slice(outputs) if outputs > 1 else 0] + self.head.bias
