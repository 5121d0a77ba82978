"""First values for a model that was built on the meta device.

The model's own initialisers run on a twin, so that they touch no real value and a failure changes nothing.
"""

import copy
import inspect
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hashweave._compat import replace_tensor, watch_initializers
from hashweave.compression.stds import StdTracker


class InitialValues(NamedTuple):
    values: dict[Tensor, Tensor]  # for each meta tensor that stays in the model
    stds: dict[Tensor, float]  # of each meta weight that is hashed, where its initialiser showed one


def _named_tensors(model: nn.Module, recurse: bool = True) -> dict[str, Tensor]:
    parameters = model.named_parameters(recurse=recurse, remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(recurse=recurse, remove_duplicate=False)])


def _unset_mark(dtype: torch.dtype) -> float | int:
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return False if dtype == torch.bool else torch.iinfo(dtype).max


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.isnan().any():
        return True
    return tensor.numel() > 0 and bool((tensor == _unset_mark(tensor.dtype)).all())


def _move_noted_devices(model: nn.Module, device: torch.device) -> None:
    """Replace meta devices that modules have noted. TorchRec initialises nothing while its own is meta."""
    for module in model.modules():
        vars(module).update(
            {
                name: device
                for name, value in vars(module).items()
                if isinstance(value, torch.device) and value.type == "meta"
            }
        )


def _initialise(twin: nn.Module) -> None:
    """Run the initialisers of torch's convention, and then those of Hugging Face's."""

    def reset(module: nn.Module) -> None:
        getattr(module, "reset_parameters", getattr(module, "_reset_parameters", lambda: None))()

    twin.apply(reset)
    for module in twin.modules():
        initialise = getattr(module, "_init_weights", None)
        if callable(initialise):
            module.apply(initialise) if inspect.signature(initialise).parameters else initialise()


def first_values(model: nn.Module, hashed: set[Tensor], device: torch.device) -> InitialValues:
    tensors = _named_tensors(model)
    if not any(tensor.is_meta for tensor in tensors.values()):
        return InitialValues({}, {})
    stand_ins: dict[int, Any] = {}
    for tensor in set(tensors.values()):
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        if tensor.is_meta and tensor not in hashed:
            blank = torch.full_like(blank, _unset_mark(tensor.dtype), device=device)
        is_parameter = isinstance(tensor, nn.Parameter)
        stand_ins[id(tensor)] = nn.Parameter(blank, tensor.requires_grad) if is_parameter else blank
    twin = copy.deepcopy(model, stand_ins)
    _move_noted_devices(twin, device)
    tracker = StdTracker()
    with torch.no_grad(), device, watch_initializers(tracker.record):
        _initialise(twin)

    drawn = _named_tensors(twin)
    start = InitialValues({}, {})
    unset = [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_meta and name not in ("_constants", "_fixed_memory")
    ]
    for name, tensor in tensors.items():
        if tensor.is_meta and tensor not in hashed:
            start.values[tensor] = drawn[name]
            unset += [name] * _is_unset(drawn[name])
        elif tensor.is_meta:
            std = tracker.std_of(drawn[name])
            if std:
                start.stds[tensor] = std
    if unset:
        raise ValueError(
            f"{', '.join(unset[:5])}{' and more' * (len(unset) > 5)}: on the meta device, and no "
            "reset_parameters() sets them as parameters or buffers. Give their modules one, or build them "
            "on a real device"
        )
    return start


def adopt(model: nn.Module, values: dict[Tensor, Tensor], device: torch.device) -> None:
    _move_noted_devices(model, device)
    for module in model.modules():
        for name, old in _named_tensors(module, recurse=False).items():
            if old in values:
                replace_tensor(module, name, values[old])
