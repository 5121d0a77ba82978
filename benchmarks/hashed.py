"""Hashed bags, beside torch and FBGEMM on full tables; and how a sparse step grows."""

import importlib.util
import sys
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace

import torch
from contenders import LEARNING_RATE, Contender, require_close
from torch import Tensor
from workloads import BATCHES, WORKLOADS, Workload, as_hashed_ids

import hashweave as hw

_CHECK_ELEMENTS = 2**24  # the reference keeps an address for each element, so it takes a batch in slices


class Bags(Contender):
    def __init__(self, workload: Workload, rows: list[Tensor]) -> None:
        self.workload, self.device = workload, rows[0].device.type
        self.offsets = workload.offsets(self.device)
        self.first_rows = rows[0]
        # A long bag adds one value thousands of times, and the roundings of that do not cancel.
        self.tolerance = max(1e-4, workload.long_length / 2**27) if workload.dtype == torch.float32 else 2**-7
        self.ids = [self.make_ids(batch).reshape(-1) for batch in rows]
        self.weight = self.build()
        self.grad = torch.randn_like(self.forward(0))
        # The GPU rows time the gradient alone; the CPU rows add the update, which FBGEMM cannot leave out.
        self.optimizer = torch.optim.SGD([self.weight], LEARNING_RATE) if self.device == "cpu" else None

    def make_ids(self, rows: Tensor) -> Tensor:
        return rows

    @abstractmethod
    def build(self) -> Tensor:
        """Makes the layer, and returns its weight."""

    def step(self, batch: int) -> None:
        self.weight.grad = None
        self.forward(batch).backward(self.grad)
        if self.optimizer:
            self.optimizer.step()


