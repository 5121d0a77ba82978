"""Refuses torch.func and forward-mode derivatives, which the kernels do not support."""

from typing import Any

import torch

from hashweave._compat import are_transforms_active

USE_THE_REFERENCE = "run the forward under hashweave.backend('reference')"
NO_FORWARD_MODE = f"hashweave's kernels have no forward-mode derivative: {USE_THE_REFERENCE}"


def refuse_transforms() -> None:
    if are_transforms_active():
        raise NotImplementedError(f"hashweave's kernels do not support torch.func: {USE_THE_REFERENCE}")


class EagerFunction(torch.autograd.Function):
    """Runs an operator's registered autograd formula, without the host time of its general wrapper."""

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(NO_FORWARD_MODE)
