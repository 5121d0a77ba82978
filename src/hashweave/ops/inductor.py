"""Keeps Inductor from holding every layer's gradient of a memory at once.

It fuses the additions of those gradients into one kernel at the backward's end. This pass turns each into an
operator that it cannot look into, so that the sum is taken as the gradients arrive.
"""

import functools
from typing import Any

import torch
from torch import fx

from hashweave._compat import UNSAFE_VIEW, add_inductor_rewrite, is_inductor_loaded
from hashweave.backends import warn_once
from hashweave.ops.define import register

_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, _aten.reshape.default, UNSAFE_VIEW)

add_gradients = register(
    "add_gradients",
    "Tensor first, Tensor second",
    "Tensor",
    lambda first, second: (first + second).contiguous(),
    lambda first, second: first.new_empty(first.shape),
)


def _is_memory_gradient(node: Any) -> bool:
    while node.target in _RESHAPES:
        node = node.args[0]
    ours = torch.ops.hashweave
    return node.target in (ours.scatter.default, ours.fold.default, ours.fold_product.default)


def _adds_a_memory_gradient(match: Any) -> bool:
    node = match.output_node()
    if node.kwargs or not all(isinstance(term, fx.Node) for term in node.args):
        return False
    terms = [term.meta.get("val") for term in (node, *node.args)]
    if not all(isinstance(term, torch.Tensor) and term.is_contiguous() for term in terms):
        return False
    return len({(str(term.shape), term.dtype) for term in terms}) == 1 and any(
        map(_is_memory_gradient, node.args)
    )


def _make_opaque(match: Any, *terms: Any) -> None:
    match.output_node().target = add_gradients


@functools.cache
def _register_pass() -> None:
    if not add_inductor_rewrite(_aten.add.Tensor, _adds_a_memory_gradient, _make_opaque):
        warn_once("with this torch, each compiled hashed layer may hold a gradient of its memory")


def fake_memory_gradient(like: torch.Tensor, numel: int, dtype: torch.dtype) -> torch.Tensor:
    """Return a fake gradient of a memory, and register the pass if Inductor is compiling."""
    if is_inductor_loaded():
        _register_pass()
    return like.new_empty(numel, dtype=dtype)
