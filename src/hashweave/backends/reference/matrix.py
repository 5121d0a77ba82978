"""A hashed matrix. `expand` writes a panel from the memory, and `accumulate` is its transpose."""

import functools

import torch
from torch import Tensor

from hashweave.backends.lookup import sum_dtype
from hashweave.backends.matrix import Corner, Matrix, tile_slots
from hashweave.backends.panels import add_product_by_panels, multiply_by_panels
from hashweave.backends.reference.addresses import SCHEMES


def locate_panel(
    shape: tuple[int, ...], numel: int, constants: Tensor, matrix: Matrix, corner: Corner
) -> tuple[Tensor, Tensor]:
    """Each weight's address and sign, as int64."""
    rows = corner.row + torch.arange(shape[0], device=constants.device)
    columns = torch.arange(shape[1], device=constants.device)
    tile_columns = corner.column // matrix.tile_columns + torch.arange(
        -(-shape[1] // matrix.tile_columns), device=constants.device
    )
    key_of, code_of = SCHEMES[matrix.scheme]
    keys = key_of(rows // matrix.tile_rows, torch.zeros_like(rows), constants)
    slots = numel if matrix.wraps else tile_slots(matrix, numel)
    codes = code_of(keys[:, None], tile_columns, constants, slots)[:, columns // matrix.tile_columns]
    within = (rows % matrix.tile_rows * matrix.tile_columns)[:, None] + columns % matrix.tile_columns
    addresses = (codes >> 1) * matrix.align + within
    return addresses % numel if matrix.wraps else addresses, 1 - 2 * (codes & int(matrix.signed))


def read_panel(
    shape: tuple[int, ...], memory: Tensor, constants: Tensor, matrix: Matrix, corner: Corner
) -> Tensor:
    """Return a block of the matrix, which autograd can differentiate."""
    addresses, signs = locate_panel(shape, memory.numel(), constants, matrix, corner)
    flat = memory.reshape(-1).to(sum_dtype(memory.dtype))
    return flat.index_select(0, addresses.reshape(-1)).view(shape) * signs * matrix.scale


def expand(panel: Tensor, memory: Tensor, constants: Tensor, matrix: Matrix, corner: Corner) -> None:
    panel.copy_(read_panel(panel.shape, memory, constants, matrix, corner))


def accumulate(panel: Tensor, target: Tensor, constants: Tensor, matrix: Matrix, corner: Corner) -> None:
    addresses, signs = locate_panel(panel.shape, len(target), constants, matrix, corner)
    target.index_add_(0, addresses.reshape(-1), (panel.to(target.dtype) * signs * matrix.scale).reshape(-1))


multiply = functools.partial(multiply_by_panels, expand)
add_product = functools.partial(add_product_by_panels, accumulate)
