"""A run's settings, and the batch size, rates and optimizer that follow from its data."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from hashweave.data.rows import BATCH_ENTRIES
from hashweave.models.base import Model
from hashweave.models.click import ClickModel
from hashweave.models.linear import LinearModel
from hashweave.optim import Adagrad, AdamW
from hashweave.training.caching import Data
from hashweave.training.shape import Shape

# A column whose ids are all frequent would never train its default vector, and a new id would get any score.
# On a log with new customers, this took the log loss from 0.53 to 0.48, and four other logs lost no AUC.
_ID_DROPOUT = 0.02


@dataclass(frozen=True)
class Run:
    budget: int
    network: str
    epochs: int
    seed: int
    device: torch.device
    shape: Shape = field(default_factory=Shape)
    batch_size: int | None = None  # by default it follows the data
    is_night: bool = False  # whether it starts from an earlier model


@dataclass(frozen=True)
class Recipe:
    epochs: int  # at most
    seed: int
    batch_size: int  # over all ranks
    learning_rate: float
    memory_learning_rate: float
    memory_penalty: float  # half of this times the memory's squared norm joins the loss of a whole epoch
    steps_between_checks: int
    patience: int  # checks without a better validation loss
    average_over: int  # steps; checks and the saved model use a running average of the weights
    first_accumulator: float = 0.0  # Adagrad's, for the keys of a linear model
    id_dropout: float = 0.0  # the share of ids that a step takes for unknown ones


def recipe_for(run: Run, data: Data) -> Recipe:
    rows, schema, ranks = data.rows, data.schema, data.ranks.size
    entries, least = data.entries / rows, 32 if run.network == "linear" else 256
    most = ranks * min(8192, BATCH_ENTRIES / max(entries, schema.class_count))
    batch_size = 2 ** int(math.log2(min(max(rows // 256, least), most)))
    batch_size = run.batch_size or batch_size + -batch_size % ranks
    steps = math.ceil(rows / batch_size)
    between = min(max(math.ceil(steps / 4), 16), steps)
    if run.network != "linear":
        return Recipe(
            run.epochs,
            run.seed,
            batch_size,
            2e-3,
            4e-3,
            10.0,
            between,
            4,
            average_over=between,
            id_dropout=_ID_DROPOUT,
        )
    # Each key's values are near 1, so a step moves a logit the more, the more keys a row has.
    keys = max(1, entries if schema.sparse else len(schema.id_tables))
    rate, accumulator = 0.5 / math.sqrt(keys), 0.1 * keys / batch_size**2
    return Recipe(run.epochs, run.seed, batch_size, 0.1, rate, 0.0, between, 4, 1, accumulator)


def optimizer_for(model: Model, recipe: Recipe) -> torch.optim.Optimizer:
    if isinstance(model, LinearModel):
        keys: dict[str, Any] = {"params": [model.keys.weight], "lr": recipe.memory_learning_rate}
        rest = {"params": [model.keys.bias, model.number_weights]}
        return Adagrad([rest, keys], recipe.learning_rate, initial_accumulator_value=recipe.first_accumulator)
    assert isinstance(model, ClickModel)
    memory = {"params": [model.embeddings.memory.weight], "lr": recipe.memory_learning_rate}
    return AdamW([{"params": model.network.parameters()}, memory], recipe.learning_rate, weight_decay=0)
