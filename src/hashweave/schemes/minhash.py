"""MinHash signatures of ids, built from a sample of data in one pass."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hashweave.arguments import int64, positive
from hashweave.schemes.hashing import GOLDEN, mix, mix_all

_SLICE = 2**17  # ids handled at a time
_FORMS = "samples must be ids [samples, length], (ids, offsets), or an iterable of those or of lists of ids"

Occurrences = tuple[np.ndarray, np.ndarray]  # ids, and the number of the sample in which each stands


@dataclass(frozen=True, eq=False)
class Signatures:
    """MinHashes of some ids. Two ids agree in each with a probability that is their Jaccard similarity.

    Args:
        ids: Int64 [n], strictly rising.
        minhashes: Int32 [n, hashes].

    Raises:
        TypeError: If a tensor has another dtype or number of dimensions.
        ValueError: If their lengths differ, or the ids do not rise.

    Examples:
        >>> minhashes = torch.tensor([[5, 6], [5, 7]], dtype=torch.int32)
        >>> hw.schemes.Signatures(torch.tensor([10, 20]), minhashes)
        Signatures(2 ids, 2 hashes)
    """

    ids: Tensor
    minhashes: Tensor

    def __post_init__(self) -> None:
        for name, dtype, dims in (("ids", torch.int64, 1), ("minhashes", torch.int32, 2)):
            value = getattr(self, name)
            if not isinstance(value, Tensor) or value.dtype != dtype or value.dim() != dims:
                raise TypeError(f"{name} must be a {dtype} tensor of {dims} dimension(s), not {value!r}")
            object.__setattr__(self, name, value.to("cpu", copy=True, memory_format=torch.contiguous_format))
        if len(self.ids) != len(self.minhashes):
            raise ValueError(f"there are {len(self.ids)} ids, but {len(self.minhashes)} rows of minhashes")
        if (self.ids[1:] <= self.ids[:-1]).any():
            raise ValueError("the ids of signatures must be sorted, and each stand once")

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Signatures)
            and self.ids.equal(other.ids)
            and self.minhashes.equal(other.minhashes)
        )

    def __hash__(self) -> int:
        return hash(self.minhashes.shape)

    def __repr__(self) -> str:
        return f"Signatures({len(self.ids)} ids, {self.minhashes.shape[1]} hashes)"


def _integers(name: str, values: Any) -> np.ndarray:
    array = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    if array.size and not (array.dtype.kind in "iu" and np.can_cast(array.dtype, np.int64)):
        raise TypeError(f"{name} must be integers that fit int64, not {array.dtype}")
    return array


def _dimensions(item: Any) -> list[int] | None:
    """Return each part's number of dimensions if the item is a list or tuple of arrays, else None."""
    if isinstance(item, list | tuple) and item and isinstance(item[0], Tensor | np.ndarray) and item[0].ndim:
        return [getattr(part, "ndim", -1) for part in item]
    return None


def _ids_and_starts(item: Any) -> tuple[np.ndarray, np.ndarray]:
    parts = _dimensions(item)  # a DataLoader gives its batches as lists
    if parts == [1, 1]:
        ids = _integers("ids", item[0])
        starts = _integers("offsets", item[1])
        if starts[:1].any() or (np.diff(starts, append=len(ids)) < 0).any() or (len(ids) and not len(starts)):
            raise ValueError("offsets must start at 0, and neither decrease nor pass the end of the ids")
        return ids, starts
    if parts not in (None, [2]):
        raise ValueError(f"{_FORMS}, but one item holds {len(item)} tensors")
    ids = _integers("ids", item[0] if parts else list(item) if isinstance(item, set | frozenset) else item)
    if ids.ndim not in (1, 2):
        raise ValueError(f"{_FORMS}, but one item has {ids.ndim} dimensions")
    ids = np.atleast_2d(ids)
    return ids.reshape(-1), np.arange(len(ids)) * ids.shape[1]


def _as_items(samples: Any) -> Iterable[Any]:
    if isinstance(samples, Tensor | np.ndarray):
        if samples.ndim != 2:
            raise ValueError(f"{_FORMS}, not ids of shape {list(samples.shape)}")
        return [samples]
    if not isinstance(samples, tuple) or len(samples) != 2 or _dimensions(samples) == [2, 2]:
        return samples
    if _dimensions(samples) != [1, 1]:
        raise ValueError(f"{_FORMS}. Give (ids, offsets) as tensors, and two samples in a list")
    return [samples]


