"""A network whose ids find their vectors by learned codes."""

import copy
import dataclasses
from typing import Self

import torch
from torch import Tensor

from hashweave.backends.reference.addresses import locate, retrieved_key
from hashweave.data.splits import DatasetStats
from hashweave.errors import InputError, setting
from hashweave.models.base import Model
from hashweave.models.neural import NeuralModel, memory_of
from hashweave.models.precision import INT8_WEIGHT_BYTES, stored_bytes
from hashweave.models.table import TableModel, TableRows, table_names
from hashweave.quantization.ids import KeptIds, smallest_table
from hashweave.schemes.codes import PER_FEATURE, UNKNOWN_KEY, Codes

_IDS_AT_ONCE = 2**14


class CodedModel(NeuralModel):
    """Codes cannot name their ids, so training further needs `training_state`, which lists them."""

    @classmethod
    def of(cls, table: TableModel, scheme: Codes, codebooks: Tensor, kept: list[KeptIds]) -> Self:
        """Return the table model with codes for its rows."""
        architecture = dataclasses.replace(
            table.architecture, memory_numel=len(codebooks), precision="int8", scheme="codes"
        )
        with torch.device("meta"):
            model = cls(table.schema, architecture, table.outputs)
        model.embeddings = model.collection(memory_of(codebooks), scheme, sparse=False)
        model.numbers = copy.deepcopy(table.numbers)
        model.network = copy.deepcopy(table.network)
        ids, _, frequencies = zip(*kept, strict=True)
        model.training_state = {
            "counts": torch.tensor(list(map(len, ids))),
            "ids": torch.cat(ids).cpu(),
            "frequencies": torch.cat(frequencies).cpu().bfloat16(),
        }
        model.load_stored_state(model.stored_state())  # which rounds the codebooks
        return model

    def _addresses(self, ids: Tensor, features: Tensor) -> Tensor:
        """Return [ids, stages, dim], on the CPU."""
        layer = self.embeddings
        numel = self.architecture.memory_numel
        addresses = locate(ids, features, layer._host_constants, layer._lookup, numel)[0]
        return addresses.unflatten(1, (-1, self.architecture.dim))

    def are_unknown(self, ids: Tensor, features: Tensor) -> Tensor:
        constants = self.embeddings._host_constants
        return retrieved_key(ids, features, constants) == constants[PER_FEATURE * features + UNKNOWN_KEY]

    def _decoded(self, name: str, ids: Tensor, frequencies: Tensor) -> TableRows:
        weight = self.embedding_weight.detach().cpu()
        feature = torch.tensor(list(self.schema.id_tables.values()).index(name))
        vectors = [weight[self._addresses(part, feature)].sum(1) for part in ids.split(_IDS_AT_ONCE)]
        default = self.embeddings.scheme.codebooks(weight, name)[:, 0, -1].sum(0)
        return TableRows(ids, torch.cat(vectors), frequencies.float(), default)

    def extend(self, budget: int, stats: DatasetStats, seed: int) -> Model:
        needed = 1 + len(table_names(stats.schema)) * smallest_table(self.architecture.dim, INT8_WEIGHT_BYTES)
        if budget < needed:
            raise InputError(
                f"the codes of so many columns need a {setting('budget')} of {needed} bytes or more"
            )
        counts = self.training_state["counts"].tolist()
        parts = (self.training_state[name].split(counts) for name in ("ids", "frequencies"))
        tables = {
            name: self._decoded(name, ids, frequencies)
            for name, ids, frequencies in zip(table_names(self.schema), *parts, strict=True)
        }
        return TableModel.continuing(self, tables, budget, stats, seed)

    @property
    def embedding_bytes(self) -> int:
        return self.embeddings.scheme.nbytes + stored_bytes(self.architecture.memory_numel, "int8")
