"""What every backend's lazy step is given.

The step is Adam's without momentum, with one second moment for each row. It visits only the rows that a batch
touched, and makes up for the `gap` of steps that each has sat out:

    second = BETA ** gap * second + (1 - BETA) * mean(g * g)
    rate = lr / (sqrt(second / (1 - BETA ** step)) + EPS)
    w = anchor + (w - anchor - rate * g) / (1 + rate * l2 * gap)

The division is the implicit step of the penalty, which no gap can make overshoot. The moving average is
exact, since a row's weights stand still through its gap.
"""

import math
from typing import NamedTuple

from torch import Tensor

BETA = 0.999
EPS = 1e-8
# The places in a clock: the count of steps, the step up to which all averages are complete, and the step
# at which averaging began.
STEP, FLUSHED, ORIGIN = range(3)
WARMUP_POWER = 4  # at first, step k weighs k ** (WARMUP_POWER - 1) in the average, so early weights fade fast


class LazyRule(NamedTuple):
    lr: float
    l2: float  # for one step
    ema_steps: int


class LazyState(NamedTuple):
    weight: Tensor  # [rows, width], as are the next two
    average: Tensor  # as it was at the row's last step, or at the last flush
    anchor: Tensor | None  # what the penalty pulls towards, if not 0
    second: Tensor  # [rows]
    last_step: Tensor  # [rows], int32
    clock: Tensor  # [3], int64


def average_decay(start: int, end: int, ema_steps: int) -> float:
    """Return the share of the average after step `start` that is left after step `end`, counting from 1."""
    knee = WARMUP_POWER * ema_steps
    warmup = (min(start, knee) / min(end, knee)) ** WARMUP_POWER
    return warmup * math.exp((max(start, knee) - max(end, knee)) / ema_steps)
