"""The benchmarks' shapes, and their synthetic ids."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hashweave.data.cardinalities import KAGGLE

COMPRESSION = 1000
POWER_LAW_EXPONENT = 1.05
BATCHES = 8  # rotated through, so that no run finds its ids in a cache
_SCATTER = 2_654_435_761  # a prime above every table's size, so that it permutes the rows


@dataclass(frozen=True)
class Workload:
    name: str
    tables: tuple[int, ...]  # rows in each
    batch: int
    bag_length: int
    dim: int
    chunk: int
    memory_bytes: int | None = None  # by default, a share of the tables

    @property
    def memory_numel(self) -> int:
        return self.memory_bytes // 4 if self.memory_bytes else sum(self.tables) * self.dim // COMPRESSION

    def offsets(self, device: str) -> Tensor:
        return torch.arange(len(self.tables) * self.batch + 1, device=device) * self.bag_length

    def draw_rows(self, seed: int, device: str) -> Tensor:
        """[tables, batch * bag_length]: ranks that follow a power law, scattered over each table's rows."""
        generator = torch.Generator(device).manual_seed(seed)
        rows = []
        for size in self.tables:
            shares = torch.arange(1, size + 1, dtype=torch.float64, device=device) ** -POWER_LAW_EXPONENT
            cumulative = shares.cumsum(0)
            draws = torch.rand(
                self.batch * self.bag_length, generator=generator, dtype=torch.float64, device=device
            )
            rows.append(torch.searchsorted(cumulative, draws * cumulative[-1]) * _SCATTER % size)
        return torch.stack(rows)


WORKLOADS = {
    "cuda": (
        Workload("wide", KAGGLE, batch=65_536, bag_length=1, dim=128, chunk=32),
        Workload("small", KAGGLE, batch=4_096, bag_length=1, dim=16, chunk=4),
        Workload("multi-hot", (10_000_000,), batch=16_384, bag_length=64, dim=128, chunk=32),
    ),
    "cpu": (
        Workload("dim 16", KAGGLE, batch=4_096, bag_length=1, dim=16, chunk=4),
        Workload("dim 64", KAGGLE, batch=4_096, bag_length=1, dim=64, chunk=16),
        Workload("multi-hot", (4_000_000,), batch=2_048, bag_length=64, dim=128, chunk=32),
    ),
}
