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


def wall_time(work: Work) -> float:
    times = []
    for call in range((1 + _ROUNDS) * BATCHES):
        start = time.perf_counter()
        work(call % BATCHES)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[BATCHES:])
