"""A filter of frequent ids, and Robe behind it. docs/formats.md states the filter's hash."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hashweave.arguments import int64, positive
from hashweave.schemes.base import Layout, Scheme
from hashweave.schemes.counting import KEYS_IN_A_RUN, DeviceCounter, Ranking, count_keys, scratch_file
from hashweave.schemes.hashing import GOLDEN, as_int64, mix, mix_all, table_salt
from hashweave.schemes.robe import Robe
from hashweave.sizes import format_size, parse_size

PROBES = 4  # bits of one word, so that an id costs one read
_WORD_BITS = 64
_MAX_WORDS = 2**32 - 1
_FILTER_SEEDS = 0xAD317  # keeps a filter's hash apart from that of a layer with the same seed

# The constants are the count of words and their start, these four for each feature, and then the words.
WORD_COUNT, WORDS_AT, SALT, FILTER_SALT, IS_FILTERED, DEFAULT_KEY = range(6)
PER_FEATURE = 4

Ids = Mapping[str, Any]


@functools.lru_cache(2**16)
def _filter_salt(seed: int, table: str) -> int:
    if not isinstance(table, str):
        raise TypeError(f"tables are named by strings, not by {table!r}")
    return table_salt(seed ^ _FILTER_SEEDS, table)


def _flat_ids(table: str, ids: Any) -> np.ndarray:
    values = ids.numpy(force=True) if isinstance(ids, Tensor) else np.asarray(ids)
    if values.size and values.dtype.kind != "i":
        raise TypeError(f"the ids of table {table!r} must be signed integers, not {values.dtype}")
    return values.reshape(-1)


def _is_for_a_gpu(ids: Any) -> bool:
    return isinstance(ids, Tensor) and ids.is_cuda and ids.dtype in (torch.int32, torch.int64)


def _int64_parts(ids: Tensor) -> Iterable[Tensor]:
    if ids.dim() == 1 and ids.dtype == torch.int64 and ids.numel() <= KEYS_IN_A_RUN:
        return [ids]  # the host's time for three more calls would outlast the GPU's
    return (part.long() for part in ids.reshape(-1).split(KEYS_IN_A_RUN))


def _keys(ids: np.ndarray, salt: int) -> np.ndarray:
    return mix_all((ids.astype(np.int64) ^ salt).view(np.uint64))


def _places(keys: np.ndarray, word_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each key's word, and its bits in that."""
    bits = np.zeros_like(keys)
    for probe in range(PROBES):
        bits |= np.uint64(1) << (keys >> 6 * probe & 63)
    return ((keys >> 32) * word_count >> 32).astype(np.int64), bits


def _rank(ranking: Ranking, keys: Iterable[np.ndarray], min_count: int, previous: "Admission | None") -> int:
    """Adds the keys that qualify, and returns how many of them `previous` lacks."""
    newcomers = 0
    for tallies in count_keys(keys):
        was_in = np.zeros(len(tallies), bool) if previous is None else previous._holds(tallies["key"])
        qualifies = (tallies["count"] >= min_count) | was_in
        tallies["count"] = 2 * tallies["count"] + was_in  # which may be chance, so it only breaks ties
        ranking.add(tallies[qualifies])
        newcomers += int(np.count_nonzero(qualifies & ~was_in))
    return newcomers


def _false_admissions(words: np.ndarray) -> np.ndarray:
    """For each word, the chance that it admits an id that was never put in."""
    return (np.bitwise_count(words).astype(np.float32) / _WORD_BITS) ** PROBES


def _keep_what_fits(words: np.ndarray, earlier: np.ndarray, bits_per_id: int) -> float:
    """Adds the earlier words, as far as the filter stays no fuller than a full one. Returns the share added.

    A filter cannot name its ids, so it drops the earlier ones of whole words. The fullest go first, which are
    those that have gone longest without a clearing. So the longer an id is absent, the likelier it is to go.
    """
    loads = np.arange(4 * _WORD_BITS)
    mean = _WORD_BITS / bits_per_id
    chances = np.exp(np.cumsum(np.log(mean / loads.clip(min=1))) - math.log(mean) - mean)  # Poisson's
    limit = chances @ (1 - (1 - 1 / _WORD_BITS) ** (PROBES * loads)) ** PROBES
    costs = _false_admissions(words | earlier) - _false_admissions(words)
    spare = limit * len(words) - _false_admissions(words).sum(dtype=np.float64)
    if costs.sum(dtype=np.float64) <= max(spare, 0):
        words |= earlier
        return 1.0
    order = costs.argsort(kind="stable")
    added = order[costs[order].cumsum(dtype=np.float64) <= max(spare, 0)]
    absent = np.bitwise_count(earlier & ~words)
    words[added] |= earlier[added]
    return float(absent[added].sum() / absent.sum())


class FullFilterWarning(UserWarning):
    pass


