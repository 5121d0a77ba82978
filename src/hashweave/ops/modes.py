"""What torch is doing around a call, and whether a kernel can take its tensors as they are."""

import torch
from torch import Tensor

from hashweave._compat import (
    are_transforms_active,
    can_defer_now,
    has_storage,
    is_forward_ad_active,
    is_traced,
    is_zero_tensor,
)
from hashweave.backends import device_type_of

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Return whether torch.func or a forward-mode derivative is active."""
    return are_transforms_active() or is_forward_ad_active()


def are_readable(*tensors: Tensor | None) -> bool:
    """Return whether each tensor's storage holds its values, so that a kernel can read it directly."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES
            or not has_storage(tensor)  # as under vmap
            or is_zero_tensor(tensor)
            or tensor.is_neg()
        ):
            return False
    return True


def is_plain(grad: Tensor) -> bool:
    """Return whether a kernel can read this gradient, and nothing traces or differentiates it."""
    return not (torch.is_grad_enabled() or is_traced()) and are_readable(grad)


def is_in_plain_backward(grad: Tensor) -> bool:
    """Return whether the gradient is plain, and work can be left for the end of this backward."""
    return is_plain(grad) and can_defer_now()


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matmul would take this tensor."""
    device_type = device_type_of(tensor)
    dtype = tensor.dtype
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return dtype
    return (
        torch.get_autocast_dtype(device_type) if dtype.is_floating_point and dtype != torch.float64 else dtype
    )


def autocast(tensor: Tensor) -> Tensor:
    dtype = autocast_dtype(tensor)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


def needs_autograd() -> bool:
    return torch.is_grad_enabled() or is_forward_ad_active()
