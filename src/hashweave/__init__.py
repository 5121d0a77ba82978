"""Layers that read their weights from one small shared memory, at hashed addresses."""

import importlib
import os
import sys
from typing import TYPE_CHECKING

from hashweave.version import __version__


def _is_the_command_line() -> bool:
    program, *arguments = getattr(sys, "argv", None) or [""]
    if program == "-m":  # Python is still looking for the module, whose name comes before its arguments
        return any(name in ("hashweave", "-mhashweave") for name in sys.orig_argv[-len(arguments) - 1 :][:1])
    return os.path.basename(program) in ("hashweave", "hashweave.exe")


# A program may import hashweave only to register its operators, so nothing is put off but for `--help`.
if TYPE_CHECKING or not _is_the_command_line():
    import torch

    from hashweave import compat, functional, nn, optim, schemes
    from hashweave.backends import backend
    from hashweave.compression.hugging_face import from_pretrained
    from hashweave.compression.rewrite import compress
    from hashweave.memory import Memory
    from hashweave.schemes.admission import Admission
else:
    _HOMES = {
        "Admission": "schemes.admission",
        "Memory": "memory",
        "backend": "backends",
        "compress": "compression.rewrite",
        "from_pretrained": "compression.hugging_face",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
        return getattr(module, name) if name in _HOMES else module

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


if TYPE_CHECKING:
    from hashweave.serving.predictor import Predictor

__all__ = [
    "Admission",
    "Memory",
    "__version__",
    "backend",
    "compat",
    "compress",
    "from_pretrained",
    "functional",
    "load",
    "nn",
    "optim",
    "schemes",
]


def load(folder: str | os.PathLike[str], device: "torch.device | str" = "cpu") -> "Predictor":
    """Opens a model that `hashweave train` saved. Its `predict` takes raw values."""
    from hashweave.serving.predictor import Predictor  # which brings Arrow and Numba

    return Predictor(folder, device)
