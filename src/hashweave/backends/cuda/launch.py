"""Launches kernels, and cuts vectors into the pieces that their tiles hold."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_hip

from hashweave._compat import is_deterministic
from hashweave.backends.lookup import Lookup, chunk_count

TRITON_DTYPES = {
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
}
WARP = 32
WARPS = 4  # in a program, unless its launch says otherwise
MIN_DOT_SIZE = 16  # of each side of a tl.dot
_WIDEST_PIECE = 128
_WIDEST_ACCESS_BYTES = 16


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


class Pieces(NamedTuple):
    """A tile's row is a *piece*: a power of two of neighbouring elements, all of one chunk."""

    width: int
    per_chunk: int
    per_vector: int

    def per_warp(self, itemsize: int) -> int:
        """How many pieces one access of a warp covers."""
        return max(1, WARP // ceil_div(self.width * itemsize, _WIDEST_ACCESS_BYTES))

    def constexprs(self) -> dict[str, int]:
        return {"WIDTH": self.width, "CHUNK_PIECES": self.per_chunk, "PIECES": self.per_vector}


def cut_into_pieces(lookup: Lookup) -> Pieces:
    run = min(lookup.chunk, lookup.dim)
    width = min(next_power_of_2(run), _WIDEST_PIECE)
    per_chunk = ceil_div(run, width)
    return Pieces(width, per_chunk, per_chunk * chunk_count(lookup))


@functools.cache  # asking the driver would add microseconds to each launch
def is_amd() -> bool:
    return bool(is_hip())


def dot_precision(dtype: torch.dtype) -> str:
    """Without TF32, three TF32 products of split operands keep float32's accuracy on the tensor cores."""
    if dtype != torch.float32 or is_amd():
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def unfilled(like: Tensor, shape: tuple[int, ...], *, dtype: torch.dtype) -> Tensor:
    """Allocate a buffer for a kernel to write. In deterministic mode, `new_empty` would fill it first."""
    if not is_deterministic():
        return like.new_empty(*shape, dtype=dtype)  # a tuple of sizes takes longer to parse
    storage = torch.UntypedStorage(math.prod(shape) * dtype.itemsize, device=like.device)
    return like.new_empty(0, dtype=dtype).set_(storage).resize_(shape)


def launch(
    kernel: Any, programs: int, first: Tensor, *arguments: Any, num_warps: int = WARPS, **constexprs: Any
) -> Any:
    """Runs on the device of `first`, which need not be the current one. Returns what Triton compiled."""
    if not programs:
        return None
    with torch.cuda.device(first.get_device()):
        # In a kernel with asserts, Triton would otherwise trap the hash's wrapping products.
        # Fusing products and sums is off by default from Triton 3.10 on.
        options = {"num_warps": num_warps, "sanitize_overflow": False, "enable_fp_fusion": True}
        return kernel[(programs,)](first, *arguments, **options | constexprs)
