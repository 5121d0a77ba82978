"""Keeps the replicas of a parameter identical when each rank steps it in its own backward."""

import zlib
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from hashweave import backends
from hashweave.backends.lookup import sum_dtype
from hashweave.backends.rows import SPARE, RowGradient, as_contribution, no_rows, row_indices
from hashweave.nn.hashed import AddressedLayer
from hashweave.ops.sparse_gradient import SparseGradient
from hashweave.ops.step import touched_rows

Gradient = RowGradient | Tensor | None  # None if this rank's backward did not reach the parameter
# In place of a count of rows.
_NO_GRADIENT = -1
_DENSE = -2


def _all_gather(tensor: Tensor, group: Any) -> list[Tensor]:
    parts = list(tensor.new_empty((dist.get_world_size(group), *tensor.shape)))
    dist.all_gather(parts, tensor, group)
    return parts


def _touched_rows(gradient: RowGradient) -> RowGradient:
    """Drop the spare rows. The host waits here, since a collective must know its sizes."""
    if gradient.length is not None:
        assert gradient.indices is not None
        count = int(gradient.length)
        return RowGradient(gradient.values[:count], gradient.indices[:count])
    indices = row_indices(gradient)
    places = (indices >= 0).nonzero()[:, 0]
    if len(places) == len(indices):
        return RowGradient(gradient.values, indices)
    return RowGradient(gradient.values[places], indices[places])


def _average_whole(gradient: RowGradient, rows: int, group: Any) -> RowGradient:
    values = gradient.values.new_zeros((rows, gradient.values.shape[1]))
    values[gradient.indices] = gradient.values / dist.get_world_size(group)
    touched = values.new_zeros(rows, dtype=torch.uint8)  # a row whose gradient is 0 still takes a step
    touched[gradient.indices] = 1
    dist.all_reduce(values, group=group)
    dist.all_reduce(touched, dist.ReduceOp.MAX, group)
    indices = touched.nonzero()[:, 0]
    return RowGradient(values if len(indices) == rows else values[indices], indices)


def _average_rows(
    gradient: RowGradient, numel: int, counts: list[int], group: Any, kernels: ModuleType
) -> RowGradient:
    values, indices, _ = gradient
    assert indices is not None
    ranks = len(counts)
    width = values.shape[1]
    rows = numel // width
    index_dtype = torch.int32 if rows < 2**31 else torch.int64
    longest = max(*counts, 1)
    # On a ring, an all-gather has a rank send its list `ranks - 1` times, and an all-reduce the whole
    # gradient `2 * (ranks - 1) / ranks` times.
    row_bytes = width * values.itemsize
    if ranks * longest * (row_bytes + index_dtype.itemsize) > 2 * rows * (row_bytes + 1):
        return _average_whole(gradient, rows, group)
    spares = longest - len(indices)
    all_values = _all_gather(torch.nn.functional.pad(values / ranks, (0, 0, 0, spares)), group)
    all_indices = _all_gather(
        torch.nn.functional.pad(indices.to(index_dtype), (0, spares), value=SPARE), group
    )
    # No list repeats a row, and they are added one after another. So even atomics give every rank one sum.
    parts = [as_contribution(*pair) for pair in zip(all_values, all_indices, strict=True)]
    return kernels.sum_rows(parts, numel, width, values.dtype)


