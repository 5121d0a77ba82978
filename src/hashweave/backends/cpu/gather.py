"""The forward: finds, reads and pools in one pass. Threads share out the samples."""

from typing import Any

import numpy as np
import torch
from numba import carray, int64, uint64
from torch import Tensor

from hashweave.backends.cpu.addresses import PREFETCHERS, code_of, key_of, prefetch_codes
from hashweave.backends.cpu.bags import (
    Shape,
    are_sound,
    bag_arguments,
    bag_bounds,
    flat,
    flat_winners,
    shape_of,
    share_samples,
)
from hashweave.backends.cpu.pointers import pointer_like
from hashweave.backends.cpu.singles import RUN, locate_singles, prefetch_chunk, run_scratch
from hashweave.backends.cpu.threads import lone_kernel, run
from hashweave.backends.cpu.vectors import (
    LINE_BYTES,
    add_scaled,
    add_sum,
    copy_scaled,
    copy_sum,
    finish_streams,
    prefetch_row,
    read_scaled,
    stream_scaled,
    stream_sum,
)
from hashweave.backends.int8 import weight_count
from hashweave.backends.lookup import Bags, BoundGather, Lookup, empty_results, slot_count, sum_dtype
from hashweave.backends.mixed import groups_of
from hashweave.jit import Kernel, helper
from hashweave.pages import allocate

# A larger output skips the cache. At 16 MiB, its reader lost more by that than the forward gained.
_STREAMED_BYTES = 20 * 2**20
_ROWS_AHEAD = np.uint64(16)  # a plain table seldom fits a cache, and its addresses cost nothing to foresee


@helper
def _keep_maxima(
    pooled: np.ndarray, winners: np.ndarray, row: int, first_column: int, memory: np.ndarray, address: int,
    factor: Any, width: int, position: int,
) -> None:  # fmt: skip
    for within in range(width):
        column = uint64(first_column + within)
        winner = uint64(row + first_column + within)
        value = read_scaled(memory, address + within, factor)
        best = pooled[column]
        beats = (winners[winner] < 0) | (value > best) | ((value != value) & (best == best))
        pooled[column] = value if beats else best
        winners[winner] = np.int32(position) if beats else winners[winner]


