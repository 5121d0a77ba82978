"""A model as one graph of plain operators, on the reference backend's hash. Lists are padded, not ragged."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hashweave.backends.reference.addresses import locate
from hashweave.data.convert import LARGEST
from hashweave.data.history_splits import SEQUENCE_LENGTH
from hashweave.data.rows import Rows
from hashweave.data.schema import Schema
from hashweave.models.base import Model
from hashweave.models.linear import LinearModel
from hashweave.models.neural import NeuralModel
from hashweave.models.precision import BLOCK, from_int8, powers_of_two, to_int8
from hashweave.models.retrieval.towers import TwoTowers
from hashweave.tasks import row_task_for


def graph_inputs(rows: Rows, schema: Schema) -> dict[str, np.ndarray]:
    """Those that the schema has columns for, in the graph's order."""
    lengths = rows.records["lengths"].astype(np.int64)
    is_filled = np.arange(lengths.max(initial=1)) < lengths[..., None]
    padded = np.zeros(is_filled.shape, rows.entries.dtype)
    padded[is_filled] = rows.entries
    if schema.sparse:
        inputs = {"keys": padded["key"][:, 0], "values": padded["value"][:, 0]}
    else:
        inputs = {name: rows.records[name] for name in ("numbers", "ids")}
        inputs |= {"lists": padded["key"], "lengths": lengths}
    return {name: array.copy() for name, array in inputs.items() if array.shape[1]}


def _holder(model: Any) -> Any:
    return model.keys if isinstance(model, LinearModel) else model.embeddings.memory


def is_saved_in_int8(model: Model) -> bool:
    return getattr(model.architecture, "precision", None) == "int8"


def round_to_int8(model: Model) -> None:
    """Gives a model the values that its int8 graph has."""
    for member, _ in model.members:
        weight = member.embedding_weight.detach()
        weight.copy_(from_int8(*to_int8(weight.flatten())).view_as(weight))


