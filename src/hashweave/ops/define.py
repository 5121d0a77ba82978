"""Registers a function that all backends have as an operator of PyTorch."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from hashweave import backends
from hashweave._compat import below_autograd, is_watched, never_compiled
from hashweave.backends import reference
from hashweave.backends.lookup import Bags, Lookup, forward_lookup
from hashweave.ops.checks import check_counts, check_lookup
from hashweave.ops.modes import are_readable

# A lookup's operators end with the fields of Bags and of Lookup. torch.compile reserves the name "mode".
_SHARED_ARGUMENTS = (
    "Tensor ids, Tensor? offsets, Tensor? weights, Tensor? field_features, Tensor? constants, "
    "str scheme, int dim, int chunk, int align, bool signed, float scale, int features, str pooling, "
    "int? padding_idx, bool include_last_offset, bool sparse, SymInt? rows, int first_id, "
    "bool reads_padding, bool by_frequency, int stages=1, int codebook_numel=0, "
    "int[] group_dims=[], bool[] group_means=[]"
)
_BAG_FIELDS = len(Bags._fields)
_GROUPS_AT = Lookup._fields.index("group_dims")

Route = Literal["reference", "kernels", "operator"]

library = torch.library.Library("hashweave", "FRAGMENT")


def register(
    name: str, arguments: str, results: str, run: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    library.define(f"{name}({arguments}) -> {results}", tags=torch.Tag.pt2_compliant_tag)
    library.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.hashweave, name).default
    torch.library.register_fake(operator, fake, lib=library)
    return operator


def run_below_autograd(operator: Any, *arguments: Any) -> Any:
    """Call an operator. Without gradients, skip its Python autograd wrapper, which would do nothing."""
    if torch.is_grad_enabled():
        return operator(*arguments)
    with below_autograd():
        return operator(*arguments)


def regroup(arguments: tuple[Any, ...], leading: int) -> tuple[Any, ...]:
    """An operator's flat arguments, as a backend takes them: the leading ones, then Bags and Lookup."""
    bags = Bags(*arguments[leading : leading + _BAG_FIELDS])
    settings = arguments[leading + _BAG_FIELDS :]
    return *arguments[:leading], bags, Lookup(*settings[:_GROUPS_AT], *map(tuple, settings[_GROUPS_AT:]))


def route_for(first: Tensor, *others: Tensor | None) -> Route:
    """Choose the kernels if the dispatcher would only pass the call on, which outlasts a small lookup."""
    return "operator" if is_watched() or not are_readable(first, *others) or first.is_meta else "kernels"


def call(name: str, route: Route, leading_args: tuple[Any, ...], bags: Bags, lookup: Lookup) -> Any:
    """Run a backend's function eagerly, below `never_compiled`. Only the operator route is differentiable."""
    if route == "operator":
        return run_below_autograd(getattr(torch.ops.hashweave, name).default, *leading_args, *bags, *lookup)
    if route == "reference":
        kernels = reference
    else:
        if name in ("gather", "renormalize"):  # here, so that an exported program checks its inputs too
            check_lookup(leading_args[0], bags, lookup)
        check_counts(bags)
        kernels = backends.kernels_beside(leading_args[0])
    return getattr(kernels, name)(*leading_args, bags, forward_lookup(lookup) if name == "gather" else lookup)


def define(name: str, leading_schema: str, results: str, fake: Callable[..., Any]) -> Any:
    leading = leading_schema.count(",") + 1

    @never_compiled
    def run(*arguments: Any) -> Any:
        *leading_args, bags, lookup = regroup(arguments, leading)
        results = call(name, "kernels", tuple(leading_args), bags, lookup)
        return with_winners(*results) if name == "gather" else results

    arguments = f"{leading_schema}, {_SHARED_ARGUMENTS}"
    return register(name, arguments, results, run, lambda *arguments: fake(*regroup(arguments, leading)))


def with_winners(output: Tensor, winners: Tensor | None) -> tuple[Tensor, Tensor]:
    """Replace absent winners by an empty tensor, since an operator must return tensors."""
    return output, output.new_empty(0, dtype=torch.int32) if winners is None else winners
