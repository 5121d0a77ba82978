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
    """Return the lookup with each row of a chunk taken as a chunk. Its codes differ from the scheme's."""
    return lookup if lookup.chunk == lookup.align == width else lookup._replace(chunk=width, align=width)


def row_visits(part: Contribution, width: int) -> int:
    """How many rows the ids touch, with repeats."""
    return part.bags.ids.numel() * -(-part.lookup.dim // width)


def are_untouched(values: Tensor) -> Tensor:
    """[rows]: whether each is all -0.0."""
    return ((values == 0) & values.signbit()).all(1)


def row_indices(gradient: RowGradient) -> Tensor:
    """[capacity]: the row to which each of the values belongs, or SPARE."""
    values, indices, length = gradient
    if indices is not None and length is None:
        return indices
    places = torch.arange(len(values), device=values.device)
    if indices is not None:
        assert length is not None
        return torch.where(places < length, indices, SPARE)
    return torch.where(are_untouched(values), SPARE, places)


def as_contribution(values: Tensor, indices: Tensor) -> Contribution:
    """Restate rows, which may repeat or be SPARE, as a plain table's gradient. None is checked."""
    bags = Bags(indices[:, None, None], None, None, None, None)
    return Contribution(values[:, None], None, bags, table_lookup(None, values.shape[1], padding_idx=SPARE))


def may_touch_nothing(lookup: Lookup) -> bool:
    """Whether a call can have ids and yet read none: all may be padding, or lie past the last offset."""
    return lookup.padding_idx is not None or lookup.include_last_offset


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def has_only_spares(indices: Tensor) -> bool:
    """Return whether no row is touched. The host waits for this, so a CUDA graph always gets False."""
    return not is_capturing(indices) and not (indices >= 0).any()


def without_spares(indices: Tensor) -> Tensor:
    """Point each spare index at a touched row, so that a COO gradient names no other row.

    Only in a CUDA graph can there be no such row. They then name row 0, and their values of -0.0 tell
    hashweave's optimizers to pass over them.
    """
    return torch.where(indices < 0, indices.max().clamp(min=0), indices) if len(indices) else indices