class Hashweave(Bags):
    name = "hashweave"
    sparse = False

    def build(self) -> Tensor:
        width = self.workload.chunk if self.sparse else None
        memory = hw.Memory(
            numel=self.workload.memory_numel, width=width, dtype=self.workload.dtype, device=self.device
        )
        names = [f"table {index}" for index in range(len(self.workload.tables))]
        scheme = hw.schemes.Robe(self.workload.chunk)
        self.layer = hw.nn.HashedEmbeddingCollection(
            memory, names, self.workload.dim, scheme=scheme, sparse=self.sparse
        )
        return memory.weight

    def forward(self, batch: int) -> Tensor:
        return self.layer(self.ids[batch], self.offsets)

    def check(self) -> None:
        output = self.forward(0)
        (gradient,) = torch.autograd.grad(output, self.weight, self.grad)
        memory = hw.Memory(
            numel=self.weight.numel(),
            width=self.workload.chunk if self.sparse else None,
            dtype=torch.float64,
            device=self.device,
        )
        oracle = hw.nn.HashedEmbeddingCollection(memory, self.layer.features, self.workload.dim)
        oracle.load_state_dict(self.layer.state_dict())
        ids, batch = self.ids[0].view(len(self.workload.tables), -1), self.workload.batch
        samples = max(_CHECK_ELEMENTS * batch // (ids.numel() * self.workload.dim), 1)
        torch.use_deterministic_algorithms(False)  # or the oracle's hot addresses take minutes
        for start in range(0, batch, samples):
            part = slice(start, min(start + samples, batch))
            part_ids = ids[:, int(self.offsets[part.start]) : int(self.offsets[part.stop])].reshape(-1)
            with hw.backend("reference"):
                expected = oracle(part_ids, self.workload.offsets(self.device, part))
            require_close("the output", output[part].detach(), expected.detach(), self.tolerance)
            expected.backward(self.grad[part].double())
        torch.use_deterministic_algorithms(self.deterministic)
        require_close("the gradient", gradient.to_dense(), memory.weight.grad, self.tolerance)


class HashweaveOnHashedIds(Hashweave):
    name = "hashweave, 64-bit ids"

    def make_ids(self, rows: Tensor) -> Tensor:
        return as_hashed_ids(rows)


class HashweaveDeterministic(Hashweave):
    name = "hashweave, deterministic"
    deterministic = True


class HashweaveSparse(Hashweave):
    """With an SGD step on either device."""

    sparse = True

    def __init__(self, workload: Workload, rows: list[Tensor]) -> None:
        super().__init__(workload, rows)
        self.optimizer = hw.optim.SGD([self.weight], LEARNING_RATE)


class HashweaveInBackward(HashweaveSparse):
    name = "hashweave, in backward"

    def __init__(self, workload: Workload, rows: list[Tensor]) -> None:
        super().__init__(workload, rows)
        self.optimizer.step_in_backward(self.layer)


class Torch(Bags):
    """On a CPU, full tables with a sparse gradient. On a GPU, one table of the memory's bytes."""

    name = "torch"

    @property
    def table_rows(self) -> int:
        return (
            sum(self.workload.tables)
            if self.device == "cpu"
            else self.workload.memory_numel // self.workload.dim
        )

    def make_ids(self, rows: Tensor) -> Tensor:
        sizes = torch.tensor(self.workload.tables, device=rows.device)
        return (rows + (sizes.cumsum(0) - sizes)[:, None]) % self.table_rows

    def build(self) -> Tensor:
        table = torch.empty(self.table_rows, self.workload.dim, dtype=self.workload.dtype, device=self.device)
        table.uniform_(-0.02, 0.02)
        self.layer = torch.nn.EmbeddingBag.from_pretrained(
            table, freeze=False, mode="sum", include_last_offset=True, sparse=self.device == "cpu"
        )
        return self.layer.weight

    def forward(self, batch: int) -> Tensor:
        return self.layer(self.ids[batch], self.offsets)

    def by_bag(self, output: Tensor) -> Tensor:
        """An output or its gradient as [bags, dim], in the order of the offsets."""
        return output

    def check(self) -> None:
        touched, ranks = torch.unique(Torch.make_ids(self, self.first_rows), return_inverse=True)
        before = self.weight.detach()[touched].double().requires_grad_()
        bag_of_id = torch.repeat_interleave(self.offsets.diff())
        expected = before.new_zeros(len(self.offsets) - 1, self.workload.dim)
        expected.index_add_(0, bag_of_id, before.index_select(0, ranks.view(-1)))
        require_close("the output", self.by_bag(self.forward(0).detach()), expected.detach(), self.tolerance)
        if self.device == "cpu" and self.workload.dtype == torch.bfloat16:
            return  # its sparse update sums in bfloat16, and is far off
        expected.backward(self.by_bag(self.grad).double())
        self.step(0)
        if self.device == "cpu":
            gradient = (before.detach() - self.weight.detach()[touched]) / LEARNING_RATE
        else:
            gradient = self.weight.grad[touched]
        require_close("the gradient", gradient, before.grad, self.tolerance)


class Fbgemm(Torch):
    """FBGEMM's table-batched embedding, on full tables, with its fused SGD."""

    name = "FBGEMM"

    def make_ids(self, rows: Tensor) -> Tensor:
        return rows

    def build(self) -> Tensor:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
        self.layer = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, self.workload.dim, *place) for rows in self.workload.tables],
            optimizer=tbe.OptimType.EXACT_SGD,
            learning_rate=LEARNING_RATE,
        )
        return self.layer.weights_host.detach().view(-1, self.workload.dim).uniform_(-0.02, 0.02)

    def step(self, batch: int) -> None:
        self.forward(batch).backward(self.grad)

    def by_bag(self, output: Tensor) -> Tensor:
        return output.view(self.workload.batch, -1, self.workload.dim).transpose(0, 1).flatten(0, 1)


def entrants(kinds: list[type[Bags]], workload: Workload, device: str) -> tuple[str, list[Contender]]:
    rows = [workload.draw_rows(seed, device) for seed in range(BATCHES)]
    return workload.name, [kind(workload, rows) for kind in kinds]


def bags(device: str) -> Iterator[tuple[str, list[Contender]]]:
    kinds: list[type[Bags]] = [Hashweave, HashweaveOnHashedIds, Torch]
    if device == "cuda":
        kinds.insert(2, HashweaveDeterministic)
    elif importlib.util.find_spec("fbgemm_gpu"):
        kinds.append(Fbgemm)
    else:
        print("FBGEMM is left out: install the package's `bench` extra to time it.", file=sys.stderr)
    for workload in WORKLOADS[device]:
        yield entrants(kinds, workload, device)


def growth(device: str) -> Iterator[tuple[str, list[Contender]]]:
    for name, memory_bytes, batch in (
        ("16 MB", 16e6, 4096),
        ("1 GB", 1e9, 4096),
        ("1 GB, 10 times the ids", 1e9, 40_960),
    ):
        workload = replace(WORKLOADS["cpu"][1], name=name, batch=batch, memory_bytes=int(memory_bytes))
        yield entrants([HashweaveSparse, HashweaveInBackward], workload, device)
