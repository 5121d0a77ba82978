"""The `.weight` of a compressed layer: a tensor that exists only while an operator needs its values."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hashweave._compat import (
    CAN_SEE_DISPATCH_MODES,
    CAN_WRAP_TENSORS,
    are_transforms_active,
    is_mutating,
    is_traced,
    make_wrapper_subclass,
    tree_leaves,
    tree_map_only,
    version_of,
    without_subclass_overrides,
)
from hashweave.backends import warn_once
from hashweave.memory import Memory

_READ_ONLY = (
    "a compressed layer's weight is computed from layer.memory.weight, and cannot be changed or hooked"
)

# Torch's functions, by name.
_DESCRIPTIONS = {"size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "__hash__"}
_DESCRIPTIONS |= {"is_floating_point", "is_complex", "get_device"}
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
_WRITES |= {"register_hook", "register_post_accumulate_grad_hook", "retain_grad"}
_VIEWS = {
    "__getitem__",
    "narrow",
    "select",
    "split",
    "chunk",
    "tensor_split",
    "diagonal",
    "real",
    "contiguous",
}
_VIEWS |= {
    "T",
    "mT",
    "H",
    "mH",
    "t",
    "transpose",
    "permute",
    "swapaxes",
    "view",
    "reshape",
    "flatten",
    "unflatten",
}
_VIEWS |= {"squeeze", "unsqueeze", "float", "double", "half", "bfloat16"}
_PRODUCTS = {"linear", "matmul", "__matmul__", "__rmatmul__", "mm", "addmm", "einsum"}


class Source(Protocol):
    memory: Memory

    def _for_the_backward(self) -> "Source": ...
    def _weight_shape(self) -> tuple[int, int]: ...
    def _dense_weight(self, memory: Tensor) -> Tensor: ...
    def _times_weight(self, memory: Tensor, input: Tensor, bias: Tensor | None) -> Tensor: ...


class WeightSpec(NamedTuple):
    source: Source
    memory: Tensor
    views: tuple[Callable[[Tensor], Tensor], ...] = ()

    def viewed(self, dense: Tensor) -> Tensor:
        for view in self.views:
            dense = view(dense)
        return dense

    def values(self) -> Tensor:
        return self.viewed(self.source._dense_weight(self.memory))

    def meta(self) -> Tensor:
        return self.viewed(torch.empty(self.source._weight_shape(), dtype=self.memory.dtype, device="meta"))

    def detached(self) -> "WeightSpec":
        return self._replace(memory=self.memory.detach())


def _is_written(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    targets = [kwargs.get("out")]
    if name in _WRITES or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        targets.append(args[0] if args else kwargs.get("tensor"))
    return any(isinstance(target, LazyWeight) for target in tree_leaves(targets))


def _lazy_view(
    func: Callable[..., Any], spec: WeightSpec, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    def then(view: Callable[[Tensor], Tensor]) -> Tensor:
        return _Connect.apply(spec.memory, spec._replace(views=(*spec.views, view)))

    whole = spec.meta()
    meta = func(whole, *args, **kwargs)
    if not all(
        part.untyped_storage() is whole.untyped_storage() for part in tree_leaves(meta)
    ):  # torch would copy
        return func(spec.values(), *args, **kwargs)
    if isinstance(meta, Tensor):
        return then(lambda dense: func(dense, *args, **kwargs))
    return tuple(then(lambda dense, at=at: func(dense, *args, **kwargs)[at]) for at in range(len(meta)))  # type: ignore[misc]


def _attend(*args: Any, **kwargs: Any) -> Any:
    """Torch's attention without its hand-over to tensor subclasses, so that `linear` sees a LazyWeight."""
    attend = functional.multi_head_attention_forward
    names = vars(functional) | {"has_torch_function": lambda _: False}
    unguarded = types.FunctionType(attend.__code__, names, argdefs=attend.__defaults__)
    unguarded.__kwdefaults__ = attend.__kwdefaults__
    return unguarded(*args, **kwargs)


class LazyWeight(Tensor):
    """A compressed layer's weight.

    Its shape and views cost nothing, and `F.linear` runs the hashed kernels.
    """

    _spec: WeightSpec

    @staticmethod
    def __new__(cls: Any, spec: WeightSpec) -> "LazyWeight":
        meta = spec.meta()
        weight: Any = make_wrapper_subclass(cls, meta.shape, dtype=meta.dtype, device=spec.memory.device)
        weight._spec = spec
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._spec.detached().values().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._spec.detached().values()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        is_property = name == "__get__"
        if is_property:
            name = getattr(func.__self__, "__name__", "")
        if _is_written(name, args, kwargs):
            raise RuntimeError(_READ_ONLY)
        if args and isinstance(args[0], LazyWeight):
            # These stay lazy, so that a write to them is refused too.
            if name in ("detach", "data"):
                return LazyWeight(args[0]._spec.detached())
            if name in _VIEWS and not any(
                isinstance(leaf, Tensor) for leaf in tree_leaves((args[1:], kwargs))
            ):
                return _lazy_view(func, args[0]._spec, args[1:], kwargs)
        if name in _DESCRIPTIONS or is_property:
            with without_subclass_overrides():
                return func(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            return _attend(*args, **kwargs)
        if func is functional.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            weight = given["weight"]
            others = (given["input"], given.get("bias"))
            if not any(isinstance(other, LazyWeight) for other in others) and not weight._spec.views:
                return weight._spec.source._times_weight(weight._spec.memory, *others)

        memories = [leaf._spec.memory for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, LazyWeight)]
        versions = [version_of(memory) for memory in memories if not memory.is_inference()]

        def run(*positional: Any) -> Any:
            if versions != [version_of(memory) for memory in memories if not memory.is_inference()]:
                raise RuntimeError("a memory that the backward needs was modified by an inplace operation")
            positional, named = tree_map_only(
                LazyWeight, lambda weight: weight._spec.values(), (positional, kwargs)
            )
            return func(*positional, **named)

        if name in _PRODUCTS and torch.is_grad_enabled():  # the backward builds the matrix again
            return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
        return run(*args)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For callers that skip `__torch_function__`. Autograd has then gone through `_Connect`."""
        if is_mutating(func) and isinstance(args[0], LazyWeight):
            raise RuntimeError(_READ_ONLY)
        args, kwargs = tree_map_only(
            LazyWeight, lambda weight: weight._spec.detached().values(), (args, kwargs or {})
        )
        return func(*args, **kwargs)


class _Connect(torch.autograd.Function):
    """Takes a gradient that reaches the stand-in itself, as from a custom Function, on to the memory."""

    @staticmethod
    def forward(ctx: Any, memory: Tensor, spec: WeightSpec) -> Tensor:
        ctx.spec = spec.detached()
        return LazyWeight(spec)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        differentiable = torch.is_grad_enabled()
        spec = ctx.spec.detached()
        spec.memory.requires_grad_()
        with torch.enable_grad():
            dense = spec.values()
        return torch.autograd.grad(dense, spec.memory, grads, create_graph=differentiable)[0], None


def weight_of(source: Source) -> Tensor:
    spec = WeightSpec(source, source.memory.weight)
    if not (CAN_WRAP_TENSORS and CAN_SEE_DISPATCH_MODES):
        if not torch.compiler.is_compiling():
            warn_once(
                "with this torch, a compressed layer's weight is a full copy, and writes to it are lost"
            )
        return spec.values()
    if is_traced() or are_transforms_active():  # a compiler drops it if it is not used
        return spec.values()
    return _Connect.apply(spec.memory, spec._replace(source=source._for_the_backward()))
