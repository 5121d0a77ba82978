"""IndexLinear's max-normalisation.

A later call may raise the limits before activation checkpointing runs an earlier one again. So a checkpointed
call leaves its limits with the checkpoints around it, and its recomputation finds them by its input.
"""

import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hashweave._compat import (
    enclosing_checkpoints,
    is_recomputing,
    may_be_checkpointed,
    never_compiled,
    recomputed_checkpoint,
)
from hashweave.backends.lookup import Bags, Lookup, sum_dtype, table_lookup
from hashweave.backends.value_checks import check_offsets
from hashweave.ops.checks import check_lookup
from hashweave.ops.define import register
from hashweave.ops.lookup import look_up
from hashweave.ops.prepare import single_ids


class _Call(NamedTuple):
    layer: int  # tells layers apart, or 0 in a compiled graph
    rows: Tensor
    values: Tensor
    limits: Tensor


# By checkpoint: torch's frame, or the context of a reentrant one. Either lives as long as its graph.
_calls: weakref.WeakKeyDictionary[Any, list[_Call]] = weakref.WeakKeyDictionary()


class _CallState(types.ModuleType):
    """torch.compile guards on a Python module's attribute, and so keeps one graph for each of its values."""

    @property
    def may_be_checkpointed(self) -> bool:
        return may_be_checkpointed()


_call_state = _CallState(f"{__name__}.call_state")


def _narrowed(calls: list[_Call], test: Callable[[_Call], bool]) -> list[_Call]:
    return [call for call in calls if test(call)] or calls


def _earlier_limits(layer: int, rows: Tensor, values: Tensor) -> Tensor | None:
    def has_these_rows(call: _Call) -> bool:
        return call.rows.device == rows.device and call.rows.equal(rows)

    checkpoint = recomputed_checkpoint()
    everywhere = list(_calls.items())
    calls = [call for owner, some in everywhere if owner is checkpoint for call in some]
    # A checkpoint inside one that is being recomputed is new, and has no calls.
    calls = calls or [call for _, some in everywhere for call in some]
    calls = _narrowed(list(filter(has_these_rows, calls)), lambda call: call.layer == layer)
    if len(calls) > 1:
        calls = _narrowed(calls, lambda call: torch.allclose(call.values, values, 0, 0, equal_nan=True))
    if not all(call.limits.equal(calls[0].limits) for call in calls[1:]):
        raise RuntimeError(
            "IndexLinear(normalize=True) had one input twice under activation checkpointing, with other "
            "limits each time, so it cannot tell which call is recomputed. Give each call its own checkpoint"
        )
    return calls[0].limits if calls else None


def _pinned(limits: Tensor, rows: Tensor, values: Tensor, layer: int) -> Tensor:
    """Return the present limits, or in a recomputation those that its forward had."""
    values = values.detach()
    if not is_recomputing():
        call = _Call(layer, rows.clone(), values.clone(), limits.clone())  # a compiled graph reuses buffers
        for checkpoint in enclosing_checkpoints():
            _calls.setdefault(checkpoint, []).append(call)
        return limits.clone()
    earlier = _earlier_limits(layer, rows, values)
    if earlier is None and layer:
        raise RuntimeError(
            "IndexLinear(normalize=True) runs in a backward, but on keys that no checkpointed forward had, "
            "so it cannot know their limits"
        )
    return (limits if earlier is None else earlier).clone()


_pin_eagerly = never_compiled(_pinned)
_pin = register(
    "pin_limits",
    "Tensor limits, Tensor rows, Tensor values, int layer",
    "Tensor",
    _pin_eagerly,
    lambda limits, *_: torch.empty_like(limits),
)


def normalized_values(
    shift: Tensor, max_abs: Tensor, training: bool, bags: Bags, lookup: Lookup, layer: object
) -> Tensor:
    """`clamp(value / max_abs[key], -1, 1) + shift[key]`. Bad input is refused before `max_abs` changes."""
    assert bags.offsets is not None and bags.weights is not None
    dtype = sum_dtype(shift.dtype)
    lookup = table_lookup(len(shift), 1, sparse=lookup.sparse, first_id=lookup.first_id)
    check_lookup(shift, bags, lookup)
    if training and shift.is_cpu:  # on a GPU, the assert ends the process
        check_offsets(bags.offsets, bags.ids.shape[0])
    shifts = look_up(shift, single_ids(bags.ids, None), lookup, dtype).view(-1)
    rows = (bags.ids.long() - lookup.first_id).clamp(0, len(shift) - 1)
    values = bags.weights.to(dtype)
    if training:
        # One infinite value would otherwise silence its key for good.
        sizes = values.detach().abs().nan_to_num(0, 0)
        max_abs.scatter_reduce_(0, rows, sizes.to(max_abs.dtype), "amax")
    limits = max_abs[rows].to(dtype)
    if not torch.compiler.is_compiling():
        if may_be_checkpointed():
            limits = _pin_eagerly(limits, rows, values, id(layer))
    elif _call_state.may_be_checkpointed:
        limits = _pin(limits, rows, values.detach(), 0)
    unseen = limits == 0
    return torch.where(unseen, 0, (values / limits.masked_fill(unseen, 1)).clamp(-1, 1)) + shifts
