"""One gradient for all the layers that read a memory in one backward.

Autograd would take a whole gradient from each layer and add them up, which costs passes over the memory
for every layer. Instead the layers add into one buffer, and depend on a node that hands it on after them.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from hashweave._compat import (
    CAN_DEFER_TO_END_OF_BACKWARD,
    at_end_of_backward,
    autograd_is_compiled,
    backward_id,
    is_traced,
    set_node_priority,
    will_execute,
)
from hashweave.backends.lookup import sum_dtype
from hashweave.ops.modes import PLAIN_TYPES
from hashweave.ops.prepare import reshaped

_RUNS_WHEN_READY = 2**64 - 2  # a node's priority, just below that of a parameter's own


def token_gradient(shared: "SharedGradient | None") -> Tensor | None:
    """Return the token's gradient: None, or a tensor for compiled autograd, which adds them up."""
    return torch.empty_like(shared.token) if shared is not None and autograd_is_compiled() else None


class _Sum:
    """One backward's gradient. That backward keeps it alive, so a failed one leaves nothing behind."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def __call__(self) -> None:
        pass


class _SharedGradientNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, memory: Tensor, sums: Any) -> Tensor:
        ctx.sums = sums
        ctx.shape = memory.shape
        ctx.dtype = memory.dtype
        ctx.device = memory.device
        ctx.set_materialize_grads(False)
        return memory.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Tensor | None, None]:
        if autograd_is_compiled():
            return torch.zeros(ctx.shape, dtype=ctx.dtype, device=ctx.device), None
        total = ctx.sums.pop(backward_id(), None)
        # With no other reference to it, autograd need not copy it.
        return None if total is None else vars(total).pop("values").to(ctx.dtype), None


class SharedGradient:
    """A layer's Function takes `token` as an input, and keeps this object for its backward."""

    def __init__(self, memory: Tensor) -> None:
        self._sums: weakref.WeakValueDictionary[int, _Sum] = weakref.WeakValueDictionary()  # by backward
        self._shape = memory.shape
        self._dtype = sum_dtype(memory.dtype)
        self.token = _SharedGradientNode.apply(memory, self._sums)
        # By age it would run last, after FSDP has collected the gradients of its block.
        set_node_priority(self.token.grad_fn, _RUNS_WHEN_READY)

    def add(self, first: Callable[[torch.dtype], Tensor], later: Callable[[Tensor], None]) -> None:
        """The first layer makes its flat gradient in the dtype given. The later ones add theirs to that."""
        if not will_execute(self.token.grad_fn):
            return  # this backward is for other inputs
        task = backward_id()
        total = self._sums.get(task)
        if total is not None:
            later(total.values.view(-1))
            return
        total = _Sum(reshaped(first(self._dtype), *self._shape))
        self._sums[task] = total
        at_end_of_backward(total)  # makes the backward its owner


# Like autograd's own node for a parameter, each lives for as long as some graph leads to it.
_in_use: weakref.WeakValueDictionary[tuple[Any, ...], SharedGradient] = weakref.WeakValueDictionary()
_adding = threading.Lock()


def shared_gradient(memory: Tensor) -> SharedGradient | None:
    if (
        not CAN_DEFER_TO_END_OF_BACKWARD
        or is_traced()
        or memory.is_meta
        or not (memory.requires_grad and torch.is_grad_enabled())
        or type(memory) not in PLAIN_TYPES
    ):
        return None
    edge = get_gradient_edge(memory)
    stream = torch.cuda.current_stream(memory.device) if memory.is_cuda else None
    key = (edge.node, edge.output_nr, memory.shape, stream)
    shared = _in_use.get(key)
    if shared is None:
        # If two threads each put one in, a forward would use both, and its sum would round another way.
        with _adding:
            shared = _in_use.setdefault(key, SharedGradient(memory))
    return shared
