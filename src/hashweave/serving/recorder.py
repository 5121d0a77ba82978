"""Records the operators of a forward as a `Tape`. Whatever does not depend on the inputs is computed once.

Each element of a tensor that does has a *place*: the register that holds it. Views and copies only rearrange
places, and so cost nothing when the tape is replayed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hashweave._compat import DispatchMode, tree_leaves
from hashweave.serving.tape import FIELDS, Op, Tape, as_registers


class NotRecordable(Exception):
    """The forward has an operator that a tape lacks."""


def _clamp(values: Tensor, min: Any = None, max: Any = None) -> Tensor:
    for bound, limit in ((min, torch.maximum), (max, torch.minimum)):
        if bound is not None:
            values = limit(values, torch.as_tensor(bound, dtype=values.dtype))
    return values


def _softmax(values: Tensor, dim: int, _: bool) -> Tensor:
    powers = (values - values.amax(dim, keepdim=True)).exp()
    return powers / powers.sum(dim, keepdim=True)


def _square(values: Tensor, exponent: float) -> Tensor:
    if exponent != 2:
        raise NotRecordable(f"a power of {exponent}")
    return values * values


# Operators that are recorded as simpler ones.
_COMPOSED: dict[str, Callable[..., Tensor]] = {
    "_addmm_activation": lambda bias, left, right: (left @ right + bias).relu(),
    "_softmax": _softmax,
    "abs": lambda values: torch.maximum(values, -values),
    "addmm": lambda bias, left, right: left @ right + bias,
    "addmv": lambda bias, matrix, vector: matrix @ vector + bias,
    "any": lambda values: values.sum() > 0,
    "bitwise_not": lambda values: values ^ (True if values.dtype == torch.bool else -1),
    "bmm": lambda left, right: (left[..., None] * right[:, None]).sum(2),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "ge": lambda left, right: (left > right) | (left == right),
    "isnan": lambda values: values != values,
    "le": lambda left, right: (left < right) | (left == right),
    "linalg_vector_norm": lambda values, order, *where: _square(values, order).sum(*where).sqrt(),
    "masked_fill": lambda values, mask, filling: torch.where(mask, filling, values),
    "mv": lambda matrix, vector: (matrix @ vector[:, None])[:, 0],
    "ne": lambda left, right: ~(left == right),
    "neg": lambda values: values * -1,
    "pow": _square,
    "reciprocal": lambda values: torch.div(values.new_ones(()), values),
    "relu": lambda values: _clamp(values, 0),
    "rsqrt": lambda values: values.sqrt().reciprocal(),
    "rsub": lambda left, right: -left + right,
    "sigmoid": lambda values: ((-values).exp() + 1).reciprocal(),
    "sign": lambda values: (values > 0).to(values.dtype) - (values < 0).to(values.dtype),
}
# For integers, and for floats.
_ELEMENTWISE = {
    "__lshift__": (Op.SHIFT_LEFT, None),
    "__rshift__": (Op.SHIFT_RIGHT, None),
    "add": (Op.ADD, Op.FLOAT_ADD),
    "bitwise_and": (Op.AND, None),
    "bitwise_left_shift": (Op.SHIFT_LEFT, None),
    "bitwise_or": (Op.OR, None),
    "bitwise_right_shift": (Op.SHIFT_RIGHT, None),
    "bitwise_xor": (Op.XOR, None),
    "div": (None, Op.FLOAT_DIVIDE),
    "eq": (Op.EQUAL, Op.FLOAT_EQUAL),
    "exp": (None, Op.EXP),
    "floor_divide": (Op.FLOOR_DIVIDE, None),
    "log1p": (None, Op.LOG1P),
    "lt": (Op.LESS, Op.FLOAT_LESS),
    "maximum": (Op.MAXIMUM, Op.FLOAT_MAXIMUM),
    "minimum": (Op.MINIMUM, Op.FLOAT_MINIMUM),
    "mul": (Op.MULTIPLY, Op.FLOAT_MULTIPLY),
    "remainder": (Op.REMAINDER, None),
    "sqrt": (None, Op.SQRT),
    "sub": (Op.SUBTRACT, Op.FLOAT_SUBTRACT),
}
_LOADS = {
    torch.int8: Op.LOAD_INT8,
    torch.int64: Op.LOAD_INT64,
    torch.float64: Op.LOAD_INT64,
    torch.float32: Op.LOAD_FLOAT32,
}
_OF_THE_SHAPE = {"new_empty", "new_full", "new_ones", "new_zeros", "ones_like", "zeros_like", "full_like"}


def _is_float(value: Any) -> bool:
    return value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, float)


class _Recorder(DispatchMode):
    """Until the end, the constants' places count down from -1."""

    def __init__(self) -> None:
        super().__init__()
        self._by_storage: dict[int, tuple[Tensor, Tensor]] = {}  # the tensor is kept, so no other comes there
        self._constants: dict[int, int] = {}
        self._steps: list[list[int]] = []
        self._operands: list[Tensor] = []
        self._operand_count = 0
        self._registers = 0
        self._tensors: list[Tensor] = []

    def _varies(self, value: Any) -> bool:
        is_filled = isinstance(value, Tensor) and value.numel() > 0
        return is_filled and value.untyped_storage().data_ptr() in self._by_storage

    def _stored_places(self, tensor: Tensor) -> Tensor:
        places = self._by_storage[tensor.untyped_storage().data_ptr()][1]
        return places.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def track(self, tensor: Tensor, places: Tensor) -> None:
        if tensor.numel():
            storage = tensor.untyped_storage()
            blank = torch.zeros(storage.nbytes() // tensor.itemsize, dtype=torch.int64)
            self._by_storage.setdefault(storage.data_ptr(), (tensor, blank))
            self._stored_places(tensor).copy_(places.reshape(tensor.shape))

    def new_places(self, count: int) -> Tensor:
        self._registers += count
        return torch.arange(self._registers - count, self._registers)

    def _places(self, value: Any, as_float: bool) -> Tensor:
        """Return those of a tensor or a number, as floats or as integers."""
        if _is_float(value) and not as_float:
            raise NotRecordable("a float as an integer")
        if self._varies(value):
            places = self._stored_places(value)
            return places if _is_float(value) == as_float else self._map(Op.TO_FLOAT, places)
        values = torch.as_tensor(value, dtype=torch.float64 if as_float else torch.int64)
        words, indices = np.unique(as_registers(values.numpy(force=True)), return_inverse=True)
        found = [self._constants.setdefault(word, -1 - len(self._constants)) for word in words.tolist()]
        return torch.tensor(found, dtype=torch.int64)[indices.ravel()].view(values.shape)

    def _emit(self, op: Op, count: int, *operands: Tensor, **fields: int) -> Tensor:
        """Add a step, and return the places of its results."""
        places = self.new_places(0 if "out" in fields else count)
        step = {"op": op, "count": count, "out": self._registers - count} | fields
        for name, operand in zip(("first", "second", "third"), operands, strict=False):
            step[name] = self._operand_count
            self._operands.append(operand.flatten().clone())
            self._operand_count += operand.numel()
        step.setdefault("second", step["first"])
        self._steps.append([step.get(name, 0) for name in FIELDS])
        return places

    def _map(self, op: Op, *operands: Tensor) -> Tensor:
        operands = torch.broadcast_tensors(*operands)
        return self._emit(op, operands[0].numel(), *operands).view(operands[0].shape)

    def _held(self, tensor: Tensor) -> int:
        """Keep a constant that the tape reads where it lies, and return its number."""
        self._tensors.append(tensor.detach().contiguous())
        return len(self._tensors) - 1

    def _elementwise(self, name: str, *operands: Any) -> Tensor:
        as_float = any(map(_is_float, operands)) or name == "div"
        op = _ELEMENTWISE[name][as_float]
        if op is None:
            raise NotRecordable(name)
        return self._map(op, *(self._places(operand, as_float) for operand in operands))

    def _reduced(self, op: Op, values: Tensor, dims: Sequence[int] | None) -> Tensor:
        dims = list(dims or range(values.dim()))
        size = math.prod(values.shape[dim] for dim in dims)
        places = self._places(values, _is_float(values)).movedim(dims, list(range(-len(dims), 0)))
        return self._emit(op, places.numel() // size, places, size=size)

    def _taken(self, source: Tensor, index: Tensor) -> Tensor:
        if source.dim() != 1 or index.dtype == torch.bool:
            raise NotRecordable("an index into several dimensions")
        indices = self._places(index, False)
        if self._varies(source) or source.dtype not in _LOADS:
            places = self._places(source, _is_float(source))
            return self._emit(Op.TAKE, index.numel(), indices, places, size=len(source))
        return self._emit(
            _LOADS[source.dtype], index.numel(), indices, size=len(source), tensor=self._held(source)
        )

    # An operator's method takes its result and then its arguments, and returns the result's places.

    def _record_where(self, result: Tensor, condition: Tensor, *choices: Tensor) -> Tensor:
        places = (self._places(choice, _is_float(result)) for choice in choices)
        return self._map(Op.WHERE, self._places(condition, False), *places)

    def _record_to_copy(self, result: Tensor, values: Tensor, **_: Any) -> Tensor:
        if not _is_float(result) and result.itemsize < values.itemsize:
            raise NotRecordable("a narrower integer")
        return self._places(values, _is_float(result))

    _record_clone = _record_to_copy

    def _record_cat(self, result: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
        return torch.cat([self._places(part, _is_float(result)) for part in parts], dim)

    def _record_stack(self, result: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
        return torch.stack([self._places(part, _is_float(result)) for part in parts], dim)

    def _record_constant_pad_nd(self, result: Tensor, values: Tensor, pad: Any, filling: float = 0) -> Tensor:
        place = int(self._places(torch.tensor(filling, dtype=result.dtype), _is_float(result)))
        return torch.nn.functional.pad(self._stored_places(values), pad, value=place)

    def _record_index_select(self, result: Tensor, source: Tensor, dim: int, index: Tensor) -> Tensor:
        if self._varies(index):
            return self._taken(source, index)
        return self._stored_places(source).index_select(dim, index)

    def _record_index(self, result: Tensor, source: Tensor, indices: Sequence[Tensor]) -> Tensor:
        if len(indices) != 1:
            raise NotRecordable("several indices")
        return self._taken(source, indices[0])

    def _record_sum(self, result: Tensor, values: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
        return self._reduced(Op.FLOAT_SUM if _is_float(values) else Op.SUM, values, dims)

    def _record_amax(self, result: Tensor, values: Tensor, dims: Any, keepdim: bool = False) -> Tensor:
        if not _is_float(values):
            raise NotRecordable("the largest of integers")
        return self._reduced(Op.FLOAT_AMAX, values, dims)

    def _record_cumsum(self, result: Tensor, values: Tensor, dim: int) -> Tensor:
        places = self._places(values, False).movedim(dim, -1)
        sums = self._emit(Op.CUMSUM, places.numel(), places, size=places.shape[-1])
        return sums.view(places.shape).movedim(-1, dim)

    def _record_mm(self, result: Tensor, left: Tensor, right: Tensor) -> Tensor:
        if self._varies(right) or right.dtype != torch.float32:
            raise NotRecordable("a product with other than float32 weights")
        fields = {"size": len(right), "tensor": self._held(right.T)}
        rows = self._places(left, True)
        return torch.stack([self._emit(Op.MATRIX_VECTOR, right.shape[1], row, **fields) for row in rows])

    def _record_scatter_add(
        self, result: Tensor, start: Tensor, dim: int, index: Tensor, values: Tensor
    ) -> Tensor:
        if dim or index.shape != values.shape or index.shape[1:] != start.shape[1:]:
            raise NotRecordable("a scatter of other than whole rows")
        width = start[0].numel()
        rows = self._map(Op.MULTIPLY, self._places(index, False), self._places(width, False))
        columns = self._places(torch.arange(width).view(start.shape[1:]), False)
        operands = (self._map(Op.ADD, rows, columns), self._places(values, _is_float(result)))
        sums = self._map(Op.COPY, self._places(start, _is_float(result)))
        op = Op.FLOAT_SCATTER_ADD if _is_float(result) else Op.SCATTER_ADD
        self._emit(op, index.numel(), *operands, out=int(sums.flatten()[0]), size=sums.numel())
        return sums

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        if name in _OF_THE_SHAPE or not any(map(self._varies, tree_leaves((args, kwargs)))):
            return op(*args, **kwargs)
        with self:
            result = op.decompose(*args, **kwargs)  # such as `matmul` and `to`, which the ones above call
        if result is not NotImplemented:
            return result
        is_in_place = name.endswith("_") and not name.startswith("__")
        name = name.removesuffix("_") if is_in_place else name
        if name in _COMPOSED:
            with self:
                result = _COMPOSED[name](*args, **kwargs)
            if is_in_place:
                self.track(args[0].copy_(result), self._stored_places(result))
            return args[0] if is_in_place else result
        if is_in_place and not self._varies(args[0]):
            raise NotRecordable(f"{op}, into a constant")
        result = op(*args, **kwargs)
        if op.is_view or name == "_unsafe_view":
            if any(view.dtype != args[0].dtype for view in tree_leaves(result)):
                raise NotRecordable("a view as another dtype")
        elif name == "_local_scalar_dense":  # Python may branch on it
            self._emit(Op.GUARD, 1, *(self._places(each, _is_float(result)) for each in (args[0], result)))
        elif name == "gt":
            self.track(result, self._elementwise("lt", *reversed(args)))
        elif name in _ELEMENTWISE and not kwargs:
            self.track(result, self._elementwise(name, *args))
        elif hasattr(self, f"_record_{name.lstrip('_')}"):
            self.track(result, getattr(self, f"_record_{name.lstrip('_')}")(result, *args, **kwargs))
        else:
            raise NotRecordable(str(op))
        return result

    def tape(self, output: Tensor) -> Tape:
        results = self._places(output, True).flatten()
        shift = len(self._constants)
        steps = np.array(self._steps, np.int64).reshape(-1, len(FIELDS))
        steps[:, FIELDS.index("out")] += shift
        operands = torch.cat([results[:0], *self._operands]) + shift
        constants = np.array(list(reversed(self._constants)), np.int64)
        places = (operands.numpy().astype(np.uint32), constants, (results + shift).numpy().astype(np.uint32))
        return Tape(steps, *places, shift + self._registers, self._tensors)


def record(forward: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tape:
    """Run a forward on one row's inputs, on the CPU, and return it as a tape.

    Raises:
        NotRecordable: it has an operator that a tape lacks.
    """
    recorder = _Recorder()
    for tensor in inputs:
        recorder.track(tensor, recorder.new_places(tensor.numel()))
    with recorder:
        output = forward(*inputs)
    return recorder.tape(output)
