"""LLVM code that converts vectors among the four float types.

NumPy has no bfloat16 and Numba no float16, so kernels see them as uint16 and int16. Both convert by integer
arithmetic, which needs no instruction that a processor might lack.
"""

from typing import Any

from llvmlite import ir
from numba import types

BFLOAT16 = types.uint16
FLOAT16 = types.int16
_I16 = ir.IntType(16)
_I32 = ir.IntType(32)
_F32 = ir.FloatType()
_F64 = ir.DoubleType()
_HALF_REBIAS = (127 - 15) << 23


def stored_type(dtype: Any) -> Any:
    return {types.float32: _F32, types.float64: _F64, BFLOAT16: _I16, FLOAT16: _I16}[dtype]


class Lanes:
    """Emits operations on vectors of one length."""

    def __init__(self, builder: Any, count: int) -> None:
        self.builder = builder
        self.count = count

    def of(self, element: Any) -> Any:
        return ir.VectorType(element, self.count)

    def _constant(self, value: float, element: Any = _I32) -> Any:
        return ir.Constant(self.of(element), [value] * self.count)

    def splat(self, scalar: Any) -> Any:
        first = self.builder.insert_element(ir.Constant(self.of(scalar.type), ir.Undefined), scalar, _I32(0))
        return self.builder.shuffle_vector(first, first, self._constant(0))

    def _resize(self, values: Any, element: Any) -> Any:
        if values.type.element == element:
            return values
        return (self.builder.fpext if element == _F64 else self.builder.fptrunc)(values, self.of(element))

    def widen(self, stored: Any, dtype: Any, element: Any) -> Any:
        """Stored values of `dtype`, as floats of type `element`."""
        if dtype in (BFLOAT16, FLOAT16):
            bits = self.builder.zext(stored, self.of(_I32))
            bits = (
                self.builder.shl(bits, self._constant(16))
                if dtype == BFLOAT16
                else self._half_to_single(bits)
            )
            stored = self.builder.bitcast(bits, self.of(_F32))
        return self._resize(stored, element)

    def narrow(self, values: Any, dtype: Any) -> Any:
        """Floats as `dtype` stores them, rounded to the nearest, ties to even."""
        if dtype not in (BFLOAT16, FLOAT16):
            return self._resize(values, stored_type(dtype))
        b = self.builder
        k = self._constant
        values = self._resize(values, _F32)
        bits = b.bitcast(values, self.of(_I32))
        rounded = self._round_off(bits, 16) if dtype == BFLOAT16 else self._single_to_half(bits)
        return b.trunc(b.select(b.fcmp_unordered("uno", values, values), k(0x7FFF), rounded), self.of(_I16))

    def _round_off(self, bits: Any, dropped: int) -> Any:
        b = self.builder
        k = self._constant
        is_odd = b.and_(b.lshr(bits, k(dropped)), k(1))
        return b.lshr(b.add(b.add(bits, is_odd), k(2 ** (dropped - 1) - 1)), k(dropped))

    def _half_to_single(self, bits: Any) -> Any:
        b = self.builder
        k = self._constant
        size = b.and_(bits, k(0x7FFF))
        normal = b.add(b.shl(size, k(13)), k(_HALF_REBIAS))
        subnormal = b.bitcast(b.fmul(b.sitofp(size, self.of(_F32)), k(2.0**-24, _F32)), self.of(_I32))
        single = b.select(b.icmp_signed("<", size, k(0x0400)), subnormal, normal)
        single = b.select(b.icmp_signed(">=", size, k(0x7C00)), b.or_(normal, k(0x7F800000)), single)
        return b.or_(single, b.shl(b.xor(bits, size), k(16)))

    def _single_to_half(self, bits: Any) -> Any:
        b = self.builder
        k = self._constant
        size = b.and_(bits, k(0x7FFFFFFF))
        normal = self._round_off(b.sub(size, k(_HALF_REBIAS)), 13)
        # Floats near 0.5 are 2^-24 apart, as subnormal halves are, so this addition does the rounding.
        plus_half = b.fadd(b.bitcast(size, self.of(_F32)), k(0.5, _F32))
        subnormal = b.sub(b.bitcast(plus_half, self.of(_I32)), k(0x3F000000))
        half = b.select(b.icmp_signed("<", size, k((127 - 14) << 23)), subnormal, normal)
        half = b.select(b.icmp_signed(">", half, k(0x7C00)), k(0x7C00), half)
        return b.or_(half, b.lshr(b.xor(bits, size), k(16)))
