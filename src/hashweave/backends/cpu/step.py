"""The optimizers' step. Threads share out the spans of all tensors: their rows, or else blocks."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import njit
from numba.extending import intrinsic
from torch import Tensor

from hashweave._compat import foreach_add_
from hashweave.backends import rule as at
from hashweave.backends.cpu.bags import flat, share
from hashweave.backends.cpu.pointers import pointer_like, read, read_weight, write_weight
from hashweave.backends.cpu.threads import run
from hashweave.backends.cpu.vectors import prefetch_row
from hashweave.backends.lookup import sum_dtype
from hashweave.backends.rule import Rule, Scaling, Trained, addresses, rowwise_width
from hashweave.jit import Kernel

_BLOCK = 4096
# The arithmetic leaves a core too few loads in flight, so each piece of a span asks for a later one.
_AHEAD = 512
_ROWS_AHEAD = 12
_INT16 = np.empty(0, np.int16)
_NO_SLOTS = np.empty(0, np.int64)


class _Form(NamedTuple):
    """What a kernel is compiled for."""

    width: int
    by_rows: bool
    sparse: bool
    rowwise: bool
    is_adam: bool
    nesterov: bool
    decays: bool
    split: bool
    has_first: bool
    has_second: bool
    has_peak: bool
    measures: bool = False  # LAMB's first pass moves the moments alone, and takes norms
    measured: bool = False  # its second moves the weights alone


@njit(fastmath={"reassoc"}, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _sum_of_squares(values: np.ndarray, count: int) -> float:
    total = 0.0
    for index in range(np.uint64(count)):
        total += np.float64(values[index]) * np.float64(values[index])
    return total


@intrinsic
def _multiply_add(_: Any, first: Any, second: Any, term: Any) -> Any:
    """Multiply and add, fused where the processor can, so that every kernel rounds alike."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        real = arguments[0].type
        function = builder.module.declare_intrinsic("llvm.fmuladd", [real], ir.FunctionType(real, [real] * 3))
        return builder.call(function, arguments)

    return term(term, term, term), generate


