"""The state of autograd's engine, of gradient hooks, and of activation checkpointing."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from hashweave._compat.names import find, has, member, unsupported

_task_id = find("torch", "_C._current_graph_task_id")
_will_execute = find("torch", "_C._will_engine_execute_node")
_queue_callback = find("torch", "autograd.Variable._execution_engine.queue_callback")
_set_sequence_nr = find("torch", "_C._FunctionBase._set_sequence_nr")
_current_node = find("torch", "_C._current_autograd_node")
_is_forward_grad_enabled = find("torch", "_C._is_fwd_grad_enabled")
_top_hooks = find("torch", "_C._autograd._top_saved_tensors_default_hooks")
_pop_hooks = find("torch", "_C._autograd._pop_saved_tensors_default_hooks")
_push_hooks = find("torch", "_C._autograd._push_saved_tensors_default_hooks")

_COMPILED_AUTOGRAD = "torch._dynamo.compiled_autograd"
_CHECKPOINT = "torch.utils.checkpoint"
# The variables in which its hooks keep their checkpoint: in the forward, and weakly in the recomputation.
_FORWARD_VARIABLE = "frame"
_RECOMPUTATION_VARIABLE = "target_frame_ref"
_CHECKPOINTED_NORMALIZE = "IndexLinear(normalize=True) under activation checkpointing"

# The next four functions may be called only if this is true. Without it, autograd sums every gradient itself.
CAN_DEFER_TO_END_OF_BACKWARD = all((_task_id, _will_execute, _queue_callback, _set_sequence_nr))
_CAN_SEE_CHECKPOINTS = all(
    (_task_id, _current_node, _is_forward_grad_enabled, _top_hooks, _pop_hooks, _push_hooks)
)

# The running backward's number, or -1 outside one.
backward_id: Callable[[], int] = _task_id
# Whether the running backward reaches a node. It raises for a leaf that `autograd.grad` asks for.
will_execute: Callable[[Any], bool] = _will_execute
# The callback runs on the streams that were current when `backward` was called, and not if that fails.
at_end_of_backward: Callable[[Callable[[], None]], None] = _queue_callback
# Of a custom Function's node. Among those that are ready, the engine runs the highest first.
set_node_priority: Callable[[Any, int], None] = _set_sequence_nr


def autograd_is_compiled() -> bool:
    return getattr(sys.modules.get(_COMPILED_AUTOGRAD), "in_compiled_autograd_region", False)


def can_defer_now() -> bool:
    """Return whether autograd's eager engine is running a backward, so that work can wait for its end."""
    if not CAN_DEFER_TO_END_OF_BACKWARD or _task_id() == -1:
        return False
    compiled = sys.modules.get(_COMPILED_AUTOGRAD)
    return compiled is None or not getattr(compiled, "in_compiled_autograd_region", True)


def bare_apply(function: Any) -> Callable[..., Any]:
    """Return a Function's `apply` without its Python wrapper, which only unwraps torch.func's tensors."""
    return member(super(torch.autograd.Function, function), "apply") or function.apply


def _hooks_beside(register: Callable[[Any], Any]) -> list[Any]:
    """List a tensor's hooks through the handle of a temporary one."""
    with register(lambda _: None) as handle:
        return [hook for key, hook in handle.hooks_dict_ref().items() if key != handle.id]


_HAS_HOOK_DICTS = has(Tensor, "_backward_hooks", "_post_accumulate_grad_hooks")


def gradient_hooks(parameter: Tensor) -> list[Any]:
    """Return the hooks that see a leaf's gradient, before or after it is accumulated."""
    if _HAS_HOOK_DICTS:
        before = parameter._backward_hooks
        after = parameter._post_accumulate_grad_hooks
        return [*(before or {}).values(), *(after or {}).values()] if before or after else []
    if not parameter.requires_grad:
        return []
    before_accumulation = _hooks_beside(parameter.register_hook)
    return before_accumulation + _hooks_beside(parameter.register_post_accumulate_grad_hook)


def python_frames() -> Iterator[FrameType]:
    """Yield this thread's frames, from the innermost outward."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _running_functions() -> list[Any]:
    """Return the contexts of the autograd Functions whose forward is running, except compiled graphs'."""
    contexts = []
    for frame in python_frames():
        code = frame.f_code
        is_compiled = frame.f_globals.get("__name__", "").startswith("torch._functorch")
        if code.co_name == "forward" and code.co_argcount and not is_compiled:
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, torch.autograd.function.FunctionCtx):
                contexts.append(first)
    return contexts


def may_be_checkpointed() -> bool:
    """Return whether activation checkpointing may be recording or recomputing this call."""
    if not _CAN_SEE_CHECKPOINTS:
        modules = (frame.f_globals.get("__name__") for frame in python_frames())
        return _CHECKPOINT in modules or bool(_running_functions())
    # In a backward, under saved-tensor hooks, or in a Function's forward, where forward-mode AD is off.
    return (
        _task_id() != -1
        or _top_hooks(True) is not None
        or not (_is_forward_grad_enabled() or torch.is_inference_mode_enabled())
    )


def _hook_variables(name: str) -> list[Any]:
    """Return a variable of each of torch's active checkpoint hooks, from the innermost outward."""
    stack = []
    while _top_hooks(True) is not None:  # torch shows only the top
        stack.append(_top_hooks(True))
        _pop_hooks()
    for hooks in reversed(stack):
        _push_hooks(*hooks)
    found = []
    for pack, _ in stack:
        if getattr(pack, "__module__", None) == _CHECKPOINT:
            variables = inspect.getclosurevars(inspect.unwrap(pack)).nonlocals
            if _FORWARD_VARIABLE not in variables and _RECOMPUTATION_VARIABLE not in variables:
                raise unsupported(_CHECKPOINTED_NORMALIZE)
            if name in variables:
                found.append(variables[name])
    return found


def is_recomputing() -> bool:
    """Return whether a call that may be checkpointed runs in a backward. Ask this before the next two."""
    if not _CAN_SEE_CHECKPOINTS:
        raise unsupported(_CHECKPOINTED_NORMALIZE)
    return _task_id() != -1


def enclosing_checkpoints() -> list[Any]:
    """Return an object for each checkpoint around this forward. Each lives as long as its graph."""
    return [*_hook_variables(_FORWARD_VARIABLE), *_running_functions()]


def recomputed_checkpoint() -> Any:
    """Return the object that `enclosing_checkpoints` gave for the checkpoint that is being recomputed."""
    references = _hook_variables(_RECOMPUTATION_VARIABLE)
    return references[0]() if references else _current_node()
