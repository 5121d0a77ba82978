"""A network on hashed embeddings, and how it divides a budget between its filter of ids and its memory."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hashweave.backends.int8 import max_int8_weights
from hashweave.config import ModelConfig
from hashweave.data.batch import Batch
from hashweave.data.loader import batches_in_order
from hashweave.data.sharding import GatheredRows
from hashweave.data.splits import DatasetStats
from hashweave.errors import InputError, setting, using_temp_files
from hashweave.models.base import check_capacity, logger
from hashweave.models.derived_ids import DerivedIds
from hashweave.models.networks import default_sizes, network_class
from hashweave.models.neural import Architecture, NeuralModel, memory_of
from hashweave.models.numbers import NumberTransform, fit_transforms
from hashweave.models.precision import stored_bytes
from hashweave.schemes import Robe
from hashweave.schemes.admission import Admission, FullFilterWarning
from hashweave.sizes import format_size

_FILTER_SHARE = 0.3
_BITS_PER_ID = 5
# Times what the filter's ids need. Growing leaves a filter as full as it was, so it then takes more at once.
_HEADROOM = 2
_GROWN_HEADROOM = 32
_WEIGHTS_PER_ELEMENT = 4  # more than this for each element of an admitted id's vector gains nothing
_SPARE_IDS = 100
_MIN_GROWTH = 1.5
_MIN_IDS_FOR_CODES = 500  # fewer would not pay for their codebooks
MAX_INT8_WEIGHTS = 2**24  # they train in float32, which would multiply a large budget's RAM by four


def _max_weights(size: int) -> int:
    return max(size // 4, min(max_int8_weights(size), MAX_INT8_WEIGHTS))


def _wanted_weights(dim: int, ids: int) -> int:
    return _WEIGHTS_PER_ELEMENT * dim * (ids + _SPARE_IDS)


def fitting_architecture(config: ModelConfig, size: int, ids: int) -> Architecture:
    """Choose a memory of at most `size` bytes that serves so many ids."""
    sizes = default_sizes(str(config.model)) | config.sizes()
    network = network_class(str(config.model))
    dim = sizes.pop("dim", network.default_dim)
    chunk = network.chunk if network.chunk and dim % network.chunk == 0 else Robe()._layout(dim).chunk
    numel = min(_wanted_weights(dim, ids), _max_weights(size)) // chunk * chunk
    if not numel:
        problem = f"the budget leaves {size} bytes for the memory"
        raise InputError(f"{problem}, which is too little for {setting('dim', dim)}")
    precision = "float32" if 4 * numel <= size else "int8"
    return Architecture(str(config.model), sizes, dim, chunk, numel, precision, "robe")


def _admission(
    derived: DerivedIds,
    batches: Iterable[Batch],
    size: int,
    headroom: int | None = _HEADROOM,
    **settings: Any,
) -> Admission:
    ids = map(derived.by_table, batches)
    with using_temp_files("count the ids"):
        return Admission(ids, size, bits_per_id=_BITS_PER_ID, most_room=headroom, **settings)


class HashedModel(NeuralModel):
    @classmethod
    def build(
        cls, config: ModelConfig, stats: DatasetStats, outputs: int, seed: int, **fields: Any
    ) -> "HashedModel":
        """`fields` may have the architecture's `crosses` and `bins`."""
        derived = DerivedIds(stats.schema, fields.get("crosses", ()), fields.get("bins", {}))
        numbers = NumberTransform(len(stats.schema.number_inputs))
        admission = None
        if derived.tables:
            batches = numbers.fitting(batches_in_order(stats.training, stats.device))
            size = int(_FILTER_SHARE * config.budget)
            admission = _admission(derived, batches, size, seed=seed)
        else:
            fit_transforms(stats, numbers)
        count, size = (0, 0) if admission is None else (admission.count, admission.nbytes)
        architecture = fitting_architecture(config, config.budget - size, count)
        architecture = replace(architecture, **fields)
        check_capacity(architecture.memory_numel, stats.device)
        model = cls(stats.schema, architecture, outputs, seed)
        model.numbers = numbers
        if admission is not None:
            model.embeddings.admission = admission
            ids = f"{count:,} frequent ids, in a filter of {format_size(size)}"
            weights = f"{architecture.memory_numel:,} {architecture.precision} weights"
            logger.info(f"{ids}, share {weights}. Others read a default")
        return model

    def _replace_embeddings(self, weights: Tensor, scheme: Robe) -> None:
        admission = self.embeddings.admission
        self.embeddings = self.collection(memory_of(weights), scheme)
        self.embeddings.admission = admission

    def _grown(self, size: int, ids: int | None) -> Architecture:
        """Choose a whole multiple of the memory: one for so many ids, or else the largest in `size` bytes."""
        old = self.architecture
        step = 2 if self.embeddings.scheme.signed else 1  # see `_grow`
        factor = _max_weights(size) // old.memory_numel // step * step
        if ids is not None:
            wanted = _wanted_weights(old.dim, ids) / old.memory_numel
            factor = min(factor, step * math.ceil(wanted / step) if wanted > _MIN_GROWTH else 1)
        if factor <= 1:
            return old
        numel = factor * old.memory_numel
        return replace(old, memory_numel=numel, precision="float32" if 4 * numel <= size else "int8")

    def _grow(self, architecture: Architecture) -> None:
        """Grow to a whole multiple of the memory, with every id's vector as it was.

        An id's slot is a fraction of their count, so each slot becomes a run of its copies. Robe's sign is
        that fraction's next bit. So a signed memory becomes an unsigned one, with a run for each sign, which
        needs an even multiple.
        """
        scheme = self.embeddings.scheme
        slots = self.embedding_weight.detach().view(-1, scheme.chunk)
        if scheme.signed:
            slots = torch.stack([slots, -slots], 1).flatten(0, 1)
        weights = slots.repeat_interleave(architecture.memory_numel // slots.numel(), 0)
        self._replace_embeddings(weights.flatten(), replace(scheme, signed=False))
        self.architecture = architecture

    def _admit(self, budget: int, stats: DatasetStats, rows: GatheredRows, *, is_extended: bool) -> None:
        """Admit the rows' frequent ids, and grow the memory for them. The filter may take what is left."""
        batches = batches_in_order(rows, stats.device)
        previous = self.embeddings.admission
        reserved = max(int(_FILTER_SHARE * budget), previous.nbytes if previous else 0)
        largest = self._grown(budget - reserved, None)
        size = budget - stored_bytes(largest.memory_numel, largest.precision)
        settings: dict[str, Any] = {"previous": previous, "headroom": _GROWN_HEADROOM}
        if previous is not None and not is_extended:
            # The rows are all that it has met, so it is built anew. If it was full, its ids win the ties.
            is_full = previous.count * _BITS_PER_ID > 0.9 * 8 * previous.nbytes
            size = previous.nbytes if is_full else size
            settings = {"previous": previous, "headroom": None} if is_full else {"seed": previous._seed}
        with warnings.catch_warnings(record=True, action="always", category=FullFilterWarning) as caught:
            admission = self.embeddings.admission = _admission(self.derived, batches, size, **settings)
        for warning in caught:
            if warning.category is FullFilterWarning and is_extended:
                logger.warning(warning.message)
        architecture = self._grown(budget - admission.nbytes, admission.count)
        check_capacity(architecture.memory_numel, stats.device)
        if architecture != self.architecture:
            self._grow(architecture)

    def extend(self, budget: int, stats: DatasetStats, seed: int) -> "HashedModel":
        old = self.schema
        numel = self.architecture.memory_numel
        count = self.embeddings.admission.count if self.embeddings.admission else 0
        check_capacity(numel, stats.device)
        self.schema = stats.schema
        if old.features != self.schema.features:
            self._add_columns(old, stats, seed)
            self._replace_embeddings(self.embedding_weight.detach(), self.embeddings.scheme)
        if self.derived.tables:
            self._admit(budget, stats, stats.training, is_extended=True)
            assert self.embeddings.admission is not None
            logger.info(
                f"the filter holds {self.embeddings.admission.count:,} frequent ids, and held {count:,}. "
                f"The memory has {self.architecture.memory_numel:,} weights, and had {numel:,}"
            )
        return self

    def admit_held_out(self, budget: int, stats: DatasetStats, *, is_extended: bool) -> None:
        if self.derived.tables:
            self._admit(budget, stats, stats.all_rows, is_extended=is_extended)

    @property
    def embedding_bytes(self) -> int:
        memory = stored_bytes(self.architecture.memory_numel, self.architecture.precision)
        return memory + (self.embeddings.admission.nbytes if self.embeddings.admission else 0)

    @property
    def is_crowded(self) -> bool:
        ids = self.embeddings.admission.count if self.embeddings.admission else 0
        return self.architecture.memory_numel < self.architecture.dim * ids

    @property
    def may_gain_from_codes(self) -> bool:
        admission = self.embeddings.admission
        return self.is_crowded and admission.count >= _MIN_IDS_FOR_CODES

    def are_unknown(self, ids: Tensor, features: Tensor) -> Tensor:
        if self.embeddings.admission is None:
            return torch.zeros(len(ids), dtype=torch.bool)
        tables = list(self.schema.id_tables.values())
        return ~torch.tensor(self.embeddings.admission._admits_each(ids.numpy(), tables, features.numpy()))
