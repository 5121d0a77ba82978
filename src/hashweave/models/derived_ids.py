"""Ids that a model makes of a row's own values: crosses of two columns of ids, and bins of numbers."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hashweave.data.batch import Batch
from hashweave.data.schema import Schema
from hashweave.schemes.hashing import GOLDEN, as_int64


def crossed(first: Tensor, second: Tensor) -> Tensor:
    return first * as_int64(GOLDEN) ^ second


def binned(numbers: Tensor, edges: Tensor) -> Tensor:
    """Count the edges [columns, width] below each number [rows, columns]. A missing one gets -1."""
    return (numbers[..., None] > edges).long().sum(-1) - numbers.isnan().long()


class DerivedIds(torch.nn.Module):
    """Appends them to a row's single ids. `tables` names the table of every feature, the lists last."""

    pairs: Tensor
    columns: Tensor
    edges: Tensor

    def __init__(
        self, schema: Schema, crosses: Sequence[Sequence[str]], bins: Mapping[str, Sequence[float]]
    ) -> None:
        super().__init__()
        tables = schema.id_tables
        # No column's name holds a NUL.
        derived = [
            *("\0".join(tables[name] for name in pair) for pair in crosses),
            *(f"{name}\0" for name in bins),
        ]
        self.tables = {name: tables[name] for name in schema.id_inputs}
        self.tables |= {name: name for name in derived} | {name: tables[name] for name in schema.lists}
        # Those that a network reads, to which a sequence is one.
        self.pooled = list(dict.fromkeys(schema.sequence_items.get(name, name) for name in self.tables))
        width = max(map(len, bins.values()), default=0)
        edges = [[*each, *[math.inf] * (width - len(each))] for each in bins.values()]
        buffers = {
            "pairs": ([list(map(schema.id_inputs.index, pair)) for pair in crosses], torch.int64),
            "columns": (list(map(schema.number_inputs.index, bins)), torch.int64),
            "edges": (edges, torch.float64),
        }
        for name, (values, dtype) in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=dtype, device="cpu"), persistent=False)

    def forward(self, numbers: Tensor, ids: Tensor) -> Tensor:
        parts = [ids] if ids.shape[1] else []
        if len(self.pairs):
            parts.append(
                crossed(ids.index_select(1, self.pairs[:, 0]), ids.index_select(1, self.pairs[:, 1]))
            )
        if len(self.columns):
            parts.append(binned(numbers.index_select(1, self.columns), self.edges))
        return torch.cat(parts, 1) if len(self.pairs) or len(self.columns) else ids

    def by_table(self, batch: Batch) -> dict[str, Tensor]:
        """Return all of a batch's ids."""
        columns = batch.id_columns()
        inputs = batch.inputs()
        singles = self.to(inputs.ids.device)(inputs.numbers, inputs.ids).unbind(1)
        parts: dict[str, list[Tensor]] = {}
        for table, ids in zip(self.tables.values(), [*singles, *columns[inputs.ids.shape[1] :]], strict=True):
            parts.setdefault(table, []).append(ids)
        return {table: torch.cat(each) if len(each) > 1 else each[0] for table, each in parts.items()}
