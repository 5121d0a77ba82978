"""Hashed forms of torch's Embedding and EmbeddingBag."""

from torch import Tensor

from hashweave.memory import Memory
from hashweave.nn.base import HashedTables
from hashweave.ops.prepare import reshaped, single_ids, table_bags
from hashweave.schemes.base import Scheme
from hashweave.schemes.hashing import UNNAMED_TABLE


class _HashedTable(HashedTables):
    def addresses(self, ids: Tensor) -> Tensor:
        """[..., dim]: the index in the flat memory of each element of the ids' vectors."""
        return self._addresses(ids, 0)

    def materialize(self, num_embeddings: int) -> Tensor:
        """[num_embeddings, dim]: the vectors of ids 0, 1, ..., as a differentiable table."""
        return self._materialize(num_embeddings, 0)


class HashedEmbedding(_HashedTable):
    """Maps ids of any shape to [..., embedding_dim]. Every int64 is a valid id.

    Args:
        padding_idx: this id gives zeros and gets no gradient.
        scale: multiplies every vector.
        sparse: gives the memory a sparse gradient, so that a step moves only the rows that were read.
    """

    def __init__(
        self,
        memory: Memory | None,
        embedding_dim: int,
        *,
        scheme: Scheme | None = None,
        padding_idx: int | None = None,
        scale: float = 1.0,
        sparse: bool = False,
    ) -> None:
        super().__init__(
            memory, UNNAMED_TABLE, embedding_dim, scheme, padding_idx=padding_idx, scale=scale, sparse=sparse
        )

    def forward(self, input: Tensor) -> Tensor:
        weight = self._weight()
        vectors = self._look_up(weight, single_ids(input, self._constants_beside(weight)))
        return reshaped(vectors, *input.shape, self._lookup.dim)


class HashedEmbeddingBag(_HashedTable):
    """Pools bags of ids into [bags, embedding_dim]. It is called as `torch.nn.EmbeddingBag` is.

    Args:
        mode: "sum", "mean" or "max". An empty bag gives zeros.
        padding_idx: this id is left out of its bag, and out of a mean's count.
        include_last_offset: `offsets` ends with the end of the last bag. Ids past that are left out.
        scale: multiplies every vector.
        sparse: gives the memory a sparse gradient, so that a step moves only the rows that were read.
    """

    def __init__(
        self,
        memory: Memory | None,
        embedding_dim: int,
        *,
        scheme: Scheme | None = None,
        mode: str = "sum",
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        scale: float = 1.0,
        sparse: bool = False,
    ) -> None:
        super().__init__(
            memory,
            UNNAMED_TABLE,
            embedding_dim,
            scheme,
            mode=mode,
            padding_idx=padding_idx,
            include_last_offset=include_last_offset,
            scale=scale,
            sparse=sparse,
        )

    @property
    def include_last_offset(self) -> bool:
        return self._lookup.include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        weight = self._weight()
        bags = table_bags(input, offsets, per_sample_weights, self._constants_beside(weight))
        return self._look_up(weight, bags, squeezes=True)
