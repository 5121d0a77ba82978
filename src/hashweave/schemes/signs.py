"""Fixed vectors of +1 and -1."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from hashweave.arguments import int64
from hashweave.schemes.base import Layout, Scheme
from hashweave.schemes.hashing import table_salts

_SIGNS_PER_HASH = 8


@dataclass(frozen=True, kw_only=True)
class RandomSigns(Scheme):
    """Makes each element +1 or -1, from the hash alone. Nothing is learned, and the layer's memory is None.

    Args:
        seed: Layers with one seed give an id the same vector.

    Raises:
        TypeError: If the seed is no integer.
        ValueError: If it does not fit int64.

    Examples:
        >>> layer = hw.nn.HashedEmbedding(None, 64, scheme=hw.schemes.RandomSigns())
        >>> layer(torch.tensor([7])).unique().tolist()
        [-1.0, 1.0]
    """

    seed: int = 0

    def __post_init__(self) -> None:
        int64("seed", self.seed)

    def _layout(self, dim: int) -> Layout:
        return Layout("robe", _SIGNS_PER_HASH, _SIGNS_PER_HASH, False)

    def _filled_in(self, dim: int, tables: tuple[str, ...], claim_seed: Callable[[int | None], int]) -> Self:
        return replace(self, seed=int(self.seed))

    def _constants(self, dim: int, tables: tuple[str, ...]) -> Tensor:
        return table_salts(self.seed, tables)

    @property
    def _learns(self) -> bool:
        return False

    def _fixed_memory(self) -> Tensor:
        """Every pattern of signs, so that one hash picks a chunk of independent ones."""
        patterns = torch.arange(2**_SIGNS_PER_HASH, device="cpu")[:, None]
        return 1 - 2 * (patterns >> torch.arange(_SIGNS_PER_HASH, device="cpu") & 1)
