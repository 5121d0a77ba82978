"""Keeps the addressing and the limits of an `AveragedModel` those of the model that it follows."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.optim.swa_utils import AveragedModel

from hashweave.nn.collection import HashedEmbeddingCollection
from hashweave.nn.hashed import AddressedLayer, layers_in
from hashweave.nn.index_linear import normalizers_in

_torch_update = AveragedModel.update_parameters


def _differ_in_admission_alone(one: AddressedLayer, other: AddressedLayer) -> bool:
    """Return whether only the filters differ. An id that both admit keeps its addresses."""
    if not (isinstance(one, HashedEmbeddingCollection) and isinstance(other, HashedEmbeddingCollection)):
        return False
    has_filter = one.admission is not None or other.admission is not None
    return has_filter and one.scheme == other.scheme and one.scale == other.scale


def _update_with(
    update: Callable[..., None], averaged: AveragedModel, model: Module, *arguments: Any, **settings: Any
) -> None:
    """Run `update`, and carry over the addressing before it and the limits after it."""
    copies = layers_in(averaged.module)
    normalizers = normalizers_in(averaged.module)
    if not copies and not normalizers:
        update(averaged, model, *arguments, **settings)
        return
    layers = layers_in(model)
    if len(copies) != len(layers):
        raise ValueError(
            f"the AveragedModel has {len(copies)} hashed layers, but the model has {len(layers)}"
        )
    changed = [
        (copy, layer)
        for copy, layer in zip(copies, layers, strict=True)
        if copy._addressing_digest() != layer._addressing_digest()
    ]
    for copy, layer in changed:
        if averaged.n_averaged > 0 and not _differ_in_admission_alone(copy, layer):
            raise RuntimeError(
                f"the AveragedModel holds weights of {copy.extra_repr()}, which cannot be averaged with "
                f"those of another scheme or scale: {layer.extra_repr()}. Start a new AveragedModel"
            )
    for copy, layer in changed:
        copy.set_extra_state(layer.get_extra_state())
    update(averaged, model, *arguments, **settings)
    # With use_buffers=True torch has averaged the limits, which would clamp values that training did not.
    for ours, theirs in zip(normalizers.values(), normalizers_in(model).values(), strict=True):
        ours.max_abs.copy_(theirs.max_abs)


@functools.wraps(_torch_update)
def _update_parameters(self: AveragedModel, model: Module, *arguments: Any, **settings: Any) -> None:
    _update_with(_torch_update, self, model, *arguments, **settings)


def _update_subclass(averaged: AveragedModel, model: Module, *arguments: Any, **settings: Any) -> None:
    _update_with(type(averaged).update_parameters, averaged, model, *arguments, **settings)


def _on_registration(parent: Module, name: str, child: Module | None) -> None:
    """Cover a subclass whose `update_parameters` may never call torch's."""
    if not isinstance(parent, AveragedModel) or name != "module" or child is None:
        return
    if type(parent).update_parameters is not _update_parameters and (
        layers_in(child) or normalizers_in(child)
    ):
        # Unlike a closure or a bound method, this follows the wrapper through pickle and deepcopy.
        vars(parent)["update_parameters"] = functools.partial(_update_subclass, parent)


def install() -> None:
    AveragedModel.update_parameters = _update_parameters  # type: ignore[method-assign]
    torch.nn.modules.module.register_module_module_registration_hook(_on_registration)
