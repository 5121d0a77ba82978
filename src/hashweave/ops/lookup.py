"""The gather operator and its gradients: fakes and autograd."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from hashweave import backends
from hashweave._compat import bare_apply, is_exporting, is_watched, never_compiled
from hashweave.backends import reference
from hashweave.backends.lookup import Bags, Lookup, empty_results, forward_lookup, ids_in_bags, sum_dtype
from hashweave.backends.mixed import contributions
from hashweave.backends.rows import Contribution, widest_row
from hashweave.ops.checks import check_lookup
from hashweave.ops.define import Route, call, define, library, regroup, route_for, with_winners
from hashweave.ops.eager import USE_THE_REFERENCE, EagerFunction, refuse_transforms
from hashweave.ops.in_backward import receiver_of
from hashweave.ops.inductor import fake_memory_gradient
from hashweave.ops.modes import autocast_dtype, is_in_plain_backward, needs_autograd
from hashweave.ops.prepare import per_bag
from hashweave.ops.repeats import repeats_of
from hashweave.ops.shared_gradient import shared_gradient, token_gradient
from hashweave.ops.sparse_gradient import accumulate_sparse, to_coo

_WEIGHTS = Bags._fields.index("weights")
_WEIGHTS_INPUT = 2 + _WEIGHTS  # after the memory and one other


def _fake_gather(memory: Tensor, dtype: torch.dtype, bags: Bags, lookup: Lookup) -> tuple[Tensor, Tensor]:
    check_lookup(memory, bags, lookup)
    return with_winners(*empty_results(bags, lookup, dtype))


def _fake_scatter(
    grad: Tensor, winners: Tensor | None, numel: int, dtype: torch.dtype, bags: Bags, lookup: Lookup
) -> Tensor:
    return fake_memory_gradient(grad, numel, dtype)


def _fake_scatter_sparse(
    grad: Tensor, winners: Tensor | None, numel: int, dtype: torch.dtype, bags: Bags, lookup: Lookup
) -> tuple[Tensor, Tensor]:
    count: Any = torch.library.get_ctx().new_dynamic_size()
    return grad.new_empty(count, dtype=torch.int64), grad.new_empty((count, widest_row(lookup)), dtype=dtype)


def _fake_weights_gradient(grad: Tensor, memory: Tensor, bags: Bags, lookup: Lookup) -> Tensor:
    return grad.new_empty(bags.ids.shape, dtype=sum_dtype(memory.dtype))


_SCATTER_ARGUMENTS = "Tensor grad, Tensor? winners, SymInt numel, ScalarType dtype"
gather = define("gather", "Tensor memory, ScalarType dtype", "(Tensor, Tensor)", _fake_gather)
scatter = define("scatter", _SCATTER_ARGUMENTS, "Tensor", _fake_scatter)
scatter_sparse = define("scatter_sparse", _SCATTER_ARGUMENTS, "(Tensor, Tensor)", _fake_scatter_sparse)
weights_gradient = define("weights_gradient", "Tensor grad, Tensor memory", "Tensor", _fake_weights_gradient)


def _save(ctx: Any, memory: Tensor, winners: Tensor | None, bags: tuple[Any, ...], lookup: Lookup) -> None:
    ctx.lookup = lookup
    ctx.shape = memory.shape
    ctx.dtype = memory.dtype
    # Only the weights' gradient reads the memory. Otherwise an optimizer may change it before the backward.
    needs_memory = bags[_WEIGHTS] is not None and bags[_WEIGHTS].requires_grad
    ctx.save_for_backward(memory if needs_memory else None, winners, *bags)
    ctx.set_materialize_grads(False)


def _save_flat(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    memory, _, bags, lookup = regroup(inputs, 2)
    _save(ctx, memory, output[1], bags, lookup)


def _divided_by_frequency(bags: Bags, lookup: Lookup, dtype: torch.dtype) -> Bags:
    assert lookup.rows is not None
    rows = bags.ids.reshape(-1).long().clamp(0, lookup.rows - 1)
    in_bags = ids_in_bags(bags, lookup)
    ones = torch.ones_like(rows, dtype=torch.int32) if in_bags is None else in_bags.int()
    counts = ones.new_zeros(lookup.rows).index_add_(0, rows, ones)[rows].view(bags.ids.shape)
    return bags._replace(
        weights=(1 if bags.weights is None else bags.weights) / counts.clamp(min=1).to(dtype)
    )


def _scattered(
    part: Contribution, numel: int, dtype: torch.dtype, route: Route, name: str = "scatter"
) -> Any:
    return call(name, route, (part.grad, part.winners, numel, dtype), part.bags, part.lookup)


def _add_scattered(part: Contribution, target: Tensor) -> None:
    backends.kernels_beside(part.grad).add_scatter(target, *part)


def _memory_gradient(ctx: Any, parts: list[Contribution], route: Route) -> Tensor | None:
    shape = ctx.shape
    numel = math.prod(shape)
    shared = getattr(ctx, "shared", None)
    if shared is not None and is_in_plain_backward(parts[0].grad):
        for part in parts:
            first = functools.partial(_scattered, part, numel, route=route)
            shared.add(first, functools.partial(_add_scattered, part))
        return None
    if ctx.lookup.sparse:
        rows = [_scattered(part, numel, ctx.dtype, route, "scatter_sparse") for part in parts]
        indices, values = rows[0] if len(rows) == 1 else map(torch.cat, zip(*rows, strict=True))
        return to_coo(indices, values, shape)
    if len(parts) == 1:
        flat = _scattered(parts[0], numel, ctx.dtype, route)
    else:
        sums = (_scattered(part, numel, sum_dtype(ctx.dtype), route) for part in parts)
        flat = functools.reduce(torch.add, sums).to(ctx.dtype)
    return flat if len(shape) == 1 else flat.view(shape)


def _deliver_parts(ctx: Any, parts: list[Contribution], on_reference: bool) -> bool:
    """Offer the parts to an optimizer that steps in the backward, or a sparse `.grad`. Return if taken."""
    deliver = getattr(ctx, "deliver", None)
    if deliver is not None and deliver(ctx.next_functions[0][0], parts, on_reference):
        return True
    if not ctx.lookup.sparse or not is_in_plain_backward(parts[0].grad):
        return False
    return accumulate_sparse(ctx.next_functions[0][0], parts, on_reference)


@never_compiled
def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if grad is None:
        return tuple(grads)
    if grad.dim() == 2:  # of a result without its features' dimension
        grad = grad.unsqueeze(1)
    memory, winners, *tensors = ctx.saved_tensors
    bags = Bags(*tensors)
    lookup = ctx.lookup
    on_reference = getattr(ctx, "on_reference", False)
    if (
        lookup.scheme == "table" and torch.is_grad_enabled() and not on_reference
    ):  # torch's layers have second derivatives
        backends.warn_once(backends.REFERENCE_FOR_SECOND_DERIVATIVES)
        on_reference = True
    route: Route = "reference"
    if not on_reference:
        route = "operator" if torch.is_grad_enabled() else route_for(grad, memory, winners, *bags)
    if ctx.needs_input_grad[0]:
        shares = _divided_by_frequency(bags, lookup, sum_dtype(ctx.dtype)) if lookup.by_frequency else bags
        parts = contributions(grad, winners, shares, lookup)
        if not _deliver_parts(ctx, parts, on_reference):
            grads[0] = _memory_gradient(ctx, parts, route)
    if ctx.needs_input_grad[_WEIGHTS_INPUT]:
        by_group = (
            call("weights_gradient", route, (part.grad, memory), part.bags, part.lookup)
            for part in contributions(grad, None, bags, lookup)
        )
        grads[_WEIGHTS_INPUT] = functools.reduce(torch.add, by_group)  # autograd rounds it to their dtype
    return tuple(grads)


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError(f"hashweave's kernels have no second derivative: {USE_THE_REFERENCE}")


torch.library.register_autograd(gather, _backward, setup_context=_save_flat, lib=library)
for _gradient in (scatter, scatter_sparse, weights_gradient):
    torch.library.register_autograd(_gradient, _refuse_second_derivative, lib=library)


def _gather_along(
    route: Route, dtype: torch.dtype, lookup: Lookup, squeezes: bool, memory: Tensor, bags: Bags
) -> tuple[Tensor, Tensor | None]:
    output, winners = call("gather", route, (memory, dtype), bags, lookup)
    if squeezes:  # in place is quicker, but a mode may have kept the operator's result
        output = output.squeeze_(1) if route == "kernels" else per_bag(output)
    return output, winners


class _EagerGather(EagerFunction):
    @staticmethod
    def forward(ctx: Any, memory: Tensor, settings: tuple[Any, ...], *tensors: Any) -> Tensor:
        """The tensors are the bags' and a token. torch.jit would take those in a tuple for constants.

        A repeated call brings its output, and any other the function that will make it.
        """
        output, gather_along, lookup, ctx.shared, ctx.on_reference = settings
        bags = tensors[:-1]
        winners = None
        if output is None:
            output, winners = gather_along(memory, Bags(*bags))
        _save(ctx, memory, winners, bags, lookup)
        receiver = receiver_of(memory)
        if receiver is not None:
            ctx.deliver = receiver.expect()
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, *grads)[:-1], token_gradient(ctx.shared)


_apply_to_readable = bare_apply(_EagerGather)


@never_compiled
def _gather_eagerly(
    memory: Tensor, dtype: torch.dtype, bags: Bags, lookup: Lookup, shares: bool, squeezes: bool
) -> Tensor:
    on_reference = backends.override.reference
    repeats = None if on_reference or is_watched() else repeats_of(memory, dtype, bags, lookup, squeezes)
    output = None if repeats is None else repeats.gather(memory, bags)
    route: Route = "kernels"
    gather_along = None
    if output is None:
        route = "reference" if on_reference else route_for(memory, *bags)
        gather_along = functools.partial(_gather_along, route, dtype, lookup, squeezes)
    if needs_autograd():
        shared = shared_gradient(memory) if shares else None
        apply = _apply_to_readable if route == "kernels" else _EagerGather.apply
        settings = (output, gather_along, lookup, shared, on_reference)
        output = apply(memory, settings, *bags, None if shared is None else shared.token)
    elif gather_along is not None:
        output = gather_along(memory, bags)[0]
    assert output is not None
    if gather_along is not None and repeats is not None and route == "kernels":
        repeats.learn(memory, output, bags, lookup)
    return output


def _differentiable_reference(memory: Tensor, dtype: torch.dtype, bags: Bags, lookup: Lookup) -> Tensor:
    output = reference.gather(memory, dtype, bags, forward_lookup(lookup))[0]
    if lookup.reads_padding and lookup.padding_idx is not None:  # each bag is then one id
        return torch.where(bags.ids == lookup.padding_idx, output.detach(), output)
    return output


def look_up(
    memory: Tensor,
    bags: Bags,
    lookup: Lookup,
    dtype: torch.dtype | None = None,
    *,
    shares: bool = False,
    squeezes: bool = False,
) -> Tensor:
    """The pooled vectors, [batch, features, dim], with their gradients wired.

    `dtype` overrides autocast, and `shares` says that other layers read this memory too. `squeezes` gives
    one feature's as [batch, dim], at less cost than a reshape that autograd must follow.
    """
    dtype = autocast_dtype(memory) if dtype is None else dtype
    on_reference = backends.uses_reference()
    # A compiled graph can return no sparse gradient, and can hand none to an optimizer.
    special = lookup.sparse or receiver_of(memory) is not None or (on_reference and lookup.by_frequency)
    needs_eager = special and memory.requires_grad and torch.is_grad_enabled()
    if on_reference:
        check_lookup(memory, bags, lookup)
        if not needs_eager or is_exporting():
            output = _differentiable_reference(memory, dtype, bags, lookup)
            return per_bag(output) if squeezes else output
    refuse_transforms()
    breaks = needs_eager and torch.compiler.is_dynamo_compiling() and not is_exporting()
    if torch.compiler.is_compiling() and not breaks:
        output = gather(memory, dtype, *bags, *lookup)[0]
        return per_bag(output) if squeezes else output
    return _gather_eagerly(memory, dtype, bags, lookup, shares and not special, squeezes)
