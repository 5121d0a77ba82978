"""The optimizers' step: one launch for any number of tensors, by flat blocks or by rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda import tensor_table as column
from hashweave.backends.cuda.launch import ceil_div, launch, next_power_of_2, unfilled
from hashweave.backends.cuda.step_rule import (
    COEFFICIENTS,
    LR,
    SKIP,
    denominator,
    load_grad,
    load_weight,
    step_tile,
    store_weight,
)
from hashweave.backends.cuda.step_scalars import apply_trust, begin_step
from hashweave.backends.cuda.tensor_table import find_tensor, make_table, offset_of
from hashweave.backends.rule import Rule, Scaling, Trained, addresses, row_width

_BLOCK, _LAMB_BLOCK = 1024, 2048  # elements to a program; LAMB ends each with two sums
_ROWS_TILE, _MOST_ROWS = 1024, 256
_ALIGNED_BYTES = 32  # four elements of the widest dtype


@triton.jit(do_not_specialize=["tensor_count", "first_step", "slot_count", "row_count"])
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
    slots: tl.tensor,
    slot_count: tl.int64,
    row_count: tl.int64,
    ALIGNED: tl.constexpr,
    DECOUPLED: tl.constexpr,
    NESTEROV: tl.constexpr,
    MEASURED: tl.constexpr,
    ROWWISE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """The pointers are the first tensor's. WIDTH is None for flat blocks."""
    tensor, program = find_tensor(table, tensor_count, first_step)
    entry, c = table + tensor, coefficients + tensor * COEFFICIENTS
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
    if tl.load(c + SKIP) != 0:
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
        source = program * TILE_ROWS + tl.arange(0, TILE_ROWS)
        if slots is None:
            row, is_row = source, source < size
        else:
            row = tl.load(slots + source, source < slot_count, other=-1)
            is_row = (row >= 0) & (row < row_count)
        starts, grad_rows = (row * WIDTH)[:, None], grads + (source * WIDTH)[:, None]
        if ROWWISE:
            _step_rowwise(weights, grad_rows, low_bits, seconds + row, c, starts, is_row, WIDTH, TILE_COLUMNS)
        else:
            for first in range(0, WIDTH, TILE_COLUMNS):
                columns = first + tl.arange(0, TILE_COLUMNS)[None, :]
                step_tile(
                    weights, grad_rows + columns, low_bits, firsts, seconds, peaks, c, None, starts + columns,
                    is_row[:, None] & (columns < WIDTH), DECOUPLED, NESTEROV, False,
                )  # fmt: skip


@triton.jit
def _step_rowwise(
    weights: tl.tensor,
    grad_rows: tl.tensor,
    low_bits: tl.tensor,
    sums: tl.tensor,
    c: tl.tensor,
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
    rate = (tl.load(c + LR) / denominator(total, c))[:, None]
    store_weight(weights, low_bits, starts + columns, weight - rate * grad, live)
    for first in range(TILE_COLUMNS, WIDTH, TILE_COLUMNS):
        rest = is_row[:, None] & (first + columns < WIDTH)
        rest_weight = load_weight(weights, low_bits, starts + first + columns, rest)
        rest_grad = load_grad(grad_rows + first + columns, rest_weight, c, rest, False)
        store_weight(weights, low_bits, starts + first + columns, rest_weight - rate * rest_grad, rest)
    tl.debug_barrier()  # several warps may read a row's sum, and one writes it
    tl.store(sums, total, is_row)


def _step_alike(
    rule: Rule, placed: list[tuple[Trained, list[int]]], slots: Tensor | None, scaling: Scaling, aligned: bool
) -> None:
    sample = placed[0][0]
    width = row_width(rule, sample, slots)
    tile_rows, tile_columns = 1, _LAMB_BLOCK if rule.name == "lamb" else _BLOCK
    if width is not None:
        tile_columns = min(next_power_of_2(width), _ROWS_TILE)
        tile_rows = min(_ROWS_TILE // tile_columns, _MOST_ROWS)
    # The count of sparse rows stays out of the table, which can then be reused.
    sizes = [tensor.weight.numel() // (width or 1) if slots is None else 0 for tensor, _ in placed]
    per_program = tile_columns if width is None else tile_rows
    table, programs = make_table(sample, [places for _, places in placed], sizes, per_program)
    coefficients = begin_step(rule, sample, table, scaling)

    def run(squares: Tensor | None = None, measured: bool = False) -> None:
        launch(
            step_kernel,
            programs if slots is None else ceil_div(len(slots), tile_rows),
            *sample[:6],
            coefficients,
            *table,
            squares,
            slots,
            0 if slots is None else len(slots),
            sample.weight.numel() // (width or 1),
            ALIGNED=aligned,
            DECOUPLED=rule.is_adam,
            NESTEROV=rule.nesterov,
            MEASURED=measured,
            ROWWISE=rule.name == "rowwise",
            WIDTH=width,
            TILE_ROWS=tile_rows,
            TILE_COLUMNS=tile_columns,
            enable_fp_fusion=False,  # it would fuse other products for split weights than for whole ones
        )

    if rule.name == "lamb":
        squares = unfilled(coefficients, (programs, 2), dtype=torch.float64)
        run(squares)
        apply_trust(coefficients, squares, table, rule.max_weight_norm)
    run(measured=rule.name == "lamb")


def step(rule: Rule, tensors: list[Trained], slots: Tensor | None, scaling: Scaling) -> None:
    by_alignment: dict[bool, list[tuple[Trained, list[int]]]] = {}
    for tensor in tensors:
        places = addresses(tensor)
        any_bits = places[0] | places[1] | places[2] | places[3] | places[4] | places[5]
        by_alignment.setdefault(any_bits % _ALIGNED_BYTES == 0, []).append((tensor, places))
    for aligned, placed in by_alignment.items():
        _step_alike(rule, placed, slots, scaling, aligned)
