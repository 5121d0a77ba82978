"""Tells rows apart by their values, to find those that an input repeats."""

import numpy as np

from hashweave.data.cache import RowCache
from hashweave.data.rows import Rows
from hashweave.data.shares import Order
from hashweave.ranks import Ranks
from hashweave.schemes.hashing import mix_all

_LAST_ROWS = 32


def feature_hashes(rows: Rows) -> np.ndarray:
    """Equal for rows that differ only in their label and weight."""
    hashes = np.zeros(len(rows), np.uint64)
    for name in ("ids", "numbers"):
        for column in rows.records[name].T:
            hashes = mix_all(hashes + column.view(np.uint64))
    keys = rows.entries["key"].view(np.uint64)
    if "value" in (rows.entries.dtype.names or ()):
        keys = mix_all(keys.copy()) + rows.entries["value"].view(np.uint32)
    sums = np.append(np.uint64(0), mix_all(keys + np.uint64(1)).cumsum())
    return hashes + np.diff(sums[rows.offsets])


def _marks(rows: Rows) -> np.ndarray:
    """A byte for each row, which is too little to tell its values by."""
    return mix_all(feature_hashes(rows) + rows.records["label"].astype(np.uint64)).astype(np.uint8)


def last_rows(cache: RowCache, order: Order, ranks: Ranks) -> str | None:
    """The marks of the input's last rows, if one rank has them all."""
    start = order.own_rows_before(order.total - _LAST_ROWS)
    has_them = cache.count - start == _LAST_ROWS
    marks = b"".join(_marks(rows).tobytes() for rows in cache.in_order(start)).hex() if has_them else None
    return next(filter(None, ranks.values(marks)), None)


def rows_up_to(marks: str, cache: RowCache, order: Order, ranks: Ranks) -> int:
    """The count of rows up to the last place at which an earlier input's `last_rows` stand, or else 0."""
    found = 0
    passed = 0
    recent = b""
    for rows in cache.in_order():
        recent = recent[-_LAST_ROWS:] + _marks(rows).tobytes()
        passed += len(rows)
        place = recent.rfind(bytes.fromhex(marks))
        if place >= 0:
            found = order.place_of(passed - len(recent) + place + _LAST_ROWS - 1) + 1
    return max(ranks.values(found))
