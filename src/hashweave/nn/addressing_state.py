"""A layer's addressing as one int64 tensor, which no dtype cast can round. See docs/formats.md."""

import struct

import torch
from torch import Tensor

from hashweave.schemes.hashing import HASH_VERSION
from hashweave.schemes.robe import Robe

STATE_VERSION = 1
_ROBE = 1
_FIELDS = 9


def pack_state(scheme: Robe, dim: int, scale: float) -> Tensor:
    (scale_bits,) = struct.unpack("<q", struct.pack("<d", scale))
    header = [STATE_VERSION, _ROBE, HASH_VERSION]
    fields = [dim, scheme.seed, scheme.chunk, scheme.align, int(scheme.signed), scale_bits]
    return torch.tensor(header + fields, dtype=torch.int64, device="cpu")


def unpack_state(state: object) -> tuple[Robe, int, float]:
    """The scheme, dim and scale that `pack_state` was given."""
    if not isinstance(state, Tensor) or state.dtype != torch.int64 or state.dim() != 1:
        raise ValueError(
            f"a hashed layer's _extra_state must be a flat int64 tensor, not {state!r}. "
            "Was the state_dict cast to another dtype?"
        )
    values = state.tolist()
    if values[:3] != [STATE_VERSION, _ROBE, HASH_VERSION] or len(values) != _FIELDS:
        raise ValueError(
            f"a hashed layer's _extra_state is damaged, or comes from a newer hashweave: it has "
            f"{len(values)} fields, and its format, scheme and hash version are {values[:3]}"
        )
    dim, seed, chunk, align, signed, scale_bits = values[3:]
    (scale,) = struct.unpack("<d", struct.pack("<q", scale_bits))
    return Robe(chunk, align=align, signed=bool(signed), seed=seed), dim, scale
