"""Reads and writes weights through raw addresses, which is how one call reaches any number of tensors."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload

from hashweave.backends.cpu.floats import BFLOAT16
from hashweave.backends.rule import SPLIT_NAN

_INLINED = {"strict": False, "jit_options": {"forceinline": True, "error_model": "numpy"}}


@intrinsic
def pointer_like(_: Any, address: Any, like: Any) -> Any:
    """A pointer to elements of the array `like`'s type."""
    result = types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, like), generate


def read(values: Any, at: int) -> Any:
    """values[at], as float32 if it is bfloat16."""
    raise NotImplementedError("for kernels alone")


def read_weight(weights: Any, low_bits: Any, at: int) -> Any:
    """The exact value, as the reference's `join` gives it."""
    raise NotImplementedError("for kernels alone")


def write_weight(weights: Any, low_bits: Any, at: int, value: Any) -> None:
    raise NotImplementedError("for kernels alone")


@overload(read, **_INLINED)
def _bind_read(values: Any, at: Any) -> Any:
    if values.dtype == BFLOAT16:
        return lambda values, at: np.int32(np.int32(values[at]) << 16).view(np.float32)
    return lambda values, at: values[at]


@overload(read_weight, **_INLINED)
def _bind_read_weight(weights: Any, low_bits: Any, at: Any) -> Any:
    def joined(weights: Any, low_bits: Any, at: int) -> Any:
        exact = np.int32((np.int32(weights[at]) << 16) + low_bits[at]).view(np.float32)
        rounded = read(weights, at)
        return exact if exact == exact else rounded

    return joined if weights.dtype == BFLOAT16 else lambda weights, low_bits, at: weights[at]


@overload(write_weight, **_INLINED)
def _bind_write_weight(weights: Any, low_bits: Any, at: Any, value: Any) -> Any:
    def split(weights: Any, low_bits: Any, at: int, value: Any) -> None:
        bits = np.float32(value).view(np.int32) if value == value else np.int32(SPLIT_NAN)
        weights[at] = np.int32(bits + 0x8000) >> 16
        low_bits[at] = bits

    def whole(weights: Any, low_bits: Any, at: int, value: Any) -> None:
        weights[at] = value

    return split if weights.dtype == BFLOAT16 else whole
