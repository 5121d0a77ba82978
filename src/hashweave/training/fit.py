"""From datasets to a trained model. The estimators and the command line both come through here."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from hashweave.config import TrainConfig, configure
from hashweave.data.sharding import serve_rows
from hashweave.data.splits import DatasetStats, DataSplits
from hashweave.errors import InputError, setting
from hashweave.io.checkpoint import read_groups
from hashweave.io.model_folder import from_outline
from hashweave.models.base import Model
from hashweave.models.unknown_ids import UnknownIds
from hashweave.tasks.base import Scored, score
from hashweave.training.callbacks import Callback, CheckpointManager, EarlyStopping, LogEvaluations
from hashweave.training.job import Job, new_model, open_datasets, read_splits, train_config_for
from hashweave.training.trainer import Trainer
from hashweave.version import __version__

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


def _built_on_first_rank(job: Job, data: DataSplits, build: Callable[[DatasetStats], Model]) -> Model:
    """The first rank builds it from the rows of all, so it is the one that a lone process would build."""
    job.announce("counting ids")
    stats = data.stats(job.device)
    model = None
    if job.ranks.is_first:
        model = build(stats)
        job.ranks.broadcast_object(None)
    else:
        serve_rows([data.training, data.validation], job.ranks)
    if job.ranks.size > 1:
        model = job.ranks.broadcast_object(model and model.cpu())
    assert model is not None
    return model.to(job.device).train()


def _validate(trainer: Trainer) -> dict[str, Any]:
    """Return the metrics, and the mean predicted and observed values in groups of about one size."""
    validation = trainer.data.validation
    ranks = trainer.data.ranks
    # Made at once: small arrays kept between the batches' large ones would fragment the heap.
    table = torch.empty(validation.count, 3, device=trainer.model.device)

    def tabled() -> Iterator[Scored]:
        free = table
        for scored in score(trainer.model, trainer.validation_batches()):
            filled, free = free.tensor_split([len(scored.labels)])
            filled.copy_(torch.stack([*trainer.task.predicted_and_observed(scored), scored.weights], 1))
            yield scored

    metrics = trainer.task.measure(tabled(), ranks)
    predicted, observed, weights = ranks.concatenate(table.cpu().numpy()).T
    edges = np.quantile(predicted, np.linspace(0, 1, _CALIBRATION_GROUPS + 1)[1:-1])
    groups = np.unique(np.searchsorted(edges, predicted), return_inverse=True)[1]  # ties stay together
    sums = np.stack([np.bincount(groups, values * weights) for values in (predicted, observed, 1)])
    unknown = UnknownIds(trainer.model)
    for rows in validation.in_order():
        unknown.add(rows, 1 + _ROWS_FOR_UNKNOWN_IDS * len(rows) // validation.count)
    curve = (sums[:2] / sums[2]).round(6).tolist()
    return {"validation": metrics, "calibration_curve": curve, "unknown_ids": unknown.shares(ranks)}


def _conclude(trainer: Trainer) -> TrainResult:
    """Record what the validation rows tell, before the model learns them."""
    state = trainer.state
    trainer.model.record |= {"best_epoch": state.best_epoch} | _validate(trainer)
    for callback in trainer.callbacks:
        callback.on_best_model(trainer)
    if state.best_epoch == 0:
        logger.warning("no evaluation beat the model that the training started from, so its weights are kept")
    if state.best_epoch == trainer.config.epochs:
        logger.info(f"the last evaluation was the best, so more {setting('epochs')} may gain")
    if trainer.task.is_chance(trainer.model.record["validation"]):
        logger.warning("on the validation rows, the model ranks no better than chance")
    return TrainResult(trainer.model, state.history, state.rows_seen / state.seconds)


def _last_passes(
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
    held_out = data._replace(training=data.validation, rows=rows)
    return Trainer(model, held_out, config.model_copy(update=changes), callbacks, mean_weight)


def _environment(device: torch.device) -> dict[str, Any]:
    """Return what the last bits of a result depend on."""
    versions = {"torch": str(torch.__version__), "hashweave": __version__}
    return {"device": str(device), "threads": torch.get_num_threads()} | versions


def _first_trainer(job: Job, data: DataSplits, config: TrainConfig, callbacks: Sequence[Callback]) -> Trainer:
    def build(stats: DatasetStats) -> Model:
        if job.parent is None:
            return new_model(job.config, stats)
        return job.parent.extend(job.config.model.budget, stats, config.seed)

    trainer = Trainer(_built_on_first_rank(job, data, build), data, config, callbacks)
    if job.parent is not None:
        job.parent = None  # a linear model has been copied
        trainer.evaluate()
        trainer.optimizer.protect_trained_weights(data)
    return trainer


def _resumed_trainer(
    job: Job, data: DataSplits, config: TrainConfig, callbacks: Sequence[Callback], path: Path
) -> Trainer:
    assert job.checkpoint is not None
    saved = job.checkpoint["training"]
    groups = job.ranks.broadcast_dict(read_groups(path) if job.ranks.is_first else {})
    model = from_outline(job.checkpoint)
    model.load_state_dict(groups["model"], assign=True)
    model.record = dict(saved)
    model.to(job.device).train()
    is_last = "validation" in saved
    if is_last and config.epochs != saved["epochs"]:
        hint = f"Pass {setting('epochs', saved['epochs'])}"
        raise InputError(f"the training is past its epochs, and at its last passes. {hint}")
    trainer = (_last_passes if is_last else Trainer)(model, data, config, callbacks)
    trainer.restore(job.checkpoint["progress"], groups)
    logger.info(f"resuming after step {trainer.step:,}{' on the held-out rows' * is_last}")
    for name, value in _environment(job.device).items():
        if saved[name] != value:
            logger.info(f"{name} was {saved[name]} and is now {value}, so the rounding may change")
    return trainer


def fit_splits(job: Job, data: DataSplits, checkpoints: CheckpointManager | None = None) -> TrainResult:
    """Train until validation stops improving, and then learn the held-out rows."""
    callbacks = [EarlyStopping(), LogEvaluations(), *job.callbacks, *filter(None, [checkpoints])]
    if job.checkpoint is None or checkpoints is None:
        config = train_config_for(job.config, data)
        trainer = _first_trainer(job, data, config, callbacks)
        trainer.model.record = {}
    else:
        saved = job.checkpoint["training"]
        batch_size = saved["batch_size"] + -saved["batch_size"] % job.ranks.size
        config = configure(saved | {"epochs": job.config.train.epochs, "batch_size": batch_size}).train
        trainer = _resumed_trainer(job, data, config, callbacks, checkpoints.path)
    model = trainer.model
    model.record |= config.model_dump() | {"budget": job.config.model.budget} | job.record
    model.record |= data.record | _environment(job.device)
    if "validation" in model.record:
        assert job.checkpoint is not None
        result = TrainResult(model, *job.checkpoint["result"])
    else:
        trainer.fit()
        result = _conclude(trainer)
        if not data.is_held_out:
            return result
        if checkpoints is not None:
            checkpoints.notes["result"] = result[1:]
        groups = trainer.optimizer.state_groups()
        del trainer, groups["average"]  # with their copies of the memory, and the CUDA graph

        def admit(stats: DatasetStats) -> Model:
            model.admit_held_out(job.config.model.budget, stats, is_extended="is_extended" in job.record)
            return model

        trainer = _last_passes(_built_on_first_rank(job, data, admit), data, config, callbacks)
        trainer.optimizer.load_state_groups(groups, is_new_stage=True)
        del groups
    trainer.fit("learning the held-out rows")
    return result._replace(model=trainer.model)


def fit(job: Job) -> TrainResult:
    with read_splits(job, *open_datasets(job)) as data:
        return fit_splits(job, data)
