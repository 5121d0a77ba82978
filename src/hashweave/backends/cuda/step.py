"""The optimizers' step: one launch for any number of dense gradients, or for the touched rows of one."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda import tensor_table as column
from hashweave.backends.cuda.launch import ceil_div, launch, next_power_of_2, unfilled
from hashweave.backends.cuda.launcher import Launcher, kept
from hashweave.backends.cuda.step_rule import COEFFICIENTS, SKIP, load_coefficients, step_rowwise, step_tile
from hashweave.backends.cuda.step_scalars import apply_trust, begin_step, is_steady, steady_coefficients
from hashweave.backends.cuda.tensor_table import find_tensor, make_table, offset_of
from hashweave.backends.rule import Rule, Scaling, Trained, addresses, rowwise_width

_BLOCK = 1024  # elements to a program
_LAMB_BLOCK = 2048  # larger, since LAMB ends each program with two sums
_ROWS_TILE = 1024
_MAX_ROWS = 256
_ALIGNED_BYTES = 32  # four elements of the widest dtype
_MAX_PROGRAMS = 2**14
# The compiler would fuse other products for split weights than for whole ones.
_UNFUSED: dict[str, Any] = {"enable_fp_fusion": False}


@triton.jit(do_not_specialize=["tensor_count", "first_step"])
def step_kernel(
    weights: tl.tensor,
    grads: tl.tensor,
    low_bits: tl.tensor,
    firsts: tl.tensor,
    seconds: tl.tensor,
    peaks: tl.tensor,
    coefficients: tl.tensor,
    table: tl.tensor,
    tensor_count: tl.int32,
    first_step: tl.int32,
    squares: tl.tensor,
    ALIGNED: tl.constexpr,
    DECOUPLED: tl.constexpr,
    NESTEROV: tl.constexpr,
    MEASURED: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """The pointers are the first tensor's. WIDTH is a row's for the row-wise rule, and else None."""
    tensor, program = find_tensor(table, tensor_count, first_step)
    entry = table + tensor
    c = load_coefficients(coefficients + tensor * COEFFICIENTS)
    size = tl.load(entry + column.SIZE * tensor_count)
    weights += offset_of(entry, tensor_count, column.WEIGHT, ALIGNED)
    grads += offset_of(entry, tensor_count, column.GRAD, ALIGNED)
    if low_bits is not None:
        low_bits += offset_of(entry, tensor_count, column.LOW_BITS, ALIGNED)
    if firsts is not None:
        firsts += offset_of(entry, tensor_count, column.FIRST, ALIGNED)
    if seconds is not None:
        seconds += offset_of(entry, tensor_count, column.SECOND, ALIGNED)
    if peaks is not None:
        peaks += offset_of(entry, tensor_count, column.PEAK, ALIGNED)
    if squares is not None:
        squares += 2 * tl.program_id(0).to(tl.int64)
    if c[SKIP] != 0:
        return

    if WIDTH is None:
        at = program * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
        if (program + 1) * TILE_COLUMNS <= size:  # only a tile without a mask gets wide accesses
            step_tile(
                weights, grads + at, low_bits, firsts, seconds, peaks, c, squares, at,
                tl.full([TILE_COLUMNS], True, tl.int1), DECOUPLED, NESTEROV, MEASURED,
            )  # fmt: skip
        else:
            step_tile(
                weights, grads + at, low_bits, firsts, seconds, peaks, c, squares, at, at < size,
                DECOUPLED, NESTEROV, MEASURED,
            )  # fmt: skip
    else:
        row = program * TILE_ROWS + tl.arange(0, TILE_ROWS)
        starts = (row * WIDTH)[:, None]
        step_rowwise(
            weights, grads + starts, low_bits, seconds + row, c, starts, row < size, WIDTH, TILE_COLUMNS
        )


@triton.jit
def was_touched(
    grad_rows: tl.tensor, is_row: tl.tensor, WIDTH: tl.constexpr, TILE_COLUMNS: tl.constexpr
) -> tl.tensor:
    """Whether any element of a row is other than -0.0."""
    BITS: tl.constexpr = tl.int64 if grad_rows.dtype.element_ty == tl.float64 else tl.int32
    SIGN: tl.constexpr = -(2 ** (BITS.primitive_bitwidth - 1))
    differs = tl.zeros([is_row.shape[0], TILE_COLUMNS], tl.int1)
    for first in range(0, WIDTH, TILE_COLUMNS):
        columns = first + tl.arange(0, TILE_COLUMNS)[None, :]
        live = is_row[:, None] & (columns < WIDTH)
        differs |= live & (tl.load(grad_rows + columns, live, other=0).to(BITS, bitcast=True) != SIGN)
    return tl.max(differs.to(tl.int32), 1) > 0


@triton.jit(do_not_specialize=["capacity", "row_count"])
def step_rows_kernel(
    weights: tl.tensor,
    grads: tl.tensor,
    low_bits: tl.tensor,
    firsts: tl.tensor,
    seconds: tl.tensor,
    peaks: tl.tensor,
    steps: tl.tensor,
    coefficients: tl.tensor,
    indices: tl.tensor,
    length: tl.tensor,
    capacity: tl.int64,
    row_count: tl.int64,
    sign: tl.float64,
    lr: tl.float64,
    weight_decay: tl.float64,
    momentum: tl.float64,
    eps: tl.float64,
    DECOUPLED: tl.constexpr,
    NESTEROV: tl.constexpr,
    ROWWISE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Steps a RowGradient. Programs loop, since the capacity may be far above the length."""
    if coefficients is not None:
        c = load_coefficients(coefficients)
    else:
        c = steady_coefficients(sign, lr, weight_decay, momentum, eps, weights.dtype.element_ty)
        if tl.program_id(0) == 0:
            tl.atomic_add(steps, 1, sem="relaxed")
    end = capacity.to(tl.int64)
    if length is not None:
        end = tl.load(length)
    end = tl.where(c[SKIP] != 0, 0, end)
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
        starts = (row * WIDTH)[:, None]
        if ROWWISE:
            step_rowwise(weights, grad_rows, low_bits, seconds + row, c, starts, is_row, WIDTH, TILE_COLUMNS)
        else:
            for first in range(0, WIDTH, TILE_COLUMNS):
                columns = first + tl.arange(0, TILE_COLUMNS)[None, :]
                step_tile(
                    weights, grad_rows + columns, low_bits, firsts, seconds, peaks, c, None, starts + columns,
                    is_row[:, None] & (columns < WIDTH), DECOUPLED, NESTEROV, False,
                )  # fmt: skip
        start += tl.num_programs(0) * TILE_ROWS


