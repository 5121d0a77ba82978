"""Several targets on one model. Each has its own logits, loss and metrics, and a blank one is skipped."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from hashweave.data.schema import Schema
from hashweave.data.splits import DatasetStats, DataSplits, class_weights_by_target
from hashweave.distributed import Ranks
from hashweave.errors import InputError
from hashweave.tasks.base import Meter, Metrics, RowTask, Scored


def _of_target(head: RowTask, metrics: Metrics) -> Metrics:
    return {f"{head.schema.label}/{name}": value for name, value in metrics.items()}


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part if part.dim() == 2 else part[:, None] for part in parts], 1)


class _Meters(Meter):
    def __init__(self, task: "MultiTask") -> None:
        self._task = task
        self._meters = [head.meter() for head in task.heads]
        self._sums = torch.zeros(2 + len(task.heads), dtype=torch.float64)
        self._rows = 0

    def add(self, scored: Scored) -> None:
        scored = Scored(scored.logits.double(), scored.labels, scored.weights.double())
        for meter, part in zip(self._meters, self._task.parts(scored), strict=True):
            meter.add(part)
        is_filled = ~scored.labels.isnan()
        weight = scored.weights @ is_filled.any(1).double()
        sums = torch.cat([torch.stack([weight, self._task.loss(scored)]), is_filled.sum(0)])
        self._sums = self._sums.to(sums.device) + sums
        self._rows += len(scored.labels)

    def result(self, ranks: Ranks, *, is_strict: bool) -> Metrics:
        weight, loss, *counts = ranks.sum(self._sums.cpu().numpy()).tolist()
        if not weight:
            raise InputError("there are no rows with a target and a weight above 0")
        metrics = {"rows": int(ranks.sum(self._rows)), self._task.loss_name: loss / weight}
        for head, meter, count in zip(self._task.heads, self._meters, counts, strict=True):
            metrics |= _of_target(head, meter.result(ranks, is_strict=False) | {"rows": int(count)})
        return metrics


class MultiTask(RowTask):
    """Its loss is the sum of its heads'. Their metrics are named as in `click/auc`."""

    def __init__(self, schema: Schema, heads: Sequence[RowTask]) -> None:
        super().__init__(schema)
        self.heads = heads
        self.outputs = sum(head.outputs for head in heads)
        self.loss_name = heads[0].loss_name
        self.score_name = f"{schema.label}/{heads[0].score_name}"
        self.output_name = heads[0].output_name

    def _logits(self, logits: Tensor) -> list[Tensor]:
        parts = logits.split([head.outputs for head in self.heads], 1)
        return [part.squeeze(1).contiguous() if part.shape[1] == 1 else part for part in parts]

    def parts(self, scored: Scored) -> Iterator[Scored]:
        """Yield each head's rows, in which a blank target weighs nothing."""
        for logits, labels in zip(self._logits(scored.logits), scored.labels.T, strict=True):
            filled = labels.nan_to_num(0)
            yield Scored(
                logits, filled if self.schema.loss else filled.int(), scored.weights * ~labels.isnan()
            )

    def fit_schema(self, data: DataSplits) -> Schema:
        for head in self.heads:
            data = dataclasses.replace(data, schema=head.fit_schema(data))
        return data.schema

    def initial_bias(self, stats: DatasetStats) -> Tensor:
        weights = np.ones((len(self.heads), 2))
        if not self.schema.loss:
            weights = class_weights_by_target(stats.training.in_order(), len(self.heads), weighted=True)
        biases = []
        for head, row in zip(self.heads, weights, strict=True):
            of_classes = row[: head.schema.class_count]
            biases.append(head.initial_bias(stats._replace(class_weights=of_classes + (not row.any()))))
        return torch.hstack(biases)

    def loss(self, scored: Scored) -> Tensor:
        return torch.stack(
            [head.loss(part) for head, part in zip(self.heads, self.parts(scored), strict=True)]
        ).sum()

    def link(self, logits: Tensor) -> Tensor:
        return _side_by_side(
            [head.link(part) for head, part in zip(self.heads, self._logits(logits), strict=True)]
        )

    def errors(self, logits: Tensor, wanted: Tensor) -> Tensor:
        triples = zip(self.heads, self._logits(logits), self._logits(wanted), strict=True)
        return _side_by_side([head.errors(*pair) for head, *pair in triples])

    @property
    def output_names(self) -> list[str]:
        return [name for head in self.heads for name in head.output_names]

    def meter(self) -> Meter:
        return _Meters(self)

    def measure_in_groups(self, scored: Scored, groups: Tensor) -> Metrics:
        """A head of many classes ranks nothing, and is passed over if another does."""
        metrics: Metrics = {}
        ranks_any = any(head.outputs == 1 for head in self.heads)
        for head, part in zip(self.heads, self.parts(scored), strict=True):
            if head.outputs == 1 or not ranks_any:
                is_filled = part.weights > 0
                rows = Scored(*(each[is_filled] for each in part))
                metrics |= _of_target(head, head.measure_in_groups(rows, groups[is_filled]))
        return metrics

    def predicted_and_observed(self, scored: Scored) -> tuple[Tensor, Tensor]:
        """They are the first target's."""
        predicted, observed = self.heads[0].predicted_and_observed(next(self.parts(scored)))
        return predicted, torch.where(scored.labels[:, 0].isnan(), torch.nan, observed.double())

    def summary(self, metrics: Metrics) -> str:
        phrases = []
        for head in self.heads:
            prefix = f"{head.schema.label}/"
            of_head = {
                name.removeprefix(prefix): metrics[name] for name in metrics if name.startswith(prefix)
            }
            has_rows = of_head[head.loss_name] is not None
            phrases.append(f"{head.schema.label}: {head.summary(of_head) if has_rows else 'no rows'}")
        return "; ".join(phrases)
