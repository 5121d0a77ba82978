"""Pools a sequence of items by attention to the candidate, as in DIN (Zhou and others, 2018)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_FIRST_SHARPNESS = 4.0
_MIN_NORM = 1e-4
_ABSENT = -1e4


class CandidateAttention(nn.Module):
    """An item's weight follows its cosine with the candidate, and its age."""

    def __init__(self, dim: int, length: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.eye(dim))
        self.log_sharpness = nn.Parameter(torch.tensor([_FIRST_SHARPNESS]).log())
        self.by_age = nn.Parameter(torch.zeros(length))
        # A network would take long to find out for itself how alike two of its inputs are.
        self.match = nn.Linear(2, dim, bias=False)

    def forward(self, candidate: Tensor, items: Tensor, is_filled: Tensor) -> Tensor:
        """Map [rows, dim] and [rows, length, dim] to [rows, dim]. An empty sequence gives zeros."""
        query = functional.normalize(functional.linear(candidate, self.query).float(), dim=-1, eps=_MIN_NORM)
        values = items.float()
        norms = (values.square().sum(2) + _MIN_NORM**2).sqrt()
        cosines = (values * query[:, None]).sum(2) / norms
        scores = torch.where(is_filled, cosines * self.log_sharpness.exp() + self.by_age, _ABSENT)
        weights = scores.softmax(1) * is_filled
        mean = (cosines * is_filled).sum(1) / is_filled.float().sum(1).clamp(min=1)
        likeness = torch.stack([(weights * cosines).sum(1), mean], 1)
        return ((weights[..., None] * values).sum(1) + self.match(likeness)).to(items.dtype)
