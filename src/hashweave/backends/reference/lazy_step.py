"""The lazy step, as backends/lazy.py writes it."""

import torch
from torch import Tensor

from hashweave.backends.lazy import BETA, EPS, WARMUP_POWER, LazyRule, LazyState, average_decay
from hashweave.backends.rows import RowGradient, row_indices


def _decays(last_steps: Tensor, state: LazyState, ema_steps: int) -> Tensor:
    """Return [rows, 1]: the share of each row's stored average that is left at the clock's step."""
    step, flushed, origin = state.clock.tolist()
    knee = WARMUP_POWER * ema_steps
    starts = (last_steps.clamp(min=flushed) - origin).to(state.weight.dtype)[:, None]
    warmup = (starts.clamp(max=knee) / min(step - origin, knee)) ** WARMUP_POWER
    return warmup * ((starts.clamp(min=knee) - max(step - origin, knee)) / ema_steps).exp()


def flush_averages(state: LazyState, ema_steps: int) -> None:
    """Bring every row's average up to the clock's step. All backends use this one."""
    step, flushed, _ = state.clock.tolist()
    if step > flushed:
        state.average.lerp_(state.weight, 1 - _decays(state.last_step, state, ema_steps))
        state.clock[1] = step


def lazy_step(rule: LazyRule, state: LazyState, gradient: RowGradient) -> None:
    """Step the touched rows. The clock has counted this step already."""
    step, _, origin = state.clock.tolist()
    indices = row_indices(gradient)
    rows = indices[indices >= 0]
    grads = gradient.values[indices >= 0]
    old = state.weight[rows]
    gaps = (step - state.last_step[rows]).to(old.dtype)
    second = BETA**gaps * state.second[rows] + (1 - BETA) * grads.square().mean(1)
    rates = (rule.lr / ((second / (1 - BETA**step)).sqrt() + EPS))[:, None]
    anchor = torch.zeros_like(old) if state.anchor is None else state.anchor[rows]
    new = anchor + (old - anchor - rates * grads) / (1 + rates * rule.l2 * gaps[:, None])
    last_decay = average_decay(step - origin - 1, step - origin, rule.ema_steps)
    decays = _decays(state.last_step[rows], state, rule.ema_steps)
    state.average[rows] = new + last_decay * (old - new) + decays * (state.average[rows] - old)
    state.weight[rows] = new
    state.second[rows] = second
    state.last_step[rows] = step
