"""Schemes for a matrix: ROAST's tiles (Desai, Zhou and Shrivastava, 2022), and RzLinear's two layouts."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from hashweave.arguments import positive
from hashweave.schemes.base import check_settings
from hashweave.schemes.uma import HEADER

MAX_TILE_SIZE = 2**20
_DEFAULT_SIDES = (64, 32, 16)
_TILES_IN_A_MEMORY = 16  # a default tile shrinks until so many fit
_DEFAULT_ALIGN = 16
RZ_TILE_SIDE = 16


@dataclass(frozen=True)
class Tiles:
    """Reads each tile of an [out, in] matrix, row by row, from one run of the memory at a hashed start.

    Args:
        rows: A tile's extent along the outputs. By default 64, or less for a small matrix or memory.
        columns: Its extent along the inputs, with the same default.
        align: Every start is a multiple of this. By default 16, or the largest power of 2 in `columns`.
        signed: Multiplies each tile by a hashed +1 or -1, so that collisions cancel on average.
        seed: The hash's seed. By default each layer on a memory gets another, in order of construction.

    Raises:
        TypeError: If a setting has the wrong type.
        ValueError: If a size is below 1, or a tile would hold over 2 ** 20 weights.

    Examples:
        >>> layer = hw.nn.HashedLinear(hw.Memory("4kB"), 8, 8, scheme=hw.schemes.Tiles(2, 4))
        >>> tile = layer.addresses()[:2, :4]
        >>> (tile - tile[0, 0]).tolist()
        [[0, 1, 2, 3], [4, 5, 6, 7]]
    """

    rows: int | None = None
    columns: int | None = None
    _: KW_ONLY
    align: int | None = None
    signed: bool = True
    seed: int | None = None

    def __post_init__(self) -> None:
        check_settings(None, self.align, self.signed, self.seed)
        for name in ("rows", "columns"):
            if getattr(self, name) is not None:
                positive(name, getattr(self, name))
        size = (self.rows or 1) * (self.columns or 1)
        if size > MAX_TILE_SIZE:
            raise ValueError(f"a tile holds at most {MAX_TILE_SIZE} weights, not {size}")

    def _shaped_for(self, out_features: int, in_features: int, numel: int) -> Self:
        """This scheme with no default left open but the seed."""
        side = next(
            (side for side in _DEFAULT_SIDES if side * side * _TILES_IN_A_MEMORY <= numel), _DEFAULT_SIDES[-1]
        )
        rows = int(self.rows or min(side, 1 << (out_features - 1).bit_length()))
        columns = int(self.columns or min(side, 1 << (in_features - 1).bit_length()))
        return replace(
            self, rows=rows, columns=columns, align=int(self.align or min(columns & -columns, _DEFAULT_ALIGN))
        )


@dataclass(frozen=True)
class Rz:
    """`hashweave.compat.rz_linear` makes this, and describes its fields."""

    random_numbers: tuple[int, ...] = field(repr=False)  # the four that count
    chunk: int
    tiled: bool

    def __post_init__(self) -> None:
        positive("chunk", self.chunk)
        if len(self.random_numbers) < 4:
            raise ValueError(f"4 random_numbers are needed, but there are {len(self.random_numbers)}")
        positive("random_numbers[0], the modulus,", self.random_numbers[0])

    def _constants(self) -> Tensor:
        """Return constants in `Uma`'s form.

        The key is the row of tiles, or in the chunked layout the output.
        """
        modulus, term, by_output, by_input = self.random_numbers
        factors = (by_output, by_input) if self.tiled else (by_input, by_output)
        return torch.tensor([modulus, term, *factors] + [0] * (HEADER - 4), dtype=torch.int64, device="cpu")