def average_gradients(
    parameters: Sequence[Tensor],
    gradients: Sequence[Gradient],
    group: Any,
    kernels: Sequence[ModuleType],
    layers: Sequence[AddressedLayer] = (),
) -> list[Gradient]:
    """Each parameter's mean gradient over the ranks, with the same bits on all of them.

    Raises if the layers' addressing differs between the ranks.
    """
    local = [_touched_rows(each) if isinstance(each, RowGradient) else each for each in gradients]
    sizes = [
        each.values.shape if isinstance(each, RowGradient) else (_NO_GRADIENT if each is None else _DENSE, 0)
        for each in local
    ]
    # A filter may be replaced at any time, so a checksum travels with each step's sizes.
    checksum = zlib.crc32("".join(layer._addressing_digest() for layer in layers).encode())
    message = torch.tensor([*sizes, (checksum, 0)], device=parameters[0].device)
    *all_sizes, checksums = torch.stack(_all_gather(message, group), 1).tolist()
    if any(theirs != checksum for theirs, _ in checksums):
        raise RuntimeError(
            "step_in_backward cannot average over ranks whose layers' schemes, scales or admission filters "
            "differ. Wrap the model in DistributedDataParallel, or give every rank the same"
        )
    averages: list[Gradient] = []
    for parameter, gradient, by_rank, backend in zip(parameters, local, all_sizes, kernels, strict=True):
        widths = {width for count, width in by_rank if count != _NO_GRADIENT}
        if len(widths) > 1:
            raise RuntimeError(
                "step_in_backward cannot average a gradient that has another form on each rank"
            )
        if widths == {0}:
            dense = torch.zeros_like(parameter) if gradient is None else gradient
            assert isinstance(dense, Tensor)
            gradient = dense.to_dense().contiguous() / len(by_rank)
            dist.all_reduce(gradient, group=group)
        elif widths:
            if gradient is None:
                gradient = no_rows(widths.pop(), sum_dtype(parameter.dtype), parameter.device)
            assert isinstance(gradient, RowGradient)
            counts = [count for count, _ in by_rank]
            gradient = _average_rows(gradient, parameter.numel(), counts, group, backend)
        averages.append(gradient)
    return averages


def average_over_ranks(parameters: Sequence[Tensor], sparse: Tensor) -> None:
    """Replace each gradient with its mean over the ranks. Of the `sparse` one, only touched rows travel."""
    kernels = backends.kernels_beside(sparse, backends.override.reference)
    (rows,) = average_gradients([sparse], [touched_rows(sparse)], None, [kernels])
    if isinstance(rows, RowGradient):
        gradient = SparseGradient(sparse)
        gradient._hold(rows, None)
        sparse.grad = gradient
    dense = [each.grad for each in parameters if each is not sparse and each.grad is not None]
    flat = torch.cat([grad.flatten() for grad in dense]) / dist.get_world_size()
    dist.all_reduce(flat)
    for grad, mean in zip(dense, flat.split([grad.numel() for grad in dense]), strict=True):
        grad.copy_(mean.view_as(grad))


def are_replicas(parameters: Sequence[Tensor], group: Any) -> bool:
    """Whether every rank has the same weights, going by their count and a checksum of their bytes."""
    checks = [0, 0]
    for parameter in parameters:
        checks[0] += parameter.numel()
        # In slices, since a sum widens its input first.
        words = parameter.detach().reshape(-1).view(torch.int16).split(2**24)
        checks[1] += int(sum(piece.sum() for piece in words))
    everyone = _all_gather(torch.tensor(checks, device=parameters[0].device), group)
    return all(theirs.tolist() == checks for theirs in everyone)


def share_limits(max_abs: Tensor, gradient: Gradient, group: Any) -> None:
    """Raises an IndexLinear's limits to the ranks' largest, for the keys in its shift's averaged gradient."""
    if isinstance(gradient, RowGradient):
        keys = row_indices(_touched_rows(gradient)).sort().values
        limits = max_abs[keys]
        dist.all_reduce(limits, dist.ReduceOp.MAX, group)
        max_abs[keys] = limits
    elif gradient is not None:
        dist.all_reduce(max_abs, dist.ReduceOp.MAX, group)


def broadcast_from_first(tensors: Iterable[Tensor], group: Any) -> None:
    first = dist.get_process_group_ranks(group or dist.group.WORLD)[0]
    for tensor in tensors:
        shared = tensor.contiguous()
        dist.broadcast(shared.view(-1).view(torch.uint8), first, group)  # collectives take no int16
        tensor.copy_(shared)
