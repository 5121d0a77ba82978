"""Numbers the touched rows of a parameter through a bit for each row.

A word is an int64. Its low half has the bits of 32 rows, and its high half the number of the first of them
that is set, so one load gives a row's number.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.launch import ceil_div, unfilled
from hashweave.backends.cuda.launcher import Launcher, kept
from hashweave.backends.rows import RowGradient

MAX_CAPACITY = 2**31 - 1  # a row's number must fit a word's high half
_WORDS_PER_PROGRAM = 128
_CLEARED_AT_A_TIME = 2048


@triton.jit
def _count_ones(bits: tl.tensor) -> tl.tensor:
    """Count the set bits of a uint32, in a form that the interpreter can run too."""
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _bit_of(row: tl.tensor) -> tl.tensor:
    return tl.full(row.shape, 1, tl.uint32) << (row & 31).to(tl.uint32)


@triton.jit
def mark_in_bitmap(bitmap: tl.tensor, row: tl.tensor, live: tl.tensor) -> None:
    tl.atomic_or(bitmap + (row >> 5), _bit_of(row).to(tl.int64), live, sem="relaxed")


@triton.jit
def rank_in_bitmap(bitmap: tl.tensor, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    word = tl.load(bitmap + (row >> 5), live, other=0)
    return (word >> 32).to(row.dtype) + _count_ones(word.to(tl.uint32) & (_bit_of(row) - 1))


@triton.jit(do_not_specialize=["word_count"])
def list_rows_kernel(
    bitmap: tl.tensor,
    count: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    word_count: tl.int64,
    WIDTH: tl.constexpr,
    PER_PROGRAM: tl.constexpr,
    AT_A_TIME: tl.constexpr,
) -> None:
    """Each program claims a span of the list for its words' rows, names them there, and clears their sums."""
    word = tl.program_id(0).to(tl.int64) * PER_PROGRAM + tl.arange(0, PER_PROGRAM)
    bits = tl.load(bitmap + word, word < word_count, other=0).to(tl.uint32)
    ones = _count_ones(bits)
    total = tl.sum(ones)
    start = tl.atomic_add(count, total.to(tl.int64), sem="relaxed")
    rank = start + (tl.cumsum(ones) - ones)
    tl.store(bitmap + word, (rank << 32) | bits.to(tl.int64), ones > 0)

    left = tl.max(ones)
    while left > 0:
        lowest = _count_ones(bits ^ (bits - 1)) - 1
        tl.store(indices + rank, 32 * word + lowest, bits != 0)
        bits &= bits - 1
        rank += 1
        left -= 1

    cleared = start * WIDTH
    end = (start + total) * WIDTH
    while cleared < end:
        at = cleared + tl.arange(0, AT_A_TIME)
        tl.store(values + at, 0, at < end)
        cleared += AT_A_TIME


def empty_bitmap(like: Tensor, rows: int) -> Tensor:
    """Allocate a cleared bitmap, with a last word that counts the rows listed."""
    return like.new_zeros(ceil_div(rows, 32) + 1, dtype=torch.int64)


@kept
def _launcher(width: int) -> Launcher:
    return Launcher(
        list_rows_kernel, WIDTH=width, PER_PROGRAM=_WORDS_PER_PROGRAM, AT_A_TIME=_CLEARED_AT_A_TIME
    )


def list_marked_rows(bitmap: Tensor, capacity: int, width: int, dtype: torch.dtype) -> RowGradient:
    """A gradient of zeros at the marked rows. From then on, the bitmap gives each row's place in it."""
    values = unfilled(bitmap, (capacity, width), dtype=dtype)
    indices = unfilled(bitmap, (capacity,), dtype=torch.int64)
    count = bitmap[-1:]
    words = bitmap.numel() - 1
    _launcher(width)(ceil_div(words, _WORDS_PER_PROGRAM), bitmap, count, indices, values, words)
    return RowGradient(values, indices, count)
