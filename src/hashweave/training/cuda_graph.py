"""Runs a step as one CUDA graph, which spares the host a hundred launches."""

from collections.abc import Callable

import torch

from hashweave.data.batch import Batch

_SPARE_ENTRIES = 0.25  # for lists that are longer than those so far


class CudaGraphStep:
    """The first batch runs eagerly, which compiles kernels and makes state. The next one is captured."""

    def __init__(self, batch_size: int, device: torch.device) -> None:
        self._batch_size = batch_size
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._static: Batch | None = None  # what the graph reads
        self._graph: torch.cuda.CUDAGraph | None = None

    def _begin_anew(self, batch: Batch) -> Batch:
        self._graph = None
        self._static = batch.map(torch.clone)
        bags = self._static.bags
        if bags is not None:  # keys past the last offset are in no bag
            spare = bags.keys.new_zeros(1 + int(_SPARE_ENTRIES * len(bags.keys)))
            self._static.bags = bags._replace(keys=torch.cat([bags.keys, spare]))
        return self._static

    def run(self, step: Callable[[Batch], None], batch: Batch) -> None:
        """`step` must be the same at each call. Keeping it would make a cycle, and hold on to its model."""
        if len(batch) < self._batch_size:
            if self._static is None:
                step(batch)
                return
            batch = batch.padded(self._batch_size)  # an eager step would need memory beside the graph's
        pairs = [] if self._static is None else list(zip(self._static.tensors, batch.tensors, strict=True))
        if self._static is None or any(len(static) < len(tensor) for static, tensor in pairs):
            step(self._begin_anew(batch))
            return
        for static, tensor in pairs:
            static[: len(tensor)].copy_(tensor)
        with torch.cuda.device(self._device):
            if self._graph is None:
                self._graph = torch.cuda.CUDAGraph()
                # Other threads pin memory meanwhile.
                with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                    step(self._static)
            self._graph.replay()
