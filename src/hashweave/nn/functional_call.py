"""Makes `torch.func.functional_call` restore shared memories, and refuse weights of another addressing."""

import torch
from torch import Tensor
from torch.nn import Module

from hashweave._compat import extend_functional_call
from hashweave.memory import Memory
from hashweave.nn.hashed import AddressedLayer, live_layers, memory_weight_of
from hashweave.nn.index_linear import IndexLinear
from hashweave.ops.modes import are_readable


def _location(tensor: object) -> tuple[torch.device, int] | None:
    """Return where a tensor's values start, which its detached views share, or None if it has no values."""
    if not isinstance(tensor, Tensor):
        return None
    tensor = torch.func.debug_unwrap(tensor)  # only its address is read, which no transform changes
    if not are_readable(tensor) or tensor.layout != torch.strided or not tensor.data_ptr():
        return None
    return tensor.device, tensor.data_ptr()


def _check_addressing(model: Module, tensors: dict[str, Tensor]) -> None:
    """Raise if a memory is given another model's weight, whose layers read it at other addresses.

    A copy of that weight cannot be traced to its model, and passes.
    """
    layers = live_layers()
    if not layers:
        return
    modules = dict(model.named_modules(remove_duplicate=False))
    given: dict[Module, Tensor] = {}
    readdressed = set()
    for name, tensor in tensors.items():
        path, _, attribute = name.rpartition(".")
        if attribute == "_extra_state":
            readdressed.add(modules.get(path))
        elif attribute == "weight" and isinstance(modules.get(path), Memory):
            given[modules[path]] = tensor
    for memory, tensor in given.items():
        location = _location(tensor)
        if location is None or location == _location(memory.weight):
            continue
        donors = [layer for layer in layers if _location(memory_weight_of(layer)) == location]
        digests = {layer._addressing_digest() for layer in donors}
        for path, layer in modules.items():
            if not isinstance(layer, AddressedLayer) or layer.memory is not memory or layer in readdressed:
                continue
            if donors and layer._addressing_digest() not in digests:
                raise ValueError(
                    f"functional_call gives {path or 'this layer'} the memory of a model with another "
                    "scheme, scale or admission, which parameters do not carry. Pass that model's "
                    "state_dict(keep_vars=True), or clone the weight to read it as this layer does"
                )


def install() -> None:
    extend_functional_call((Memory, AddressedLayer, IndexLinear), _check_addressing)
