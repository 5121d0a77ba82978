"""A network on hashed embeddings, and how it divides a budget between its filter of ids and its memory."""

import math
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hashweave import backends
from hashweave.config import ModelConfig
from hashweave.data.batch import Bags, Batch, Inputs
from hashweave.data.loader import batches_in_order
from hashweave.data.schema import Schema
from hashweave.data.sharding import GatheredRows
from hashweave.data.splits import DatasetStats
from hashweave.errors import InputError, setting, using_temp_files
from hashweave.memory import Memory
from hashweave.models.base import Backward, Model, SeededInit, check_capacity, logger, places_among
from hashweave.models.networks import default_sizes, network_class
from hashweave.models.numbers import NumberTransform, fit_transforms
from hashweave.models.precision import from_int8, max_int8_weights, stored_bytes, to_int8
from hashweave.nn import HashedEmbeddingCollection
from hashweave.schemes import Robe
from hashweave.schemes.admission import Admission, FullFilterWarning
from hashweave.sizes import format_size

MEMORY = "embeddings.memory.weight"
_EXPONENTS = "embeddings.memory.exponents"
# On four logs, some other dims from 4 to 32 and shorter chunks validated better on one, but none on all.
_DIM = 16
_FILTER_SHARE = 0.3
_BITS_PER_ID = 5
# Times what the filter's ids need. Growing leaves a filter as full as it was, so it then takes more at once.
_HEADROOM = 2
_GROWN_HEADROOM = 32
_WEIGHTS_PER_ELEMENT = 4  # more than this for each element of an admitted id's vector gains nothing
_SPARE_IDS = 100
_MIN_GROWTH = 1.5
MAX_INT8_WEIGHTS = 2**24  # they train in float32, which would multiply a large budget's RAM by four
# A column whose ids are all frequent would never train its default vector, and a new id would get any score.
# On a log with new customers, this took the log loss from 0.53 to 0.48, and four other logs lost no AUC.
ID_DROPOUT = 0.02
# More data gets larger batches, whose activations would take a CPU's memory and outgrow its cache.
_CPU_SLICE = 1024


