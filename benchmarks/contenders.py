"""hashweave and its baselines, each through its public modules, and each checked before it is timed."""

import warnings
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from workloads import Workload

import hashweave as hw

LEARNING_RATE = 0.01
_CHECK_SAMPLES = 2048  # the reference keeps an address for each element, so it takes a batch in slices


class WrongResultError(Exception):
    pass


def require_close(what: str, actual: Tensor, expected: Tensor, tolerance: float = 1e-4) -> None:
    error = float((actual.double() - expected).abs().max() / expected.abs().max())
    if not error <= tolerance:
        raise WrongResultError(f"{what} is off by {error:.2g} of its largest value")


class Contender(ABC):
    name: str
    deterministic = False

    def __init__(self, workload: Workload, rows: list[Tensor]) -> None:
        self.workload, self.device = workload, rows[0].device.type
        self.offsets = workload.offsets(self.device)
        self.first_rows = rows[0]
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

    @abstractmethod
    def forward(self, batch: int) -> Tensor: ...

    @abstractmethod
    def check(self) -> None:
        """Raises WrongResultError unless batch 0's output and gradient match a float64 oracle's."""

    def step(self, batch: int) -> None:
        self.weight.grad = None
        self.forward(batch).backward(self.grad)
        if self.optimizer:
            self.optimizer.step()


class Hashweave(Contender):
    name = "hashweave"

    def build(self) -> Tensor:
        memory = hw.Memory(numel=self.workload.memory_numel, device=self.device)
        names = [f"table {index}" for index in range(len(self.workload.tables))]
        scheme = hw.schemes.Robe(self.workload.chunk)
        self.layer = hw.nn.HashedEmbeddingCollection(memory, names, self.workload.dim, scheme=scheme)
        return memory.weight

    def forward(self, batch: int) -> Tensor:
        return self.layer(self.ids[batch], self.offsets)

    def check(self) -> None:
        output = self.forward(0)
        (gradient,) = torch.autograd.grad(output, self.weight, self.grad)
        memory = hw.Memory(numel=self.weight.numel(), dtype=torch.float64, device=self.device)
        oracle = hw.nn.HashedEmbeddingCollection(memory, self.layer.features, self.workload.dim)
        oracle.load_state_dict(self.layer.state_dict())
        ids = self.ids[0].view(len(self.workload.tables), self.workload.batch, -1).transpose(0, 1)
        torch.use_deterministic_algorithms(False)  # or the oracle's hot addresses take minutes
        for start in range(0, len(ids), _CHECK_SAMPLES):
            part = slice(start, start + _CHECK_SAMPLES)
            with hw.backend("reference"):
                expected = oracle(ids[part])
            require_close("the output", output[part].detach(), expected.detach())
            expected.backward(self.grad[part].double())
        torch.use_deterministic_algorithms(self.deterministic)
        require_close("the gradient", gradient, memory.weight.grad)


class HashweaveOnHashedIds(Hashweave):
    name = "hashweave, 64-bit ids"

    def make_ids(self, rows: Tensor) -> Tensor:
        return (rows + 1) * -0x61C8_8646_80B5_83EB  # odd, so distinct rows stay distinct


class HashweaveDeterministic(Hashweave):
    name = "hashweave, deterministic"
    deterministic = True


class Torch(Contender):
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
        table = torch.empty(self.table_rows, self.workload.dim, device=self.device).uniform_(-0.02, 0.02)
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
        expected = before[ranks.view(-1, self.workload.bag_length)].sum(1)
        require_close("the output", self.by_bag(self.forward(0).detach()), expected.detach())
        expected.backward(self.by_bag(self.grad).double())
        self.step(0)
        if self.device == "cpu":
            gradient = (before.detach() - self.weight.detach()[touched]) / LEARNING_RATE
        else:
            gradient = self.weight.grad[touched]
        require_close("the gradient", gradient, before.grad)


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
