"""The two usual ways to fit ids into a budget, for `sweep` to compare with. Both keep float32 rows."""

import functools
import logging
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
from hashweave.models.hashed import Architecture, HashedModel
from hashweave.models.networks import default_sizes
from hashweave.models.numbers import fit_transforms
from hashweave.nn import EmbeddingBag
from hashweave.schemes import Robe
from hashweave.schemes.counting import Ranking, count_keys, scratch_file
from hashweave.schemes.hashing import table_salts
from hashweave.tasks import task_for

logger = logging.getLogger(__name__)

_MIN_COUNT = 2
_DIMS = (16, 4)  # at tight budgets, more and shorter rows do better


def _model_with_rows(config: Config, stats: DatasetStats, dim: int, rows: int) -> HashedModel:
    check_capacity(rows * dim, stats.device)
    network = str(config.model.model)
    architecture = Architecture(network, default_sizes(network), dim, dim, rows * dim, "float32")
    model = HashedModel(stats.schema, architecture, seed=config.train.seed)
    fit_transforms(stats, model.numbers)
    model.bias.data.copy_(task_for(stats.schema).initial_bias(stats))
    return model


def hashing_trick(config: Config, stats: DatasetStats, dim: int) -> HashedModel:
    """All columns share one table, and each id reads one whole row."""
    model = _model_with_rows(config, stats, dim, config.model.budget // (4 * dim))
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


def frequency_cut_off(config: Config, stats: DatasetStats, dim: int) -> HashedModel:
    """The most frequent ids have rows of their own. The list of those ids is not counted in its bytes."""
    salts = table_salts(0, tuple(stats.schema.id_tables.values()))
    columns = (zip(rows.id_columns(), salts.numpy(), strict=True) for rows in stats.training.in_order())
    batches = ((ids ^ salt).view(np.uint64) for pairs in columns for ids, salt in pairs)
    with using_temp_files("count the ids"), scratch_file() as file:
        ranking = Ranking(file)
        for tallies in count_keys(batches):
            ranking.add(tallies[tallies["count"] >= _MIN_COUNT])
        capacity = config.model.budget // (4 * dim) - len(salts)
        top = np.concatenate([np.empty(0, np.uint64), *ranking.top(capacity)])
    keys = torch.from_numpy(top.view(np.int64))
    model = _model_with_rows(config, stats, dim, len(keys) + len(salts))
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
    return {f"{name}, dim {dim}": functools.partial(kinds[name], dim=dim) for name in kinds for dim in _DIMS}
