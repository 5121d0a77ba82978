"""What follows a model's epochs: the record of its validation, and its last passes over the held-out rows."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hashweave.config import TrainConfig
from hashweave.data.splits import DataSplits
from hashweave.errors import setting
from hashweave.models.base import Model
from hashweave.models.unknown_ids import UnknownIds
from hashweave.tasks import row_task_for
from hashweave.tasks.base import Scored, score
from hashweave.training.callbacks import Callback
from hashweave.training.trainer import Trainer

logger = logging.getLogger(__name__)

_ROWS_FOR_UNKNOWN_IDS = 20_000
_CALIBRATION_GROUPS = 20
# The held-out rows are learned at these shares of the rates. At the full ones, a model that sees only those
# overfits them: on validation rows of five logs, four then lost up to 0.007 of AUC. With these, all gained.
_LAST_RATE = 0.1
_LAST_EMBEDDING_RATE = 0.5
# Where ids share their weights, a step for one disturbs the others. At 0.5, two of six such models lost AUC.
_LAST_CROWDED_RATE = 0.2
_MIN_LAST_STEPS = 64
_MAX_BATCH_PARTS = 10


class TrainResult(NamedTuple):
    model: Model  # whose `record` has its validation figures
    history: list[dict[str, Any]]
    samples_per_second: float


def _calibration_curve(table: np.ndarray) -> list[list[float]]:
    """Return the mean predicted and observed values, in groups of about one size."""
    predicted, observed, weights = table[~np.isnan(table[:, 1])].T
    if not len(weights):
        return [[], []]
    edges = np.quantile(predicted, np.linspace(0, 1, _CALIBRATION_GROUPS + 1)[1:-1])
    groups = np.unique(np.searchsorted(edges, predicted), return_inverse=True)[1]  # ties stay together
    sums = np.stack([np.bincount(groups, values * weights) for values in (predicted, observed, 1)])
    return (sums[:2] / sums[2]).tolist()


def _validate(trainer: Trainer) -> dict[str, Any]:
    validation = trainer.data.validation
    ranks = trainer.data.ranks
    task = row_task_for(trainer.model.schema)
    # Made at once: small arrays kept between the batches' large ones would fragment the heap.
    table = torch.empty(validation.count, 3, dtype=torch.float64, device=trainer.model.device)

    def tabled() -> Iterator[Scored]:
        free = table
        for scored in score(trainer.model, trainer.validation_batches()):
            filled, free = free.tensor_split([len(scored.labels)])
            filled.copy_(torch.stack([*task.predicted_and_observed(scored), scored.weights], 1))
            yield scored

    metrics = task.measure(tabled(), ranks)
    curve = _calibration_curve(ranks.concatenate(table.cpu().numpy()))
    unknown = UnknownIds(trainer.model)
    for rows in validation.in_order():
        unknown.add(rows, 1 + _ROWS_FOR_UNKNOWN_IDS * len(rows) // validation.count)
    return {"validation": metrics, "calibration_curve": curve, "unknown_ids": unknown.shares(ranks)}


def conclude(trainer: Trainer, findings: dict[str, Any] | None = None) -> TrainResult:
    """Record what the validation rows tell, or these findings, before the model learns them."""
    state = trainer.state
    trainer.model.record |= {"best_epoch": state.best_epoch} | (findings or _validate(trainer))
    for callback in trainer.callbacks:
        callback.on_best_model(trainer)
    if state.best_epoch == 0:
        logger.warning("no evaluation beat the model that the training started from, so its weights are kept")
    if state.best_epoch == trainer.config.epochs:
        logger.info(f"the last evaluation was the best, so more {setting('epochs')} may gain")
    if trainer.task.is_chance(trainer.model.record["validation"]):
        logger.warning("on the validation rows, the model ranks no better than chance")
    return TrainResult(trainer.model, state.history, state.rows_seen / state.seconds)


def last_passes(
    model: Model, data: DataSplits, config: TrainConfig, callbacks: Sequence[Callback]
) -> Trainer:
    """Return a trainer that learns the held-out rows gently, and does not evaluate."""
    assert config.batch_size and config.l2 is not None
    rows = int(data.ranks.sum(data.validation.count))
    # On a million ratings, three passes overfitted a network and lost 0.003 of AUC, where one gained 0.002.
    passes = max(1, round(model.record["best_epoch"]))
    if model.overfits_quickly:
        passes = min(passes, math.ceil(_MIN_LAST_STEPS * config.batch_size / _MAX_BATCH_PARTS / rows))
    # Adam moves a weight by the step, and not by the row. So few rows come in parts of the usual batch.
    smallest = max(config.batch_size // _MAX_BATCH_PARTS, 1)
    batch_size = min(config.batch_size, max(passes * rows // _MIN_LAST_STEPS, smallest))
    batch_size += -batch_size % data.ranks.size
    embedding_rate = _LAST_CROWDED_RATE if model.is_crowded else _LAST_EMBEDDING_RATE
    changes = {
        "epochs": passes,
        "batch_size": batch_size,
        "eval_every": None,
        "learning_rate": _LAST_RATE * (config.learning_rate or 0),
        "embedding_learning_rate": embedding_rate * (config.embedding_learning_rate or 0),
        # The penalty is shared out over an epoch's rows, and is to weigh on a step as it did.
        "l2": max(rows, batch_size) / max(data.rows, config.batch_size) * config.l2,
        "ema_steps": min(config.ema_steps, passes * math.ceil(rows / batch_size)),
    }
    # A row's gradient stays as large as it was, since the optimizer remembers their size.
    mean_weight = data.mean_weight * config.batch_size / batch_size
    held_out = dataclasses.replace(data, training=data.validation, rows=rows)
    return Trainer(model, held_out, config.model_copy(update=changes), callbacks, mean_weight)
