"""Raw numbers to a model's inputs. The transform is part of the model, and is saved with it."""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOST_DEVIATIONS = 6.0
_LEAST_SPREAD = 1e-13


def _signed_log(numbers: Tensor) -> Tensor:
    return numbers.sign() * numbers.double().abs().log1p()


class NumberTransform(torch.nn.Module):
    """[rows, n] to [rows, 2n]: each number's standardised logarithm, then whether it is missing (NaN)."""

    mean: Tensor
    spread: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(count, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(count, dtype=torch.float64))

    def fit(self, batches: Iterable[Tensor]) -> None:
        count, total, squares = torch.zeros(3, len(self.mean), dtype=torch.float64)
        origin = torch.full_like(count, torch.nan)  # near the mean, so that the squares do not cancel
        for numbers in batches:
            logs = _signed_log(numbers)
            origin = torch.where(origin.isnan(), logs.nanmean(0), origin)
            logs -= origin
            count += (~logs.isnan()).sum(0)
            total += logs.nansum(0)
            squares += logs.square().nansum(0)
        spread = (squares / count - (total / count).square()).sqrt()
        self.mean.copy_((origin + total / count).nan_to_num(0))
        self.spread.copy_(torch.where(spread > _LEAST_SPREAD, spread, 1))

    def forward(self, numbers: Tensor) -> Tensor:
        standard = ((_signed_log(numbers) - self.mean) / self.spread).clamp(
            -_MOST_DEVIATIONS, _MOST_DEVIATIONS
        )
        missing = numbers.isnan()
        return torch.cat([standard.masked_fill(missing, 0), missing.to(standard.dtype)], 1).float()
