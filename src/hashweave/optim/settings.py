"""Checks of an optimizer's settings and parameters."""

import math
import numbers
import warnings
from typing import Any

import torch
from torch import Tensor

_TRAINABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float64)
_NOT_NEGATIVE = ("lr", "weight_decay", "eps", "momentum", "lr_decay", "initial_accumulator_value")


def check_group(group: dict[str, Any]) -> None:
    for name in _NOT_NEGATIVE:
        value = group.get(name, 0)
        if not (isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)):
            raise TypeError(f"{name} must be a number or a tensor of one element, not {value!r}")
        if not 0 <= float(value) < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, not {value}")
    betas = group.get("betas", (0, 0))
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers from 0 to below 1, not {betas}")
    if group.get("nesterov") and (group["momentum"] <= 0 or group["dampening"] != 0):
        raise ValueError("nesterov=True needs a momentum, and dampening=0")
    if group.get("differentiable"):
        raise ValueError("a fused step is not differentiable: use torch.optim for differentiable=True")
    if group.get("foreach") or group.get("fused") is False:
        warnings.warn("hashweave's optimizers are always fused, whatever foreach and fused say", stacklevel=5)
    if len(set(group["params"])) != len(group["params"]):
        raise ValueError("a parameter stands twice in one group, and would be stepped twice")


def check_parameter(parameter: Tensor) -> None:
    if hasattr(parameter, "device_mesh"):
        raise TypeError(
            "hashweave's optimizers and step_in_backward take no DTensor, and so no parameter that FSDP2 has "
            "sharded. Use torch.optim, or DistributedDataParallel"
        )
    if hasattr(parameter, "__tensor_flatten__") or parameter.layout != torch.strided or parameter.is_meta:
        raise TypeError("hashweave's optimizers need dense parameters with their own data")
    if parameter.dtype not in _TRAINABLE_DTYPES:
        raise TypeError(
            f"hashweave's optimizers take float32, bfloat16 and float64 parameters, not {parameter.dtype}. "
            "For float16, keep float32 parameters and use autocast"
        )
