"""Brings rows to a device. On a GPU, threads pin the next batches, which are copied while it computes."""

import collections
import functools
from collections.abc import Iterable, Iterator

import torch

from hashweave.data.batch import Batch
from hashweave.data.cache import RowCache
from hashweave.data.prefetch import prefetch_map
from hashweave.data.rows import Rows, Selection
from hashweave.data.sharding import GatheredRows

_PINNING_THREADS = 8
_BATCHES_IN_FLIGHT = 8  # without a bound, the host would fill the GPU with batches that wait their turn
_GPU_PIECE_BYTES = 30 * 2**20  # just under a power of two, to which torch rounds pinned memory up


def _pinned(rows: Rows | Selection, gpu: int) -> Batch:
    torch.cuda.set_device(gpu)  # or a new thread would open the first GPU as well
    return (Selection.whole(rows) if isinstance(rows, Rows) else rows).as_batch(pinned=True)


def _to_gpu(selections: Iterable[Rows | Selection], device: torch.device) -> Iterator[Batch]:
    computing = torch.cuda.current_stream(device)
    copying = torch.cuda.Stream(device)
    in_flight: collections.deque[torch.cuda.Event] = collections.deque()
    tasks = (functools.partial(_pinned, selection, computing.device_index) for selection in selections)
    for pinned in prefetch_map(tasks, _PINNING_THREADS):
        with copying:
            batch = pinned.map(lambda tensor: tensor.to(device, non_blocking=True))
        computing.wait_stream(copying)
        for tensor in batch.tensors:
            tensor.record_stream(computing)
        yield batch
        in_flight.append(computing.record_event())
        if len(in_flight) > _BATCHES_IN_FLIGHT:
            in_flight.popleft().synchronize()


def to_device(stream: Iterable[Rows | Selection], device: torch.device) -> Iterator[Batch]:
    return _to_gpu(stream, device) if device.type == "cuda" else (rows.as_batch() for rows in stream)


def batches_in_order(
    source: RowCache | GatheredRows, device: torch.device, max_rows: int = 2**31
) -> Iterator[Batch]:
    pieces = source.in_order(size=_GPU_PIECE_BYTES if device.type == "cuda" else None)
    slices = (rows[start : start + max_rows] for rows in pieces for start in range(0, len(rows), max_rows))
    return to_device(slices, device)
