"""The vector that `Robe(table_bias=True)` adds to all of a table's rows: the mean of some reserved ids'.

Hashed signs leave a table's rows no common direction, without which a dot product cannot say that an item is
liked by all. As a part of the memory, the vector needs no parameter, which would change optimizers' states.

It gets the gradient of a whole batch. With one reserved id, SGD therefore diverged at rates that suit the
rows. A mean of n takes 1/n of that step, and Adam, which ignores a gradient's size, moves it as fast as ever.
"""

import torch
from torch import Tensor

from hashweave.backends.lookup import Bags, Lookup
from hashweave.backends.matrix import Matrix
from hashweave.ops.lookup import look_up
from hashweave.ops.prepare import reshaped, shared_constants
from hashweave.schemes.robe import Robe

_IDS = tuple(Robe.TABLE_BIAS_IDS)
_NO_ID = 0  # as the bias's own padding


def _reserved_bags(features: int, constants: Tensor | None, device: torch.device) -> Bags:
    ids = shared_constants(_IDS, device).expand(1, features, -1)
    return Bags(ids.contiguous(), None, None, None, constants)


def matrix_bias(
    memory: Tensor, constants: Tensor, matrix: Matrix, dtype: torch.dtype | None = None
) -> Tensor:
    """Return the bias of a matrix whose rows are a table's, as [1, columns]. `dtype` overrides autocast."""
    layout = (matrix.columns, matrix.tile_columns, matrix.align, matrix.signed)
    lookup = Lookup("robe", *layout, matrix.scale / len(_IDS), 1, "sum", _NO_ID)
    bags = _reserved_bags(1, constants, memory.device)
    return look_up(memory, bags, lookup, dtype, shares=True, squeezes=True)


def _pooled_ones(memory: Tensor, bags: Bags, lookup: Lookup, squeezes: bool) -> Tensor:
    """Return how many times each bag's vector holds the bias."""
    pooling = (lookup.mode, lookup.padding_idx, lookup.include_last_offset)
    of_ones = Lookup("robe", 1, 1, 1, False, 1.0, lookup.features, *pooling)
    return look_up(memory.new_ones(1), bags, of_ones, squeezes=squeezes)


def look_up_with_bias(memory: Tensor, bags: Bags, lookup: Lookup, squeezes: bool = False) -> Tensor:
    """As `look_up`, with the bias added to each id's vector before the pooling."""
    vectors = look_up(memory, bags, lookup, shares=True, squeezes=squeezes)
    # In place, since a new output made a large lookup 4 times as slow. The reference's max needs its output.
    vectors = vectors.clone() if lookup.mode == "max" else reshaped(vectors, *vectors.shape)
    layout = (lookup.dim, lookup.chunk, lookup.align, lookup.signed)
    scale = lookup.scale / len(_IDS)
    of_bias = Lookup("robe", *layout, scale, lookup.features, "sum", _NO_ID, False, lookup.sparse)
    reserved = _reserved_bags(lookup.features, bags.constants, memory.device)
    are_single = bags.offsets is None and bags.ids.shape[-1] == 1 and bags.ids.shape[0] != 0
    if are_single and bags.weights is None and lookup.padding_idx is None:
        return vectors.add_(look_up(memory, reserved, of_bias, shares=True, squeezes=squeezes))
    counts = _pooled_ones(memory, bags, lookup, squeezes)
    if bags.weights is None and not lookup.reads_padding:  # or padding alone would get the bias stepped
        reserved = Bags(reserved.ids * counts.any(), *reserved[1:])
    bias = look_up(memory, reserved, of_bias, shares=True, squeezes=squeezes)
    if lookup.reads_padding:
        vectors.addcmul_(1 - counts, bias.detach())
    return vectors.addcmul_(counts, bias)
