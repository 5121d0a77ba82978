"""From datasets to a trained model. The estimators and the command line both come through here."""

import copy
import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hashweave.config import TrainConfig
from hashweave.data.dataset import Dataset
from hashweave.data.schema import Schema
from hashweave.data.splits import DatasetStats, DataSplits
from hashweave.io.checkpoint import read_groups
from hashweave.models.base import CapacityError, Model
from hashweave.models.blend import Blend
from hashweave.models.coded import CodedModel
from hashweave.models.hashed import HashedModel
from hashweave.models.table import TableModel
from hashweave.quantization.ids import Plan
from hashweave.tasks import task_for
from hashweave.tasks.base import RowTask
from hashweave.training import coding, screening
from hashweave.training.blending import Blender
from hashweave.training.callbacks import CheckpointManager, EarlyStopping, LogEvaluations
from hashweave.training.conclusion import TrainResult, conclude, last_passes
from hashweave.training.job import (
    Job,
    new_model,
    open_datasets,
    read_splits,
    train_config_for,
    with_initial_bias,
)
from hashweave.training.retrieval import fit_histories, read_histories
from hashweave.training.trainer import Trainer

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_MIN_GAIN_OF_A_TABLE = 1e-3  # of the hashed model's loss. Less would leave its codes nothing to win


