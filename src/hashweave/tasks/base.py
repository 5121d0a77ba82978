"""What the trainer and the predictor need of any task."""

import abc
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hashweave.data.batch import Batch
from hashweave.data.schema import Schema
from hashweave.data.splits import DatasetStats
from hashweave.distributed import ALONE, Ranks
from hashweave.errors import InputError
from hashweave.models.base import Model

Metrics = dict[str, Any]  # None for one that does not apply


class Scored(NamedTuple):
    """Some rows, after a model's forward."""

    logits: Tensor  # [rows] for one output, or else [rows, outputs]
    labels: Tensor
    weights: Tensor


@torch.no_grad()
def score(
    model: Model, batches: Iterable[Batch], precision: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> Iterator[Scored]:
    """Run a model over batches. A logit that is not finite raises at their end, so no GPU is waited for."""
    model.eval()
    is_finite = torch.ones((), dtype=torch.bool, device=model.device)
    for batch in batches:
        with precision():
            logits = model(*batch.inputs())
        is_finite &= logits.isfinite().all()
        yield Scored(logits.nan_to_num(), batch.labels, batch.weights)
    require_finite(is_finite)


def require_finite(is_finite: object) -> None:
    if not is_finite:
        raise InputError("the model's output is NaN or infinite: its training diverged")


class Task(abc.ABC):
    loss_name: str  # the metric that early stopping lowers
    score_name: str  # the one that people judge by
    outputs: int  # of the model's head

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    @abc.abstractmethod
    def initial_bias(self, stats: DatasetStats) -> Tensor:
        """Return the best constant logits. Starting there keeps the first steps from bending every weight."""

    @abc.abstractmethod
    def loss(self, scored: Scored) -> Tensor:
        """Return the weighted sum of the rows' losses."""

    @abc.abstractmethod
    def link(self, logits: Tensor) -> Tensor:
        """Turn logits into float64 predictions."""

    @abc.abstractmethod
    def measure(self, batches: Iterable[Scored], ranks: Ranks = ALONE) -> Metrics:
        """Return the metrics of all ranks' rows, in the same memory for any number of them."""

    @abc.abstractmethod
    def predicted_and_observed(self, scored: Scored) -> tuple[Tensor, Tensor]:
        """Return the two numbers of each row whose means agree if the model is calibrated."""

    @abc.abstractmethod
    def summary(self, metrics: Metrics) -> str:
        """Return the main metrics as a phrase."""

    def is_chance(self, metrics: Metrics) -> bool:
        """Tell whether the model has learned nothing."""
        return False

    @property
    def batch_size(self) -> int:
        """How many rows a CPU scores at a time."""
        return min(4096, 2**20 // self.outputs)
