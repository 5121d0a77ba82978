"""Divides a budget between the filter of frequent ids and the memory, and sizes the memory to the data."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import torch

from hashweave.data.batch import Batch
from hashweave.data.schema import Schema
from hashweave.errors import InputError, on_scratch
from hashweave.models.click import Architecture, ClickModel
from hashweave.models.precision import most_int8_weights, stored_bytes
from hashweave.resources import memory_limit
from hashweave.schemes.admission import Admission
from hashweave.sizes import format_size
from hashweave.training.shape import Shape

_FILTER_SHARE, _BITS_PER_ID = 0.3, 5
_FILTER_ROOM, _NIGHTLY_FILTER_ROOM = (
    2,
    32,
)  # times what its ids need. Growing leaves a filter as full as it was
_LEAST_BUDGET = 32  # a word of the filter, and a chunk
# More room than this for each weight of an admitted id gains nothing, and slows every step.
_ROOM_PER_WEIGHT, _SPARE_IDS = 4, 100
_LEAST_GROWTH = 1.5
_MOST_INT8_WEIGHTS = 2**24  # they train in float32, which would multiply a large budget's RAM by four
# The weights, their gradient, two moments, the average, and the best average before and after a check.
_COPIES_OF_THE_MEMORY = 7


def check_budget(budget: int) -> None:
    if budget < _LEAST_BUDGET:
        raise InputError(f"a budget of {budget} bytes is too small: the least is {_LEAST_BUDGET}")


def _most_weights(size: int) -> int:
    return max(size // 4, min(most_int8_weights(size), _MOST_INT8_WEIGHTS))


def check_room(numel: int, device: torch.device, copies: int | None = None) -> None:
    on_gpu = device.type == "cuda"
    capacity = torch.cuda.get_device_properties(device).total_memory if on_gpu else memory_limit()
    copies = copies or _COPIES_OF_THE_MEMORY
    if capacity is not None and copies * 4 * numel > capacity:
        raise InputError(
            f"training holds {copies} copies of {format_size(4 * numel)} of weights, "
            f"and {device} has {format_size(capacity)}. Lower --budget"
        )


def _admission(schema: Schema, batches: Iterable[Batch], size: int, **settings: Any) -> Admission:
    tables = schema.id_tables.values()
    ids = (dict(zip(tables, batch.id_columns(), strict=True)) for batch in batches)
    with on_scratch("count the ids"):
        return Admission(ids, size, bits_per_id=_BITS_PER_ID, **settings)


def admit_frequent_ids(schema: Schema, batches: Iterable[Batch], budget: int, seed: int) -> Admission:
    return _admission(schema, batches, int(_FILTER_SHARE * budget), most_room=_FILTER_ROOM, seed=seed)


def admit_new_ids(model: ClickModel, batches: Iterable[Batch], budget: int, *, is_night: bool) -> Admission:
    """The filter may take what the memory cannot grow into."""
    previous = model.embeddings.admission
    assert previous is not None
    largest = grown_architecture(model, budget - max(int(_FILTER_SHARE * budget), previous.nbytes), None)
    size = budget - stored_bytes(largest.memory_numel, largest.precision)
    if is_night:
        return _admission(model.schema, batches, size, most_room=_NIGHTLY_FILTER_ROOM, previous=previous)
    # The rows are all that it has met, so it is built anew. If it was full, its own ids win the ties.
    if previous.count * _BITS_PER_ID > 0.9 * 8 * previous.nbytes:
        return _admission(model.schema, batches, previous.nbytes, previous=previous)
    return _admission(model.schema, batches, size, most_room=_FILTER_ROOM, seed=previous._seed)


def _wanted_weights(dim: int, ids: int) -> int:
    return _ROOM_PER_WEIGHT * dim * (ids + _SPARE_IDS)


def grown_architecture(model: ClickModel, size: int, ids: int | None) -> Architecture:
    """With a memory for so many ids, or else the largest in `size` bytes. It grows by whole multiples."""
    old = model.architecture
    step = 2 if model.embeddings.scheme.signed else 1  # see `ClickModel.grown`
    factor = _most_weights(size) // old.memory_numel // step * step
    if ids is not None:
        wanted = _wanted_weights(old.dim, ids) / old.memory_numel
        factor = min(factor, step * math.ceil(wanted / step) if wanted > _LEAST_GROWTH else 1)
    if factor <= 1:
        return old
    numel = factor * old.memory_numel
    return dataclasses.replace(old, memory_numel=numel, precision="float32" if 4 * numel <= size else "int8")


def architecture_for(network: str, shape: Shape, size: int, ids: int) -> Architecture:
    """For a memory of at most `size` bytes that serves so many ids."""
    dim, chunk = shape.dim_and_chunk()
    numel = min(_wanted_weights(dim, ids), _most_weights(size)) // chunk * chunk
    if not numel:
        raise InputError(
            f"the budget leaves {size} bytes for the memory, which is too little for --dim {dim}"
        )
    precision = "float32" if 4 * numel <= size else "int8"
    return Architecture(network, shape.sizes(network), dim, chunk, numel, precision)
