"""`step_in_backward`: steps the rows that a backward reaches, straight from the outputs' gradients.

The steps wait for the backward's end. By then every use of a parameter has been heard from, and no other
gradient still needs its old value, so the result is that of an ordinary step.
"""

import functools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed

from hashweave._compat import (
    CAN_DEFER_TO_END_OF_BACKWARD,
    at_end_of_backward,
    backward_id,
    gradient_hooks,
    mark_as_stepped,
    never_compiled,
    unsupported,
)
from hashweave.backends import kernels_beside
from hashweave.backends.lookup import sum_dtype
from hashweave.backends.rows import Contribution, RowGradient
from hashweave.backends.rule import Scaling
from hashweave.memory import row_width
from hashweave.nn.base import HashedTables
from hashweave.nn.hashed import AddressedLayer, layers_reading
from hashweave.nn.index_linear import IndexLinear
from hashweave.nn.plain import Embedding, EmbeddingBag
from hashweave.ops.checks import has_other_ranks
from hashweave.ops.in_backward import RECEIVER, Deliver, Streams, receiver_of, will_accumulate
from hashweave.ops.sparse_gradient import common_width
from hashweave.ops.step import apply_updates
from hashweave.optim import replicas
from hashweave.optim.ddp import enter_running_ddp, update_exclusions
from hashweave.optim.grad_scalers import a_scaler_is_in_use
from hashweave.optim.settings import check_parameter
from hashweave.optim.state import ready_parts

if TYPE_CHECKING:
    from hashweave.optim.base import FusedOptimizer, Group

_SCALED = "scaled gradients must be unscaled and checked before any step"
_UNSCALED = Scaling()


def _wrong_weights_error(reason: str) -> RuntimeError:
    return RuntimeError(f"step_in_backward would give wrong weights: {reason}")


def check_not_enrolled(optimizer: "FusedOptimizer", parameters: Iterable[Tensor]) -> None:
    """Raise if an ordinary step would conflict with steps in the backward."""
    for parameter in parameters:
        receiver = receiver_of(parameter)
        if isinstance(receiver, BackwardSteps):
            if receiver.optimizer is not optimizer:
                raise _wrong_weights_error(
                    "another optimizer steps this parameter in the backward; remove() its handle"
                )
            if hasattr(optimizer, "found_inf"):
                raise _wrong_weights_error(
                    f"a GradScaler's {_SCALED}. The last backward may have applied some"
                )


def _check_unread_rows_stay(group: "Group") -> None:
    """Raise if the settings would move rows that a layer with sparse=False did not read."""
    if group["weight_decay"] or group.get("momentum") or "betas" in group:
        raise _wrong_weights_error(
            "with sparse=False, weight decay, momentum and Adam move every row, and it moves only those "
            "read. Build the layer with sparse=True if that is what you want"
        )


def _parameters_of(layer: torch.nn.Module) -> list[tuple[Tensor, bool | None]]:
    """Return a layer's parameters, each with its lookups' `sparse`, or None if no lookup reads it."""
    if isinstance(layer, HashedTables) and layer.memory is not None:
        return [(layer.memory.weight, layer.sparse)]
    if isinstance(layer, Embedding | EmbeddingBag | IndexLinear):
        parameters = layer.named_parameters(recurse=False)
        return [(value, None if name == "bias" else layer.sparse) for name, value in parameters]
    return []


@never_compiled
def _queue_dense_gradient(parameter: Tensor) -> None:
    receiver = receiver_of(parameter)
    if isinstance(receiver, BackwardSteps) and parameter.grad is not None:
        receiver.queue(parameter, (), False)


class BackwardStepHandle:
    def __init__(self, receiver: "BackwardSteps", parameters: list[Tensor], hooks: list[Any]) -> None:
        self._receiver = receiver
        self._parameters = parameters
        self._hooks = hooks

    def remove(self) -> None:
        """Goes back to ordinary gradients."""
        self._receiver.release(self._parameters)
        for hook in self._hooks:
            hook.remove()


class _Backward:
    """What one backward has brought so far."""

    def __init__(self) -> None:
        self.task = backward_id()
        self.parts: dict[Tensor, list[Contribution]] = {}  # none for an ordinary gradient
        self.streams = Streams()
        self.on_reference = False


