"""A vector of LANES floats as a value in a kernel, so that a loop can keep its sums in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from hashweave.backends.cpu.floats import Lanes, stored_type
from hashweave.backends.cpu.vectors import element_pointer, load_vector, store_vector

LANES = 16
SQUARE = 8


class Register(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Register({dtype})")


@register_model(Register)
class _RegisterModel(models.PrimitiveModel):
    def __init__(self, manager: Any, register: Register) -> None:
        super().__init__(manager, register, ir.VectorType(stored_type(register.dtype), LANES))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return Lanes(builder, LANES).splat(arguments[0])

    return Register(value)(value), generate


@intrinsic
def load(_: Any, array: Any, index: Any, like: Any) -> Any:
    """array[index : index + LANES], as floats of the type of the scalar `like`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = element_pointer(context, builder, array, *arguments[:2])
        return load_vector(Lanes(builder, LANES), pointer, array.dtype, stored_type(like))

    return Register(like)(array, types.intp, like), generate


@intrinsic
def store(_: Any, array: Any, index: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = element_pointer(context, builder, array, *arguments[:2])
        store_vector(Lanes(builder, LANES), arguments[2], pointer, array.dtype, False)

    return types.void(array, types.intp, values), generate


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, total: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(
            builder.fmul(*arguments[:2], flags=["contract"]), arguments[2], flags=["contract"]
        )

    return total(total, total, total), generate


@intrinsic
def sum_lanes(_: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total = arguments[0]
        count = LANES
        while count > 1:
            count //= 2
            picks = (
                ir.Constant(ir.VectorType(cgutils.int32_t, count), [*range(at, at + count)])
                for at in (0, count)
            )
            total = builder.fadd(*[builder.shuffle_vector(total, total, pick) for pick in picks])
        return builder.extract_element(total, cgutils.int32_t(0))

    return values.dtype(values), generate


@intrinsic
def transpose_square(
    _: Any, target: Any, to: Any, target_stride: Any, source: Any, start: Any, stride: Any
) -> Any:
    """SQUARE by SQUARE elements, between arrays of one type. Each round swaps a bit of row and column."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        lanes = Lanes(builder, SQUARE)
        element = stored_type(source.dtype)

        def row_pointer(array: Any, first: int, row: int) -> Any:
            values, origin, step = arguments[first : first + 3]
            at = builder.add(origin, builder.mul(step, cgutils.intp_t(row)))
            return element_pointer(context, builder, array, values, at)

        rows = [
            load_vector(lanes, row_pointer(source, 3, row), source.dtype, element) for row in range(SQUARE)
        ]
        for bit in (1 << power for power in range(SQUARE.bit_length() - 1)):
            picks = (
                [(SQUARE if lane & bit else 0) + (lane & ~bit | row_bit) for lane in range(SQUARE)]
                for row_bit in (0, bit)
            )
            low, high = (ir.Constant(lanes.of(cgutils.int32_t), pick) for pick in picks)
            rows = [
                builder.shuffle_vector(rows[row & ~bit], rows[row | bit], high if row & bit else low)
                for row in range(SQUARE)
            ]
        for row, values in enumerate(rows):
            store_vector(lanes, values, row_pointer(target, 0, row), target.dtype, False)

    return types.void(target, types.intp, types.intp, source, types.intp, types.intp), generate
