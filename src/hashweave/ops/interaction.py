"""The dot interaction's operators: checks, fakes and autograd."""

from typing import Any

import torch
from torch import Tensor

from hashweave import backends
from hashweave._compat import never_compiled
from hashweave.arguments import check_float_dtype, positive
from hashweave.backends import reference
from hashweave.backends.interaction import interaction_width
from hashweave.ops.checks import check_tensor
from hashweave.ops.define import library, register, run_below_autograd
from hashweave.ops.eager import EagerFunction, refuse_transforms
from hashweave.ops.modes import autocast


def check_interaction_settings(order: str, pad_to: int) -> int:
    if order not in ("dlrm", "torchrec"):
        raise ValueError(f"order must be 'dlrm' or 'torchrec', not {order!r}")
    return positive("pad_to", pad_to)


def _check(dense: Tensor, sparse: Tensor) -> None:
    shapes_fit = dense.dim() == 2 and sparse.dim() == 3 and dense.shape == sparse.shape[::2]
    if not shapes_fit or dense.shape[1] == 0:
        raise ValueError(
            "dense must be [batch, dim] and sparse [batch, features, dim], with dim at least 1, "
            f"but they are {list(dense.shape)} and {list(sparse.shape)}"
        )
    if dense.device != sparse.device:
        raise ValueError(f"dense is on {dense.device}, but sparse is on {sparse.device}")
    check_float_dtype("dense", dense.dtype)
    if dense.dtype != sparse.dtype:
        raise TypeError(f"dense is {dense.dtype}, but sparse is {sparse.dtype}")


@never_compiled
def _interact(dense: Tensor, sparse: Tensor, by_upper: bool, pad_to: int) -> Tensor:
    _check(dense, sparse)  # here too, for an exported program
    return backends.kernels_beside(dense).interact(dense, sparse, by_upper, pad_to)


@never_compiled
def _gradients(grad: Tensor, dense: Tensor, sparse: Tensor, by_upper: bool) -> tuple[Tensor, Tensor]:
    return backends.kernels_beside(dense).interaction_gradients(grad, dense, sparse, by_upper)


def _fake_interact(dense: Tensor, sparse: Tensor, by_upper: bool, pad_to: int) -> Tensor:
    batch, features, dim = sparse.shape
    return dense.new_empty(batch, interaction_width(features, dim, pad_to))


interact = register(
    "interact", "Tensor dense, Tensor sparse, bool by_upper, int pad_to", "Tensor", _interact, _fake_interact
)
interaction_gradients = register(
    "interaction_gradients",
    "Tensor grad, Tensor dense, Tensor sparse, bool by_upper",
    "(Tensor, Tensor)",
    _gradients,
    lambda grad, dense, sparse, _: (dense.new_empty(dense.shape), sparse.new_empty(sparse.shape)),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.by_upper = inputs[2]


@never_compiled
def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    dense, sparse = ctx.saved_tensors
    if torch.is_grad_enabled():
        backends.warn_once(backends.REFERENCE_FOR_SECOND_DERIVATIVES)
        return *reference.interaction_gradients(grad, dense, sparse, ctx.by_upper), None, None
    return *run_below_autograd(interaction_gradients, grad, dense, sparse, ctx.by_upper), None, None


torch.library.register_autograd(interact, _backward, setup_context=_save, lib=library)


class _EagerInteract(EagerFunction):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = run_below_autograd(interact, *inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return _backward(ctx, *grads)


def dot_interaction(dense: Tensor, sparse: Tensor, *, order: str = "dlrm", pad_to: int = 1) -> Tensor:
    """Compute what `hashweave.nn.DotInteraction` does: `dense`, then every pair's dot product.

    Args:
        dense: [batch, dim]: the dense features' vector.
        sparse: [batch, features, dim]: the embeddings.
        order: With `dense` as vector 0, "dlrm" lists the pairs as (1, 0), (2, 0), (2, 1), (3, 0), ... and
            "torchrec" as (0, 1), (0, 2), ..., (1, 2), ...
        pad_to: Zeros follow the products, up to a multiple of this width.

    Returns:
        [batch, dim + features * (features + 1) / 2], and any padding: `dense`, then the products.

    Raises:
        TypeError: If the dtypes differ, or are no floats.
        ValueError: If the shapes or devices do not fit.

    Examples:
        >>> dense = torch.tensor([[1.0, 2.0]])
        >>> hw.functional.dot_interaction(dense, torch.tensor([[[3.0, 4.0]]])).tolist()
        [[1.0, 2.0, 11.0]]
    """
    pad_to = check_interaction_settings(order, pad_to)
    check_tensor("dense", dense)
    check_tensor("sparse", sparse)
    dense = autocast(dense)
    sparse = autocast(sparse)
    _check(dense, sparse)
    if backends.uses_reference():
        return reference.interact(dense, sparse, order == "torchrec", pad_to)
    refuse_transforms()
    apply = interact if torch.compiler.is_compiling() else _EagerInteract.apply
    return apply(dense, sparse, order == "torchrec", pad_to)
