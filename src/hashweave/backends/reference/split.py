"""A float32 number as a bfloat16 one, rounded half away from zero, and the signed 16-bit remainder."""

import torch
from torch import Tensor

from hashweave.backends.rule import SPLIT_NAN


def split(exact: Tensor) -> tuple[Tensor, Tensor]:
    bits = torch.where(exact.isnan(), SPLIT_NAN, exact.view(torch.int32))
    return ((bits + 0x8000) >> 16).to(torch.int16).view(torch.bfloat16), bits.to(torch.int16)


def join(rounded: Tensor, low_bits: Tensor) -> Tensor:
    exact = ((rounded.view(torch.int16).int() << 16) + low_bits).view(torch.float32)
    # A weight that was set to 0 or infinity from outside makes NaN with its old low bits.
    return torch.where(exact.isnan(), rounded.float(), exact)
