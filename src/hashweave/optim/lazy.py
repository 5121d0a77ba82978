"""The optimizer with which `train` steps a memory. Its time follows the batch, and not the memory's size."""

import torch
from torch import Tensor

from hashweave import backends
from hashweave.backends.lazy import FLUSHED, ORIGIN, STEP, LazyRule, LazyState
from hashweave.backends.reference.lazy_step import flush_averages
from hashweave.memory import row_width
from hashweave.ops.step import touched_rows
from hashweave.pages import on_huge_pages


def _copy_of(tensor: Tensor) -> Tensor:
    return on_huge_pages(torch.empty_like(tensor)).copy_(tensor)


class LazyAdam:
    """Steps a parameter whose layers have `sparse=True`, with an L2 penalty and a moving average.

    It must be whole rows. backends/lazy.py has the formula. The state is one copy of the weights, and 8 bytes
    for each row.
    """

    def __init__(self, parameter: Tensor, lr: float, l2: float, ema_steps: int) -> None:
        weight = parameter.detach().view(-1, row_width(parameter) or 1)
        self._parameter = parameter
        self._rule = LazyRule(float(lr), float(l2), ema_steps)
        self._state = LazyState(
            weight=weight,
            average=_copy_of(weight),
            anchor=None,
            second=weight.new_zeros(len(weight)),
            last_step=weight.new_zeros(len(weight), dtype=torch.int32),
            clock=weight.new_zeros(3, dtype=torch.int64),
        )

    @property
    def average(self) -> Tensor:
        """In the parameter's shape. It lags until `flush`."""
        return self._state.average.view_as(self._parameter)

    def flush(self) -> None:
        flush_averages(self._state, self._rule.ema_steps)

    def anchor_here(self) -> None:
        """Let the penalty pull towards the present weights. A CUDA graph must be captured after this."""
        self._state = self._state._replace(anchor=_copy_of(self._state.weight))

    @torch.no_grad()
    def step(self) -> None:
        self._state.clock[STEP].add_(1)
        rows = touched_rows(self._parameter)
        if rows is not None:
            kernels = backends.kernels_beside(self._parameter, backends.override.reference)
            kernels.lazy_step(self._rule, self._state, rows)

    def state_dict(self) -> dict[str, Tensor]:
        """Return all but the weights and their average."""
        state = self._state._asdict()
        return {name: state[name] for name in LazyState._fields[2:] if state[name] is not None}

    def load_state_dict(self, saved: dict[str, Tensor], *, restart_average: bool = False) -> None:
        """Take a `state_dict`, or AdamW's state. A parameter that has grown since then keeps its own."""
        state = self._state
        if "exp_avg_sq" in saved:
            second = saved["exp_avg_sq"].view_as(state.weight).mean(1)
            clock = torch.stack([saved["step"], saved["step"], torch.zeros_like(saved["step"])])
            saved = saved | {"second": second, "last_step": saved["step"], "clock": clock}
        if saved["second"].shape != state.second.shape:
            return
        for name in ("second", "last_step", "clock"):
            getattr(state, name).copy_(saved[name])
        if restart_average:
            state.clock[[FLUSHED, ORIGIN]] = state.clock[STEP].clone()
        elif "anchor" in saved:
            self._state = state._replace(anchor=saved["anchor"].to(state.weight.device).view_as(state.weight))
