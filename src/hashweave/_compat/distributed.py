"""The insides of DistributedDataParallel and FSDP2."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from hashweave._compat.autograd import python_frames
from hashweave._compat.names import find, has, member, require, unsupported

_STEP_UNDER_DDP = "step_in_backward on several ranks"
_KNOWS_RUNNING_DDP = has(DistributedDataParallel, "_active_ddp_module")


def caller_variables(module: str, function: str) -> dict[str, Any] | None:
    """Return a running function's variables, or None. A hook is not told who called it, or with what."""
    for frame in python_frames():
        if frame.f_code.co_name == function and frame.f_globals.get("__name__", "").startswith(module):
            return dict(frame.f_locals)
    return None


def store_of(group: Any) -> Any:
    """Return the key-value store of a process group."""
    feature = "changing a hashed layer's addressing under DistributedDataParallel"
    return require(torch.distributed, "distributed_c10d._get_process_group_store", feature)(group)


def ignored_names(ddp: Any) -> Any:
    """Return the names of the parameters and buffers that DDP leaves alone."""
    return require(ddp, "parameters_to_ignore", "DistributedDataParallel on hashweave's layers")


def is_joining(ddp: Any) -> bool:
    """Return whether DDP is inside `join()`, where ranks may run out of batches at different times."""
    return require(ddp, "_join_config.enable", "IndexLinear(normalize=True) under DistributedDataParallel")


def running_ddp() -> Any:
    """Return the DDP wrapper whose forward is running, or None."""
    if _KNOWS_RUNNING_DDP:
        return DistributedDataParallel._active_ddp_module
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise unsupported(_STEP_UNDER_DDP)
    return None


def reduced_parameters(ddp: Any) -> set[Tensor]:
    """Return the parameters whose gradients DDP averages."""
    buckets = require(ddp, "reducer._get_zeros_like_grad_buckets", _STEP_UNDER_DDP)()
    return {parameter for bucket in buckets for parameter in bucket.parameters()}


def rebuild_reducer(ddp: Any, parameters: set[Tensor]) -> None:
    """Make DDP average exactly these parameters.

    DDP chooses its parameters only when it is built or unpickled: the trainable ones not to be ignored.
    """
    hooks = require(ddp, "_comm_hooks", _STEP_UNDER_DDP)
    ignored = ignored_names(ddp)
    require(ddp, "_remove_autograd_hooks", _STEP_UNDER_DDP)()
    if not parameters:
        return
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    others = {
        f"{module_name}.{name}"  # as DDP spells it, also for the root module
        for module_name, module in ddp.module.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter not in parameters
    }
    try:
        for parameter in frozen:
            parameter.requires_grad_()
        with torch.enable_grad():
            ddp.__setstate__(vars(ddp) | {"parameters_to_ignore": {*ignored, *others}})
    finally:
        ddp.parameters_to_ignore = ignored  # a copy of the wrapper has no optimizer, and must average all
        for parameter in frozen:
            parameter.requires_grad_(False)
    ddp._static_graph_delay_allreduce_enqueued = False  # the new reducer has yet to learn the graph
    ddp._comm_hooks = []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)


def is_fsdp_unit(module: object) -> bool:
    """Return whether `fully_shard` was called on this module."""
    kind = member(sys.modules.get("torch.distributed.fsdp"), "FSDPModule")
    return kind is not None and isinstance(module, kind)


def is_fsdp_managed(module: Module) -> bool:
    """Return whether `fully_shard` was called on this module or on one around it."""
    return bool(member(module, "_is_fsdp_managed_module")) or is_fsdp_unit(module)


def running_fully_shard() -> tuple[list[Module], set[Tensor]] | None:
    """Return the modules and the `ignored_params` of the call of `fully_shard` that is running, or None."""
    arguments = caller_variables("torch.distributed.fsdp", "fully_shard")
    if arguments is None:
        return None
    module = arguments["module"]
    return [module] if isinstance(module, Module) else list(module), arguments["ignored_params"] or set()


def running_fsdp_root() -> Module | None:
    """Return the outermost of the FSDP2 modules whose forward is running."""
    callers = (frame.f_locals.get("self") for frame in python_frames())
    units = [caller for caller in callers if is_fsdp_unit(caller)]
    return units[-1] if units else None


def hide_from_fsdp(module: Module) -> None:
    """Make later calls of `fully_shard` pass over this module, as they do over a replicated one."""
    key = find("torch.distributed._composable.contract", "REGISTRY_KEY")  # FSDP2 has imported it
    if key is None:
        raise unsupported("FSDP2 on a memory")
    vars(module).setdefault(key, {})["replicate"] = None
