"""What every backend's optimizer step is given.

The kernels run one formula for all rules. A rule chooses its parts by the moments that a tensor has:

    g = grad * UNSCALE                                  plus DECAY * w, unless the decay is decoupled
    first = KEEP_FIRST * first + TAKE_FIRST * g
    second = KEEP_SECOND * second + TAKE_SECOND * g * g
    u = first * FIX_FIRST / (sqrt(second) * FIX_SECOND + EPS)       plus DECAY * w, if it is decoupled
    w = w - LR * u
"""

import math
from typing import NamedTuple

from torch import Tensor

(
    SKIP, UNSCALE, LR, DECAY, KEEP_FIRST, TAKE_FIRST, KEEP_SECOND, TAKE_SECOND, FIX_FIRST, FIX_SECOND, EPS,
    COEFFICIENTS,
) = range(12)  # fmt: skip

SPLIT_NAN = 0x7FC00000  # stands for every NaN, since rounding some of them would carry into the sign


class Rule(NamedTuple):
    name: str  # "sgd", "adagrad", "rowwise", "adamw" or "lamb"
    lr: float | Tensor
    weight_decay: float
    maximize: bool = False
    beta1: float = 0.0  # SGD's momentum too
    beta2: float = 1.0
    eps: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    lr_decay: float = 0.0
    bias_correction: bool = False
    max_weight_norm: float = math.inf

    @property
    def is_adam(self) -> bool:
        """Whether the moments are moving averages and the weight decay is decoupled."""
        return self.name in ("adamw", "lamb")


class Trained(NamedTuple):
    """A parameter and its state. A backend gets them in one dense layout, and so treats them as flat."""

    weight: Tensor
    grad: Tensor
    low_bits: Tensor | None  # int16, for a bfloat16 weight
    first: Tensor | None  # momentum, or Adam's first moment
    second: Tensor | None  # squared gradients; [rows] for the row-wise rule
    peak: Tensor | None  # AMSGrad's largest `second`
    step: Tensor  # an int64 scalar


class Scaling(NamedTuple):
    """A GradScaler's scale and overflow flag, on the parameters' device."""

    scale: Tensor | None = None
    found_inf: Tensor | None = None


def addresses(tensor: Trained) -> list[int]:
    return [0 if part is None else part.data_ptr() for part in tensor]


def rowwise_width(rule: Rule, tensor: Trained) -> int | None:
    """The length of a row, if the step of a dense gradient goes by rows."""
    return math.prod(tensor.weight.shape[1:]) if rule.name == "rowwise" else None
