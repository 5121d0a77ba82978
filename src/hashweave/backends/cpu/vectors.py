"""Vector operations for kernels, on flat arrays of any float type.

Numba's own vectoriser gives up on runs as short as a chunk, so these emit LLVM vector code. A run's length
must be known at compile time. The arithmetic has the type of `factor`.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hashweave.backends.cpu.floats import Lanes, stored_type

_MOST_LANES = 32


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _load(lanes: Lanes, pointer: Any, dtype: Any, element: Any) -> Any:
    vector_pointer = lanes.builder.bitcast(pointer, lanes.of(stored_type(dtype)).as_pointer())
    return lanes.widen(lanes.builder.load(vector_pointer, align=1), dtype, element)


def _store(lanes: Lanes, values: Any, pointer: Any, dtype: Any) -> None:
    stored = lanes.narrow(values, dtype)
    lanes.builder.store(stored, lanes.builder.bitcast(pointer, stored.type.as_pointer()), align=1)


def _for_each_vector(builder: Any, count: int, emit: Callable[[Lanes, Any], None]) -> None:
    whole, rest = divmod(count, _MOST_LANES)
    if whole:
        with cgutils.for_range(builder, cgutils.intp_t(whole)) as loop:
            emit(Lanes(builder, _MOST_LANES), builder.mul(loop.index, cgutils.intp_t(_MOST_LANES)))
    if rest:
        emit(Lanes(builder, rest), cgutils.intp_t(count - rest))


def _scaled_move(target: Any, source: Any, factor: Any, count: Any, *, add: bool) -> Any:
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to = _pointer(context, builder, target, *arguments[0:2])
        start = _pointer(context, builder, source, *arguments[2:4])
        scalar = arguments[4]

        def emit(lanes: Lanes, offset: Any) -> None:
            destination = builder.gep(to, [offset])
            values = _load(lanes, builder.gep(start, [offset]), source.dtype, scalar.type)
            values = builder.fmul(values, lanes.splat(scalar), flags=["contract"])
            if add:
                values = builder.fadd(
                    _load(lanes, destination, target.dtype, scalar.type), values, flags=["contract"]
                )
            _store(lanes, values, destination, target.dtype)

        _for_each_vector(builder, count.literal_value, emit)

    return types.void(target, types.intp, source, types.intp, factor, count), generate


@intrinsic(prefer_literal=True)
def copy_scaled(_: Any, target: Any, to: Any, source: Any, start: Any, factor: Any, count: Any) -> Any:
    """target[to : to + count] = factor * source[start : start + count]"""
    return _scaled_move(target, source, factor, count, add=False)


@intrinsic(prefer_literal=True)
def add_scaled(_: Any, target: Any, to: Any, source: Any, start: Any, factor: Any, count: Any) -> Any:
    """target[to : to + count] += factor * source[start : start + count]"""
    return _scaled_move(target, source, factor, count, add=True)


@intrinsic
def read_scaled(_: Any, source: Any, index: Any, factor: Any) -> Any:
    """factor * source[index]"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _pointer(context, builder, source, *arguments[0:2])
        values = _load(Lanes(builder, 1), pointer, source.dtype, arguments[2].type)
        return builder.fmul(builder.extract_element(values, cgutils.int32_t(0)), arguments[2])

    return factor(source, types.intp, factor), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.bitcast(_pointer(context, builder, array, *arguments), cgutils.voidptr_t)
        word = cgutils.int32_t
        prototype = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        builder.call(function, [pointer, word(0), word(3), word(1)])  # to read, into the nearest cache, data

    return types.void(array, types.intp), generate
