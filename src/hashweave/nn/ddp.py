"""Keeps the addressing and the limits of DDP's replicas alike. DDP itself copies parameters and buffers."""

import secrets
import weakref
from typing import Any

import torch
from torch import distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from hashweave._compat import caller_variables, ignored_names, is_joining, never_compiled, store_of
from hashweave.nn.bag_collection import plan_collections
from hashweave.nn.hashed import AddressedLayer, layers_in, layers_reading, live_layers
from hashweave.nn.index_linear import IndexLinear, normalizers_in
from hashweave.nn.wrappers import broadcast_addressing, broadcast_words


class _Replica:
    """A wrapper's hashed layers, and the addressing on which its ranks last agreed."""

    def __init__(self, layers: list[AddressedLayer], device: torch.device, group: Any) -> None:
        self.layers = layers
        self.device = device
        self.group = group

    def digests(self) -> list[str]:
        return [layer._addressing_digest() for layer in self.layers]

    def synchronize(self, model: Module) -> None:
        broadcast_addressing(self.layers, self.device, self.group)
        plan_collections(model)
        self.agreed = self.digests()
        token = torch.tensor([secrets.randbits(63)], device="cpu")
        self.meeting_key = f"hashweave/{int(broadcast_words(token, self.device, self.group))}"

    def wait_for_the_others(self) -> None:
        """Wait in the store. A rank that has no change would mistake a collective for its gradients'."""
        store = store_of(self.group)
        store.set(f"{self.meeting_key}/{self.group.rank()}", "changed")
        try:
            store.wait([f"{self.meeting_key}/{rank}" for rank in range(self.group.size())])
        except RuntimeError as error:
            raise RuntimeError(
                "a hashed layer's scheme, scale or admission has changed on this rank, but not on all of "
                "DistributedDataParallel's. Change it on every rank, or before you wrap the model"
            ) from error


_replicas: weakref.WeakKeyDictionary[Module, _Replica] = weakref.WeakKeyDictionary()


@never_compiled
def _follow_changes(ddp: Any, _: Any) -> None:
    """Synchronize again if the addressing has changed. Without gradients, a rank may be running alone."""
    replica = _replicas.get(ddp)
    if replica is not None and torch.is_grad_enabled() and replica.digests() != replica.agreed:
        replica.wait_for_the_others()
        replica.synchronize(ddp.module)


class _ShareLimits:
    """A forward hook that raises the limits to the ranks' largest, before DDP copies the first rank's."""

    def __init__(self, layers: list[IndexLinear]) -> None:
        self.layers = layers

    @never_compiled
    def __call__(self, ddp: Any, *_: Any) -> None:
        if not (torch.is_grad_enabled() and ddp.require_forward_param_sync):
            return
        for layer in self.layers:
            if not layer.training:
                continue
            if is_joining(ddp):
                raise RuntimeError(
                    "under DistributedDataParallel's join, the ranks cannot share the limits of an "
                    "IndexLinear(normalize=True). Give a rank that has run out of rows empty batches"
                )
            dist.all_reduce(layer.max_abs, dist.ReduceOp.MAX, ddp.process_group)


def _replicated_parameters(ddp: Any, model: Module) -> list[torch.nn.Parameter]:
    ignored = ignored_names(ddp)
    return [parameter for name, parameter in model.named_parameters() if name not in ignored]


def _replicated_layers(ddp: Any, model: Module) -> list[AddressedLayer]:
    if not live_layers():
        return []
    parameters = _replicated_parameters(ddp, model)
    if isinstance(model, torch.nn.ParameterList):  # from the composable `replicate`
        return [layer for parameter in parameters for layer in layers_reading(parameter)]
    replicated = set(parameters)
    return [
        layer
        for layer in layers_in(model)
        if layer.memory is None or not replicated.isdisjoint(layer.memory.parameters())
    ]


def _on_registration(ddp: Module, name: str, model: Module | None) -> None:
    if not isinstance(ddp, DistributedDataParallel) or name != "module" or model is None:
        return
    arguments = caller_variables(DistributedDataParallel.__module__, "__init__")
    if arguments is None or ddp.process_group.size() == 1:
        return
    normalizers = [
        layer
        for path, layer in normalizers_in(model).items()
        if f"{path}.max_abs".lstrip(".") not in ignored_names(ddp)
    ]
    if normalizers:
        ddp.register_forward_hook(_ShareLimits(normalizers))
    layers = _replicated_layers(ddp, model)
    if layers and arguments.get("init_sync", True):
        replica = _Replica(layers, _replicated_parameters(ddp, model)[0].device, ddp.process_group)
        replica.synchronize(model)
        _replicas[ddp] = replica
        ddp.register_forward_pre_hook(_follow_changes)


def install() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_on_registration)
