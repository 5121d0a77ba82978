"""Triton kernels."""

import triton

from hashweave.backends.cuda.gather import gather
from hashweave.backends.cuda.scatter import scatter, scatter_sparse
from hashweave.backends.cuda.weights_gradient import weights_gradient

__all__ = ["describe", "gather", "scatter", "scatter_sparse", "weights_gradient"]


def describe() -> str:
    return f"Triton {triton.__version__}"
