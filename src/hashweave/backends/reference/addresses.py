"""Address functions, on int64 tensors that stand for unsigned words."""

import torch
from torch import Tensor

from hashweave.backends.lookup import Lookup, chunk_count, slot_count
from hashweave.schemes.hashing import GOLDEN, MIX_FIRST, MIX_SECOND, SPREAD, as_int64

_LOW_HALF = 2**32 - 1


def _shift_right(word: Tensor, bits: int) -> Tensor:
    return (word >> bits) & (2 ** (64 - bits) - 1)


def _mix(word: Tensor) -> Tensor:
    word = (word ^ _shift_right(word, 30)) * as_int64(MIX_FIRST)
    word = (word ^ _shift_right(word, 27)) * as_int64(MIX_SECOND)
    return word ^ _shift_right(word, 31)


def _multiply_high(word: Tensor, factor: int) -> Tensor:
    """The upper 64 bits of the 128-bit product, by long multiplication in halves."""
    high, low = _shift_right(word, 32), word & _LOW_HALF
    factor_high, factor_low = factor // 2**32, factor % 2**32
    middle = high * factor_low + _shift_right(low * factor_low, 32)
    carry = _shift_right(low * factor_high + (middle & _LOW_HALF), 32)
    return high * factor_high + _shift_right(middle, 32) + carry


def robe_key(ids: Tensor, features: Tensor, constants: Tensor) -> Tensor:
    return _mix(ids ^ constants[features])


def robe_code(keys: Tensor, chunk_index: Tensor, constants: Tensor, slots: int) -> Tensor:
    return _multiply_high((keys ^ (chunk_index * as_int64(GOLDEN))) * as_int64(SPREAD), 2 * slots)


SCHEMES = {"robe": (robe_key, robe_code)}


def locate(
    ids: Tensor, features: Tensor, constants: Tensor, lookup: Lookup, numel: int
) -> tuple[Tensor, Tensor]:
    """The address of every element of the ids' vectors, and its sign. Both are int64 [..., dim]."""
    chunk_index = torch.arange(chunk_count(lookup), device=ids.device)
    key_of, code_of = SCHEMES[lookup.scheme]
    keys = key_of(ids.long(), features, constants)
    codes = code_of(keys[..., None], chunk_index, constants, slot_count(lookup, numel))
    column = torch.arange(lookup.dim, device=ids.device)
    codes = codes[..., column // lookup.chunk]
    return (codes >> 1) * lookup.align + column % lookup.chunk, 1 - 2 * (codes & int(lookup.signed))
