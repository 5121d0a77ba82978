"""One class for each row: one logit for two classes, and a softmax for more."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hashweave.data.schema import Schema
from hashweave.data.splits import DatasetStats
from hashweave.data.values.labels import require_two_classes
from hashweave.distributed import ALONE, Ranks
from hashweave.ops.networks import logistic_loss
from hashweave.tasks.base import Metrics, Scored, Task

# AUC comes from bins that are even in asinh(logit): 1.5e-5 wide near 0, and still apart at a logit of 1,000.
_BINS = 2**20
_REACH = 8.0


def _auc(histogram: Tensor) -> float:
    negatives, positives = histogram.view(2, _BINS)
    negatives_beaten = negatives.cumsum(0) - negatives / 2  # a tie counts as a half
    return float(positives @ negatives_beaten / positives.sum() / negatives.sum())


class Classify(Task):
    loss_name = "logloss"

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.outputs = schema.class_count if schema.class_count > 2 else 1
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

    def measure(self, batches: Iterable[Scored], ranks: Ranks = ALONE) -> Metrics:
        histogram = torch.zeros(2 * _BINS * (self.outputs == 1), dtype=torch.float64)
        sums = torch.zeros(5, dtype=torch.float64)
        counts = torch.zeros(self.schema.class_count, dtype=torch.int64)  # of the rows that weigh
        rows = 0
        for batch in batches:
            scored = Scored(batch.logits.double(), batch.labels.long(), batch.weights.double())
            logits, labels, weights = scored
            if not rows:  # they are measured where they are
                histogram, sums, counts = (part.to(logits.device) for part in (histogram, sums, counts))
            confidence, hits = self.predicted_and_observed(scored)
            if self.outputs == 1:
                places = (logits.asinh() / _REACH + 1) * (_BINS / 2)
                histogram.index_add_(0, places.clamp(0, _BINS - 1).long() + _BINS * hits, weights)
                losses = -functional.logsigmoid(torch.where(hits, logits, -logits))
                correct = (logits > 0) == hits
            else:
                losses = functional.cross_entropy(logits, labels, reduction="none")
                correct = hits
            terms = torch.stack([torch.ones_like(losses), losses, correct, confidence, hits])
            sums += (terms * weights).sum(1)
            counts.index_add_(0, labels, (weights > 0).long())
            rows += len(labels)
        rows = int(ranks.sum(rows))
        class_counts = ranks.sum(counts.cpu().numpy())
        if ranks.size > 1:
            histogram = torch.from_numpy(ranks.sum(histogram.cpu().numpy()))
        if self.outputs == 1 or not class_counts.any():
            what = "rows" if class_counts.sum() == rows else "rows with a weight above 0"
            require_two_classes(what, class_counts, self.schema.classes)
        total, loss, right, predicted, observed = ranks.sum(sums.cpu().numpy()).tolist()
        return {
            "rows": rows,
            "auc": _auc(histogram) if self.outputs == 1 else None,
            "logloss": loss / total,
            "accuracy": right / total,
            "calibration": predicted / observed if observed else None,
        }

    def summary(self, metrics: Metrics) -> str:
        name = "AUC" if self.outputs == 1 else "accuracy"
        return f"{name} {metrics[self.score_name]:.4f}, log loss {metrics['logloss']:.4f}"

    def is_chance(self, metrics: Metrics) -> bool:
        return self.outputs == 1 and metrics["auc"] <= 0.5
