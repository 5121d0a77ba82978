"""Locality-sensitive memory allocation (LMA; Desai, Pan, Sun, Chou and Shrivastava, 2021)."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hashweave.arguments import positive
from hashweave.schemes.base import Layout, Scheme, check_settings, chunk_and_align
from hashweave.schemes.hashing import GOLDEN, UNNAMED_TABLE, mix_all, table_salts
from hashweave.schemes.minhash import Signatures

# The constants are this header, each feature's salt, each feature's span of rows, the rows' ids with one
# spare, and each row's band words. A key from 1 to COUNT is a row, counted from 1. Any other is Robe's.
COUNT, BANDS, SPANS_AT, IDS_AT, BANDS_AT, FIRST_STEP, HEADER = range(7)


@dataclass(frozen=True)
class Lma(Scheme):
    """Gives shared chunks to ids that occur in the same samples. Other ids are hashed as by `Robe`.

    Args:
        signatures: From `minhash_signatures`. A collection of several tables takes a dict of table to them.
        chunk: Elements in a run. By default a vector has about four chunks, of at least 4 elements.
        hashes_per_chunk: Ids of Jaccard similarity J share a chunk with probability J ** hashes_per_chunk.
        align: Every start is a multiple of this. The default, the chunk, is the fastest.
        signed: Multiplies each chunk by a hashed +1 or -1, so that collisions cancel on average.
        seed: The hash's seed. By default each layer on a memory gets another, in order of construction.

    Raises:
        TypeError: If the signatures are no `Signatures`.
        ValueError: If they differ in their number of hashes, or have fewer than `hashes_per_chunk`.

    Examples:
        >>> baskets = [[1, 2, 7], [1, 2], [7, 9], [9]]
        >>> scheme = hw.schemes.Lma(hw.schemes.minhash_signatures(baskets))
        >>> layer = hw.nn.HashedEmbedding(hw.Memory("4kB"), 16, scheme=scheme)
        >>> one, two, nine = layer(torch.tensor([1, 2, 9]))
        >>> torch.equal(one, two), torch.equal(one, nine)  # 1 and 2 are never seen apart
        (True, False)
    """

    signatures: Signatures | Mapping[str, Signatures]
    chunk: int | None = None
    _: KW_ONLY
    hashes_per_chunk: int = 2
    align: int | None = None
    signed: bool = True
    seed: int | None = None

    def __post_init__(self) -> None:
        check_settings(self.chunk, self.align, self.signed, self.seed)
        needed = positive("hashes_per_chunk", self.hashes_per_chunk)
        if isinstance(self.signatures, Mapping):
            object.__setattr__(self, "signatures", dict(self.signatures))
        counts = set()
        for signatures in self._by_table("").values():
            if not isinstance(signatures, Signatures):
                raise TypeError(f"signatures must come from minhash_signatures, not be {type(signatures)}")
            counts.add(signatures.minhashes.shape[1])
        if len(counts) != 1:
            raise ValueError(f"signatures must all have one number of hashes, not {sorted(counts)}")
        if min(counts) < needed:
            raise ValueError(f"hashes_per_chunk is {needed}, but a signature has only {min(counts)} hashes")

    def __hash__(self) -> int:
        return hash((frozenset(self._by_table("").items()), self.chunk, self.seed))

    def _by_table(self, only_table: str) -> Mapping[str, Signatures]:
        return self.signatures if isinstance(self.signatures, Mapping) else {only_table: self.signatures}

    def _layout(self, dim: int) -> Layout:
        return Layout("lma", *chunk_and_align(self.chunk, self.align, dim), self.signed)

    def _filled_in(self, dim: int, tables: tuple[str, ...], claim_seed: Callable[[int | None], int]) -> Self:
        names = list(dict.fromkeys(tables))
        signatures = self._by_table(tables[0])
        if len(names) > 1 and not isinstance(self.signatures, Mapping):
            raise ValueError(f"tables {names} have ids of their own: give Lma a dict of table to signatures")
        unknown = [name for name in signatures if name not in names]
        if unknown:
            raise ValueError(f"there are signatures for {unknown}, but the layer's tables are {names}")
        chunk, align = chunk_and_align(self.chunk, self.align, dim)
        return replace(self, signatures=signatures, chunk=chunk, align=align, seed=claim_seed(self.seed))

    def _band_words(self, signatures: Signatures, chunks: int) -> np.ndarray:
        """[ids, bands]: a word for each run of `hashes_per_chunk` MinHashes that a chunk will use."""
        minhashes = signatures.minhashes.numpy().view(np.uint32)
        length = self.hashes_per_chunk
        bands = min(chunks, minhashes.shape[1] // length)
        # No table's name goes in, so that similar ids of different tables share chunks too.
        words = np.full(
            (len(minhashes), bands), table_salts(self.seed, UNNAMED_TABLE).numpy().view(np.uint64)
        )
        for index in range(length):
            words = mix_all((words ^ minhashes[:, index : bands * length : length]) + GOLDEN)
        return words.view(np.int64)

    def _constants(self, dim: int, tables: tuple[str, ...]) -> Tensor:
        by_table = self._by_table(tables[0])
        chunks = -(-dim // self._layout(dim).chunk)
        spans = {}
        count = 0
        for table, signatures in by_table.items():
            spans[table] = (count, count + len(signatures.ids))
            count += len(signatures.ids)
        words = np.concatenate([self._band_words(signatures, chunks) for signatures in by_table.values()])
        spans_at = HEADER + len(tables)
        ids_at = HEADER + 3 * len(tables)
        parts: list[Any] = [
            [count, words.shape[1], spans_at, ids_at, ids_at + count + 1, (1 << count.bit_length()) // 2],
            table_salts(self.seed, tables).numpy(),
            [edge for table in tables for edge in spans.get(table, (0, 0))],
            *(signatures.ids.numpy() for signatures in by_table.values()),
            [0],
            words.ravel(),
        ]
        return torch.from_numpy(np.concatenate(parts, dtype=np.int64))
