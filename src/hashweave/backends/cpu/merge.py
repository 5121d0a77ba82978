"""Sums the gradients of each id's repeats first, so that its chunks are found and added only once.

Three quarters of the ids in a batch of clicks are repeats, and a hashed vector has about four chunks.
"""

from typing import Any

import numpy as np
import torch
from numba import int64, uint64

from hashweave.backends.cpu.addresses import code_of, key_of, row_code
from hashweave.backends.cpu.bags import (
    Shape,
    bag_arguments,
    bag_bounds,
    bag_factor,
    flat,
    flat_gradient,
    shape_of,
    share,
    share_samples,
)
from hashweave.backends.cpu.entries import NUMPY_TYPES, Entries
from hashweave.backends.cpu.threads import run
from hashweave.backends.cpu.vectors import add_scaled, copy_scaled, prefetch_row
from hashweave.backends.lookup import code_dtype, slot_count
from hashweave.backends.rows import Contribution
from hashweave.jit import Kernel
from hashweave.pages import allocate
from hashweave.schemes.hashing import GOLDEN

_PLACE_BITS = 13
_ROWS_AHEAD = 8


def _merge_kernel(shape: Shape, vector_rows: int, chunk_rows: int, align_rows: int) -> Kernel:
    scheme, dim, _, _, _, _, mode, ragged, weighted, padded = shape
    is_mean = mode == "mean"

    def merge_kernel(
        part: int, parts: int, spans: np.ndarray, sums: np.ndarray, codes: np.ndarray, slots: int,
        grad: np.ndarray, sample_stride: int, feature_stride: int, ids: np.ndarray, offsets: np.ndarray,
        weights: np.ndarray, field_features: np.ndarray, constants: np.ndarray, batch: int, length: int,
        padding: int, scale: Any,
    ) -> None:  # fmt: skip
        """Each span of the bags writes its entries from where its ids would start, and notes their range."""
        fields = len(field_features)
        # A place remembers only its latest key. A repeat that it has forgotten just gets a second entry.
        place_keys = np.empty(2**_PLACE_BITS, np.int64)
        place_entries = np.empty(2**_PLACE_BITS, np.int32)
        first_span, last_span = share(part, parts, len(spans))
        for span in range(first_span, last_span):
            first_bag, last_bag = share_samples(span, len(spans), batch * fields, offsets, 1)
            if first_bag == last_bag:
                continue
            entry = int64(offsets[first_bag]) if ragged else first_bag * length
            spans[span, 0] = entry
            place_entries[:] = -1
            for field in range(first_bag // batch, (last_bag - 1) // batch + 1):
                feature = field_features[field]
                samples = range(max(first_bag - field * batch, 0), min(last_bag - field * batch, batch))
                for sample in samples if feature >= 0 else range(0):
                    start, end = bag_bounds(ragged, offsets, length, batch, fields, sample, field)
                    row = sample * sample_stride + feature * feature_stride
                    prefetch_row(grad, row + _ROWS_AHEAD * sample_stride, dim)
                    share_of_bag = bag_factor(is_mean, padded, ids, padding, start, end, scale)
                    for position in range(uint64(start), uint64(end)):
                        if padded and ids[position] == padding:
                            continue
                        key = key_of(scheme, ids[position], feature, constants)
                        factor = share_of_bag * weights[position] if weighted else share_of_bag
                        place = uint64(key) * uint64(GOLDEN) >> uint64(64 - _PLACE_BITS)
                        if place_entries[place] >= 0 and place_keys[place] == key:
                            add_scaled(sums, place_entries[place] * dim, grad, row, factor, dim, dim, False)
                            continue
                        place_keys[place] = key
                        place_entries[place] = entry
                        copy_scaled(sums, entry * dim, grad, row, factor, dim, dim, False)
                        for index in range(vector_rows):
                            code = code_of(scheme, key, index // chunk_rows, constants, slots)
                            code = row_code(code, index, chunk_rows, align_rows)
                            codes[uint64(entry * vector_rows + index)] = code
                        entry += 1
            spans[span, 1] = entry

    return merge_kernel


def merged_entries(part: Contribution, numel: int, width: int, dtype: torch.dtype) -> Entries:
    """What `list_entries` gives for this width, with most repeats merged. It is not for max mode."""
    grad, _, bags, lookup = part
    count = bags.ids.numel()
    vector_rows = -(-lookup.dim // width)
    sums = flat(allocate(grad, (count * lookup.dim,), dtype=dtype))
    codes = np.empty((count, vector_rows), NUMPY_TYPES[code_dtype(numel)])
    spans = np.zeros((torch.get_num_threads(), 2), np.int64)
    run(
        _merge_kernel,
        (shape_of(bags, lookup), vector_rows, lookup.chunk // width, lookup.align // width),
        count * lookup.dim,
        spans,
        sums,
        codes.ravel(),
        slot_count(lookup, numel),
        *flat_gradient(grad, lookup),
        *bag_arguments(bags, lookup, dtype),
    )
    ranges = spans.tolist()
    sources = np.concatenate([np.arange(start, end) for start, end in ranges]) * lookup.dim
    written = np.concatenate([codes[start:end] for start, end in ranges])
    return Entries(sums, written.ravel(), sources, np.ones(len(sources), sums.dtype))
