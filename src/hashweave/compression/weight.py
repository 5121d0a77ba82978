"""The `.weight` of a compressed layer: a tensor that exists only while an operator needs its values."""

import types
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from hashweave.memory import Memory
from hashweave.ops.prepare import is_traced

_READ_ONLY = "a compressed layer's weight is computed from layer.memory.weight, and cannot be changed itself"
_DESCRIPTIONS = {"size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "__hash__"}
_DESCRIPTIONS |= {"is_floating_point", "is_complex", "get_device"}
_VALUE_PROPERTIES = {"T", "mT", "H", "mH", "real"}
_WRITES = {
    "__setitem__",
    "__set__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__idiv__",
    "__ipow__",
}

# With its hand-over to tensor subclasses switched off, so that its own calls of `linear` see a LazyWeight.
_attention = types.FunctionType(
    functional.multi_head_attention_forward.__code__,
    vars(functional) | {"has_torch_function": lambda _: False},
    argdefs=functional.multi_head_attention_forward.__defaults__,
)


class Source(Protocol):
    memory: Memory

    def _weight_shape(self) -> tuple[int, int]: ...
    def _dense_weight(self, memory: Tensor) -> Tensor: ...
    def _times_weight(self, memory: Tensor, input: Tensor, bias: Tensor | None) -> Tensor: ...


def _is_written(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    targets = [keywords.get("out")]
    if name in _WRITES or (name.endswith("_") and not name.endswith("__")) or keywords.get("inplace"):
        targets.append(arguments[0] if arguments else keywords.get("tensor"))
    return any(isinstance(target, LazyWeight) for target in tree_leaves(targets))


class LazyWeight(Tensor):
    """Its shape, dtype and device cost nothing, and `F.linear` with it runs the hashed kernels."""

    _source: Source
    _memory: Tensor

    @staticmethod
    def __new__(cls: Any, source: Source, memory: Tensor) -> "LazyWeight":
        weight: Any = Tensor._make_wrapper_subclass(
            cls, source._weight_shape(), dtype=memory.dtype, device=memory.device
        )
        weight._source, weight._memory = source, memory
        return weight

    def _values(self) -> Tensor:
        return self._source._dense_weight(self._memory)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().detach().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = getattr(getattr(func, "__self__", None), "__name__", "") if name == "__get__" else None
        if _is_written(name, args, kwargs):
            raise RuntimeError(_READ_ONLY)
        if name == "detach" or attribute == "data":  # stays lazy, so that a write to it is refused too
            return LazyWeight(args[0]._source, args[0]._memory.detach())
        if name in _DESCRIPTIONS or (attribute is not None and attribute not in _VALUE_PROPERTIES):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            return _attention(*args, **kwargs)
        if func is functional.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            weight, bias = given["weight"], given.get("bias")
            if isinstance(weight, LazyWeight) and not isinstance(given["input"], LazyWeight):
                return weight._source._times_weight(weight._memory, given["input"], bias)
        args, kwargs = tree_map_only(LazyWeight, LazyWeight._values, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For callers that skip `__torch_function__`. Autograd has then gone through `_Connect`."""
        if func._schema.is_mutable and isinstance(args[0], LazyWeight):
            raise RuntimeError(_READ_ONLY)
        args, kwargs = tree_map_only(
            LazyWeight, lambda weight: weight.detach()._values(), (args, kwargs or {})
        )
        return func(*args, **kwargs)


class _Connect(torch.autograd.Function):
    """Takes a gradient that reaches the stand-in itself, as from a custom Function, on to the memory."""

    @staticmethod
    def forward(ctx: Any, memory: Tensor, source: Source) -> Tensor:
        ctx.source, ctx.memory = source, memory.detach()
        return LazyWeight(source, memory)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        differentiable, memory = torch.is_grad_enabled(), ctx.memory.detach().requires_grad_()
        with torch.enable_grad():
            dense = ctx.source._dense_weight(memory)
        return torch.autograd.grad(dense, memory, grads, create_graph=differentiable)[0], None


def weight_of(source: Source) -> Tensor:
    memory = source.memory.weight
    if is_traced() or torch._C._are_functorch_transforms_active():  # a compiler drops it if it is not used
        return source._dense_weight(memory)
    return _Connect.apply(memory, source)
