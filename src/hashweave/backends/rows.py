"""A gradient as the rows of a parameter that a batch touched.

A *row* is `width` neighbouring elements of the flat parameter. The width divides every lookup's chunk and
align, so each chunk covers whole rows. With one chunk and the default align, a row is simply a slot.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hashweave.backends.lookup import Bags, Lookup, table_lookup

SPARE = -1  # in place of a row's number


class Contribution(NamedTuple):
    """What one lookup adds to a gradient, not yet scattered."""

    grad: Tensor
    winners: Tensor | None
    bags: Bags
    lookup: Lookup


class RowGradient(NamedTuple):
    """Each touched row once, with its summed gradient.

    Counting the rows would make the host wait for a GPU, so there a gradient has one of three forms:

    - With `length`, the first `length` indices and values are defined, and the rest are not.
    - Without it, any index may be SPARE. Its values are then undefined.
    - Without `indices`, `values` has every row, and one that was not touched is all -0.0. A sum that starts
      at -0.0 loses that sign to whatever is added, even to +0.0, so no flags are needed.
    """

    values: Tensor  # [capacity, width]
    indices: Tensor | None  # [capacity], int64
    length: Tensor | None = None  # one int64


def no_rows(width: int, dtype: torch.dtype, device: torch.device) -> RowGradient:
    indices = torch.empty(0, dtype=torch.int64, device=device)
    return RowGradient(indices.new_empty((0, width), dtype=dtype), indices)


def widest_row(lookup: Lookup) -> int:
    return math.gcd(lookup.chunk, lookup.align)


def in_rows(lookup: Lookup, width: int) -> Lookup:
    """The lookup with each row of a chunk taken as a chunk. Its codes are no longer the scheme's own."""
    return lookup if lookup.chunk == lookup.align == width else lookup._replace(chunk=width, align=width)


def row_visits(part: Contribution, width: int) -> int:
    """How many rows the ids touch, with repeats."""
    return part.bags.ids.numel() * -(-part.lookup.dim // width)


def row_indices(gradient: RowGradient) -> Tensor:
    """[capacity]: the row to which each of the values belongs, or SPARE."""
    values, indices, length = gradient
    if indices is not None and length is None:
        return indices
    places = torch.arange(len(values), device=values.device)
    if indices is not None:
        assert length is not None
        return torch.where(places < length, indices, SPARE)
    return torch.where(((values == 0) & values.signbit()).all(1), SPARE, places)


def as_contribution(values: Tensor, indices: Tensor) -> Contribution:
    """Rows, which may repeat or be SPARE, as the gradient of a lookup in a plain table. None is checked."""
    bags = Bags(indices[:, None, None], None, None, None, None)
    return Contribution(values[:, None], None, bags, table_lookup(None, values.shape[1], padding_idx=SPARE))


def unread_row(lookup: Lookup) -> int:
    """The row for a COO gradient's zeros to name if the batch touched none: the padding's, if it has one."""
    return (lookup.padding_idx or 0) if lookup.scheme == "table" else 0


def without_spares(indices: Tensor, last_resort: int) -> Tensor:
    """For a COO gradient. Spares name a row that was touched, so that an optimizer moves no other."""
    if not len(indices):
        return indices
    touched = indices.max()
    return torch.where(indices < 0, torch.where(touched < 0, last_resort, touched), indices)