def _slices(items: Iterable[Any]) -> Iterator[Occurrences]:
    """Cuts large batches and joins small ones."""
    held: list[np.ndarray] = []
    held_count = 0
    samples_before = 0
    for item in items:
        ids, starts = _ids_and_starts(item)
        for first in range(0, len(ids), _SLICE):
            positions = np.arange(first, min(first + _SLICE, len(ids)))
            samples = samples_before + starts.searchsorted(positions, "right") - 1
            held.append(np.stack([ids[positions], samples]))
            held_count += len(positions)
            if held_count >= _SLICE:
                yield tuple(np.concatenate(held, 1))
                held = []
                held_count = 0
        samples_before += len(starts)
    if held:
        yield tuple(np.concatenate(held, 1))


class _Tally:
    """The first `limit` distinct ids. None is ever dropped, so each one's MinHashes cover all its samples."""

    def __init__(self, salts: list[int], limit: int) -> None:
        self.salts = salts
        self.limit = limit
        self.ids = np.empty(0, np.int64)
        self.counts = np.empty(0, np.int64)
        self.minima = np.empty((len(salts), 0), np.uint64)

    def _find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = self.ids.searchsorted(ids)
        return places, self.ids.searchsorted(ids, "right") > places

    def _admit(self, ids: np.ndarray) -> None:
        new, first_seen = np.unique(ids[~self._find(ids)[1]], return_index=True)
        new = np.sort(new[first_seen.argsort()[: self.limit - len(self.ids)]])
        places = self.ids.searchsorted(new)
        self.ids = np.insert(self.ids, places, new)
        self.counts = np.insert(self.counts, places, 0)
        self.minima = np.insert(self.minima, places, np.iinfo(np.uint64).max, axis=1)

    def add(self, ids: np.ndarray, samples: np.ndarray) -> None:
        if len(self.ids) < self.limit:
            self._admit(ids)
        places, known = self._find(ids)
        places = places[known]
        words = samples[known].astype(np.uint64) * GOLDEN
        np.add.at(self.counts, places, 1)
        for minima, salt in zip(self.minima, self.salts, strict=True):
            np.minimum.at(minima, places, mix_all(words ^ salt))


def minhash_signatures(
    samples: Any,
    *,
    num_hashes: int = 8,
    min_count: int = 2,
    max_ids: int = 1_000_000,
    padding_idx: int | None = None,
    seed: int = 0,
) -> Signatures:
    """Compute each id's signature from the set of samples in which it occurs.

    The data is read once, in memory that grows with `max_ids` alone.

    Args:
        samples: Ids of [samples, length]; or a tuple (ids, offsets) with the start of each sample; or an
            iterable of such batches, or of single samples.
        num_hashes: MinHashes in a signature.
        min_count: An id seen fewer times gets no signature, since so few samples say little of it.
        max_ids: Only the first so many distinct ids are followed. Frequent ids come early.
        padding_idx: An id to leave out.
        seed: The hashes' seed. Signatures can be compared only if they share it.

    Returns:
        The `Signatures`, for `Lma`.

    Raises:
        TypeError: If the ids are no integers.
        ValueError: If the samples are in none of those forms, or a count is below 1.

    Examples:
        >>> signatures = hw.schemes.minhash_signatures([[1, 2, 3], [1, 2]])
        >>> signatures.ids.tolist()  # 3 is seen only once
        [1, 2]
        >>> torch.equal(*signatures.minhashes)
        True
    """
    seed = int64("seed", seed)
    min_count = positive("min_count", min_count)
    salts = [mix(mix(seed) + (index + 1) * GOLDEN) for index in range(positive("num_hashes", num_hashes))]
    tally = _Tally(salts, positive("max_ids", max_ids))
    padding_idx = None if padding_idx is None else int64("padding_idx", padding_idx)
    for ids, sample_numbers in _slices(_as_items(samples)):
        counted = slice(None) if padding_idx is None else ids != padding_idx
        tally.add(ids[counted], sample_numbers[counted])
    kept = tally.counts >= min_count
    # The low bits, since the high bits of a minimum are mostly zeros.
    minhashes = tally.minima[:, kept].T.astype(np.int32)
    return Signatures(torch.from_numpy(tally.ids[kept]), torch.from_numpy(minhashes))
