"""The backward of a bias and a ReLU, in one pass over the gradient."""

import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.launch import ceil_div, launch, next_power_of_2, unfilled
from hashweave.backends.lookup import sum_dtype

_BLOCK_ELEMENTS = 2048
_BLOCK_COLUMNS = 128
_STEPS = 8


@triton.jit(do_not_specialize=["batch"])
def relu_gradients_kernel(
    masked: tl.tensor,
    sums: tl.tensor,
    grad: tl.tensor,
    output: tl.tensor,
    batch: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    band = (tl.program_id(0) // ACROSS).to(tl.int64)
    columns = tl.program_id(0) % ACROSS * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], sums.dtype.element_ty)
    for step in range(STEPS):
        rows = (band * STEPS + step) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        places = rows[:, None] * WIDTH + columns[None, :]
        exists = (rows < batch)[:, None] & (columns < WIDTH)[None, :]
        is_off = tl.load(output + places, exists, other=0).to(total.dtype) <= 0
        values = tl.where(is_off, 0, tl.load(grad + places, exists, other=0).to(total.dtype))
        tl.store(masked + places, values, exists)
        total += values
    tl.store(sums + band * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)


def relu_gradients(grad: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    batch, width = output.shape
    block_columns = min(next_power_of_2(width), _BLOCK_COLUMNS)
    block_rows = _BLOCK_ELEMENTS // block_columns
    masked = unfilled(output, (batch, width), dtype=output.dtype)
    sums = unfilled(output, (ceil_div(batch, block_rows * _STEPS), width), dtype=sum_dtype(output.dtype))
    launch(
        relu_gradients_kernel,
        len(sums) * ceil_div(width, block_columns),
        masked,
        sums,
        grad.contiguous(),
        output.contiguous(),
        batch,
        WIDTH=width,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
        STEPS=_STEPS,
    )
    return masked, sums.sum(0).to(output.dtype)
