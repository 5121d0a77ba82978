"""Products with a hashed matrix. A small batch reads its tiles straight from the cached memory."""

import functools

import numpy as np
from numba import uint64
from torch import Tensor

from hashweave.backends.cpu.addresses import code_of, key_of
from hashweave.backends.cpu.bags import flat, share
from hashweave.backends.cpu.panels import accumulate, expand, tiling
from hashweave.backends.cpu.registers import LANES, load, multiply_add, splat, store, sum_lanes
from hashweave.backends.cpu.runs import add_run
from hashweave.backends.cpu.threads import run
from hashweave.backends.cpu.vectors import read_scaled
from hashweave.backends.lookup import sum_dtype
from hashweave.backends.matrix import Matrix, outputs_and_depth
from hashweave.backends.panels import add_product_by_panels, multiply_by_panels
from hashweave.jit import Kernel

_MAX_FUSED_SAMPLES = 16


def _rows_kernel(scheme: str) -> Kernel:
    def rows_kernel(
        part: int, parts: int, result: np.ndarray, inputs: np.ndarray, batch: int, rows: int, columns: int,
        memory: np.ndarray, constants: np.ndarray, slots: int, tile_rows: int, tile_columns: int, align: int,
        factors: np.ndarray,
    ) -> None:  # fmt: skip
        """result += inputs @ W.T. Threads share out the rows of tiles."""
        zero = result.dtype.type(0)
        one = result.dtype.type(1)
        sums = np.empty(batch * min(tile_rows, rows) * LANES, result.dtype)
        first, last = share(part, parts, -(-rows // tile_rows))
        for tile_row in range(first, last):
            key = key_of(scheme, tile_row, 0, constants)
            height = min(tile_rows, rows - tile_row * tile_rows)
            for at in range(0, len(sums), LANES):
                store(sums, at, splat(zero))
            for index, left in enumerate(range(0, columns, tile_columns)):
                code = code_of(scheme, key, index, constants, slots)
                length = min(tile_columns, columns - left)
                factor = factors[code & 1]
                whole = length & -LANES
                for sample in range(batch):
                    source = sample * columns + left
                    for row in range(height):
                        start = (code >> 1) * align + row * tile_columns
                        to = (sample * height + row) * LANES
                        total = splat(zero)
                        for at in range(0, whole, LANES):
                            total = multiply_add(
                                load(memory, start + at, one), load(inputs, source + at, one), total
                            )
                        store(sums, to, multiply_add(total, splat(factor), load(sums, to, one)))
                        for at in range(whole, length):
                            sums[uint64(to)] += (
                                read_scaled(memory, start + at, factor) * inputs[uint64(source + at)]
                            )
            for sample in range(batch):
                for row in range(height):
                    total = load(sums, (sample * height + row) * LANES, one)
                    result[sample * rows + tile_row * tile_rows + row] += sum_lanes(total)

    return rows_kernel


def _columns_kernel(scheme: str) -> Kernel:
    def columns_kernel(
        part: int, parts: int, result: np.ndarray, inputs: np.ndarray, batch: int, rows: int, columns: int,
        memory: np.ndarray, constants: np.ndarray, slots: int, tile_rows: int, tile_columns: int, align: int,
        factors: np.ndarray,
    ) -> None:  # fmt: skip
        """result += inputs @ W. Threads share out the columns of tiles."""
        first, last = share(part, parts, -(-columns // tile_columns))
        for tile_row, top in enumerate(range(0, rows, tile_rows)):
            key = key_of(scheme, tile_row, 0, constants)
            for index in range(first, last):
                code = code_of(scheme, key, index, constants, slots)
                left = index * tile_columns
                length = min(tile_columns, columns - left)
                for row in range(min(tile_rows, rows - top)):
                    start = (code >> 1) * align + row * tile_columns
                    for sample in range(batch):
                        factor = factors[code & 1] * inputs[uint64(sample * rows + top + row)]
                        add_run(result, sample * columns + left, memory, start, factor, length)

    return columns_kernel


def multiply(
    inputs: Tensor, memory: Tensor, bias: Tensor | None, constants: Tensor, matrix: Matrix, flipped: bool
) -> Tensor:
    if len(inputs) > _MAX_FUSED_SAMPLES:
        return multiply_by_panels(expand, inputs, memory, bias, constants, matrix, flipped)
    wide = sum_dtype(inputs.dtype)
    result = inputs.new_zeros((len(inputs), outputs_and_depth(matrix, flipped)[0]), dtype=wide)
    run(
        _columns_kernel if flipped else _rows_kernel,
        (matrix.scheme,),
        len(inputs) * matrix.rows * matrix.columns // 4,
        flat(result),
        flat(inputs.to(wide)),
        len(inputs),
        matrix.rows,
        matrix.columns,
        *tiling(memory, constants, matrix),
    )
    return (result if bias is None else result.add_(bias)).to(inputs.dtype)


add_product = functools.partial(add_product_by_panels, accumulate)