class Admission:
    """The most frequent ids of some tables, as a Bloom filter. Other ids read their table's default vector.

    Args:
        ids: A dict of table to ids of any shape, or an iterable of such dicts. They are read once, and
            counted exactly, with a temporary file if there are many. Ids on a GPU are counted there.
        size: Bytes, as a count or as text such as "4MB".
        min_count: An id that is seen fewer times is not admitted.
        bits_per_id: Bounds how many ids fit. With 6, a full filter lets in about 8% of the others too.
        most_room: If given, the filter takes no more of `size` than this many times the qualifying ids need.
        previous: An earlier filter, whose ids stay admitted. It grows by whole multiples, as far as `size`
            and `most_room` allow. Only once it is full does it drop ids that `ids` lack, with a warning.
        seed: The hash's seed. By default 0, or that of `previous`.

    Raises:
        TypeError: If `ids` are not dicts of table to signed integers.
        ValueError: If there are no ids, `size` holds none, or the seed is not that of `previous`.

    Examples:
        >>> admission = hw.Admission({"item": torch.tensor([7, 7, 8, 9])}, "1kB")
        >>> admission.admits(torch.tensor([7, 8]), "item").tolist()
        [True, False]
        >>> layer = hw.nn.HashedEmbeddingCollection(hw.Memory("4kB"), ["item"], 16, admission=admission)
        >>> torch.equal(*layer(torch.tensor([[8], [12345]])))  # both read the default vector
        True
    """

    _words: Tensor
    _salts: tuple[int, ...]  # of the tables that were counted

    def __init__(
        self,
        ids: Ids | Iterable[Ids],
        size: int | str,
        *,
        min_count: int = 2,
        bits_per_id: int = 6,
        most_room: int | None = None,
        previous: "Admission | None" = None,
        seed: int | None = None,
    ) -> None:
        max_words = min(parse_size(size) * 8 // _WORD_BITS, _MAX_WORDS)
        min_count = positive("min_count", min_count)
        bits_per_id = positive("bits_per_id", bits_per_id)
        most_room = None if most_room is None else positive("most_room", most_room)
        if max_words * _WORD_BITS < bits_per_id:
            raise ValueError(
                f"a filter of size {size!r} has no room for an id: it grows by 8 bytes at a time"
            )
        if not isinstance(previous, Admission | None):
            raise TypeError(f"previous must be an Admission, not {type(previous).__name__}")
        if previous is not None and seed not in (None, previous._seed):
            raise ValueError(f"the seed must be that of the previous filter, {previous._seed}, not {seed}")
        self._seed: int = int64("seed", seed or 0) if previous is None else previous._seed
        salts: set[int] = set()
        with scratch_file() as file:
            ranking = Ranking(file)
            keys = self._stream_keys(ids, salts, 1 if previous else min_count)
            newcomers = _rank(ranking, keys, min_count, previous)
            if not salts:
                raise ValueError("there are no ids to count. Was the iterable read before?")
            count = len(ranking) if previous is None else previous.count + newcomers
            if most_room is not None:
                wanted = math.ceil(most_room * count * bits_per_id / _WORD_BITS)
                max_words = min(max_words, max(wanted, 1 if previous is None else len(previous._words)))
            kept = None if previous is None else previous._grown(max_words)
            words = np.zeros(max_words if kept is None else len(kept), np.uint64)
            self._count = min(len(ranking), len(words) * _WORD_BITS // bits_per_id)
            for admitted in ranking.top(self._count):
                np.bitwise_or.at(words, *_places(admitted, len(words)))
        if previous is not None:
            share = 0.0
            if kept is not None and count * bits_per_id <= len(words) * _WORD_BITS:
                words |= kept
                share = 1.0
            elif kept is not None:
                share = _keep_what_fits(words, kept, bits_per_id)
            self._count += round(share * max(0, count - len(ranking)))
            if share < 1:
                previous._report_eviction(salts, share)
            salts |= set(previous._salts)
        self._words = torch.from_numpy(words.view(np.int64))
        self._salts = tuple(sorted(salts))

    @classmethod
    def _restore(cls, seed: int, count: int, salts: tuple[int, ...], words: Tensor) -> Self:
        if not len(words):
            raise ValueError("a saved admission filter is damaged: it has no words")
        restored = cls.__new__(cls)
        restored._seed = seed
        restored._count = count
        restored._salts = salts
        restored._words = words
        return restored

    def _stream_keys(self, ids: Ids | Iterable[Ids], salts: set[int], min_count: int) -> Iterator[np.ndarray]:
        """Yield the ids' keys.

        A GPU that has counted them all leaves out those seen under `min_count` times.
        """
        counters: dict[torch.device, DeviceCounter] = {}
        has_given_some = False
        for keys in self._host_keys(ids, salts, counters):
            has_given_some = True
            yield keys
        for counter in counters.values():
            yield counter.emptied(1 if has_given_some or len(counters) > 1 else min_count)

    def _host_keys(
        self, ids: Ids | Iterable[Ids], salts: set[int], counters: dict[torch.device, DeviceCounter]
    ) -> Iterator[np.ndarray]:
        """Yield the keys of the CPU's ids, and the runs that overflow a GPU's counter."""
        for batch in ids if isinstance(ids, Iterable) and not isinstance(ids, Mapping | Tensor) else [ids]:
            if not isinstance(batch, Mapping):
                raise TypeError(
                    f"ids must be a dict of table to ids, or an iterable of those, not {type(batch).__name__}"
                )
            for table, values in batch.items():
                salt = _filter_salt(self._seed, table)
                salts.add(salt)
                if _is_for_a_gpu(values):
                    if values.device not in counters:
                        counters[values.device] = DeviceCounter(values.device)
                    for part in _int64_parts(values):
                        yield from counters[values.device].add(part ^ salt)
                    continue
                flat = _flat_ids(table, values)
                for at in range(0, len(flat), KEYS_IN_A_RUN):
                    yield _keys(flat[at : at + KEYS_IN_A_RUN], salt)

    def _holds(self, keys: np.ndarray) -> np.ndarray:
        indices, bits = _places(keys, len(self._words))
        return self._words.numpy().view(np.uint64)[indices] & bits == bits

    def _grown(self, max_words: int) -> np.ndarray | None:
        """Repeat each word as often as fits, or return None.

        A key's place is a fraction, so all keys stay.
        """
        factor = max_words // len(self._words)
        return self._words.numpy().view(np.uint64).repeat(factor) if factor else None

    def _report_eviction(self, salts: set[int], share: float) -> None:
        full = f"the previous filter, {self}, has no room for the new ids"
        missing = set(self._salts) - salts
        if missing:
            raise ValueError(f"{full}, and to make some, {len(missing)} more of its tables must be counted")
        dropped = math.ceil(100 - 100 * share)
        warnings.warn(
            f"{full}. The new one drops about {dropped}% of its ids that were not seen again",
            FullFilterWarning,
            stacklevel=3,
        )

    def _has_counted(self, table: str) -> bool:
        return _filter_salt(self._seed, table) in self._salts

    @property
    def count(self) -> int:
        """How many ids were put in."""
        return self._count

    @property
    def nbytes(self) -> int:
        """The filter's size in bytes."""
        return self._words.nbytes

    def admits(self, ids: Tensor, table: str) -> Tensor:
        """Test which ids get their own vectors. In a table that was not counted, all do.

        Args:
            ids: Signed integers of any shape.
            table: The table's name.

        Returns:
            Booleans of the ids' shape, on their device.

        Raises:
            TypeError: If the ids are no signed integers, or the name is no string.
        """
        salt = _filter_salt(self._seed, table)
        ids = torch.as_tensor(ids)
        admitted = self._holds(_keys(_flat_ids(table, ids), salt)) | (salt not in self._salts)
        return torch.from_numpy(admitted).view(ids.shape).to(ids.device)

    def _admits_each(self, ids: np.ndarray, tables: Sequence[str], indices: np.ndarray) -> np.ndarray:
        """As `admits`, for ids of counted tables, each with its table's index."""
        salts = np.array([_filter_salt(self._seed, table) for table in tables], np.int64)
        return self._holds(_keys(ids ^ salts[indices], 0))

    def __repr__(self) -> str:
        return f"Admission({self.count:,} ids of {len(self._salts)} tables in {format_size(self.nbytes)})"


@dataclass(frozen=True, eq=False)
class Admitted(Scheme):
    """An id that the filter refuses gets its table's default key in place of Robe's."""

    robe: Robe
    admission: Admission

    def __post_init__(self) -> None:
        if not isinstance(self.admission, Admission):
            raise TypeError(f"admission must be a hashweave.Admission, not {type(self.admission).__name__}")
        if not isinstance(self.robe, Robe):
            raise TypeError(f"admission works with the scheme Robe, and not with {self.robe!r}")
        if self.robe.table_bias:
            raise ValueError("admission does not work with table_bias=True. Pass a Robe without it")

    @property
    def seed(self) -> int | None:
        return self.robe.seed

    def _layout(self, dim: int) -> Layout:
        return self.robe._layout(dim)._replace(name="admitted robe")

    def _filled_in(self, dim: int, tables: tuple[str, ...], claim_seed: Callable[[int | None], int]) -> Self:
        if not any(map(self.admission._has_counted, tables)):
            raise ValueError(
                f"the admission has counted none of this collection's tables, {sorted(set(tables))}"
            )
        return replace(self, robe=self.robe._filled_in(dim, tables, claim_seed))

    def _header(self, dim: int, tables: tuple[str, ...], words_at: int) -> Tensor:
        header = [len(self.admission._words), words_at]
        for table, salt in zip(tables, self.robe._constants(dim, tables).tolist(), strict=True):
            header += [
                salt,
                _filter_salt(self.admission._seed, table),
                self.admission._has_counted(table),
                as_int64(mix(salt + GOLDEN)),
            ]
        return torch.tensor(header, dtype=torch.int64, device="cpu")

    def _constants(self, dim: int, tables: tuple[str, ...]) -> Tensor:
        return torch.cat([self._header(dim, tables, SALT + PER_FEATURE * len(tables)), self.admission._words])

    def _constants_within(self, stored: Tensor, room: int, dim: int, tables: tuple[str, ...]) -> Tensor:
        header = self._header(
            dim, tables, int(self.admission._words.storage_offset() - stored.storage_offset())
        )
        stored[:room][: len(header)] = header
        return stored
