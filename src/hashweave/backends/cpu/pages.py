"""Large results on huge pages. Their memory is often fresh, and its page faults would outlast the kernel."""

import ctypes
import mmap

import torch
from torch import Tensor

_LARGE_BYTES = 8 * 2**20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux alone has it


def allocate(like: Tensor, shape: tuple[int, ...], *, dtype: torch.dtype) -> Tensor:
    tensor = like.new_empty(shape, dtype=dtype)
    if _ADVICE is not None and tensor.nbytes >= _LARGE_BYTES:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, _ADVICE)  # only advice: a refusal costs time alone
    return tensor
