"""The `.grad` that `sparse=True` leaves: a COO tensor to everyone, and a RowGradient to our optimizers.

A real COO tensor costs more than the step that it feeds. Its length cannot follow the ids on a GPU, so
every spare row must be cleared and later read; a flat memory needs an index for each element; and nothing
tells an optimizer that no row repeats. So the COO tensor is built only when an operator asks for it.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from hashweave._compat import (
    CAN_SUBCLASS_COO,
    COO_VALUES,
    SHALLOW_COPY_CHECK,
    at_end_of_backward,
    coo_parts,
    disabled_torch_function,
    gradient_hooks,
    make_subclass,
    never_compiled,
    tree_leaves,
    tree_map_only,
    written_arguments,
)
from hashweave.backends import kernels_beside
from hashweave.backends.lookup import sum_dtype
from hashweave.backends.rows import (
    Contribution,
    RowGradient,
    as_contribution,
    has_only_spares,
    may_touch_nothing,
    no_rows,
    row_indices,
    widest_row,
    without_spares,
)
from hashweave.memory import row_width
from hashweave.ops.in_backward import Streams, will_accumulate

aten = torch.ops.aten
_set_data = Tensor.data.__set__  # type: ignore[attr-defined]
_lock = threading.RLock()  # backwards on several threads may reach one parameter
_outside_ddp: list[int] = []  # the ids of parameters


def common_width(parameter: Tensor, parts: Sequence[Contribution]) -> int:
    """Return the parameter's row width if the lookups cover whole rows, else the widest that they do."""
    widest = math.gcd(*[widest_row(part.lookup) for part in parts])
    width = row_width(parameter)
    return width if width is not None and widest % width == 0 else widest