class _Weights(torch.nn.Module):
    """Only those that are read are widened, so that int8 also saves the server's memory."""

    stored: Tensor
    exponents: Tensor | None

    def __init__(self, weights: Tensor, int8: bool) -> None:
        super().__init__()
        flat = weights.detach().flatten()
        stored, exponents = to_int8(flat) if int8 else (flat, None)
        self.register_buffer("stored", stored.clone())
        self.register_buffer("exponents", exponents)

    def forward(self, addresses: Tensor) -> Tensor:
        flat = addresses.flatten()
        values = self.stored.index_select(0, flat)
        if self.exponents is not None:
            values = values.float() * powers_of_two(self.exponents.index_select(0, flat // BLOCK))
        return values.view(addresses.shape)


def _shares(lists: Tensor, lengths: Tensor, power: float) -> Tensor:
    """[rows, lists, width]: each item's weight in its list, and 0 for the padding."""
    is_filled = (torch.arange(lists.shape[2]) < lengths[..., None]).float()
    return is_filled / is_filled.sum(2, keepdim=True).clamp(min=1) ** power


class _Logits(torch.nn.Module):
    """One model's. It takes the model's weights away."""

    constants: Tensor

    def __init__(self, model: Model, int8: bool) -> None:
        super().__init__()
        self.model = model.requires_grad_(False)
        holder = _holder(model)
        # A memory that was saved in 8 bits stays within its budget, and loses nothing by it.
        self.weights = _Weights(holder.weight, int8 or is_saved_in_int8(model))
        if isinstance(model, NeuralModel):
            self.register_buffer("constants", model.embeddings._constants.clone())
        holder.weight = torch.nn.Parameter(torch.zeros(1), requires_grad=False)  # or it would be saved twice

    def _vectors(self, model: NeuralModel, ids: Tensor, features: Tensor) -> Tensor:
        lookup = model.embeddings._lookup
        addresses, signs = locate(ids, features, self.constants, lookup, model.architecture.memory_numel)
        vectors = self.weights(addresses) * signs * lookup.scale
        return vectors if lookup.stages == 1 else vectors.unflatten(-1, (lookup.stages, -1)).sum(-2)

    def _neural_logits(self, model: NeuralModel, inputs: dict[str, Tensor]) -> Tensor:
        ids = model.derived(inputs["numbers"], inputs["ids"])
        features = torch.arange(len(model.embeddings.features))
        if not model.derived.tables:
            ids = ids.new_zeros(ids.shape[0], 1)
        parts = [self._vectors(model, ids, features[: ids.shape[1]])] if ids.shape[1] else []
        if model.schema.lists:
            items = self._vectors(model, inputs["lists"], features[ids.shape[1] :, None])
            parts.append((items * _shares(inputs["lists"], inputs["lengths"], 1)[..., None]).sum(2))
        numbers = inputs["numbers"]
        numbers = model.numbers(numbers) if model.schema.number_inputs else numbers.float()
        return model.network(numbers, model.pooled(torch.cat(parts, 1), ids))

    def _linear_logits(self, model: LinearModel, inputs: dict[str, Tensor]) -> Tensor:
        ids = inputs["ids"]
        tables = torch.arange(len(model.salts))
        pairs = []
        if model.schema.sparse:
            is_present = inputs["values"].abs() > 0
            values = torch.where(is_present, inputs["values"], 0).clamp(-LARGEST, LARGEST)
            slots, values = model.scaled_pairs(inputs["keys"], values)
            pairs.append((slots, values * is_present))
        if model.schema.id_inputs:
            pairs.append((model.slots_of(ids, tables[: ids.shape[1]]), model.id_values(ids)))
        if model.schema.lists:
            slots = model.slots_of(inputs["lists"], tables[ids.shape[1] :, None])
            pairs.append((slots.flatten(1), _shares(inputs["lists"], inputs["lengths"], 0.5).flatten(1)))
        logits = model.bias.expand(ids.shape[0], -1)
        for slots, values in pairs:
            weights = self.weights(slots[..., None] * model.outputs + torch.arange(model.outputs))
            logits = logits + (weights * values[..., None]).sum(1)
        return model.with_numbers(logits, inputs["numbers"])

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        logits_of: Any = self._linear_logits if isinstance(self.model, LinearModel) else self._neural_logits
        return logits_of(self.model, inputs)


class Graph(torch.nn.Module):
    """Takes `graph_inputs` in their order, and gives predictions. It takes the model's weights away."""

    def __init__(self, model: Model, names: list[str], int8: bool) -> None:
        super().__init__()
        self.may_shrink = not (int8 or is_saved_in_int8(model))
        self.members = torch.nn.ModuleList(_Logits(member, int8) for member, _ in model.members)
        self._shares = [share for _, share in model.members]
        self._names = names
        self._task = row_task_for(model.schema)
        self.output_name = self._task.output_name
        self.units = [spread for _, spread in model.schema.scales.values()] or 1  # of the outputs

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs = dict(zip(self._names, tensors, strict=True))
        count = tensors[0].shape[0]
        inputs.setdefault("ids", torch.zeros(count, 0, dtype=torch.int64))
        numbers = inputs.get("numbers")
        inputs["numbers"] = torch.zeros(count, 0) if numbers is None else numbers.clamp(-LARGEST, LARGEST)
        first, *others = (member(inputs) for member in self.members)
        logits = first
        for other, share in zip(others, self._shares[1:], strict=True):
            logits = logits + share * (other - first)
        predictions = self._task.link(logits)
        return predictions if self._task.schema.loss else predictions.float()


class UserTower(torch.nn.Module):
    """Takes padded positions with the latest last, and the lengths. It takes the model's weights away."""

    constants: Tensor
    output_name = "user_vectors"
    units = 1
    may_shrink = False

    def __init__(self, model: TwoTowers) -> None:
        super().__init__()
        self.model = model.requires_grad_(False)
        self.weights = _Weights(model.embedding_weight, False)
        self.register_buffer("constants", model.embeddings._constants.clone())
        model.embeddings.memory.weight = torch.nn.Parameter(torch.zeros(1), requires_grad=False)

    def forward(self, *tensors: Tensor) -> Tensor:
        items, lengths = tensors
        model = self.model
        if model.encoder.is_ordered:
            places = (lengths - SEQUENCE_LENGTH).clamp(min=0)[:, None] + torch.arange(SEQUENCE_LENGTH)
            items = items.gather(1, torch.where(places < lengths[:, None], places, 0))
            lengths = lengths.clamp(max=SEQUENCE_LENGTH)
        items = items.clamp(0, len(model.catalogue) - 1)  # the padding may be anything
        lookup = model.embeddings._lookup
        features = torch.zeros(1, dtype=torch.int64)
        addresses, _ = locate(items, features, self.constants, lookup, model.architecture.memory_numel)
        vectors = self.weights(addresses).unflatten(-1, (lookup.stages, -1)).sum(-2)
        return model.as_query(model.encoder.padded(model.directions(vectors), lengths))
