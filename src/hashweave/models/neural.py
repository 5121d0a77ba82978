"""A network on embeddings. Its subclasses differ in how an id finds its vector."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hashweave import backends
from hashweave.config import ModelConfig
from hashweave.data.batch import Bags, Inputs
from hashweave.data.schema import Schema
from hashweave.data.splits import DatasetStats
from hashweave.data.values.ids import BLANK_ID
from hashweave.errors import InputError, setting
from hashweave.memory import Memory
from hashweave.models.attention import CandidateAttention
from hashweave.models.base import (
    ADDRESSING,
    MEMORY,
    Backward,
    Model,
    SeededInit,
    load_with_frozen_embeddings,
    places_among,
)
from hashweave.models.derived_ids import DerivedIds
from hashweave.models.networks import default_sizes, network_class
from hashweave.models.numbers import NumberTransform, fit_transforms
from hashweave.models.precision import from_int8, to_int8
from hashweave.nn import HashedEmbeddingCollection
from hashweave.nn.addressing_state import without_room
from hashweave.nn.frozen import FrozenMemory
from hashweave.schemes import Robe
from hashweave.schemes.base import Scheme

LEARNING_RATES = {"learning_rate": 2e-3, "embedding_learning_rate": 4e-3}
# A column whose ids are all frequent would never train its default vector, and a new id would get any score.
# On a log with new customers, this took the log loss from 0.53 to 0.48, and four other logs lost no AUC.
ID_DROPOUT = 0.02
# More data gets larger batches, whose activations would take a CPU's memory and outgrow its cache.
_CPU_SLICE = 1024


@dataclass(frozen=True)
class Architecture:
    """A default here is what a model without the field has. So it never changes."""

    network: str
    sizes: dict[str, Any]
    dim: int
    chunk: int
    memory_numel: int
    precision: str  # in which the memory is stored: "float32" or "int8"
    scheme: str  # "robe", "codes", or during a training "table"
    crosses: list[list[str]] = field(default_factory=list)  # pairs of columns of ids, which are ids too
    bins: dict[str, list[float]] = field(default_factory=dict)  # the edges of numbers that are ids too


def memory_of(weights: Tensor) -> Memory:
    """Return a memory that holds these very weights."""
    memory = Memory(numel=len(weights), device="meta")
    memory.load_state_dict({"weight": weights}, assign=True)
    return memory


class NeuralModel(Model):
    architecture: Architecture
    architecture_class = Architecture
    min_batch_size = 256
    overfits_quickly = True

    def __init__(self, schema: Schema, architecture: Architecture, outputs: int = 1, seed: int = 0) -> None:
        super().__init__(schema, architecture, outputs)
        self.numbers = NumberTransform(len(schema.number_inputs))
        self.derived = DerivedIds(schema, architecture.crosses, architecture.bins)
        with SeededInit(seed):
            self.embeddings = self._new_embeddings(seed)
            with torch.device("cpu"):  # since a buffer that is not saved cannot stay on meta
                self.network = self._new_network()

    def _new_embeddings(self, seed: int) -> Any:
        """A state_dict that is loaded brings its own scheme."""
        memory = Memory(numel=self.architecture.memory_numel)
        return self.collection(memory, Robe(self.architecture.chunk, seed=seed))

    def collection(self, memory: Memory, scheme: Scheme, *, sparse: bool = True) -> HashedEmbeddingCollection:
        """Return embeddings for the schema's ids. Without any, all rows read one learned vector."""
        tables = self.derived.tables or [""]
        mode = "mean" if self.schema.lists else "sum"
        dim = self.architecture.dim
        return HashedEmbeddingCollection(memory, tables, dim, scheme=scheme, mode=mode, sparse=sparse)

    def _new_network(self) -> Any:
        dim = self.architecture.dim
        shape = (2 * len(self.schema.number_inputs), len(self.derived.pooled) or 1, dim)
        network = network_class(self.architecture.network)(*shape, **self.architecture.sizes)
        network.add_head(self.outputs)
        lengths = (sequence["length"] for sequence in self.schema.sequences.values())
        network.attentions = torch.nn.ModuleList(CandidateAttention(dim, length) for length in lengths)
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
    def training_defaults(
        cls, name: str, schema: Schema, entries: float, batch_size: int, steps: int
    ) -> dict[str, Any]:
        network = network_class(name)
        return LEARNING_RATES | {
            "optimizer": "adam",
            "l2": network.l2,
            "ema_steps": network.ema_evaluations * steps,
            "id_dropout": ID_DROPOUT,
        }

    @torch.no_grad()
    def _add_columns(self, old: Schema, stats: DatasetStats, seed: int) -> None:
        """The new ones count for nothing at first. The first id takes the place of the constant vector."""
        numbers = NumberTransform(len(self.schema.number_inputs))
        fit_transforms(stats, numbers)
        numbers.take_over(self.numbers, places_among(old.number_inputs, self.schema.number_inputs))
        self.numbers = numbers
        old_features = DerivedIds(old, self.architecture.crosses, self.architecture.bins).pooled
        self.derived = DerivedIds(self.schema, self.architecture.crosses, self.architecture.bins)
        with SeededInit(seed):
            network = self._new_network()
        inputs = places_among(old.number_inputs, self.schema.number_inputs, blocks=2)
        features = places_among(old_features, self.derived.pooled) if old_features else torch.tensor([0])
        network.take_over(self.network, inputs, features)
        for index, attention in enumerate(self.network.attentions):  # new sequences come after the old
            network.attentions[index] = attention
        self.network = network

    @property
    def embedding_weight(self) -> Tensor:
        return self.embeddings.memory.weight

    @property
    def bias(self) -> Tensor:
        return self.network.head.bias

    @property
    def widest_activation(self) -> int:
        layers = (max(weight.shape, default=1) for weight in self.network.parameters())
        return max(len(self.derived.tables) * self.architecture.dim, *layers)

    @property
    def is_capturable(self) -> bool:
        """The reference backend waits for the GPU, as a table of frequent ids does on lists."""
        kernels = backends.kernels_beside(self.embedding_weight, backends.override.reference)
        is_hashed = isinstance(self.embeddings, HashedEmbeddingCollection)
        return kernels is not backends.reference and (is_hashed or not self.schema.lists)

    def training_precision(self) -> AbstractContextManager[None]:
        """On a GPU with tensor cores for it, bfloat16 from the vectors on. The weights stay in float32."""
        if self.device.type != "cuda" or torch.cuda.get_device_capability(self.device) < (8, 0):
            return super().training_precision()
        return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)

    def stored_state(self) -> dict[str, Tensor]:
        state = super().stored_state()
        if self.architecture.precision == "int8" and state[MEMORY].is_floating_point():
            state[MEMORY] = to_int8(state[MEMORY])
        if ADDRESSING in state:
            state[ADDRESSING] = self.embeddings._state_with_header()
        return state

    def load_stored_state(self, stored: dict[str, Tensor]) -> None:
        state = dict(stored)
        if self.architecture.precision == "int8":
            state[MEMORY] = from_int8(state[MEMORY])
        if ADDRESSING in state:
            state[ADDRESSING] = without_room(state[ADDRESSING], len(self.embeddings.features))[0]
        super().load_stored_state(state)

    def load_frozen(self, stored: dict[str, Tensor]) -> None:
        load_with_frozen_embeddings(self, stored)

    def freeze_in_int8(self) -> None:
        weight = self.embedding_weight
        if weight.is_floating_point():
            self.embeddings.memory = FrozenMemory(to_int8(weight), len(weight))

    def vectors(self, ids: Tensor, bags: Bags | None) -> Tensor:
        """Look up [rows, features, dim]. `ids` has the derived ones too."""
        if bags is None:
            return self.embeddings(ids if ids.shape[1] else ids.new_zeros(ids.shape[0], 1))
        offsets = torch.cat([torch.arange(ids.numel(), device=ids.device), ids.numel() + bags.offsets])
        return self.embeddings(torch.cat([ids.T.flatten(), bags.keys]), offsets)

    def pooled(self, vectors: Tensor, ids: Tensor) -> Tensor:
        """Put one vector in the place of each sequence's items."""
        schema = self.schema
        if not schema.sequences:
            return vectors
        spans = list(map(schema.sequence_span, schema.sequences))
        sizes = [
            spans[0].start,
            *(span.stop - span.start for span in spans),
            vectors.shape[1] - spans[-1].stop,
        ]
        before, *sequences, after = vectors.split(sizes, 1)
        parts = [before]
        for index, sequence in enumerate(schema.sequences.values()):
            candidate = before[:, schema.id_inputs.index(sequence["candidate"])]
            is_filled = ids[:, spans[index]] != int(BLANK_ID)
            parts.append(self.network.attentions[index](candidate, sequences[index], is_filled)[:, None])
        return torch.cat([*parts, after] if sizes[-1] else parts, 1)

    def forward(self, numbers: Tensor, ids: Tensor, bags: Bags | None = None) -> Tensor:
        vectors = self.vectors(self.derived(numbers, ids), bags)
        return self.network(self.numbers(numbers), self.pooled(vectors, ids))

    def backpropagate(self, inputs: Inputs, backward: Backward) -> Tensor:
        if not inputs.ids.is_cpu or len(inputs.ids) <= _CPU_SLICE:
            return super().backpropagate(inputs, backward)
        # The embeddings take the batch whole, so that the ids that it repeats are summed once.
        numbers = self.numbers(inputs.numbers)
        vectors = self.vectors(self.derived(inputs.numbers, inputs.ids), inputs.bags)
        vectors_grad = torch.empty_like(vectors)
        loss = vectors.new_zeros(())
        for start in range(0, len(vectors), _CPU_SLICE):
            part = slice(start, start + _CPU_SLICE)
            leaf = vectors.detach()[part].requires_grad_()
            loss += backward(self.network(numbers[part], self.pooled(leaf, inputs.ids[part])), part)
            assert leaf.grad is not None
            vectors_grad[part] = leaf.grad
        vectors.backward(vectors_grad)
        return loss
