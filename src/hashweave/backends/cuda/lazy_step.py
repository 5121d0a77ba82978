"""The lazy step: one launch, which reads the step's number on the device, as a CUDA graph needs."""

import math
from typing import Any

import triton
import triton.language as tl

from hashweave.backends import lazy
from hashweave.backends.cuda.launch import ceil_div, launch, next_power_of_2
from hashweave.backends.cuda.step import was_touched
from hashweave.backends.lazy import LazyRule, LazyState
from hashweave.backends.rows import RowGradient

_TILE = 1024
_MAX_TILE_ROWS = 256
_MAX_PROGRAMS = 2**13
LOG_BETA = tl.constexpr(math.log(lazy.BETA))
TAKE_SECOND = tl.constexpr(1 - lazy.BETA)
EPS = tl.constexpr(lazy.EPS)
WARMUP_POWER = tl.constexpr(lazy.WARMUP_POWER)


@triton.jit
def _average_decay(start: tl.tensor, end: tl.tensor, ema_steps: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    knee = WARMUP_POWER * ema_steps
    ratio = tl.minimum(start, knee).to(REAL) / tl.minimum(end, knee).to(REAL)
    decay = tl.exp((tl.maximum(start, knee) - tl.maximum(end, knee)).to(REAL) / ema_steps.to(REAL))
    for _ in tl.static_range(WARMUP_POWER):
        decay *= ratio
    return decay


@triton.jit(do_not_specialize=["capacity", "row_count", "ema_steps"])
def lazy_step_kernel(
    weights: tl.tensor,
    averages: tl.tensor,
    anchors: tl.tensor,
    seconds: tl.tensor,
    last_steps: tl.tensor,
    clock: tl.tensor,
    grads: tl.tensor,
    indices: tl.tensor,
    length: tl.tensor,
    capacity: tl.int64,
    row_count: tl.int64,
    lr: tl.float64,
    l2: tl.float64,
    ema_steps: tl.int32,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """A tile holds whole rows. Programs loop, since the capacity may be far above the length."""
    REAL: tl.constexpr = weights.dtype.element_ty
    step = tl.load(clock).to(tl.int32)
    flushed = tl.load(clock + 1).to(tl.int32)
    origin = tl.load(clock + 2).to(tl.int32)
    log_beta = tl.full([], LOG_BETA, tl.float64)
    correction = (1 / (1 - tl.exp(step.to(tl.float64) * log_beta))).to(REAL)
    last_decay = _average_decay(step - origin - 1, step - origin, ema_steps, REAL)
    columns = tl.arange(0, TILE_COLUMNS)[None, :]
    end = capacity.to(tl.int64)
    if length is not None:
        end = tl.load(length)
    start = tl.program_id(0).to(tl.int64) * TILE_ROWS
    while start < end:
        source = start + tl.arange(0, TILE_ROWS)
        grad_rows = grads + (source * WIDTH)[:, None]
        if indices is None:
            row = source
            is_row = was_touched(grad_rows, source < end, WIDTH, TILE_COLUMNS)
        else:
            row = tl.load(indices + source, source < end, other=-1)
            is_row = (row >= 0) & (row < row_count)
        live = is_row[:, None] & (columns < WIDTH)
        at = (row * WIDTH)[:, None] + columns
        # Every load comes before the first store, which the compiler would not move them past.
        grad = tl.load(grad_rows + columns, live, other=0)
        old = tl.load(weights + at, live, other=0)
        average = tl.load(averages + at, live, other=0)
        anchor = tl.zeros_like(old)
        if anchors is not None:
            anchor = tl.load(anchors + at, live, other=0)
        last_step = tl.load(last_steps + row, is_row, other=0)
        second = tl.load(seconds + row, is_row, other=1)
        gap = (step - last_step).to(REAL)
        squares = tl.sum(grad * grad, 1) * tl.full([], TAKE_SECOND / WIDTH, REAL)
        second = tl.exp(gap * log_beta.to(REAL)) * second + squares
        rate = tl.full([], lr, REAL) / (tl.sqrt(second * correction) + tl.full([], EPS, REAL))
        shrink = 1 / (1 + rate * tl.full([], l2, REAL) * gap)
        new = anchor + (old - anchor - rate[:, None] * grad) * shrink[:, None]
        decay = _average_decay(tl.maximum(last_step, flushed) - origin, step - origin, ema_steps, REAL)
        tl.store(averages + at, new + last_decay * (old - new) + decay[:, None] * (average - old), live)
        tl.store(weights + at, new, live)
        tl.debug_barrier()  # several warps may read a row's state, and one writes it
        tl.store(seconds + row, second, is_row)
        tl.store(last_steps + row, step + tl.zeros_like(last_step), is_row)
        start += tl.num_programs(0) * TILE_ROWS


def lazy_step(rule: LazyRule, state: LazyState, gradient: RowGradient) -> None:
    capacity, width = gradient.values.shape
    columns = next_power_of_2(width)
    rows = min(max(1, _TILE // columns), _MAX_TILE_ROWS)
    programs = min(ceil_div(capacity, rows), _MAX_PROGRAMS)
    sizes = (capacity, len(state.weight))
    tile: dict[str, Any] = {"WIDTH": width, "TILE_ROWS": rows, "TILE_COLUMNS": columns}
    launch(lazy_step_kernel, programs, *state, *gradient, *sizes, *rule, **tile)
