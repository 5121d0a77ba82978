"""Fits a model, and leaves it at its best check on the validation rows."""

import copy
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hashweave.data.batch import Batch
from hashweave.data.feed import feed
from hashweave.data.rows import Rows, Selection
from hashweave.errors import InputError
from hashweave.models.linear import LinearModel
from hashweave.serving.folder import AnyModel
from hashweave.training.caching import Data
from hashweave.training.checkpoint import grouped, ungrouped
from hashweave.training.linear import steady_trained_weights
from hashweave.training.metrics import Metrics, measure
from hashweave.training.recipe import Recipe, optimizer_for
from hashweave.training.step import Step
from hashweave.training.validation import Validation
from hashweave.training.watcher import Watcher


class Check(NamedTuple):
    epoch: float
    training_logloss: float  # of the steps since the last check
    validation: Metrics


class Outcome(NamedTuple):
    validation: Metrics
    best_epoch: float
    epochs_run: float
    samples_per_second: float
    checks: list[Check]

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Outcome":
        metrics, best_epoch, epochs_run, samples_per_second, checks = saved
        return cls(Metrics(*metrics), best_epoch, epochs_run, samples_per_second, _checks_from_json(checks))


def _checks_from_json(saved: list[Any]) -> list[Check]:
    return [Check(epoch, loss, Metrics(*metrics)) for epoch, loss, metrics in saved]


@dataclass
class _Progress:
    """Checkpoints store these fields by name."""

    shuffle_state: Any  # the generator's, at the start of `epoch`
    epoch: int = 0
    step: int = 0
    rows_seen: int = 0  # by all ranks
    rows_at_last_check: int = 0
    seconds: float = 0.0
    best_logloss: float | None = None
    best_epoch: float = 0.0
    stale_checks: int = 0
    checks: list[Check] = field(default_factory=list)


