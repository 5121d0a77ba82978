"""What all hashed layers share: a scheme's constants beside the weights, and their addressing's swaps."""

import hashlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from hashweave._compat import child_of, is_traced, never_compiled, outside_transforms, parameter_of
from hashweave.ops.prepare import lasting_copy


class HashedLayer(torch.nn.Module, ABC):
    """A layer with a scheme's constants. As buffers, DDP would broadcast them and to_empty() spoil them."""

    _constants: Tensor
    _host_constants: Tensor
    _copies_constants = True  # on a CPU too. Otherwise they may be another layer's, and are never written

    @abstractmethod
    def _weight(self) -> Tensor: ...

    def _placed(self, constants: Tensor, device: torch.device) -> Tensor:
        if self._copies_constants or device.type != "cpu" or constants.is_inference():
            return lasting_copy(constants, device)
        return constants

    def _set_constants(self, constants: Tensor) -> None:
        old = vars(self).get("_constants")
        if old is None or old.shape != constants.shape or old is self._host_constants:
            self._constants = self._placed(constants, self._weight().device)
        elif not constants.equal(self._host_constants):  # a write would fail a backward that is still to come
            old.copy_(constants)  # a CUDA graph may point here
        self._host_constants = constants

    def _constants_beside(self, weight: Tensor) -> Tensor:
        if self._constants.device == weight.device:
            return self._constants
        if is_traced():
            return self._host_constants.to(weight.device)
        self._constants = self._placed(self._host_constants, weight.device)
        return self._constants

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._constants_beside(self._weight())
        return self


class _Swap(NamedTuple):
    """What a layer had before `functional_call` gave it another state."""

    state: Tensor
    attributes: dict[str, Any]
    layout: tuple[int, int] | None  # as the memory notes it


class AddressedLayer(HashedLayer):
    """A hashed layer whose extra state is its addressing: the scheme, any filter, and the scale."""

    memory: Any
    _place_in_memory: int
    _digest: str | None = None  # of the extra state, once it has been asked for
    _swaps: tuple[_Swap, ...] = ()

    def __init__(self) -> None:
        super().__init__()
        register_layer(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        register_layer(self)

    def _set_constants(self, constants: Tensor) -> None:
        super()._set_constants(constants)
        self._digest = None

    def _addressing_digest(self) -> str:
        if self._digest is None:
            with outside_transforms():
                state = self.get_extra_state().numpy()
            self._digest = hashlib.blake2b(state.data, digest_size=16).hexdigest()
        return self._digest

    @property
    def _extra_state(self) -> Tensor:
        """`functional_call` reads this, assigns its own state, and after the forward assigns what it read."""
        return _state_of(self)

    @_extra_state.setter
    def _extra_state(self, state: Tensor) -> None:
        _swap_state(self, state)

    def _for_the_backward(self) -> Self:
        """This layer, or a twin that keeps the present addressing after `functional_call` has returned."""
        if not self._swaps:
            return self
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


@never_compiled
def _state_of(layer: AddressedLayer) -> Tensor:
    with outside_transforms():
        return layer.get_extra_state()


@never_compiled
def _swap_state(layer: AddressedLayer, state: Tensor) -> None:
    """Apply or undo a swap. Each state gets a new tensor of constants, since its backward runs later."""

    def matches(other: Tensor) -> bool:
        return isinstance(state, Tensor) and state.dtype == other.dtype and state.cpu().equal(other)

    with outside_transforms():
        if layer._swaps and matches(layer._swaps[-1].state):
            _undo(layer, layer._swaps[-1])
            return
        present = layer.get_extra_state()
        if matches(present):
            return
        before = {"_swaps": (), "_digest": None, **vars(layer)}
        layout = None if layer.memory is None else layer.memory._layouts[layer._place_in_memory]
        del layer._constants
        try:
            layer.set_extra_state(state)
        except BaseException:
            _undo(layer, _Swap(present, before, layout))
            raise
        changed = {name: value for name, value in before.items() if vars(layer).get(name) is not value}
        changed |= {name: before[name] for name in ("_swaps", "_digest")}
        layer._swaps = (*layer._swaps, _Swap(present, changed, layout))


def _undo(layer: AddressedLayer, swap: _Swap) -> None:
    vars(layer).update(swap.attributes)
    if layer.memory is not None:
        layer.memory._layouts[layer._place_in_memory] = swap.layout


_layers: weakref.WeakValueDictionary[int, AddressedLayer] = weakref.WeakValueDictionary()


def register_layer(layer: AddressedLayer) -> None:
    _layers[id(layer)] = layer


def live_layers() -> list[AddressedLayer]:
    """Return every hashed layer that exists in this process."""
    layers = [reference() for reference in _layers.valuerefs()]
    # A constructor that raised leaves a layer without constants, for as long as its traceback lives.
    return [layer for layer in layers if layer is not None and "_constants" in vars(layer)]


def memory_weight_of(layer: AddressedLayer) -> Tensor | None:
    """Return the parameter of the layer's memory, or None if it has no memory or no such parameter."""
    memory = child_of(layer, "memory")
    return None if memory is None else parameter_of(memory, "weight")


def layers_reading(parameter: Tensor) -> list[AddressedLayer]:
    """Return the live layers whose memory has this weight, in the order of their construction."""
    layers = [layer for layer in live_layers() if memory_weight_of(layer) is parameter]
    return sorted(layers, key=lambda layer: layer._place_in_memory)


def layers_in(model: torch.nn.Module) -> list[AddressedLayer]:
    return [module for module in model.modules() if isinstance(module, AddressedLayer)]
