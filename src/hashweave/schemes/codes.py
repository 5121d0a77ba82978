"""Learned addresses: an id's vector is the sum of the codebook rows that its codes name."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hashweave.arguments import int64, integer, positive
from hashweave.memory import Memory
from hashweave.schemes import packed_codes, static_function
from hashweave.schemes.base import Layout, Scheme
from hashweave.schemes.bits import WORD_BITS
from hashweave.schemes.hashing import mix_all, table_salt, unmix_all
from hashweave.sizes import format_size

MAX_BITS = 16
MAX_CODES = 2**packed_codes.COUNT_BITS - 1  # of a vector
MAX_ID_BITS = 32  # of all codes of an id
# For ids, the constants are these words for each feature, and then each table's static function.
SALT, SHARDS, SHARDS_AT, CELLS_AT, CELL_BITS, CODE_BITS, KNOWN_KEY, UNKNOWN_KEY = range(8)
PER_FEATURE = 8
# An id's key is its codes in the upper half. Below are its table's first slot, and below that `bits`.
WIDTH_BITS = 5
_MAX_SLOTS = 2 ** (WORD_BITS - MAX_ID_BITS - WIDTH_BITS)

Batches = tuple[Any, Any] | Iterable[tuple[Any, Any]]


class IdTable(NamedTuple):
    """The codes of one table's ids."""

    bits: int
    fingerprint_bits: int
    shards: int
    words: Tensor  # the static function's


