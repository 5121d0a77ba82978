"""Plain PyTorch: the oracle for the kernels, and the backend of every other device."""

from hashweave.backends.reference.gather import gather
from hashweave.backends.reference.interaction import interact, interaction_gradients
from hashweave.backends.reference.lazy_step import lazy_step
from hashweave.backends.reference.matrix import accumulate, add_product, expand, multiply
from hashweave.backends.reference.relu import relu_gradients
from hashweave.backends.reference.renormalize import renormalize
from hashweave.backends.reference.scatter import add_scatter, scatter, scatter_sparse, sum_rows
from hashweave.backends.reference.step import step, step_rows
from hashweave.backends.reference.weights_gradient import weights_gradient

__all__ = [
    "accumulate",
    "add_product",
    "add_scatter",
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
