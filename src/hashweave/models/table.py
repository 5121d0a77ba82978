"""A network on a plain table of the frequent ids. It is the roomy model from which codes are learned."""

import copy
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hashweave.data.loader import batches_in_order
from hashweave.data.schema import Schema
from hashweave.data.sharding import GatheredRows
from hashweave.data.splits import DatasetStats
from hashweave.errors import using_temp_files
from hashweave.memory import INITIAL_STD
from hashweave.models.base import check_capacity, places_among
from hashweave.models.neural import NeuralModel
from hashweave.nn import EmbeddingBag
from hashweave.schemes.counting import DeviceCounter, Ranking, count_keys, scratch_file
from hashweave.schemes.hashing import mix_all, table_salts, unmix_all
from hashweave.sizes import format_size

logger = logging.getLogger(__name__)

_MIN_COUNT = 2
# The table's size, in weights: for each byte of the budget, at least, and at most.
_WEIGHTS_PER_BYTE = 8
_MIN_WEIGHTS = 2**22
_MAX_WEIGHTS = 2**28
# A night's rows count for at most this share of what is known of the ids' use. Few rows would tell too little
# of many ids, so the earlier ones count as if they were this many for each id, if there were so many.
_MAX_NEW_SHARE = 0.25
_ROWS_FOR_AN_ID = 16


def table_names(schema: Schema) -> list[str]:
    return list(dict.fromkeys(schema.id_tables.values()))


def max_table_weights(budget: int) -> int:
    return min(max(_WEIGHTS_PER_BYTE * budget, _MIN_WEIGHTS), _MAX_WEIGHTS)


def _mixed_keys(schema: Schema, rows: GatheredRows, device: torch.device) -> Iterator[np.ndarray]:
    """Yield them for `count_keys`. A GPU counts its own first."""
    salts = table_salts(0, tuple(schema.id_tables.values())).tolist()
    counter = DeviceCounter(device)
    for batch in batches_in_order(rows, device):
        for ids, salt in zip(batch.id_columns(), salts, strict=True):
            keys = ids ^ salt
            yield from [mix_all(keys.numpy().view(np.uint64))] if keys.is_cpu else counter.add(keys)
    yield counter.emptied()


def frequent_keys(stats: DatasetStats, rows: GatheredRows, capacity: int) -> Tensor:
    """Return the keys of the most frequent ids, in rising order. A key is an id xor its table's salt."""
    with using_temp_files("count the ids"), scratch_file() as file:
        ranking = Ranking(file)
        for tallies in count_keys(_mixed_keys(stats.schema, rows, stats.device)):
            ranking.add(tallies[tallies["count"] >= _MIN_COUNT])
        top = np.concatenate([np.empty(0, np.uint64), *ranking.top(capacity)])
    return torch.from_numpy(np.sort(unmix_all(top).view(np.int64)))


