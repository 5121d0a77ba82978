"""The insides of modules and optimizers, and of `functional_call`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from hashweave._compat.names import find, has, unsupported

_HAS_DICTS = has(Module(), "_modules", "_parameters", "_buffers")
_HAS_HOOK_DICTS = has(Module(), "_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
_HAS_APPLY = has(Module, "_apply")
_Accessor = find("torch.nn.utils._named_member_accessor", "NamedMemberAccessor")
_global_pre_hooks = find("torch.optim.optimizer", "_global_optimizer_pre_hooks")
_global_post_hooks = find("torch.optim.optimizer", "_global_optimizer_post_hooks")
_profile_hook_step = find("torch.optim", "Optimizer.profile_hook_step")

# If false, torch must wrap an optimizer's `step` itself, so that its hooks run.
CAN_SKIP_STEP_WRAPPER = _profile_hook_step is not None

if _HAS_DICTS:

    def child_of(module: Module, name: str) -> Any:
        """Return a submodule or None, in a tenth of the time of `getattr`."""
        return module._modules.get(name)

    def parameter_of(module: Module, name: str) -> Any:
        """Return a registered parameter, or None if it is absent or a parametrization computes it."""
        return module._parameters.get(name)

else:

    def child_of(module: Module, name: str) -> Any:
        return getattr(module, name, None)

    def parameter_of(module: Module, name: str) -> Any:
        return dict(module.named_parameters(recurse=False, remove_duplicate=False)).get(name)


def may_have_hooks(module: Module) -> bool:
    """Return whether calling the module may do more than run its forward."""
    if not _HAS_HOOK_DICTS:
        return True
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def replace_tensor(module: Module, name: str, tensor: Any) -> None:
    """Replace a parameter or buffer, if possible without the registration hooks, which may move it."""
    if not _HAS_DICTS:
        setattr(module, name, tensor)
    elif name in module._parameters:
        module._parameters[name] = tensor
    else:
        module._buffers[name] = tensor


def convert_tensors(model: Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Pass every parameter, gradient and buffer through `convert`, as `Module.to` does."""
    if not _HAS_APPLY:  # our layers override it, so that their other tensors follow
        raise unsupported("to_bfloat16")
    model._apply(convert)


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an optimizer's step in its hooks and a profiler's range, unless torch will."""
    return _profile_hook_step(step) if CAN_SKIP_STEP_WRAPPER else step


def may_have_step_hooks(optimizer: Any) -> bool:
    if _global_pre_hooks is None or _global_post_hooks is None:
        return True
    return bool(
        _global_pre_hooks
        or _global_post_hooks
        or getattr(optimizer, "_optimizer_step_pre_hooks", True)
        or getattr(optimizer, "_optimizer_step_post_hooks", True)
    )


def mark_as_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning that it was stepped before its optimizer."""
    optimizer._opt_called = True


def may_have_scaled(scaler: Any) -> bool:
    """Return whether a GradScaler may have scaled a loss."""
    return scaler._scale is not None if has(scaler, "_scale") else scaler.is_enabled()


def _refuse_functional_call(kinds: tuple[type, ...]) -> None:
    original = torch.func.functional_call

    @functools.wraps(original)
    def functional_call(module: Module, *arguments: Any, **settings: Any) -> Any:
        if any(isinstance(inner, kinds) for inner in module.modules()):
            raise unsupported("functional_call on hashweave's layers")
        return original(module, *arguments, **settings)

    torch.func.functional_call = functional_call


def extend_functional_call(
    kinds: tuple[type, ...], check: Callable[[Module, dict[str, Tensor]], None]
) -> None:
    """Have `functional_call` run `check` first, and restore modules of these kinds that have several names.

    torch swaps name by name, and so under the second name takes the caller's tensor for the module's. It
    would leave that in the module. There is no hook for this, so its one method is wrapped.
    """
    if not has(_Accessor, "swap_tensors_dict", "get_submodule"):
        _refuse_functional_call(kinds)
        return
    original = _Accessor.swap_tensors_dict

    def swap_tensors_dict(self: Any, named_tensors: dict[str, Tensor], *others: Any, **settings: Any) -> Any:
        # An accessor's second swap only puts the module's tensors back.
        if not torch.compiler.is_compiling() and not hasattr(self, "hashweave_has_checked"):
            self.hashweave_has_checked = True
            check(self.get_submodule(""), named_tensors)
        originals, missing = original(self, named_tensors, *others, **settings)
        first_names: dict[tuple[int, str], str] = {}
        for name in list(originals):
            path, _, attribute = name.rpartition(".")
            module = self.get_submodule(path)
            if isinstance(module, kinds):
                originals[name] = originals[first_names.setdefault((id(module), attribute), name)]
        return originals, missing

    _Accessor.swap_tensors_dict = swap_tensors_dict
