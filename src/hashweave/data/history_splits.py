"""From interactions to a recommender's training rows, each a piece of a history, and its validation rows.

Every rank reads the whole input and keeps a share of the rows, so any count of ranks has the same ones.
"""

import contextlib
import dataclasses
import logging
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from hashweave.data.cache import RowCache, row_cache
from hashweave.data.dataset import Dataset
from hashweave.data.interactions import Histories, Interactions, Names, read_interactions
from hashweave.data.rows import Rows, runs
from hashweave.data.schema import Schema
from hashweave.data.splits import DataSplits
from hashweave.distributed import ALONE, Ranks
from hashweave.errors import InputError, setting
from hashweave.schemes.hashing import mix_all

logger = logging.getLogger(__name__)

SEQUENCE_LENGTH = 50
_MAX_SET_LENGTH = 200  # a longer history without an order trains in random pieces, which bounds a batch
_HELD_OUT_SHARE = 0.15  # of a validation user's items, where they have no times
_MAX_SHARE_OF_USERS = 0.25
# Each validation user is scored against all items.
_MAX_USERS = 5000
_MIN_USERS = 1000
_MIN_NEW_USERS = 100
_MAX_SCORES = 2**28
_TRAINING = Schema("", (), (), {"history": ""})
_VALIDATION = Schema("", (), (), {"history": "", "held_out": ""})


@dataclasses.dataclass(frozen=True)
class HistorySplits(DataSplits):
    complete: DataSplits  # whose training rows have the held-out items too
    items: Names
    counts: np.ndarray  # of each item's users


class _HeldOut(NamedTuple):
    left: Histories  # for every user, as is the next
    held_out: Histories
    users: np.ndarray  # who validate
    are_unlearned: bool  # whether it is sure that no earlier model has learned them


def _as_rows(schema: Schema, *columns: Histories) -> Rows:
    rows = Rows.blank(schema, len(columns[0]))
    rows.records["lengths"] = np.stack([column.lengths for column in columns], 1)
    return rows.with_lists([column.keys for column in columns])


def _shuffled(histories: Histories) -> Histories:
    """Return each list's distinct items in a random order, which does not depend on the order given."""
    distinct = histories.distinct()
    return Histories(
        distinct.keys[np.lexsort((mix_all(distinct.pairs()), distinct.owners))], distinct.lengths
    )