class Training:
    """Checks see a running average of the weights."""

    def __init__(
        self, model: AnyModel, data: Data, recipe: Recipe, watcher: Watcher, mean_weight: float | None = None
    ) -> None:
        """Rows' weights are divided by `mean_weight`, which by default is their own mean."""
        self.model, self._data, self.recipe, self._watcher = model, data, recipe, watcher
        self._optimizer = optimizer_for(model, recipe)
        self._names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
        mean_weight = mean_weight or data.mean_weight
        self._step = Step(model, self._optimizer, recipe, data.rows, mean_weight, data.ranks)
        self._average, self._descent = self._step.average, self._step.descent
        self._progress = _Progress(np.random.default_rng([recipe.seed, data.ranks.rank]).bit_generator.state)
        self._steps_in_an_epoch = math.ceil(data.rows / recipe.batch_size)
        self.validation = Validation(data.validation, model)
        self._best: dict[str, Tensor] = {}

    @property
    def step(self) -> int:
        return self._progress.step

    def protect_trained_weights(self) -> None:
        self._check(0)
        if isinstance(self.model, LinearModel):
            steady_trained_weights(self._optimizer, self.model, self._data, self.recipe)
        else:
            self._descent.anchor = self.model.embeddings.memory.weight.detach().clone()

    def optimizer_state(self) -> dict[str, dict[str, Tensor]]:
        """By the parameters' names."""
        return {self._names[weight]: state for weight, state in self._optimizer.state.items()}

    def state(self) -> tuple[list[Any], dict[str, Tensor]]:
        """Each rank's progress, and the tensors, which all share."""
        self._summed_loss()
        own = dataclasses.asdict(self._progress) | {"loss_sum": float(self._descent.loss_sum)}
        groups = {
            "model": self.model.state_dict(),
            "average": {} if self._average is self.model else dict(self._average.named_parameters()),
            "best": self._best,
            "anchor": {} if self._descent.anchor is None else {"memory": self._descent.anchor},
            **{f"optimizer.{name}": state for name, state in self.optimizer_state().items()},
        }
        return self._data.ranks.values(own), ungrouped(groups)

    @torch.no_grad()
    def restore(self, progresses: list[Any], tensors: dict[str, Tensor]) -> None:
        """All but the model's own tensors, from which it was built."""
        own, groups, device = dict(progresses[self._data.ranks.rank]), grouped(tensors), self.model.device
        self._descent.loss_sum.fill_(own.pop("loss_sum"))
        own["checks"] = _checks_from_json(own["checks"])
        self._progress = _Progress(**own)
        if self.step >= self.recipe.epochs * self._steps_in_an_epoch:
            raise InputError(f"the checkpoint is past --epochs {self.recipe.epochs} already")
        for name, weight in groups["average"].items():
            self._average.get_parameter(name).copy_(weight)
        for name, weight in self.model.named_parameters():
            self._optimizer.state[weight] = {
                key: own.to(device) for key, own in groups[f"optimizer.{name}"].items()
            }
        self._best = groups["best"]
        self._descent.anchor = groups["anchor"]["memory"].to(device) if groups["anchor"] else None

    def _batches(self) -> Iterator[Batch]:
        """A rank with one row fewer may end an epoch on an empty batch."""
        progress, steps, generator = self._progress, self._steps_in_an_epoch, np.random.default_rng(0)
        generator.bit_generator.state, device = progress.shuffle_state, self.model.device
        while progress.epoch < self.recipe.epochs:
            own = self._data.training.shuffled_batches(
                self.recipe.batch_size // self._data.ranks.size,
                generator,
                reads_ahead=device.type != "cpu",
                id_dropout=self.recipe.id_dropout,
            )
            padded = itertools.chain(own, [Selection.whole(Rows.blank(self._data.schema, 0))])
            yield from feed(itertools.islice(padded, progress.step - progress.epoch * steps, steps), device)
            progress.epoch, progress.shuffle_state = progress.epoch + 1, generator.bit_generator.state

    def _update(self, batch: Batch) -> None:
        self._progress.step += 1
        self._step(batch, self.step)

    def _summed_loss(self) -> float:
        if not math.isfinite(total := float(self._data.ranks.sum(float(self._descent.loss_sum)))):
            raise InputError(
                f"the training loss turned NaN or infinite by step {self.step:,}. No model was saved"
            )
        return total

    def _measure(self, model: AnyModel, *, quick: bool = False) -> Metrics:
        return measure(self.validation.scores(model, quick=quick), model.schema.classes, self._data.ranks)

    def _check(self, epoch: float) -> Metrics:
        progress, metrics = self._progress, self._measure(self._average, quick=True)
        progress.stale_checks += 1
        is_better = progress.best_logloss is None or metrics.logloss < progress.best_logloss
        if is_better:
            progress.stale_checks = 0
        # Until the first epoch's end, each check has learned rows that the one before had not.
        if is_better or (self._data.is_split and progress.best_epoch < 1):
            progress.best_logloss = metrics.logloss
            progress.best_epoch = epoch
            self._best = copy.deepcopy(self._average.state_dict())
        self._watcher.note(
            f"epoch {epoch:5.2f}  validation {metrics.headline}  log loss {metrics.logloss:.4f}"
        )
        return metrics

    def _learn(self, batch: Batch) -> bool:
        """Returns whether that ended the last epoch."""
        self._update(batch)
        count = self._data.rows
        fresh = min(self.recipe.batch_size, count - self._progress.rows_seen % count)
        self._progress.rows_seen += fresh
        self._watcher.advance(fresh)
        return self._progress.rows_seen == self.recipe.epochs * count

    def _take_step(self, batch: Batch) -> bool:
        """Returns whether it was the last."""
        progress, recipe, count = self._progress, self.recipe, self._data.rows
        is_last = self._learn(batch)
        if self.step % recipe.steps_between_checks and not is_last:
            return False
        loss, began = (
            self._summed_loss() / (progress.rows_seen - progress.rows_at_last_check),
            time.perf_counter(),
        )
        progress.checks.append(Check(epoch := progress.rows_seen / count, loss, self._check(epoch)))
        self._descent.loss_sum.zero_()
        progress.rows_at_last_check = progress.rows_seen
        progress.seconds -= time.perf_counter() - began  # the rate is of the steps alone
        # Every row is seen once before a lull can end the run.
        return is_last or (progress.stale_checks >= recipe.patience and progress.rows_seen >= count)

    def _take_steps(self, stage: str, between_steps: Callable[[], None]) -> None:
        progress = self._progress
        began = time.perf_counter()
        self._watcher.start_stage(stage, self.recipe.epochs * self._data.rows)
        self._watcher.advance(progress.rows_seen)
        for batch in self._batches():
            is_last = self._take_step(batch)
            progress.seconds += time.perf_counter() - began
            if is_last:
                break
            between_steps()
            began = time.perf_counter()

    def run(self, between_steps: Callable[[], None] = lambda: None) -> Outcome:
        progress = self._progress
        self._take_steps("training", between_steps)
        self.model.load_state_dict(self._best)
        self.model.load_stored_state(self.model.stored_state())  # the metrics are those of the rounded memory
        epochs, speed = progress.rows_seen / self._data.rows, progress.rows_seen / progress.seconds
        return Outcome(self._measure(self.model), progress.best_epoch, epochs, speed, progress.checks)
