"""IndexLinear's max-normalisation."""

import torch
from torch import Tensor

from hashweave.backends.lookup import Bags, Lookup, sum_dtype, table_lookup
from hashweave.backends.value_checks import check_offsets
from hashweave.ops.checks import check_lookup
from hashweave.ops.lookup import look_up
from hashweave.ops.prepare import single_ids


def normalized_values(shift: Tensor, max_abs: Tensor, training: bool, bags: Bags, lookup: Lookup) -> Tensor:
    """`clamp(value / max_abs[key], -1, 1) + shift[key]`. Bad input is refused before `max_abs` changes."""
    assert bags.offsets is not None and bags.weights is not None
    dtype = sum_dtype(shift.dtype)
    lookup = table_lookup(len(shift), 1, sparse=lookup.sparse, first_id=lookup.first_id)
    check_lookup(shift, bags, lookup)
    if training and shift.is_cpu:  # on a GPU, the assert ends the process
        check_offsets(bags.offsets, bags.ids.shape[0])
    shifts = look_up(shift, single_ids(bags.ids, None), lookup, dtype).view(-1)
    rows, values = (bags.ids.long() - lookup.first_id).clamp(0, len(shift) - 1), bags.weights.to(dtype)
    if training:
        # One infinite value would otherwise silence its key for good.
        sizes = values.detach().abs().nan_to_num(0, 0)
        max_abs.scatter_reduce_(0, rows, sizes.to(max_abs.dtype), "amax")
    limits = max_abs[rows].to(dtype)
    unseen = limits == 0
    return torch.where(unseen, 0, (values / limits.masked_fill(unseen, 1)).clamp(-1, 1)) + shifts
