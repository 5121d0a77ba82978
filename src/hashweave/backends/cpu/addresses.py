"""The schemes' functions. Kernels call `key_of` and `code_of` with a scheme's name as a constant."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, types, uint64
from numba.extending import intrinsic, overload

from hashweave.backends.cpu.jit import helper
from hashweave.schemes.hashing import GOLDEN, MIX_FIRST, MIX_SECOND, SPREAD


@intrinsic
def _multiply_high(_: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(argument, wide) for argument in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), generate


@helper
def robe_key(id_: int, feature: int, constants: np.ndarray) -> int:
    word = uint64(id_ ^ constants[uint64(feature)])
    word = (word ^ (word >> uint64(30))) * uint64(MIX_FIRST)
    word = (word ^ (word >> uint64(27))) * uint64(MIX_SECOND)
    return word ^ (word >> uint64(31))


@helper
def robe_code(key: int, chunk_index: int, constants: np.ndarray, slots: int) -> int:
    word = (key ^ (uint64(chunk_index) * uint64(GOLDEN))) * uint64(SPREAD)
    return int64(_multiply_high(word, uint64(2 * slots)))


SCHEMES = {"robe": (robe_key, robe_code)}


def key_of(scheme: str, id_: int, feature: int, constants: np.ndarray) -> int:
    return SCHEMES[scheme][0](id_, feature, constants)


def code_of(scheme: str, key: int, chunk_index: int, constants: np.ndarray, slots: int) -> int:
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
