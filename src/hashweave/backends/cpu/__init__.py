"""Numba kernels."""

import numba
import torch

from hashweave.backends.cpu.gather import gather
from hashweave.backends.cpu.jit import describe_cache
from hashweave.backends.cpu.scatter import scatter, scatter_sparse
from hashweave.backends.cpu.weights_gradient import weights_gradient

__all__ = ["describe", "gather", "scatter", "scatter_sparse", "weights_gradient"]

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")


def describe() -> str:
    return f"Numba {numba.__version__} on {torch.get_num_threads()} threads, {describe_cache()}"
