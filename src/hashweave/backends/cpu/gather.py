"""The forward: finds, reads and pools in one pass. Threads share out the samples."""

from typing import Any

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from hashweave.backends.cpu.addresses import code_of, key_of
from hashweave.backends.cpu.bags import Shape, bag_arguments, bag_bounds, flat, shape_of, share
from hashweave.backends.cpu.jit import Kernel
from hashweave.backends.cpu.threads import run
from hashweave.backends.cpu.vectors import add_scaled, copy_scaled, read_scaled
from hashweave.backends.lookup import Bags, Lookup, empty_results, slot_count, sum_dtype

# Samples taken at a time for each field: neighbours in `offsets`, and close in the output.
_RUN = 16


def _gather_kernel(shape: Shape) -> Kernel:
    scheme, dim, chunk, chunks, align, sign_bit, mode, ragged, weighted, padded = shape
    is_mean, is_max, last_chunk = mode == "mean", mode == "max", dim - (chunks - 1) * chunk

    def gather_kernel(
        part: int, parts: int, memory: np.ndarray, slots: int, output: np.ndarray, winners: np.ndarray,
        features: int, ids: np.ndarray, offsets: np.ndarray, weights: np.ndarray, field_features: np.ndarray,
        constants: np.ndarray, batch: int, length: int, padding: int, scale: Any,
    ) -> None:  # fmt: skip
        fields = len(field_features)
        pooled, factors = np.empty(dim, weights.dtype), np.empty(2, weights.dtype)
        factors[0], factors[1] = scale, -scale  # by a code's sign bit
        one = weights.dtype.type(1)
        first, last = share(part, parts, (batch + _RUN - 1) // _RUN * fields)
        for item in range(first, last):
            field, first_sample = item % fields, item // fields * _RUN
            feature = field_features[field]
            for sample in range(first_sample, min(first_sample + _RUN, batch) if feature >= 0 else 0):
                start, end = bag_bounds(ragged, offsets, length, batch, fields, sample, field)
                row = (sample * features + feature) * dim
                if end - start == 1 and not (is_max or weighted or (padded and ids[start] == padding)):
                    key = key_of(scheme, ids[uint64(start)], feature, constants)
                    for index in range(chunks):
                        code = code_of(scheme, key, index, constants, slots)
                        factor, address = factors[code & sign_bit], (code >> 1) * align
                        if index < chunks - 1:
                            copy_scaled(output, row + index * chunk, memory, address, factor, chunk)
                        else:
                            copy_scaled(output, row + index * chunk, memory, address, factor, last_chunk)
                    continue

                for column in range(dim):
                    pooled[column] = 0
                    if is_max:
                        winners[row + column] = -1
                counted = 0
                for position in range(start, end):
                    if padded and ids[uint64(position)] == padding:
                        continue
                    key = key_of(scheme, ids[uint64(position)], feature, constants)
                    for index in range(chunks):
                        code = code_of(scheme, key, index, constants, slots)
                        factor, address = factors[code & sign_bit], (code >> 1) * align
                        if weighted:
                            factor *= weights[uint64(position)]
                        if is_max:
                            for within in range(chunk if index < chunks - 1 else last_chunk):
                                column = uint64(index * chunk + within)
                                value, best = read_scaled(memory, address + within, factor), pooled[column]
                                beats = (counted == 0) | (value > best) | ((value != value) & (best == best))
                                pooled[column] = value if beats else best
                                winner = uint64(row) + column
                                winners[winner] = position if beats else winners[winner]
                        elif index < chunks - 1:
                            add_scaled(pooled, index * chunk, memory, address, factor, chunk)
                        else:
                            add_scaled(pooled, index * chunk, memory, address, factor, last_chunk)
                    counted += 1
                divisor = weights.dtype.type(max(counted, 1)) if is_mean else one
                copy_scaled(output, row, pooled, 0, one / divisor, dim)

    return gather_kernel


def gather(memory: Tensor, dtype: torch.dtype, bags: Bags, lookup: Lookup) -> tuple[Tensor, Tensor]:
    output, winners = empty_results(bags, lookup, dtype)
    run(
        _gather_kernel,
        (shape_of(bags, lookup),),
        max(output.numel(), bags.ids.numel() * lookup.dim),
        flat(memory),
        slot_count(lookup, memory.numel()),
        flat(output),
        flat(winners),
        lookup.features,
        *bag_arguments(bags, lookup, sum_dtype(memory.dtype)),
    )
    return output, winners
