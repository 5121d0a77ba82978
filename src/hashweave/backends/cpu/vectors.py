"""Vector operations for kernels, on flat arrays of any float type.

Numba's own vectoriser gives up on runs as short as a chunk, so these emit LLVM vector code. A run's length
must be known at compile time. The arithmetic has the type of `factor`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hashweave.backends.cpu.floats import Lanes, stored_type
from hashweave.backends.int8 import BLOCK
from hashweave.jit import helper

LINE_BYTES = 64
CACHE_LINE = LINE_BYTES // 4  # float32 elements
_MAX_LANES = 32


def element_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    is_raw = isinstance(array_type, types.CPointer)
    return builder.gep(
        array if is_raw else context.make_array(array_type)(context, builder, array).data, [index]
    )


def load_vector(lanes: Lanes, pointer: Any, dtype: Any, element: Any) -> Any:
    vector_pointer = lanes.builder.bitcast(pointer, lanes.of(stored_type(dtype)).as_pointer())
    return lanes.widen(lanes.builder.load(vector_pointer, align=1), dtype, element)


def _load_run(context: Any, lanes: Lanes, array_type: Any, array: Any, start: Any, element: Any) -> Any:
    """Load the weights from `start` on. Those of an int8 memory lie in one block, or in two."""
    builder = lanes.builder
    pointer = element_pointer(context, builder, array_type, array, start)
    if array_type.dtype != types.int8:
        return load_vector(lanes, pointer, array_type.dtype, element)
    word = cgutils.intp_t
    size = context.make_array(array_type)(context, builder, array).nitems
    count = builder.sub(size, builder.udiv(builder.add(size, word(BLOCK)), word(BLOCK + 1)))

    def power_at(address: Any) -> Any:
        place = builder.add(count, builder.udiv(address, word(BLOCK)))
        exponent = builder.load(element_pointer(context, builder, array_type, array, place))
        biased = builder.add(builder.sext(exponent, cgutils.int32_t), cgutils.int32_t(127))
        return lanes.splat(builder.bitcast(builder.shl(biased, cgutils.int32_t(23)), ir.FloatType()))

    left = builder.trunc(builder.sub(word(BLOCK), builder.urem(start, word(BLOCK))), cgutils.int32_t)
    steps = ir.Constant(lanes.of(cgutils.int32_t), list(range(lanes.count)))
    is_in_first = builder.icmp_signed("<", steps, lanes.splat(left))
    powers = builder.select(is_in_first, power_at(start), power_at(builder.add(start, word(lanes.count - 1))))
    numbers = builder.load(builder.bitcast(pointer, lanes.of(cgutils.int8_t).as_pointer()), align=1)
    return builder.fmul(builder.sitofp(numbers, powers.type), powers)


def store_vector(lanes: Lanes, values: Any, pointer: Any, dtype: Any, streamed: bool) -> None:
    builder = lanes.builder
    stored = lanes.narrow(values, dtype)
    store = builder.store(stored, builder.bitcast(pointer, stored.type.as_pointer()), align=1)
    if streamed:
        store.align = LINE_BYTES
        store.set_metadata("nontemporal", builder.module.add_metadata([cgutils.int32_t(1)]))


def _for_each_vector(builder: Any, count: int, emit: Callable[[Lanes, Any], None]) -> None:
    whole, rest = divmod(count, _MAX_LANES)
    if whole:
        with cgutils.for_range(builder, cgutils.intp_t(whole)) as loop:
            emit(Lanes(builder, _MAX_LANES), builder.mul(loop.index, cgutils.intp_t(_MAX_LANES)))
    if rest:
        emit(Lanes(builder, rest), cgutils.intp_t(count - rest))


def _store_scaled(
    lanes: Lanes, values: Any, scalar: Any, pointer: Any, dtype: Any, add: bool, streamed: bool
) -> None:
    values = lanes.builder.fmul(values, lanes.splat(scalar), flags=["contract"])
    if add:
        values = lanes.builder.fadd(
            load_vector(lanes, pointer, dtype, scalar.type), values, flags=["contract"]
        )
    store_vector(lanes, values, pointer, dtype, streamed)


def _scaled_move(
    target: Any, source: Any, factor: Any, lengths: tuple[Any, Any], add: bool, streamed: bool
) -> Any:
    if not all(isinstance(length, types.IntegerLiteral) for length in lengths):
        return None
    usual, short = (length.literal_value for length in lengths)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to = element_pointer(context, builder, target, *arguments[0:2])
        array, start = arguments[2:4]
        scalar = arguments[4]
        is_last = arguments[7]

        def emit(lanes: Lanes, offset: Any) -> None:
            values = _load_run(context, lanes, source, array, builder.add(start, offset), scalar.type)
            _store_scaled(lanes, values, scalar, builder.gep(to, [offset]), target.dtype, add, streamed)

        with builder.if_else(is_last if short != usual else cgutils.false_bit) as branches:
            for branch, length in zip(branches, (short, usual), strict=True):
                with branch:
                    _for_each_vector(builder, length, emit)

    return types.void(target, types.intp, source, types.intp, factor, *lengths, types.boolean), generate


def _mover(*, add: bool = False, streamed: bool = False) -> Any:
    @intrinsic(prefer_literal=True)
    def move(
        _: Any, target: Any, to: Any, source: Any, start: Any, factor: Any, length: Any, last_length: Any,
        is_last: Any,
    ) -> Any:  # fmt: skip
        """target[to : to + n] = factor * source[start : start + n]; n is `last_length` if `is_last`."""
        return _scaled_move(target, source, factor, (length, last_length), add, streamed)

    return move


copy_scaled = _mover()
add_scaled = _mover(add=True)  # += for =
stream_scaled = _mover(streamed=True)  # past the cache; the run must be whole, aligned lines


def _summer(*, add: bool = False, streamed: bool = False) -> Any:
    @intrinsic(prefer_literal=True)
    def move_sum(
        _: Any, target: Any, to: Any, source: Any, codes: Any, first: Any, stride: Any, count: Any,
        factor: Any, length: Any,
    ) -> Any:  # fmt: skip
        """As a move, of the sum of `count` runs. Run i is at the slot of codes[first + i * stride]."""
        if not isinstance(length, types.IntegerLiteral):
            return None

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            destination = element_pointer(context, builder, target, *arguments[0:2])
            first, stride, count, scalar = arguments[4:8]

            def run_of(stage: Any, lanes: Lanes, offset: Any) -> Any:
                at = builder.add(first, builder.mul(stage, stride))
                code = builder.load(element_pointer(context, builder, codes, arguments[3], at))
                slot = builder.lshr(context.cast(builder, code, codes.dtype, types.intp), cgutils.intp_t(1))
                start = builder.add(builder.mul(slot, cgutils.intp_t(length.literal_value)), offset)
                return _load_run(context, lanes, source, arguments[2], start, scalar.type)

            def emit(lanes: Lanes, offset: Any) -> None:
                total = cgutils.alloca_once_value(builder, run_of(cgutils.intp_t(0), lanes, offset))
                with cgutils.for_range(builder, count, start=cgutils.intp_t(1)) as loop:
                    builder.store(builder.fadd(builder.load(total), run_of(loop.index, lanes, offset)), total)
                pointer = builder.gep(destination, [offset])
                _store_scaled(lanes, builder.load(total), scalar, pointer, target.dtype, add, streamed)

            _for_each_vector(builder, length.literal_value, emit)

        return types.void(target, types.intp, source, codes, *[types.intp] * 3, factor, length), generate

    return move_sum


copy_sum = _summer()
add_sum = _summer(add=True)
stream_sum = _summer(streamed=True)


@intrinsic
def finish_streams(_: Any) -> Any:
    """Emit the fence after which other threads see streamed stores."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic
