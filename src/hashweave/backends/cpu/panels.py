"""Writes a panel of a hashed matrix, and adds a panel of its gradient to the memory's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hashweave.backends.cpu.addresses import code_of, key_of
from hashweave.backends.cpu.bags import flat, share
from hashweave.backends.cpu.runs import add_run, copy_run
from hashweave.backends.cpu.threads import run
from hashweave.backends.matrix import Corner, Matrix, tile_slots
from hashweave.jit import Kernel


def tiling(memory: Tensor, constants: Tensor, matrix: Matrix) -> tuple[Any, ...]:
    """memory, constants, slots, tile_rows, tile_columns, align, and the factors by a code's last bit."""
    factors = [matrix.scale, -matrix.scale if matrix.signed else matrix.scale]
    wide = np.float64 if memory.dtype == torch.float64 else np.float32
    return (
        flat(memory), flat(constants), tile_slots(matrix, memory.numel()), matrix.tile_rows,
        matrix.tile_columns, matrix.align, np.array(factors, wide),
    )  # fmt: skip


def _expand_kernel(scheme: str) -> Kernel:
    def expand_kernel(
        part: int, parts: int, panel: np.ndarray, height: int, width: int, first_row: int, first_column: int,
        memory: np.ndarray, constants: np.ndarray, slots: int, tile_rows: int, tile_columns: int, align: int,
        factors: np.ndarray,
    ) -> None:  # fmt: skip
        first, last = share(part, parts, -(-height // tile_rows))
        for tile_row in range(first, last):
            key = key_of(scheme, first_row // tile_rows + tile_row, 0, constants)
            top = tile_row * tile_rows
            for index, left in enumerate(range(0, width, tile_columns), first_column // tile_columns):
                code = code_of(scheme, key, index, constants, slots)
                length = min(tile_columns, width - left)
                for row in range(min(tile_rows, height - top)):
                    start = (code >> 1) * align + row * tile_columns
                    copy_run(panel, (top + row) * width + left, memory, start, factors[code & 1], length)

    return expand_kernel


def _accumulate_kernel(scheme: str) -> Kernel:
    def accumulate_kernel(
        part: int, parts: int, panel: np.ndarray, height: int, width: int, first_row: int, first_column: int,
        target: np.ndarray, constants: np.ndarray, slots: int, tile_rows: int, tile_columns: int, align: int,
        factors: np.ndarray,
    ) -> None:  # fmt: skip
        """Each thread owns a range of the target, so there is no race, and every run gives the same bits."""
        low, high = share(part, parts, len(target))
        for tile_row, top in enumerate(range(0, height, tile_rows), first_row // tile_rows):
            key = key_of(scheme, tile_row, 0, constants)
            for index, left in enumerate(range(0, width, tile_columns), first_column // tile_columns):
                code = code_of(scheme, key, index, constants, slots)
                length = min(tile_columns, width - left)
                if not low - tile_rows * tile_columns < (code >> 1) * align < high:
                    continue
                for row in range(min(tile_rows, height - top)):
                    start = (code >> 1) * align + row * tile_columns
                    begin = max(start, low)
                    end = min(start + length, high)
                    source = (top + row) * width + left + begin - start
                    add_run(target, begin, panel, source, factors[code & 1], max(end - begin, 0))

    return accumulate_kernel


def _move(
    kernel: Callable[..., Kernel],
    panel: Tensor,
    memory: Tensor,
    constants: Tensor,
    matrix: Matrix,
    corner: Corner,
) -> None:
    run(
        kernel,
        (matrix.scheme,),
        panel.numel(),
        flat(panel),
        *panel.shape,
        *corner,
        *tiling(memory, constants, matrix),
    )


def expand(panel: Tensor, memory: Tensor, constants: Tensor, matrix: Matrix, corner: Corner) -> None:
    _move(_expand_kernel, panel, memory, constants, matrix, corner)


def accumulate(panel: Tensor, target: Tensor, constants: Tensor, matrix: Matrix, corner: Corner) -> None:
    _move(_accumulate_kernel, panel, target, constants, matrix, corner)
