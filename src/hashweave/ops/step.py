"""Brings parameters and gradients into the form that a backend's `step` takes, and calls that."""

import math
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from hashweave._compat import coo_parts, is_zero_tensor
from hashweave.backends import kernels_beside, override
from hashweave.backends.lookup import sum_dtype, table_lookup
from hashweave.backends.rows import (
    SPARE,
    RowGradient,
    are_untouched,
    as_contribution,
    is_capturing,
    row_indices,
)
from hashweave.backends.rule import Rule, Scaling, Trained, rowwise_width
from hashweave.backends.value_checks import check_ids
from hashweave.memory import row_width
from hashweave.ops.checks import check_counts
from hashweave.ops.sparse_gradient import SparseGradient


class Update(NamedTuple):
    tensor: Trained
    rows: RowGradient | None = None  # for a sparse gradient, whose values are then `tensor.grad`


def _sum_repeats(indices: Tensor, values: Tensor, numel: int, kernels: ModuleType) -> RowGradient:
    """Each row once, with its sum in full precision, the same on every run."""
    width = values.shape[1]
    if indices.is_cpu and (indices[1:] > indices[:-1]).all():
        check_ids(torch.cat([indices[:1], indices[-1:]]), numel // width)
        return RowGradient(values.contiguous(), indices.contiguous())
    lookup = table_lookup(numel // width, width)
    if is_capturing(values):  # see `without_spares`
        indices = torch.where(are_untouched(values), SPARE, indices)
        lookup = lookup._replace(padding_idx=SPARE)
    part = as_contribution(values, indices)._replace(lookup=lookup)
    check_counts(part.bags)
    return kernels.sum_rows([part], numel, width, sum_dtype(values.dtype), in_order=True)


def _flat_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """A COO gradient as rows of its dense dimensions, which may repeat, and their indices."""
    indices, values = coo_parts(grad)
    shape = grad.shape
    if not len(indices):
        return indices.new_zeros(len(values)), values.reshape(len(values), grad.numel())
    flat_indices = indices[0]
    for index, size in zip(indices[1:], shape[1:], strict=False):
        flat_indices = flat_indices * size + index
    return flat_indices, values.reshape(len(values), math.prod(shape[len(indices) :]))


def coo_rows(grad: Tensor, width: int | None, kernels: ModuleType) -> RowGradient:
    """A COO gradient, summed by rows of this width, or else by those of its dense dimensions."""
    indices, values = _flat_rows(grad)
    numel = grad.numel()
    given = values.shape[1]
    if width is None or width == given:
        return _sum_repeats(indices, values, numel, kernels)
    if width < given:
        pieces = torch.arange(given // width, device=grad.device)
        indices = (indices[:, None] * len(pieces) + pieces).view(-1)
        return _sum_repeats(indices, values.reshape(-1, width), numel, kernels)
    per_row = width // given
    if grad.dim() == 1:
        summed = _sum_repeats(indices, values, numel, kernels)
        return _join_pieces(summed, per_row, numel // width)
    padded = values.new_full((len(values), per_row, given), -0.0)
    padded[torch.arange(len(values), device=grad.device), indices % per_row] = values
    return _sum_repeats(indices // per_row, padded.flatten(1), numel, kernels)


def touched_rows(parameter: Tensor) -> RowGradient | None:
    """Return the parameter's sparse gradient, if it has one, summed by the parameter's rows."""
    grad = parameter.grad
    if grad is None:
        return None
    width = row_width(parameter) or 1
    if isinstance(grad, SparseGradient):
        rows = grad.rows()
        if rows is not None and rows.values.shape[1] == width:
            return rows
        grad = grad.coo()
    return coo_rows(grad, width, kernels_beside(parameter, override.reference))


def _join_pieces(pieces: RowGradient, per_row: int, row_count: int) -> RowGradient:
    """Join single elements into rows. The host waits, since padding each to a row takes too much memory."""
    indices = row_indices(pieces)
    elements = indices[indices >= 0]
    rows, ranks = torch.unique(elements // per_row, return_inverse=True)
    if len(rows) and rows[-1] >= row_count:
        raise ValueError("a sparse gradient names the memory's last elements, which are in no whole row")
    values = pieces.values.new_zeros(len(rows), per_row)
    values[ranks, elements % per_row] = pieces.values[indices >= 0, 0]
    return RowGradient(values, rows)


def _in_one_layout(tensor: Trained, by_rows: bool, copies: list[tuple[Tensor, Tensor]]) -> Trained:
    """Give a parameter and its state one layout. Append to `copies` the pairs that must be copied back."""
    if is_zero_tensor(tensor.grad) or tensor.grad.is_neg():  # flags, which a kernel would not see
        tensor = tensor._replace(grad=torch.empty_like(tensor.grad).copy_(tensor.grad))
    parts = [part for part in tensor[:6] if part is not None]
    if all(map(Tensor.is_contiguous, parts)):
        return tensor
    strides = torch.empty_like(tensor.weight, device="meta").stride()  # its own, if it has no gaps
    changed = {}
    for name, part in zip(Trained._fields, tensor, strict=True):
        if (
            name != "step"
            and part is not None
            and not (part.is_contiguous() if by_rows else part.stride() == strides)
        ):
            changed[name] = (
                part.contiguous() if by_rows else part.new_empty_strided(part.shape, strides).copy_(part)
            )
            if name != "grad":
                copies.append((part, changed[name]))
    return tensor._replace(**changed)


def _beside(scaling: Scaling, weight: Tensor) -> Scaling:
    if scaling.scale is None and scaling.found_inf is None:
        return scaling
    return Scaling._make(
        None if part is None else part.to(weight.device, non_blocking=not weight.is_cpu) for part in scaling
    )


def apply_updates(rule: Rule, updates: list[Update], scaling: Scaling, on_reference: bool) -> None:
    """One launch for each sparse gradient, and one for all dense gradients of a kind."""
    copies: list[tuple[Tensor, Tensor]] = []
    launches: dict[object, list[Trained]] = {}
    starts = set()
    for index, (tensor, rows) in enumerate(updates):
        weight = tensor.weight
        if rows is not None:
            tensor = _in_one_layout(tensor, True, copies)
            kernels = kernels_beside(weight, on_reference)
            kernels.step_rows(rule, tensor, rows.indices, rows.length, _beside(scaling, weight))
            continue
        width = rowwise_width(rule, tensor)
        alone = weight.data_ptr() in starts  # two parameters on one storage would race
        starts.add(weight.data_ptr())
        kind = index if alone else (weight.device, weight.dtype, tensor.grad.dtype, width)
        launches.setdefault(kind, []).append(_in_one_layout(tensor, width is not None, copies))
    for tensors in launches.values():
        weight = tensors[0].weight
        kernels_beside(weight, on_reference).step(rule, tensors, _beside(scaling, weight))
    for original, copy in copies:
        original.copy_(copy)
    torch.autograd.graph.increment_version([update.tensor.weight for update in updates])
