"""The gather operator and its gradients: schemas, dispatch, fakes and autograd."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hashweave import backends
from hashweave.backends import reference
from hashweave.backends.lookup import Bags, Lookup, empty_results, sum_dtype
from hashweave.ops.checks import check_counts, check_lookup

# Every operator ends with the fields of Bags, then those of Lookup.
_SHARED_ARGUMENTS = (
    "Tensor ids, Tensor? offsets, Tensor? weights, Tensor? field_features, Tensor constants, "
    "str scheme, int dim, int chunk, int align, bool signed, float scale, int features, str mode, "
    "int? padding_idx, bool include_last_offset, bool sparse"
)
_BAG_FIELDS = len(Bags._fields)
_SHARED_FIELDS = _BAG_FIELDS + len(Lookup._fields)
_WEIGHTS_INPUT = 2 + Bags._fields.index("weights")  # among gather's, which start with memory and dtype

_USE_THE_REFERENCE = "run the forward under hashweave.backend('reference')"

_library = torch.library.Library("hashweave", "FRAGMENT")


def _regroup(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """An operator's flat arguments, as a backend takes them: its own, then Bags and Lookup."""
    own, shared = arguments[:-_SHARED_FIELDS], arguments[-_SHARED_FIELDS:]
    return *own, Bags(*shared[:_BAG_FIELDS]), Lookup(*shared[_BAG_FIELDS:])


def _define(name: str, own_arguments: str, results: str, fake: Callable[..., Any]) -> Any:
    """Registers the backends' function `name` as an operator, and returns that."""

    def run(*arguments: Any) -> Any:
        grouped = _regroup(arguments)
        if name == "gather":  # here, so that an exported program checks its inputs too
            check_lookup(grouped[0], *grouped[-2:])
        check_counts(grouped[-2])
        return getattr(backends.kernels_for(arguments[0].device.type), name)(*grouped)

    _library.define(
        f"{name}({own_arguments}, {_SHARED_ARGUMENTS}) -> {results}", tags=torch.Tag.pt2_compliant_tag
    )
    _library.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.hashweave, name).default
    torch.library.register_fake(operator, lambda *arguments: fake(*_regroup(arguments)), lib=_library)
    return operator


def _fake_gather(memory: Tensor, dtype: torch.dtype, bags: Bags, lookup: Lookup) -> tuple[Tensor, Tensor]:
    check_lookup(memory, bags, lookup)
    return empty_results(bags, lookup, dtype)


def _fake_scatter(
    grad: Tensor, winners: Tensor, numel: int, dtype: torch.dtype, bags: Bags, lookup: Lookup
) -> Tensor:
    return grad.new_empty(numel, dtype=dtype)


def _fake_scatter_sparse(
    grad: Tensor, winners: Tensor, numel: int, dtype: torch.dtype, bags: Bags, lookup: Lookup
) -> tuple[Tensor, Tensor]:
    count: Any = torch.library.get_ctx().new_dynamic_size()
    return grad.new_empty(count, dtype=torch.int64), grad.new_empty((count, lookup.chunk), dtype=dtype)


def _fake_weights_gradient(grad: Tensor, memory: Tensor, bags: Bags, lookup: Lookup) -> Tensor:
    return grad.new_empty(bags.ids.shape, dtype=sum_dtype(memory.dtype))


_SCATTER_ARGUMENTS = "Tensor grad, Tensor winners, SymInt numel, ScalarType dtype"
gather = _define("gather", "Tensor memory, ScalarType dtype", "(Tensor, Tensor)", _fake_gather)
scatter = _define("scatter", _SCATTER_ARGUMENTS, "Tensor", _fake_scatter)
scatter_sparse = _define("scatter_sparse", _SCATTER_ARGUMENTS, "(Tensor, Tensor)", _fake_scatter_sparse)
weights_gradient = _define("weights_gradient", "Tensor grad, Tensor memory", "Tensor", _fake_weights_gradient)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    memory, _, bags, ctx.lookup = _regroup(inputs)
    ctx.shape, ctx.dtype = memory.shape, memory.dtype
    # Only the weights' gradient reads the memory. Otherwise an optimizer may change it before the backward.
    needs_memory = bags.weights is not None and bags.weights.requires_grad
    ctx.save_for_backward(memory if needs_memory else None, output[1], *bags)
    ctx.set_materialize_grads(False)


