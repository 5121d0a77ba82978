"""Numba kernels."""

import numba
import torch

from hashweave.backends.cpu.gather import bind_gather, gather
from hashweave.backends.cpu.interaction import interact, interaction_gradients
from hashweave.backends.cpu.lazy_step import lazy_step
from hashweave.backends.cpu.multiply import add_product, multiply
from hashweave.backends.cpu.panels import accumulate, expand
from hashweave.backends.cpu.scatter import add_scatter, scatter, scatter_sparse, sum_rows
from hashweave.backends.cpu.step import step, step_rows
from hashweave.backends.cpu.weights_gradient import weights_gradient
from hashweave.backends.reference import renormalize  # it reads each distinct row once, so it needs no kernel
from hashweave.backends.reference.relu import relu_gradients
from hashweave.jit import describe_cache

__all__ = [
    "accumulate",
    "add_product",
    "add_scatter",
    "bind_gather",
    "describe",
    "expand",
    "gather",
    "interact",
    "interaction_gradients",
    "lazy_step",
    "multiply",
    "relu_gradients",
    "renormalize",
    "scatter",
    "scatter_sparse",
    "step",
    "step_rows",
    "sum_rows",
    "weights_gradient",
]

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")


def describe() -> str:
    return f"Numba {numba.__version__} on {torch.get_num_threads()} threads, {describe_cache()}"