def read_scaled(_: Any, source: Any, index: Any, factor: Any) -> Any:
    """factor * source[index]"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, index, scalar = arguments
        values = _load_run(context, Lanes(builder, 1), source, array, index, scalar.type)
        return builder.fmul(builder.extract_element(values, cgutils.int32_t(0)), scalar)

    return factor(source, types.intp, factor), generate


def _prefetch_into(locality: int) -> Any:
    """Builds `prefetch(array, index)`. An index out of bounds is harmless."""

    @intrinsic
    def prefetch(_: Any, array: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            pointer = builder.bitcast(element_pointer(context, builder, array, *arguments), cgutils.voidptr_t)
            word = cgutils.int32_t
            prototype = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
            function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
            builder.call(function, [pointer, word(0), word(locality), word(1)])  # to read; data

        return types.void(array, types.intp), generate

    return prefetch


prefetch_near = _prefetch_into(3)  # into the first cache level
_prefetch_far = _prefetch_into(2)  # into the second


@helper
def prefetch_row(array: np.ndarray, start: int, length: int) -> None:
    """Prefetch an output row. The hardware cannot foresee rows so far apart, but does follow a long one."""
    for line in range(0, min(length, 8 * CACHE_LINE), CACHE_LINE):
        _prefetch_far(array, start + line)
