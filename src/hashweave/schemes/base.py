"""What a layer asks of a scheme. It is private: a scheme also needs functions in each backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self

from torch import Tensor

from hashweave.arguments import int64, positive


class Layout(NamedTuple):
    name: str  # in each backend's SCHEMES
    chunk: int
    align: int
    signed: bool
    rows: int | None = None  # how many ids are valid, if not all
    first_id: int = 0
    stages: int = 1
    codebook_numel: int = 0


class Scheme(ABC):
    @abstractmethod
    def _layout(self, dim: int) -> Layout: ...

    @abstractmethod
    def _filled_in(self, dim: int, tables: tuple[str, ...], claim_seed: Callable[[int | None], int]) -> Self:
        """This scheme with no default left open."""

    @abstractmethod
    def _constants(self, dim: int, tables: tuple[str, ...]) -> Tensor:
        """The int64 words that the backends' functions read, on the CPU. `tables` has each feature's."""

    def _constants_within(self, stored: Tensor, room: int, dim: int, tables: tuple[str, ...]) -> Tensor:
        """As `_constants`, without a copy of the scheme's own words, which are views of `stored`.

        The first `room` words of that may be overwritten, and its last one is spare.
        """
        return self._constants(dim, tables)

    @property
    def _learns(self) -> bool:
        return True

    def _fixed_memory(self) -> Tensor:
        """What a scheme that learns nothing reads in place of a memory."""
        raise NotImplementedError


def check_settings(chunk: int | None, align: int | None, signed: bool, seed: int | None) -> None:
    if chunk is not None:
        positive("chunk", chunk)
    if align is not None:
        positive("align", align)
    if seed is not None:
        int64("seed", seed)
    if not isinstance(signed, bool):
        raise TypeError(f"signed must be True or False, not {signed!r}")


def chunk_and_align(chunk: int | None, align: int | None, dim: int) -> tuple[int, int]:
    chunk = int(chunk or max(4, (1 << (dim - 1).bit_length()) // 4))
    return chunk, int(align or chunk)
