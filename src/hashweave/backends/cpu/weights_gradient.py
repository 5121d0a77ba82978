"""The gradient of the per-sample weights: each id's vector, dotted with its bag's gradient."""

import numpy as np
from numba import uint64
from torch import Tensor

from hashweave.backends.cpu.bags import flat, share
from hashweave.backends.cpu.entries import list_entries
from hashweave.backends.cpu.threads import run
from hashweave.backends.cpu.vectors import read_scaled
from hashweave.backends.lookup import Bags, Lookup, chunk_count, sum_dtype
from hashweave.jit import Kernel


def _dots_kernel(dim: int, chunk: int, chunks: int, align: int, sign_bit: int) -> Kernel:
    def dots_kernel(
        part: int, parts: int, dots: np.ndarray, memory: np.ndarray, grad: np.ndarray, codes: np.ndarray,
        sources: np.ndarray, factors: np.ndarray,
    ) -> None:  # fmt: skip
        # A sum for each place in a chunk, since the compiler may not reorder a single one into vectors.
        sums = np.empty(chunk, dots.dtype)
        one = dots.dtype.type(1)
        first, last = share(part, parts, len(sources))
        for entry in range(first, last):
            if codes[entry * chunks] < 0:
                continue
            for within in range(chunk):
                sums[within] = 0
            for index in range(chunks):
                code = codes[uint64(entry * chunks + index)]
                address = (code >> 1) * align
                source = sources[entry] + index * chunk
                sign = dots.dtype.type(1 - 2 * (code & sign_bit))
                for within in range(min(chunk, dim - index * chunk)):
                    value = read_scaled(memory, address + within, sign)
                    sums[uint64(within)] += value * read_scaled(grad, source + within, one)
            for within in range(1, chunk):
                sums[0] += sums[within]
            dots[entry] = sums[0] * factors[entry]

    return dots_kernel


def weights_gradient(grad: Tensor, memory: Tensor, bags: Bags, lookup: Lookup) -> Tensor:
    dtype = sum_dtype(memory.dtype)
    entries = list_entries(grad, memory.numel(), dtype, bags._replace(weights=None), lookup)
    dots = grad.new_zeros(bags.ids.shape, dtype=dtype)
    settings = (lookup.dim, lookup.chunk, chunk_count(lookup), lookup.align, int(lookup.signed))
    run(_dots_kernel, settings, len(entries.sources) * lookup.dim, flat(dots), flat(memory), *entries)
    return dots
