"""Median times, in milliseconds for one batch."""

import statistics
import time
from collections.abc import Callable

import torch
from workloads import BATCHES

Work = Callable[[int], object]  # takes a batch's number
_ROUNDS = 15


def device_time(work: Work) -> float:
    """Replays a CUDA graph of all the batches, so that the host's time is left out."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for batch in range(BATCHES):
            work(batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        for batch in range(BATCHES):
            work(batch)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(marks[i].elapsed_time(marks[i + 1]) for i in range(_ROUNDS)) / BATCHES


def wall_times(works: list[Work]) -> list[float]:
    """The works take turns, a round of batches each, so that a busy spell on the host slows them alike."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(1 + 2 * _ROUNDS):
        for work, record in zip(works, times, strict=True):
            for batch in range(BATCHES):
                start = time.perf_counter()
                work(batch)
                record.append(time.perf_counter() - start)
    return [1000 * statistics.median(record[BATCHES:]) for record in times]
