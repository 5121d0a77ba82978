"""The vector that `Robe(table_bias=True)` adds to all of a table's rows. It is that of one reserved id.

Hashed signs leave a table's rows no common direction, without which a dot product cannot say that an item is
liked by all. As a part of the memory, the vector needs no parameter, which would change optimizers' states.
"""

from typing import Any

import torch
from torch import Tensor

from hashweave.backends.lookup import Bags, Lookup
from hashweave.backends.matrix import Matrix
from hashweave.ops.lookup import look_up
from hashweave.ops.prepare import reshaped, shared_constants, single_ids
from hashweave.schemes.robe import Robe


def bias_id(device: torch.device) -> Tensor:
    return shared_constants((Robe.TABLE_BIAS_ID,), device)


def matrix_bias(
    memory: Tensor, constants: Tensor, matrix: Matrix, dtype: torch.dtype | None = None
) -> Tensor:
    """Return the bias of a matrix whose rows are a table's, as [1, columns]. `dtype` overrides autocast."""
    lookup = Lookup("robe", matrix.columns, matrix.tile_columns, matrix.align, matrix.signed, matrix.scale, 1)
    bags = single_ids(bias_id(memory.device), constants)
    return look_up(memory, bags, lookup, dtype, shares=True, squeezes=True)


def look_up_with_bias(memory: Tensor, bags: Bags, lookup: Lookup, squeezes: bool = False) -> Tensor:
    """As `look_up`, with the bias added to each id's vector before the pooling."""
    vectors = look_up(memory, bags, lookup, shares=True, squeezes=squeezes)
    ids = bags.ids
    padding = lookup.padding_idx
    reserved = bias_id(memory.device)
    settings: Any = lookup[: Lookup._fields.index("rows")]  # without the bounds of the ids
    any_id = Lookup(*settings)
    are_single = bags.offsets is None and ids.shape[1:] == (1, 1) and lookup.mode == "sum"
    if not are_single or bags.weights is not None or not len(ids):
        reserved = reserved.expand(ids.shape).contiguous()
        if padding is not None:
            reserved = reserved.masked_fill(ids.long() == padding, padding)
        return vectors + look_up(memory, Bags(reserved, *bags[1:]), any_id, shares=True, squeezes=squeezes)
    # One read serves all the ids.
    if padding is not None:
        is_padding = (ids.long() == padding).view(-1, *[1] * (vectors.dim() - 1))
        if not lookup.reads_padding:  # or a batch of padding alone would have an optimizer step the bias
            reserved = reserved.masked_fill(is_padding.all(), padding)
    bias = look_up(memory, single_ids(reserved, bags.constants), any_id, shares=True, squeezes=squeezes)
    if padding is not None:
        bias = torch.where(is_padding, bias.detach() if lookup.reads_padding else 0, bias)
    return reshaped(vectors, *vectors.shape).add_(bias)  # a new output made a large lookup 4 times as slow
