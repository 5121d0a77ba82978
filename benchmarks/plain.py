"""Plain tables: Embedding, EmbeddingBag and IndexLinear, beside torch's layers."""

from collections.abc import Iterator
from typing import Any

import torch
from contenders import LEARNING_RATE, Contender, require_close
from torch import Tensor
from workloads import BATCHES, Workload

import hashweave as hw

VOCABULARY, KEYS = 50_257, 2**22


def _dense_sums(ids: Tensor, shares: Tensor, rows: int) -> Tensor:
    return shares.new_zeros(rows, shares.shape[1]).index_add_(0, ids, shares)


class Table(Contender):
    """The forward, and the backward to a dense gradient. Bags of one id go through `Embedding`."""

    def __init__(self, library: Any, workload: Workload, table: Tensor, ids: list[Tensor]) -> None:
        self.name, self.ids, self.length = library.__name__.split(".")[0], ids, workload.bag_length
        if self.length == 1:
            self.layer, self.offsets = library.Embedding.from_pretrained(table, freeze=False), ()
        else:
            self.layer = library.EmbeddingBag.from_pretrained(table, freeze=False, mode="sum")
            self.offsets = (workload.offsets(table.device.type)[:-1],)
        self.grad = torch.randn_like(self.forward(0))

    def forward(self, batch: int) -> Tensor:
        return self.layer(self.ids[batch], *self.offsets)

    def step(self, batch: int) -> None:
        self.forward(batch).backward(self.grad)
        self.layer.weight.grad = None

    def check(self) -> None:
        weight, ids, output = self.layer.weight, self.ids[0], self.forward(0)
        tolerance = 1e-4 if weight.dtype == torch.float32 else 2**-7
        expected = weight.detach()[ids].double().view(len(output), self.length, -1).sum(1)
        require_close("the output", output.detach(), expected, tolerance)
        if self.name == "torch" and weight.is_cpu and weight.dtype == torch.bfloat16:
            return  # it sums in bfloat16, and is far off
        expected = _dense_sums(ids, self.grad.double().repeat_interleave(self.length, 0), len(weight))
        require_close("the gradient", torch.autograd.grad(output, weight, self.grad)[0], expected, tolerance)


def embeddings(device: str) -> Iterator[tuple[str, list[Contender]]]:
    bf16, fp32 = torch.bfloat16, torch.float32
    bags = 16_384 if device == "cuda" else 2_048
    for name, batch, length, dim, dtype in (
        ("bf16, 131,072 ids", 131_072, 1, 768, bf16),
        ("bf16, 8,192 ids", 8_192, 1, 768, bf16),
        ("fp32, 131,072 ids", 131_072, 1, 768, fp32),
        ("fp32, 8,192 ids", 8_192, 1, 768, fp32),
        ("fp32, bags of 64", bags, 64, 128, fp32),
    ):
        workload = Workload(name, (VOCABULARY,), batch, length, dim, dim)
        ids = [workload.draw_rows(seed, device)[0] for seed in range(BATCHES)]
        table = torch.randn(VOCABULARY, dim, device=device, dtype=dtype)
        yield name, [Table(library, workload, table, ids) for library in (hw.nn, torch.nn)]


class SparseLinear(Contender):
    """The forward, the backward and an SGD step."""

    name = "hashweave"

    def __init__(self, outputs: int, keys: list[Tensor], offsets: Tensor) -> None:
        self.keys, self.offsets = keys, offsets
        self.values = torch.randn(len(keys[0]), device=offsets.device)
        self.layer = hw.nn.IndexLinear(KEYS, outputs, device=offsets.device)
        self.grad = torch.randn(len(offsets), outputs, device=offsets.device)
        self.optimizer = self.make_optimizer()

    def make_optimizer(self) -> torch.optim.Optimizer:
        return hw.optim.SGD(self.layer.parameters(), LEARNING_RATE)

    def forward(self, batch: int) -> Tensor:
        return self.layer(self.keys[batch], self.values, self.offsets)

    def step(self, batch: int) -> None:
        self.forward(batch).backward(self.grad)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def check(self) -> None:
        weight, values = self.layer.weight.detach(), self.values.double()[:, None]
        touched, ranks = torch.unique(self.keys[0], return_inverse=True)
        samples = (
            torch.searchsorted(self.offsets, torch.arange(len(ranks), device=ranks.device), right=True) - 1
        )
        before = weight[touched].double()
        expected = _dense_sums(samples, before[ranks] * values, len(self.offsets))
        require_close("the output", (self.forward(0) - self.layer.bias).detach(), expected)
        self.step(0)
        expected = _dense_sums(ranks, self.grad.double()[samples] * values, len(touched))
        require_close("the gradient", (before - weight[touched]) / LEARNING_RATE, expected)


class SparseLinearInBackward(SparseLinear):
    name = "hashweave, in backward"

    def make_optimizer(self) -> torch.optim.Optimizer:
        optimizer = super().make_optimizer()
        optimizer.step_in_backward(self.layer)
        return optimizer


class TorchSparseLinear(SparseLinear):
    name = "torch"
    capturable = False

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.layer.parameters(), LEARNING_RATE)

    def forward(self, batch: int) -> Tensor:
        settings: dict[str, Any] = {"mode": "sum", "sparse": True, "per_sample_weights": self.values}
        pooled = torch.nn.functional.embedding_bag(
            self.keys[batch], self.layer.weight, self.offsets, **settings
        )
        return pooled + self.layer.bias


def index_linears(device: str) -> Iterator[tuple[str, list[Contender]]]:
    even, skewed = torch.full((8192,), 100), torch.full((8192,), 3)
    skewed[::1024] = 50_000
    for name, outputs, lengths in (
        ("1 output", 1, even),
        ("64 outputs", 64, even),
        ("1 output, skewed", 1, skewed),
    ):
        workload = Workload(name, (KEYS,), int(lengths.sum()), 1, outputs, outputs)
        keys = [workload.draw_rows(seed, device)[0] for seed in range(BATCHES)]
        offsets = (lengths.cumsum(0) - lengths).to(device)
        yield (
            name,
            [
                kind(outputs, keys, offsets)
                for kind in (SparseLinear, SparseLinearInBackward, TorchSparseLinear)
            ],
        )
