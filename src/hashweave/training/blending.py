"""Trains a linear model to be blended with a network. The two err differently, so their mean often wins.

Its few passes write no checkpoint: a training that is stopped in them goes on until the next one.
"""

import logging

import numpy as np

from hashweave.config import ModelConfig, configure
from hashweave.data.splits import DatasetStats, DataSplits
from hashweave.models.base import Model
from hashweave.models.blend import Blend
from hashweave.models.hashed import HashedModel
from hashweave.models.linear import LinearModel
from hashweave.tasks.base import score
from hashweave.training.callbacks import CheckpointManager
from hashweave.training.conclusion import TrainResult, conclude, last_passes
from hashweave.training.job import Job, train_config_for, with_initial_bias
from hashweave.training.screening import MAX_OUTPUTS
from hashweave.training.trainer import Trainer

logger = logging.getLogger(__name__)

_EPOCHS = 2  # on three logs, as good in a blend as stopping early
_SHARES = (0, 0.25, 0.5, 0.75, 0.9)
_SHARE_OF_THE_BUDGET = 1 / 4  # the rest is for the network to grow into
_MIN_VALIDATION_ROWS = 2000  # fewer could not tell the gain from noise
_MAX_ROWS = 5_000_000  # which bounds the work that a kill can lose


def _linear_budget(network: Model, budget: int) -> int:
    size = network.embedding_bytes
    return min(size, budget - size, int(_SHARE_OF_THE_BUDGET * budget))


def _may_gain(network: Model, data: DataSplits, budget: int) -> bool:
    has_room = 4 * _linear_budget(network, budget) >= network.embedding_bytes
    has_rows = data.ranks.sum(data.validation.count) >= _MIN_VALIDATION_ROWS and data.rows <= _MAX_ROWS
    return bool(network.schema.id_tables and network.outputs <= MAX_OUTPUTS and has_room and has_rows)


def _best_share(network: Model, of_linear: Trainer) -> float:
    """Return the linear model's share of the logits at which the validation loss is lowest. It may be 0."""
    losses = np.zeros(len(_SHARES))
    for batch in of_linear.validation_batches():
        (first,) = score(network, [batch])
        (second,) = score(of_linear.model, [batch])
        blends = (first._replace(logits=first.logits.lerp(second.logits, share)) for share in _SHARES)
        losses += [float(of_linear.task.loss(blend)) for blend in blends]
    return _SHARES[int(of_linear.data.ranks.sum(losses).argmin())]


def _learn_held_out(of_linear: Trainer) -> None:
    of_linear.model.record = {"best_epoch": of_linear.config.epochs}
    trainer = last_passes(of_linear.model, of_linear.data, of_linear.config, of_linear.callbacks)
    trainer.optimizer.load_state_groups(of_linear.optimizer.state_groups(), is_new_stage=True)
    trainer.fit("learning the held-out rows")


class Blender:
    """Holds a blend's linear model, if there is one, while the network trains."""

    def __init__(self, job: Job, checkpoints: CheckpointManager | None) -> None:
        self._job = job
        self._checkpoints = checkpoints
        self._linear: LinearModel | None = None
        self._share = 0.0

    def hold(self, linear: LinearModel, share: float) -> None:
        self._linear = linear
        self._share = share
        if self._checkpoints is not None:
            self._checkpoints.carry("linear", linear, share)

    @property
    def budget_left(self) -> int:
        return self._job.config.model.budget - (0 if self._linear is None else self._linear.embedding_bytes)

    def blended(self, model: Model) -> Model:
        if self._linear is None:
            return model
        assert isinstance(model, HashedModel)
        return Blend.of(model, self._linear, self._share)

    def is_due(self, network: Model, data: DataSplits, *, may_be_new: bool) -> bool:
        """Tell whether a linear model is to be trained beside this one."""
        return self._linear is not None or (may_be_new and _may_gain(network, data, self.budget_left))

    def _linear_trainer(self, of_network: Trainer) -> Trainer:
        """Return a trainer, which never evaluates, of a new linear model or of the one that is held."""
        job = self._job
        data = of_network.data
        seed = of_network.config.seed
        budget = _linear_budget(of_network.model, job.config.model.budget)

        def build(stats: DatasetStats) -> Model:
            if self._linear is not None:
                return self._linear.cpu().extend(max(budget, self._linear.embedding_bytes), stats, seed)
            logger.info("a second model is linear, and may be blended with the first")
            config = ModelConfig(model="linear", budget=budget)
            return with_initial_bias(LinearModel.build(config, stats, of_network.model.outputs, seed), stats)

        settings = {"model": "linear", "seed": seed, "batch_size": of_network.config.batch_size}
        settings["epochs"] = min(_EPOCHS, of_network.config.epochs)
        config = train_config_for(configure(settings), data).model_copy(update={"eval_every": None})
        trainer = Trainer(job.on_first_rank(data, "counting ids", build), data, config, job.callbacks)
        if self._linear is not None:
            trainer.optimizer.protect_trained_weights(data)
        return trainer

    def conclude(self, of_network: Trainer, *, learns_held_out: bool) -> TrainResult:
        """Train the linear model, and record what validation tells of the blend. A night keeps the share."""
        of_linear = self._linear_trainer(of_network)
        linear = of_linear.model
        assert isinstance(linear, LinearModel)
        if of_network.state.best_epoch:  # or the night keeps the weights that it started from
            of_linear.fit()
        of_network.model.record["training_bytes"] += of_linear.embedding_state_bytes()
        self._share = self._share or _best_share(of_network.model, of_linear)
        if not self._share:
            logger.info("no blend validates better, so the first model is kept")
            return conclude(of_network)
        logger.info(f"the linear model has {self._share:.0%} of the blend")
        self._linear = linear
        result = conclude(of_network.judging(self.blended(of_network.model)))
        if learns_held_out:
            _learn_held_out(of_linear)
            self.hold(linear, self._share)
        return result
