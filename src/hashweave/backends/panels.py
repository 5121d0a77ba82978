"""Products with a hashed matrix for large batches: one bounded panel at a time, on the vendor's matmul."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from hashweave.backends.lookup import sum_dtype
from hashweave.backends.matrix import Corner, Matrix, outputs_and_depth
from hashweave.pages import allocate

PANEL_BYTES = 32 * 2**20
CPU_PANEL_BYTES = 8 * 2**20  # stays in the last cache until the matmul reads it
_NARROWEST = 256  # outputs in a panel; a matmul with fewer runs far below its rate
_SAMPLES_SUMMED_AT_ONCE = 8192  # bounds the wide sums over several panels
_SAMPLES_WIDENED_AT_ONCE = 256
_EVEN_WIDTH = 64  # panels that start at multiples of this keep the matmul's operands aligned

# (panel, memory, constants, matrix, corner): a backend's `expand` or `accumulate`.
PanelKernel = Callable[[Tensor, Tensor, Tensor, Matrix, Corner], None]


def _spans(length: int, max_length: int, tile: int) -> list[slice]:
    """Cut `length` into about equal parts of whole tiles, each within `max_length` if one tile is."""
    if length <= max_length:
        return [slice(0, length)]
    unit = math.lcm(tile, _EVEN_WIDTH)
    unit = unit if unit <= max_length else tile
    units = math.ceil(length / unit)
    parts = math.ceil(units / max(max_length // unit, 1))
    step = math.ceil(units / parts) * unit
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _cuts(matrix: Matrix, flipped: bool, like: Tensor) -> tuple[list[slice], list[slice]]:
    """Return the spans of the outputs and of the depth.

    The depth is cut only if panels would get too narrow.
    """
    outputs, depth = outputs_and_depth(matrix, flipped)
    output_tile, depth_tile = (matrix.tile_rows, matrix.tile_columns)[:: -1 if flipped else 1]
    elements = (CPU_PANEL_BYTES if like.is_cpu else PANEL_BYTES) // like.itemsize
    widths = _spans(outputs, max(elements // depth, _NARROWEST), output_tile)
    return widths, _spans(depth, elements // widths[0].stop, depth_tile)


def _panel_buffer(like: Tensor, first: slice, second: slice) -> Tensor:
    return allocate(like, (first.stop * second.stop,), dtype=like.dtype)


def _panel(buffer: Tensor, rows: slice, columns: slice) -> tuple[Tensor, Corner]:
    shape = (rows.stop - rows.start, columns.stop - columns.start)
    return buffer[: math.prod(shape)].view(shape), Corner(rows.start, columns.start)


def empty_panels(like: Tensor, matrix: Matrix) -> Iterator[tuple[Tensor, Corner, slice, slice]]:
    """Panels that cover the matrix, with their rows and columns. Each reuses the buffer of the last."""
    row_spans, column_spans = _cuts(matrix, False, like)
    buffer = _panel_buffer(like, row_spans[0], column_spans[0])
    for rows in row_spans:
        for columns in column_spans:
            yield *_panel(buffer, rows, columns), rows, columns


def _is_widened(values: Tensor) -> bool:
    """Return whether 16-bit factors must be widened: only CUDA's matmul sums them in float32."""
    return values.itemsize == 2 and not values.is_cuda


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    product = left.new_empty(0, dtype=sum_dtype(left.dtype))  # as `out`, it also keeps autocast away
    if left.dtype == product.dtype or _is_widened(left):
        return torch.mm(left.to(product.dtype), right.to(product.dtype), out=product)
    return torch.mm(left, right, out_dtype=product.dtype, out=product.resize_(len(left), right.shape[1]))


def multiply_by_panels(
    expand: PanelKernel, inputs: Tensor, memory: Tensor, bias: Tensor | None, constants: Tensor,
    matrix: Matrix, flipped: bool,
) -> Tensor:  # fmt: skip
    widths, depths = _cuts(matrix, flipped, inputs)
    buffer = _panel_buffer(inputs, widths[0], depths[0])
    result = allocate(inputs, (len(inputs), widths[-1].stop), dtype=inputs.dtype)

    def weights(width: slice, depth: slice) -> Tensor:
        panel, corner = _panel(buffer, depth, width) if flipped else _panel(buffer, width, depth)
        expand(panel, memory, constants, matrix, corner)
        return panel if flipped else panel.T

    for width in widths:
        if len(depths) > 1:
            for samples in _spans(
                len(inputs), _SAMPLES_WIDENED_AT_ONCE if _is_widened(inputs) else _SAMPLES_SUMMED_AT_ONCE, 1
            ):
                total = torch.zeros_like(result[samples, width], dtype=sum_dtype(inputs.dtype))
                for depth in depths:
                    total += _wide_product(inputs[samples, depth], weights(width, depth))
                result[samples, width] = total if bias is None else total.add_(bias[width])
        elif bias is None:
            torch.mm(inputs, weights(width, depths[0]), out=result[:, width])
        else:
            torch.addmm(bias[width], inputs, weights(width, depths[0]), out=result[:, width])
    return result


def add_product_by_panels(
    accumulate: PanelKernel, target: Tensor, left: Tensor, right: Tensor, constants: Tensor, matrix: Matrix
) -> None:
    for panel, corner, rows, columns in empty_panels(left, matrix):
        torch.mm(left[:, rows].T, right[:, columns], out=panel)
        accumulate(panel, target, constants, matrix, corner)
