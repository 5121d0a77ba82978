"""A parameter's optimizer state: what it holds, and how it is made and restored."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hashweave.backends.lookup import sum_dtype
from hashweave.backends.rows import is_capturing
from hashweave.memory import row_width
from hashweave.pages import on_huge_pages

LOW_BITS = "low_bits"
STEP = "step"
_ROWS_MAY_HAVE_CHANGED = ". A memory's rows follow its layers' chunks: was a layer added, or a scheme loaded?"


class Moments(NamedTuple):
    """The names in the state of a rule's moments, which are torch's, or None for those that it lacks."""

    first: str | None = None
    second: str | None = None
    peak: str | None = None
    second_start: float = 0.0
    rowwise: bool = False


Part = tuple[str | None, tuple[int, ...], torch.dtype, float]  # a name, shape, dtype and first value


def _parts(parameter: Tensor, moments: Moments) -> tuple[Part, ...]:
    """Describe each tensor of a parameter's state, in the order of Trained's fields."""
    shape = parameter.shape
    dtype = parameter.dtype
    wide = sum_dtype(dtype)
    second_shape: tuple[int, ...] = shape
    if moments.rowwise:
        second_shape = (-(-shape[0] // (row_width(parameter) or 1)),) if len(shape) == 1 else shape[:1]
    return (
        (LOW_BITS if dtype == torch.bfloat16 else None, shape, torch.int16, 0),
        (moments.first, shape, wide, 0),
        (moments.second, second_shape, wide, moments.second_start),
        (moments.peak, shape, wide, 0),
        (STEP, (), torch.int64, 0),
    )


@torch.inference_mode(False)
@torch.no_grad()
def _made(part: Part, value: Any, parameter: Tensor) -> Tensor:
    """New state, or a copy of `value`. It has the parameter's layout, so that kernels treat both as flat."""
    name, shape, dtype, start = part
    if is_capturing(parameter):
        raise RuntimeError(
            "take one step before capturing a CUDA graph, or each replay would reset the state"
        )
    like = shape == parameter.shape
    buffer = torch.empty_like(parameter, dtype=dtype) if like else parameter.new_empty(shape, dtype=dtype)
    on_huge_pages(buffer)
    if value is None:
        return buffer.fill_(start)
    value = torch.as_tensor(value)
    if value.shape != shape:
        raise ValueError(
            f"the state's {name} is {list(value.shape)}, but a parameter of {list(parameter.shape)} "
            f"needs {list(shape)}{'' if like else _ROWS_MAY_HAVE_CHANGED}"
        )
    if name == LOW_BITS and value.dtype != dtype:
        raise ValueError(f"the state's {name} must be int16, not {value.dtype}. Was the state_dict cast?")
    return buffer.copy_(value)


def ready_parts(state: dict[str, Any], parameter: Tensor, moments: Moments) -> list[Any]:
    """Return the state for a kernel, making anew what is missing or has another dtype, shape or device."""
    device = parameter.device
    ready = []
    for part in _parts(parameter, moments):
        name, shape, dtype, _ = part
        value = None
        if name is not None:
            value = state.get(name)
            if value is None or value.dtype != dtype or value.shape != shape or value.device != device:
                value = _made(part, value, parameter)
                state[name] = value
        ready.append(value)
    if ready[0] is None:
        state.pop(LOW_BITS, None)
    return ready


def restored_state(saved: dict[str, Any], parameter: Tensor, moments: Moments) -> dict[str, Any]:
    if LOW_BITS in saved and parameter.dtype != torch.bfloat16:
        raise ValueError(
            f"the state holds the low bits of a bfloat16 parameter, but this one is {parameter.dtype}. "
            "Convert the model with optimizer.to_bfloat16(model) before loading it and the optimizer"
        )
    state = {name: value for name, value in saved.items() if value is not None}
    if "momentum_buffer" in state:
        moments = moments._replace(first="momentum_buffer")  # also while the momentum is 0
        state.setdefault(STEP, 1)  # torch's SGD counts no steps
    parts = (part for part in _parts(parameter, moments) if part[0] in state)
    return state | {str(part[0]): _made(part, state[str(part[0])], parameter) for part in parts}
