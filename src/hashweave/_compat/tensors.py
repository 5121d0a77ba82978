"""Operators and flags of tensors, and what a tensor subclass or a dispatch mode is built from."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hashweave._compat.names import find, has

_foreach_add = find("torch", "_foreach_add_")
_foreach_lerp = find("torch", "_foreach_lerp_")
_addmm_activation = find("torch", "_addmm_activation")
_coo_indices = find("torch", "Tensor._indices")
_coo_values = find("torch", "Tensor._values")
_truncated_normal = find("torch", "nn.init._no_grad_trunc_normal_")
_HAS_SCHEMAS = has(find("torch", "ops.aten.add_.Tensor._schema"), "arguments", "is_mutable")

UNSAFE_VIEW = find("torch", "ops.aten._unsafe_view.default")
COO_VALUES = find("torch", "ops.aten._values.default")
SHALLOW_COPY_CHECK = find("torch", "ops.aten._has_compatible_shallow_copy_type.default")

make_subclass = find("torch", "Tensor._make_subclass")
make_wrapper_subclass = find("torch", "Tensor._make_wrapper_subclass")
disabled_torch_function = find("torch", "_C._disabled_torch_function_impl")
without_subclass_overrides = find("torch", "_C.DisableTorchFunctionSubclass")
_DispatchMode = find("torch.utils._python_dispatch", "TorchDispatchMode")

# Each says whether a feature has all that it needs. Its user has a plain path for when it does not.
CAN_SUBCLASS_COO = all(
    (_HAS_SCHEMAS, make_subclass, disabled_torch_function, _coo_values, COO_VALUES, SHALLOW_COPY_CHECK)
)
CAN_WRAP_TENSORS = all(
    (_HAS_SCHEMAS, make_wrapper_subclass, without_subclass_overrides, has(Tensor, "_version"))
)
_CAN_WATCH_INITIALIZERS = all((_HAS_SCHEMAS, _DispatchMode, _truncated_normal))


def foreach_add_(tensors: Sequence[Tensor], value: float) -> None:
    """Add a number to each tensor, in place."""
    if _foreach_add is not None and tensors:
        _foreach_add(tensors, value)
        return
    for tensor in tensors:
        tensor.add_(value)


def foreach_lerp_(tensors: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    """Move each tensor towards its end by the fraction `weight`, in place."""
    if _foreach_lerp is not None and tensors:
        _foreach_lerp(tensors, ends, weight)
        return
    for tensor, end in zip(tensors, ends, strict=True):
        tensor.lerp_(end, weight)


def _addmm_then_relu(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return torch.addmm(bias, left, right).relu_()


def _reshaped_copy(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.reshape(shape).clone()


def _assert_on_host(condition: Tensor, message: str) -> None:
    if not condition.is_meta and not condition:
        raise RuntimeError(message)


def _probe_storage(tensor: Tensor) -> bool:
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


def _probe_zero_tensor(tensor: Tensor) -> bool:
    return not tensor.is_meta and tensor.numel() > 0 and tensor.data_ptr() == 0


def _public_stream_key(device: int) -> tuple[int, int, int]:
    stream = torch.cuda.current_stream(device)
    return stream.stream_id, stream.device_index, stream.device_type


addmm_relu: Callable[[Tensor, Tensor, Tensor], Tensor] = _addmm_activation or _addmm_then_relu
# A reshape that autograd does not take for a view.
unsafe_view: Callable[[Tensor, Sequence[int]], Tensor] = UNSAFE_VIEW or _reshaped_copy
assert_on_device: Callable[[Tensor, str], None] = find("torch", "_assert_async") or _assert_on_host
# False for the wrappers of torch.func.
has_storage: Callable[[Tensor], bool] = find("torch", "_C._has_storage") or _probe_storage
# True for autograd's stand-in for zeros, which has no memory behind it.
is_zero_tensor: Callable[[Tensor], bool] = find("torch", "Tensor._is_zerotensor") or _probe_zero_tensor
# The current stream's id, device index and device type, which cost less than a Stream object.
current_stream_key: Callable[[int], tuple[int, int, int]] = (
    find("torch", "_C._cuda_getCurrentStream") or _public_stream_key
)


def coo_parts(coo: Tensor) -> tuple[Tensor, Tensor]:
    """Return a COO tensor's indices, which may repeat, and its values."""
    if _coo_indices is not None and _coo_values is not None:
        return _coo_indices(coo), _coo_values(coo)
    summed = coo.detach().coalesce()
    return summed.indices(), summed.values()


def version_of(tensor: Tensor) -> int:
    """Return the count of changes in place. It needs CAN_WRAP_TENSORS."""
    return tensor._version


def is_mutating(operator: Any) -> bool:
    """Return whether an operator that was dispatched to Python writes to an argument."""
    return operator._schema.is_mutable


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments to which an operator that was dispatched to Python writes."""
    return [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def tree_leaves(tree: Any) -> list[Any]:
    """Return the values inside nested lists, tuples and dicts."""
    if not isinstance(tree, list | tuple | dict):
        return [tree]
    branches = tree.values() if isinstance(tree, dict) else tree
    return [leaf for branch in branches for leaf in tree_leaves(branch)]


def tree_map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Return nested lists, tuples and dicts with `function` applied to each instance of `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: tree_map_only(kind, function, branch) for key, branch in tree.items()}
    if isinstance(tree, list | tuple) and not isinstance(tree, torch.Size):
        branches = [tree_map_only(kind, function, branch) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    return tree


@contextlib.contextmanager
def watch_initializers(on_write: Callable[[Any, Sequence[Any]], None]) -> Iterator[None]:
    """Call `on_write(operator, args)` before each operator that writes in place, or never if torch cannot.

    A truncated normal, which torch skips on the meta device, shows as a normal of the same root mean square.
    """
    if not _CAN_WATCH_INITIALIZERS:
        yield
        return

    class Watcher(_DispatchMode):  # type: ignore[misc, valid-type]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if is_mutating(operator):
                on_write(operator, args)
            return operator(*args, **(kwargs or {}))

    def truncated(tensor: Tensor, mean: float, std: float, low: float, high: float, **others: Any) -> Tensor:
        if not tensor.is_meta:
            return _truncated_normal(tensor, mean, std, low, high, **others)
        sample = _truncated_normal(torch.empty(2**14, device="cpu"), mean, std, low, high)
        return tensor.normal_(0, float(sample.square().mean().sqrt()))

    init: Any = torch.nn.init
    init._no_grad_trunc_normal_ = truncated
    try:
        with Watcher():
            yield
    finally:
        init._no_grad_trunc_normal_ = _truncated_normal


def triton_specializer() -> Callable[..., Any] | None:
    """Return the function with which Triton tells kernel variants apart, or None. This imports Triton."""
    return find("triton._C.libtriton", "native_specialize_impl")
