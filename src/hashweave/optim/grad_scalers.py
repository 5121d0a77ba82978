"""Tells whether a GradScaler is at work. Nothing in a backward shows that its loss was scaled."""

import gc
import sys
import weakref

from torch.amp import GradScaler

from hashweave._compat import may_have_scaled


def _references(kind: type) -> int:
    """Count references to a class and its subclasses. Each new instance adds one."""
    return sys.getrefcount(kind) + sum(map(_references, kind.__subclasses__()))


class _ScalerSearch:
    """Finds the process's scalers. A search takes milliseconds, so it is repeated only after a change."""

    def __init__(self) -> None:
        self._scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self._counts = (-1, -1)

    def finds_active_scaler(self) -> bool:
        if self._counts != (_references(GradScaler), len(self._scalers)):
            self._scalers.update(value for value in gc.get_objects() if issubclass(type(value), GradScaler))
            self._counts = (_references(GradScaler), len(self._scalers))
        return bool(self._scalers) and any(map(may_have_scaled, self._scalers))


_scaler_search = _ScalerSearch()


def a_scaler_is_in_use() -> bool:
    if not _scaler_search.finds_active_scaler():
        return False
    gc.collect()  # it may be garbage
    return _scaler_search.finds_active_scaler()
