"""The backward of a bias and a ReLU."""

import torch
from torch import Tensor


def relu_gradients(grad: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient where the output is not 0, and its sum over the batch."""
    masked = torch.ops.aten.threshold_backward.default(grad, output, 0)
    return masked, masked.sum(0)
