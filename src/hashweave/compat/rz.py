"""Opens the linear layers of apd10/RzLinear."""

import warnings
from typing import Any

from torch import Tensor

from hashweave.arguments import positive
from hashweave.compat.tensors import flat_integers, memory_holding
from hashweave.memory import Memory
from hashweave.nn.linear import HashedLinear
from hashweave.schemes.tiles import RZ_TILE_SIDE, Rz


def rz_linear(
    hashed_weight: Tensor | Memory,
    random_numbers: Any,
    in_features: int,
    out_features: int,
    *,
    chunk: int,
    tiled: bool,
) -> HashedLinear:
    """A linear layer with the original library's addressing. It adds no scale, no sign and no bias.

    Args:
        hashed_weight: the flat weights. A Parameter or a Memory is shared, and another tensor is copied.
        random_numbers: the original layer's, whose first is the modulus.
        chunk: how many of an output's weights lie side by side in the memory. The tiled layout has 16.
        tiled: the layout in tiles of 16 by 16.
    """
    numbers = tuple(flat_integers("random_numbers", random_numbers)[:4].tolist())
    chunk = positive("chunk", chunk)
    if tiled and chunk != RZ_TILE_SIDE:
        warnings.warn(
            f"chunk={chunk} has no effect, as in the original: its tiles are 16 by 16", stacklevel=2
        )
    scheme = Rz(numbers, RZ_TILE_SIDE if tiled else chunk, bool(tiled))
    return HashedLinear(
        memory_holding(hashed_weight), in_features, out_features, False, scheme=scheme, scale=1.0
    )
