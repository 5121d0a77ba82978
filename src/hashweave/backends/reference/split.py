"""A float32 number as a bfloat16 one, rounded half away from zero, and the signed 16-bit remainder."""

import torch
from torch import Tensor

from hashweave.backends.rule import SPLIT_NAN


def split(exact: Tensor) -> tuple[Tensor, Tensor]:
    bits = torch.where(exact.isnan(), SPLIT_NAN, exact.view(torch.int32))
    return ((bits + 0x8000) >> 16).to(torch.int16).view(torch.bfloat16), bits.to(torch.int16)


def join(rounded: Tensor, low_bits: Tensor) -> Tensor:
    """Rebuild float32 values from both halves, mostly in place, since a memory may fill its device."""
    exact = rounded.float()
    bits = exact.view(torch.int32).add_(low_bits)
    # A weight that was set to 0 or infinity from outside makes NaN with its old low bits.
    bits.sub_(low_bits * exact.isnan())
    return exact
