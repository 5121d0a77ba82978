"""One dense step on 2^27 elements, beside torch's fastest form of the same rule."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from contenders import LEARNING_RATE, Contender, require_close
from timing import time_alike
from torch import Tensor
from torch.linalg import vector_norm

import hashweave as hw

ELEMENTS, WIDTH = 2**27, 128

Step = Callable[[], object]


def _rowwise_in_torch(weights: list[Tensor]) -> Step:
    sums = [weight.new_zeros(len(weight), 1) for weight in weights]

    @torch.no_grad()
    def step() -> None:
        for weight, total in zip(weights, sums, strict=True):
            total.add_(vector_norm(weight.grad, dim=1, keepdim=True).square_(), alpha=1 / WIDTH)
            weight.addcdiv_(weight.grad, total.sqrt().add_(1e-10), value=-LEARNING_RATE)

    return step


def _lamb_in_torch(weights: list[Tensor]) -> Step:
    """torch's fused Adam at rate 1 finds the direction, as the change of a zeroed copy."""
    directions = [torch.zeros_like(weight) for weight in weights]
    for direction, weight in zip(directions, weights, strict=True):
        direction.grad = weight.grad
    adam = torch.optim.Adam(directions, 1, eps=1e-6, fused=True, capturable=weights[0].is_cuda)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_zero_(directions)
        adam.step()
        for weight, direction in zip(weights, directions, strict=True):
            # By rows first, since one float32 sum of all the squares would be off.
            trust = vector_norm(vector_norm(weight, dim=1)) / vector_norm(vector_norm(direction, dim=1))
            weight.addcmul_(direction, trust, value=LEARNING_RATE)

    return step


class Rule(NamedTuple):
    name: str
    kind: str
    settings: dict[str, Any]
    state_bytes: float  # moved for each element, beside one read of the gradient and one update of the weight
    in_torch: Callable[[list[Tensor]], Step] | None = None  # where torch has no such optimizer


RULES = (
    Rule("SGD", "SGD", {}, 0),
    Rule("SGD with momentum", "SGD", {"momentum": 0.9}, 8),
    Rule("Adagrad", "Adagrad", {}, 8),
    Rule("RowwiseAdagrad", "RowwiseAdagrad", {}, 8 / WIDTH, _rowwise_in_torch),
    Rule("AdamW", "AdamW", {}, 16),
    Rule("Lamb", "Lamb", {}, 16 + 12, _lamb_in_torch),  # its second pass reads the moments and weights again
)


def _draw_weights(count: int, device: str) -> list[torch.nn.Parameter]:
    """Of sizes that rise evenly, with gradients that bfloat16 holds exactly."""
    torch.manual_seed(0)
    ends = (torch.arange(count + 1).cumsum(0) * (ELEMENTS // WIDTH) // (count * (count + 1) // 2)).diff()
    weights = [torch.nn.Parameter(torch.rand(int(rows), WIDTH, device=device)) for rows in ends]
    for weight in weights:
        weight.grad = weight.detach().roll(1).sub_(0.5).bfloat16().float()
    return weights


def _last_rows(weight: Tensor) -> Tensor:
    return weight.detach()[-1000:].double()


class Stepper(Contender):
    has_forward = False
    expected: Tensor  # torch's change of the last rows in two steps

    def __init__(
        self, weights: list[torch.nn.Parameter], take_step: Step, read: Callable[[Tensor], Tensor]
    ) -> None:
        self.weights, self.take_step = weights, take_step
        before = _last_rows(read(weights[-1]))
        take_step(), take_step()
        self.change = _last_rows(read(weights[-1])) - before

    def step(self, batch: int) -> None:
        self.take_step()

    def check(self) -> None:
        require_close("the weights' change", self.change, self.expected)


def _ours(rule: Rule, count: int, device: str, *, split: bool) -> Stepper:
    model = torch.nn.ParameterList(_draw_weights(count, device))
    optimizer = getattr(hw.optim, rule.kind)(model.parameters(), LEARNING_RATE, **rule.settings)
    if split:
        optimizer.to_bfloat16(model)
    stepper = Stepper(list(model), optimizer.step, optimizer.full_precision)
    stepper.name = "hashweave, split bf16" if split else "hashweave"
    stepper.bytes_moved = int(ELEMENTS * ((2 if split else 4) + 8 + rule.state_bytes))
    return stepper


def _torchs_forms(rule: Rule, count: int, device: str) -> Iterator[Stepper]:
    if rule.in_torch is not None:
        weights = _draw_weights(count, device)
        yield Stepper(weights, rule.in_torch(weights), Tensor.detach)
        return
    for form in ({"fused": True}, {"foreach": True}, {"foreach": False}):
        weights = _draw_weights(count, device)
        try:
            optimizer = getattr(torch.optim, rule.kind)(weights, LEARNING_RATE, **rule.settings, **form)
            yield Stepper(weights, optimizer.step, Tensor.detach)
        except RuntimeError:  # some versions fuse Adagrad on a CPU alone
            if "fused" not in form:
                raise


def _fastest_of_torch(rule: Rule, count: int, device: str) -> Stepper:
    def time_of(stepper: Stepper) -> float:
        stepper.name, stepper.capturable = "torch", False
        return time_alike([stepper], "step", device, rounds=1)[0]

    return min(_torchs_forms(rule, count, device), key=time_of)


def steps(device: str) -> Iterator[tuple[str, list[Contender]]]:
    for rule in RULES:
        for count in (1, 200):
            theirs = _fastest_of_torch(rule, count, device)
            entrants = [*(_ours(rule, count, device, split=split) for split in (False, True)), theirs]
            for entrant in entrants:
                entrant.expected = theirs.change
            yield f"{rule.name}, {count} tensor{'s' * (count > 1)}", entrants
            del theirs, entrants, entrant