def _in_range(name: str, value: Any, low: int, high: int) -> int:
    number = integer(name, value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {number}")
    return number


def _width_for(table: str, name: str, widths: int | Mapping[str, int], low: int) -> int:
    width = widths.get(table) if isinstance(widths, Mapping) else widths
    return _in_range(f"the {name} of table {table!r}" if table else name, width, low, MAX_BITS)


def _integers(name: str, values: Any) -> np.ndarray:
    array = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {array.dtype}")
    return array


def _checked_codes(values: Any, bits: int) -> np.ndarray:
    """Return them as [count, stages, chunks]."""
    codes = _integers("codes", values)
    if not 1 <= codes.ndim <= 3 or 0 in codes.shape[1:]:
        shapes = "[count], [count, stages] or [count, stages, chunks]"
        raise ValueError(f"codes must be {shapes}, not {list(codes.shape)}")
    if codes.size and not 0 <= codes.min() <= codes.max() < 2**bits:
        found = f"they run from {codes.min()} to {codes.max()}"
        raise ValueError(f"codes of {bits} bits must be from 0 to {2**bits - 1}, but {found}")
    return codes.reshape(*codes.shape, *[1] * (3 - codes.ndim))


def _cell_values(
    batches: Batches, salt: int, bits: int, fingerprint_bits: int, shapes: set[tuple[int, ...]]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each batch's keys, and their codes below their fingerprints. Note the codes' shapes."""
    is_one_batch = isinstance(batches, tuple) and not all(isinstance(part, tuple) for part in batches)
    for batch in [batches] if is_one_batch else batches:
        if not isinstance(batch, tuple) or len(batch) != 2:
            raise TypeError("a table takes a tuple (ids, codes), or an iterable of such tuples")
        ids = _integers("ids", batch[0])
        codes = _checked_codes(batch[1], bits)
        if ids.shape != codes.shape[:1]:
            raise ValueError(f"the codes are of {len(codes)} ids, but the ids are {list(ids.shape)}")
        shapes.add(codes.shape[1:])
        count = codes.shape[1] * codes.shape[2]
        if len(shapes) > 1:
            raise ValueError(f"all codes must have one count of stages and chunks, not {sorted(shapes)}")
        if count * bits > MAX_ID_BITS:
            raise ValueError(f"an id's codes can take {MAX_ID_BITS} bits, and not {count} times {bits}")
        keys = mix_all((ids.astype(np.int64) ^ salt).view(np.uint64))
        values = (keys % 2**fingerprint_bits).astype(np.int64) << count * bits
        for index, column in enumerate(codes.reshape(len(ids), count).T):
            values |= column.astype(np.int64) << index * bits
        yield keys, values


class Codes(Scheme):
    """Learned addresses. A vector is the sum of one codebook row for each stage, and its codes name those.

    The codebooks are the memory. With several chunks, each part of a vector has codes and codebooks of its
    own, as in product quantisation. This constructor is for the rows of a plain table, and `for_ids` for any
    64-bit ids. `hashweave.quantize` learns both codes and codebooks from a trained model.

    Args:
        codes: Integers of [rows], [rows, stages] or [rows, stages, chunks], each below `2 ** bits`.
        bits: The width of a code, from 1 to 16.
        stages: How many stages each row keeps: at most four evenly spaced counts, such as 0, 2, 4 and 6. A
            stage that a row lacks costs it no bits, and reads the codebook's last row. By default all.

    Raises:
        TypeError: If the codes or the stages are no integers.
        ValueError: If there are no rows, or a value or a shape is out of range.

    Examples:
        >>> scheme = hw.schemes.Codes(torch.tensor([[0, 1], [1, 1], [1, 0]]), bits=1)
        >>> memory = scheme.new_memory(1)
        >>> scheme.codebooks(memory).data[:, 0, :2, 0] = torch.tensor([[10.0, 20.0], [1.0, 2.0]])
        >>> hw.nn.HashedEmbedding(memory, 1, scheme=scheme)(torch.arange(3)).tolist()
        [[12.0], [22.0], [21.0]]
    """

    _stages: int
    _chunks: int
    _seed = 0
    _packed: Tensor | None = None  # of a plain table
    _by_table: Mapping[str, IdTable] = {}

    def __init__(self, codes: Any, bits: int, *, stages: Any = None) -> None:
        bits = _in_range("bits", bits, 1, MAX_BITS)
        codes = _checked_codes(codes, bits)
        rows, self._stages, self._chunks = codes.shape
        if not rows or self._stages * self._chunks > MAX_CODES:
            raise ValueError(f"codes need a row, of at most {MAX_CODES:,} codes, but are {list(codes.shape)}")
        kept = np.broadcast_to(self._stages, rows) if stages is None else _integers("stages", stages)
        if kept.shape != (rows,) or not 0 <= kept.min() <= kept.max() <= self._stages:
            raise ValueError(f"stages must have a count from 0 to {self._stages} for each of {rows} rows")
        self._packed = torch.from_numpy(packed_codes.pack_rows(codes, bits, kept))

    @classmethod
    def for_ids(
        cls,
        tables: Batches | Mapping[str, Batches],
        bits: int | Mapping[str, int],
        *,
        fingerprint_bits: int | Mapping[str, int] = 4,
        seed: int = 0,
    ) -> Self:
        """Store codes for any 64-bit ids, without the ids. Each stored bit takes about 1.11.

        Any other id reads its table's default vector, which is the sum of the codebooks' last rows. But one
        in `2 ** fingerprint_bits` of those passes for a known id, and gets random codes.

        Args:
            tables: A tuple of distinct ids and their codes, or an iterable of such tuples, which is read once
                and sorted in a temporary file. For a collection, a dict of table to either. The codes are
                shaped as for the constructor, and those of one id take at most 32 bits.
            bits: The width of a code, from 1 to 16, or a dict of table to that.
            fingerprint_bits: Stored for each id beside its codes, from 0 to 16, or a dict of table to that.
            seed: The hash's seed.

        Returns:
            The scheme.

        Raises:
            TypeError: If ids or codes are no integers, or do not come as tuples.
            ValueError: If an id stands twice in its table, or a value or a shape is out of range.

        Examples:
            >>> scheme = hw.schemes.Codes.for_ids(([7, 10**15], [3, 0]), bits=2, fingerprint_bits=16)
            >>> layer = hw.nn.HashedEmbedding(scheme.new_memory(1), 1, scheme=scheme)
            >>> layer.addresses(torch.tensor([7, 10**15, 8])).tolist()  # row 4 is the default
            [[3], [0], [4]]
        """
        seed = int64("seed", seed)
        shapes: set[tuple[int, ...]] = set()
        by_table = {}
        for name, batches in tables.items() if isinstance(tables, Mapping) else [("", tables)]:
            if not isinstance(name, str):
                raise TypeError(f"tables are named by strings, not by {name!r}")
            width = _width_for(name, "bits", bits, 1)
            fingerprint = _width_for(name, "fingerprint_bits", fingerprint_bits, 0)
            salt = table_salt(seed, name)
            cells = _cell_values(batches, salt, width, fingerprint, shapes)
            by_table[name] = _id_table(name, salt, cells, width, fingerprint, shapes)
        if not shapes:
            raise ValueError("there are no tables")
        return cls._restore(*shapes.pop(), seed=seed, by_table=by_table)

    @classmethod
    def _restore(cls, stages: int, chunks: int, **stored: Any) -> Self:
        """Take `packed`, or `seed` and `by_table`. Raise unless the kernels would stay inside them."""
        scheme = cls.__new__(cls)
        vars(scheme).update({f"_{name}": value for name, value in stored.items()})
        scheme._stages = stages
        scheme._chunks = chunks
        if not (stages > 0 and chunks > 0 and stages * chunks <= MAX_CODES and scheme._are_words_sound()):
            raise ValueError("the saved codes are damaged")
        if scheme._by_table and scheme._slots_before(None) >= _MAX_SLOTS:
            raise ValueError(f"the codebooks of ids can have {_MAX_SLOTS:,} rows in all")
        return scheme

    def _are_words_sound(self) -> bool:
        if self._packed is not None:
            words = self._packed.numpy()
            return (
                packed_codes.are_sound(words, self._stages)
                and words[packed_codes.CHUNKS] == self._chunks
                and 1 <= words[packed_codes.BITS] <= MAX_BITS
            )
        count = self._stages * self._chunks
        return bool(self._by_table) and all(
            1 <= bits <= min(MAX_BITS, MAX_ID_BITS // count)
            and 0 <= fingerprint_bits <= MAX_BITS
            and static_function.are_sound(words.numpy(), shards, count * bits + fingerprint_bits)
            for bits, fingerprint_bits, shards, words in self._by_table.values()
        )

    @property
    def stages(self) -> int:
        """How many codebook rows add up to a vector."""
        return self._stages

    @property
    def chunks(self) -> int:
        """Into how many parts a vector is cut."""
        return self._chunks

    @property
    def nbytes(self) -> int:
        """The size of the codes and fingerprints, with all that finds them. The codebooks are not in it."""
        if self._packed is not None:
            return self._packed.nbytes
        return sum(table.words.nbytes for table in self._by_table.values())

    def _bits_by_table(self) -> dict[str, int]:
        if self._packed is not None:
            return {"": self._packed.numpy().item(packed_codes.BITS)}
        return {name: table.bits for name, table in self._by_table.items()}

    def _slots_before(self, table: str | None) -> int:
        """Return where a table's codebooks start, or for None where the last ones end."""
        slots = 0
        for name, bits in self._bits_by_table().items():
            if name == table:
                break
            slots += self._stages * self._chunks * (2**bits + 1)
        return slots

    def new_memory(
        self, embedding_dim: int, *, dtype: torch.dtype | None = None, device: Any = None
    ) -> Memory:
        """Make a memory of random codebooks. A layer with this scheme needs one of exactly that size.

        Args:
            embedding_dim: The length of a vector.
            dtype: The memory's dtype.
            device: Where it is made.

        Returns:
            The memory.

        Raises:
            ValueError: If the chunks do not divide `embedding_dim`.
        """
        numel = self._layout(positive("embedding_dim", embedding_dim)).codebook_numel
        return Memory(numel=numel, dtype=dtype, device=device)

    def codebooks(self, memory: Memory | Tensor, table: str = "") -> Tensor:
        """View one table's codebooks.

        Args:
            memory: One that suits the scheme, or its weight.
            table: The table's name, in a collection.

        Returns:
            [stages, chunks, 2 ** bits + 1, embedding_dim / chunks]. The last rows are for missing codes.

        Raises:
            ValueError: If there is no such table, or the memory has another size than `new_memory` gives.
        """
        self._check_tables((table,))
        weight = memory.weight if isinstance(memory, Memory) else memory
        slots = self._slots_before(None)
        if weight.numel() % slots:
            raise ValueError(f"a memory of {weight.numel()} elements does not hold {slots} codebook rows")
        shape = (self._stages, self._chunks, 2 ** self._bits_by_table()[table] + 1)
        rows = weight.view(slots, -1).narrow(0, self._slots_before(table), shape[0] * shape[1] * shape[2])
        return rows.unflatten(0, shape)

    def _check_tables(self, tables: tuple[str, ...]) -> None:
        known = self._bits_by_table()
        missing = sorted(set(tables) - known.keys())
        if missing and list(known) == [""]:
            raise ValueError("a collection needs codes from Codes.for_ids, with a dict of table to codes")
        if missing:
            raise ValueError(f"there are codes for the tables {list(known)}, but none for {missing}")

    def _layout(self, dim: int) -> Layout:
        chunk, rest = divmod(dim, self._chunks)
        if rest:
            raise ValueError(f"codes of {self._chunks} chunks cannot cut vectors of {dim} elements evenly")
        sizes = {"stages": self._stages, "codebook_numel": self._slots_before(None) * chunk}
        if self._packed is None:
            return Layout("id codes", chunk, chunk, False, **sizes)
        return Layout("row codes", chunk, chunk, False, self._packed.numpy().item(packed_codes.ROWS), **sizes)

    def _filled_in(self, dim: int, tables: tuple[str, ...], claim_seed: Callable[[int | None], int]) -> Self:
        self._check_tables(tables)
        return self

    def _header(self, tables: tuple[str, ...], starts: Mapping[str, int]) -> Tensor:
        """`starts` tells where among the constants each table's words lie."""
        headers = {}
        for name, at in starts.items():
            bits, fingerprint_bits, shards, _ = self._by_table[name]
            code_bits = self._stages * self._chunks * bits
            first = self._slots_before(name)
            # With codes of 0, an unknown id reads `2 ** bits` rows further on: the last of each codebook.
            keys = [slot << WIDTH_BITS | bits for slot in (first, first + 2**bits)]
            places = [shards, at, WORD_BITS * (at + shards + 1)]
            headers[name] = [table_salt(self._seed, name), *places, code_bits + fingerprint_bits, code_bits]
            headers[name] += keys
        return torch.tensor([headers[name] for name in tables], dtype=torch.int64, device="cpu").flatten()

    def _constants(self, dim: int, tables: tuple[str, ...]) -> Tensor:
        self._check_tables(tables)
        if self._packed is not None:
            return self._packed
        words = {name: self._by_table[name].words for name in tables}
        starts = itertools.accumulate(map(len, words.values()), initial=PER_FEATURE * len(tables))
        header = self._header(tables, dict(zip(words, starts, strict=False)))
        spare = header.new_zeros(1)  # for reads that overhang
        return torch.cat([header, *words.values(), spare])

    def _constants_within(self, stored: Tensor, room: int, dim: int, tables: tuple[str, ...]) -> Tensor:
        if self._packed is not None:
            return self._packed
        origin = stored.storage_offset()
        header = self._header(
            tables, {name: int(self._by_table[name].words.storage_offset() - origin) for name in tables}
        )
        stored[:room][: len(header)] = header
        return stored

    def __repr__(self) -> str:
        kind = "ids" if self._packed is None else f"{int(self._packed[packed_codes.ROWS]):,} rows"
        return f"Codes({kind}, stages={self._stages}, chunks={self._chunks}, in {format_size(self.nbytes)})"


def _id_table(
    name: str,
    salt: int,
    cells: Iterator[tuple[np.ndarray, np.ndarray]],
    bits: int,
    fingerprint_bits: int,
    shapes: set[tuple[int, ...]],
) -> IdTable:
    first = list(itertools.islice(cells, 1))  # which tells the shape
    if not first:
        raise ValueError(f"table {name!r} has no batch of ids. Was the iterable read before?")
    ((stages, chunks),) = shapes
    try:
        cell_bits = stages * chunks * bits + fingerprint_bits
        shards, words = static_function.build(itertools.chain(first, cells), cell_bits)
    except static_function.RepeatedKeyError as error:
        where = f" in table {name!r}" if name else ""
        id_ = unmix_all(np.array([error.key], np.uint64)).view(np.int64)[0] ^ salt
        raise ValueError(f"id {id_} stands twice{where}") from None
    return IdTable(bits, fingerprint_bits, shards, torch.from_numpy(words))
