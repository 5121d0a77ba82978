"""Layers that read their weights from one small shared memory, at hashed addresses."""

from hashweave import compat, functional, nn, optim, schemes
from hashweave.backends import backend
from hashweave.compression.rewrite import compress
from hashweave.memory import Memory
from hashweave.schemes.admission import Admission
from hashweave.version import __version__

__all__ = [
    "Admission",
    "Memory",
    "__version__",
    "backend",
    "compat",
    "compress",
    "functional",
    "nn",
    "optim",
    "schemes",
]
