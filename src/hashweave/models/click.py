"""A whole click model: raw numbers and ids in, a logit out."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hashweave.data.batch import Bags
from hashweave.data.schema import Schema
from hashweave.memory import Memory
from hashweave.models.base import Model
from hashweave.models.networks import DcnV2, Dlrm
from hashweave.models.numbers import NumberTransform
from hashweave.models.precision import from_int8, stored_bytes, to_int8
from hashweave.nn import HashedEmbeddingCollection
from hashweave.schemes import Robe

_NETWORKS = {"dcn": DcnV2, "dlrm": Dlrm}
_MEMORY, _EXPONENTS = "embeddings.memory.weight", "embeddings.memory.exponents"


@dataclass(frozen=True)
class Architecture:
    """All that rebuilding a saved model needs. No field has a default, since defaults may change."""

    network: str
    sizes: dict[str, Any]
    dim: int
    chunk: int
    memory_numel: int
    precision: str  # in which the memory is stored

    def __post_init__(self) -> None:
        if self.precision not in ("float32", "int8"):
            raise ValueError(f"precision must be 'float32' or 'int8', not {self.precision!r}")


def collection_for(schema: Schema, memory: Memory, dim: int, scheme: Robe) -> HashedEmbeddingCollection:
    """Without any ids, all rows read one learned vector."""
    mode = "mean" if schema.lists else "sum"
    return HashedEmbeddingCollection(memory, schema.id_tables or [""], dim, scheme=scheme, mode=mode)


class ClickModel(Model):
    def __init__(self, schema: Schema, architecture: Architecture, seed: int = 0) -> None:
        super().__init__(schema)
        self.architecture = architecture
        self.numbers = NumberTransform(len(schema.number_inputs))
        memory, scheme = Memory(numel=architecture.memory_numel), Robe(architecture.chunk, seed=seed)
        self.embeddings = collection_for(schema, memory, architecture.dim, scheme)
        self.network = _NETWORKS[architecture.network](
            2 * len(schema.number_inputs),
            len(self.embeddings.features),
            architecture.dim,
            **architecture.sizes,
        )

    def grow(self, architecture: Architecture) -> None:
        """To a memory that is a whole multiple of this one, with every id's vector as it was.

        An id's slot is a fraction of their count, so each slot becomes a run of its copies. Robe's sign is
        that fraction's next bit. So a signed memory becomes an unsigned one, with a run for each sign, which
        needs an even multiple.
        """
        scheme = self.embeddings.scheme
        slots = self.embeddings.memory.weight.detach().view(-1, scheme.chunk)
        if scheme.signed:
            slots = torch.stack([slots, -slots], 1).flatten(0, 1)
        weights = slots.repeat_interleave(architecture.memory_numel // slots.numel(), 0)
        with torch.device("meta"):
            memory = Memory(numel=architecture.memory_numel)
        memory.load_state_dict({"weight": weights.flatten()}, assign=True)
        admission = self.embeddings.admission
        self.embeddings = collection_for(self.schema, memory, architecture.dim, replace(scheme, signed=False))
        self.embeddings.admission = admission
        self.architecture = architecture

    @torch.no_grad()
    def are_unknown(self, ids: Tensor, features: Tensor) -> Tensor:
        admission = self.embeddings.admission
        assert admission is not None
        tables = list(self.schema.id_tables.values())
        return torch.from_numpy(~admission._admits_each(ids.numpy(), tables, features.numpy()))

    def training_precision(self) -> AbstractContextManager[None]:
        """On a GPU with tensor cores for it, bfloat16 from the vectors on. The weights stay in float32."""
        if self.device.type != "cuda" or torch.cuda.get_device_capability(self.device) < (8, 0):
            return super().training_precision()
        return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)

    @property
    def embedding_bytes(self) -> int:
        admission, architecture = self.embeddings.admission, self.architecture
        memory = stored_bytes(architecture.memory_numel, architecture.precision)
        return memory + (0 if admission is None else admission.nbytes)

    def stored_state(self) -> dict[str, Tensor]:
        state = super().stored_state()
        if self.architecture.precision == "int8":
            state[_MEMORY], state[_EXPONENTS] = to_int8(state[_MEMORY])
        return state

    def load_stored_state(self, stored: dict[str, Tensor]) -> None:
        state = dict(stored)
        if self.architecture.precision == "int8":
            state[_MEMORY] = from_int8(state[_MEMORY], state.pop(_EXPONENTS))
        super().load_stored_state(state)

    def vectors(self, ids: Tensor, bags: Bags | None) -> Tensor:
        """[rows, features, dim]"""
        if bags is None:
            return self.embeddings(ids if ids.shape[1] else ids.new_zeros(len(ids), 1))
        offsets = torch.cat([torch.arange(ids.numel(), device=ids.device), ids.numel() + bags.offsets])
        return self.embeddings(torch.cat([ids.T.flatten(), bags.keys]), offsets)

    def forward(self, numbers: Tensor, ids: Tensor, bags: Bags | None = None) -> Tensor:
        return self.network(self.numbers(numbers), self.vectors(ids, bags))
