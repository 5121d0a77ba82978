"""The operator behind `max_norm`."""

import torch
from torch import Tensor

from hashweave import backends
from hashweave.backends import reference
from hashweave.backends.lookup import Bags, Lookup
from hashweave.ops.checks import check_lookup
from hashweave.ops.define import define

renormalize = define(
    "renormalize", "Tensor(a!) table, float max_norm, float norm_type", "()", lambda *arguments: None
)


def limit_norms(table: Tensor, max_norm: float, norm_type: float, bags: Bags, lookup: Lookup) -> None:
    """Shortens, in place, the rows that the bags read."""
    if not (max_norm >= 0 and norm_type > 0):
        raise ValueError(f"max_norm must be at least 0 and norm_type above 0, not {max_norm} and {norm_type}")
    arguments = (table.detach(), float(max_norm), float(norm_type))
    if backends.uses_reference():
        check_lookup(table, bags, lookup)
        reference.renormalize(*arguments, bags, lookup)
        return
    renormalize(*arguments, *bags._replace(weights=None), *lookup)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(table)
