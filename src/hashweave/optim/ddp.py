"""Keeps parameters that are stepped in the backward out of DDP's buckets, where each would travel whole."""

import weakref
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from hashweave._compat import rebuild_reducer, reduced_parameters, running_ddp
from hashweave.ops.in_backward import receiver_of


class _Buckets:
    """The parameters that a wrapper was built to average, and those of them that it now leaves out."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.parameters = reduced_parameters(ddp)
        self.excluded: set[Tensor] = set()


_wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, _Buckets] = weakref.WeakKeyDictionary()


def enter_running_ddp() -> Any:
    """Exclude enrolled parameters from the DDP wrapper that is running, and return its process group."""
    ddp = running_ddp()
    if ddp is None:
        return None
    if ddp not in _wrappers:
        _wrappers[ddp] = _Buckets(ddp)
        update_exclusions()
    return ddp.process_group


def update_exclusions() -> None:
    """Rebuild each wrapper's reducer after a parameter has been enrolled or released."""
    for ddp, buckets in list(_wrappers.items()):
        excluded = {parameter for parameter in buckets.parameters if receiver_of(parameter) is not None}
        if excluded != buckets.excluded:
            buckets.excluded = excluded
            rebuild_reducer(ddp, buckets.parameters - excluded)
