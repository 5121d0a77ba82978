"""Turns the arguments of the public functions and layers into a Lookup and its Bags."""

import functools

import torch
from torch import Tensor

from hashweave._compat import is_traced, unsafe_view
from hashweave.arguments import finite, int64, positive
from hashweave.backends.lookup import Bags, Lookup
from hashweave.ops.checks import check_tensor
from hashweave.schemes.base import Scheme
from hashweave.schemes.tiles import Tiles

MODES = ("sum", "mean", "max")


def check_mode(mode: str) -> None:
    if mode not in MODES:
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")


def make_lookup(
    scheme: Scheme,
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
    check_mode(mode)
    scale = finite("scale", scale)
    padding_idx = None if padding_idx is None else int64("padding_idx", padding_idx)
    if isinstance(scheme, Tiles):
        raise TypeError(
            "Tiles is a scheme for HashedLinear: an embedding takes Robe, Lma, Codes or RandomSigns"
        )
    if not isinstance(scheme, Scheme):
        raise TypeError(f"scheme must be an instance from hashweave.schemes, such as Robe(), not {scheme!r}")
    layout = scheme._layout(dim)
    return Lookup(
        layout.name, dim, layout.chunk, layout.align, layout.signed, scale, features, mode,
        padding_idx, bool(include_last_offset), bool(sparse), layout.rows, layout.first_id,
        stages=layout.stages, codebook_numel=layout.codebook_numel,
    )  # fmt: skip


def check_memory_suits(scheme: Scheme, has_memory: bool, sparse: bool) -> None:
    if scheme._learns and not has_memory:
        raise TypeError(f"memory must be a hashweave.Memory, not None: {type(scheme).__name__} reads one")
    if not scheme._learns and (has_memory or sparse):
        raise ValueError("fixed signs read no memory and have no gradient: pass memory=None and sparse=False")


def lasting_copy(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    # A tensor made in inference mode could never be saved for a later backward.
    with torch.inference_mode(False):
        return tensor.to(device, dtype, copy=True)


@functools.cache  # never evicted: a captured CUDA graph may hold the pointer
def _kept_constants(values: tuple[int, ...], device: torch.device) -> Tensor:
    return lasting_copy(torch.tensor(values, dtype=torch.int64, device="cpu"), device)


def shared_constants(values: tuple[int, ...], device: torch.device) -> Tensor:
    """`values` on `device`. Only the first eager call copies them there."""
    if is_traced():
        return torch.tensor(values, dtype=torch.int64, device=device)
    return _kept_constants(values, device)


def single_ids(ids: Tensor, constants: Tensor | None) -> Bags:
    """Return bags of one id each."""
    check_tensor("the ids", ids)
    return Bags(ids.reshape(-1, 1, 1), None, None, None, constants)


def reshaped(result: Tensor, *shape: int) -> Tensor:
    """Reshape a fresh result without making it a view, which would refuse some changes in place."""
    return unsafe_view(result, shape)


def per_bag(result: Tensor) -> Tensor:
    """[bags, 1, dim] as [bags, dim]."""
    return reshaped(result, result.shape[0], result.shape[2])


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


def table_bags(ids: Tensor, offsets: Tensor | None, weights: Tensor | None, constants: Tensor | None) -> Bags:
    """Check the arguments of torch's EmbeddingBag, and return them as Bags."""
    check_bag_tensors(ids, offsets, weights)
    if offsets is not None:
        return Bags(ids, offsets, weights, None, constants)
    if ids.dim() != 2:
        raise ValueError(f"without offsets the ids must be [bags, length], not {list(ids.shape)}")
    return Bags(ids[:, None], None, None if weights is None else weights[:, None], None, constants)