def _rows_tile(width: int) -> dict[str, int]:
    columns = min(next_power_of_2(width), _ROWS_TILE)
    return {"TILE_ROWS": min(_ROWS_TILE // columns, _MAX_ROWS), "TILE_COLUMNS": columns}


def _step_alike(rule: Rule, placed: list[tuple[Trained, list[int]]], scaling: Scaling, aligned: bool) -> None:
    sample = placed[0][0]
    width = rowwise_width(rule, sample)
    tile: dict[str, Any] = {"TILE_ROWS": 1, "TILE_COLUMNS": _LAMB_BLOCK if rule.name == "lamb" else _BLOCK}
    if width is not None:
        tile = _rows_tile(width)
    sizes = [tensor.weight.numel() // (width or 1) for tensor, _ in placed]
    per_program = tile["TILE_COLUMNS" if width is None else "TILE_ROWS"]
    table, programs = make_table(sample, [places for _, places in placed], sizes, per_program)
    coefficients = begin_step(rule, sample, table, scaling)

    def run(squares: Tensor | None = None, measured: bool = False) -> None:
        launch(
            step_kernel,
            programs,
            sample.weight,
            *sample[1:6],
            coefficients,
            *table,
            squares,
            ALIGNED=aligned,
            DECOUPLED=rule.is_adam,
            NESTEROV=rule.nesterov,
            MEASURED=measured,
            WIDTH=width,
            **tile,
            **_UNFUSED,
        )

    if rule.name == "lamb":
        squares = unfilled(coefficients, (programs, 2), dtype=torch.float64)
        run(squares)
        apply_trust(coefficients, squares, table, rule.max_weight_norm)
    run(measured=rule.name == "lamb")


def step(rule: Rule, tensors: list[Trained], scaling: Scaling) -> None:
    by_alignment: dict[bool, list[tuple[Trained, list[int]]]] = {}
    for tensor in tensors:
        places = addresses(tensor)
        any_bits = places[0] | places[1] | places[2] | places[3] | places[4] | places[5]
        by_alignment.setdefault(any_bits % _ALIGNED_BYTES == 0, []).append((tensor, places))
    for aligned, placed in by_alignment.items():
        _step_alike(rule, placed, scaling, aligned)


@kept
def _rows_launcher(is_adam: bool, nesterov: bool, rowwise: bool, width: int) -> Launcher:
    return Launcher(
        step_rows_kernel,
        _UNFUSED,
        DECOUPLED=is_adam,
        NESTEROV=nesterov,
        ROWWISE=rowwise,
        WIDTH=width,
        **_rows_tile(width),
    )


def step_rows(
    rule: Rule, tensor: Trained, indices: Tensor | None, length: Tensor | None, scaling: Scaling
) -> None:
    capacity, width = tensor.grad.shape
    launcher = _rows_launcher(rule.is_adam, rule.nesterov, rule.name == "rowwise", width)
    if is_steady(rule, scaling):
        coefficients = None
        numbers = (-1.0 if rule.maximize else 1.0, float(rule.lr), rule.weight_decay, rule.beta1, rule.eps)
    else:
        coefficients = begin_step(rule, tensor, None, scaling)
        numbers = (0.0, 0.0, 0.0, 0.0, 0.0)
    programs = min(ceil_div(capacity, launcher.fixed["TILE_ROWS"]) or 1, _MAX_PROGRAMS)
    row_count = tensor.weight.numel() // width
    launcher(programs, *tensor, coefficients, indices, length, capacity, row_count, *numbers)
