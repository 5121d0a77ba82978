"""The two usual ways to fit ids into a budget, for `sweep` to compare with.

Their rows train in float32, and are then stored in 32, 8 or 4 bits a weight.
"""

import functools
import itertools
import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from hashweave.backends.int8 import BLOCK
from hashweave.config import Config
from hashweave.data.schema import Schema
from hashweave.data.splits import DatasetStats
from hashweave.errors import InputError
from hashweave.models import model_class
from hashweave.models.base import MEMORY, Model, check_capacity
from hashweave.models.hashed import MAX_INT8_WEIGHTS, HashedModel
from hashweave.models.networks import default_sizes
from hashweave.models.neural import Architecture
from hashweave.models.numbers import fit_transforms
from hashweave.models.precision import in_blocks
from hashweave.models.table import FrequentRows, frequent_keys, table_names
from hashweave.schemes import Robe
from hashweave.training.job import with_initial_bias

logger = logging.getLogger(__name__)

_DIMS = (16, 4)  # at tight budgets, more and shorter rows do better
_BITS = (32, 8, 4)
_SCALES_IN_AN_OCTAVE = 4
_TRIED_SCALES = 6  # from the one that clips nothing down


def _rounded(weights: Tensor, bits: int) -> Tensor:
    """Round to whole numbers, times the scale that suits each block best. A scale fits one byte."""
    blocks = in_blocks(weights.flatten())
    largest = 2 ** (bits - 1) - 1
    widest = (blocks.abs().amax(1, keepdim=True) / largest).log2().mul(_SCALES_IN_AN_OCTAVE).ceil()
    best = torch.zeros_like(blocks)
    for step in range(_TRIED_SCALES):
        scale = ((widest - step).clamp(-192, 63) / _SCALES_IN_AN_OCTAVE).exp2()
        tried = (blocks / scale).round_().clamp_(-largest - 1, largest).mul_(scale)
        errors = [(each - blocks).square_().sum(1, keepdim=True) for each in (tried, best)]
        best = torch.where(errors[0] < errors[1], tried, best)
    return best.flatten()[: weights.numel()].view_as(weights)


def _row_capacity(budget: int, dim: int, bits: int) -> int:
    """As `train` does, a large budget stays in float32, which bounds the memory that training takes."""
    weights = budget * 8 * BLOCK // (bits * BLOCK + 8) - 8 // bits
    return max(budget // 4, min(weights, MAX_INT8_WEIGHTS)) // dim


class Baseline(HashedModel):
    bits = 32

    @property
    def embedding_bytes(self) -> int:
        numel = self.architecture.memory_numel
        return 4 * numel if self.bits == 32 else math.ceil(numel * self.bits / 8) + math.ceil(numel / BLOCK)

    def stored_state(self) -> dict[str, Tensor]:
        state = super().stored_state()
        if self.bits < 32:
            state[MEMORY] = _rounded(state[MEMORY], self.bits)
        return state


def _model_with_rows(config: Config, stats: DatasetStats, dim: int, bits: int, rows: int) -> Baseline:
    check_capacity(rows * dim, stats.device)
    network = str(config.model.model)
    architecture = Architecture(network, default_sizes(network), dim, dim, rows * dim, "float32", "robe")
    model = Baseline(stats.schema, architecture, seed=config.train.seed)
    model.bits = 32 if 4 * rows * dim <= config.model.budget else bits
    fit_transforms(stats, model.numbers)
    with_initial_bias(model, stats)
    return model


def hashing_trick(config: Config, stats: DatasetStats, dim: int, bits: int) -> Baseline:
    """All columns share one table, and each id reads one whole row."""
    model = _model_with_rows(config, stats, dim, bits, _row_capacity(config.model.budget, dim, bits))
    scheme = Robe(dim, signed=False, seed=config.train.seed)
    model.embeddings = model.collection(model.embeddings.memory, scheme)
    return model


def frequency_cut_off(config: Config, stats: DatasetStats, dim: int, bits: int) -> Baseline:
    """The most frequent ids have rows of their own. The list of those ids is not counted in its bytes."""
    defaults = len(table_names(stats.schema))
    capacity = _row_capacity(config.model.budget, dim, bits) - defaults
    keys = frequent_keys(stats, stats.training, capacity)
    model = _model_with_rows(config, stats, dim, bits, len(keys) + defaults)
    model.embeddings = FrequentRows(stats.schema, model.embedding_weight.detach().view(-1, dim), keys)
    return model


def for_model(config: Config, schema: Schema, budget: int) -> dict[str, Callable[..., Model]]:
    """Return the baselines' builders by their names. `budget` is the smallest that they will get."""
    if model_class(str(config.model.model)) is not HashedModel:
        logger.info("the baselines are ways to embed, so a linear model has none")
        return {}
    needed = 4 * max(_DIMS) * (len(schema.id_tables) + 1)
    if budget < needed:
        raise InputError(f"a budget of {budget} bytes is too small for the baselines, which need {needed}")
    kinds = {"hashing trick": hashing_trick, "frequency cut-off": frequency_cut_off}
    return {
        f"{name}, dim {dim}, {bits} bits": functools.partial(kinds[name], dim=dim, bits=bits)
        for name, dim, bits in itertools.product(kinds, _DIMS, _BITS)
    }
