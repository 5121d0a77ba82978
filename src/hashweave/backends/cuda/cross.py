"""DCNv2's cross layers under a head. A layer's `up` product is never stored: each pass computes its tiles."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.launch import ceil_div, unfilled
from hashweave.backends.cuda.mlp import (
    add_tile_product,
    depth_block,
    launch_tiles,
    locate_tile,
    new_like,
    new_sums,
)
from hashweave.backends.cuda.packing import Padding, pack, unpack
from hashweave.backends.lookup import sum_dtype

# On an H200, two layers on [65,536, 3,360] spent 2.2 ms in these kernels, and 2.5 to 3.8 with other tiles.
_TILE = 64  # never 32: see _MIN_TILE in mlp.py
_RANK_STEP = 8


@triton.jit
def _load_row(vector: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, SUM: tl.constexpr) -> tl.tensor:
    return tl.load(vector + columns[None, :], (columns < WIDTH)[None, :], other=0).to(SUM)


@triton.jit(do_not_specialize=["batch"])
def cross_kernel(
    result: tl.tensor,
    first: tl.tensor,
    crossed: tl.tensor,
    narrow: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    head: tl.tensor,
    batch: tl.int64,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    """crossed + first * up(narrow), or with a head each tile's part of the scores.

    In the first layer `crossed` is `first`, and is given as None.
    """
    SUM: tl.constexpr = tl.float64 if first.dtype.element_ty == tl.float64 else tl.float32
    _, rows, columns, exists = locate_tile(batch, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS)
    places = rows[:, None] * WIDTH + columns[None, :]
    firsts = tl.load(first + places, exists, other=0).to(SUM)
    values = firsts if crossed is None else tl.load(crossed + places, exists, other=0).to(SUM)
    wide = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], SUM)
    wide = add_tile_product(wide, narrow, up, rows, columns, batch, WIDTH, RANK, BLOCK_RANK, True)
    values += firsts * (wide + _load_row(bias, columns, WIDTH, SUM))
    if head is None:
        tl.store(result + places, values, exists)
    else:
        tile = tl.program_id(0) % ((WIDTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS)
        scores = tl.sum(values * _load_row(head, columns, WIDTH, SUM), 1)
        tl.store(result + tile * batch + rows, scores, rows < batch)


@triton.jit(do_not_specialize=["batch"])
def cross_gradients_kernel(
    wide_grad: tl.tensor,
    first_grad: tl.tensor,
    output_grad: tl.tensor,
    bias_sums: tl.tensor,
    head_sums: tl.tensor,
    scores_grad: tl.tensor,
    head: tl.tensor,
    next_output_grad: tl.tensor,
    next_narrow_grad: tl.tensor,
    next_down: tl.tensor,
    first: tl.tensor,
    crossed: tl.tensor,
    narrow: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    batch: tl.int64,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    """The last layer's output has the gradient scores_grad x head. Each one before adds the next's part."""
    SUM: tl.constexpr = bias_sums.dtype.element_ty
    band, rows, columns, exists = locate_tile(batch, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS)
    places = rows[:, None] * WIDTH + columns[None, :]
    firsts = tl.load(first + places, exists, other=0).to(SUM)
    slopes = tl.load(scores_grad + rows[:, None], (rows < batch)[:, None], other=0)
    if next_output_grad is None:
        grad = slopes * _load_row(head, columns, WIDTH, SUM)
    else:
        grad = tl.load(next_output_grad + places, exists, other=0).to(SUM)
    wide = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], SUM)
    wide = add_tile_product(wide, narrow, up, rows, columns, batch, WIDTH, RANK, BLOCK_RANK, True)
    wide += _load_row(bias, columns, WIDTH, SUM)
    if next_down is None:
        values = firsts if crossed is None else tl.load(crossed + places, exists, other=0).to(SUM)
        products = slopes * (values + firsts * wide)
        tl.store(head_sums + band * WIDTH + columns, tl.sum(products, 0), columns < WIDTH)
        total = grad * wide
    else:
        grad = add_tile_product(
            grad, next_narrow_grad, next_down, rows, columns, batch, WIDTH, RANK, BLOCK_RANK, False
        )
        total = grad * wide + tl.load(first_grad + places, exists, other=0).to(SUM)
    if crossed is None:
        total += grad
    if output_grad is not None:
        tl.store(output_grad + places, grad, exists)
    tl.store(first_grad + places, total, exists)
    tl.store(wide_grad + places, grad * firsts, exists)
    tl.store(bias_sums + band * WIDTH + columns, tl.sum(grad * firsts, 0), columns < WIDTH)


def _paddings(first: Tensor, parameters: Sequence[Tensor]) -> list[Padding]:
    width = first.shape[1]
    rank = ceil_div(len(parameters[0]), _RANK_STEP) * _RANK_STEP
    zeros = width - parameters[0].shape[1]
    vector = Padding((width,), left=zeros)
    layer = [Padding((rank, width), left=zeros), Padding((width, rank), top=zeros), vector]
    return [*layer * (len(parameters) // 3), vector]


def cross_scores(first: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return the scores, and what the backward needs.

    `parameters` has each layer's down weight, up weight and bias, and then the head.
    """
    packed = pack(parameters, _paddings(first, parameters), first.dtype)
    batch, width = first.shape
    layers = len(parameters) // 3
    saved = []
    crossed = first
    for layer in range(layers):
        down, up, bias = packed[3 * layer : 3 * layer + 3]
        narrow = crossed @ down.T
        saved += [crossed, narrow, down, up, bias]
        head = packed[-1] if layer == layers - 1 else None
        if head is None:
            result = new_like(first)
        else:
            tiles = ceil_div(width, _TILE)
            result = unfilled(first, (tiles, batch), dtype=sum_dtype(first.dtype))
        tensors = (result, first, crossed if layer else None, narrow, up, bias, head)
        rank = {"RANK": len(down), "BLOCK_RANK": depth_block(narrow)}
        launch_tiles(cross_kernel, first, _TILE, _TILE, *tensors, **rank)
        crossed = result
    return crossed.sum(0), [*saved, packed[-1]]


def cross_gradients(
    grad: Tensor, saved: Sequence[Tensor], parameters: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Return the gradients of `first` and of the parameters."""
    first = saved[0]
    layers = len(parameters) // 3
    first_grad = new_like(first)
    wide_grad = new_like(first)
    head_sums = new_sums(first, _TILE)
    grads = [head_sums]
    of_next: tuple[Tensor | None, ...] = (None, None, None)
    for layer in reversed(range(layers)):
        crossed, narrow, down, up, bias = saved[5 * layer : 5 * layer + 5]
        output_grad = new_like(first) if 0 < layer < layers - 1 else None
        bias_sums = new_sums(first, _TILE)
        results = (wide_grad, first_grad, output_grad, bias_sums, head_sums)
        inputs = (grad.contiguous(), saved[-1], *of_next, first, crossed if layer else None, narrow, up, bias)
        rank = {"RANK": len(down), "BLOCK_RANK": depth_block(narrow)}
        launch_tiles(cross_gradients_kernel, first, _TILE, _TILE, *results, *inputs, **rank)
        narrow_grad = wide_grad @ up
        grads = [narrow_grad.T @ crossed, wide_grad.T @ narrow, bias_sums, *grads]
        of_next = (output_grad, narrow_grad, down)
    first_grad.addmm_(narrow_grad, down)
    return first_grad, unpack(grads, parameters, _paddings(first, parameters), len(head_sums))
