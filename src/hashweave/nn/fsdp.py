"""Makes hashweave's layers train under FSDP2, and refuses what it would get wrong.

It happens as FSDP2 shards a module or swaps a parameter, so a layer's forward does no work for it.
"""

import gc
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from hashweave._compat import hide_from_fsdp, never_compiled, running_fsdp_root, running_fully_shard
from hashweave.memory import Memory, SeesParameterSwaps, inspection_hooks
from hashweave.nn.bag_collection import plan_collections
from hashweave.nn.hashed import layers_reading
from hashweave.nn.wrappers import broadcast_addressing
from hashweave.ops.checks import has_other_ranks
from hashweave.ops.in_backward import receiver_of

_BUFFER = "_hashweave_gathered"  # of a parameter that holds a copy: FSDP2's own tensor
_sharded_names: weakref.WeakKeyDictionary[Module, set[str]] = weakref.WeakKeyDictionary()
# The modules on which `fully_shard` was called with each memory among the `ignored_params`.
_ignored_by: weakref.WeakKeyDictionary[Memory, weakref.WeakSet[Module]] = weakref.WeakKeyDictionary()


def _check_layer(layer: Module) -> None:
    kind = type(layer).__name__
    if getattr(layer, "sparse", False):
        raise ValueError(f"FSDP2 cannot reduce a sparse gradient: build the {kind} with sparse=False")
    if getattr(layer, "normalize", False) or getattr(layer, "max_norm", None) is not None:
        raise ValueError(
            f"FSDP2 would not keep what this {kind}'s normalize or max_norm changes in a forward alike "
            "on all ranks. Use DistributedDataParallel"
        )


def _covers(memory: Memory, modules: Sequence[Module]) -> bool:
    """Return whether the modules hold every layer that reads the memory."""
    inside = {inner for module in modules for inner in module.modules()}
    if not inside.issuperset(layers_reading(memory.weight)):
        gc.collect()  # a layer may be garbage
    return inside.issuperset(layers_reading(memory.weight))


def _check_covers(memory: Memory, modules: Sequence[Module]) -> None:
    """Raise unless the modules hold all the memory's layers. FSDP2 gathers it only for their forward."""
    if not _covers(memory, modules):
        raise ValueError(
            "FSDP2 cannot shard a memory with a module that holds only some of its layers. Call fully_shard "
            "on the whole model. Calls on its blocks need ignored_params={memory.weight}, and the model "
            "then needs the memory as an attribute"
        )


def _prepare_memory(memory: Memory, modules: Sequence[Module], mesh: Any) -> None:
    _check_covers(memory, modules)
    layers = layers_reading(memory.weight)
    for layer in layers:
        _check_layer(layer)
    # FSDP2 copies nothing, but joins the ranks' shards into one memory, which needs one addressing.
    for group in mesh.get_all_groups():
        broadcast_addressing(layers, torch.device(mesh.device_type), group)
    for module in modules:
        plan_collections(module)
    hide_from_fsdp(memory)  # an outer module may hold it too


def _on_sharding(module: Module, name: str, sharded: Any) -> None:
    call = running_fully_shard()
    if call is None:
        return
    modules, _ = call
    if receiver_of(getattr(module, name)) is not None:
        raise ValueError("FSDP2 cannot shard a parameter that step_in_backward steps: remove() its handle")
    if isinstance(module, Memory):
        _prepare_memory(module, modules, sharded.device_mesh)
    else:
        _check_layer(module)
    _sharded_names.setdefault(module, set()).add(name)


def _on_registration(module: Module, name: str, parameter: Tensor | None) -> None:
    if not isinstance(module, SeesParameterSwaps) or parameter is None:
        return
    is_sharded = hasattr(parameter, "device_mesh")
    if name not in _sharded_names.get(module, ()):
        if is_sharded:
            _on_sharding(module, name, parameter)
        return
    # FSDP2 frees a gathered parameter by resizing its storage, which torch forbids for good once NumPy has
    # seen that. So the CPU kernels get a copy.
    previous = getattr(module, name)
    if is_sharded and hasattr(previous, _BUFFER):
        previous.data = vars(previous).pop(_BUFFER)
    elif not is_sharded and parameter.is_cpu and not hasattr(parameter, _BUFFER):
        setattr(parameter, _BUFFER, parameter.data)
        with torch.inference_mode(False):
            parameter.data = parameter.data.clone()


class _IgnoredMemoryCheck:
    """A forward pre-hook of a module that was sharded with a memory among its `ignored_params`.

    An outer `fully_shard` does not look inside that module. Unless it finds the memory elsewhere, nothing
    averages the memory's gradient, and each rank trains a different copy.
    """

    def __init__(self, module: Module, memory: Memory) -> None:
        self.memory = memory
        self.handle = module.register_forward_pre_hook(self)

    @never_compiled
    def __call__(self, module: Module, _: Any) -> None:
        memory = self.memory
        if memory not in _sharded_names:
            weight = memory.weight
            if not (torch.is_grad_enabled() and weight.requires_grad) or receiver_of(weight) is not None:
                return  # no gradient is left unaveraged now, though a later call's may be
            root = running_fsdp_root() or module
            is_deliberate = root in _ignored_by.get(memory, ()) and _covers(memory, [root])
            if not is_deliberate:
                raise RuntimeError(
                    "FSDP2 ignores this memory, so each rank would train a different copy. Make the memory "
                    "an attribute of the whole model, and call fully_shard on that after its blocks"
                )
        self.handle.remove()


def _on_inspection(memory: Memory) -> None:
    call = running_fully_shard() if has_other_ranks() else None
    if call is None:
        return
    modules, ignored = call
    if memory.weight not in ignored:
        return
    checked = _ignored_by.setdefault(memory, weakref.WeakSet())
    for module in modules:
        if module not in checked:
            checked.add(module)
            _IgnoredMemoryCheck(module, memory)


def install() -> None:
    inspection_hooks.append(_on_inspection)
    torch.nn.modules.module.register_module_parameter_registration_hook(_on_registration)
