"""The processes of one training, and what they tell each other from host to host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from hashweave.errors import InputError

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order, but for `send` and `receive`."""

    rank: int = 0
    size: int = 1
    # Weak, because gloo's threads live as long as their group. One that frees a tensor while Python exits
    # aborts the process.
    weak_group: Callable[[], Any] = lambda: None

    @property
    def group(self) -> Any:
        return self.weak_group()

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum(self, values: Any) -> np.ndarray:
        total = np.array(values)
        if self.size > 1 and total.size:
            dist.all_reduce(torch.from_numpy(total), group=self.group)
        return total

    def barrier(self) -> None:
        self.sum(0)

    def all_gather_object(self, value: _Value) -> list[_Value]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def concatenate(self, array: np.ndarray) -> np.ndarray:
        return np.concatenate(self.all_gather_object(array))

    def broadcast_object(self, value: Any = None) -> Any:
        """Return the first rank's value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, self.group)
        return value if self.is_first else values[0]

    def broadcast_dict(self, values: dict[str, _Value]) -> dict[str, _Value]:
        """As `broadcast_object`, but only one value at a time is held twice."""
        return {name: self.broadcast_object(values.get(name)) for name in self.broadcast_object(list(values))}

    def run_on_first(self, function: Callable[[], _Value]) -> _Value:
        """Call the function on the first rank alone. All get its result, or raise its InputError."""
        result: Any = None
        try:
            result = function() if self.is_first else None
        except InputError as error:
            result = error
        result = self.broadcast_object(result)
        if isinstance(result, InputError):
            raise result
        return result

    def require_agreement(self, what: str, value: Any) -> None:
        for rank, other in enumerate(self.all_gather_object(value)):
            if other != value:
                pair = f"rank {max(rank, self.rank)} has other {what} than rank {min(rank, self.rank)}"
                raise InputError(f"{pair}. Give all the same, and they divide the work")

    def send(self, value: Any, to: int) -> None:
        dist.send_object_list([value], to, self.group)

    def receive(self, origin: int) -> Any:
        values = [None]
        dist.recv_object_list(values, origin, self.group)
        return values[0]


ALONE = Ranks()
