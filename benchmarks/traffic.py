"""The bytes that each rank sends in a fused step, as Linux counts them on the loopback interface."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import distributed as dist
from workloads import WORKLOADS

import hashweave as hw

_RANKS = (2, 8)
_BATCHES = (1_024, 8_192)  # of each rank
_COMPRESSIONS = (1000, 100, 10)


def _loopback_bytes() -> int:
    dist.barrier()
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line)
    dist.barrier()
    return int(line.split(":")[1].split()[0])


def _measure(rank: int, ranks: int, store: str, results: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    wide = WORKLOADS["cuda"][0]
    ids = {batch: replace(wide, batch=batch).draw_rows(rank, "cpu").T for batch in _BATCHES}
    megabytes = {}
    for compression in _COMPRESSIONS:
        torch.manual_seed(0)
        memory = hw.Memory(numel=sum(wide.tables) * wide.dim // compression)
        layer = hw.nn.HashedEmbeddingCollection(memory, map(str, range(len(wide.tables))), wide.dim)
        handle = hw.optim.RowwiseAdagrad(layer.parameters()).step_in_backward(layer)
        layer(ids[_BATCHES[0]][:1]).sum().backward()  # the first step also copies the optimizer's state
        for batch in _BATCHES:
            before = _loopback_bytes()
            layer(ids[batch]).sum().backward()
            megabytes[compression, batch] = (_loopback_bytes() - before) / ranks / 1e6
        handle.remove()
        del memory, layer, handle
    if rank == 0:
        results.put(megabytes)
    dist.destroy_process_group()


def figures() -> Iterator[dict[str, str]]:
    by_ranks = {}
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    for ranks in _RANKS:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_measure, (ranks, f"{folder}/store", results), ranks)
        by_ranks[ranks] = results.get()
    for compression in _COMPRESSIONS:
        yield {"MB that each rank sends": f"1/{compression} of the tables"} | {
            f"{ranks} ranks of {batch:,} rows": f"{by_ranks[ranks][compression, batch]:.1f}"
            for ranks in _RANKS
            for batch in _BATCHES
        }
