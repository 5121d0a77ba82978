"""A tape: one row's forward as a list of instructions, which a single kernel replays.

Every number is in a register of 64 bits, as an int64 or a float64. An instruction fills `count` registers
from `out` on. It reads the registers that `operands` lists from `first`, `second` and `third` on.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from numba import uint64
from torch import Tensor

from hashweave.backends.cpu.pointers import pointer_like
from hashweave.jit import compile_kernel, helper

FIELDS = ("op", "count", "out", "first", "second", "third", "size", "tensor")
_PRODUCTS_AT_ONCE = 16
# About 10 µs. On a shorter tape, two threads that handed the GIL over scored half the rows of one.
_MIN_WORK_WITHOUT_GIL = 10_000


class Op(enum.IntEnum):
    # Integers to integers.
    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    FLOOR_DIVIDE = 3
    REMAINDER = 4
    AND = 5
    OR = 6
    XOR = 7
    SHIFT_LEFT = 8
    SHIFT_RIGHT = 9
    MAXIMUM = 10
    MINIMUM = 11
    LESS = 12
    EQUAL = 13
    # Floats to floats.
    FLOAT_ADD = 20
    FLOAT_SUBTRACT = 21
    FLOAT_MULTIPLY = 22
    FLOAT_DIVIDE = 23
    FLOAT_MAXIMUM = 24
    FLOAT_MINIMUM = 25
    EXP = 26
    LOG1P = 27
    SQRT = 28
    # Any other kinds, an element at a time.
    FLOAT_LESS = 30
    FLOAT_EQUAL = 31
    TO_FLOAT = 32
    WHERE = 33
    COPY = 34
    # Of `size` operands for each result.
    SUM = 40
    FLOAT_SUM = 41
    FLOAT_AMAX = 42
    CUMSUM = 43
    MATRIX_VECTOR = 44  # with the float32 [count, size] of `tensor`
    # `first` has indices below `size`. An index outside ends the replay, as a guard that fails does.
    TAKE = 50  # among the registers of `second`
    LOAD_INT8 = 51  # from `tensor`
    LOAD_INT64 = 52  # or a float64's bits
    LOAD_FLOAT32 = 53
    SCATTER_ADD = 54  # `second` to the registers from `out` on, which are filled already
    FLOAT_SCATTER_ADD = 55
    GUARD = 60  # that `first` equals `second`


@helper
def _of_integers(op: int, left: int, right: int) -> int:
    if op == Op.ADD:
        return left + right
    if op == Op.SUBTRACT:
        return left - right
    if op == Op.MULTIPLY:
        return left * right
    if op == Op.FLOOR_DIVIDE:
        return left // right
    if op == Op.REMAINDER:
        return left % right
    if op == Op.AND:
        return left & right
    if op == Op.OR:
        return left | right
    if op == Op.XOR:
        return left ^ right
    if op == Op.SHIFT_LEFT:
        return left << right if 0 <= right < 64 else 0
    if op == Op.SHIFT_RIGHT:
        return left >> (right if 0 <= right < 64 else 63)
    if op == Op.MAXIMUM:
        return max(left, right)
    if op == Op.MINIMUM:
        return min(left, right)
    return int(left < right) if op == Op.LESS else int(left == right)


@helper
def _of_floats(op: int, left: float, right: float) -> float:
    if op == Op.FLOAT_ADD:
        return left + right
    if op == Op.FLOAT_SUBTRACT:
        return left - right
    if op == Op.FLOAT_MULTIPLY:
        return left * right
    if op == Op.FLOAT_DIVIDE:
        return left / right
    if op == Op.FLOAT_MAXIMUM:
        return np.maximum(left, right)
    if op == Op.FLOAT_MINIMUM:
        return np.minimum(left, right)
    if op == Op.EXP:
        return math.exp(left)
    return math.log1p(left) if op == Op.LOG1P else math.sqrt(left)


@numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy")
def _multiply(matrix: np.ndarray, vector: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(matrix)):
        total = np.float32(0)
        for column in range(len(vector)):
            total += matrix[row, column] * vector[column]
        out[row] = total


@helper
def _map(step: np.ndarray, operands: np.ndarray, words: np.ndarray, floats: np.ndarray) -> None:
    op, count, out, first, second, third, _, _ = step
    lefts = operands[first:]
    rights = operands[second:]
    if op < Op.FLOAT_ADD:
        for at in range(count):
            words[uint64(out + at)] = _of_integers(op, words[lefts[at]], words[rights[at]])
    elif op < Op.FLOAT_LESS:
        for at in range(count):
            floats[uint64(out + at)] = _of_floats(op, floats[lefts[at]], floats[rights[at]])
    else:
        for at in range(count):
            to = uint64(out + at)
            if op == Op.FLOAT_LESS:
                words[to] = floats[lefts[at]] < floats[rights[at]]
            elif op == Op.FLOAT_EQUAL:
                words[to] = floats[lefts[at]] == floats[rights[at]]
            elif op == Op.TO_FLOAT:
                floats[to] = words[lefts[at]]
            elif op == Op.WHERE:
                words[to] = words[rights[at] if words[lefts[at]] else operands[third + at]]
            else:
                words[to] = words[lefts[at]]


@helper
def _reduce(step: np.ndarray, operands: np.ndarray, words: np.ndarray, floats: np.ndarray) -> None:
    op, count, out, first, _, _, size, _ = step
    for at in range(count):
        start = first + at * size
        if op == Op.CUMSUM:  # in which each run of `size` results starts anew
            words[out + at] = words[operands[first + at]] + (words[out + at - 1] if at % size else 0)
        elif op == Op.SUM:
            whole = 0
            for place in range(start, start + size):
                whole += words[operands[uint64(place)]]
            words[out + at] = whole
        else:
            total = 0.0 if op == Op.FLOAT_SUM else -math.inf
            for place in range(start, start + size):
                value = floats[operands[uint64(place)]]
                total = total + value if op == Op.FLOAT_SUM else np.maximum(total, value)
            floats[out + at] = total


@helper
def _index(step: np.ndarray, operands: np.ndarray, words: np.ndarray, floats: np.ndarray, data: Any) -> bool:
    op, count, out, first, second, _, size, _ = step
    for at in range(count):
        index = uint64(words[operands[uint64(first + at)]])
        to = uint64(out + at)
        if index >= uint64(size):
            return False
        if op == Op.TAKE:
            words[to] = words[operands[uint64(second) + index]]
        elif op == Op.LOAD_INT8:
            words[to] = data[0][index]
        elif op == Op.LOAD_INT64:
            words[to] = data[1][index]
        elif op == Op.LOAD_FLOAT32:
            floats[to] = data[2][index]
        elif op == Op.SCATTER_ADD:
            words[uint64(out) + index] += words[operands[uint64(second + at)]]
        else:
            floats[uint64(out) + index] += floats[operands[uint64(second + at)]]
    return True


def _replay(program: Any, addresses: np.ndarray, inputs: np.ndarray, outputs: np.ndarray) -> bool:
    steps, operands, constants, results, registers = program
    words = np.empty(registers, np.int64)
    floats = words.view(np.float64)
    for at in range(len(constants)):
        words[at] = constants[at]
    for row in range(len(inputs)):
        for at in range(inputs.shape[1]):
            words[len(constants) + at] = inputs[row, at]
        for step in steps:
            op, count, out, first, second, _, size, tensor = step
            address = addresses[tensor]
            if op < Op.SUM:
                _map(step, operands, words, floats)
            elif op < Op.MATRIX_VECTOR:
                _reduce(step, operands, words, floats)
            elif op == Op.MATRIX_VECTOR:
                vector = np.empty(size, np.float32)
                for at in range(size):
                    vector[at] = floats[operands[uint64(first + at)]]
                _multiply(numba.carray(pointer_like(address, vector), (count, size)), vector, floats[out:])
            elif op == Op.GUARD:
                if words[operands[first]] != words[operands[second]]:
                    return False
            else:
                as_int8 = pointer_like(address, words.view(np.int8))
                as_int64 = pointer_like(address, words)
                as_float32 = pointer_like(address, words.view(np.float32))
                if not _index(step, operands, words, floats, (as_int8, as_int64, as_float32)):
                    return False
        for at in range(len(results)):
            outputs[row, at] = floats[results[at]]
            if not math.isfinite(outputs[row, at]):
                return False
    return True


_KERNELS = {nogil: compile_kernel(_replay, fused=False, nogil=nogil) for nogil in (False, True)}


def as_registers(values: np.ndarray) -> np.ndarray:
    """Return numbers as their registers would hold them."""
    if values.dtype.kind == "f":
        return values.astype(np.float64, copy=False).view(np.int64)
    return values.astype(np.int64, copy=False)


class Tape:
    """Registers hold the constants, then a row's inputs, and then what the steps compute."""

    def __init__(
        self,
        steps: np.ndarray,
        operands: np.ndarray,
        constants: np.ndarray,
        results: np.ndarray,
        registers: int,
        tensors: Sequence[Tensor],
    ) -> None:
        self._program = (steps, operands, constants, results, registers)
        self._outputs = len(results)
        products = steps[steps[:, 0] == Op.MATRIX_VECTOR]
        work = len(operands) + (products[:, 1] * products[:, FIELDS.index("size")]).sum() // _PRODUCTS_AT_ONCE
        self._kernel = _KERNELS[bool(work > _MIN_WORK_WITHOUT_GIL)]
        self._tensors = list(tensors) or [torch.empty(0, device="cpu")]

    def replay(self, inputs: Sequence[np.ndarray]) -> np.ndarray | None:
        """Return float64 [rows, results], or None if some row leaves the recorded path or is not finite."""
        count = len(inputs[0])
        words = np.concatenate([as_registers(array).reshape(count, -1) for array in inputs], 1)
        outputs = np.empty((count, self._outputs))
        # Asked anew, since multiprocessing moves a tensor that it sends into shared memory.
        addresses = np.array(list(map(Tensor.data_ptr, self._tensors)), np.int64)
        return outputs if self._kernel(self._program, addresses, words, outputs) else None
