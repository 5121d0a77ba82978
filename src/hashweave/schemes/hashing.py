"""The constants of the default hash, and its mixing function for numbers, arrays and tensors.

Saved models depend on every number here. docs/formats.md states the whole function.
"""

import numpy as np
import torch
from torch import Tensor

HASH_VERSION = 1

# SplitMix64's increment and finalizer (Steele, Lea and Flood, 2014).
GOLDEN = 0x9E3779B97F4A7C15
MIX_FIRST = 0xBF58476D1CE4E5B9
MIX_SECOND = 0x94D049BB133111EB
# Carries a chunk's word into the high bits, from which its place is drawn.
SLOT_MULTIPLIER = 0xD1342543DE82EF95

_WORD = 2**64
UNNAMED_TABLE = ("",)  # the tables of a layer that has only one


def mix(word: int) -> int:
    word %= _WORD
    word = (word ^ (word >> 30)) * MIX_FIRST % _WORD
    word = (word ^ (word >> 27)) * MIX_SECOND % _WORD
    return word ^ (word >> 31)


def mix_all(words: np.ndarray) -> np.ndarray:
    """`mix`, for an array of uint64."""
    words = (words ^ (words >> 30)) * MIX_FIRST
    words = (words ^ (words >> 27)) * MIX_SECOND
    return words ^ (words >> 31)


def unmix_all(words: np.ndarray) -> np.ndarray:
    """The inverse of `mix_all`."""
    for shift, factor in ((31, MIX_SECOND), (27, MIX_FIRST), (30, 1)):
        words = (words ^ words >> shift ^ words >> 2 * shift) * np.uint64(pow(factor, -1, _WORD))
    return words


def shift_right(words: Tensor, bits: int) -> Tensor:
    """Shift int64 tensors right as if they were unsigned."""
    return (words >> bits) & (2 ** (64 - bits) - 1)


def mix_tensor(words: Tensor) -> Tensor:
    words = (words ^ shift_right(words, 30)) * as_int64(MIX_FIRST)
    words = (words ^ shift_right(words, 27)) * as_int64(MIX_SECOND)
    return words ^ shift_right(words, 31)


def as_int64(word: int) -> int:
    """The signed number with the same 64 bits."""
    return (word + 2**63) % _WORD - 2**63


def table_salt(seed: int, table: str) -> int:
    """One word that stands for a layer's seed and a table's name."""
    salt = mix(seed + GOLDEN)
    for byte in list(table.encode()):
        salt = mix((salt ^ byte) + GOLDEN)
    return as_int64(salt)


def table_salts(seed: int | None, tables: tuple[str, ...]) -> Tensor:
    assert seed is not None
    return torch.tensor([table_salt(seed, table) for table in tables], dtype=torch.int64, device="cpu")
