"""The flat array of weights that hashed layers share."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hashweave._compat import parameter_of
from hashweave.arguments import check_float_dtype, positive
from hashweave.pages import on_huge_pages
from hashweave.sizes import format_size, parse_size

INITIAL_STD = 0.02
# Far from the small seeds that people choose, so that a default never repeats a later explicit one.
_FIRST_DEFAULT_SEED = 2**32

# Called when a memory is asked for its parameters, which is all that FSDP2 does to one that it ignores.
inspection_hooks: list[Callable[["Memory"], None]] = []


class SeesParameterSwaps:
    """Defines `__setattr__`, without which FSDP2 skips torch's parameter registration hooks."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)


class Memory(SeesParameterSwaps, torch.nn.Module):
    """The one parameter, `weight`, from which any number of hashed layers read their weights.

    Args:
        size: Bytes, as a count or as text such as "16MB". It is rounded down to whole elements or rows.
        numel: The number of elements, in place of `size`.
        width: Shapes `weight` as [rows, width], where it is otherwise flat. Addresses do not change.
        dtype: The parameters' dtype: float32, bfloat16, float16 or float64.
        device: Where the parameters are made.

    Raises:
        TypeError: If both or neither of `size` and `numel` are given, or the dtype is no float.
        ValueError: If the size holds no row, or `numel` is no multiple of `width`.

    Examples:
        >>> memory = hw.Memory("4kB")
        >>> users = hw.nn.HashedEmbedding(memory, 16)
        >>> items = hw.nn.HashedEmbedding(memory, 64)
        >>> [tuple(weight.shape) for weight in torch.nn.ModuleList([users, items]).parameters()]
        [(1000,)]
    """

    def __init__(
        self,
        size: int | str | None = None,
        *,
        numel: int | None = None,
        width: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        dtype = torch.get_default_dtype() if dtype is None else dtype
        check_float_dtype("a memory's dtype", dtype)
        row = 1 if width is None else positive("width", width)
        if size is not None and numel is None:
            rows = parse_size(size) // (row * dtype.itemsize)
            if rows == 0:
                raise ValueError(f"a memory of size {size!r} cannot hold {row} x {dtype}")
        elif numel is not None and size is None:
            rows, rest = divmod(positive("numel", numel), row)
            if rest:
                raise ValueError(f"numel={numel} is not a multiple of width={width}")
        else:
            raise TypeError("give a memory either a size in bytes or numel=, and not both")
        shape = (rows,) if width is None else (rows, row)
        self.weight = torch.nn.Parameter(on_huge_pages(torch.empty(shape, dtype=dtype, device=device)))
        self._seeds_in_use: set[int] = set()
        self._layouts: dict[int, tuple[int, int]] = {}  # each layer's chunk and align
        _memories[id(self)] = self
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _memories[id(self)] = self

    def named_parameters(self, *arguments: Any, **settings: Any) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """Return the parameters with their names, as any module does.

        Args:
            *arguments: Those of `torch.nn.Module.named_parameters`.
            **settings: Its keywords.

        Returns:
            An iterator of (name, parameter).
        """
        if not torch.compiler.is_compiling():
            for hook in inspection_hooks:
                hook(self)
        return super().named_parameters(*arguments, **settings)

    def reset_parameters(self) -> None:
        """Draw the weights anew, from a normal distribution with standard deviation 0.02."""
        torch.nn.init.normal_(self.weight, std=INITIAL_STD)

    def _claim_seed(self, seed: int | None) -> int:
        """Records a layer's seed. For None, picks the first default that no layer here has."""
        if seed is None:
            seed = _FIRST_DEFAULT_SEED
            while seed in self._seeds_in_use:
                seed += 1
        self._seeds_in_use.add(int(seed))
        return int(seed)

    def extra_repr(self) -> str:
        """Return the size, shape and dtype that `repr` shows."""
        return (
            f"{format_size(self.weight.nbytes)}, shape={list(self.weight.shape)}, dtype={self.weight.dtype}"
        )


_memories: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()


def _layouts_on(parameter: torch.Tensor) -> set[tuple[int, int]] | None:
    """The (chunk, align) of each layer that reads the parameter, or None if it is no memory's."""
    for reference in _memories.valuerefs():
        memory = reference()
        if memory is not None and parameter_of(memory, "weight") is parameter:
            return set(memory._layouts.values())
    return None


def row_width(parameter: torch.Tensor) -> int | None:
    """The elements in a row. A flat memory's rows are the widest that every chunk covers whole.

    None for any other flat parameter, and for a memory that no layer reads yet.
    """
    if parameter.dim() > 1:
        return math.prod(parameter.shape[1:])
    layouts = _layouts_on(parameter)
    return math.gcd(*itertools.chain(*layouts)) if layouts else None


def check_chunks_cover_rows(parameter: torch.Tensor) -> None:
    """Raises if the parameter is a memory's, and was given a width that its layers' chunks do not suit."""
    layouts = _layouts_on(parameter) if parameter.dim() == 2 else None
    if layouts and math.gcd(*itertools.chain(*layouts)) % parameter.shape[1]:
        raise ValueError(
            f"RowwiseAdagrad needs a width that divides chunk and align, but the width is "
            f"{parameter.shape[1]}, and the layers' (chunk, align) are {layouts}. Leave the width out"
        )
