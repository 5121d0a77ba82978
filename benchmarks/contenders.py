"""What every benchmark's contenders have in common: each is checked before it is timed."""

from abc import ABC, abstractmethod

from torch import Tensor

LEARNING_RATE = 0.01


class WrongResultError(Exception):
    pass


def require_close(what: str, actual: Tensor, expected: Tensor, tolerance: float = 1e-4) -> None:
    error = float((actual.to(expected.dtype) - expected).abs().max() / expected.abs().max())
    if not error <= tolerance:
        raise WrongResultError(f"{what} is off by {error:.2g} of its largest value")


class Contender(ABC):
    name: str
    deterministic = False
    capturable = True  # in a CUDA graph
    takes_turns = False  # with its rivals, on a GPU: large matmuls lower the clock as they go on
    has_forward = True
    bytes_moved: int | None = None  # by a step that should run at the speed of a copy

    def forward(self, batch: int) -> Tensor:
        raise NotImplementedError

    @abstractmethod
    def step(self, batch: int) -> None: ...

    @abstractmethod
    def check(self) -> None:
        """Raises WrongResultError unless its results match an oracle's."""
