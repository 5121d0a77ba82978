"""How a step changes a model's weights: the optimizer, the penalty and the moving average."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hashweave import optim
from hashweave._compat import foreach_lerp_
from hashweave.config import TrainConfig
from hashweave.data.splits import DataSplits
from hashweave.io.checkpoint import Groups
from hashweave.models.base import Model

_EARLIER_SQUARES = 10 * 0.2  # days, times the mean square of a row's error


class Optimizer:
    """What the trainer needs of either recipe. `rows` is the count in an epoch."""

    inner: torch.optim.Optimizer

    def __init__(self, model: Model, config: TrainConfig, rows: int) -> None:
        assert config.l2 is not None and config.batch_size is not None
        self.model = model
        self.config = config
        self.l2 = config.l2 / max(
            rows, config.batch_size
        )  # for one step, whose loss is divided by the latter
        self.weights = dict(model.named_parameters())
        self.averages: dict[str, Tensor] = {}
        self.anchor: Tensor | None = None
        others = [weight for weight in model.parameters() if weight is not model.embedding_weight]
        self.groups: list[dict[str, Any]] = [
            {"params": others, "lr": config.learning_rate},
            {"params": [model.embedding_weight], "lr": config.embedding_learning_rate},
        ]

    def step(self) -> None:
        """Do all that is alike in every step, and that a CUDA graph can therefore hold."""
        self.inner.step()

    def after_step(self, number: int) -> None:
        """Do the rest. Steps are numbered from 1."""

    def protect_trained_weights(self, data: DataSplits) -> None:
        """Before the first step, see to it that new rows do not undo what the model has learned."""

    def take_over(self, groups: Groups) -> None:
        """Go on from another's state, since first steps are the largest. A grown parameter starts anew."""
        for name, weight in self.weights.items():
            state = groups.get(f"optimizer.{name}", {})
            if all(part.shape in (weight.shape, ()) for part in state.values()):
                self.inner.state[weight] = {key: part.to(weight.device) for key, part in state.items()}

    def _swap_averages(self) -> None:
        for name, average in self.averages.items():
            weight = self.weights[name]
            weight.data, self.averages[name] = average, weight.data

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the model the moving average of its weights for a while."""
        self._swap_averages()
        try:
            yield
        finally:
            self._swap_averages()

    def state_groups(self) -> dict[str, dict[str, Tensor]]:
        groups = {f"optimizer.{name}": self.inner.state[weight] for name, weight in self.weights.items()}
        return groups | {
            "average": self.averages,
            "anchor": {} if self.anchor is None else {"memory": self.anchor},
        }

    def load_state_groups(self, groups: Groups) -> None:
        Optimizer.take_over(self, groups)
        for name, average in self.averages.items():
            average.copy_(groups["average"][name])
        self.anchor = groups["anchor"]["memory"].to(self.model.device) if groups.get("anchor") else None


class Adagrad(Optimizer):
    def __init__(self, model: Model, config: TrainConfig, rows: int) -> None:
        super().__init__(model, config, rows)
        self.inner = optim.Adagrad(self.groups, initial_accumulator_value=config.initial_accumulator)

    @torch.no_grad()
    def after_step(self, number: int) -> None:
        """The penalty of all steps comes at once before an evaluation, so that no step visits every key."""
        steps = self.config.eval_every
        weight = self.model.embedding_weight
        if self.l2 and steps and number % steps == 0:
            weight /= (
                self.inner.state[weight]["sum"].rsqrt().mul_(self.groups[1]["lr"] * self.l2 * steps).add_(1)
            )

    def protect_trained_weights(self, data: DataSplits) -> None:
        """Adagrad's first steps are its largest. So it starts as after ten days of such rows."""
        model = self.model
        squares = data.ranks.sum(model.squared_inputs(data.training.in_order()).cpu().numpy())
        of_keys = torch.from_numpy(squares).to(model.device)[:, None] * (model.embedding_weight != 0)
        share = _EARLIER_SQUARES / (self.config.batch_size or 1) ** 2
        for weight in model.parameters():
            seen = of_keys if weight is model.embedding_weight else torch.full_like(weight, data.rows)
            self.inner.state[weight]["sum"] = self.config.initial_accumulator + seen * share


class Adam(Optimizer):
    def __init__(self, model: Model, config: TrainConfig, rows: int) -> None:
        super().__init__(model, config, rows)
        self.inner = optim.AdamW(self.groups, weight_decay=0)
        self.averages = {name: weight.detach().clone() for name, weight in model.named_parameters()}

    @torch.no_grad()
    def step(self) -> None:
        memory: Any = self.model.embedding_weight
        memory.grad.add_(memory if self.anchor is None else memory - self.anchor, alpha=self.l2)
        super().step()

    @torch.no_grad()
    def after_step(self, number: int) -> None:
        share = max(1 / self.config.ema_steps, min(1, 4 / number))  # early weights fade fast
        foreach_lerp_(list(self.averages.values()), list(self.model.parameters()), share)

    def protect_trained_weights(self, data: DataSplits | None = None) -> None:
        self.anchor = self.model.embedding_weight.detach().clone()

    def take_over(self, groups: Groups) -> None:
        super().take_over(groups)
        self.protect_trained_weights()


OPTIMIZERS = {"adam": Adam, "adagrad": Adagrad}
