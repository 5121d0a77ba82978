"""Raw numbers to a model's inputs. The transform is part of the model, and is saved with it."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from hashweave.backends.reference.networks import signed_log
from hashweave.data.batch import Batch
from hashweave.data.loader import batches_in_order
from hashweave.data.splits import DatasetStats
from hashweave.ops.networks import standardize

_MAX_DEVIATIONS = 6.0
_MIN_STD = 1e-13


class NumberTransform(torch.nn.Module):
    """[rows, n] to [rows, 2n]: each number's standardised logarithm, then whether it is missing (NaN)."""

    mean: Tensor
    std: Tensor

    def __init__(self, count: int, *, takes_logs: bool = True) -> None:
        super().__init__()
        self.takes_logs = takes_logs
        self.register_buffer("mean", torch.zeros(count, dtype=torch.float64))
        self.register_buffer("std", torch.ones(count, dtype=torch.float64))

    def _reshaped(self, numbers: Tensor) -> Tensor:
        return signed_log(numbers) if self.takes_logs else numbers.double()

    def fitting(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Hand the batches on, so that one pass can serve other ends too. After the last, it is fitted."""
        sums = self.mean.new_zeros(3, len(self.mean))
        origin = torch.full_like(self.mean, torch.nan)  # near the mean, so that the squares do not cancel
        for batch in batches:
            values = self._reshaped(batch.numbers.contiguous())
            origin = origin.to(values.device)
            if origin.isnan().any():
                origin = torch.where(origin.isnan(), values.nanmean(0), origin)
            offsets = (values - origin).nan_to_num_(0)
            moments = [(~values.isnan()).sum(0), offsets.sum(0), offsets.square_().sum(0)]
            sums = sums.to(values.device) + torch.stack(moments)
            yield batch
        count, total, squares = sums
        std = (squares / count - (total / count).square()).sqrt()
        self.mean.copy_((origin + total / count).nan_to_num(0))
        self.std.copy_(torch.where(std > _MIN_STD, std, 1))

    def take_over(self, old: "NumberTransform", places: Tensor) -> None:
        """Scale the numbers at these places as the old transform did."""
        self.mean[places] = old.mean
        self.std[places] = old.std

    def forward(self, numbers: Tensor) -> Tensor:
        return standardize(numbers, self.mean, self.std, takes_logs=self.takes_logs, limit=_MAX_DEVIATIONS)


def fit_transforms(stats: DatasetStats, *transforms: NumberTransform) -> None:
    """Fit all in one pass over the training rows."""
    batches = batches_in_order(stats.training, stats.device) if stats.schema.number_inputs else iter(())
    for transform in transforms:
        batches = transform.fitting(batches)
    for _ in batches:
        pass
