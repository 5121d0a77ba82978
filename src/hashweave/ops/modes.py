"""What torch is doing around a call, and whether a kernel can take its tensors as they are."""

import sys

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hashweave.backends import device_type_of

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_watched() -> bool:
    """By a mode, a tracer or a profiler."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def is_transformed() -> bool:
    """By torch.func, or for a forward-mode derivative."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    """A tracer's tensors must not be kept for later calls."""
    return torch.compiler.is_compiling() or bool(torch._C._len_torch_dispatch_stack())


def are_readable(*tensors: Tensor | None) -> bool:
    """Their memory holds their values, so a kernel can read them without the dispatcher."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES
            or not torch._C._has_storage(tensor)  # as under vmap
            or tensor._is_zerotensor()
            or tensor.is_neg()
        ):
            return False
    return True


def is_plain(grad: Tensor) -> bool:
    """A kernel can read this gradient, and nothing traces or differentiates it."""
    return not (torch.is_grad_enabled() or is_traced()) and are_readable(grad)


def autograd_is_compiled() -> bool:
    return getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "in_compiled_autograd_region", False)


def is_in_plain_backward(grad: Tensor) -> bool:
    """And autograd's own engine is running, so that work can be left for its end."""
    return is_plain(grad) and torch._C._current_graph_task_id() != -1 and not autograd_is_compiled()


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matmul would take this tensor."""
    device_type, dtype = device_type_of(tensor), tensor.dtype
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return dtype
    return (
        torch.get_autocast_dtype(device_type) if dtype.is_floating_point and dtype != torch.float64 else dtype
    )


def autocast(tensor: Tensor) -> Tensor:
    dtype = autocast_dtype(tensor)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


def needs_autograd() -> bool:
    return torch.is_grad_enabled() or forward_ad._current_level >= 0
