"""A model's forward on padded lists, so that no shape depends on a value. Export and the tape trace it."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hashweave.backends.reference.entries import sums_by_row
from hashweave.data.batch import Bags
from hashweave.data.convert import LARGEST
from hashweave.data.rows import Rows, entry_dtype
from hashweave.data.schema import Schema
from hashweave.data.values.ids import BLANK_ID
from hashweave.models.base import Model
from hashweave.models.numbers import NumberTransform
from hashweave.tasks import row_task_for


def input_names(schema: Schema) -> list[str]:
    """Return the inputs that the schema has columns for, in their order."""
    if schema.sparse:
        return ["keys", "values"]
    columns = {"numbers": schema.number_inputs, "ids": schema.id_inputs}
    return [name for name in columns if columns[name]] + ["lists", "lengths"] * bool(schema.lists)


def padded_inputs(rows: Rows, schema: Schema, width: int | None = None) -> dict[str, np.ndarray]:
    """Return the rows as those inputs. Lists are padded to `width`, or else to the longest."""
    inputs = {name: rows.records[name] for name in ("numbers", "ids")}
    if schema.lists or schema.sparse:
        lengths = rows.records["lengths"].astype(np.int64)
        is_filled = np.arange(width or lengths.max(initial=1)) < lengths[..., None]
        padded = np.zeros(is_filled.shape, rows.entries.dtype)
        padded[is_filled] = rows.entries
        if schema.sparse:
            inputs |= {"keys": padded["key"][:, 0], "values": padded["value"][:, 0]}
        else:
            inputs |= {"lists": padded["key"], "lengths": lengths}
    return {name: inputs[name].copy() for name in input_names(schema)}


def random_rows(model: Model, count: int, width: int) -> Rows:
    """Draw rows on which to compare a trace with its model. The first has lists of `width` items."""
    schema = model.schema
    generator = np.random.default_rng(count)
    records = Rows.blank(schema, count).records
    records["ids"] = generator.integers(-(2**63), 2**63, records["ids"].shape)
    for span in map(schema.sequence_span, schema.sequences):
        records["ids"][::2, span][:, width:] = BLANK_ID
    deviations = generator.normal(size=records["numbers"].shape)
    numbers = next(module for module in model.modules() if isinstance(module, NumberTransform))
    logs = (numbers.mean.numpy() + deviations * numbers.std.numpy()).clip(-80, 80)
    records["numbers"] = np.where(deviations < -1, np.nan, np.sign(logs) * np.expm1(np.abs(logs)))
    records["lengths"] = width - np.arange(count)[:, None] % (width + 1)
    entries = np.zeros(records["lengths"].sum(), entry_dtype(schema))
    entries["key"] = generator.integers(-(2**63), 2**63, len(entries))
    if schema.sparse:
        entries["key"][::2] %= model.architecture.slots
        entries["value"] = generator.normal(size=len(entries))
    return Rows(records, entries)


def _bags_of_lists(lists: Tensor, lengths: Tensor) -> Bags:
    """Close up the items of [rows, columns, width]. The room that the padding took comes after them all."""
    keys = lists.transpose(0, 1).flatten()
    lengths = lengths.T.flatten().clamp(0, lists.shape[2])
    ends = lengths.cumsum(0)
    steps = torch.arange(lists.shape[2])
    places = torch.where(steps < lengths[:, None], (ends - lengths)[:, None] + steps, keys.shape[0])
    return Bags(
        sums_by_row(keys, places.flatten(), keys.shape[0] + 1)[:-1], None, functional.pad(ends, (1, 0))
    )


def _bags_of_pairs(keys: Tensor, values: Tensor) -> Bags:
    values = torch.where(values.abs() > 0, values, 0).clamp(-LARGEST, LARGEST)
    return Bags(keys.flatten(), values.flatten(), torch.arange(keys.shape[0] + 1) * keys.shape[1])


class PaddedModel(torch.nn.Module):
    """Takes `padded_inputs` in their order, and gives predictions."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.task = row_task_for(model.schema)

    def logits(self, *tensors: Tensor) -> Tensor:
        inputs = dict(zip(input_names(self.model.schema), tensors, strict=True))
        count = tensors[0].shape[0]
        numbers = torch.zeros(count, 0, dtype=torch.float64)
        if "numbers" in inputs:
            numbers = inputs["numbers"].clamp(-LARGEST, LARGEST)
        bags = None
        if "lists" in inputs:
            bags = _bags_of_lists(inputs["lists"], inputs["lengths"])
        if "keys" in inputs:
            bags = _bags_of_pairs(inputs["keys"], inputs["values"])
        return self.model(numbers, inputs.get("ids", torch.zeros(count, 0, dtype=torch.int64)), bags)

    def forward(self, *tensors: Tensor) -> Tensor:
        predictions = self.task.link(self.logits(*tensors))
        return predictions if self.model.schema.loss else predictions.float()
