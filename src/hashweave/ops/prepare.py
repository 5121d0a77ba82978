"""Turns the arguments of the public functions and layers into a Lookup and its Bags."""

import functools
import math
import numbers

import torch
from torch import Tensor

from hashweave.arguments import int64, positive
from hashweave.backends.lookup import Bags, Lookup
from hashweave.ops.checks import check_tensor
from hashweave.schemes.robe import Robe, chunk_and_align

MODES = ("sum", "mean", "max")


def make_lookup(
    scheme: Robe,
    embedding_dim: int,
    *,
    padding_idx: int | None,
    scale: float,
    sparse: bool,
    mode: str = "sum",
    features: int = 1,
    include_last_offset: bool = False,
) -> Lookup:
    dim = positive("embedding_dim", embedding_dim)
    if mode not in MODES:
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a number, not {scale!r}")
    if not -math.inf < float(scale) < math.inf:
        raise ValueError(f"scale must be finite, not {scale}")
    padding_idx = None if padding_idx is None else int64("padding_idx", padding_idx)
    chunk, align = chunk_and_align(scheme, dim)
    return Lookup(
        "robe", dim, chunk, align, scheme.signed, float(scale), features, mode, padding_idx,
        bool(include_last_offset), bool(sparse),
    )  # fmt: skip


def new_constants(values: tuple[int, ...], device: torch.device) -> Tensor:
    # A tensor made in inference mode could never be saved for a later backward.
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.int64, device=device)


# Never evicted: a captured CUDA graph may hold the pointer.
_kept_constants = functools.cache(new_constants)


def shared_constants(values: tuple[int, ...], device: torch.device) -> Tensor:
    """`values` on `device`. Only the first eager call copies them there; a tracer's tensors are not kept."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return torch.tensor(values, dtype=torch.int64, device=device)
    return _kept_constants(values, device)


def single_ids(ids: Tensor, constants: Tensor) -> Bags:
    """A bag for each id."""
    check_tensor("the ids", ids)
    return Bags(ids.reshape(-1, 1, 1), None, None, None, constants)


def check_bag_tensors(ids: Tensor, offsets: Tensor | None, weights: Tensor | None) -> None:
    check_tensor("the ids", ids)
    if offsets is not None:
        check_tensor("offsets", offsets)
    if weights is not None:
        check_tensor("per_sample_weights", weights)
        if weights.shape != ids.shape:
            raise ValueError(
                f"per_sample_weights must have the ids' shape, {list(ids.shape)}, not {list(weights.shape)}"
            )


def table_bags(ids: Tensor, offsets: Tensor | None, weights: Tensor | None, constants: Tensor) -> Bags:
    """The arguments of torch's EmbeddingBag."""
    check_bag_tensors(ids, offsets, weights)
    if offsets is not None:
        return Bags(ids, offsets, weights, None, constants)
    if ids.dim() != 2:
        raise ValueError(f"without offsets the ids must be [bags, length], not {list(ids.shape)}")
    return Bags(ids[:, None], None, None if weights is None else weights[:, None], None, constants)