def _max_weights(size: int) -> int:
    return max(size // 4, min(max_int8_weights(size), MAX_INT8_WEIGHTS))


def _wanted_weights(dim: int, ids: int) -> int:
    return _WEIGHTS_PER_ELEMENT * dim * (ids + _SPARE_IDS)


@dataclass(frozen=True)
class Architecture:
    """No field has a default, since defaults may change."""

    network: str
    sizes: dict[str, Any]
    dim: int
    chunk: int
    memory_numel: int
    precision: str  # in which the memory is stored: "float32" or "int8"

    @classmethod
    def fitting(cls, config: ModelConfig, size: int, ids: int) -> "Architecture":
        """Choose a memory of at most `size` bytes that serves so many ids."""
        sizes = default_sizes(str(config.model)) | config.sizes()
        dim = sizes.pop("dim", _DIM)
        chunk = Robe()._layout(dim).chunk
        numel = min(_wanted_weights(dim, ids), _max_weights(size)) // chunk * chunk
        if not numel:
            problem = f"the budget leaves {size} bytes for the memory"
            raise InputError(f"{problem}, which is too little for {setting('dim', dim)}")
        return cls(str(config.model), sizes, dim, chunk, numel, "float32" if 4 * numel <= size else "int8")


def _admission(
    schema: Schema, batches: Iterable[Batch], size: int, headroom: int | None = _HEADROOM, **settings: Any
) -> Admission:
    ids = (dict(zip(schema.id_tables.values(), batch.id_columns(), strict=True)) for batch in batches)
    with using_temp_files("count the ids"):
        return Admission(ids, size, bits_per_id=_BITS_PER_ID, most_room=headroom, **settings)


class HashedModel(Model):
    architecture: Architecture
    architecture_class = Architecture
    min_batch_size = 256
    max_numbered_classes = 100
    overfits_quickly = True

    def __init__(self, schema: Schema, architecture: Architecture, outputs: int = 1, seed: int = 0) -> None:
        super().__init__(schema, architecture, outputs)
        self.numbers = NumberTransform(len(schema.number_inputs))
        with SeededInit(seed):
            memory = Memory(numel=architecture.memory_numel)
            self.embeddings = self.collection(memory, Robe(architecture.chunk, seed=seed))
            with torch.device("cpu"):  # since a buffer that is not saved cannot stay on meta
                self.network = self._new_network()

    def collection(self, memory: Memory, scheme: Robe) -> HashedEmbeddingCollection:
        """Return embeddings for the schema's ids. Without any, all rows read one learned vector."""
        tables = self.schema.id_tables or [""]
        mode = "mean" if self.schema.lists else "sum"
        dim = self.architecture.dim
        return HashedEmbeddingCollection(memory, tables, dim, scheme=scheme, mode=mode, sparse=True)

    def _new_network(self) -> Any:
        shape = (2 * len(self.schema.number_inputs), len(self.embeddings.features), self.architecture.dim)
        network = network_class(self.architecture.network)(*shape, **self.architecture.sizes)
        network.head = torch.nn.Linear(network.width, self.outputs)
        return network

    @classmethod
    def check(cls, config: ModelConfig, schema: Schema) -> None:
        model = setting("model", config.model)
        if schema.sparse:
            raise InputError(f"{model} needs named columns. Sparse rows train {setting('model', 'linear')}")
        for name in config.sizes().keys() - {"dim", *default_sizes(str(config.model))}:
            raise InputError(f"{setting(name)} does not apply to {model}, which has no such layers")
        if config.bottom is not None and not schema.number_inputs:
            problem = "sets the layers that read the numbers, and the input has no numeric column"
            raise InputError(f"{setting('bottom')} {problem}")

    @classmethod
    def build(cls, config: ModelConfig, stats: DatasetStats, outputs: int, seed: int) -> "HashedModel":
        numbers = NumberTransform(len(stats.schema.number_inputs))
        admission = None
        if stats.schema.id_tables:
            batches = numbers.fitting(batches_in_order(stats.training, stats.device))
            admission = _admission(stats.schema, batches, int(_FILTER_SHARE * config.budget), seed=seed)
        else:
            fit_transforms(stats, numbers)
        count, size = (0, 0) if admission is None else (admission.count, admission.nbytes)
        architecture = Architecture.fitting(config, config.budget - size, count)
        check_capacity(architecture.memory_numel, stats.device)
        model = cls(stats.schema, architecture, outputs, seed)
        model.numbers = numbers
        if admission is not None:
            model.embeddings.admission = admission
            ids = f"{count:,} frequent ids, in a filter of {format_size(size)}"
            weights = f"{architecture.memory_numel:,} {architecture.precision} weights"
            logger.info(f"{ids}, share {weights}. Others read a default")
        return model

    @classmethod
    def training_defaults(cls, schema: Schema, entries: float, batch_size: int, steps: int) -> dict[str, Any]:
        rates = {"learning_rate": 2e-3, "embedding_learning_rate": 4e-3}
        return rates | {"optimizer": "adam", "l2": 10.0, "ema_steps": steps, "id_dropout": ID_DROPOUT}

    def _replace_embeddings(self, weights: Tensor, scheme: Robe) -> None:
        with torch.device("meta"):
            memory = Memory(numel=len(weights))
        memory.load_state_dict({"weight": weights}, assign=True)
        admission = self.embeddings.admission
        self.embeddings = self.collection(memory, scheme)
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
            admission = self.embeddings.admission = _admission(self.schema, batches, size, **settings)
        for warning in caught:
            if warning.category is FullFilterWarning and is_extended:
                logger.warning(warning.message)
        architecture = self._grown(budget - admission.nbytes, admission.count)
        check_capacity(architecture.memory_numel, stats.device)
        if architecture != self.architecture:
            self._grow(architecture)

    @torch.no_grad()
    def _add_columns(self, old: Schema, stats: DatasetStats, seed: int) -> None:
        """The new ones count for nothing at first. The first id takes the place of the constant vector."""
        numbers = NumberTransform(len(self.schema.number_inputs))
        fit_transforms(stats, numbers)
        numbers.take_over(self.numbers, places_among(old.number_inputs, self.schema.number_inputs))
        self.numbers = numbers
        self._replace_embeddings(self.embedding_weight.detach(), self.embeddings.scheme)
        with SeededInit(seed):
            network = self._new_network()
        inputs = places_among(old.number_inputs, self.schema.number_inputs, blocks=2)
        features = places_among(old.id_tables, self.schema.id_tables) if old.id_tables else torch.tensor([0])
        network.take_over(self.network, inputs, features)
        self.network = network

    def extend(self, budget: int, stats: DatasetStats, seed: int) -> "HashedModel":
        old = self.schema
        numel = self.architecture.memory_numel
        count = self.embeddings.admission.count if self.embeddings.admission else 0
        check_capacity(numel, stats.device)
        self.schema = stats.schema
        if old.features != self.schema.features:
            self._add_columns(old, stats, seed)
        if self.schema.id_tables:
            self._admit(budget, stats, stats.training, is_extended=True)
            assert self.embeddings.admission is not None
            logger.info(
                f"the filter holds {self.embeddings.admission.count:,} frequent ids, and held {count:,}. "
                f"The memory has {self.architecture.memory_numel:,} weights, and had {numel:,}"
            )
        return self

    def admit_held_out(self, budget: int, stats: DatasetStats, *, is_extended: bool) -> None:
        if self.schema.id_tables:
            self._admit(budget, stats, stats.all_rows, is_extended=is_extended)

    @property
    def embedding_weight(self) -> Tensor:
        return self.embeddings.memory.weight

    @property
    def bias(self) -> Tensor:
        return self.network.head.bias

    @property
    def embedding_bytes(self) -> int:
        memory = stored_bytes(self.architecture.memory_numel, self.architecture.precision)
        return memory + (self.embeddings.admission.nbytes if self.embeddings.admission else 0)

    @property
    def widest_activation(self) -> int:
        layers = (max(weight.shape, default=1) for weight in self.network.parameters())
        return max(len(self.schema.id_tables) * self.architecture.dim, *layers)

    @property
    def is_capturable(self) -> bool:
        """The reference backend waits for the GPU, as `sweep`'s baselines do."""
        kernels = backends.kernels_beside(self.embedding_weight, backends.override.reference)
        return isinstance(self.embeddings, HashedEmbeddingCollection) and kernels is not backends.reference

    @property
    def is_crowded(self) -> bool:
        ids = self.embeddings.admission.count if self.embeddings.admission else 0
        return self.architecture.memory_numel < self.architecture.dim * ids

    def are_unknown(self, ids: Tensor, features: Tensor) -> Tensor:
        if self.embeddings.admission is None:
            return torch.zeros(len(ids), dtype=torch.bool)
        tables = list(self.schema.id_tables.values())
        return ~torch.tensor(self.embeddings.admission._admits_each(ids.numpy(), tables, features.numpy()))

    def training_precision(self) -> AbstractContextManager[None]:
        """On a GPU with tensor cores for it, bfloat16 from the vectors on. The weights stay in float32."""
        if self.device.type != "cuda" or torch.cuda.get_device_capability(self.device) < (8, 0):
            return super().training_precision()
        return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)

    def stored_state(self) -> dict[str, Tensor]:
        state = super().stored_state()
        if self.architecture.precision == "int8":
            state[MEMORY], state[_EXPONENTS] = to_int8(state[MEMORY])
        return state

    def load_stored_state(self, stored: dict[str, Tensor]) -> None:
        state = dict(stored)
        if self.architecture.precision == "int8":
            state[MEMORY] = from_int8(state[MEMORY], state.pop(_EXPONENTS))
        super().load_stored_state(state)

    def vectors(self, ids: Tensor, bags: Bags | None) -> Tensor:
        """Look up [rows, features, dim]."""
        if bags is None:
            return self.embeddings(ids if ids.shape[1] else ids.new_zeros(len(ids), 1))
        offsets = torch.cat([torch.arange(ids.numel(), device=ids.device), ids.numel() + bags.offsets])
        return self.embeddings(torch.cat([ids.T.flatten(), bags.keys]), offsets)

    def forward(self, numbers: Tensor, ids: Tensor, bags: Bags | None = None) -> Tensor:
        return self.network(self.numbers(numbers), self.vectors(ids, bags))

    def backpropagate(self, inputs: Inputs, backward: Backward) -> Tensor:
        if not inputs.ids.is_cpu or len(inputs.ids) <= _CPU_SLICE:
            return super().backpropagate(inputs, backward)
        # The embeddings take the batch whole, so that the ids that it repeats are summed once.
        numbers = self.numbers(inputs.numbers)
        vectors = self.vectors(inputs.ids, inputs.bags)
        vectors_grad = torch.empty_like(vectors)
        loss = vectors.new_zeros(())
        for start in range(0, len(vectors), _CPU_SLICE):
            part = slice(start, start + _CPU_SLICE)
            leaf = vectors.detach()[part].requires_grad_()
            loss += backward(self.network(numbers[part], leaf), part)
            assert leaf.grad is not None
            vectors_grad[part] = leaf.grad
        vectors.backward(vectors_grad)
        return loss
