"""Tells one launch where any number of tensors lie, without making the host wait."""

import itertools
from collections import OrderedDict
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.launch import ceil_div
from hashweave.backends.cuda.search import first_step_for, last_at_most

# The table's columns: a tensor's first program and its size, then an offset for each field of Trained.
FIRST_PROGRAM, SIZE, WEIGHT, GRAD, LOW_BITS, FIRST, SECOND, PEAK, STEP = map(tl.constexpr, range(9))

_RECENT_TABLES = 256
_recent: OrderedDict[tuple[torch.device, tuple[int, ...]], tuple[Tensor, object]] = OrderedDict()
_captured: list[Tensor] = []  # never freed: a CUDA graph reads them at each replay


class TensorTable(NamedTuple):
    words: Tensor
    tensor_count: int
    first_step: int


def _upload(words: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the table on the device. Addresses seldom change between steps, so most calls copy nothing."""
    on_gpu = device.type == "cuda"
    capturing = on_gpu and torch.cuda.is_current_stream_capturing()
    stream = torch.cuda.current_stream(device) if on_gpu else None
    table, table_stream = _recent.pop((device, words), (None, None))
    # Another stream's copy may still be queued, except that a capture begins by waiting for all.
    if table is None or not (capturing or table_stream == stream):
        table_stream = stream
        staged = torch.tensor(words, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        table = staged.to(device, non_blocking=True)
        if capturing:  # it is filled only by a replay, so it serves no other call
            _captured.extend((staged, table))
            return table
    if capturing:
        _captured.append(table)
    _recent[device, words] = table, table_stream
    if len(_recent) > _RECENT_TABLES:
        _recent.popitem(last=False)
    return table


def make_table(
    sample: tuple[Tensor | None, ...], addresses: list[list[int]], sizes: list[int], per_program: int
) -> tuple[TensorTable, int]:
    """The table, and the programs that it needs. Offsets count elements from the first tensor, `sample`."""
    *first_programs, programs = itertools.accumulate(
        (ceil_div(size, per_program) for size in sizes), initial=0
    )
    words = [*first_programs, *sizes]
    for part, column in zip(sample, zip(*addresses, strict=True), strict=True):
        itemsize = 1 if part is None else part.itemsize
        words += [(address - column[0]) // itemsize for address in column]
    assert sample[0] is not None
    return TensorTable(
        _upload(tuple(words), sample[0].device), len(sizes), first_step_for(len(sizes))
    ), programs


@triton.jit
def find_tensor(
    table: tl.tensor, tensor_count: tl.tensor, first_step: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's tensor, and the program's number among those of that tensor."""
    program = tl.program_id(0)
    tensor = last_at_most(table, program, tensor_count, first_step)
    return tensor, program - tl.load(table + tensor)


@triton.jit
def offset_of(
    row: tl.tensor, tensor_count: tl.tensor, COLUMN: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    offset = tl.load(row + COLUMN * tensor_count)
    if ALIGNED:
        # No more than 4 even for 16-bit types, so that each thread holds the same elements of every array.
        offset = offset // 4 * 4
    return offset
