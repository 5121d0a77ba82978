"""Spares the host the checks of a gather that is like an earlier one in all but its tensors' values.

Likeness is judged as torch.compile judges it: by class, dtype, device, shape, strides, `requires_grad`, and
the dispatch keys of the tensors and of the thread.
"""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from hashweave import backends
from hashweave._compat import tensor_guard
from hashweave.backends.lookup import Bags, BoundGather, Lookup, forward_lookup
from hashweave.ops.modes import PLAIN_TYPES

_EARLY_BINDS = (2, 4, 8)
_MISSES_BETWEEN_BINDS = 16
_is_given = functools.partial(operator.is_not, None)


class Repeats:
    """Remembers a checked gather, for later calls with the same settings and sizes."""

    def __init__(self) -> None:
        self._misses = 0
        self._known: tuple[Callable[..., bool], BoundGather] | None = None

    def gather(self, memory: Tensor, bags: Bags) -> Tensor | None:
        """The output, if this call is like the one that was learned."""
        known = self._known
        if known is None or not known[0](memory, *filter(_is_given, bags)):
            return None
        return known[1](memory, bags)

    def learn(self, memory: Tensor, output: Tensor, bags: Bags, lookup: Lookup) -> None:
        """Bind a call that has passed every check.

        It does so only now and then, in case calls do not repeat.
        """
        self._misses += 1
        if self._misses not in _EARLY_BINDS and self._misses % _MISSES_BETWEEN_BINDS:
            return
        bind = getattr(backends.kernels_beside(memory), "bind_gather", None)
        bound = bind and bind(memory, output, bags, forward_lookup(lookup))
        if bound:
            tensors: list[Any] = [memory, *filter(_is_given, bags)]
            guard = tensor_guard(tensors)
            self._known = None if guard is None else (guard, bound)


@functools.lru_cache(maxsize=1024)
def _kept(*key: Hashable) -> Repeats:
    return Repeats()


def repeats_of(
    memory: Tensor, dtype: torch.dtype, bags: Bags, lookup: Lookup, squeezes: bool
) -> Repeats | None:
    """Return the record of such calls, or None for a tensor subclass, whose sizes may be symbols."""
    if type(bags.ids) is not Tensor or type(memory) not in PLAIN_TYPES:
        return None
    return _kept(lookup, dtype, squeezes, memory.numel(), bags.ids.numel(), *map(type, bags))
