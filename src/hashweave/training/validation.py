"""Scores the validation rows, and leaves the results on the model's device."""

import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

from hashweave.data.batch import Batch
from hashweave.data.cache import RowCache
from hashweave.data.feed import pass_over
from hashweave.models.base import Model
from hashweave.models.click import ClickModel
from hashweave.serving.score import require_finite, rows_at_a_time

_MOST_GPU_ROWS = 2**17
_BYTES_IN_A_FORWARD = 6 * 4  # for each element of the widest activation
# Of a GPU's memory. Rows that take no more than the second stay there between checks.
_SHARE_FOR_A_FORWARD, _SHARE_FOR_ROWS = 1 / 8, 1 / 32


def _widest_activation(model: Model) -> int:
    if not isinstance(model, ClickModel):
        return model.schema.class_count + len(model.schema.number_inputs) + len(model.schema.id_tables) + 1
    layers = (max(weight.shape) for weight in model.network.parameters())
    return max(len(model.schema.id_tables) * model.architecture.dim, *layers)


class Validation:
    def __init__(self, cache: RowCache, model: Model) -> None:
        self.count, self._cache, self._device = cache.count, cache, model.device
        self._batch_size, self._stays = rows_at_a_time(model), False
        self._kept: list[Batch] | None = None
        if self._device.type == "cuda":  # whose batches must be large, or the host would set the pace
            room = torch.cuda.get_device_properties(self._device).total_memory
            rows = _SHARE_FOR_A_FORWARD * room / (_BYTES_IN_A_FORWARD * _widest_activation(model))
            self._batch_size = min(math.ceil(rows), _MOST_GPU_ROWS)
            self._stays = cache.nbytes <= _SHARE_FOR_ROWS * room

    def _batches(self) -> Iterable[Batch]:
        if self._kept is not None:
            return self._kept
        batches = pass_over(self._cache, self._device, self._batch_size)
        if not self._stays:
            return batches
        self._kept = list(batches)
        return self._kept

    @torch.no_grad()
    def scores(self, model: Model, *, quick: bool = False) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Logits, labels and weights. `quick` takes the precision of a training step."""
        is_finite = torch.ones((), dtype=torch.bool, device=self._device)
        for batch in self._batches():
            with model.training_precision() if quick else nullcontext():
                logits = model(*batch.inputs())
            is_finite &= logits.isfinite().all()
            yield logits.nan_to_num(), batch.labels, batch.weights
        require_finite(bool(is_finite))
