"""The gradient of a memory that is small beside the batch: each thread fills a copy of its own."""

from typing import Any

import numpy as np
from numba import uint64
from torch import Tensor

from hashweave.backends.cpu.addresses import code_of, key_of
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
from hashweave.backends.cpu.singles import RUN, locate_singles, prefetch_chunk, run_scratch
from hashweave.backends.cpu.threads import run
from hashweave.backends.cpu.vectors import add_scaled, prefetch_row
from hashweave.backends.lookup import Bags, Lookup, slot_count
from hashweave.jit import Kernel
from hashweave.pages import allocate


def _copies_kernel(shape: Shape) -> Kernel:
    scheme, dim, chunk, chunks, align, sign_bit, mode, ragged, weighted, padded = shape
    is_mean = mode == "mean"
    last_chunk = dim - (chunks - 1) * chunk

    def copies_kernel(
        part: int, parts: int, first_copy: np.ndarray, other_copies: np.ndarray, slots: int, grad: np.ndarray,
        sample_stride: int, feature_stride: int, ids: np.ndarray, offsets: np.ndarray, weights: np.ndarray,
        field_features: np.ndarray, constants: np.ndarray, batch: int, length: int, padding: int, scale: Any,
    ) -> None:  # fmt: skip
        fields = len(field_features)
        copies = 1 + len(other_copies)
        keys, codes = run_scratch(chunks)
        factors = np.array([scale, -scale])  # by a code's sign bit
        copy_start, copy_stop = share(part, parts, copies)
        for copy in range(copy_start, copy_stop):
            target = other_copies[copy - 1] if copy else first_copy
            for at in range(len(target)):
                target[at] = 0
            first, last = share_samples(copy, copies, batch, offsets, fields)
            for item in range((last - first + RUN - 1) // RUN * fields):
                field = item % fields
                first_sample = first + item // fields * RUN
                feature = field_features[field]
                count = min(RUN, last - first_sample)
                if feature < 0:
                    continue
                first_row = first_sample * sample_stride + feature * feature_stride
                if not weighted and locate_singles(
                    scheme, chunks, ragged, padded, keys, codes, slots, ids, offsets, constants, batch,
                    length, padding, fields, field, feature, first_sample, count,
                ):  # fmt: skip
                    for bag in range(count):
                        row = first_row + bag * sample_stride
                        prefetch_row(grad, row + feature_stride, dim)
                        for index in range(chunks):
                            prefetch_chunk(target, codes, index * RUN + bag, align, chunk)
                            code = codes[uint64(index * RUN + bag)]
                            address = (code >> 1) * align
                            factor = factors[uint64(code & sign_bit)]
                            is_last = index == chunks - 1
                            add_scaled(
                                target, address, grad, row + index * chunk, factor, chunk, last_chunk, is_last
                            )
                    continue

                for bag in range(count):
                    start, end = bag_bounds(ragged, offsets, length, batch, fields, first_sample + bag, field)
                    row = first_row + bag * sample_stride
                    share_of_bag = bag_factor(is_mean, padded, ids, padding, start, end, type(scale)(1))
                    for position in range(uint64(start), uint64(end)):
                        if padded and ids[position] == padding:
                            continue
                        key = key_of(scheme, ids[position], feature, constants)
                        weight = share_of_bag * weights[position] if weighted else share_of_bag
                        for index in range(chunks):
                            code = code_of(scheme, key, index, constants, slots)
                            address = (code >> 1) * align
                            factor = weight * factors[uint64(code & sign_bit)]
                            is_last = index == chunks - 1
                            add_scaled(
                                target, address, grad, row + index * chunk, factor, chunk, last_chunk, is_last
                            )

    return copies_kernel


def scatter_in_copies(target: Tensor, copies: int, grad: Tensor, bags: Bags, lookup: Lookup) -> None:
    first = flat(target)
    others = allocate(target, (copies - 1, len(first)), dtype=target.dtype) if copies > 1 else None
    run(
        _copies_kernel,
        (shape_of(bags, lookup),),
        bags.ids.numel() * lookup.dim,
        first,
        first[None][:0] if others is None else others.numpy(),
        slot_count(lookup, len(first)),
        *flat_gradient(grad, lookup),
        *bag_arguments(bags, lookup, target.dtype),
    )
    for other in () if others is None else others:
        target += other
