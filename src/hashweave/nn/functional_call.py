"""Lets `torch.func.functional_call` put back a memory, or a layer, that a model holds under several names.

torch swaps name by name, and so under the second name takes the caller's tensor for the module's own. It
would leave that in the module. There is no hook for this, so its one method is wrapped.
"""

from typing import Any

from torch import Tensor
from torch.nn.utils._named_member_accessor import NamedMemberAccessor

from hashweave.memory import Memory
from hashweave.nn.hashed import AddressedLayer
from hashweave.nn.index_linear import IndexLinear

_torchs_swap = NamedMemberAccessor.swap_tensors_dict


def _swap_tensors_dict(
    self: Any, named_tensors: dict[str, Tensor], allow_missing: bool = False
) -> tuple[dict[str, Tensor], list[str]]:
    originals, missing = _torchs_swap(self, named_tensors, allow_missing)
    first_names: dict[tuple[int, str], str] = {}
    for name in list(originals):
        path, _, attribute = name.rpartition(".")
        module = self.get_submodule(path)
        if isinstance(module, (Memory, AddressedLayer, IndexLinear)):
            originals[name] = originals[first_names.setdefault((id(module), attribute), name)]
    return originals, missing


def install() -> None:
    NamedMemberAccessor.swap_tensors_dict = _swap_tensors_dict  # type: ignore[method-assign]
