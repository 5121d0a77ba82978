"""An MLP. The vendor's matmuls do all but the hidden gradients, whose ReLU and bias need an epilogue."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq
from triton.tools.tensor_descriptor import TensorDescriptor

from hashweave._compat import addmm_relu
from hashweave.backends.cuda.launch import ceil_div, launch, unfilled
from hashweave.backends.cuda.packing import Padding, pack, unpack
from hashweave.backends.lookup import sum_dtype

_LARGE_BATCH = 16_384  # from which bands of _TILE rows fill a large GPU
# On an H200, [65,536, 1,024] by [1,024, 1,024] took 250 us with TMA and 280 without, in 4 warps. Tiles of
# 128 x 256, 8 warps and a persistent grid took 267 to 362. cuBLAS takes 205 for the product alone.
_TILE = 128
# With Triton 3.6 on an H200, the cross layers' products faulted now and then in tiles of 32 columns, as in
# Triton's bug 11366. So narrow layers keep these tiles, and depths take steps of 64 elements in 16 bits.
_MIN_TILE = 64
_DEPTH_BYTES = 128
_HEAD_TILE = 64  # 11 us for [65,536, 256] on an H200, against 18 for tiles of whole rows


@triton.jit
def locate_tile(
    batch: tl.tensor, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's band of rows, the rows and columns of its tile, and which of its elements exist."""
    ACROSS: tl.constexpr = (WIDTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    band = (tl.program_id(0) // ACROSS).to(tl.int64)
    rows = band * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(0) % ACROSS * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    return band, rows, columns, (rows < batch)[:, None] & (columns < WIDTH)[None, :]


@triton.jit
def add_tile_product(
    total: tl.tensor, left: tl.tensor, right: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    batch: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add a tile of left [batch, DEPTH] times right [DEPTH, WIDTH], which may be stored transposed."""
    depths = tl.arange(0, BLOCK_DEPTH)
    left += rows[:, None] * DEPTH + depths[None, :]
    if TRANSPOSED:
        right += depths[:, None] + columns.to(tl.int64)[None, :] * DEPTH
    else:
        right += depths[:, None] * WIDTH + columns[None, :]
    for first in range(0, DEPTH, BLOCK_DEPTH):
        in_left = (rows < batch)[:, None]
        in_right = (columns < WIDTH)[None, :]
        if DEPTH % BLOCK_DEPTH:
            in_left &= (first + depths < DEPTH)[None, :]
            in_right &= (first + depths < DEPTH)[:, None]
        factors = tl.load(left, in_left, other=0)
        weights = tl.load(right, in_right, other=0)
        total = tl.dot(factors, weights, total, input_precision="ieee", out_dtype=total.dtype)
        left += BLOCK_DEPTH
        right += BLOCK_DEPTH if TRANSPOSED else BLOCK_DEPTH * WIDTH
    return total


@triton.jit(do_not_specialize=["batch"])
def head_kernel(
    scores: tl.tensor,
    hidden: tl.tensor,
    head: tl.tensor,
    head_bias: tl.tensor,
    batch: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    SUM: tl.constexpr = scores.dtype.element_ty
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK, BLOCK], SUM)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        exists = (rows < batch)[:, None] & (columns < WIDTH)
        values = tl.load(hidden + rows[:, None] * WIDTH + columns, exists, other=0).to(SUM)
        total += values * tl.load(head + columns, columns < WIDTH, other=0).to(SUM)
    tl.store(scores + rows, tl.sum(total, 1) + tl.load(head_bias).to(SUM), rows < batch)


@triton.jit(do_not_specialize=["batch"])
def last_gradients_kernel(
    masked: tl.tensor,
    bias_sums: tl.tensor,
    head_sums: tl.tensor,
    head_bias_sums: tl.tensor,
    grad: tl.tensor,
    hidden: tl.tensor,
    head: tl.tensor,
    batch: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """`grad` is of the scores, or without a head of the last layer's output."""
    SUM: tl.constexpr = bias_sums.dtype.element_ty
    band, rows, columns, exists = locate_tile(batch, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS)
    places = rows[:, None] * WIDTH + columns[None, :]
    outputs = tl.load(hidden + places, exists, other=0).to(SUM)
    if head is None:
        values = tl.load(grad + places, exists, other=0).to(SUM)
    else:
        slopes = tl.load(grad + rows[:, None], (rows < batch)[:, None], other=0)
        values = slopes * tl.load(head + columns[None, :], (columns < WIDTH)[None, :], other=0).to(SUM)
        tl.store(head_sums + band * WIDTH + columns, tl.sum(slopes * outputs, 0), columns < WIDTH)
        if tl.program_id(0) % tl.cdiv(WIDTH, BLOCK_COLUMNS) == 0:
            tl.store(head_bias_sums + band, tl.sum(slopes))
    values = tl.where(outputs <= 0, 0, values)
    tl.store(masked + places, values, exists)
    tl.store(bias_sums + band * WIDTH + columns, tl.sum(values, 0), columns < WIDTH)


@triton.jit(do_not_specialize=["batch"])
def hidden_gradients_kernel(
    masked: tl.tensor,
    bias_sums: tl.tensor,
    grad: tl.tensor,
    weight: tl.tensor,
    hidden: tl.tensor,
    batch: tl.int64,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """`grad @ weight` where `hidden` is above 0, and each band's sums of that."""
    SUM: tl.constexpr = bias_sums.dtype.element_ty
    band, rows, columns, exists = locate_tile(batch, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS)
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], SUM)
    total = add_tile_product(total, grad, weight, rows, columns, batch, WIDTH, DEPTH, BLOCK_DEPTH, False)
    places = rows[:, None] * WIDTH + columns[None, :]
    is_off = tl.load(hidden + places, exists, other=0).to(SUM) <= 0
    values = tl.where(is_off, 0, total.to(masked.dtype.element_ty).to(SUM))
    tl.store(masked + places, values, exists)
    tl.store(bias_sums + band * WIDTH + columns, tl.sum(values, 0), columns < WIDTH)


@triton.jit
def hidden_gradients_tma_kernel(
    bias_sums: tl.tensor,
    masked: tl.tensor_descriptor,
    grad: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    hidden: tl.tensor_descriptor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """The same, with tiles that Hopper's copy engine moves and clips."""
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    band = tl.program_id(0) // ACROSS
    row = band * BLOCK
    column = tl.program_id(0) % ACROSS * BLOCK
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for first in range(0, DEPTH, BLOCK_DEPTH):
        total = tl.dot(grad.load([row, first]), weight.load([first, column]), total)
    values = tl.where(hidden.load([row, column]).to(tl.float32) <= 0, 0, total)
    masked.store([row, column], values.to(masked.dtype))
    columns = column + tl.arange(0, BLOCK)
    tl.store(bias_sums + band.to(tl.int64) * WIDTH + columns, tl.sum(values, 0), columns < WIDTH)


def band_rows(batch: int) -> int:
    return _TILE if batch >= _LARGE_BATCH else _MIN_TILE


def depth_block(left: Tensor) -> int:
    return _DEPTH_BYTES // left.itemsize


def new_like(values: Tensor) -> Tensor:
    return unfilled(values, values.shape, dtype=values.dtype)


def new_sums(values: Tensor, rows: int) -> Tensor:
    """Room for the columns' sums over each band of so many rows."""
    return unfilled(values, (ceil_div(len(values), rows), values.shape[1]), dtype=sum_dtype(values.dtype))


def launch_tiles(kernel: Any, values: Tensor, rows: int, columns: int, *tensors: Any, **options: Any) -> None:
    """Run a program for each tile of so many rows and columns in `values`."""
    batch, width = values.shape
    programs = ceil_div(batch, rows) * ceil_div(width, columns)
    launch(kernel, programs, *tensors, batch, WIDTH=width, BLOCK_ROWS=rows, BLOCK_COLUMNS=columns, **options)


def _paddings(inputs: Tensor, parameters: Sequence[Tensor], in_front: bool) -> list[Padding]:
    outputs, width = parameters[0].shape
    first = Padding((outputs, inputs.shape[1]), left=inputs.shape[1] - width if in_front else 0)
    return [first, *(Padding(tuple(parameter.shape)) for parameter in parameters[1:])]


def _scores(hidden: Tensor, head: Sequence[Tensor]) -> Tensor:
    batch, width = hidden.shape
    scores = unfilled(hidden, (batch,), dtype=sum_dtype(hidden.dtype))
    tensors = (scores, hidden, head[0].contiguous(), head[1])
    launch(head_kernel, ceil_div(batch, _HEAD_TILE), *tensors, batch, WIDTH=width, BLOCK=_HEAD_TILE)
    return scores


def mlp_forward(
    inputs: Tensor, parameters: Sequence[Tensor], head: Sequence[Tensor], in_front: bool
) -> tuple[Tensor, list[Tensor]]:
    """Return the output, and what the backward needs.

    `parameters` has each layer's weight and bias. `head` has those of one output, or is empty.
    """
    packed = pack(parameters, _paddings(inputs, parameters, in_front), inputs.dtype)
    values = [inputs]
    for weight, bias in zip(packed[::2], packed[1::2], strict=True):
        values.append(addmm_relu(bias, values[-1], weight.T))
    return _scores(values[-1], head) if head else values[-1], [*packed[::2], *values]


def _last_gradients(grad: Tensor, hidden: Tensor, head: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return the gradient before the last ReLU, and each band's sums for that layer's bias and the head."""
    rows = band_rows(len(hidden))
    masked = new_like(hidden)
    sums = [new_sums(hidden, rows)]
    tensors: tuple[Tensor | None, ...]
    if head:
        sums += [new_sums(hidden, rows), new_sums(hidden[:, :1], rows)]
        tensors = (masked, *sums, grad.contiguous(), hidden, head[0].contiguous())
    else:
        tensors = (masked, *sums, None, None, grad.contiguous(), hidden, None)
    launch_tiles(last_gradients_kernel, hidden, rows, _MIN_TILE, *tensors, num_warps=rows // 16)
    return masked, sums


def _has_tma() -> bool:
    """Later GPUs have it too, but are not measured, and some have too little shared memory for its tiles."""
    return cuda_capability_geq(9) and not cuda_capability_geq(10)


def _hidden_gradients(grad: Tensor, weight: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    depth, width = weight.shape
    rows = band_rows(len(hidden))
    masked = new_like(hidden)
    sums = new_sums(hidden, rows)
    step = depth_block(grad)
    if rows == _TILE and hidden.itemsize == 2 and depth % 8 == width % 8 == 0 and _has_tma():
        launch(
            hidden_gradients_tma_kernel,
            len(sums) * ceil_div(width, _TILE),
            sums,
            TensorDescriptor.from_tensor(masked, [_TILE, _TILE]),
            TensorDescriptor.from_tensor(grad, [_TILE, step]),
            TensorDescriptor.from_tensor(weight, [step, _TILE]),
            TensorDescriptor.from_tensor(hidden, [_TILE, _TILE]),
            WIDTH=width,
            DEPTH=depth,
            BLOCK=_TILE,
            BLOCK_DEPTH=step,
        )
    else:
        tensors = (masked, sums, grad, weight, hidden)
        columns = _TILE if width > _MIN_TILE else _MIN_TILE
        launch_tiles(hidden_gradients_kernel, hidden, rows, columns, *tensors, DEPTH=depth, BLOCK_DEPTH=step)
    return masked, sums


def mlp_gradients(
    grad: Tensor,
    saved: Sequence[Tensor],
    parameters: Sequence[Tensor],
    head: Sequence[Tensor],
    in_front: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Return the gradient before the first ReLU, and those of the parameters and the head.

    The former times `saved[0]` is the inputs' gradient, which the caller may not need or may add to another.
    """
    layers = len(parameters) // 2
    weights = saved[:layers]
    values = saved[layers:]
    masked, grads = _last_gradients(grad, values[-1], head)
    for layer in reversed(range(layers)):
        grads.insert(0, masked.T @ values[layer])
        if layer:
            masked, sums = _hidden_gradients(masked, weights[layer], values[layer])
            grads.insert(0, sums)
    paddings = _paddings(values[0], parameters, in_front) + [Padding((part.numel(),)) for part in head]
    return masked, unpack(grads, [*parameters, *head], paddings, bands=len(grads[-1]))
