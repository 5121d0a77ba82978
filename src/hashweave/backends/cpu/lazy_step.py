"""The lazy step. Threads share out the touched rows."""

import math

import numpy as np

from hashweave.backends.cpu.bags import flat, share
from hashweave.backends.cpu.threads import run
from hashweave.backends.cpu.vectors import prefetch_row
from hashweave.backends.lazy import BETA, EPS, WARMUP_POWER, LazyRule, LazyState, average_decay
from hashweave.backends.rows import RowGradient
from hashweave.jit import Kernel

_ROWS_AHEAD = 12


def _lazy_kernel(width: int, has_anchor: bool) -> Kernel:
    def lazy_kernel(
        part: int, parts: int, rows: np.ndarray, grads: np.ndarray, weights: np.ndarray, averages: np.ndarray,
        anchors: np.ndarray, seconds: np.ndarray, last_steps: np.ndarray, clock: np.ndarray,
        numbers: np.ndarray,
    ) -> None:  # fmt: skip
        low, high = share(part, parts, len(rows))
        real = weights.dtype.type
        step, flushed, origin = clock
        lr, l2, ema_steps, last_decay = numbers
        knee = WARMUP_POWER * ema_steps
        correction = 1 / (1 - BETA**step)
        for index in range(low, high):
            ahead = rows[min(index + _ROWS_AHEAD, high - 1)]
            prefetch_row(weights, ahead * width, width)
            prefetch_row(averages, ahead * width, width)
            prefetch_row(anchors, ahead * width, width if has_anchor else 0)
            prefetch_row(seconds, ahead, 1)
            prefetch_row(last_steps, ahead, 1)
            row = rows[index]
            grad = grads[index * width : (index + 1) * width]
            squares = 0.0
            for column in range(width):
                squares += np.float64(grad[column]) ** 2
            gap = step - last_steps[row]
            second = math.exp(gap * math.log(BETA)) * seconds[row] + (1 - BETA) * squares / width
            rate = lr / (math.sqrt(second * correction) + EPS)
            shrink = real(1 / (1 + rate * l2 * gap))
            start = max(last_steps[row], flushed) - origin
            warmup = (min(start, knee) / min(step - origin, knee)) ** WARMUP_POWER
            decay = real(warmup * math.exp((max(start, knee) - max(step - origin, knee)) / ema_steps))
            for column in range(width):
                place = np.uint64(row * width + column)  # an index that might be negative stops vectorisation
                old = weights[place]
                anchor = anchors[place] if has_anchor else real(0)
                new = anchor + (old - anchor - real(rate) * grad[column]) * shrink
                averages[place] = new + real(last_decay) * (old - new) + decay * (averages[place] - old)
                weights[place] = new
            seconds[row] = second
            last_steps[row] = step

    return lazy_kernel


def lazy_step(rule: LazyRule, state: LazyState, gradient: RowGradient) -> None:
    """Step a RowGradient as the CPU makes them: with indices, and no spares."""
    assert gradient.indices is not None and gradient.length is None
    step, _, origin = state.clock.tolist()
    numbers = np.array([*rule, average_decay(step - origin - 1, step - origin, rule.ema_steps)], np.float64)
    tensors = (gradient.indices, gradient.values, *state)
    arrays = (flat(state.weight if tensor is None else tensor) for tensor in tensors)
    settings = (state.weight.shape[1], state.anchor is not None)
    run(_lazy_kernel, settings, 4 * gradient.values.numel(), *arrays, numbers, fused=False)
