"""Random offset block embeddings (ROBE; Desai, Chou and Shrivastava, 2022)."""

from dataclasses import KW_ONLY, dataclass

from hashweave.arguments import int64, positive


@dataclass(frozen=True)
class Robe:
    """Each chunk of a vector is a contiguous run of the memory, at a start hashed from the id.

    Args:
        chunk: elements in a run. By default a vector has about four chunks, of at least 4 elements.
        align: every start is a multiple of this. The default, the chunk, is the fastest.
        signed: multiplies each chunk by a hashed +1 or -1, so that collisions cancel on average.
        seed: by default each layer on a memory gets its own, in order of construction.
    """

    chunk: int | None = None
    _: KW_ONLY
    align: int | None = None
    signed: bool = True
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.chunk is not None:
            positive("chunk", self.chunk)
        if self.align is not None:
            positive("align", self.align)
        if self.seed is not None:
            int64("seed", self.seed)
        if not isinstance(self.signed, bool):
            raise TypeError(f"signed must be True or False, not {self.signed!r}")


def chunk_and_align(scheme: Robe, dim: int) -> tuple[int, int]:
    """The scheme's chunk and alignment for vectors of `dim` elements, with the defaults filled in."""
    if not isinstance(scheme, Robe):
        raise TypeError(f"scheme must be a hashweave.schemes.Robe instance, not {scheme!r}")
    chunk = int(scheme.chunk or max(4, (1 << (dim - 1).bit_length()) // 4))
    return chunk, int(scheme.align or chunk)
