"""The schemes' functions. Kernels call `key_of` and `code_of` with a scheme's name as a constant."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, types, uint64
from numba.extending import intrinsic, overload

from hashweave.backends.cpu.jit import helper
from hashweave.schemes.hashing import GOLDEN, MIX_FIRST, MIX_SECOND, SPREAD


@intrinsic
def _draw_below_twice(_: Any, word: Any, slots: Any) -> Any:
    """The upper half of `word * 2 * slots`. For 32-bit `slots`, in a form that vectorises."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        i64, i128 = ir.IntType(64), ir.IntType(128)
        bits, factor = arguments[0], builder.add(arguments[1], arguments[1])
        if slots.bitwidth == 64:
            product = builder.mul(builder.zext(bits, i128), builder.zext(factor, i128))
            return builder.trunc(builder.lshr(product, i128(64)), i64)
        factor = builder.zext(factor, i64)
        high = builder.mul(builder.lshr(bits, i64(32)), factor)
        low = builder.mul(builder.and_(bits, i64(2**32 - 1)), factor)
        return builder.lshr(builder.add(high, builder.lshr(low, i64(32))), i64(32))

    return types.int64(types.uint64, slots), generate


@helper
def robe_key(id_: int, feature: int, constants: np.ndarray) -> int:
    word = uint64(id_ ^ constants[uint64(feature)])
    word = (word ^ (word >> uint64(30))) * uint64(MIX_FIRST)
    word = (word ^ (word >> uint64(27))) * uint64(MIX_SECOND)
    return int64(word ^ (word >> uint64(31)))


@helper
def robe_code(key: int, chunk_index: int, constants: np.ndarray, slots: int) -> int:
    word = (uint64(key) ^ (uint64(chunk_index) * uint64(GOLDEN))) * uint64(SPREAD)
    return _draw_below_twice(word, slots)


SCHEMES = {"robe": (robe_key, robe_code)}


def key_of(scheme: str, id_: int, feature: int, constants: np.ndarray) -> int:
    return SCHEMES[scheme][0](id_, feature, constants)


def code_of(scheme: str, key: int, chunk_index: int, constants: np.ndarray, slots: int | np.int32) -> int:
    return SCHEMES[scheme][1](key, chunk_index, constants, slots)


# A kernel that closed over the functions themselves could not be found again in the disk cache.
@overload(key_of, prefer_literal=True, strict=False, jit_options={"forceinline": True})
def _bind_key_of(scheme: Any, id_: Any, feature: Any, constants: Any) -> Any:
    function = SCHEMES[scheme.literal_value][0]
    return lambda scheme, id_, feature, constants: function(id_, feature, constants)


@overload(code_of, prefer_literal=True, strict=False, jit_options={"forceinline": True})
def _bind_code_of(scheme: Any, key: Any, chunk_index: Any, constants: Any, slots: Any) -> Any:
    function = SCHEMES[scheme.literal_value][1]
    return lambda scheme, key, chunk_index, constants, slots: function(key, chunk_index, constants, slots)
