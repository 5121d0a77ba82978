"""Registers a function that all backends have as an operator of PyTorch."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from hashweave import backends
from hashweave.backends import reference
from hashweave.backends.lookup import Bags, Lookup, forward_lookup
from hashweave.ops.checks import check_counts, check_lookup
from hashweave.ops.eager import never_compiled

# A lookup's operators end with the fields of Bags and of Lookup. torch.compile reserves the name "mode".
_SHARED_ARGUMENTS = (
    "Tensor ids, Tensor? offsets, Tensor? weights, Tensor? field_features, Tensor? constants, "
    "str scheme, int dim, int chunk, int align, bool signed, float scale, int features, str pooling, "
    "int? padding_idx, bool include_last_offset, bool sparse, SymInt? rows, int first_id, "
    "bool reads_padding, bool by_frequency"
)
_BAG_FIELDS = len(Bags._fields)
SHARED_FIELDS = _BAG_FIELDS + len(Lookup._fields)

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
    """Without gradients, this skips a Python wrapper that would have nothing to do."""
    if torch.is_grad_enabled():
        return operator(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def regroup(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """An operator's flat arguments, as a backend takes them: its own, then Bags and Lookup."""
    own, shared = arguments[:-SHARED_FIELDS], arguments[-SHARED_FIELDS:]
    return *own, Bags(*shared[:_BAG_FIELDS]), Lookup(*shared[_BAG_FIELDS:])


@never_compiled
def _run_on(kernels: ModuleType, name: str, grouped: tuple[Any, ...]) -> Any:
    *others, lookup = grouped
    return getattr(kernels, name)(*others, forward_lookup(lookup) if name == "gather" else lookup)


def define(name: str, own_arguments: str, results: str, fake: Callable[..., Any]) -> Any:
    def run(*arguments: Any) -> Any:
        grouped = regroup(arguments)
        if name in ("gather", "renormalize"):  # here, so that an exported program checks its inputs too
            check_lookup(grouped[0], *grouped[-2:])
        check_counts(grouped[-2])
        return _run_on(backends.kernels_for(arguments[0].device.type), name, grouped)

    arguments = f"{own_arguments}, {_SHARED_ARGUMENTS}"
    return register(name, arguments, results, run, lambda *arguments: fake(*regroup(arguments)))


def call(name: str, on_reference: bool, *arguments: Any) -> Any:
    if on_reference:
        return _run_on(reference, name, regroup(arguments))
    return run_below_autograd(getattr(torch.ops.hashweave, name).default, *arguments)
