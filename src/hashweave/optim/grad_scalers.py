"""Tells whether a GradScaler is at work. Nothing in a backward shows that its loss was scaled."""

import gc
import sys
import weakref

from torch.amp import GradScaler

from hashweave._compat import may_have_scaled


def _references(kind: type) -> int:
    """It grows with each new instance, since an instance refers to its class."""
    return sys.getrefcount(kind) + sum(map(_references, kind.__subclasses__()))


class _Census:
    """Searching the process takes many milliseconds, so it is done only when the scalers may have changed."""

    def __init__(self) -> None:
        self._scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self._counts = (-1, -1)

    def finds_one_at_work(self) -> bool:
        if self._counts != (_references(GradScaler), len(self._scalers)):
            self._scalers.update(value for value in gc.get_objects() if issubclass(type(value), GradScaler))
            self._counts = (_references(GradScaler), len(self._scalers))
        return bool(self._scalers) and any(map(may_have_scaled, self._scalers))


_census = _Census()


def a_scaler_is_in_use() -> bool:
    if not _census.finds_one_at_work():
        return False
    gc.collect()  # it may be garbage
    return _census.finds_one_at_work()
