"""Hands tensors to kernels as flat NumPy views, and finds each bag's ids in them."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import int64, uint64
from torch import Tensor

from hashweave.backends.lookup import Bags, Lookup, batch_size, chunk_count, readable_gradient
from hashweave.backends.value_checks import check_ids, check_offsets
from hashweave.jit import helper
from hashweave.schemes.hashing import as_int64

_STAND_INS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_NO_INTEGERS = np.empty(0, np.int64)
_NO_WINNERS = np.empty(0, np.int32)
# By an id's bytes.
_UNSIGNED: dict[int, tuple[np.dtype, int]] = {
    4: (np.dtype(np.uint32), 2**31 - 1),
    8: (np.dtype(np.uint64), 2**63 - 1),
}


def flat(tensor: Tensor) -> np.ndarray:
    """Return the tensor as a flat array, which is a view if the tensor is contiguous."""
    if tensor.dtype in _STAND_INS:
        tensor = tensor.view(_STAND_INS[tensor.dtype])
    return tensor.numpy(force=True).ravel()


def flat_winners(winners: Tensor | None) -> np.ndarray:
    return _NO_WINNERS if winners is None else flat(winners)


def flat_gradient(grad: Tensor, lookup: Lookup) -> tuple[np.ndarray, int, int]:
    """The memory that a gradient spans, and its strides between samples and between features."""
    grad, strides = readable_gradient(grad, lookup)
    batch, features, dim = grad.shape
    span = (batch - 1) * strides[0] + (features - 1) * strides[1] + dim if batch else 0
    return flat(grad if grad.is_contiguous() else grad.as_strided((span,), (1,))), *strides


class Shape(NamedTuple):
    """What a kernel is compiled for. Scale, padding id and feature count are arguments instead."""

    scheme: str
    dim: int
    chunk: int
    chunks: int
    align: int
    sign_bit: int
    mode: str
    ragged: bool
    weighted: bool
    padded: bool


@functools.lru_cache(maxsize=1024)
def _shape(lookup: Lookup, ragged: bool, weighted: bool) -> Shape:
    return Shape(
        lookup.scheme, lookup.dim, lookup.chunk, chunk_count(lookup), lookup.align, int(lookup.signed),
        lookup.mode, ragged, weighted, lookup.padding_idx is not None,
    )  # fmt: skip


def shape_of(bags: Bags, lookup: Lookup) -> Shape:
    return _shape(lookup, bags.offsets is not None, bags.weights is not None)


@functools.lru_cache(maxsize=1024)
def _defaults(lookup: Lookup, dtype: torch.dtype) -> tuple[np.ndarray, np.ndarray, int, np.floating]:
    """Return the kernel's stand-ins for absent weights and field_features, then the padding and scale."""
    scale = np.float64(lookup.scale) if dtype == torch.float64 else np.float32(lookup.scale)
    padding = as_int64((lookup.padding_idx or 0) - lookup.first_id)
    return np.empty(0, scale.dtype), np.arange(lookup.features), padding, scale


def _checked_rows(ids: np.ndarray, rows: int, first_id: int) -> np.ndarray:
    numbers = ids.astype(np.int64) - first_id if first_id else ids
    unsigned_type, max_rows = _UNSIGNED[numbers.itemsize]
    unsigned = numbers.view(unsigned_type)  # so that a negative id is huge
    if len(ids) and unsigned.item(unsigned.argmax()) >= min(rows, max_rows):
        check_ids(torch.from_numpy(ids), rows, first_id)
    return numbers


def checked_ids(bags: Bags, lookup: Lookup) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and offsets, or raise if any is invalid, so that no kernel need check an index.

    On a few values, `count_nonzero` and `argmax` take a fraction of the time of `any` and `max`.
    """
    ids = flat(bags.ids)
    offsets = _NO_INTEGERS
    if bags.offsets is not None:
        offsets = flat(bags.offsets)
        if len(offsets) and (
            offsets.item(0) or offsets.item(-1) > len(ids) or np.count_nonzero(offsets[1:] < offsets[:-1])
        ):
            check_offsets(bags.offsets, len(ids))
    if lookup.rows is not None:
        if bags.offsets is not None and lookup.include_last_offset:
            ids = ids[: offsets[-1]]
        ids = _checked_rows(ids, lookup.rows, lookup.first_id)
    return ids, offsets


@helper
def are_sound(ids: np.ndarray, offsets: np.ndarray, rows: int, has_last_offset: int) -> bool:
    """Whether `checked_ids` would pass them. For ids that name no rows, `rows` is 0."""
    sound = len(offsets) == 0 or (offsets[0] == 0 and offsets[-1] <= len(ids))
    for at in range(1, len(offsets)):
        sound &= offsets[at] >= offsets[at - 1]
    if sound and rows:
        for at in range(offsets[-1] if has_last_offset and len(offsets) else len(ids)):
            sound &= 0 <= ids[at] < rows
    return sound


def flat_constants(bags: Bags) -> np.ndarray:
    return _NO_INTEGERS if bags.constants is None else flat(bags.constants)


class BagArguments(NamedTuple):
    """A lookup's arrays and numbers, in the order in which kernels take them."""

    ids: np.ndarray
    offsets: np.ndarray
    weights: np.ndarray
    field_features: np.ndarray
    constants: np.ndarray
    batch: int
    length: int
    padding: int
    scale: np.floating


def bag_arguments(bags: Bags, lookup: Lookup, dtype: torch.dtype) -> BagArguments:
    no_weights, same_features, padding, scale = _defaults(lookup, dtype)
    return BagArguments(
        *checked_ids(bags, lookup),
        no_weights if bags.weights is None else flat(bags.weights.to(dtype)),
        same_features if bags.field_features is None else flat(bags.field_features),
        flat_constants(bags),
        batch_size(bags, lookup),
        bags.ids.shape[-1],
        padding,
        scale,
    )


@helper
def share(part: int, parts: int, count: int) -> tuple[int, int]:
    return count * part // parts, count * (part + 1) // parts


@helper
def share_samples(part: int, parts: int, batch: int, offsets: np.ndarray, fields: int) -> tuple[int, int]:
    """A part's samples. Ragged bags of one field are shared out by their lengths, each bag counting too."""
    if fields > 1 or len(offsets) < 2:
        return share(part, parts, batch)
    low, high = share(part, parts, offsets[batch - 1] + batch)
    return _first_sample_from(low, batch, offsets), _first_sample_from(high, batch, offsets)


@helper
def _first_sample_from(work: int, batch: int, offsets: np.ndarray) -> int:
    low = 0
    high = batch
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if offsets[middle] + middle < work else (low, middle)
    return low


@helper
def bag_bounds(
    ragged: bool, offsets: np.ndarray, length: int, batch: int, fields: int, sample: int, field: int
) -> tuple[int, int]:
    """Return a bag's bounds. `length` is that of every bag, or with offsets that of all the ids."""
    if not ragged:
        start = (sample * fields + field) * length
        return start, start + length
    bag = field * batch + sample
    return int64(offsets[uint64(bag)]), int64(offsets[uint64(bag + 1)]) if bag + 1 < len(offsets) else length


@helper
def bag_factor(
    is_mean: bool, padded: bool, ids: np.ndarray, padding: int, start: int, end: int, scale: Any
) -> Any:
    """What each id of a bag takes of the bag's gradient."""
    if not is_mean:
        return scale
    counted = end - start
    for position in range(start, end if padded else start):
        counted -= ids[uint64(position)] == padding
    return scale / type(scale)(counted)
