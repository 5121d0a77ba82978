"""Infers the standard deviation that a meta tensor would have, by watching its initialiser."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten


def _std_after(func: Any, numbers: list[Any], before: float | None) -> float | None:
    if func in (_aten.normal_.default, _aten.uniform_.default):
        first, second = numbers + [0.0, 1.0][len(numbers) :]  # both have these defaults
        if func is _aten.normal_.default:
            return math.hypot(first, second)
        return math.sqrt((first**2 + first * second + second**2) / 3)
    if func in (_aten.mul_.Tensor, _aten.div_.Tensor) and before and isinstance(numbers[0], int | float):
        return before * abs(numbers[0]) if func is _aten.mul_.Tensor else before / abs(numbers[0])
    return None


class StdTracker:
    """Follows the root mean square that each meta tensor would have, through the operators that write it."""

    def __init__(self) -> None:
        self._by_storage: dict[torch.UntypedStorage, float | None] = {}

    def std_of(self, tensor: Tensor) -> float | None:
        """Return the root mean square, or None if the last write to the whole tensor does not show it."""
        return self._by_storage.get(tensor.untyped_storage())

    def record(self, operator: Any, args: Sequence[Any]) -> None:
        """Take note of an operator that writes in place."""
        target = args[0] if args else None
        if (
            isinstance(target, Tensor)
            and target.is_meta
            and target.nbytes == target.untyped_storage().nbytes()
        ):
            std = _std_after(operator, list(args[1:]), self.std_of(target))
            self._by_storage[target.untyped_storage()] = std
