"""The two usual ways to fit ids into a budget, for `sweep` to compare with.

Their rows train in float32, and are then stored in 32, 8 or 4 bits a weight.
"""

import functools
import itertools
import logging
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hashweave.config import Config
from hashweave.data.schema import Schema
from hashweave.data.splits import DatasetStats
from hashweave.errors import InputError, using_temp_files
from hashweave.models import model_class
from hashweave.models.base import Model, check_capacity
from hashweave.models.hashed import MAX_INT8_WEIGHTS, MEMORY, Architecture, HashedModel
from hashweave.models.networks import default_sizes
from hashweave.models.numbers import fit_transforms
from hashweave.models.precision import BLOCK, in_blocks
from hashweave.nn import EmbeddingBag
from hashweave.schemes import Robe
from hashweave.schemes.counting import Ranking, count_keys, scratch_file
from hashweave.schemes.hashing import table_salts
from hashweave.tasks import task_for

logger = logging.getLogger(__name__)

_MIN_COUNT = 2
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
    architecture = Architecture(network, default_sizes(network), dim, dim, rows * dim, "float32")
    model = Baseline(stats.schema, architecture, seed=config.train.seed)
    model.bits = 32 if 4 * rows * dim <= config.model.budget else bits
    fit_transforms(stats, model.numbers)
    model.bias.data.copy_(task_for(stats.schema).initial_bias(stats))
    return model


def hashing_trick(config: Config, stats: DatasetStats, dim: int, bits: int) -> Baseline:
    """All columns share one table, and each id reads one whole row."""
    model = _model_with_rows(config, stats, dim, bits, _row_capacity(config.model.budget, dim, bits))
    scheme = Robe(dim, signed=False, seed=config.train.seed)
    model.embeddings = model.collection(model.embeddings.memory, scheme)
    return model


class FrequentRows(torch.nn.Module):
    """A row for each key, and then a default row for each column. A key is an id xor its column's salt."""

    admission = None
    keys: Tensor
    salts: Tensor

    def __init__(self, weight: Tensor, keys: Tensor, salts: Tensor) -> None:
        super().__init__()
        self.memory = EmbeddingBag.from_pretrained(weight, freeze=False, sparse=True)
        self.register_buffer("keys", torch.cat([keys.sort().values, keys.new_full((1,), 2**63 - 1)]))
        self.register_buffer("salts", salts)

    def _rows(self, ids: Tensor, columns: Tensor) -> Tensor:
        keys = ids ^ self.salts[columns]
        count = len(self.keys) - 1
        places = torch.searchsorted(self.keys, keys)
        return torch.where((places < count) & (self.keys[places] == keys), places, count + columns)

    def forward(self, ids: Tensor, offsets: Tensor | None = None) -> Tensor:
        """As a collection's, with mean pooling."""
        width = len(self.salts)
        if offsets is None:
            rows = self._rows(ids, torch.arange(width, device=ids.device))
            return self.memory(rows.view(-1, 1)).view(*ids.shape, self.memory.embedding_dim)
        columns = torch.repeat_interleave(offsets[:: (len(offsets) - 1) // width].diff())
        vectors = self.memory(self._rows(ids, columns), offsets[:-1])
        return vectors.view(width, -1, vectors.shape[1]).transpose(0, 1).contiguous()


def frequency_cut_off(config: Config, stats: DatasetStats, dim: int, bits: int) -> Baseline:
    """The most frequent ids have rows of their own. The list of those ids is not counted in its bytes."""
    salts = table_salts(0, tuple(stats.schema.id_tables.values()))
    columns = (zip(rows.id_columns(), salts.numpy(), strict=True) for rows in stats.training.in_order())
    batches = ((ids ^ salt).view(np.uint64) for pairs in columns for ids, salt in pairs)
    with using_temp_files("count the ids"), scratch_file() as file:
        ranking = Ranking(file)
        for tallies in count_keys(batches):
            ranking.add(tallies[tallies["count"] >= _MIN_COUNT])
        capacity = _row_capacity(config.model.budget, dim, bits) - len(salts)
        top = np.concatenate([np.empty(0, np.uint64), *ranking.top(capacity)])
    keys = torch.from_numpy(top.view(np.int64))
    model = _model_with_rows(config, stats, dim, bits, len(keys) + len(salts))
    rows = FrequentRows(model.embedding_weight.detach().view(-1, dim), keys, salts)
    model.add_module("embeddings", rows)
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