def _gather_kernel(shape: Shape, streamed: bool, unit: int, stages: int) -> Kernel:
    """Build the gather kernel. Features lie `unit` apart in the output."""
    scheme, dim, chunk, chunks, align, sign_bit, mode, ragged, weighted, padded = shape
    is_mean = mode == "mean"
    is_max = mode == "max"
    last_chunk = dim - (chunks - 1) * chunk
    is_table = scheme == "table"
    has_codes = scheme in PREFETCHERS
    is_staged = stages > 1
    code_count = stages * chunks

    def gather_kernel(
        part: int, parts: int, memory: np.ndarray, output: np.ndarray, slots: int, winners: np.ndarray,
        features: int, ids: np.ndarray, offsets: np.ndarray, weights: np.ndarray, field_features: np.ndarray,
        constants: np.ndarray, batch: int, length: int, padding: int, scale: Any,
    ) -> None:  # fmt: skip
        fields = len(field_features)
        keys, codes = run_scratch(code_count)
        pooled = np.empty(dim, weights.dtype)
        if is_staged:
            codes_of_id = np.empty(code_count, np.int64)
            vector = np.empty(chunk, weights.dtype)
            one = type(scale)(1)
        factors = np.array([scale, -scale])  # by a code's sign bit
        first, last = share_samples(part, parts, batch, offsets, fields)
        for item in range((last - first + RUN - 1) // RUN * fields):
            field = item % fields
            first_sample = first + item // fields * RUN
            feature = field_features[field]
            count = min(RUN, last - first_sample)
            if feature < 0:
                continue
            if not (is_max or weighted) and locate_singles(
                scheme, code_count, ragged, padded, keys, codes, slots, ids, offsets, constants, batch,
                length, padding, fields, field, feature, first_sample, count,
            ):  # fmt: skip
                for bag in range(count):
                    row = ((first_sample + bag) * features + feature) * unit
                    if not streamed:
                        prefetch_row(output, row + dim, dim)
                    if is_staged:
                        for index in range(chunks):
                            to = row + index * chunk
                            at = index * RUN + bag
                            if streamed:
                                stream_sum(output, to, memory, codes, at, chunks * RUN, stages, scale, chunk)
                            else:
                                copy_sum(output, to, memory, codes, at, chunks * RUN, stages, scale, chunk)
                        continue
                    for index in range(chunks):
                        prefetch_chunk(memory, codes, index * RUN + bag, align, chunk)
                        code = codes[uint64(index * RUN + bag)]
                        is_last = index == chunks - 1
                        address = (code >> 1) * align
                        factor = factors[uint64(code & sign_bit)]
                        to = row + index * chunk
                        if streamed:
                            stream_scaled(output, to, memory, address, factor, chunk, last_chunk, is_last)
                        else:
                            copy_scaled(output, to, memory, address, factor, chunk, last_chunk, is_last)
                continue

            for sample in range(first_sample, first_sample + count):
                start, end = bag_bounds(ragged, offsets, length, batch, fields, sample, field)
                row = (sample * features + feature) * unit
                counted = 0
                prefetch_row(output, row + dim, dim)
                for column in range(dim):
                    pooled[column] = 0
                    if is_max:
                        winners[uint64(row + column)] = -1
                for position in range(uint64(start), uint64(end)):
                    if is_table and position + _ROWS_AHEAD < len(ids):
                        prefetch_row(memory, ids[position + _ROWS_AHEAD] * dim, dim)
                    if has_codes and position + _ROWS_AHEAD < len(ids):
                        prefetch_codes(scheme, ids[position + _ROWS_AHEAD], feature, constants)
                    if padded and ids[position] == padding:
                        continue
                    key = key_of(scheme, ids[position], feature, constants)
                    counted += 1
                    if is_staged:
                        for index in range(code_count):
                            codes_of_id[index] = code_of(scheme, key, index, constants, slots)
                        factor = scale * weights[position] if weighted else scale
                        for index in range(chunks):
                            to = index * chunk
                            if is_max:
                                copy_sum(vector, 0, memory, codes_of_id, index, chunks, stages, factor, chunk)
                                _keep_maxima(pooled, winners, row, to, vector, 0, one, chunk, position)
                            else:
                                add_sum(pooled, to, memory, codes_of_id, index, chunks, stages, factor, chunk)
                        continue
                    for index in range(chunks):
                        code = code_of(scheme, key, index, constants, slots)
                        is_last = index == chunks - 1
                        address = (code >> 1) * align
                        factor = factors[uint64(code & sign_bit)]
                        if is_max:
                            width = last_chunk if is_last else chunk
                            _keep_maxima(
                                pooled, winners, row, index * chunk, memory, address, factor, width, position
                            )
                        else:
                            factor = factor * weights[position] if weighted else factor
                            add_scaled(
                                pooled, index * chunk, memory, address, factor, chunk, last_chunk, is_last
                            )
                factor = type(scale)(1 / max(counted, 1) if is_mean else 1)
                copy_scaled(output, row, pooled, 0, factor, dim, dim, False)
        if streamed:
            finish_streams()

    return gather_kernel


def _is_streamed(output: Tensor, bags: Bags, lookup: Lookup) -> bool:
    if output.nbytes < _STREAMED_BYTES or lookup.mode == "max" or bags.weights is not None:
        return False
    edges = (output.data_ptr(), lookup.chunk * output.itemsize, lookup.dim * output.itemsize)
    return not any(edge % LINE_BYTES for edge in edges)


def _work(output: Tensor, bags: Bags, lookup: Lookup) -> tuple[Any, tuple[Shape, bool, int, int], int]:
    """Return the arguments that `run` takes before those of the kernel."""
    unit = output.shape[-1]
    streamed = unit == lookup.dim and _is_streamed(output, bags, lookup)
    settings = shape_of(bags, lookup), streamed, unit, lookup.stages
    return _gather_kernel, settings, max(output.numel(), bags.ids.numel() * lookup.dim * lookup.stages)


def _sizes_and_winners(memory: Tensor, winners: Tensor | None, lookup: Lookup) -> tuple[int, np.ndarray, int]:
    return slot_count(lookup, weight_count(memory)), flat_winners(winners), lookup.features


def gather(memory: Tensor, dtype: torch.dtype, bags: Bags, lookup: Lookup) -> tuple[Tensor, Tensor | None]:
    output, winners = empty_results(bags, lookup, dtype, allocate)
    middle = _sizes_and_winners(memory, winners, lookup)
    for group_bags, group in groups_of(bags, lookup) if lookup.group_dims else [(bags, lookup)]:
        of_bags = bag_arguments(group_bags, group, sum_dtype(memory.dtype))
        run(*_work(output, group_bags, group), flat(memory), flat(output), *middle, *of_bags)
    return output, winners


kernel: Kernel  # bound anew for each compiled copy of `gather_at`


def gather_at(
    memory_at: int, output_at: int, ids_at: int, offsets_at: int, constants_at: int, numbers: np.ndarray,
    memory_like: np.ndarray, output_like: np.ndarray, ids_like: np.ndarray, offsets_like: np.ndarray,
    scales: np.ndarray, field_features: np.ndarray,
) -> bool:  # fmt: skip
    """Run the kernel on tensors at these addresses. Return False if their ids or offsets are bad."""
    numel, output_numel, id_count, offset_count, constant_count = numbers[:5]
    slots, features, batch, length, padding, rows, has_last_offset = numbers[5:]
    ids = carray(pointer_like(ids_at, ids_like), id_count)
    offsets = carray(pointer_like(offsets_at, offsets_like), offset_count)
    if not are_sound(ids, offsets, rows, has_last_offset):
        return False
    memory = carray(pointer_like(memory_at, memory_like), numel)
    output = carray(pointer_like(output_at, output_like), output_numel)
    constants = carray(pointer_like(constants_at, numbers), constant_count)
    kernel(  # noqa: F821
        int64(0), int64(1), memory, output, slots, np.empty(0, np.int32), features, ids, offsets, scales[:0],
        field_features, constants, batch, length, padding, scales[0],
    )  # fmt: skip
    return True


def bind_gather(memory: Tensor, output: Tensor, bags: Bags, lookup: Lookup) -> BoundGather | None:
    """The gather that gave `output`, for other tensors of the same kinds, if it is small and plain.

    It passes addresses, since making NumPy views and checking them takes longer than such a kernel.
    """
    if lookup.mode == "max" or bags.weights is not None or bags.field_features is not None or lookup.first_id:
        return None
    if not all(tensor is None or tensor.is_contiguous() for tensor in (memory, *bags)):
        return None
    slots, winners, features = _sizes_and_winners(memory, None, lookup)
    old = bag_arguments(bags, lookup, sum_dtype(memory.dtype))
    arrays = (flat(memory), flat(output), flat(bags.ids), old.offsets)
    compiled = lone_kernel(
        gather_at, *_work(output, bags, lookup), *arrays[:2], slots, winners, features, *old
    )
    if compiled is None:
        return None
    sizes = [*map(len, arrays), len(old.constants), slots, features, old.batch, old.length, old.padding]
    numbers = np.array([*sizes, lookup.rows or 0, lookup.include_last_offset], np.int64)
    fixed = (
        numbers,
        *(np.empty(0, array.dtype) for array in arrays),
        np.array([old.scale]),
        old.field_features,
    )
    shape = tuple(output.shape)
    dtype = output.dtype

    def gather_again(memory: Tensor, bags: Bags) -> Tensor | None:
        ids, offsets, _, _, constants = bags
        fresh = memory.new_empty(*shape, dtype=dtype)
        offsets_at = 0 if offsets is None else offsets.data_ptr()
        constants_at = 0 if constants is None else constants.data_ptr()
        ran = compiled(memory.data_ptr(), fresh.data_ptr(), ids.data_ptr(), offsets_at, constants_at, *fixed)
        return fresh if ran else None

    return gather_again
