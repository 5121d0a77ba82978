"""Once validation has chosen when to stop, a model learns the rows that were held out for it."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from hashweave.data.batch import Batch
from hashweave.models.click import ClickModel
from hashweave.serving.folder import AnyModel
from hashweave.training.caching import Data
from hashweave.training.loop import Training
from hashweave.training.recipe import Recipe
from hashweave.training.watcher import Watcher

# Of the learning rates. At the full ones, a model that sees only these rows overfits them: on validation rows
# of five logs, four then lost up to 0.007 of AUC. With these, all five gained.
_NETWORK_RATE, _MEMORY_RATE = 0.1, 0.5
# Where ids share their weights, a step for one disturbs the others. At 0.5, two of six such models lost AUC.
_CROWDED_MEMORY_RATE = 0.2
_LEAST_STEPS, _MOST_PARTS = 64, 10


def _memory_rate(model: AnyModel) -> float:
    if not isinstance(model, ClickModel) or model.embeddings.admission is None:
        return _MEMORY_RATE
    is_crowded = model.architecture.memory_numel < model.architecture.dim * model.embeddings.admission.count
    return _CROWDED_MEMORY_RATE if is_crowded else _MEMORY_RATE


def _passes(model: AnyModel, epochs: float, rows: int, batch_size: int) -> int:
    """As many as the other rows had, but for a network only those that its least count of steps needs.

    On a million ratings, three passes overfitted and lost 0.003 of AUC, where one gained 0.002.
    """
    passes = max(1, round(epochs))
    if not isinstance(model, ClickModel):
        return passes
    return min(passes, math.ceil(_LEAST_STEPS * batch_size / _MOST_PARTS / rows))


def _batch_size(rows: int, usual: int, rank_count: int) -> int:
    """Adam moves a weight by the step, and not by the row. So few rows come in parts of the usual batch."""
    size = min(usual, max(rows // _LEAST_STEPS, usual // _MOST_PARTS, 1))
    return size + -size % rank_count


class LastPasses(Training):
    """Passes over the held-out rows, with no checks."""

    def __init__(self, model: AnyModel, data: Data, recipe: Recipe, epochs: float, watcher: Watcher) -> None:
        rows = int(data.ranks.sum(data.validation.count))
        passes = _passes(model, epochs, rows, recipe.batch_size)
        batch_size = _batch_size(passes * rows, recipe.batch_size, data.ranks.size)
        # The penalty is shared out over an epoch's rows, and is to weigh on a step as it did.
        share = max(rows, batch_size) / max(data.rows, recipe.batch_size)
        gentler = dataclasses.replace(
            recipe,
            epochs=passes,
            batch_size=batch_size,
            learning_rate=_NETWORK_RATE * recipe.learning_rate,
            memory_learning_rate=_memory_rate(model) * recipe.memory_learning_rate,
            memory_penalty=share * recipe.memory_penalty,
            average_over=min(recipe.average_over, passes * math.ceil(rows / batch_size)),
        )
        # A row's gradient stays as large as it was, since the optimizer remembers their size.
        mean_weight = data.mean_weight * recipe.batch_size / batch_size
        super().__init__(
            model, data._replace(training=data.validation, rows=rows), gentler, watcher, mean_weight
        )

    def take_over(self, optimizer_state: dict[str, dict[str, Tensor]]) -> None:
        """A fresh optimizer's first steps are its largest. A memory that has grown still gets one."""
        for name, weight in self.model.named_parameters():
            state = optimizer_state.get(name, {})
            if all(part.shape in (weight.shape, ()) for part in state.values()):
                self._optimizer.state[weight] = state
        if isinstance(self.model, ClickModel):
            self._descent.anchor = self.model.embeddings.memory.weight.detach().clone()

    def _take_step(self, batch: Batch) -> bool:
        return self._learn(batch)

    def finish(self, between_steps: Callable[[], None]) -> None:
        self._take_steps("learning the held-out rows", between_steps)
        self._summed_loss()
        with torch.no_grad():
            torch._foreach_copy_(list(self.model.parameters()), list(self._average.parameters()))
        self.model.load_stored_state(self.model.stored_state())