def _call(name: str, on_reference: bool, *arguments: Any) -> Any:
    if on_reference:
        return getattr(reference, name)(*_regroup(arguments))
    operator = getattr(torch.ops.hashweave, name).default
    if torch.is_grad_enabled():
        return operator(*arguments)
    with torch._C._AutoDispatchBelowAutograd():  # skips a Python wrapper that would have nothing to do
        return operator(*arguments)


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    grads: list[Tensor | None] = [None] * (2 + _SHARED_FIELDS)
    if grad is None:
        return tuple(grads)
    memory, winners, *bags = ctx.saved_tensors
    shared, on_reference = (*bags, *ctx.lookup), getattr(ctx, "on_reference", False)
    if ctx.needs_input_grad[0]:
        arguments = (grad, winners, math.prod(ctx.shape), sum_dtype(ctx.dtype), *shared)
        if ctx.lookup.sparse:
            slots, rows = _call("scatter_sparse", on_reference, *arguments)
            grads[0] = torch.sparse_coo_tensor(
                slots[None], rows.to(ctx.dtype), ctx.shape, check_invariants=False
            )
        else:
            grads[0] = _call("scatter", on_reference, *arguments).to(ctx.dtype).view(ctx.shape)
    if ctx.needs_input_grad[_WEIGHTS_INPUT]:
        # Autograd rounds this to the weights' dtype.
        grads[_WEIGHTS_INPUT] = _call("weights_gradient", on_reference, grad, memory, *shared)
    return tuple(grads)


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError(f"hashweave's kernels have no second derivative: {_USE_THE_REFERENCE}")


torch.library.register_autograd(gather, _backward, setup_context=_save, lib=_library)
for _gradient in (scatter, scatter_sparse, weights_gradient):
    torch.library.register_autograd(_gradient, _refuse_second_derivative, lib=_library)


class _EagerGather(torch.autograd.Function):
    """The registered autograd formula, without the host time of its general wrapper."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        ctx.on_reference = backends.override.reference
        output = _call("gather", ctx.on_reference, *inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return _backward(ctx, *grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(
            f"hashweave's kernels have no forward-mode derivative: {_USE_THE_REFERENCE}"
        )


def _output_dtype(memory: Tensor) -> torch.dtype:
    device_type = memory.device.type
    autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return (
        torch.get_autocast_dtype(device_type) if autocast and memory.dtype != torch.float64 else memory.dtype
    )


def look_up(memory: Tensor, bags: Bags, lookup: Lookup) -> Tensor:
    """The pooled vectors, [batch, features, dim], with their gradients wired."""
    dtype, on_reference = _output_dtype(memory), backends.override.reference
    if on_reference:
        check_lookup(memory, bags, lookup)
        if not lookup.sparse:
            return reference.gather(memory, dtype, bags, lookup)[0]
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(f"hashweave's kernels do not support torch.func: {_USE_THE_REFERENCE}")
    apply: Callable[..., Any] = _EagerGather.apply
    if torch.compiler.is_dynamo_compiling() and lookup.sparse:
        apply = torch.compiler.disable(apply)  # compiled graphs cannot return a sparse gradient
    elif torch.compiler.is_compiling():
        apply = gather
    elif not torch.is_grad_enabled() and forward_ad._current_level < 0:
        apply = functools.partial(_call, "gather", on_reference)
    return apply(memory, dtype, *bags, *lookup)[0]