def _step_kernel(form: _Form) -> Kernel:
    width, by_rows, sparse, rowwise, is_adam, nesterov, decays, split, has_first, has_second, has_peak = form[
        :-2
    ]
    measures, measured = form[-2:]
    piece_length = 128 if split else 64  # four cache lines of weights

    def step_kernel(
        part: int, parts: int, pointers: np.ndarray, sizes: np.ndarray, first_spans: np.ndarray,
        coefficients: np.ndarray, slots: np.ndarray, squares: np.ndarray, weight_like: np.ndarray,
        grad_like: np.ndarray, low_like: np.ndarray,
    ) -> None:  # fmt: skip
        low, high = share(part, parts, first_spans[-1])
        real = coefficients.dtype.type
        kept_weights = np.empty(width, real)
        kept_steps = np.empty(width, real)
        for tensor in range(len(sizes)):
            address = pointers[tensor]
            c = coefficients[tensor]
            weights = pointer_like(address[0], weight_like)
            grads = pointer_like(address[1], grad_like)
            low_bits = pointer_like(address[2], low_like)
            firsts = pointer_like(address[3], c)
            seconds = pointer_like(address[4], c)
            peaks = pointer_like(address[5], c)
            unscale = c[at.UNSCALE]
            rate = -c[at.LR]
            decay = c[at.DECAY]
            eps = c[at.EPS]
            keep_first = c[at.KEEP_FIRST]
            take_first = c[at.TAKE_FIRST]
            fix_first = c[at.FIX_FIRST]
            keep_second = c[at.KEEP_SECOND]
            take_second = c[at.TAKE_SECOND]
            fix_second = c[at.FIX_SECOND]
            first_span = first_spans[tensor]
            size = sizes[tensor]
            for span in range(max(low, first_span), min(high, first_spans[tensor + 1])):
                row = slots[span] if sparse else span - first_span
                source = (span - first_span) * width
                start = row * width
                count = width if by_rows else min(width, size - source)
                ahead = slots[min(span + _ROWS_AHEAD, high - 1)] * width if sparse else start + _AHEAD
                if rowwise and sparse:
                    prefetch_row(seconds, ahead // width, 1)
                for piece in range(0, count, piece_length):
                    later = ahead + piece
                    length = min(width, piece_length)
                    prefetch_row(weights, later, length)
                    prefetch_row(grads, later, 0 if sparse or measured else length)
                    prefetch_row(low_bits, later, length if split else 0)
                    prefetch_row(firsts, later, length if has_first else 0)
                    prefetch_row(seconds, later, length if has_second and not rowwise else 0)
                    for column in range(piece, min(piece + piece_length, count)):
                        place = start + column
                        weight = read_weight(weights, low_bits, place)
                        grad = real(0) if measured else real(read(grads, source + column)) * unscale
                        change = grad
                        if decays and not is_adam:
                            grad = _multiply_add(decay, weight, grad)
                            change = grad
                        if has_first:
                            change = firsts[place]
                            if not measured:
                                change = _multiply_add(keep_first, change, take_first * grad)
                                firsts[place] = change
                            if nesterov:
                                change = _multiply_add(keep_first, change, grad)
                        if has_second and not rowwise:
                            second = seconds[place]
                            if not is_adam:
                                second = _multiply_add(grad, grad, second)
                                seconds[place] = second
                            elif not measured:
                                second = _multiply_add(take_second * grad, grad, keep_second * second)
                                seconds[place] = second
                            if has_peak:
                                second = peaks[place] if peaks[place] > second else second
                                peaks[place] = second
                            if is_adam:
                                change = change * fix_first / _multiply_add(np.sqrt(second), fix_second, eps)
                            else:
                                change /= np.sqrt(second) + eps
                        if decays and is_adam:
                            change = _multiply_add(decay, weight, change)
                        if measures or rowwise:
                            kept = np.uint64(column)  # an index that might be negative stops vectorisation
                            kept_weights[kept] = weight
                            kept_steps[kept] = change
                        else:
                            write_weight(weights, low_bits, place, _multiply_add(rate, change, weight))
                if measures:
                    squares[span, 0] = _sum_of_squares(kept_weights, count)
                    squares[span, 1] = _sum_of_squares(kept_steps, count)
                if rowwise:
                    seconds[row] += real(_sum_of_squares(kept_steps, count) / width)
                    row_rate = rate / (np.sqrt(seconds[row]) + eps)
                    for column in range(count):
                        weight = _multiply_add(row_rate, kept_steps[column], kept_weights[column])
                        write_weight(weights, low_bits, start + column, weight)

    return step_kernel


def _coefficients(rule: Rule, count: int, scale: float) -> list[float]:
    c = [1.0] * at.COEFFICIENTS
    c[at.UNSCALE] = (-1 if rule.maximize else 1) / scale
    c[at.LR] = float(rule.lr) / (1 + (count - 1) * rule.lr_decay)
    c[at.DECAY] = rule.weight_decay
    c[at.EPS] = rule.eps
    c[at.KEEP_FIRST] = rule.beta1
    c[at.KEEP_SECOND] = rule.beta2
    if rule.is_adam:
        c[at.TAKE_FIRST] = 1 - rule.beta1
        c[at.TAKE_SECOND] = 1 - rule.beta2
    elif count > 1:
        c[at.TAKE_FIRST] = 1 - rule.dampening
    if rule.bias_correction:
        c[at.FIX_FIRST] = 1 / (1 - rule.beta1**count)
        c[at.FIX_SECOND] = (1 - rule.beta2**count) ** -0.5
    return c


def _trusts(squares: np.ndarray, first_spans: np.ndarray, max_weight_norm: float) -> np.ndarray:
    weight_norms, lengths = np.sqrt(np.add.reduceat(squares, first_spans[:-1])).T
    with np.errstate(all="ignore"):
        trusts = np.minimum(weight_norms, max_weight_norm) / lengths
    return np.where((weight_norms == 0) | (lengths == 0), 1, trusts)


def _step(rule: Rule, tensors: list[Trained], slots: Tensor | None, scaling: Scaling) -> None:
    if scaling.found_inf is not None and scaling.found_inf:
        return
    sample = tensors[0]
    width = rowwise_width(rule, sample) if slots is None else sample.grad.shape[1]
    form = _Form(
        width or _BLOCK, width is not None, slots is not None, rule.name == "rowwise", rule.is_adam,
        rule.nesterov, rule.weight_decay != 0, *(part is not None for part in sample[2:6]),
    )  # fmt: skip
    foreach_add_([tensor.step for tensor in tensors], 1)
    counts = [int(tensor.step) for tensor in tensors]
    scale = 1 if scaling.scale is None else float(scaling.scale)
    by_count = {count: _coefficients(rule, count, scale or math.nan) for count in set(counts)}
    real = np.float64 if sum_dtype(sample.weight.dtype) == torch.float64 else np.float32
    coefficients: np.ndarray = np.array([by_count[count] for count in counts], real)
    sizes = np.array([tensor.grad.numel() for tensor in tensors])
    first_spans = np.concatenate([[0], np.cumsum(-(-sizes // form.width))])
    squares = np.empty((first_spans[-1] if rule.name == "lamb" else 0, 2))
    arguments = (
        np.array([addresses(tensor) for tensor in tensors]), sizes, first_spans, coefficients,
        _NO_SLOTS if slots is None else flat(slots), squares,
        flat(sample.weight.new_empty(0)), flat(sample.grad.new_empty(0)), _INT16,
    )  # fmt: skip
    elements = int(sizes.sum())
    if rule.name == "lamb":
        run(_step_kernel, (form._replace(measures=True),), elements, *arguments, fused=False)
        coefficients[:, at.LR] *= _trusts(squares, first_spans, rule.max_weight_norm)
        form = form._replace(measured=True)
    # Left to itself, the compiler would fuse other products for split weights than for whole ones.
    run(_step_kernel, (form,), elements, *arguments, fused=False)


def step(rule: Rule, tensors: list[Trained], scaling: Scaling) -> None:
    _step(rule, tensors, None, scaling)


def step_rows(
    rule: Rule, tensor: Trained, indices: Tensor | None, length: Tensor | None, scaling: Scaling
) -> None:
    """Step the rows of a RowGradient as the CPU makes them: with indices, and no spares."""
    assert indices is not None and length is None
    _step(rule, [tensor], indices, scaling)
