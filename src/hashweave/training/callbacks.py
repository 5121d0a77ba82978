"""What hears of a training's progress, and may stop it."""

import logging
import math
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hashweave.errors import InputError, setting
from hashweave.io.checkpoint import Groups, write_checkpoint
from hashweave.io.model_folder import deserialize, outline_of, serialize
from hashweave.models.base import Model
from hashweave.paths import as_path

if TYPE_CHECKING:
    from hashweave.training.trainer import Trainer

logger = logging.getLogger(__name__)

EvalResult = dict[str, Any]  # `epoch`, the training loss since the last evaluation, and the task's metrics

_MIN_SECONDS = 60  # between checkpoints
_SECONDS_PER_SECOND_OF_WRITING = 20
_STEPS_BETWEEN_VOTES = 16  # ranks must agree, and that costs them a round trip


class Callback:
    """Hears of a training's progress. Override the methods that you need.

    A `trainer` has the `model`, the count of steps as `step`, and `should_stop`, which a callback may set.

    Examples:
        >>> class StopAtTarget(hw.Callback):
        ...     def on_evaluation(self, trainer, result):
        ...         trainer.should_stop |= result["auc"] > 0.9
        >>> rows = {"city": ["Oslo", "Rome"] * 200, "label": [0, 1] * 200}
        >>> len(hw.Classifier(model="linear").fit(rows, "label", callbacks=[StopAtTarget()]).history_)
        1
    """

    def on_stage(self, name: str, rows: int | None) -> None:
        """Hear that a stage begins.

        Args:
            name: such as "reading" or "training".
            rows: the most that the stage will take, if that is known.
        """

    def on_rows(self, count: int) -> None:
        """Hear of progress in the stage.

        Args:
            count: how many more rows are done.
        """

    def on_step(self, trainer: "Trainer") -> None:
        """Hear of a step that is not the stage's last.

        Args:
            trainer: the one that took it.
        """

    def on_evaluation(self, trainer: "Trainer", result: EvalResult) -> None:
        """Hear of an evaluation on the validation rows. Meanwhile the model has the weights that it judged.

        Args:
            trainer: the one that evaluated.
            result: `epoch`, the training loss, and the validation rows' metrics, such as `auc` or `rmse`.
        """

    def on_best_model(self, trainer: "Trainer") -> None:
        """Hear that the model has its best weights, and has not yet learned the held-out rows.

        Args:
            trainer: the one that has stopped.
        """


class EarlyStopping(Callback):
    """Keeps the best weights, and stops after `patience` evaluations without better ones."""

    expected_epoch = math.inf  # by which the best is due. Later, one evaluation without a gain ends it

    def on_evaluation(self, trainer: "Trainer", result: EvalResult) -> None:
        state = trainer.state
        loss = result[trainer.task.loss_name]
        is_better = state.best_loss is None or loss < state.best_loss
        state.stale_evals = 0 if is_better else state.stale_evals + 1
        # Until the first epoch's end, each evaluation has learned rows that the one before had not.
        if is_better or (trainer.data.is_held_out and state.best_epoch < 1):
            state.best_loss = loss
            state.best_epoch = result["epoch"]
            trainer.keep_best_weights()
        # Every row is seen once before a lull can end the run.
        patience = 1 if result["epoch"] > self.expected_epoch else trainer.config.patience
        trainer.has_converged = state.stale_evals >= patience and result["epoch"] >= 1


class LogEvaluations(Callback):
    def on_evaluation(self, trainer: "Trainer", result: EvalResult) -> None:
        logger.info(f"epoch {result['epoch']:5.2f}  validation {trainer.task.summary(result)}")


class TensorBoard(Callback):
    """Writes each evaluation as TensorBoard's scalars, by the step."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        from tensorboardX import SummaryWriter  # which brings protobuf

        if not isinstance(as_path(folder), Path):
            raise InputError(f"{setting('log_dir')} must be a local folder, and not a URL")
        self.writer = SummaryWriter(str(as_path(folder)))
        self._step = 0
        self._earlier_steps = 0  # of a first model, where a second one follows

    def on_stage(self, name: str, rows: int | None) -> None:
        self._earlier_steps = self._step

    def on_evaluation(self, trainer: "Trainer", result: EvalResult) -> None:
        self._step = self._earlier_steps + trainer.step
        for name, value in result.items():
            if value is not None:
                tag = name if name.startswith(("training_", "epoch")) else f"validation_{name}"
                self.writer.add_scalar(tag.replace("_", "/", 1), value, self._step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class Interrupted(Exception):
    """A training has stopped on request, and its checkpoint is written."""


class CheckpointManager(Callback):
    """Writes a checkpoint now and then, and when a callback sets the trainer's `should_interrupt`."""

    def __init__(self, path: Path, every: int | None, notes: dict[str, Any]) -> None:
        self.path = path
        self.notes = notes  # which go into each checkpoint, as do these tensors
        self.groups: dict[str, dict[str, Tensor]] = {}
        self._every = every
        self._due = 0.0

    def carry(self, name: str, model: Model, *notes: Any) -> None:
        """Put a model that is not being trained into each checkpoint, with any notes on it."""
        description, contents = serialize(model)
        self.notes[name] = [description, *notes]
        self.groups[name] = {
            part: torch.frombuffer(bytearray(content), dtype=torch.uint8)
            for part, content in contents.items()
        }

    @staticmethod
    def carried(name: str, record: dict[str, Any], groups: Groups) -> tuple[Any, ...]:
        """Return what `carry` was given under this name."""
        description, *notes = record[name]
        contents = {part: tensor.numpy().tobytes() for part, tensor in groups[name].items()}
        return deserialize(description, contents), *notes

    def on_stage(self, name: str, rows: int | None) -> None:
        self._due = self._due or time.monotonic() + _MIN_SECONDS

    def _write(self, trainer: "Trainer") -> None:
        began = time.monotonic()
        progress, groups = trainer.checkpoint()
        record = self.notes | {"training": trainer.model.record, "progress": progress}
        try:
            if trainer.data.ranks.is_first:
                write_checkpoint(self.path, outline_of(trainer.model) | record, self.groups | dict(groups))
        except OSError as error:
            cause = error.strerror or error
            kept = "The last one is whole" if self.path.exists() else "There is no earlier one"
            hint = f"Mend that, and run again with {setting('resume', True)}"
            raise InputError(f"cannot write {self.path}: {cause}. {kept}. {hint}") from error
        trainer.data.ranks.barrier()  # if one rank left now, torchrun would end the writer
        now = time.monotonic()
        self._due = now + max(_MIN_SECONDS, _SECONDS_PER_SECOND_OF_WRITING * (now - began))

    def on_step(self, trainer: "Trainer") -> None:
        ranks = trainer.data.ranks
        stops = is_late = False
        if ranks.size == 1 or trainer.step % _STEPS_BETWEEN_VOTES == 0:
            stops, is_late = ranks.sum([int(trainer.should_interrupt), time.monotonic() > self._due])
        if stops or (is_late if self._every is None else trainer.step % self._every == 0):
            self._write(trainer)
        if stops:
            raise Interrupted(f"stopped after step {trainer.step:,}")