def to_coo(indices: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """Rows as a COO tensor that shares their values. Each row is whole entries of the first dimension."""
    entries = values.shape[1] // math.prod(shape[1:])
    if entries > 1:
        indices = (indices[:, None] * entries + torch.arange(entries, device=indices.device)).view(-1)
    values = values.view(len(indices), *shape[1:])
    return torch.sparse_coo_tensor(indices[None], values, shape, check_invariants=False)


@functools.cache
def _watch_data_assignments() -> torch.library.Library:
    """`other.data = gradient` copies the tensor beneath the subclass, so that must be filled in first.

    The assignment calls one operator, a check that autograd answers before `__torch_dispatch__` could. So we
    hear of it at a dispatch key above autograd, which only subclasses and modes have.
    """

    def fill_and_check(keys: torch.DispatchKeySet, target: Tensor, source: Tensor) -> bool:
        if isinstance(source, SparseGradient):
            _set_data(source, source.coo())
        return SHALLOW_COPY_CHECK.redispatch(keys.remove(torch.DispatchKey.PythonTLSSnapshot), target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(SHALLOW_COPY_CHECK, fill_and_check, "PythonTLSSnapshot", with_keyset=True)
    return library


class SparseGradient(Tensor):
    """A gradient held as rows, as a COO tensor, or as both. In a backward it has unsummed parts too."""

    __torch_function__ = disabled_torch_function
    _rows: RowGradient | None = None
    _coo: Tensor | None = None
    _pending: tuple[Contribution, ...] = ()
    _streams: Streams
    _width = 1
    _may_be_empty = False  # though it has spare rows
    _is_listed = False  # its rows are as a COO tensor has them: in its dtype, and with -0.0 in the spares
    _on_reference = False

    @staticmethod
    def __new__(cls: Any, like: Tensor) -> Any:
        _watch_data_assignments()
        # On a real COO tensor, since code that bypasses the dispatcher would read a mere wrapper as one.
        empty = torch.empty(like.shape, dtype=like.dtype, layout=torch.sparse_coo, device=like.device)
        return make_subclass(cls, empty)

    def _can_add_rows_of(self, width: int) -> bool:
        return width % self._width == 0 and (self._rows is not None or self._coo is None)

    def _add_parts(self, parts: Sequence[Contribution], on_reference: bool) -> None:
        # All of a backward's parts are summed together at its end. They cannot wait for the step, since the
        # caller may refill its ids before that.
        if not self._pending:
            self._streams = Streams()
        at_end_of_backward(self._sum_pending)
        self._streams.add_current(self)
        self._pending += tuple(parts)
        self._on_reference = on_reference
        self._may_be_empty |= any(may_touch_nothing(part.lookup) for part in parts)

    @never_compiled
    def _sum_pending(self) -> None:
        with _lock:
            if not self._pending:
                return
            numel = self.numel()
            parts = self._pending
            with self._streams, torch.no_grad():
                if self._rows is not None:
                    parts = (as_contribution(self._rows.values, row_indices(self._rows)), *parts)
                kernels = kernels_beside(self, self._on_reference)
                self._hold(kernels.sum_rows(parts, numel, self._width, sum_dtype(self.dtype)), None)

    def _hold(self, rows: RowGradient | None, coo: Tensor | None) -> None:
        self._rows = rows
        self._coo = coo
        self._pending = ()
        self._is_listed = False

    def rows(self) -> RowGradient | None:
        """Return the summed rows, or None if an operator has changed the COO tensor since."""
        self._sum_pending()
        if self._rows is None and self._coo is None:
            self._rows = no_rows(self._width, self.dtype, self.device)
        return self._rows

    def _listed_rows(self) -> RowGradient | None:
        rows = self.rows()
        if rows is not None and not self._is_listed:
            indices = row_indices(rows)
            values = rows.values.masked_fill_(indices[:, None] < 0, -0.0).to(self.dtype)
            self._rows = RowGradient(values, indices)
            self._is_listed = True
        return self._rows

    def _drop_lone_spares(self) -> None:
        """Empty a gradient that has only spare rows, which in a COO tensor would name an untouched row."""
        rows = self._listed_rows()
        if rows is not None and self._may_be_empty:
            self._may_be_empty = False
            if has_only_spares(row_indices(rows)):
                self._rows = no_rows(self._width, self.dtype, self.device)

    def coo(self) -> Tensor:
        self._drop_lone_spares()
        if self._coo is None:
            assert self._rows is not None and self._rows.indices is not None
            self._coo = to_coo(without_spares(self._rows.indices), self._rows.values, self.shape)
        return self._coo

    def _entries(self) -> Tensor:
        """The COO tensor's values, without the cost of its indices."""
        rows = self._listed_rows()
        if rows is None:
            return coo_parts(self.coo())[1]
        return rows.values.view(rows.values.numel() // math.prod(self.shape[1:]), *self.shape[1:])

    def _coo_values(self) -> Tensor:
        self._drop_lone_spares()
        return self._entries()

    def _distinct_entries(self) -> Tensor:
        if self.rows() is None:
            self._hold(None, self.coo().coalesce())
        return self._entries()

    def _norm(
        self, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
    ) -> Any:
        if dim is not None or keepdim or order < 0:
            return NotImplemented
        values = self._distinct_entries()
        return torch.linalg.vector_norm(values if values.numel() else values.new_zeros(1), order, dtype=dtype)

    def _multiply(self, factor: Any) -> Any:
        if isinstance(factor, Tensor) and factor.dim():
            return NotImplemented
        self._entries().mul_(factor)
        return self

    def _clamp(self, low: float | None = None, high: float | None = None) -> Any:
        if (low is not None and low > 0) or (high is not None and high < 0):
            return NotImplemented
        self._distinct_entries().clamp_(low, high)
        return self

    def _zero(self) -> Self:
        self._hold(None, None)
        return self

    @classmethod
    @never_compiled
    def _dispatch(cls, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator in _ON_ROWS and isinstance(args[0], cls):
            result = _ON_ROWS[operator](*args, **kwargs)
            if result is not NotImplemented:
                return result
        plain_args, plain_kwargs = tree_map_only(cls, cls.coo, (args, kwargs))
        result = operator(*plain_args, **plain_kwargs)
        for changed in tree_leaves(written_arguments(operator, args, kwargs)):
            if isinstance(changed, cls):
                changed._hold(None, changed.coo())
                result = changed if result is changed._coo else result
        return result

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls._dispatch(operator, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        """Itself, since a detached COO tensor would keep some changes in place to itself."""
        return self

    @data.setter
    def data(self, coo: Tensor) -> None:
        """Moving or casting a module sets this, past the dispatcher."""
        if not coo.is_sparse:
            raise TypeError("a sparse gradient's data must be sparse: set `.grad` itself to a dense tensor")
        if coo is not self:
            coo = coo.detach()
            _set_data(self, coo)
            self._hold(None, coo)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.coo().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.coo().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.coo())


# What clipping, a GradScaler and zero_grad call. torch's own COO tensors have no norm for it, and no clamp.
_ON_ROWS: dict[Any, Callable[..., Any]] = {
    COO_VALUES: SparseGradient._coo_values,
    aten.linalg_vector_norm.default: SparseGradient._norm,
    aten.mul_.Tensor: SparseGradient._multiply,
    aten.clamp_.default: SparseGradient._clamp,
    aten.zero_.default: SparseGradient._zero,
}


@contextlib.contextmanager
def outside_ddp(parameter: Tensor) -> Iterator[None]:
    """Promise that no DDP waits for this parameter's gradient, which so stays rows in a process group too."""
    _outside_ddp.append(id(parameter))
    try:
        yield
    finally:
        _outside_ddp.remove(id(parameter))


def accumulate_sparse(node: Any, parts: Sequence[Contribution], on_reference: bool) -> bool:
    """Adds to the `.grad` of the node's parameter. Says False if autograd must be given a COO tensor.

    That is so wherever other code takes the gradient on its way: a hook, DDP or `autograd.grad`.
    """
    parameter = getattr(node, "variable", None)
    if not CAN_SUBCLASS_COO or parameter is None or gradient_hooks(parameter):
        return False
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if has_group and id(parameter) not in _outside_ddp:
        return False
    accumulates = will_accumulate(node)
    if not accumulates:
        return accumulates is not None
    width = common_width(parameter, parts)
    with _lock:
        gradient = parameter.grad
        if gradient is None:
            gradient = SparseGradient(parameter)
            gradient._width = width
            parameter.grad = gradient
        elif not isinstance(gradient, SparseGradient) or not gradient._can_add_rows_of(width):
            return False
        gradient._add_parts(parts, on_reference)
    return True
