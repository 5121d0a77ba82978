"""Chooses among the three backends. Each offers the functions that the reference does."""

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from hashweave.backends import reference

_KERNELS = {"cpu": "Numba", "cuda": "Triton"}
REFERENCE_FOR_SECOND_DERIVATIVES = (
    "hashweave runs its slow reference backend for a backward with create_graph=True"
)


class Choice(NamedTuple):
    name: str
    reason: str
    module: ModuleType


class _Override(threading.local):
    def __init__(self) -> None:
        self.reference = False


override = _Override()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Choose this thread's backend inside a `with` block.

    Args:
        name: "reference" for plain PyTorch, which is slow but supports torch.func and second derivatives, or
            "auto" for each device's kernels.

    Returns:
        A context manager, which restores the earlier choice.

    Raises:
        ValueError: If the name is neither of those.

    Examples:
        >>> layer = hw.nn.HashedEmbedding(hw.Memory("4kB"), 8)
        >>> with hw.backend("reference"):
        ...     vectors = torch.vmap(layer)(torch.tensor([[1, 2], [3, 4]]))
        >>> vectors.shape
        torch.Size([2, 2, 8])
    """
    if name not in ("reference", "auto"):
        raise ValueError(f"the backend must be 'reference' or 'auto', not {name!r}")
    previous = override.reference
    override.reference = name == "reference"
    try:
        yield
    finally:
        override.reference = previous


def uses_reference() -> bool:
    """Return whether a forward must be plain PyTorch: by this thread's choice, or for `torch.onnx.export`."""
    return override.reference or (torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export())


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def choose(device_type: str) -> Choice:
    """The backend that serves a kind of device, and why. Imports its compiler."""
    if device_type not in _KERNELS:
        return Choice("reference", f"hashweave has no kernels for {device_type} devices", reference)
    compiler = _KERNELS[device_type]
    try:
        module = importlib.import_module(f"{__name__}.{device_type}")
        return Choice(compiler.lower(), module.describe(), module)
    except (ImportError, OSError) as error:
        return Choice("reference", f"{compiler} cannot be used: {error}", reference)


@functools.cache
def kernels_for(device_type: str) -> ModuleType:
    choice = choose(device_type)
    if choice.module is reference and device_type in _KERNELS:
        warnings.warn(
            f"hashweave runs its slow reference backend on {device_type}. {choice.reason}",
            RuntimeWarning,
            stacklevel=2,
        )
    return choice.module


def device_type_of(tensor: Tensor) -> str:
    return "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type  # the last is slow


def kernels_beside(tensor: Tensor, on_reference: bool = False) -> ModuleType:
    if on_reference:
        return reference
    return kernels_for(device_type_of(tensor))
