"""Estimates a softmax's denominator from some items, with the correction of Bengio and Senécal (2008)."""

from typing import Any

import torch
from torch import Tensor

_NEGATIVES = 2048  # a catalogue of no more has a full softmax
_HIDDEN = -1e4


class NegativeSampler:
    """Draws positions by the root of their counts."""

    def __init__(self, counts: Tensor, device: torch.device) -> None:
        weights = counts.double().sqrt()
        chances = weights / weights.sum()
        self._bounds = chances.cumsum(0)[:-1].to(device)
        self._log_chances = (-torch.expm1(_NEGATIVES * (-chances).log1p())).log().float().to(device)

    def draw(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return distinct positions in rising order, and the logarithm of the chance that each had."""
        device = self._bounds.device
        if len(self._log_chances) <= _NEGATIVES:
            return torch.arange(len(self._log_chances), device=device), torch.zeros_like(self._log_chances)
        draws = torch.rand(_NEGATIVES, generator=generator, device=device, dtype=torch.float64)
        drawn = torch.searchsorted(self._bounds, draws).unique()
        return drawn, self._log_chances[drawn]


def score_offsets(negatives: Tensor, log_chances: Tensor, positions: Tensor, lengths: Tensor) -> Tensor:
    """Return [histories, negatives]. A history's own items are no negatives, since lists hide them."""
    offsets = (-log_chances).repeat(len(lengths), 1)
    places = torch.searchsorted(negatives[:-1], positions)
    is_drawn = negatives[places] == positions
    offsets[torch.repeat_interleave(lengths)[is_drawn], places[is_drawn]] = _HIDDEN
    return offsets


class LogSumExp(torch.autograd.Function):
    """Of `queries @ items.T + offsets[owners]`, by rows. It holds only one such matrix."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, items: Tensor, offsets: Tensor, owners: Tensor) -> Tensor:
        scores = offsets.index_select(0, owners).addmm_(queries, items.T)
        highest = scores.amax(1, keepdim=True)
        # The floor keeps a hidden item from a subnormal result, on which a CPU is slow.
        powers = scores.sub_(highest).clamp_(min=-50).exp_()
        sums = powers.sum(1)
        ctx.save_for_backward(queries, items, powers, sums)
        return sums.log() + highest[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, items, powers, sums = ctx.saved_tensors
        factors = (grad / sums)[:, None]
        return powers @ items * factors, powers.T @ (queries * factors), None, None
