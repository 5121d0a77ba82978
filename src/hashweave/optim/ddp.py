"""Keeps parameters that are stepped in the backward out of DDP's buckets, where each would travel whole."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from hashweave.ops.in_backward import receiver_of


class _Buckets:
    """The parameters that a wrapper was built to average, and those of them that it now leaves out."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        buckets = ddp.reducer._get_zeros_like_grad_buckets()
        self.parameters = {parameter for bucket in buckets for parameter in bucket.parameters()}
        self.excluded: set[Tensor] = set()


_wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, _Buckets] = weakref.WeakKeyDictionary()


def enter_running_ddp() -> Any:
    """For a forward inside a wrapper's: takes its enrolled parameters out, and returns its process group."""
    ddp = DistributedDataParallel._active_ddp_module
    if ddp is None:
        return None
    if ddp not in _wrappers:
        _wrappers[ddp] = _Buckets(ddp)
        update_exclusions()
    return ddp.process_group


def update_exclusions() -> None:
    """After a parameter has been enrolled or released."""
    for ddp, buckets in list(_wrappers.items()):
        excluded = {parameter for parameter in buckets.parameters if receiver_of(parameter) is not None}
        if excluded != buckets.excluded:
            buckets.excluded = excluded
            _rebuild_reducer(ddp, buckets.parameters - excluded)


def _rebuild_reducer(ddp: DistributedDataParallel, parameters: set[Tensor]) -> None:
    """DDP chooses its parameters only when it is built or unpickled: the trainable ones not to be ignored."""
    ddp._remove_autograd_hooks()
    if not parameters:
        return
    ignored = ddp.parameters_to_ignore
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
    hooks = ddp._comm_hooks
    ddp._comm_hooks = []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
