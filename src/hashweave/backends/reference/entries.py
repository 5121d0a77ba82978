"""Bags, restated as one entry for each id."""

from typing import NamedTuple

import torch
from torch import Tensor

from hashweave.backends.lookup import Bags, Lookup, batch_size, field_count
from hashweave.backends.reference.addresses import locate
from hashweave.backends.value_checks import check_ids, check_offsets


class Entries(NamedTuple):
    rows: Tensor  # [ids]: the output row, or one past the last for an id that counts in none
    counts: Tensor  # [rows + 1]: the ids that count in each
    addresses: Tensor  # [ids, dim]
    signs: Tensor  # [ids, dim]


def sums_by_row(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """Add each value, or each row of values, to the one of `count` sums that `rows` names.

    `index_add` would become ONNX's ScatterND, in which onnxruntime's threads lose repeated rows.
    """
    places = rows if values.dim() == 1 else rows[:, None].expand_as(values)
    return values.new_zeros(count, *values.shape[1:]).scatter_add(0, places, values)


def bag_of_each(offsets: Tensor, id_count: int) -> Tensor:
    """Return the index of the last offset that is at or before each id."""
    starts = offsets.long().clamp(0, id_count)
    return sums_by_row(torch.ones_like(starts), starts, id_count + 1).cumsum(0)[:-1] - 1


def _output_rows(bags: Bags, lookup: Lookup, spare_row: int) -> Tensor:
    id_count = bags.ids.numel()
    device = bags.ids.device
    if bags.offsets is None:
        rows = torch.arange(spare_row, device=device)
        return rows[:, None].expand(-1, bags.ids.shape[2]).reshape(-1)
    check_offsets(bags.offsets, id_count)
    bag = bag_of_each(bags.offsets, id_count)
    batch = batch_size(bags, lookup)
    fields = field_count(bags, lookup)
    field_features = (
        torch.arange(fields, device=device) if bags.field_features is None else bags.field_features
    )
    bag_rows = torch.arange(batch, device=device) * lookup.features + field_features[:, None]
    bag_rows = torch.where(field_features[:, None] < 0, spare_row, bag_rows).reshape(-1)
    return torch.cat([bag_rows, bag_rows.new_full((1,), spare_row)])[bag]


def list_entries(bags: Bags, lookup: Lookup, numel: int) -> Entries:
    ids = bags.ids.reshape(-1).long()
    spare_row = batch_size(bags, lookup) * lookup.features
    rows = _output_rows(bags, lookup, spare_row)
    if lookup.rows is not None:
        counted = torch.where(rows < spare_row, ids, lookup.first_id)
        check_ids(counted, lookup.rows, lookup.first_id)
        if torch.compiler.is_exporting():  # ONNX drops the check, but refuses an index that is out of range
            is_outside = (counted < lookup.first_id) | (counted >= lookup.first_id + lookup.rows)
            ids = ids + ids.new_zeros(1).index_select(0, is_outside.long())
    if lookup.padding_idx is not None:
        rows = torch.where(ids == lookup.padding_idx, spare_row, rows)
    counts = sums_by_row(torch.ones_like(rows), rows, spare_row + 1)
    features = rows % lookup.features
    if bags.offsets is None:  # a graph then holds each feature's constants, and need not look them up
        features = (
            torch.arange(lookup.features, device=ids.device)[:, None].expand(bags.ids.shape[1:]).flatten()
        )
        ids = ids.view(bags.ids.shape[0], features.shape[0])
    addresses, signs = locate(ids, features, bags.constants, lookup, numel)
    return Entries(rows, counts, addresses.flatten(0, -2), signs.flatten(0, -2))


def entry_gradients(grad: Tensor, entries: Entries, dtype: torch.dtype) -> Tensor:
    """[ids, dim]: the row of `grad` that each id went into, or zeros."""
    return torch.nn.functional.pad(grad.flatten(0, 1).to(dtype), (0, 0, 0, 1))[entries.rows]
