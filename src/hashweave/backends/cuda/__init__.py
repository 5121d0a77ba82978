"""Triton kernels."""

import triton

from hashweave.backends.cuda.cross import cross_gradients, cross_scores
from hashweave.backends.cuda.elementwise import logistic_loss, standardize
from hashweave.backends.cuda.gather import bind_gather, gather
from hashweave.backends.cuda.interaction import interact, interaction_gradients
from hashweave.backends.cuda.lazy_step import lazy_step
from hashweave.backends.cuda.mlp import mlp_forward, mlp_gradients
from hashweave.backends.cuda.multiply import multiply
from hashweave.backends.cuda.panels import accumulate, expand
from hashweave.backends.cuda.product_gradient import add_product
from hashweave.backends.cuda.relu import relu_gradients
from hashweave.backends.cuda.renormalize import renormalize
from hashweave.backends.cuda.scatter import add_scatter, scatter
from hashweave.backends.cuda.sparse import scatter_sparse
from hashweave.backends.cuda.step import step, step_rows
from hashweave.backends.cuda.touched import sum_rows
from hashweave.backends.cuda.weights_gradient import weights_gradient

__all__ = [
    "accumulate",
    "add_product",
    "add_scatter",
    "bind_gather",
    "cross_gradients",
    "cross_scores",
    "describe",
    "expand",
    "gather",
    "interact",
    "interaction_gradients",
    "lazy_step",
    "logistic_loss",
    "mlp_forward",
    "mlp_gradients",
    "multiply",
    "relu_gradients",
    "renormalize",
    "scatter",
    "scatter_sparse",
    "standardize",
    "step",
    "step_rows",
    "sum_rows",
    "weights_gradient",
]


def describe() -> str:
    return f"Triton {triton.__version__}"
