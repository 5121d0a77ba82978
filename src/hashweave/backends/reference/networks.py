"""Parts of the dense networks, which autograd can differentiate. The CPU and exported graphs run these."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def signed_log(numbers: Tensor) -> Tensor:
    return numbers.sign() * numbers.double().abs().log1p()


def standardize(numbers: Tensor, mean: Tensor, std: Tensor, takes_logs: bool, limit: float) -> Tensor:
    values = signed_log(numbers) if takes_logs else numbers.double()
    standard = ((values - mean) / std).clamp(-limit, limit)
    missing = numbers.isnan()
    return torch.cat([standard.masked_fill(missing, 0), missing.to(standard.dtype)], 1).float()


def _cut(tensor: Tensor, width: int) -> tuple[Tensor, ...]:
    """Return the first columns and the rest. The backward of two slices would take five kernels."""
    return tensor.split([width, tensor.shape[1] - width], 1)


def cross_scores(first: Tensor, layers: Sequence[Sequence[Tensor]], head: Tensor) -> Tensor:
    """Passes over rows of full width take most of the time, so two identities spare them.

    Each layer's output x is `first` times a factor. And head · (first * up(v)) is (first @ gate.T) · [v, 1],
    so the last x is never made.
    """
    *earlier, (last_down, last_up, last_bias) = layers
    gate = head * torch.cat([last_up.T, last_bias[None]])  # [rank + 1, width]
    readers = [*(down for down, _, _ in earlier), torch.cat([last_down, head])]  # of each x
    narrow, gated = _cut(functional.linear(first, torch.cat([readers[0], gate])), len(readers[0]))
    factor = None
    for (_, up, bias), reader in zip(earlier, readers[1:], strict=True):
        wide = functional.linear(narrow, up, bias + 1 if factor is None else bias)
        factor = wide if factor is None else factor + wide
        narrow = functional.linear(first * factor, reader)
    narrow, of_x = _cut(narrow, len(last_down))
    gated, of_bias = _cut(gated, len(last_down))
    return torch.cat([narrow * gated, of_x, of_bias], 1).sum(1)
