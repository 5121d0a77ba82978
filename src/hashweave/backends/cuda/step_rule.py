"""The optimizers' formula, on one tile of elements."""

import triton
import triton.language as tl

from hashweave.backends import rule

SKIP, UNSCALE, LR, DECAY, EPS = map(tl.constexpr, (rule.SKIP, rule.UNSCALE, rule.LR, rule.DECAY, rule.EPS))
KEEP_FIRST, TAKE_FIRST, FIX_FIRST = map(tl.constexpr, (rule.KEEP_FIRST, rule.TAKE_FIRST, rule.FIX_FIRST))
KEEP_SECOND, TAKE_SECOND, FIX_SECOND = map(
    tl.constexpr, (rule.KEEP_SECOND, rule.TAKE_SECOND, rule.FIX_SECOND)
)
COEFFICIENTS, SPLIT_NAN = map(tl.constexpr, (rule.COEFFICIENTS, rule.SPLIT_NAN))


@triton.jit
def load_coefficients(coefficients: tl.tensor) -> tl.tuple:
    c = ()
    for index in tl.static_range(COEFFICIENTS):
        c += (tl.load(coefficients + index),)  # type: ignore[assignment]
    return c


@triton.jit
def load_weight(weights: tl.tensor, low_bits: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The exact value, as the reference's `join` gives it."""
    weight = tl.load(weights + at, live, other=0)
    if low_bits is not None:
        high = weight.to(tl.int16, bitcast=True).to(tl.int32) << 16
        exact = (high + tl.load(low_bits + at, live, other=0).to(tl.int32)).to(tl.float32, bitcast=True)
        weight = tl.where(exact == exact, exact, high.to(tl.float32, bitcast=True))
    return weight


@triton.jit
def store_weight(
    weights: tl.tensor, low_bits: tl.tensor, at: tl.tensor, weight: tl.tensor, live: tl.tensor
) -> None:
    if low_bits is not None:
        bits = tl.where(weight == weight, weight.to(tl.int32, bitcast=True), SPLIT_NAN)
        tl.store(low_bits + at, bits.to(tl.int16), live)
        weight = ((bits + 0x8000) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    tl.store(weights + at, weight, live)


@triton.jit
def _decay(weight: tl.tensor, c: tl.tuple) -> tl.tensor:
    rate = c[DECAY]
    return rate * tl.where(rate == 0, 0, weight)  # 0 times an infinite weight is NaN


@triton.jit
def load_grad(
    grads: tl.tensor, weight: tl.tensor, c: tl.tuple, live: tl.tensor, DECOUPLED: tl.constexpr
) -> tl.tensor:
    grad = tl.load(grads, live, other=0).to(weight.dtype) * c[UNSCALE]
    if not DECOUPLED:
        grad += _decay(weight, c)
    return grad


@triton.jit
def denominator(second: tl.tensor, c: tl.tuple) -> tl.tensor:
    return tl.sqrt(second) * c[FIX_SECOND] + c[EPS]


@triton.jit
def step_tile(
    weights: tl.tensor,
    grads: tl.tensor,
    low_bits: tl.tensor,
    firsts: tl.tensor,
    seconds: tl.tensor,
    peaks: tl.tensor,
    c: tl.tuple,
    squares: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    DECOUPLED: tl.constexpr,
    NESTEROV: tl.constexpr,
    MEASURED: tl.constexpr,
) -> None:
    """Step one tile. `grads` points at the tile's elements, and `c` has the coefficients.

    LAMB's first pass has `squares`: it moves the moments, and takes norms. Its second moves the weights.
    """
    # Every load comes before the first store, which the compiler would not move them past.
    weight = load_weight(weights, low_bits, at, live)
    if firsts is not None:
        first = tl.load(firsts + at, live, other=0)
    if seconds is not None:
        second = tl.load(seconds + at, live, other=0)
    if MEASURED:
        change = first * c[FIX_FIRST] / denominator(second, c)
    else:
        grad = load_grad(grads, weight, c, live, DECOUPLED)
        change = grad
        if firsts is not None:
            first = c[KEEP_FIRST] * first + c[TAKE_FIRST] * grad
            change = grad + c[KEEP_FIRST] * first if NESTEROV else first * c[FIX_FIRST]
        if seconds is not None:
            second = c[KEEP_SECOND] * second + c[TAKE_SECOND] * grad * grad
            peak = second
            if peaks is not None:
                peak = tl.load(peaks + at, live, other=0)
                peak = tl.where(peak > second, peak, second)
            change /= denominator(peak, c)
    if DECOUPLED:
        change += _decay(weight, c)

    if squares is None:
        store_weight(weights, low_bits, at, weight - c[LR] * change, live)
    if not MEASURED:
        if firsts is not None:
            tl.store(firsts + at, first, live)
        if seconds is not None:
            tl.store(seconds + at, second, live)
        if peaks is not None:
            tl.store(peaks + at, peak, live)
    if squares is not None:
        weight = weight.to(tl.float64)
        change = tl.where(live, change, 0).to(tl.float64)
        tl.store(squares, tl.sum(weight * weight))
        tl.store(squares + 1, tl.sum(change * change))


@triton.jit
def step_rowwise(
    weights: tl.tensor,
    grad_rows: tl.tensor,
    low_bits: tl.tensor,
    sums: tl.tensor,
    c: tl.tuple,
    starts: tl.tensor,
    is_row: tl.tensor,
    WIDTH: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    total = tl.load(sums, is_row, other=1)
    columns = tl.arange(0, TILE_COLUMNS)[None, :]
    live = is_row[:, None] & (columns < WIDTH)
    weight = load_weight(weights, low_bits, starts + columns, live)
    grad = load_grad(grad_rows + columns, weight, c, live, False)
    squared = grad.to(tl.float64) * grad.to(tl.float64)
    for first in range(TILE_COLUMNS, WIDTH, TILE_COLUMNS):  # a row longer than the tile is read twice
        more = is_row[:, None] & (first + columns < WIDTH)
        more_weight = load_weight(weights, low_bits, starts + first + columns, more)
        more_grad = load_grad(grad_rows + first + columns, more_weight, c, more, False).to(tl.float64)
        squared += more_grad * more_grad
    total += (tl.sum(squared, 1) * tl.full([], 1 / WIDTH, tl.float64)).to(total.dtype)
    rate = (c[LR] / denominator(total, c))[:, None]
    store_weight(weights, low_bits, starts + columns, weight - rate * grad, live)
    for first in range(TILE_COLUMNS, WIDTH, TILE_COLUMNS):
        rest = is_row[:, None] & (first + columns < WIDTH)
        rest_weight = load_weight(weights, low_bits, starts + first + columns, rest)
        rest_grad = load_grad(grad_rows + first + columns, rest_weight, c, rest, False)
        store_weight(weights, low_bits, starts + first + columns, rest_weight - rate * rest_grad, rest)
    tl.debug_barrier()  # several warps may read a row's sum, and one writes it
    tl.store(sums, total, is_row)
