"""Each tensor's coefficients, worked out on the GPU so that a step never waits and a graph can replay it."""

import math

import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda import step_rule as at
from hashweave.backends.cuda.launch import ceil_div, launch, unfilled
from hashweave.backends.cuda.launcher import Launcher, kept
from hashweave.backends.cuda.tensor_table import STEP, TensorTable
from hashweave.backends.lookup import sum_dtype
from hashweave.backends.rule import COEFFICIENTS, Rule, Scaling, Trained

_TENSORS_PER_PROGRAM = 128
_SQUARES_AT_A_TIME = 2048


@triton.jit
def _float64(number: tl.tensor) -> tl.tensor:
    return tl.full([], number, tl.float64)


@triton.jit(do_not_specialize=["tensor_count"])
def coefficients_kernel(
    coefficients: tl.tensor,
    steps: tl.tensor,
    table: tl.tensor,
    tensor_count: tl.int32,
    lr_tensor: tl.tensor,
    scale: tl.tensor,
    found_inf: tl.tensor,
    lr: tl.float64,
    lr_decay: tl.float64,
    sign: tl.float64,
    weight_decay: tl.float64,
    eps: tl.float64,
    beta1: tl.float64,
    beta2: tl.float64,
    take_first_at_first: tl.float64,
    take_first: tl.float64,
    take_second: tl.float64,
    log_beta1: tl.float64,
    log_beta2: tl.float64,
    PER_PROGRAM: tl.constexpr,
) -> None:
    """Count the step and compute its coefficients. Without bias correction, the logarithms are of 0."""
    tensor = tl.program_id(0) * PER_PROGRAM + tl.arange(0, PER_PROGRAM)
    live = tensor < tensor_count
    skip = tl.full([], 0, tl.int32)
    if found_inf is not None:
        skip = (tl.load(found_inf) != 0).to(tl.int32)
    step = steps + tl.zeros_like(tensor)
    if table is not None:
        step += tl.load(table + STEP * tensor_count + tensor, live, other=0)
    before = tl.load(step, live, other=0)
    tl.store(step, before + 1 - skip, live)

    rate = _float64(lr)
    unscale = _float64(sign)
    count = (before + 1).to(tl.float64)
    if lr_tensor is not None:
        rate = tl.load(lr_tensor).to(tl.float64)
    if scale is not None:
        unscale /= tl.load(scale).to(tl.float64)
    c = coefficients + tensor * at.COEFFICIENTS
    tl.store(c + at.SKIP, skip, live)
    tl.store(c + at.UNSCALE, unscale, live)
    tl.store(c + at.LR, rate / (1 + (count - 1) * _float64(lr_decay)), live)
    tl.store(c + at.DECAY, _float64(weight_decay), live)
    tl.store(c + at.EPS, _float64(eps), live)
    tl.store(c + at.KEEP_FIRST, _float64(beta1), live)
    tl.store(c + at.KEEP_SECOND, _float64(beta2), live)
    tl.store(
        c + at.TAKE_FIRST, tl.where(before == 0, _float64(take_first_at_first), _float64(take_first)), live
    )
    tl.store(c + at.TAKE_SECOND, _float64(take_second), live)
    tl.store(c + at.FIX_FIRST, 1 / (1 - tl.exp(count * _float64(log_beta1))), live)
    tl.store(c + at.FIX_SECOND, 1 / tl.sqrt(1 - tl.exp(count * _float64(log_beta2))), live)


@kept
def _launcher() -> Launcher:
    return Launcher(coefficients_kernel, PER_PROGRAM=_TENSORS_PER_PROGRAM)


def begin_step(rule: Rule, sample: Trained, table: TensorTable | None, scaling: Scaling) -> Tensor:
    """Counts a step for each tensor of the table, or else for `sample`, and returns their coefficients."""
    count = 1 if table is None else table.tensor_count
    weight = sample.weight
    coefficients = unfilled(weight, (count, COEFFICIENTS), dtype=sum_dtype(weight.dtype))
    lr_tensor = rule.lr.to(weight.device) if isinstance(rule.lr, Tensor) and rule.lr.is_cuda else None
    takes = (
        (1 - rule.beta1, 1 - rule.beta1, 1 - rule.beta2) if rule.is_adam else (1.0, 1 - rule.dampening, 1.0)
    )
    _launcher()(
        ceil_div(count, _TENSORS_PER_PROGRAM),
        coefficients,
        sample.step,
        None if table is None else table.words,
        count,
        lr_tensor,
        *scaling,
        float(rule.lr) if lr_tensor is None else 0.0,
        rule.lr_decay,
        -1.0 if rule.maximize else 1.0,
        rule.weight_decay,
        rule.eps,
        rule.beta1,
        rule.beta2,
        *takes,
        math.log(rule.beta1) if rule.beta1 and rule.bias_correction else -math.inf,
        math.log(rule.beta2) if rule.beta2 and rule.bias_correction else -math.inf,
    )
    return coefficients


def is_steady(rule: Rule, scaling: Scaling) -> bool:
    """Whether the host knows the coefficients: they follow from no step count and no tensor on the GPU."""
    if rule.is_adam or rule.lr_decay or rule.dampening or (isinstance(rule.lr, Tensor) and rule.lr.is_cuda):
        return False
    return scaling.scale is None and scaling.found_inf is None


@triton.jit
def steady_coefficients(
    sign: tl.tensor,
    lr: tl.tensor,
    decay: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    WEIGHT: tl.constexpr,
) -> tl.tuple:
    """What `coefficients_kernel` would give for such a rule, in the same order, without its launch."""
    SUM: tl.constexpr = tl.float64 if tl.float64 == WEIGHT else tl.float32
    one = tl.full([], 1, SUM)
    return (
        0 * one, _float64(sign).to(SUM), _float64(lr).to(SUM), _float64(decay).to(SUM),
        _float64(momentum).to(SUM), one, one, one, one, one, _float64(eps).to(SUM),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tensor_count", "programs"])
def trust_kernel(
    coefficients: tl.tensor,
    squares: tl.tensor,
    table: tl.tensor,
    tensor_count: tl.int32,
    programs: tl.int32,
    max_weight_norm: tl.float64,
    AT_A_TIME: tl.constexpr,
) -> None:
    tensor = tl.program_id(0)
    start = tl.load(table + tensor)
    end = tl.where(tensor + 1 < tensor_count, tl.load(table + tensor + 1), programs)
    totals = tl.zeros([AT_A_TIME, 2], tl.float64)
    while start < end:
        program = start + tl.arange(0, AT_A_TIME)[:, None]
        totals += tl.load(squares + 2 * program + tl.arange(0, 2)[None, :], program < end, other=0)
        start += AT_A_TIME
    weight_norm, length = tl.split(tl.sqrt(tl.sum(totals, 0)))
    capped = tl.where(weight_norm > _float64(max_weight_norm), _float64(max_weight_norm), weight_norm)
    trust = tl.where((weight_norm == 0) | (length == 0), 1, capped / tl.where(length == 0, 1, length))
    rate = coefficients + tensor * at.COEFFICIENTS + at.LR
    trusted = tl.load(rate) * trust
    tl.debug_barrier()  # every thread reads the rate, and one writes it
    tl.store(rate, trusted)


def apply_trust(coefficients: Tensor, squares: Tensor, table: TensorTable, max_weight_norm: float) -> None:
    """Multiplies each tensor's rate by LAMB's trust, from every program's sums of squares."""
    count = table.tensor_count
    arguments = (squares, table.words, count, len(squares), max_weight_norm, _SQUARES_AT_A_TIME)
    launch(trust_kernel, count, coefficients, *arguments)
