"""An amount for each row. The model works in units of the target's spread, so any scale trains alike."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hashweave.data.dataset import Dataset
from hashweave.data.schema import Schema
from hashweave.data.splits import DatasetStats, DataSplits
from hashweave.data.targets import LOG_LINKED
from hashweave.distributed import Ranks
from hashweave.errors import InputError, setting
from hashweave.tasks.base import Meter, Metrics, RowTask, Scored
from hashweave.tasks.ranking import group_ndcg

_DEFAULT_POWER = 1.5
_HUBER_DELTA = 1.345  # in spreads. It keeps 95% of least squares' efficiency on normal errors
_MAD_TO_STD = 1.4826
_ROWS_FOR_A_MEDIAN = 200_000
_MAX_LOG = 50.0


class _AmountMeter(Meter):
    def __init__(self, task: "Regress") -> None:
        self._task = task
        self._sums = torch.zeros(8, dtype=torch.float64)
        self._rows = 0

    def add(self, scored: Scored) -> None:
        task = self._task
        logits, labels, weights = scored
        errors = (task.link(logits) - labels) / task.spread
        offsets = (labels - task.centre) / task.spread
        terms = [
            task.losses(logits, labels),
            errors,
            errors.abs(),
            errors.square(),
            offsets,
            offsets.square(),
        ]
        sums = torch.stack([torch.ones_like(labels), labels < 0, *terms]) @ weights.double()
        self._sums = self._sums.to(sums.device) + sums
        self._rows += len(labels)

    def result(self, ranks: Ranks, *, is_strict: bool) -> Metrics:
        rows = int(ranks.sum(self._rows))
        total, negative, *sums = ranks.sum(self._sums.cpu().numpy()).tolist()
        if not total and is_strict:
            raise InputError(f"there are no rows{' with a weight above 0' * bool(rows)}")
        if not total:
            return {"rows": rows} | dict.fromkeys(["rmse", "mae", "r2", "loss", "calibration"])
        loss, bias, absolute, squared, offset, squared_offset = (each / total for each in sums)
        spread = self._task.spread
        variance = squared_offset - offset**2
        mean = self._task.centre / spread + offset
        return {
            "rows": rows,
            "rmse": spread * math.sqrt(squared),
            "mae": spread * absolute,
            "r2": 1 - squared / variance if variance > 1e-12 * squared_offset else None,
            "loss": loss,
            "calibration": 1 + bias / mean if mean > 1e-12 and not negative else None,
        }


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def _centre_and_spread(data: DataSplits, column: int) -> list[float]:
    """Return one target's mean and deviation, or for Huber's loss their robust twins."""
    name = data.schema.targets[column]

    def filled() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for rows in data.training.in_order():
            values = rows.records["targets"][:, column]
            is_filled = ~np.isnan(values)
            yield values[is_filled], rows.records["weight"][is_filled].astype(np.float64)

    def total(term: Callable[[np.ndarray], np.ndarray]) -> float:
        return float(data.ranks.sum(sum((term(values) @ weights for values, weights in filled()), 0.0)))

    weight = total(np.ones_like)
    if not weight:
        raise InputError(f"no training row has a value of {name!r}")
    mean = total(np.asarray) / weight
    std = math.sqrt(total(lambda values: (values - mean) ** 2) / weight)
    if std <= 1e-14 * abs(mean):
        raise InputError(f"{name!r} is {mean:.12g} in all training rows: nothing varies")
    if data.schema.loss != "huber":
        return [mean, std]
    step = 1 + data.rows // _ROWS_FOR_A_MEDIAN
    generator = np.random.default_rng(0)
    parts = [generator.permutation(np.stack(pair, 1))[::step].copy() for pair in filled()]
    values, weights = data.ranks.concatenate(np.concatenate([np.empty((0, 2)), *parts])).T
    centre = _median(values, weights)
    gaps = np.abs(values - centre)
    is_apart = gaps > 0  # where most targets are one value, such as 0, the others must tell the spread
    return [centre, _MAD_TO_STD * _median(gaps[is_apart], weights[is_apart]) if is_apart.any() else std]


class Regress(RowTask):
    settings: ClassVar[set[str]] = RowTask.settings | {"loss", "tweedie_power"}
    loss_name = "loss"
    score_name = "rmse"
    output_name = "predictions"

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.centre, self.spread = schema.scales.get(schema.label, (1.0, 1.0))
        self._has_log_link = schema.loss in LOG_LINKED
        if self._has_log_link:
            # These bring logits and gradients near 1 both for rare counts and for counts of 1,000 ± 30.
            variation = self.spread / self.centre
            self._log_unit = min(variation, 1.0)
            self._dispersion = self._log_unit * variation

    @classmethod
    def infer_schema(cls, dataset: Dataset, *, needs_label: bool = True) -> Schema:
        loss = dataset.config.loss or "squared"
        power = dataset.config.tweedie_power
        if power is not None and loss != "tweedie":
            raise InputError(f"{setting('tweedie_power')} applies only to {setting('loss', 'tweedie')}")
        dataset.config = dataset.config.model_copy(update={"loss": loss})
        schema = super().infer_schema(dataset, needs_label=needs_label)
        power = power or (_DEFAULT_POWER if loss == "tweedie" else None)
        return dataclasses.replace(schema, loss=loss, tweedie_power=power)

    @classmethod
    def adapt_schema(cls, schema: Schema, dataset: Dataset, *, may_grow: bool) -> Schema:
        for name in ("loss", "tweedie_power"):
            if getattr(dataset.config, name) not in (None, getattr(schema, name)):
                raise InputError(
                    f"the trained model has {setting('loss', schema.loss)}, whose {name} cannot change"
                )
        return super().adapt_schema(schema, dataset, may_grow=may_grow)

    def fit_schema(self, data: DataSplits) -> Schema:
        name = self.schema.label
        scales = data.schema.scales | {name: _centre_and_spread(data, data.schema.targets.index(name))}
        return dataclasses.replace(data.schema, scales=scales)

    def initial_bias(self, stats: DatasetStats) -> Tensor:
        return torch.zeros(1)

    def _log_ratios(self, logits: Tensor) -> Tensor:
        """Return the logarithm of each prediction over the centre."""
        return (logits.double() * self._log_unit).clamp(-_MAX_LOG, _MAX_LOG)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each row's, in float64. Poisson's and Tweedie's are half their deviance."""
        if not self._has_log_link:
            targets = (labels - self.centre) / self.spread
            if self.schema.loss == "huber":
                return functional.huber_loss(logits.double(), targets, reduction="none", delta=_HUBER_DELTA)
            return (logits.double() - targets).square() / 2
        logs = self._log_ratios(logits)
        ratios = labels / self.centre
        if self.schema.tweedie_power is None:
            return (ratios.xlogy(ratios) - ratios * (logs + 1) + logs.exp()) / self._dispersion
        low = 1 - self.schema.tweedie_power
        high = 2 - self.schema.tweedie_power
        halves = ratios**high / (low * high) - ratios * (low * logs).exp() / low + (high * logs).exp() / high
        return halves / self._dispersion

    def loss(self, scored: Scored) -> Tensor:
        logits, labels, weights = scored
        return (self.losses(logits, labels) @ weights.double()).to(logits.dtype)

    def link(self, logits: Tensor) -> Tensor:
        # As tensors, since an exporter would round Python's numbers to float32.
        centre, spread = torch.tensor([self.centre, self.spread], dtype=torch.float64, device="cpu")
        if self._has_log_link:
            return centre * self._log_ratios(logits).exp()
        return centre + spread * logits.double()

    def meter(self) -> Meter:
        return _AmountMeter(self)

    def measure_in_groups(self, scored: Scored, groups: Tensor) -> Metrics:
        gains = scored.labels.numpy()
        if (gains < 0).any():
            raise InputError(
                f"NDCG needs amounts of 0 or more, and {self.schema.label!r} has {gains.min():g}"
            )
        return {"ndcg": group_ndcg(groups.numpy(), scored.logits.numpy(), gains)}

    def predicted_and_observed(self, scored: Scored) -> tuple[Tensor, Tensor]:
        return self.link(scored.logits), scored.labels

    def summary(self, metrics: Metrics) -> str:
        return f"RMSE {metrics['rmse']:.5g}, MAE {metrics['mae']:.5g}"
