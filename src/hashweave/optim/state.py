"""A parameter's optimizer state: what it holds, and how it is made and restored."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hashweave.backends.lookup import sum_dtype

LOW_BITS, STEP = "low_bits", "step"


class Moments(NamedTuple):
    """The names in the state of a rule's moments, which are torch's, or None for those that it lacks."""

    first: str | None = None
    second: str | None = None
    peak: str | None = None
    second_start: float = 0.0


def _shape_and_dtype(name: str, parameter: Tensor, rowwise: bool) -> tuple[torch.Size, torch.dtype]:
    if name == STEP:
        return torch.Size(), torch.int64
    if name == LOW_BITS:
        return parameter.shape, torch.int16
    return parameter.shape[:1] if rowwise else parameter.shape, sum_dtype(parameter.dtype)


def room_for(name: str, parameter: Tensor, rowwise: bool) -> Tensor:
    """In the parameter's own layout, so that kernels can treat both as flat."""
    shape, dtype = _shape_and_dtype(name, parameter, rowwise)
    if shape == parameter.shape:
        return torch.empty_like(parameter, dtype=dtype)
    return parameter.new_empty(shape, dtype=dtype)


def fits(name: str, value: Tensor, parameter: Tensor, rowwise: bool) -> bool:
    return (value.shape, value.dtype) == _shape_and_dtype(
        name, parameter, rowwise
    ) and value.device == parameter.device


def restored(name: str, value: Any, parameter: Tensor, rowwise: bool) -> Tensor:
    """A copy of saved or outdated state, in the form that the parameter now needs."""
    value, room = torch.as_tensor(value), room_for(name, parameter, rowwise)
    if value.shape != room.shape:
        raise ValueError(
            f"the state's {name} is {list(value.shape)}, but a parameter of {list(parameter.shape)} "
            f"needs {list(room.shape)}"
        )
    if name == LOW_BITS and value.dtype != torch.int16:
        raise ValueError(f"the state's {name} must be int16, not {value.dtype}. Was the state_dict cast?")
    if name == LOW_BITS and parameter.dtype != torch.bfloat16:
        raise ValueError(
            f"the state holds the low bits of a bfloat16 parameter, but this one is {parameter.dtype}. "
            "Convert the model with optimizer.to_bfloat16(model) before loading it and the optimizer"
        )
    return room.copy_(value.detach())
