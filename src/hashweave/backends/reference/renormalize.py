"""`max_norm`: shortens the rows that a batch reads."""

import torch
from torch import Tensor

from hashweave.backends.lookup import NORM_MARGIN, Bags, Lookup, ids_in_bags
from hashweave.backends.value_checks import check_ids, check_offsets


def renormalize(table: Tensor, max_norm: float, norm_type: float, bags: Bags, lookup: Lookup) -> None:
    if bags.offsets is not None:
        check_offsets(bags.offsets, bags.ids.numel())
    ids = bags.ids.reshape(-1)
    in_bags = ids_in_bags(bags, lookup)
    rows = torch.unique(ids if in_bags is None else ids[in_bags]).long()
    check_ids(rows, len(table))
    vectors = table[rows]
    wide = torch.float32 if table.is_mps else torch.float64
    norms = torch.linalg.vector_norm(vectors.to(wide), norm_type, dim=1)
    too_long = norms > max_norm
    factors = max_norm / (norms[too_long] + NORM_MARGIN)
    table[rows[too_long]] = (vectors[too_long] * factors[:, None]).to(table.dtype)
