"""Learns how far a meta tensor's values would spread, by watching its initialiser."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten


def _spread_after(func: Any, numbers: list[Any], before: float | None) -> float | None:
    if func in (_aten.normal_.default, _aten.uniform_.default):
        first, second = numbers + [0.0, 1.0][len(numbers) :]  # both have these defaults
        if func is _aten.normal_.default:
            return math.hypot(first, second)
        return math.sqrt((first**2 + first * second + second**2) / 3)
    if func in (_aten.mul_.Tensor, _aten.div_.Tensor) and before and isinstance(numbers[0], int | float):
        return before * abs(numbers[0]) if func is _aten.mul_.Tensor else before / abs(numbers[0])
    return None


class SpreadWatcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._by_storage: dict[int, float | None] = {}

    def spread_of(self, tensor: Tensor) -> float | None:
        """The root mean square, or None if the last write to the whole tensor does not show it."""
        return self._by_storage.get(tensor.untyped_storage()._cdata)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if func._schema.is_mutable and args and isinstance(args[0], Tensor) else None
        if target is not None and target.is_meta and target.nbytes == target.untyped_storage().nbytes():
            spread = _spread_after(func, list(args[1:]), self.spread_of(target))
            self._by_storage[target.untyped_storage()._cdata] = spread
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def watch_spreads() -> Iterator[SpreadWatcher]:
    init: Any = torch.nn.init
    truncated = init._no_grad_trunc_normal_

    def visibly(tensor: Tensor, mean: float, std: float, low: float, high: float, **others: Any) -> Tensor:
        """Torch's returns at once for a meta tensor."""
        if not tensor.is_meta:
            return truncated(tensor, mean, std, low, high, **others)
        sample = truncated(torch.empty(2**14, device="cpu"), mean, std, low, high)
        return tensor.normal_(0, float(sample.square().mean().sqrt()))

    init._no_grad_trunc_normal_ = visibly
    try:
        with SpreadWatcher() as watcher:
            yield watcher
    finally:
        init._no_grad_trunc_normal_ = truncated