def _windows(histories: Histories, is_ordered: bool) -> Histories:
    """Cut histories into pieces of two items or more, from their ends. Neighbours have one item in common."""
    histories = histories if is_ordered else _shuffled(histories)
    size = SEQUENCE_LENGTH if is_ordered else _MAX_SET_LENGTH
    counts = -(-(histories.lengths - 1).clip(0) // (size - 1))
    owners = np.repeat(np.arange(len(histories)), counts)
    ends = histories.lengths[owners] - (size - 1) * runs(np.zeros_like(counts), counts)
    lengths = ends.clip(max=size)
    return Histories(histories.keys[runs(histories.starts[owners] + ends - lengths, lengths)], lengths)


def _validation_users(candidates: np.ndarray, items: int, share: float) -> np.ndarray:
    limit = min(max(_MAX_SCORES // items, _MIN_USERS), _MAX_USERS)
    count = min(max(int(share * len(candidates)), 1), limit)
    return np.sort(np.random.default_rng(0).permutation(candidates)[:count])


def _hold_out_a_share(histories: Histories, items: int) -> _HeldOut:
    histories = _shuffled(histories)
    users = _validation_users(np.flatnonzero(histories.lengths > 1), items, _MAX_SHARE_OF_USERS)
    cuts = histories.lengths.copy()
    cuts[users] -= np.ceil(_HELD_OUT_SHARE * cuts[users]).astype(np.int64)
    is_left = histories.places < cuts[histories.owners]
    return _HeldOut(histories.where(is_left), histories.where(~is_left), users, False)


def _hold_out_the_last(log: Interactions, items: int, learned_up_to: float) -> _HeldOut:
    """Take some users' last new item. Any repeats after it wait with it."""
    histories = log.histories
    is_first = histories.are_first()
    counts = np.bincount(histories.owners[is_first], minlength=len(histories))
    lasts = np.flatnonzero(is_first)[counts.cumsum() - 1]
    has_news = (counts > 1) & (log.times[lasts] > learned_up_to)
    are_unlearned = int(has_news.sum()) >= min(_MIN_NEW_USERS, int((counts > 1).sum()))
    users = _validation_users(
        np.flatnonzero(has_news if are_unlearned else counts > 1), items, _MAX_SHARE_OF_USERS
    )
    cuts = histories.lengths.copy()
    cuts[users] = histories.places[lasts[users]]
    is_left = histories.places < cuts[histories.owners]
    return _HeldOut(histories.where(is_left), histories.where(~is_left & is_first), users, are_unlearned)


def _checksum(*columns: Histories) -> str:
    checksum = 0
    for column in columns:
        checksum = zlib.crc32(column.keys.tobytes(), zlib.crc32(column.lengths.tobytes(), checksum))
    return f"{checksum:08x}"


def _cached(stack: contextlib.ExitStack, ranks: Ranks, schema: Schema, *columns: Histories) -> RowCache:
    cache = stack.enter_context(row_cache(schema))
    cache.append(_as_rows(schema, *columns)[np.arange(ranks.rank, len(columns[0]), ranks.size)])
    return cache


@contextlib.contextmanager
def load_histories(
    dataset: Dataset,
    valid: Dataset | None,
    schema: Schema,
    on_rows: Callable[[int], None],
    *,
    is_ordered: bool,
    learned_up_to: float | None = None,
) -> Iterator[HistorySplits]:
    """Read the interactions into caches. Without `valid`, some items of some users are held out.

    `learned_up_to` is the latest time of an earlier model's input, or infinite if that had no times.
    """
    ranks = dataset.ranks
    for part in filter(None, [dataset, valid]):
        part.ranks = ALONE
    log = read_interactions(dataset, schema, on_rows=on_rows)
    distinct = log.histories.distinct()
    keys, counts = np.unique(distinct.keys, return_counts=True)
    learnable_users = np.count_nonzero(distinct.lengths > 1)
    del distinct  # which is about as large as the log
    if learnable_users < 1 + (valid is None):
        problem = f"{len(log.histories.keys):,} interactions of {len(log.histories):,} users are too few"
        raise InputError(f"{problem}: a recommender learns from users with two different items or more")
    if valid is None:
        since = -np.inf if learned_up_to is None else learned_up_to
        left, held_out, users, are_unlearned = (
            _hold_out_the_last(log, len(keys), since)
            if schema.time
            else _hold_out_a_share(log.histories, len(keys))
        )
        if learned_up_to is not None and not are_unlearned:
            doubt = "if the earlier model has learned the held-out items, their figures flatter"
            logger.warning(f"{doubt}, and the training may overfit. {setting('valid')} takes newer ones")
        seen = left.take(users)
        held_out = held_out.take(users)
        origin = "the last new item" if schema.time else f"{_HELD_OUT_SHARE:.0%} of the items"
    else:
        left = log.histories
        later = read_interactions(valid, dataclasses.replace(schema, time=None), on_rows=on_rows)
        seen = log.histories_of(later.users.keys)
        held_out = later.histories.without(seen)
        candidates = np.unique(held_out.owners[np.isin(held_out.keys, keys)])
        if not len(candidates):
            raise InputError(f"{setting('valid')} has no item of the training's that is new to its user")
        users = _validation_users(candidates, len(keys), 1)
        seen = seen.take(users)
        held_out = held_out.take(users)
        origin = f"the items in {setting('valid')}"
    logger.info(
        f"{len(log.histories.keys):,} interactions of {len(log.histories):,} users with {len(keys):,} items; "
        f"validating on {origin} of {len(users):,} users"
    )
    record: dict[str, object] = {
        "input_checksum": _checksum(log.histories) + _checksum(held_out) * (valid is not None),
        "validation_checksum": _checksum(seen, held_out),
        "last_rows": str(log.times.max() if schema.time else np.inf),
        "skipped_rows": dataset.skipped + (valid.skipped if valid else 0),
        "rows": len(log.histories.keys),
        "ranks": ranks.size,
    }
    with contextlib.ExitStack() as stack:
        validation = _cached(stack, ranks, _VALIDATION, seen, held_out)

        def splits_of(histories: Histories) -> DataSplits:
            windows = _windows(histories, is_ordered)
            training = _cached(stack, ranks, _TRAINING, windows)
            # A row weighs as the items that it predicts, so that the loss is an item's.
            weights = np.array([len(windows.keys) - is_ordered * len(windows)], np.float64)
            sizes = (len(windows), len(windows.keys))
            return DataSplits(schema, training, validation, ranks, *sizes, weights, valid is None, record)

        data = splits_of(left)
        complete = splits_of(log.histories) if valid is None else data
        items = log.items.of(keys)
        del log, left
        yield HistorySplits(**vars(data), complete=complete, items=items, counts=counts)
