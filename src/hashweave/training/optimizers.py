"""How a step changes a model's weights: the optimizer, the penalty and the moving average.

No step visits more of the embeddings than its batch reads.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hashweave import optim
from hashweave._compat import foreach_lerp_
from hashweave.backends.lazy import average_decay
from hashweave.config import TrainConfig
from hashweave.data.splits import DataSplits
from hashweave.io.checkpoint import Groups
from hashweave.models.base import Model
from hashweave.optim.lazy import LazyAdam

_EARLIER_SQUARES = 10 * 0.2  # days, times the mean square of a row's error


class Optimizer:
    """What the trainer needs of either recipe. `rows` is the count in an epoch."""

    inner: torch.optim.Optimizer

    def __init__(self, model: Model, config: TrainConfig, rows: int) -> None:
        self.model = model
        self.config: Any = config
        # For one step, whose loss is divided by the batch's size.
        self.l2 = (config.l2 or 0) / max(rows, config.batch_size or 1)
        self.weights = dict(model.named_parameters())
        self.dense = {name: each for name, each in self.weights.items() if each is not model.embedding_weight}
        self.averages: dict[str, Tensor] = {}

    def zero_grad(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def step(self) -> None:
        """Do all that is alike in every step, and that a CUDA graph can therefore hold."""
        self.inner.step()

    def after_step(self, number: int) -> None:
        """Do the rest. Steps are numbered from 1."""

    def protect_trained_weights(self, data: DataSplits) -> None:
        """Before the first step, see to it that new rows do not undo what the model has learned."""

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Give the model the moving average of its weights for a while."""
        return contextlib.nullcontext()

    def state_groups(self) -> dict[str, dict[str, Tensor]]:
        states = {f"optimizer.{name}": self.inner.state.get(each, {}) for name, each in self.weights.items()}
        return states | {"average": self.averages}

    def load_state_groups(self, groups: Groups, *, is_new_stage: bool = False) -> None:
        """A new stage takes the moments alone, since an optimizer's first steps are its largest."""
        stepped = {weight for group in self.inner.param_groups for weight in group["params"]}
        for name, weight in self.weights.items():
            if weight in stepped:
                state = groups.get(f"optimizer.{name}", {})
                self.inner.state[weight] = {key: part.to(weight.device) for key, part in state.items()}


class Adagrad(Optimizer):
    def __init__(self, model: Model, config: TrainConfig, rows: int) -> None:
        super().__init__(model, config, rows)
        keys = {"params": [model.embedding_weight], "lr": config.embedding_learning_rate}
        groups: Any = [{"params": list(self.dense.values()), "lr": config.learning_rate}, keys]
        self.inner = optim.Adagrad(groups, initial_accumulator_value=config.initial_accumulator)

    @torch.no_grad()
    def after_step(self, number: int) -> None:
        """The penalty of all steps comes at once before an evaluation, as one implicit step."""
        steps = self.config.eval_every
        if self.l2 and steps and number % steps == 0:
            weight = self.model.embedding_weight
            rates = self.inner.state[weight]["sum"].rsqrt().mul_(self.config.embedding_learning_rate)
            weight /= rates.mul_(self.l2 * steps).add_(1)

    def protect_trained_weights(self, data: DataSplits) -> None:
        """Adagrad's first steps are its largest. So it starts as after ten days of such rows."""
        model = self.model
        squares = data.ranks.sum(model.squared_inputs(data.training.in_order()).cpu().numpy())
        of_keys = torch.from_numpy(squares).to(model.device)[:, None] * (model.embedding_weight != 0)
        share = _EARLIER_SQUARES / self.config.batch_size**2
        for weight in model.parameters():
            seen = of_keys if weight is model.embedding_weight else torch.full_like(weight, data.rows)
            self.inner.state[weight]["sum"] = self.config.initial_accumulator + seen * share


class Adam(Optimizer):
    def __init__(self, model: Model, config: TrainConfig, rows: int) -> None:
        super().__init__(model, config, rows)
        (self._memory,) = self.weights.keys() - self.dense.keys()
        self.inner = optim.AdamW(self.dense.values(), self.config.learning_rate, weight_decay=0)
        rate = self.config.embedding_learning_rate
        self.lazy = LazyAdam(model.embedding_weight, rate, self.l2, config.ema_steps)
        self._dense_weights = [weight.detach() for weight in self.dense.values()]
        self._dense_averages = [weight.clone() for weight in self._dense_weights]
        self.averages = dict(zip(self.dense, self._dense_averages, strict=True))
        self.averages[self._memory] = self.lazy.average

    def step(self) -> None:
        self.inner.step()
        self.lazy.step()

    def after_step(self, number: int) -> None:
        share = 1 - average_decay(number - 1, number, self.config.ema_steps)
        foreach_lerp_(self._dense_averages, self._dense_weights, share)

    def protect_trained_weights(self, data: DataSplits) -> None:
        self.lazy.anchor_here()

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        self.lazy.flush()
        trained = {name: weight.data for name, weight in self.weights.items()}
        try:
            for name, weight in self.weights.items():
                weight.data = self.averages[name]
            yield
        finally:
            for name, weight in self.weights.items():
                weight.data = trained[name]

    def state_groups(self) -> dict[str, dict[str, Tensor]]:
        return super().state_groups() | {f"optimizer.{self._memory}": self.lazy.state_dict()}

    def load_state_groups(self, groups: Groups, *, is_new_stage: bool = False) -> None:
        super().load_state_groups(groups)
        self.lazy.load_state_dict(dict(groups[f"optimizer.{self._memory}"]), restart_average=is_new_stage)
        if is_new_stage:
            self.lazy.anchor_here()
            return
        for name, average in self.averages.items():
            average.copy_(groups["average"][name])


OPTIMIZERS = {"adam": Adam, "adagrad": Adagrad}
