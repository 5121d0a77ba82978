"""Large CPU tensors on huge pages.

On small ones, the faults of a fresh result outlast its kernel, and most reads of a large memory miss the TLB.
"""

import ctypes
import mmap

import torch
from torch import Tensor

_LARGE_BYTES = 8 * 2**20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux alone has it
_LIBC = None if _ADVICE is None else ctypes.CDLL(None)


def on_huge_pages(tensor: Tensor) -> Tensor:
    """Ask for huge pages behind a large, dense CPU tensor that has not been written yet, and return it."""
    if _LIBC is not None and tensor.nbytes >= _LARGE_BYTES and tensor.is_cpu and type(tensor) is Tensor:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + skipped)
        length = ctypes.c_size_t(tensor.nbytes - skipped)
        _LIBC.madvise(start, length, _ADVICE)  # only advice: a refusal costs time alone
    return tensor


def allocate(like: Tensor, shape: tuple[int, ...], *, dtype: torch.dtype) -> Tensor:
    return on_huge_pages(like.new_empty(*shape, dtype=dtype))  # a tuple of sizes takes longer to parse
