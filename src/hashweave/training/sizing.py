"""Divides a budget between the filter of frequent ids and the memory, and sizes the memory to the data."""

from typing import Any

from hashweave.data.cache import RowCache, scratch_error
from hashweave.data.schema import Schema
from hashweave.errors import InputError
from hashweave.models.click import Architecture
from hashweave.models.precision import most_int8_weights
from hashweave.schemes.admission import Admission

NETWORK_SIZES: dict[str, dict[str, Any]] = {
    "dcn": {"layers": 2, "rank": 64, "deep": [256, 128]},
    "dlrm": {"bottom": [64], "top": [256, 128]},
}
# On four logs, some other dims from 4 to 32 and shorter chunks validated better on one, but none on all.
_DIM, _CHUNK = 16, 4
_FILTER_SHARE, _BITS_PER_ID = 0.3, 5
_LEAST_BUDGET = 32  # a word of the filter, and a chunk
# More room than this for each weight of an admitted id gains nothing, and slows every step.
_ROOM_PER_WEIGHT, _SPARE_IDS = 4, 100
_MOST_INT8_WEIGHTS = 2**24  # they train in float32, which would multiply a large budget's RAM by four


def check_budget(budget: int) -> None:
    if budget < _LEAST_BUDGET:
        raise InputError(f"a budget of {budget} bytes is too small: the least is {_LEAST_BUDGET}")


def _most_weights(size: int) -> int:
    return max(size // 4, min(most_int8_weights(size), _MOST_INT8_WEIGHTS))


def admit_frequent_ids(training: RowCache, schema: Schema, budget: int, seed: int) -> Admission:
    batches = (dict(zip(schema.categorical, rows["ids"].T, strict=True)) for rows in training.in_order())
    try:
        return Admission(
            batches, int(_FILTER_SHARE * budget), bits_per_id=_BITS_PER_ID, most_room=2, seed=seed
        )
    except OSError as error:
        raise scratch_error("count the ids", error) from error


def architecture_for(network: str, size: int, ids: int) -> Architecture:
    """For a memory of at most `size` bytes that serves so many ids."""
    numel = min(_ROOM_PER_WEIGHT * _DIM * (ids + _SPARE_IDS), _most_weights(size)) // _CHUNK * _CHUNK
    return Architecture(
        network, NETWORK_SIZES[network], _DIM, _CHUNK, numel, "float32" if 4 * numel <= size else "int8"
    )