class FrequentRows(torch.nn.Module):
    """A row for each key, and then a default row for each table. A key that is not admitted reads that."""

    admission = None
    keys: Tensor
    is_admitted: Tensor
    salts: Tensor
    defaults: Tensor

    def __init__(self, schema: Schema, weight: Tensor, keys: Tensor) -> None:
        super().__init__()
        tables = tuple(schema.id_tables.values())
        default_rows = {name: len(keys) + index for index, name in enumerate(table_names(schema))}
        self.memory = EmbeddingBag.from_pretrained(weight, freeze=False, sparse=True)
        # A last key ends every search.
        self.register_buffer("keys", torch.cat([keys, keys.new_full((1,), 2**63 - 1)]))
        self.register_buffer("is_admitted", torch.arange(len(keys) + 1) < len(keys))
        self.register_buffer("salts", table_salts(0, tables))
        self.register_buffer("defaults", torch.tensor([default_rows[name] for name in tables]))

    def search(self, ids: Tensor, features: Tensor | int) -> Tensor:
        """Return each id's place among the keys, or the last place if it has none."""
        keys = ids ^ self.salts[features]
        places = torch.searchsorted(self.keys, keys)
        return torch.where(self.keys[places] == keys, places, len(self.keys) - 1)

    def _rows(self, ids: Tensor, features: Tensor) -> Tensor:
        places = self.search(ids, features)
        return torch.where(self.is_admitted[places], places, self.defaults[features])

    def forward(self, ids: Tensor, offsets: Tensor | None = None) -> Tensor:
        """As a collection's, with mean pooling."""
        width = len(self.salts)
        if offsets is None:
            rows = self._rows(ids, torch.arange(width, device=ids.device))
            return self.memory(rows.view(-1, 1)).view(*ids.shape, self.memory.embedding_dim)
        sizes = offsets[:: max((len(offsets) - 1) // width, 1)].diff()
        vectors = self.memory(self._rows(ids, torch.repeat_interleave(sizes)), offsets[:-1])
        return vectors.view(width, -1, vectors.shape[1]).transpose(0, 1).contiguous()


@dataclasses.dataclass
class TableRows:
    """Some of one table's ids, with their vectors."""

    ids: Tensor
    vectors: Tensor
    frequencies: Tensor  # reads in a row of the data
    default: Tensor  # the vector of all other ids


class Usage(NamedTuple):
    """How a row of the data uses each table, on average."""

    reads: Tensor  # [tables]
    moments: Tensor  # [tables, dim, dim]: the outer products of the loss's gradient, summed over the reads


class TableModel(NeuralModel):
    """The held-out ids have rows from the start, so that one optimizer's state serves to the end."""

    embeddings: FrequentRows
    # For each key:
    features: Tensor  # one that reads it
    frequencies: Tensor
    earlier: Tensor  # the part of its frequency that an earlier model brought
    # The earlier model's usage, the count of all its rows, and the share that the new ones have beside them:
    earlier_reads: Tensor
    earlier_moments: Tensor
    earlier_rows: Tensor
    share: Tensor

    def _new_embeddings(self, seed: int) -> Any:
        dim = self.architecture.dim
        weight = torch.empty(self.architecture.memory_numel // dim, dim).normal_(std=INITIAL_STD)
        tables = len(table_names(self.schema))
        count = len(weight) - tables
        self.register_buffer("earlier_reads", torch.zeros(tables))
        self.register_buffer("earlier_moments", torch.zeros(tables, dim, dim))
        self.register_buffer("earlier_rows", torch.zeros((), dtype=torch.int64))
        self.register_buffer("share", torch.ones(()))
        self.register_buffer("features", torch.zeros(count + 1, dtype=torch.int32))
        self.register_buffer("frequencies", torch.zeros(count + 1))
        self.register_buffer("earlier", torch.zeros(count + 1))
        return FrequentRows(self.schema, weight, torch.zeros(count, dtype=torch.int64))

    @classmethod
    def _with_keys(
        cls, like: NeuralModel, budget: int, stats: DatasetStats, seed: int, *known: Tensor
    ) -> Self:
        dim = like.architecture.dim
        keys = frequent_keys(stats, stats.all_rows, max_table_weights(budget) // dim)
        keys = torch.cat([keys, *known]).unique() if known else keys
        numel = (len(keys) + len(table_names(stats.schema))) * dim
        check_capacity(numel, stats.device)
        changes: dict[str, Any] = {
            "chunk": dim,
            "memory_numel": numel,
            "precision": "float32",
            "scheme": "table",
        }
        model = cls(stats.schema, dataclasses.replace(like.architecture, **changes), like.outputs, seed)
        model.embeddings.keys[:-1] = keys
        model.numbers = copy.deepcopy(like.numbers)
        logger.info(f"{len(keys):,} frequent ids get rows of their own, in {format_size(4 * numel)}")
        return model

    @classmethod
    def like(cls, model: NeuralModel, budget: int, stats: DatasetStats, seed: int) -> Self:
        """Return an untrained model with the same network."""
        new = cls._with_keys(model, budget, stats, seed)
        new._admit(stats.training, stats.device)
        return new

    @classmethod
    @torch.no_grad()
    def continuing(
        cls, model: NeuralModel, tables: dict[str, TableRows], budget: int, stats: DatasetStats, seed: int
    ) -> Self:
        """Return a model with a trained one's network and vectors, and rows for the new frequent ids."""
        salts = table_salts(0, tuple(tables))
        known = (table.ids ^ salt for table, salt in zip(tables.values(), salts, strict=True))
        new = cls._with_keys(model, budget, stats, seed, *known)
        new.network = copy.deepcopy(model.network)
        if model.schema.features != new.schema.features:
            new._add_columns(model.schema, stats, seed)
        new.embeddings.is_admitted.zero_()
        state = model.training_state
        window = min(int(state["rows"]), _ROWS_FOR_AN_ID * max(len(table.ids) for table in tables.values()))
        new.share.fill_(min(stats.all_rows.count / (stats.all_rows.count + window), _MAX_NEW_SHARE))
        new.earlier_rows.copy_(state["rows"])
        places = places_among(tables, table_names(new.schema))
        new.earlier_reads[places] = state["reads"]
        new.earlier_moments[places] = state["moments"]
        for name, feature in new._first_features().items():
            if name in tables:
                places = new.embeddings.search(tables[name].ids, feature)
                new.embedding_weight[places] = tables[name].vectors
                new.embedding_weight[new.embeddings.defaults[feature]] = tables[name].default
                new.features[places] = feature
                new.earlier[places] = (1 - new.share) * tables[name].frequencies
                new.embeddings.is_admitted[places] = True
        new._admit(stats.training, stats.device)
        return new

    def _first_features(self) -> dict[str, int]:
        tables = list(self.schema.id_tables.values())
        return {name: tables.index(name) for name in table_names(self.schema)}

    @torch.no_grad()
    def _admit(self, rows: GatheredRows, device: torch.device) -> None:
        """Count the ids, and admit the frequent ones. Those that are new start from their default vector."""
        self.to(device)
        embeddings = self.embeddings
        counts = torch.zeros_like(embeddings.keys)
        for batch in batches_in_order(rows, device):
            for feature, ids in enumerate(batch.id_columns()):
                places = embeddings.search(ids, feature)
                counts.index_add_(0, places, torch.ones_like(places))
                self.features[places] = feature
        counts[-1] = 0
        is_new = (counts >= _MIN_COUNT) & ~embeddings.is_admitted
        weight = self.embedding_weight
        weight[is_new.nonzero()[:, 0]] = weight[embeddings.defaults[self.features[is_new]]]
        embeddings.is_admitted.copy_((counts >= _MIN_COUNT) | (self.earlier > 0))
        self.frequencies = self.earlier + self.share * counts / rows.count

    def admit_held_out(self, budget: int, stats: DatasetStats, *, is_extended: bool) -> None:
        self._admit(stats.all_rows, stats.device)

    def with_earlier(self, usage: Usage) -> Usage:
        """Blend the new rows' usage with that of the earlier ones, as the ids' frequencies are."""
        return Usage(
            self.earlier_reads.lerp(usage.reads, self.share),
            self.earlier_moments.lerp(usage.moments, self.share),
        )

    def tables(self) -> Iterator[tuple[str, TableRows]]:
        """Yield each table's name and its admitted rows."""
        embeddings = self.embeddings
        weight = self.embedding_weight.detach()
        defaults = embeddings.defaults[self.features]
        for name, feature in self._first_features().items():
            default = embeddings.defaults[feature]
            places = (embeddings.is_admitted & (defaults == default)).nonzero()[:, 0]
            ids = embeddings.keys[places] ^ embeddings.salts[feature]
            yield name, TableRows(ids, weight[places], self.frequencies[places], weight[default])

    @property
    def embedding_bytes(self) -> int:
        return self.embedding_weight.nbytes + self.embeddings.keys.nbytes

    def are_unknown(self, ids: Tensor, features: Tensor) -> Tensor:
        places = self.embeddings.search(ids.to(self.device), features.to(self.device))
        return ~self.embeddings.is_admitted[places].cpu()
