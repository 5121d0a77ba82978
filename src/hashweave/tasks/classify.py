"""One class for each row: one logit for two classes, and a softmax for more."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hashweave.data.schema import Schema
from hashweave.data.splits import DatasetStats
from hashweave.data.values.labels import require_two_classes
from hashweave.distributed import Ranks
from hashweave.errors import InputError, setting
from hashweave.ops.networks import logistic_loss
from hashweave.tasks.base import Meter, Metrics, RowTask, Scored
from hashweave.tasks.ranking import group_auc, group_ndcg

# AUC comes from bins that are even in asinh(logit): 1.5e-5 wide near 0, and still apart at a logit of 1,000.
_BINS = 2**20
_REACH = 8.0


def _auc(histogram: Tensor) -> float:
    negatives, positives = histogram.view(2, _BINS)
    negatives_beaten = negatives.cumsum(0) - negatives / 2  # a tie counts as a half
    return float(positives @ negatives_beaten / positives.sum() / negatives.sum())


class _ClassMeter(Meter):
    def __init__(self, task: "Classify") -> None:
        self._task = task
        self._histogram = torch.zeros(2 * _BINS * (task.outputs == 1), dtype=torch.float64)
        self._sums = torch.zeros(5, dtype=torch.float64)
        self._counts = torch.zeros(task.schema.class_count, dtype=torch.int64)  # of the rows that weigh
        self._rows = 0

    def add(self, scored: Scored) -> None:
        scored = Scored(scored.logits.double(), scored.labels.long(), scored.weights.double())
        logits, labels, weights = scored
        # The rows are measured where they are.
        self._histogram = self._histogram.to(logits.device)
        self._sums = self._sums.to(logits.device)
        self._counts = self._counts.to(logits.device)
        confidence, hits = self._task.predicted_and_observed(scored)
        if self._task.outputs == 1:
            places = (logits.asinh() / _REACH + 1) * (_BINS / 2)
            self._histogram.index_add_(0, places.clamp(0, _BINS - 1).long() + _BINS * hits, weights)
            losses = -functional.logsigmoid(torch.where(hits, logits, -logits))
            correct = (logits > 0) == hits
        else:
            losses = functional.cross_entropy(logits, labels, reduction="none")
            correct = hits
        terms = torch.stack([torch.ones_like(losses), losses, correct, confidence, hits])
        self._sums += (terms * weights).sum(1)
        self._counts.index_add_(0, labels, (weights > 0).long())
        self._rows += len(labels)

    def result(self, ranks: Ranks, *, is_strict: bool) -> Metrics:
        rows = int(ranks.sum(self._rows))
        counts = ranks.sum(self._counts.cpu().numpy())
        histogram = self._histogram
        if ranks.size > 1:
            histogram = torch.from_numpy(ranks.sum(histogram.cpu().numpy()))
        if is_strict and (self._task.outputs == 1 or not counts.any()):
            what = "rows" if counts.sum() == rows else "rows with a weight above 0"
            require_two_classes(what, counts, self._task.schema.classes)
        total, loss, right, predicted, observed = ranks.sum(self._sums.cpu().numpy()).tolist()
        return {
            "rows": rows,
            "auc": _auc(histogram) if self._task.outputs == 1 and counts.all() else None,
            "logloss": loss / total if total else None,
            "accuracy": right / total if total else None,
            "calibration": predicted / observed if observed else None,
        }


class Classify(RowTask):
    settings: ClassVar[set[str]] = RowTask.settings | {"classes", "negative_rate"}
    loss_name = "logloss"

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.outputs = schema.output_counts[0]
        self.score_name = "auc" if self.outputs == 1 else "accuracy"

    def initial_bias(self, stats: DatasetStats) -> Tensor:
        weights = stats.class_weights  # of a class, all rows may weigh 0
        logs = torch.from_numpy(np.log(np.maximum(weights, weights[weights > 0].min() / 2)))
        return logs[1] - logs[0] if self.outputs == 1 else logs - logs.mean()

    def loss(self, scored: Scored) -> Tensor:
        logits, labels, weights = scored
        if self.outputs == 1:
            return logistic_loss(logits, labels, weights)
        return functional.cross_entropy(logits, labels.long(), reduction="none") @ weights

    def link(self, logits: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # onnxruntime's sigmoid loses the digits of a small probability
            return 1 / (1 + (-logits).exp()) if self.outputs == 1 else logits.softmax(1)
        return logits.double().sigmoid() if self.outputs == 1 else logits.double().softmax(1)

    def predicted_and_observed(self, scored: Scored) -> tuple[Tensor, Tensor]:
        """They are of class 1 of two, and otherwise of each row's likeliest class."""
        if self.outputs == 1:
            return self.link(scored.logits), scored.labels == 1
        return self.link(scored.logits).amax(1), scored.labels == scored.logits.argmax(1)

    def errors(self, logits: Tensor, wanted: Tensor) -> Tensor:
        return self.link(logits) - self.link(wanted)

    @property
    def output_names(self) -> list[str]:
        return [f"{self.schema.label}={name}" for name in self.schema.class_names[-self.outputs :]]

    def meter(self) -> Meter:
        return _ClassMeter(self)

    def measure_in_groups(self, scored: Scored, groups: Tensor) -> Metrics:
        if self.outputs > 1:
            problem = f"ranks by one score, and {self.schema.label!r} has {self.outputs} classes"
            raise InputError(f"{setting('group')} {problem}. For grades, use {setting('task', 'regress')}")
        logits, labels, weights = (part.double().numpy() for part in scored)
        return {
            "gauc": group_auc(groups.numpy(), logits, labels, weights),
            "ndcg": group_ndcg(groups.numpy(), logits, labels),
        }

    def summary(self, metrics: Metrics) -> str:
        name = "accuracy" if metrics["auc"] is None else "AUC"
        return f"{name} {metrics[name.lower()]:.4f}, log loss {metrics['logloss']:.4f}"

    def is_chance(self, metrics: Metrics) -> bool:
        return metrics["auc"] is not None and metrics["auc"] <= 0.5
