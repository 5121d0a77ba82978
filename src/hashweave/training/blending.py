"""Trains a linear model to be blended with a network. The two err differently, so their mean often wins.

Its few passes write no checkpoint: a training that is stopped in them goes on until the next one.
"""

import logging
from typing import Any

import numpy as np

from hashweave.config import ModelConfig, TrainConfig, configure
from hashweave.data.splits import DatasetStats, DataSplits
from hashweave.models.base import Model
from hashweave.models.blend import Blend
from hashweave.models.hashed import HashedModel
from hashweave.models.linear import LinearModel
from hashweave.models.neural import LEARNING_RATES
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


def _best_share(of_network: Trainer, linear: Model) -> float:
    """Return the linear model's share of the logits at which the validation loss is lowest. It may be 0."""
    losses = np.zeros(len(_SHARES))
    for batch in of_network.validation_batches():
        (first,) = score(of_network.model, [batch])
        (second,) = score(linear, [batch])
        blends = (first._replace(logits=first.logits.lerp(second.logits, share)) for share in _SHARES)
        losses += [float(of_network.task.loss(blend)) for blend in blends]
    return _SHARES[int(of_network.data.ranks.sum(losses).argmin())]


def _config_for(of_network: Trainer, is_night: bool) -> TrainConfig:
    """Return the linear model's, which never evaluates. A night that is to be gentle is so for both."""
    network = of_network.config
    settings = {"model": "linear", "seed": network.seed, "batch_size": network.batch_size}
    config = train_config_for(configure(settings | {"epochs": min(_EPOCHS, network.epochs)}), of_network.data)
    changes: dict[str, Any] = {"eval_every": None}
    for name, usual in LEARNING_RATES.items() if is_night else ():
        changes[name] = getattr(config, name) * min(1, getattr(network, name) / usual)
    return config.model_copy(update=changes)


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

    def extend(self, of_network: Trainer) -> None:
        """Grow the linear model for a night's ids and columns, once the network has grown."""
        linear = self._linear
        assert linear is not None
        budget = max(_linear_budget(of_network.model, self._job.config.model.budget), linear.embedding_bytes)
        seed = of_network.config.seed
        grown = self._job.on_first_rank(
            of_network.data, "counting ids", lambda stats: linear.extend(budget, stats, seed)
        )
        self.hold(grown, self._share)

    def _new_linear(self, of_network: Trainer) -> LinearModel:
        logger.info("a second model is linear, and may be blended with the first")
        network = of_network.model
        config = ModelConfig(model="linear", budget=_linear_budget(network, self._job.config.model.budget))

        def build(stats: DatasetStats) -> LinearModel:
            linear = LinearModel.build(config, stats, network.outputs, of_network.config.seed)
            return with_initial_bias(linear, stats)

        return self._job.on_first_rank(of_network.data, "counting ids", build)

    def conclude(self, of_network: Trainer, earlier: Model | None, *, learns_held_out: bool) -> TrainResult:
        """Train the linear model, and record what validation tells of the blend.

        A night keeps the share, and also the `earlier` blend if that is as good.
        """
        is_night = self._linear is not None
        linear = self._new_linear(of_network) if self._linear is None else self._linear.to(self._job.device)
        of_linear = Trainer(linear, of_network.data, _config_for(of_network, is_night), self._job.callbacks)
        if is_night:
            of_linear.optimizer.protect_trained_weights(of_network.data)
        if not of_network.should_stop:
            of_linear.fit()
        of_network.model.record["training_bytes"] += of_linear.embedding_state_bytes()
        self._share = self._share or _best_share(of_network, linear)
        if not self._share:
            logger.info("no blend validates better, so the first model is kept")
            return conclude(of_network)
        logger.info(f"the linear model has {self._share:.0%} of the blend")
        self._linear = linear
        blend = self.blended(of_network.model)
        if earlier is not None:
            earlier.record = blend.record
            blend = min(earlier, blend, key=of_network.loss_of)
            # Epoch 0 stands for the model that the night started from.
            trained = of_network.state.best_epoch or of_linear.config.epochs
            of_network.state.best_epoch = 0 if blend is earlier else trained
        result = conclude(of_network.judging(blend))
        if learns_held_out:
            _learn_held_out(of_linear)
            self.hold(linear, self._share)
        return result
