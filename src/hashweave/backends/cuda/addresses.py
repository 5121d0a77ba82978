"""The schemes' functions, and the step from a piece's number to its place in a vector."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hashweave.backends.cuda.launch import TRITON_DTYPES
from hashweave.backends.lookup import Lookup, code_dtype, slot_count
from hashweave.schemes import hashing

GOLDEN = tl.constexpr(hashing.GOLDEN)
MIX_FIRST = tl.constexpr(hashing.MIX_FIRST)
MIX_SECOND = tl.constexpr(hashing.MIX_SECOND)
SPREAD = tl.constexpr(hashing.SPREAD)


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 30)) * MIX_FIRST
    word = (word ^ (word >> 27)) * MIX_SECOND
    return word ^ (word >> 31)


@triton.jit
def robe_key(ids: tl.tensor, features: tl.tensor, constants: tl.tensor) -> tl.tensor:
    return _mix((ids ^ tl.load(constants + features)).to(tl.uint64)).to(tl.int64)


@triton.jit
def robe_code(keys: tl.tensor, chunk_index: tl.tensor, constants: tl.tensor, slots: tl.tensor) -> tl.tensor:
    word = (keys.to(tl.uint64) ^ (chunk_index.to(tl.uint64) * GOLDEN)) * SPREAD
    return tl.umulhi(word, tl.zeros_like(word) + slots.to(tl.uint64) * 2)


class Scheme(NamedTuple):
    key_of: Any
    code_of: Any


SCHEMES = {"robe": Scheme(robe_key, robe_code)}


def addressing(lookup: Lookup, numel: int) -> dict[str, Any]:
    """The arguments of every kernel that finds a key's vector in the memory."""
    return {
        "slots": slot_count(lookup, numel),
        "scale": lookup.scale,
        "CODE_OF": SCHEMES[lookup.scheme].code_of,
        "CODE": TRITON_DTYPES[code_dtype(numel)],
        "DIM": lookup.dim,
        "CHUNK": lookup.chunk,
        "ALIGN": lookup.align,
        "SIGNED": lookup.signed,
    }


@triton.jit
def with_sign(values: tl.tensor, codes: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    if SIGNED:
        values = values * (1 - 2 * (codes & 1)).to(values.dtype)
    return values


@triton.jit
def number_pieces(PER_PROGRAM: tl.constexpr, PIECES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's share of (item, piece) pairs. Only the scalar part needs 64 bits."""
    first = tl.program_id(0).to(tl.int64) * PER_PROGRAM
    local = (first % PIECES).to(tl.uint32) + tl.arange(0, PER_PROGRAM).to(tl.uint32)
    return (first // PIECES).to(tl.int32) + (local // PIECES).to(tl.int32), (local % PIECES).to(tl.int32)


@triton.jit
def piece_columns(
    piece: tl.tensor, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr, CHUNK_PIECES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """[pieces, WIDTH]: each element's place in its chunk and in its vector, and whether it exists."""
    within = (piece % CHUNK_PIECES * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]
    columns = (piece // CHUNK_PIECES * CHUNK)[:, None] + within
    exists = tl.full(columns.shape, True, tl.int1)
    if CHUNK % WIDTH != 0 or DIM % CHUNK != 0:
        exists = (within < CHUNK) & (columns < DIM)
    return within, columns, exists
