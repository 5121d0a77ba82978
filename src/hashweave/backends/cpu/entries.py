"""Restates bags as one entry for each id, which is how the backward kernels read them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from hashweave.backends.cpu.addresses import code_of, key_of, row_code
from hashweave.backends.cpu.bags import (
    Shape,
    bag_arguments,
    bag_bounds,
    bag_factor,
    flat_gradient,
    shape_of,
    share_samples,
)
from hashweave.backends.cpu.threads import run
from hashweave.backends.lookup import Bags, Lookup, code_dtype, slot_count
from hashweave.jit import Kernel

NUMPY_TYPES = {
    torch.int32: np.int32,
    torch.int64: np.int64,
    torch.float32: np.float32,
    torch.float64: np.float64,
}


class Entries(NamedTuple):
    grad: np.ndarray
    codes: np.ndarray  # [ids * chunks]; -1 for an id that counts in no row
    sources: np.ndarray  # [ids]: where the id's row of grad starts
    factors: np.ndarray  # [ids]: the scale, times the id's weight or its share of a mean


def _entries_kernel(shape: Shape, chunks: int, chunk_rows: int, align_rows: int) -> Kernel:
    scheme, _, _, _, _, _, mode, ragged, weighted, padded = shape
    is_mean = mode == "mean"

    def entries_kernel(
        part: int, parts: int, codes: np.ndarray, sources: np.ndarray, factors: np.ndarray, slots: int,
        sample_stride: int, feature_stride: int, ids: np.ndarray, offsets: np.ndarray, weights: np.ndarray,
        field_features: np.ndarray, constants: np.ndarray, batch: int, length: int, padding: int, scale: Any,
    ) -> None:  # fmt: skip
        fields = len(field_features)
        first, last = share_samples(part, parts, batch, offsets, fields)
        # In the order in which the ids lie.
        for outer in range(fields if ragged else last - first):
            for inner in range(last - first if ragged else fields):
                field, sample = (outer, first + inner) if ragged else (inner, first + outer)
                feature = field_features[uint64(field)]
                start, end = bag_bounds(ragged, offsets, length, batch, fields, sample, field)
                factor = bag_factor(is_mean, padded, ids, padding, start, end, scale)
                for position in range(start, end):
                    at = uint64(position)
                    counts = feature >= 0 and not (padded and ids[at] == padding)
                    key = key_of(scheme, ids[at], max(feature, 0), constants)
                    for index in range(chunks):
                        code = code_of(scheme, key, index // chunk_rows, constants, slots)
                        code = row_code(code, index, chunk_rows, align_rows)
                        codes[uint64(position * chunks + index)] = code if counts else -1
                    sources[at] = sample * sample_stride + feature * feature_stride
                    factors[at] = factor * weights[at] if weighted else factor

    return entries_kernel


def list_entries(
    grad: Tensor, numel: int, dtype: torch.dtype, bags: Bags, lookup: Lookup, width: int | None = None
) -> Entries:
    """List the entries of the ids before the last offset. With a width, each row of a chunk is a chunk."""
    chunks = -(-lookup.dim // (width or lookup.chunk))
    rows = (1, 1) if width is None else (lookup.chunk // width, lookup.align // width)
    arguments = bag_arguments(bags, lookup, dtype)
    count = bags.ids.numel()
    if bags.offsets is not None and lookup.include_last_offset:
        count = arguments[1].item(-1)
    span, sample_stride, feature_stride = flat_gradient(grad, lookup)
    entries = Entries(
        span,
        np.empty(count * chunks, NUMPY_TYPES[code_dtype(numel)]),
        np.empty(count, np.int64),
        np.empty(count, NUMPY_TYPES[dtype]),
    )
    run(
        _entries_kernel,
        (shape_of(bags, lookup), chunks, *rows),
        4 * len(entries.codes),
        *entries[1:],
        slot_count(lookup, numel),
        sample_stride,
        feature_stride,
        *arguments,
    )
    return entries
