"""Trains a recommender. A plain table of the items learns, and is then turned into codes that fit the budget."""

import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hashweave.config import TrainConfig
from hashweave.data.dataset import Dataset
from hashweave.data.history_splits import HistorySplits, load_histories
from hashweave.data.interactions import NO_NAMES
from hashweave.data.schema import Schema
from hashweave.data.splits import DataSplits
from hashweave.errors import InputError, setting
from hashweave.io.checkpoint import read_groups
from hashweave.models.base import check_capacity
from hashweave.models.retrieval.catalogue import Catalogue
from hashweave.models.retrieval.encoders import ENCODERS
from hashweave.models.retrieval.towers import CODEBOOK_DTYPE, DEFAULT_DIM, TowerArchitecture, TwoTowers
from hashweave.quantization.allocation import code_tables, smallest_size
from hashweave.quantization.sensitivity import Sensitivity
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
_LAST_PASSES = 2
_TUNING_STEPS = 64
_TUNING_RATES = {"learning_rate": 5e-4, "embedding_learning_rate": 2e-3}
_MAX_BITS = 8  # for an element. More would change no recommendation
_TRAINED_NORM = 3.0
_COUNTS_KEPT = 0.8  # of an earlier training's, in the order of popularity
_ITEMS_AT_ONCE = 2**16


def read_histories(
    job: Job, dataset: Dataset, valid: Dataset | None, schema: Schema
) -> AbstractContextManager[DataSplits]:
    job.announce("reading")
    is_ordered = ENCODERS[str(job.config.model.model)].is_ordered
    return load_histories(dataset, valid, schema, job.advance, is_ordered=is_ordered)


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
        "l2": 0.0,
    }
    return TrainConfig(**defaults | job.config.train.given())


def _knots(count: int) -> np.ndarray:
    """Return the positions at which a model records its items' counts: the others' follow from those."""
    return np.unique(np.geomspace(1, count, 32).round().astype(np.int64)) - 1


def _counts_of(model: TwoTowers) -> np.ndarray:
    count = len(model.catalogue)
    return np.interp(np.log1p(np.arange(count)), np.log1p(_knots(count)), model.record["item_counts"])


def _blocks(model: TwoTowers) -> Iterator[Tensor]:
    """Yield the items' directions."""
    for positions in torch.arange(len(model.catalogue), device=model.device).split(_ITEMS_AT_ONCE):
        yield model.directions(model.embeddings(positions))


@torch.no_grad()
def _new_table(job: Job, data: HistorySplits, seed: int) -> TwoTowers:
    """Return a model of all items so far, by falling popularity. It starts from any earlier model."""
    parent = job.parent
    assert parent is None or isinstance(parent, TwoTowers)
    old = NO_NAMES if parent is None else parent.catalogue.names
    names = old.then(data.items)
    counts = np.zeros(len(names.keys))
    counts[: len(old.keys)] = 0 if parent is None else _COUNTS_KEPT * _counts_of(parent)
    counts[Catalogue(names).find(torch.from_numpy(data.items.keys)).numpy()] += data.counts
    order = np.argsort(-counts, kind="stable")
    dim = job.config.model.dim or DEFAULT_DIM
    needed = smallest_size(torch.empty(len(order), dim, dtype=CODEBOOK_DTYPE, device="meta"))
    if job.config.model.budget < needed:
        raise InputError(f"{len(order):,} items need a {setting('budget')} of {needed:,} bytes or more")
    check_capacity(len(order) * dim, job.device)
    architecture = TowerArchitecture(str(job.config.model.model), dim, len(order) * dim, "table", seed)
    model = TwoTowers(data.schema, architecture)
    model.catalogue = Catalogue(names.take(order))
    model.record = {"item_counts": counts[order][_knots(len(order))].tolist()}
    if parent is not None:
        model.take_over(parent)
        positions = model.catalogue.find(torch.from_numpy(old.keys)).split(_ITEMS_AT_ONCE)
        for part, directions in zip(positions, _blocks(parent), strict=True):
            model.embedding_weight[part] = _TRAINED_NORM * directions
        logger.info(f"the catalogue has {len(order):,} items, and had {len(old.keys):,}")
    return model


@torch.no_grad()
def _coded(table: TwoTowers, budget: int) -> TwoTowers:
    """A popular item's errors count for more, as it is in more histories and near the top of more lists."""
    directions = torch.cat([block.to(CODEBOOK_DTYPE) for block in _blocks(table)])
    weights = torch.from_numpy(np.sqrt(_counts_of(table))).to(table.device)
    metric = torch.eye(directions.shape[1], dtype=torch.float64, device=table.device)
    sensitivity = Sensitivity((weights / weights.sum()).float(), metric)
    budget = min(budget, smallest_size(directions) + directions.numel() * _MAX_BITS // 8 + 2**16)
    generator = torch.Generator().manual_seed(table.architecture.seed)
    (coded,) = code_tables([directions], [sensitivity], budget, generator)
    return table.with_codes(*coded).cpu()


class _StopTuning(Callback):
    def on_step(self, trainer: Trainer) -> None:
        trainer.should_stop = trainer.step + 1 >= _TUNING_STEPS


class _Stages:
    """The reported figures are those of the codes. The table then learns the held-out items, and is coded again."""

    def __init__(self, job: Job, data: HistorySplits, checkpoints: CheckpointManager | None) -> None:
        self._job = job
        self._data = data
        self._checkpoints = checkpoints
        self._callbacks = [EarlyStopping(), LogEvaluations(), *job.callbacks, *filter(None, [checkpoints])]
        self._config = _config_for(job, data) if job.checkpoint is None else job.resumed_config()

    def _trainer(self, model: Any, data: DataSplits, callbacks: Any, **changes: Any) -> Trainer:
        model.to(self._job.device).prepare_training(self._data.items.keys, _counts_of(model))
        return Trainer(model, data, self._config.model_copy(update=changes), callbacks)

    def _first_trainer(self, table: Any) -> Trainer:
        return self._trainer(table, self._data, self._callbacks)

    def _last_trainer(self, table: Any) -> Trainer:
        passes = min(_LAST_PASSES, math.ceil(table.record["best_epoch"]))
        return self._trainer(table, self._data.complete, self._callbacks, epochs=passes, eval_every=None)

    def _as_codes(self, table: Any, data: DataSplits) -> TwoTowers:
        """Code the table, and train the codebooks and the encoder briefly with the codes fixed."""
        self._job.announce("learning codes")
        model = self._job.ranks.run_on_first(lambda: _coded(table, self._job.config.model.budget))
        model.record = table.record
        rates = {
            name: rate * min(getattr(self._config, name) / _RATES[name], 1)
            for name, rate in _TUNING_RATES.items()
        }
        changes = rates | {"epochs": 2, "eval_every": None, "ema_steps": _TUNING_STEPS // 4}
        self._trainer(model, data, [_StopTuning()], **changes).fit()
        return model

    def _start(self) -> Trainer:
        job = self._job
        if job.checkpoint is not None and self._checkpoints is not None:
            groups = job.ranks.broadcast_dict(
                read_groups(self._checkpoints.path) if job.ranks.is_first else {}
            )
            return job.resumed_trainer(groups, self._first_trainer, self._last_trainer)
        trainer = self._first_trainer(
            job.ranks.run_on_first(lambda: _new_table(job, self._data, self._config.seed))
        )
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
        return _Stages(job, data, checkpoints).run()
