"""Hashed forms of torch's Embedding and EmbeddingBag."""

from torch import Tensor

from hashweave.memory import Memory
from hashweave.nn.base import HashedTables
from hashweave.ops.prepare import reshaped, single_ids, table_bags
from hashweave.schemes.base import Scheme
from hashweave.schemes.hashing import UNNAMED_TABLE
from hashweave.schemes.robe import Robe


class _HashedTable(HashedTables):
    def addresses(self, ids: Tensor) -> Tensor:
        """Find where each element of the ids' vectors lies in the memory.

        Args:
            ids: Ids of any shape.

        Returns:
            Int64 [..., embedding_dim]: indices into the flattened `memory.weight`. With `Codes`, each stage's
            follow those of the one before. A table's bias lies at those of `Robe.TABLE_BIAS_IDS`.

        Raises:
            ValueError: If the layer has no memory.
        """
        return self._addresses(ids, 0)

    def materialize(self, num_embeddings: int) -> Tensor:
        """Build the plain table of ids 0, 1, ..., through which gradients reach the memory.

        Args:
            num_embeddings: The number of rows.

        Returns:
            [num_embeddings, embedding_dim].
        """
        return self._materialize(num_embeddings, 0)


class HashedEmbedding(_HashedTable):
    """An embedding whose vectors are read from a shared memory. Every int64 is a valid id.

    Args:
        memory: The memory to read, which other layers may share. None with `RandomSigns`.
        embedding_dim: The length of a vector.
        scheme: Where each id's weights lie in the memory. By default `Robe(table_bias=True)`.
        padding_idx: An id that gives zeros and gets no gradient.
        scale: Multiplies every vector.
        sparse: Gives the memory a sparse gradient, so that a step moves only the rows that were read.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a setting is out of range, or the memory is smaller than one chunk.

    Examples:
        >>> layer = hw.nn.HashedEmbedding(hw.Memory("4kB"), 16, padding_idx=0)
        >>> vectors = layer(torch.tensor([0, 7, 10**15]))
        >>> vectors.shape
        torch.Size([3, 16])
        >>> vectors.any(dim=1).tolist()
        [False, True, True]
        >>> torch.equal(layer.materialize(8)[7], vectors[1])
        True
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
        scheme = Robe(table_bias=True) if scheme is None else scheme
        super().__init__(
            memory, UNNAMED_TABLE, embedding_dim, scheme, padding_idx=padding_idx, scale=scale, sparse=sparse
        )

    def forward(self, input: Tensor) -> Tensor:
        """Look up each id's vector.

        Args:
            input: Int32 or int64 ids of any shape.

        Returns:
            [..., embedding_dim].

        Raises:
            TypeError: If the ids are not an int32 or int64 tensor.
            ValueError: If shapes, offsets or devices do not fit.
        """
        weight = self._weight()
        vectors = self._look_up(weight, single_ids(input, self._constants_beside(weight)))
        return reshaped(vectors, *input.shape, self._lookup.dim)


class HashedEmbeddingBag(_HashedTable):
    """Pools bags of ids, whose vectors are read from a shared memory.

    It is called as `torch.nn.EmbeddingBag` is, and every int64 is a valid id.

    Args:
        memory: The memory to read, which other layers may share. None with `RandomSigns`.
        embedding_dim: The length of a vector.
        scheme: Where each id's weights lie in the memory. By default `Robe()`.
        mode: How a bag is pooled: "sum", "mean" or "max". An empty bag gives zeros.
        padding_idx: An id that gives zeros, counts in no mean and gets no gradient.
        include_last_offset: `offsets` ends with the end of the last bag. Ids past that are left out.
        scale: Multiplies every vector.
        sparse: Gives the memory a sparse gradient, so that a step moves only the rows that were read.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a setting is out of range, or the memory is smaller than one chunk.

    Examples:
        >>> layer = hw.nn.HashedEmbeddingBag(hw.Memory("4kB"), 16, mode="mean")
        >>> pooled = layer(torch.tensor([1, 2, 3]), offsets=torch.tensor([0, 2]))  # [1, 2] and [3]
        >>> table = layer.materialize(4)
        >>> torch.allclose(pooled, torch.stack([table[1:3].mean(0), table[3]]))
        True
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
        """Whether `offsets` ends with the end of the last bag."""
        return self._lookup.include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pool each bag's vectors.

        Args:
            input: Int32 or int64 ids: [bags, length], or flat with `offsets`.
            offsets: The start of each bag among flat ids, or None for ids of [bags, length].
            per_sample_weights: A factor for each id, shaped as the ids. It needs mode="sum".

        Returns:
            [bags, embedding_dim].

        Raises:
            TypeError: If the ids are not an int32 or int64 tensor.
            ValueError: If shapes, offsets or devices do not fit.
        """
        weight = self._weight()
        bags = table_bags(input, offsets, per_sample_weights, self._constants_beside(weight))
        return self._look_up(weight, bags, squeezes=True)