class BackwardSteps:
    def __init__(self, optimizer: "FusedOptimizer") -> None:
        self.optimizer = optimizer
        self._parameters: dict[Tensor, None] = {}  # in the order of enrolment, which all ranks share
        # What must also be alike on all ranks: the layers that read a memory, and the layer of a shift.
        self._readers: dict[Tensor, list[AddressedLayer]] = {}
        self._normalizers: dict[Tensor, IndexLinear] = {}
        self._backward: _Backward | None = None
        self._process_group: Any = None  # DDP's, or None for the default
        self._has_checked_replicas = False

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the parameter is not this optimizer's. `weights_only=True` can load this stand-in.
        return OrderedDict, ()

    def enrol(self, layer: torch.nn.Module) -> BackwardStepHandle:
        if not CAN_DEFER_TO_END_OF_BACKWARD:
            raise unsupported("step_in_backward")
        optimizer = self.optimizer
        if optimizer._rule(optimizer.param_groups[0]).name == "lamb":
            raise TypeError("step_in_backward is not for Lamb, whose norms span the whole tensor")
        if not isinstance(layer, torch.nn.Module):
            raise TypeError(f"step_in_backward takes a layer, not {type(layer).__name__}")
        if has_other_ranks() and any(getattr(module, "max_norm", None) for module in layer.modules()):
            raise _wrong_weights_error(
                "with max_norm, each rank shortens other rows, so the replicas would drift apart"
            )
        found = [pair for module in layer.modules() for pair in _parameters_of(module)]
        if not found:
            raise TypeError(
                f"{type(layer).__name__} has none of hashweave's trainable embeddings or IndexLinears"
            )
        held = []
        for parameter, sparse in found:
            group = optimizer._group_of(parameter)
            if group is not None or hasattr(parameter, "device_mesh"):
                check_parameter(parameter)
            if group is not None:
                if sparse is False:
                    _check_unread_rows_stay(group)
                held.append((parameter, sparse))
        if all(sparse is None for _, sparse in held):
            raise ValueError("the layer's weights are not among this optimizer's parameters")
        hooks = []
        for parameter, _ in held:
            setattr(parameter, RECEIVER, self)
            self._parameters[parameter] = None
            self._readers[parameter] = layers_reading(parameter)
            # For a gradient that no lookup hands over, such as a bias's. A frozen parameter may thaw later.
            trains = parameter.requires_grad
            hooks.append(parameter.requires_grad_().register_post_accumulate_grad_hook(_queue_dense_gradient))
            parameter.requires_grad_(trains)
        for module in layer.modules():
            if isinstance(module, IndexLinear) and module.shift in self._parameters:
                self._normalizers[module.shift] = module
        update_exclusions()
        self._has_checked_replicas = False
        return BackwardStepHandle(self, [parameter for parameter, _ in held], hooks)

    def release(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            self._parameters.pop(parameter, None)
            self._readers.pop(parameter, None)
            self._normalizers.pop(parameter, None)
            if receiver_of(parameter) is self:
                delattr(parameter, RECEIVER)
        update_exclusions()

    def expect(self) -> Deliver:
        self._process_group = enter_running_ddp() or self._process_group
        reason = None
        if backward_id() != -1:
            reason = "reentrant checkpointing splits one backward into several. Pass use_reentrant=False"
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16:
                reason = f"float16 autocast needs a GradScaler, and {_SCALED}. Use bfloat16"
        return functools.partial(self._take, reason)

    def _take(self, reason: str | None, node: Any, parts: Sequence[Contribution], on_reference: bool) -> bool:
        parameter = node.variable
        if receiver_of(parameter) is not self:
            return False
        accumulates = will_accumulate(node)
        if not accumulates:
            return accumulates is not None
        if torch.is_grad_enabled():
            reason = "create_graph=True needs the weights as they were"
        if any(hook is not _queue_dense_gradient for hook in gradient_hooks(parameter)):
            reason = "the parameter has gradient hooks, which would never see a gradient"
        if reason is not None:
            raise _wrong_weights_error(reason)
        self.queue(parameter, parts, on_reference)
        return True

    def queue(self, parameter: Tensor, parts: Sequence[Contribution], on_reference: bool) -> None:
        backward = self._backward
        if backward is None or backward.task != backward_id():
            backward = _Backward()  # what a failed backward left is dropped here
            self._backward = backward
            at_end_of_backward(functools.partial(self._finish, backward))
        backward.parts.setdefault(parameter, []).extend(parts)
        backward.streams.add_current(parameter)
        backward.on_reference |= on_reference

    def _group_of(self, parameter: Tensor) -> "Group":
        group = self.optimizer._group_of(parameter)
        if group is None:
            raise _wrong_weights_error("the parameter is no longer among the optimizer's")
        return group

    def _gradient(
        self, parameter: Tensor, parts: list[Contribution], on_reference: bool
    ) -> replicas.Gradient:
        if not parts:
            return parameter.grad
        if parameter.grad is not None:
            raise _wrong_weights_error(
                "the parameter also has an ordinary gradient: from a tied layer, a penalty, or an earlier "
                "backward that zero_grad() has not cleared"
            )
        check_parameter(parameter)
        if not all(part.lookup.sparse for part in parts):
            _check_unread_rows_stay(self._group_of(parameter))
        width = common_width(parameter, parts)
        kernels = kernels_beside(parameter, on_reference)
        return kernels.sum_rows(parts, parameter.numel(), width, sum_dtype(parameter.dtype))

    def _averaged(
        self, gradients: dict[Tensor, replicas.Gradient], on_reference: bool
    ) -> dict[Tensor, replicas.Gradient]:
        parameters = [parameter for parameter in self._parameters if receiver_of(parameter) is self]
        readers = [layer for parameter in parameters for layer in self._readers[parameter]]
        if not self._has_checked_replicas:
            if not replicas.are_replicas(parameters, self._process_group):
                raise _wrong_weights_error(
                    "it averages over the ranks, but their weights differ. Wrap the model in "
                    "DistributedDataParallel, or build it from one seed"
                )
            # DDP has copied the weights alone, and not the low bits that complete them.
            for parameter in parameters:
                moments = self.optimizer._moments(self._group_of(parameter))
                state = ready_parts(self.optimizer.state[parameter], parameter, moments)
                replicas.broadcast_from_first(
                    [part for part in state if part is not None], self._process_group
                )
            self._has_checked_replicas = True
        local = [gradients.get(parameter) for parameter in parameters]
        kernels = [kernels_beside(parameter, on_reference) for parameter in parameters]
        averages = replicas.average_gradients(parameters, local, self._process_group, kernels, readers)
        averaged = dict(zip(parameters, averages, strict=True))
        for shift, layer in self._normalizers.items():
            replicas.share_limits(layer.max_abs, averaged.get(shift), self._process_group)
        return averaged

    def _step(self, gradients: dict[Tensor, replicas.Gradient], on_reference: bool) -> None:
        optimizer = self.optimizer
        planned = []  # all of them first, so that an error leaves no step half taken
        for parameter, gradient in gradients.items():
            if gradient is None:
                continue
            group = self._group_of(parameter)
            moments = optimizer._moments(group)
            updates = optimizer._updates(parameter, gradient, moments, on_reference)
            by_rows = moments.rowwise and isinstance(gradient, RowGradient)
            if by_rows and updates[0].tensor.grad.shape[1] != (row_width(parameter) or 1):
                raise _wrong_weights_error("a lookup's chunks do not cover whole rows of the memory")
            planned.append((parameter, optimizer._checked_rule(group, updates), updates))
        for parameter, rule, updates in planned:
            apply_updates(rule, updates, _UNSCALED, on_reference)
            parameter.grad = None

    @never_compiled
    def _finish(self, backward: _Backward) -> None:
        self._backward = None
        if a_scaler_is_in_use():
            raise _wrong_weights_error(f"a GradScaler is in use in this process, and {_SCALED}")
        mark_as_stepped(self.optimizer)
        on_reference = backward.on_reference
        with backward.streams, torch.no_grad():
            gradients = {
                parameter: self._gradient(parameter, parts, on_reference)
                for parameter, parts in backward.parts.items()
            }
            if has_other_ranks() and distributed.get_world_size(self._process_group) > 1:
                gradients = self._averaged(gradients, on_reference)
            self._step(gradients, on_reference)
