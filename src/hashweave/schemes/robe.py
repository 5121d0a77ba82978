"""Random offset block embeddings (ROBE; Desai, Chou and Shrivastava, 2022)."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, Self

from torch import Tensor

from hashweave.schemes.base import Layout, Scheme, check_settings, chunk_and_align
from hashweave.schemes.hashing import table_salts


@dataclass(frozen=True)
class Robe(Scheme):
    """Reads each chunk of a vector as a contiguous run of the memory, at a start hashed from the id.

    Args:
        chunk: Elements in a run. By default a vector has about four chunks, of at least 4 elements.
        align: Every start is a multiple of this. The default, the chunk, is the fastest.
        signed: Multiplies each chunk by a hashed +1 or -1, so that collisions cancel on average.
        seed: The hash's seed. By default each layer on a memory gets another, in order of construction.
        table_bias: Adds one learned vector, from the same memory, to all of a table's rows. Models that score
            by a dot product need it. It takes a second, small lookup.

    Raises:
        TypeError: If a setting has the wrong type.
        ValueError: If a size is below 1, or the seed does not fit int64.

    Examples:
        >>> layer = hw.nn.HashedEmbedding(hw.Memory("4kB"), 8, scheme=hw.schemes.Robe(chunk=4))
        >>> chunks = layer.addresses(torch.tensor(7)).view(2, 4)
        >>> (chunks - chunks[:, :1]).tolist()
        [[0, 1, 2, 3], [0, 1, 2, 3]]
    """

    # A part of the format, and far from the ids that count or pad.
    TABLE_BIAS_IDS: ClassVar[range] = range(-0x61C8864680B58400, -0x61C8864680B58400 + 128)

    chunk: int | None = None
    _: KW_ONLY
    align: int | None = None
    signed: bool = True
    seed: int | None = None
    table_bias: bool = False

    def __post_init__(self) -> None:
        check_settings(self.chunk, self.align, self.signed, self.seed)
        if not isinstance(self.table_bias, bool):
            raise TypeError(f"table_bias must be True or False, not {self.table_bias!r}")

    def _layout(self, dim: int) -> Layout:
        return Layout("robe", *chunk_and_align(self.chunk, self.align, dim), self.signed)

    def _filled_in(self, dim: int, tables: tuple[str, ...], claim_seed: Callable[[int | None], int]) -> Self:
        chunk, align = chunk_and_align(self.chunk, self.align, dim)
        return replace(self, chunk=chunk, align=align, seed=claim_seed(self.seed))

    def _constants(self, dim: int, tables: tuple[str, ...]) -> Tensor:
        return table_salts(self.seed, tables)


def has_table_bias(scheme: object) -> bool:
    return isinstance(scheme, Robe) and scheme.table_bias
