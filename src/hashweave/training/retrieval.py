"""Trains a recommender. A plain table of the items learns, and then becomes codes that fit the budget."""

import functools
import logging
import math
from contextlib import AbstractContextManager
from typing import Any

from hashweave.config import TrainConfig
from hashweave.data.dataset import Dataset
from hashweave.data.history_splits import HistorySplits, load_histories
from hashweave.data.schema import Schema
from hashweave.data.splits import DataSplits
from hashweave.io.checkpoint import read_groups
from hashweave.models.retrieval.building import coded, exactly_coded, item_counts, new_table
from hashweave.models.retrieval.encoders import ENCODERS
from hashweave.models.retrieval.towers import TwoTowers
from hashweave.sizes import format_size
from hashweave.training.callbacks import Callback, CheckpointManager, EarlyStopping, LogEvaluations
from hashweave.training.conclusion import TrainResult, conclude
from hashweave.training.job import Job
from hashweave.training.trainer import Trainer

logger = logging.getLogger(__name__)

_RATES = {"learning_rate": 2e-3, "embedding_learning_rate": 0.02}
_STEPS_IN_AN_EPOCH = 48  # unless a batch would then be too small or too large
_MIN_BATCH_SIZE = 4
_MAX_BATCH_ENTRIES = 2**14  # for each rank
_MAX_STEPS_BETWEEN_EVALUATIONS = 1024
# About the curvature of one interaction's loss, in a direction's element. It pulls to the earlier vectors.
_NIGHT_L2 = 1.5
_LAST_PASSES = 2
_TUNING_STEPS = 64
_TUNING_RATES = {"learning_rate": 5e-4, "embedding_learning_rate": 2e-3}


def read_histories(
    job: Job, dataset: Dataset, valid: Dataset | None, schema: Schema
) -> AbstractContextManager[DataSplits]:
    job.announce("reading")
    is_ordered = ENCODERS[str(job.config.model.model)].is_ordered
    learned = job.record.get("init_from_last_rows")
    return load_histories(
        dataset, valid, schema, job.advance, is_ordered=is_ordered, learned_up_to=learned and float(learned)
    )


def _config_for(job: Job, data: DataSplits) -> TrainConfig:
    ranks = data.ranks.size
    largest = ranks * _MAX_BATCH_ENTRIES * data.rows // data.entries
    batch_size = min(max(data.rows // _STEPS_IN_AN_EPOCH, _MIN_BATCH_SIZE), largest)
    batch_size = job.config.train.batch_size or batch_size + -batch_size % ranks
    steps = min(math.ceil(data.rows / batch_size), _MAX_STEPS_BETWEEN_EVALUATIONS)
    defaults: dict[str, Any] = _RATES | {
        "batch_size": batch_size,
        "eval_every": steps,
        "ema_steps": steps,
        "l2": 0.0 if job.parent is None else _NIGHT_L2 / data.mean_weight,
    }
    return TrainConfig(**defaults | job.config.train.given())


class _StopTuning(Callback):
    def on_step(self, trainer: Trainer) -> None:
        trainer.should_stop = trainer.step + 1 >= _TUNING_STEPS


class _RetrievalStages:
    """The reported figures are the codes'. The table then learns the held-out items, and is coded again."""

    def __init__(self, job: Job, data: HistorySplits, checkpoints: CheckpointManager | None) -> None:
        self._job = job
        self._data = data
        self._checkpoints = checkpoints
        self._callbacks = [EarlyStopping(), LogEvaluations(), *job.callbacks, *filter(None, [checkpoints])]
        self._config = _config_for(job, data) if job.checkpoint is None else job.resumed_config()

    def _trainer(self, model: Any, data: DataSplits, callbacks: Any, **changes: Any) -> Trainer:
        model.to(self._job.device).prepare_training(self._data.items.keys, item_counts(model))
        return Trainer(model, data, self._config.model_copy(update=changes), callbacks)

    def _first_trainer(self, table: Any) -> Trainer:
        return self._trainer(table, self._data, self._callbacks)

    def _last_trainer(self, table: Any) -> Trainer:
        passes = min(_LAST_PASSES, math.ceil(table.record["best_epoch"]))
        return self._trainer(table, self._data.complete, self._callbacks, epochs=passes, eval_every=None)

    def _as_codes(self, table: Any, data: DataSplits) -> TwoTowers:
        """Code the table, and train the codebooks and the encoder briefly with the codes fixed."""
        self._job.announce("learning codes")
        budget = self._job.config.model.budget
        exact = exactly_coded(table, budget)
        if exact is not None:
            return exact
        model = self._job.ranks.run_on_first(lambda: coded(table, budget))
        model.record = table.record
        # All items share the codebooks, which a night of few users must not bend to itself.
        share = min(2 * float(self._data.counts.sum() / item_counts(table).sum()), 1)
        rates = {
            name: rate * share * min(getattr(self._config, name) / _RATES[name], 1)
            for name, rate in _TUNING_RATES.items()
        }
        changes = rates | {"l2": 0.0, "epochs": 2, "eval_every": None, "ema_steps": _TUNING_STEPS // 4}
        self._trainer(model, data, [_StopTuning()], **changes).fit()
        return model

    def _start(self) -> Trainer:
        job = self._job
        if job.checkpoint is not None and self._checkpoints is not None:
            groups = job.ranks.broadcast_dict(
                read_groups(self._checkpoints.path) if job.ranks.is_first else {}
            )
            return job.resumed_trainer(groups, self._first_trainer, self._last_trainer)
        parent: Any = job.parent
        build = functools.partial(
            new_table, job.config.model, self._data, parent, self._config.seed, job.device
        )
        trainer = self._first_trainer(job.ranks.run_on_first(build))
        if job.parent is not None:
            job.parent = None
            trainer.evaluate()
            trainer.optimizer.protect_trained_weights(self._data)
        return trainer

    def run(self) -> TrainResult:
        trainer = self._start()
        table = trainer.model
        table.record |= self._job.record_of(self._config, self._data)
        if "validation" in table.record:
            assert self._job.checkpoint is not None
            result = TrainResult(table, *self._job.checkpoint["result"])
        else:
            trainer.fit()
            table.record["training_bytes"] = trainer.embedding_state_bytes()
            judge = trainer.judging(self._as_codes(table, self._data))
            metrics = judge.measure()
            size = format_size(judge.model.embedding_bytes)
            logger.info(f"as {size} of codes, validation {judge.task.summary(metrics)}")
            result = conclude(judge, {"validation": metrics})
            if not self._data.is_held_out:
                return result
            if self._checkpoints is not None:
                self._checkpoints.notes["result"] = result[1:]
            groups = trainer.optimizer.state_groups()
            del trainer, judge, groups["average"]  # with their copies of the table
            trainer = self._last_trainer(table)
            trainer.optimizer.load_state_groups(groups, is_new_stage=True)
        trainer.fit("learning the held-out items")
        del trainer
        return result._replace(model=self._as_codes(table, self._data.complete))


def fit_histories(job: Job, data: DataSplits, checkpoints: CheckpointManager | None = None) -> TrainResult:
    assert isinstance(data, HistorySplits)
    with job.running():
        return _RetrievalStages(job, data, checkpoints).run()
