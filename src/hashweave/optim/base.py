"""What the optimizers share: the step, split bfloat16 weights, and loading."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from hashweave import backends
from hashweave._compat import (
    CAN_SKIP_STEP_WRAPPER,
    convert_tensors,
    is_watched,
    may_have_step_hooks,
    never_compiled,
    with_step_hooks,
)
from hashweave.backends import kernels_beside
from hashweave.backends.reference.split import join, split
from hashweave.backends.rows import RowGradient, is_capturing
from hashweave.backends.rule import Rule, Scaling, Trained
from hashweave.memory import row_width
from hashweave.ops.sparse_gradient import SparseGradient
from hashweave.ops.step import Update, apply_updates, coo_rows
from hashweave.optim.in_backward import BackwardStepHandle, BackwardSteps, check_not_enrolled
from hashweave.optim.settings import check_group, check_parameter
from hashweave.optim.state import LOW_BITS, Moments, ready_parts, restored_state

Group = dict[str, Any]
Model = TypeVar("Model", bound=torch.nn.Module)

# torch's own wrapper imports its compiler, which takes seconds.
_add_param_group = never_compiled(inspect.unwrap(torch.optim.Optimizer.add_param_group))


@with_step_hooks
def _step_with_hooks(optimizer: "FusedOptimizer", closure: Callable[[], Any] | None = None) -> Any:
    return optimizer._step_after(closure)


def _sparse_rows(parameter: Tensor, grad: Tensor, moments: Moments, on_reference: bool) -> RowGradient:
    width = (row_width(parameter) or 1) if moments.rowwise else None
    if isinstance(grad, SparseGradient):
        rows = grad.rows()
        if rows is not None and width in (None, rows.values.shape[1]):
            return rows
        grad = grad.coo()
    return coo_rows(grad, width, kernels_beside(parameter, on_reference))


class FusedOptimizer(torch.optim.Optimizer, ABC):
    # GradScaler then leaves `grad_scale` and `found_inf` here, on the device, and does not wait for them.
    _step_supports_amp_scaling = True

    @abstractmethod
    def _rule(self, group: Group) -> Rule: ...

    @abstractmethod
    def _moments(self, group: Group) -> Moments: ...

    def _check_group(self, group: Group) -> None:
        check_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters with their own settings.

        Args:
            param_group: A dict with "params", and any settings that differ from the defaults.

        Raises:
            TypeError: If a setting is no number.
            ValueError: If a setting is out of range, or a parameter stands twice.
        """
        _add_param_group(self, param_group)
        try:
            self._check_group(self.param_groups[-1])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def _group_of(self, parameter: Tensor) -> Group | None:
        for group in self.param_groups:
            if id(parameter) in map(id, group["params"]):
                return group
        return None

    def _updates(
        self, parameter: Tensor, grad: Tensor | RowGradient, moments: Moments, on_reference: bool
    ) -> list[Update]:
        check_parameter(parameter)
        if isinstance(grad, Tensor):
            if grad.shape != parameter.shape or grad.device != parameter.device:
                raise ValueError(
                    f"a parameter is {list(parameter.shape)} on {parameter.device}, "
                    f"but its gradient is {list(grad.shape)} on {grad.device}"
                )
            if grad.is_sparse:
                grad = _sparse_rows(parameter, grad, moments, on_reference)
        rows = grad if isinstance(grad, RowGradient) else None
        values = grad.values if isinstance(grad, RowGradient) else grad
        values = values.float() if values.dtype == torch.float16 else values
        state = ready_parts(self.state[parameter], parameter, moments)
        return [Update(Trained(parameter, values, *state), rows)]

    def _checked_rule(self, group: Group, updates: list[Update]) -> Rule:
        rule = self._rule(group)
        lr_is_live = isinstance(rule.lr, Tensor) and rule.lr.is_cuda
        if "initial_lr" in group and not lr_is_live and updates and is_capturing(updates[0].tensor.weight):
            raise RuntimeError(
                "a CUDA graph would keep this learning rate whatever the scheduler does: "
                "pass lr=torch.tensor(..., device='cuda')"
            )
        return rule

    def _scaling(self) -> Scaling:
        scale = getattr(self, "grad_scale", None)
        found_inf = getattr(self, "found_inf", None)
        return Scaling(scale, found_inf if isinstance(found_inf, Tensor) else None)

    def _step_all(self) -> None:
        on_reference = backends.override.reference
        planned = []
        for group in self.param_groups:  # all of them first, so that an error leaves no step half taken
            check_not_enrolled(self, group["params"])
            moments = self._moments(group)
            updates = [
                update
                for parameter in group["params"]
                if parameter.grad is not None and parameter.numel()
                for update in self._updates(parameter, parameter.grad, moments, on_reference)
            ]
            planned.append((self._checked_rule(group, updates), updates))
        for rule, updates in planned:
            apply_updates(rule, updates, self._scaling(), on_reference)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. After an error, none has changed.

        Args:
            closure: A function that computes the loss and its gradients anew.

        Returns:
            The closure's result, or None.

        Raises:
            TypeError: If a parameter is float16, sharded or not dense.
            ValueError: If a gradient does not suit its parameter or this optimizer.
            RuntimeError: If a CUDA graph would replay the step wrongly, or it conflicts with
                `step_in_backward`.
        """
        if self._has_listeners():
            return _step_with_hooks(self) if closure is None else _step_with_hooks(self, closure)
        return self._step_after(closure)

    # torch would wrap every step in a profiler's range, which takes a twentieth of a small batch's time.
    step.hooked = CAN_SKIP_STEP_WRAPPER  # type: ignore[attr-defined]

    @never_compiled
    def _has_listeners(self) -> bool:
        return may_have_step_hooks(self) or is_watched()

    @never_compiled
    def _step_after(self, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            with torch.no_grad():
                self._step_all()
        except BaseException:
            for name in ("grad_scale", "found_inf"):  # GradScaler would leave them for every later step
                vars(self).pop(name, None)
            raise
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, without torch's wrappers, which take longer than a small step's kernels.

        Args:
            set_to_none: Drops the gradients. If False, they are filled with zeros.
        """
        if not set_to_none:
            super().zero_grad(set_to_none=False)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def full_precision(self, parameter: Tensor) -> Tensor:
        """Read a parameter's exact value, including the bits that bfloat16 keeps in the optimizer's state.

        Args:
            parameter: One of this optimizer's parameters.

        Returns:
            A copy, which is float32 for a bfloat16 parameter.

        Raises:
            ValueError: If the optimizer does not hold the parameter.
        """
        if self._group_of(parameter) is None:
            raise ValueError("this tensor is not among the optimizer's parameters")
        value = parameter.detach()
        low_bits = self.state.get(parameter, {}).get(LOW_BITS)
        if value.dtype != torch.bfloat16:
            return value.clone()
        return value.float() if low_bits is None else join(value, low_bits.to(value.device))

    def to_bfloat16(self, model: Model) -> Model:
        """Cast a model as `model.bfloat16()` does, but keep the bits that it loses in the optimizer's state.

        Trainable parameters of other optimizers are left as they are, for those to convert.

        Args:
            model: The model, which is changed in place.

        Returns:
            The model.

        Raises:
            TypeError: If a parameter is neither float32 nor bfloat16.
            ValueError: If the optimizer holds none of the model's parameters.

        Examples:
            >>> model = torch.nn.Linear(2, 2)
            >>> exact = model.weight.detach().clone()
            >>> optimizer = hw.optim.SGD(model.parameters())
            >>> optimizer.to_bfloat16(model).weight.dtype
            torch.bfloat16
            >>> torch.equal(optimizer.full_precision(model.weight), exact)
            True
        """
        held = {parameter for group in self.param_groups for parameter in group["params"]}
        others: set[Any] = {parameter for parameter in model.parameters() if parameter.requires_grad} - held
        held &= set(model.parameters())
        if not held:
            raise ValueError("none of the model's parameters is among this optimizer's")
        unfit = {parameter.dtype for parameter in held} - {torch.float32, torch.bfloat16}
        if unfit:
            raise TypeError(f"to_bfloat16 keeps float32 values exactly, but the model has {unfit.pop()} ones")
        others |= {parameter.grad for parameter in others if parameter.grad is not None}

        def convert(tensor: Tensor) -> Tensor:
            if tensor in held and tensor.dtype == torch.float32:
                rounded, self.state[tensor][LOW_BITS] = split(tensor.detach())
                return rounded
            return tensor.bfloat16() if tensor.is_floating_point() and tensor not in others else tensor

        convert_tensors(model, convert)
        # The rest of the state too: torch's distributed checkpoints load only what a non-empty state has.
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter in held and parameter.requires_grad:
                    ready_parts(self.state[parameter], parameter, self._moments(group))
        return model

    def step_in_backward(self, layer: torch.nn.Module) -> BackwardStepHandle:
        """Have each later backward step a module's embeddings and IndexLinears, and leave them no gradient.

        Args:
            layer: Such a layer, or a module that holds some.

        Returns:
            A handle, whose `remove()` undoes this.

        Raises:
            TypeError: If the module has no such layer, or the optimizer is `Lamb`.
            ValueError: If the optimizer does not hold the layers' weights.
            RuntimeError: If the result would differ from that of an ordinary step.

        Examples:
            >>> layer = hw.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False)
            >>> handle = hw.optim.SGD(layer.parameters(), lr=0.25).step_in_backward(layer)
            >>> layer(torch.tensor([2])).sum().backward()
            >>> layer.weight.flatten().tolist(), layer.weight.grad
            ([1.0, 1.0, 0.75], None)
            >>> handle.remove()
        """
        if "_backward_steps" not in vars(self):
            self._backward_steps = BackwardSteps(self)
        return self._backward_steps.enrol(layer)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a saved state. Unlike torch's method, this does not cast it to each parameter's dtype.

        Args:
            state_dict: What `state_dict()` gave, of this kind of optimizer or of torch's of the same name.

        Raises:
            ValueError: If it is another kind of optimizer's, or does not fit the parameters.
        """
        states: dict[Tensor, dict[str, Any]] = {}

        def set_aside(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups = saved["param_groups"]
            if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
                return saved  # torch names this error
            for group, live_group in zip(groups, self.param_groups, strict=True):
                foreign = [name for name in self._identifying_settings() if name not in group]
                if foreign:
                    raise ValueError(f"the state_dict is another kind of optimizer's: it lacks {foreign}")
                for key, parameter in zip(group["params"], live_group["params"], strict=True):
                    if key in saved["state"]:
                        state = restored_state(saved["state"][key], parameter, self._moments(group))
                        # A float32 run's state has no low bits, and leaves those that to_bfloat16 kept.
                        low_bits = self.state.get(parameter, {}).get(LOW_BITS)
                        states[parameter] = state if low_bits is None else {LOW_BITS: low_bits} | state
            return saved | {"state": {}, "param_groups": [self.defaults | group for group in groups]}

        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _identifying_settings(self) -> list[str]:
        return [
            name
            for name in ("momentum", "lr_decay", "betas", "amsgrad", "bias_correction")
            if name in self.defaults
        ]
