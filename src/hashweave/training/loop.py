"""Fits a model, and leaves it at its best check on the validation rows."""

import copy
import math
import time
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from hashweave.data.cache import RowCache
from hashweave.errors import InputError
from hashweave.models.click import ClickModel
from hashweave.optim import AdamW
from hashweave.serving.score import score
from hashweave.training.metrics import Metrics, measure
from hashweave.training.step import add_gradients


@dataclass(frozen=True)
class Recipe:
    epochs: int  # at most
    seed: int
    batch_size: int
    learning_rate: float
    memory_learning_rate: float
    memory_penalty: float  # half of this times the memory's squared norm joins the loss of a whole epoch
    steps_between_checks: int
    patience: int  # checks without a better validation loss
    average_over: int  # steps; checks and the saved model use a running average of the weights


def recipe_for(rows: int, epochs: int, seed: int) -> Recipe:
    batch_size = min(max(2 ** int(math.log2(max(rows // 256, 1))), 256), 8192)
    steps = math.ceil(rows / batch_size)
    between = min(max(math.ceil(steps / 4), 16), steps)
    return Recipe(epochs, seed, batch_size, 2e-3, 4e-3, 10.0, between, patience=4, average_over=between)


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


class Watcher(Protocol):
    def start_stage(self, name: str, rows: int | None) -> None: ...
    def advance(self, rows: int) -> None: ...
    def note(self, message: str) -> None: ...


class _BestAverage:
    """Keeps a running average of a model's weights, and the state of it that validated best."""

    def __init__(self, model: ClickModel, validation: RowCache, recipe: Recipe) -> None:
        self._model, self._average = model, copy.deepcopy(model).requires_grad_(False)
        self._validation, self._recipe = validation, recipe
        self._steps = self.stale_checks = 0
        self.best: tuple[Metrics, float, dict[str, torch.Tensor]] | None = None

    @torch.no_grad()
    def update(self) -> None:
        self._steps += 1
        share = max(1 / self._recipe.average_over, min(1, 4 / self._steps))  # early weights fade fast
        for average, weight in zip(self._average.parameters(), self._model.parameters(), strict=True):
            average.lerp_(weight, share)

    def check(self, epoch: float) -> Metrics:
        metrics = measure(score(self._average, self._validation.in_order()))
        self.stale_checks += 1
        if self.best is None or metrics.logloss < self.best[0].logloss:
            self.best, self.stale_checks = (metrics, epoch, copy.deepcopy(self._average.state_dict())), 0
        return metrics


def fit(
    model: ClickModel, training: RowCache, validation: RowCache, recipe: Recipe, watcher: Watcher
) -> Outcome:
    memory = model.embeddings.memory.weight
    groups = [{"params": model.network.parameters()}, {"params": [memory], "lr": recipe.memory_learning_rate}]
    optimizer = AdamW(groups, recipe.learning_rate, weight_decay=0)
    keeper, generator = _BestAverage(model, validation, recipe), np.random.default_rng(recipe.seed)
    batches = (
        rows for _ in range(recipe.epochs) for rows in training.shuffled_batches(recipe.batch_size, generator)
    )
    most_rows, seen, seconds = recipe.epochs * training.count, 0, 0.0
    loss_sum = torch.zeros((), device=model.device)  # read only at checks, so that a GPU is not stalled
    watcher.start_stage("training", most_rows)
    checks: list[Check] = []
    resumed, seen_before = time.perf_counter(), 0
    for step, rows in enumerate(batches, 1):
        optimizer.zero_grad()
        loss_sum += add_gradients(model, rows, recipe.batch_size)
        memory.grad.add_(memory.detach(), alpha=recipe.memory_penalty / training.count)
        optimizer.step()
        keeper.update()
        seen += len(rows)
        watcher.advance(len(rows))
        if step % recipe.steps_between_checks and seen < most_rows:
            continue
        if not loss_sum.isfinite():
            raise InputError(f"the training loss turned NaN or infinite by step {step:,}. No model was saved")
        seconds += time.perf_counter() - resumed
        epoch = seen / training.count
        metrics = keeper.check(epoch)
        checks.append(Check(epoch, float(loss_sum) / (seen - seen_before), metrics))
        loss_sum, seen_before = loss_sum.zero_(), seen
        watcher.note(f"epoch {epoch:5.2f}  validation AUC {metrics.auc:.4f}  log loss {metrics.logloss:.4f}")
        # Every row is seen once before a lull can end the run.
        if keeper.stale_checks >= recipe.patience and seen >= training.count:
            break
        resumed = time.perf_counter()
    assert keeper.best is not None
    _, best_epoch, state = keeper.best
    model.load_state_dict(state)
    model.load_stored_state(model.stored_state())  # so that the metrics are those of the rounded memory
    metrics = measure(score(model, validation.in_order()))
    return Outcome(metrics, best_epoch, seen / training.count, seen / seconds, checks)
