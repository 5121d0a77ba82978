"""What the host can know of an operator's arguments without reading a value."""

import math

from torch import Tensor, distributed, int32, int64

from hashweave.arguments import check_float_dtype
from hashweave.backends.lookup import Bags, Lookup, field_count
from hashweave.backends.matrix import Matrix, outputs_and_depth, tile_size
from hashweave.backends.rows import widest_row

# Kernels number the ids and the bags of one call in 32 bits, with a margin for a tile to overhang.
MAX_COUNT = 2**31 - 2**16


def has_other_ranks() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.is_nested or value.is_sparse:
        advice = "" if value.is_floating_point() else ": give ragged bags as flat ids and offsets"
        raise TypeError(f"{name} must be a dense tensor{advice}")


def check_memory(memory: Tensor, lookup: Lookup) -> None:
    check_float_dtype("the memory", memory.dtype)
    if lookup.codebook_numel and memory.numel() != lookup.codebook_numel:
        raise ValueError(
            f"these codes need a memory of {lookup.codebook_numel} elements, which is their codebooks alone, "
            f"and not one of {memory.numel()}: take scheme.new_memory({lookup.dim})"
        )
    if memory.numel() < lookup.chunk:
        raise ValueError(f"a memory of {memory.numel()} elements is smaller than one chunk of {lookup.chunk}")
    width = math.prod(memory.shape[1:]) if lookup.sparse and lookup.scheme != "table" else 1
    if widest_row(lookup) % width:
        raise ValueError(
            f"sparse=True needs a width that divides chunk and align, but the memory's shape is "
            f"{list(memory.shape)}, chunk is {lookup.chunk} and align is {lookup.align}. Leave the width out"
        )


def _check_offsets(offsets: Tensor, bags: Bags, lookup: Lookup) -> None:
    if offsets.dtype not in (int32, int64):
        raise TypeError(f"offsets must be int32 or int64, not {offsets.dtype}")
    if offsets.dim() != 1:
        raise ValueError(f"offsets must have one dimension, not shape {list(offsets.shape)}")
    if bags.ids.dim() != 1:
        raise ValueError(f"with offsets the ids must have one dimension, not shape {list(bags.ids.shape)}")
    count = offsets.shape[0]
    fields = field_count(bags, lookup)
    if lookup.include_last_offset and (count == 0 or (count - 1) % fields):
        raise ValueError(f"{fields} feature(s) need {fields} * batch + 1 offsets, but there are {count}")
    if count == 0 and bags.ids.numel():
        raise ValueError(f"there are {bags.ids.numel()} ids but no offsets, so no bag holds them")


def check_lookup(memory: Tensor, bags: Bags, lookup: Lookup) -> None:
    check_memory(memory, lookup)
    ids = bags.ids
    offsets = bags.offsets
    weights = bags.weights
    if ids.dtype not in (int32, int64):
        raise TypeError(f"ids must be int32 or int64, not {ids.dtype}")
    for name, tensor in (("ids", ids), ("offsets", offsets), ("per_sample_weights", weights)):
        if tensor is not None and tensor.device != memory.device:
            holder = "weight" if lookup.scheme == "table" else "memory"
            raise ValueError(f"the {holder} is on {memory.device}, but the {name} are on {tensor.device}")
    if offsets is not None:
        _check_offsets(offsets, bags, lookup)
    if weights is not None:
        check_float_dtype("per_sample_weights", weights.dtype)
        if lookup.mode != "sum":
            raise ValueError(f"per_sample_weights need mode='sum', not mode={lookup.mode!r}")


def check_matrix_memory(memory: Tensor, matrix: Matrix) -> None:
    check_float_dtype("the memory", memory.dtype)
    if memory.numel() < tile_size(matrix):
        piece = f"tile of {matrix.tile_rows} x" if matrix.tile_rows > 1 else "chunk of"
        raise ValueError(
            f"a memory of {memory.numel()} elements is smaller than one {piece} {matrix.tile_columns}"
        )


def check_product(inputs: Tensor, memory: Tensor, bias: Tensor | None, matrix: Matrix, flipped: bool) -> None:
    check_tensor("the input", inputs)
    check_matrix_memory(memory, matrix)
    check_float_dtype("the input", inputs.dtype)
    outputs, depth = outputs_and_depth(matrix, flipped)
    if inputs.dim() == 0 or inputs.shape[-1] != depth:
        raise ValueError(f"the input must be [..., {depth}], not {list(inputs.shape)}")
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"the bias must be [{outputs}], not {list(bias.shape)}")
    for name, tensor in (("input", inputs), ("bias", bias)):
        if tensor is not None and tensor.device != memory.device:
            raise ValueError(f"the memory is on {memory.device}, but the {name} is on {tensor.device}")


def check_counts(bags: Bags) -> None:
    """Raise if there are too many ids or bags. On traced sizes this would add a guard that export refuses."""
    bag_count = bags.ids.shape[0] * bags.ids.shape[1] if bags.offsets is None else bags.offsets.shape[0]
    count = max(bags.ids.numel(), bag_count)
    if count > MAX_COUNT:
        raise ValueError(f"one call takes at most {MAX_COUNT} ids or bags, not {count}: split the batch")
