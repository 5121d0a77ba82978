"""A memory in 8 bits a weight, which gathers read as it is stored.

It is one int8 tensor: a whole number for each weight, and after those an exponent for each block of weights.
A weight is its number times two to its block's exponent.
"""

import torch
from torch import Tensor

from hashweave._compat import is_traced

BLOCK = 64
MIN_EXPONENT = -126


def max_int8_weights(size: int) -> int:
    """Return how many weights so many bytes hold."""
    return size - -(-size // (BLOCK + 1))


def weight_count(memory: Tensor) -> int:
    return max_int8_weights(memory.numel()) if memory.dtype == torch.int8 else memory.numel()


def powers_of_two(exponents: Tensor) -> Tensor:
    """Build them from their bits, since `pow` need not be exact."""
    if is_traced():  # ONNX cannot view bits as a float
        table = [2.0**exponent for exponent in range(MIN_EXPONENT, 128)]
        return exponents.new_tensor(table, dtype=torch.float32)[exponents.long() - MIN_EXPONENT]
    return ((exponents.int() + 127) << 23).view(torch.float32)


def read_int8(memory: Tensor, addresses: Tensor) -> Tensor:
    """Return the float32 weights at flat addresses. No others are widened."""
    exponents = memory.index_select(0, weight_count(memory) + addresses // BLOCK)
    return memory.index_select(0, addresses).float() * powers_of_two(exponents)
