"""What torch is doing around a call: modes, tracers, transforms and the compiler."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hashweave._compat.names import find, has, member

_dispatch_stack_size = find("torch", "_C._len_torch_dispatch_stack")
_has_function_mode = find("torch", "_C._is_torch_function_mode_enabled")
_is_jit_tracing = find("torch", "_C._is_tracing") or torch.jit.is_tracing
_is_profiling = find("torch", "_C._autograd._profiler_enabled")
_set_eval_frame = find("torch._C._dynamo.eval_frame", "set_eval_frame")
_disable_dynamo = find("torch", "_disable_dynamo")
_TensorGuards = find("torch._C._dynamo.guards", "TensorGuards")
_TorchDispatchMode: Any = find("torch.utils._python_dispatch", "TorchDispatchMode") or object
_HAS_EXPORT_FLAG = has(torch.compiler, "_is_exporting_flag")

CAN_SEE_DISPATCH_MODES = _dispatch_stack_size is not None

# Both only save time or spare a wrapper, so doing nothing is a safe substitute.
below_autograd = find("torch", "_C._AutoDispatchBelowAutograd") or contextlib.nullcontext
outside_transforms = find("torch", "_C._DisableFuncTorch") or contextlib.nullcontext

is_deterministic: Callable[[], bool] = (
    find("torch", "_C._get_deterministic_algorithms") or torch.are_deterministic_algorithms_enabled
)


class DispatchMode(_TorchDispatchMode):
    """Sees the operators inside a `with` block. If torch has no such modes, the block raises TypeError."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would spend seconds on importing the compiler


def _assume_so() -> bool:
    """Stand in for a missing test whose true answer selects the slow, general path."""
    return True


_dispatch_stack_size = _dispatch_stack_size or _assume_so
_has_function_mode = _has_function_mode or _assume_so
_is_profiling = _is_profiling or _assume_so


def is_watched() -> bool:
    """Return whether a mode, a tracer or a profiler may be observing operators."""
    return bool(_dispatch_stack_size() or _has_function_mode() or _is_jit_tracing() or _is_profiling())


def is_traced() -> bool:
    """Return whether a tracer may be running. Its tensors must not be kept for later calls."""
    return torch.compiler.is_compiling() or bool(_dispatch_stack_size())


class _TransformProbe(torch.autograd.Function):
    """torch.func refuses a Function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _probe_transforms() -> bool:
    if torch.compiler.is_compiling():
        return False
    try:
        _TransformProbe.apply()
    except RuntimeError:
        return True
    return False


are_transforms_active: Callable[[], bool] = (
    find("torch", "_C._are_functorch_transforms_active") or _probe_transforms
)

if has(forward_ad, "_current_level"):

    def is_forward_ad_active() -> bool:
        """Return whether a forward-mode derivative is being taken."""
        return forward_ad._current_level >= 0

else:
    _PROBE = torch.empty(0, device="cpu")

    def is_forward_ad_active() -> bool:
        # Outside a dual level, `unpack_dual` gives its argument back. Inside one it makes a view.
        return not torch.compiler.is_compiling() and forward_ad.unpack_dual(_PROBE).primal is not _PROBE


def is_exporting() -> bool:
    """Return whether torch.export is tracing. In torch 2.11, the public test is also true under compile."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that torch.compile traces neither it nor anything that it calls.

    When torch.compile gives up on a frame it still traces those below, and fails in a kernel's launch.
    `torch.compiler.disable` prevents that too, but spends seconds on importing the compiler.
    """
    if _set_eval_frame is None or _disable_dynamo is None:
        return torch.compiler.disable(function)
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return disabled(*arguments)
        previous = _set_eval_frame(None)  # all that `disabled` would do here, in a tenth of its time
        try:
            return function(*arguments)
        finally:
            _set_eval_frame(previous)

    return call


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """Return a test that other tensors differ from these in values alone, or None if torch has none."""
    if _TensorGuards is None:
        return None
    try:
        return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (TypeError, AttributeError):
        return None


def is_inductor_loaded() -> bool:
    return "torch._inductor.compile_fx" in sys.modules


def add_inductor_rewrite(operator: Any, applies: Callable[[Any], bool], rewrite: Callable[..., None]) -> bool:
    """Have Inductor's last pass rewrite some calls of a binary operator. Return whether it will."""
    passes = find("torch._inductor.fx_passes.post_grad", "pass_patterns")
    matcher = member(sys.modules.get("torch._inductor"), "pattern_matcher")
    if passes is None or not has(matcher, "Arg", "CallFunction", "register_graph_pattern"):
        return False
    try:
        pattern = matcher.CallFunction(operator, matcher.Arg(), matcher.Arg())
        matcher.register_graph_pattern(pattern, applies, pass_dict=passes[-1])(rewrite)
    except (AttributeError, TypeError):
        return False
    return True
