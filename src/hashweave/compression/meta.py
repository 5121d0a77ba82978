"""First values for a model that was built on the meta device.

The model's own initialisers run on a twin, so that they touch no real value and a failure changes nothing.
"""

import copy
import inspect
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten


class Start(NamedTuple):
    values: dict[Tensor, Tensor]  # for each meta tensor that stays in the model
    spreads: dict[Tensor, float]  # of each meta weight that is hashed, where its initialiser showed one


class _SpreadWatcher(TorchDispatchMode):
    """Notes the root mean square of the draw that each whole meta tensor was last given."""

    def __init__(self) -> None:
        super().__init__()
        self.spreads: dict[int, float] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if func._schema.is_mutable and isinstance(args[0], Tensor) else None
        if target is not None and target.is_meta and target.nbytes == target.untyped_storage().nbytes():
            key, given = target.untyped_storage()._cdata, args[1:3]
            first, second = list(given) + [0.0, 1.0][len(given) :]  # the defaults of both draws
            before = self.spreads.pop(key, None)
            if func is _aten.normal_.default:
                self.spreads[key] = math.hypot(first, second)
            elif func is _aten.uniform_.default:
                self.spreads[key] = math.sqrt((first**2 + first * second + second**2) / 3)
            elif func is _aten.mul_.Tensor and before is not None and isinstance(first, int | float):
                self.spreads[key] = before * abs(first)
        return func(*args, **(kwargs or {}))


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )


def _unset_mark(dtype: torch.dtype) -> float | int:
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return False if dtype == torch.bool else torch.iinfo(dtype).max


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.isnan().any():
        return True
    return tensor.numel() > 0 and bool((tensor == _unset_mark(tensor.dtype)).all())


def _initialise(twin: nn.Module) -> None:
    """By torch's convention, and then by Hugging Face's."""

    def reset(module: nn.Module) -> None:
        getattr(module, "reset_parameters", getattr(module, "_reset_parameters", lambda: None))()

    twin.apply(reset)
    for module in twin.modules():
        if callable(initialise := getattr(module, "_init_weights", None)):
            module.apply(initialise) if inspect.signature(initialise).parameters else initialise()


def first_values(model: nn.Module, hashed: set[Tensor], device: torch.device) -> Start:
    tensors = _named_tensors(model)
    if not any(tensor.is_meta for tensor in tensors.values()):
        return Start({}, {})
    stand_ins: dict[int, Any] = {}
    for tensor in set(tensors.values()):
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        if tensor.is_meta and tensor not in hashed:
            blank = torch.full_like(blank, _unset_mark(tensor.dtype), device=device)
        is_parameter = isinstance(tensor, nn.Parameter)
        stand_ins[id(tensor)] = nn.Parameter(blank, tensor.requires_grad) if is_parameter else blank
    twin = copy.deepcopy(model, stand_ins)
    with torch.no_grad(), device, _SpreadWatcher() as watcher:
        _initialise(twin)

    drawn, start = _named_tensors(twin), Start({}, {})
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
        elif tensor.is_meta and (spread := watcher.spreads.get(drawn[name].untyped_storage()._cdata)):
            start.spreads[tensor] = spread
    if unset:
        raise ValueError(
            f"{', '.join(unset[:5])}{' and more' * (len(unset) > 5)}: on the meta device, and no "
            "reset_parameters() sets them as parameters or buffers. Give their modules one, or build them "
            "on a real device"
        )
    return start


def adopt(model: nn.Module, values: dict[Tensor, Tensor]) -> None:
    for module in model.modules():
        tensors: Any
        for tensors in (module._parameters, module._buffers):
            tensors.update({name: values[old] for name, old in tensors.items() if old in values})
