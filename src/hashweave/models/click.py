"""A whole click model: raw numbers and ids in, a logit out."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hashweave.data.schema import Schema
from hashweave.errors import InputError
from hashweave.memory import Memory
from hashweave.models.networks import DcnV2, Dlrm
from hashweave.models.numbers import NumberTransform
from hashweave.nn import HashedEmbeddingCollection
from hashweave.schemes import Robe

_NETWORKS = {"dcn": DcnV2, "dlrm": Dlrm}
_SIZES: dict[str, dict[str, Any]] = {
    "dcn": {"layers": 2, "rank": 64, "deep": [256, 128]},
    "dlrm": {"bottom": [64], "top": [256, 128]},
}
_DIM, _CHUNK = 16, 4


@dataclass(frozen=True)
class Architecture:
    """All that rebuilding a saved model needs. No field has a default, since defaults may change."""

    network: str
    sizes: dict[str, Any]
    dim: int
    chunk: int
    memory_numel: int


def architecture_for(network: str, budget: int) -> Architecture:
    chunk_bytes = _CHUNK * torch.float32.itemsize
    if budget < chunk_bytes:
        raise InputError(f"a budget of {budget} bytes is less than one chunk of {chunk_bytes} bytes")
    return Architecture(network, _SIZES[network], _DIM, _CHUNK, budget // chunk_bytes * _CHUNK)


class ClickModel(torch.nn.Module):
    def __init__(self, schema: Schema, architecture: Architecture, seed: int = 0) -> None:
        super().__init__()
        self.schema, self.architecture = schema, architecture
        self.numbers = NumberTransform(len(schema.numeric))
        memory, scheme = Memory(numel=architecture.memory_numel), Robe(architecture.chunk, seed=seed)
        self.embeddings = HashedEmbeddingCollection(
            memory, schema.categorical, architecture.dim, scheme=scheme
        )
        self.network = _NETWORKS[architecture.network](
            2 * len(schema.numeric), len(schema.categorical), architecture.dim, **architecture.sizes
        )

    @property
    def device(self) -> torch.device:
        return self.embeddings.memory.weight.device

    @property
    def embedding_bytes(self) -> int:
        return self.embeddings.memory.weight.nbytes

    @property
    def model_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.state_dict().values())

    def forward(self, numbers: Tensor, ids: Tensor) -> Tensor:
        return self.network(self.numbers(numbers), self.embeddings(ids))
