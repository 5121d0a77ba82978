"""What the trainer and the predictor need of any task."""

import abc
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from hashweave.data.batch import Batch
from hashweave.data.dataset import Dataset
from hashweave.data.inference import infer_schema, with_new_columns, with_time
from hashweave.data.inference.overrides import with_overrides
from hashweave.data.names import some
from hashweave.data.schema import Schema
from hashweave.data.sources.table import all_columns
from hashweave.data.splits import DatasetStats, DataSplits
from hashweave.data.values.labels import named_classes
from hashweave.distributed import ALONE, Ranks
from hashweave.errors import InputError
from hashweave.models import row_model_names
from hashweave.models.base import Model

Metrics = dict[str, Any]  # None for one that does not apply
Precision: TypeAlias = Callable[[], AbstractContextManager[Any]]


class Scored(NamedTuple):
    """Some rows, after a model's forward."""

    logits: Tensor  # [rows] for one output, or else [rows, outputs]
    labels: Tensor
    weights: Tensor


@torch.no_grad()
def score(model: Model, batches: Iterable[Batch], precision: Precision = nullcontext) -> Iterator[Scored]:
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
    """All that the trainer knows of what is predicted."""

    settings: ClassVar[set[str]]  # the fields of DataConfig that it takes, and that some other task does not
    loss_name: str  # the metric that early stopping lowers
    score_name: str  # the one that people judge by
    outputs = 1  # of the model's head

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    @classmethod
    @abc.abstractmethod
    def infer_schema(cls, dataset: Dataset, *, needs_label: bool = True) -> Schema:
        """Return the schema for a new model."""

    @classmethod
    @abc.abstractmethod
    def adapt_schema(cls, schema: Schema, dataset: Dataset, *, may_grow: bool) -> Schema:
        """Return a trained model's schema for new inputs. Raise for a setting that contradicts it."""

    @property
    @abc.abstractmethod
    def model_names(self) -> list[str]:
        """The values of `model` that suit it, the default first."""

    @abc.abstractmethod
    def loss(self, scored: Scored) -> Tensor:
        """Return the weighted sum of the losses."""

    @abc.abstractmethod
    def evaluate(
        self, model: Model, batches: Iterable[Batch], ranks: Ranks = ALONE, precision: Precision = nullcontext
    ) -> Metrics:
        """Return a model's metrics on the validation rows of all ranks."""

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


class Meter(abc.ABC):
    """Sums up a task's metrics, in the same memory for any number of rows."""

    @abc.abstractmethod
    def add(self, scored: Scored) -> None: ...

    @abc.abstractmethod
    def result(self, ranks: Ranks, *, is_strict: bool) -> Metrics:
        """Where the rows leave a metric undefined, a strict one raises, and another gives None."""


class RowTask(Task):
    """Predicts the target of each row from its features."""

    settings: ClassVar[set[str]] = {
        *("label", "weight", "numeric", "categorical", "multi", "drop"),
        *("sequence", "candidate", "sequence_length"),
    }
    output_name = "probabilities"  # in an exported graph

    @classmethod
    def infer_schema(cls, dataset: Dataset, *, needs_label: bool = True) -> Schema:
        schema = infer_schema(dataset, needs_label=needs_label)
        return schema.with_classes([named_classes(dataset.config.classes)] * len(schema.targets))

    @classmethod
    def adapt_schema(cls, schema: Schema, dataset: Dataset, *, may_grow: bool) -> Schema:
        config = dataset.config
        for head in schema.heads:
            if config.classes and named_classes(config.classes) != head.classes:
                raise InputError(f"the trained model's classes, {some(head.class_names)}, cannot change")
        grown = with_new_columns(schema, dataset) if may_grow else schema
        grown = with_overrides(grown, config, all_columns(dataset.tables))
        return with_time(grown, dataset) if may_grow else grown

    @property
    def model_names(self) -> list[str]:
        # On ratings, DCNv2 was 0.5% behind a factorisation's RMSE, and DeepFM as far ahead.
        has_pairs = self.schema.loss and len(self.schema.categorical) > 1
        default = "linear" if self.schema.sparse else "deepfm" if has_pairs else "dcn"
        return sorted(row_model_names(), key=lambda name: name != default)

    def fit_schema(self, data: DataSplits) -> Schema:
        """Return a new model's schema, with what the task needs to know of the training rows' targets."""
        return data.schema

    @abc.abstractmethod
    def initial_bias(self, stats: DatasetStats) -> Tensor:
        """Return the best constant logits. Starting there keeps the first steps from bending every weight."""

    @abc.abstractmethod
    def link(self, logits: Tensor) -> Tensor:
        """Turn logits into float64 predictions."""

    def errors(self, logits: Tensor, wanted: Tensor) -> Tensor:
        """Return the gradient of a loss that is lowest at the `wanted` logits."""
        return logits - wanted

    @property
    def output_names(self) -> list[str]:
        """What each of a row's predictions is of."""
        return [self.schema.label]

    @abc.abstractmethod
    def meter(self) -> Meter: ...

    def measure(self, batches: Iterable[Scored], ranks: Ranks = ALONE) -> Metrics:
        meter = self.meter()
        for scored in batches:
            meter.add(scored)
        return meter.result(ranks, is_strict=True)

    def evaluate(
        self, model: Model, batches: Iterable[Batch], ranks: Ranks = ALONE, precision: Precision = nullcontext
    ) -> Metrics:
        return self.measure(score(model, batches, precision), ranks)

    @abc.abstractmethod
    def measure_in_groups(self, scored: Scored, groups: Tensor) -> Metrics:
        """Return how well the rows of each group are ranked. All are on the CPU."""

    @abc.abstractmethod
    def predicted_and_observed(self, scored: Scored) -> tuple[Tensor, Tensor]:
        """Return the two numbers of each row whose means agree if the model is calibrated. NaN is a blank."""
