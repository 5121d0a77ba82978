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
    """Build a linear layer with the addressing of apd10/RzLinear. It adds no scale, no sign and no bias.

    Args:
        hashed_weight: The flat weights. A Parameter or a Memory is shared, and another tensor is copied.
        random_numbers: The original layer's, whose first is the modulus.
        in_features: The width of the input.
        out_features: The width of the output.
        chunk: How many of an output's weights lie side by side in the memory. The tiled layout has 16.
        tiled: Whether the original used its layout in tiles of 16 by 16.

    Returns:
        A `HashedLinear` that computes what the original layer did.

    Raises:
        TypeError: If `random_numbers` are not flat integers.
        ValueError: If there are fewer than 4, or the weights are not flat.

    Examples:
        >>> weights = torch.randn(500)
        >>> layer = hw.compat.rz_linear(weights, [2038074743, 11, 13, 17], 8, 4, chunk=2, tiled=False)
        >>> torch.equal(layer.materialize(), weights[layer.addresses()])
        True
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