class _Stages:
    """Trains a model, and where another promises better, that too. The one that validates best is kept.

    Where ids are crowded, the second is a table, which is turned into codes. Where the first has missed some
    inputs, it is a network with those. Otherwise it is a linear model, and is blended with the first. The
    *rival* is the finished model that the one in training has to beat: the first, or a night's earlier one.
    """

    def __init__(
        self, job: Job, data: DataSplits, checkpoints: CheckpointManager | None, learns_held_out: bool
    ) -> None:
        self._job = job
        self._data = data
        self._checkpoints = checkpoints
        self._learns_held_out = learns_held_out and data.is_held_out
        self._budget = job.config.model.budget
        self._is_extended = "is_extended" in job.record
        self._stopping = EarlyStopping()
        self._callbacks = [self._stopping, LogEvaluations(), *job.callbacks, *filter(None, [checkpoints])]
        self._rival: TrainResult | None = None
        self._blender = Blender(job, checkpoints)
        self._was_stopped = False  # by a callback of the user's
        if job.checkpoint is None or checkpoints is None:
            self._config = train_config_for(job.config, data)
            self._start()
        else:
            self._config = job.resumed_config()
            self._resume(job.checkpoint, checkpoints.path)

    def run(self) -> TrainResult:
        result = self._finish()
        build = self._second_builder(result.model)
        if build is not None:
            del self._trainer
            self._set_rival(result)
            second = self._on_first_rank("counting ids", build)
            if second is not None:
                self._begin(second)
                result = self._finish()
        result.model.record.pop("code_plan", None)
        result.model.to(self._job.device)
        return result

    def _on_first_rank(self, stage: str, work: Callable[[DatasetStats], _T]) -> _T:
        return self._job.on_first_rank(self._data, stage, work)

    def _begin(self, model: Model) -> None:
        model.record = {}
        self._trainer = Trainer(model, self._data, self._config, self._callbacks)

    def _start(self) -> None:
        job = self._job
        is_blend = isinstance(job.parent, Blend)
        if isinstance(job.parent, Blend):
            self._blender.hold(job.parent.linear, job.parent.architecture.linear_share)
            job.parent = job.parent.neural

        def build(stats: DatasetStats) -> Model:
            if job.parent is None:
                return new_model(job.config, stats)
            return job.parent.extend(self._blender.budget_left, stats, self._config.seed)

        self._begin(self._on_first_rank("counting ids", build))
        if job.parent is None:
            return
        is_alike = job.parent.schema.features == self._data.schema.features
        if isinstance(job.parent, CodedModel) and is_alike and not self._data.is_held_out:
            self._set_rival(TrainResult(job.parent, [], 0))
        if is_blend:
            self._blender.extend(self._trainer)
        if is_blend and not self._data.is_held_out:
            self._set_rival(TrainResult(copy.deepcopy(self._blender.blended(self._trainer.model)), [], 0))
        job.parent = None  # a linear model has been copied
        self._trainer.evaluate()
        self._trainer.optimizer.protect_trained_weights(self._data)

    def _resume(self, checkpoint: dict[str, Any], path: Path) -> None:
        job = self._job
        groups = job.ranks.broadcast_dict(read_groups(path) if job.ranks.is_first else {})
        if "rival" in checkpoint:
            self._set_rival(TrainResult(*CheckpointManager.carried("rival", checkpoint, groups)))
        if "linear" in checkpoint:
            self._blender.hold(*CheckpointManager.carried("linear", checkpoint, groups))
        shared: dict[str, Any] = {"data": self._data, "config": self._config, "callbacks": self._callbacks}
        self._trainer = job.resumed_trainer(
            groups, partial(Trainer, **shared), partial(last_passes, **shared)
        )

    def _set_rival(self, rival: TrainResult) -> None:
        self._rival = rival
        rival.model.cpu()
        if self._checkpoints is not None:
            self._checkpoints.carry("rival", *rival)
        # With more inputs, a network overfits no later than it did without them.
        gets_inputs = isinstance(rival.model, HashedModel) and not rival.model.is_crowded
        if gets_inputs and self._config.patience == TrainConfig().patience:
            self._stopping.expected_epoch = rival.model.record["best_epoch"]

    @property
    def _first(self) -> Model | None:
        """The first model, while a second one trains."""
        return None if self._rival is None or self._is_extended else self._rival.model

    @property
    def _earlier(self) -> Model | None:
        """The codes or the blend that a night started from, if the night has validation rows of its own."""
        return self._rival.model if self._rival is not None and self._is_extended else None

    @property
    def _may_try_again(self) -> bool:
        """A second model starts anew, and so would lose what an earlier training has learned."""
        return self._rival is None and not (
            self._is_extended or self._was_stopped or self._config.single_model
        )

    def _second_builder(self, first: Model) -> Callable[[DatasetStats], Model | None] | None:
        missed = first.record.pop("missed_inputs", None)
        if not self._may_try_again or not isinstance(first, HashedModel):
            return None
        if not missed and not first.may_gain_from_codes:
            return None

        def build(stats: DatasetStats) -> Model | None:
            seed = self._config.seed
            try:
                if not missed:
                    return with_initial_bias(TableModel.like(first, self._budget, stats, seed), stats)
                logger.info(f"a second model gets {screening.described(missed)}")
                model = HashedModel.build(self._job.config.model, stats, first.outputs, seed, **missed)
                return with_initial_bias(model, stats)
            except CapacityError:
                logger.info(f"{stats.device} lacks the memory for a second model")
                return None

        return build

    def _finish(self) -> TrainResult:
        """Bring the trainer's model to its end. Return it, or the rival if that is as good."""
        job = self._job
        record = self._trainer.model.record
        record |= job.record_of(self._config, self._data)
        if "validation" in record:
            assert job.checkpoint is not None
            result = TrainResult(self._trainer.model, *job.checkpoint["result"])
        else:
            self._fit_epochs()
            best = self._best_model()
            if best is None:
                logger.info("the second model does not validate better, so the first is kept")
                assert self._rival is not None
                return self._rival
            best.record = record
            if self._blender.is_due(best, self._data, may_be_new=record.get("missed_inputs") == {}):
                result = self._blender.conclude(
                    self._trainer, self._earlier, learns_held_out=self._learns_held_out
                )
            else:
                result = conclude(self._trainer.judging(best))
            if not self._learns_held_out:
                return result
            if self._checkpoints is not None:
                self._checkpoints.notes["result"] = result[1:]
            self._start_last_passes()
        self._trainer.fit("learning the held-out rows")
        model = self._trainer.model
        if isinstance(model, TableModel):
            plan = Plan(*record["code_plan"])
            code = partial(coding.recoded, model, budget=self._budget, seed=self._config.seed, plan=plan)
            model = self._on_first_rank("learning codes", code)
            model.record = record
        return result._replace(model=self._blender.blended(model))

    def _fit_epochs(self) -> None:
        trainer = self._trainer
        model = trainer.model
        trainer.fit()
        self._was_stopped = trainer.should_stop
        model.record["training_bytes"] = trainer.embedding_state_bytes()
        if self._first is not None:
            records = (model.record, self._first.record)
            largest = max(record["training_bytes"] for record in records)
            for record in records:
                record["training_bytes"] = largest
        # Now, while the validation rows are still new to it.
        if self._may_try_again and isinstance(model, HashedModel) and not model.is_crowded:
            screen = partial(screening.missed_inputs, model)
            model.record["missed_inputs"] = self._on_first_rank("screening", screen)

    def _best_model(self) -> Model | None:
        """Return the trainer's model as it is to be served, or None if the first model is as good."""
        model = self._trainer.model
        to_beat = math.inf
        if self._first is not None:
            to_beat = self._first.record["validation"][self._trainer.task.loss_name]
            margin = _MIN_GAIN_OF_A_TABLE if isinstance(model, TableModel) else 0
            if self._trainer.loss_of(model) >= (1 - margin) * to_beat:
                return None
        return self._best_codes(model, to_beat) if isinstance(model, TableModel) else model

    def _best_codes(self, table: TableModel, to_beat: float) -> Model | None:
        earlier = self._earlier
        if earlier is not None and self._trainer.state.best_epoch == 0:
            return earlier
        code = partial(coding.candidates, table, budget=self._budget, seed=self._config.seed)
        candidates = self._on_first_rank("learning codes", code)
        if not candidates:
            return None
        plan, best = min(candidates, key=lambda candidate: self._trainer.loss_of(candidate[1]))
        best = self._on_first_rank("tuning codes", partial(coding.tuned, best, table))
        table.record["code_plan"] = plan
        loss = self._trainer.loss_of(best)
        logger.info(f"as codes, its validation {self._trainer.task.loss_name} is {loss:.4f}")
        if earlier is not None and self._trainer.loss_of(earlier) <= loss:
            self._trainer.state.best_epoch = 0  # which stands for the model that it started from
            return earlier
        return best if loss < to_beat else None

    def _start_last_passes(self) -> None:
        model = self._trainer.model
        groups = self._trainer.optimizer.state_groups()
        del self._trainer, groups["average"]  # with their copies of the memory, and the CUDA graph

        def admit(stats: DatasetStats) -> Model:
            model.admit_held_out(self._blender.budget_left, stats, is_extended=self._is_extended)
            return model

        admitted = self._on_first_rank("counting ids", admit)
        self._trainer = last_passes(admitted, self._data, self._config, self._callbacks)
        self._trainer.optimizer.load_state_groups(groups, is_new_stage=True)


def fit_splits(
    job: Job, data: DataSplits, checkpoints: CheckpointManager | None = None, *, learns_held_out: bool = True
) -> TrainResult:
    """Train until validation stops improving, and then learn the held-out rows."""
    with job.running():
        return _Stages(job, data, checkpoints, learns_held_out).run()


class Procedure(NamedTuple):
    """How a kind of model gets its rows, and the stages in which it learns them."""

    read: Callable[[Job, Dataset, Dataset | None, Schema], AbstractContextManager[DataSplits]]
    fit: Callable[[Job, DataSplits, CheckpointManager | None], TrainResult]


def procedure_for(schema: Schema) -> Procedure:
    if isinstance(task_for(schema), RowTask):
        return Procedure(read_splits, fit_splits)
    return Procedure(read_histories, fit_histories)


def fit(job: Job) -> TrainResult:
    dataset, valid, schema = open_datasets(job)
    procedure = procedure_for(schema)
    with procedure.read(job, dataset, valid, schema) as data:
        return procedure.fit(job, data, None)
