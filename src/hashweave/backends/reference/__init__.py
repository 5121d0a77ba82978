"""Plain PyTorch: the oracle for the kernels, and the backend of every other device."""

from hashweave.backends.reference.gather import gather
from hashweave.backends.reference.scatter import scatter, scatter_sparse
from hashweave.backends.reference.weights_gradient import weights_gradient

__all__ = ["gather", "scatter", "scatter_sparse", "weights_gradient"]
