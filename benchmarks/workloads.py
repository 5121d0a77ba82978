"""The benchmarks' shapes, and their synthetic ids."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hashweave.data.cardinalities import KAGGLE

COMPRESSION = 1000
POWER_LAW_EXPONENT = 1.05
BATCHES = 8  # rotated through, so that no run finds its ids in a cache
_SCATTER = 2_654_435_761  # a prime above every table's size, so that it permutes the rows


# The tables of MLPerf's DLRM-DCNv2 benchmark, and the ids in each one's bags.
MLPERF = (
    40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956, 405_282, 10, 2_209,
    11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12_973, 108, 36,
)  # fmt: skip
MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)


def as_hashed_ids(rows: Tensor) -> Tensor:
    """Spread over all 64 bits, as ids hashed from text are."""
    return (rows + 1) * -0x61C8_8646_80B5_83EB  # odd, so distinct rows stay distinct


@dataclass(frozen=True)
class Workload:
    name: str
    tables: tuple[int, ...]  # rows in each
    batch: int
    bag_length: int | tuple[int, ...]  # of all tables, or of each
    dim: int
    chunk: int | None = None
    memory_bytes: int | None = None  # by default, a share of the tables
    dtype: torch.dtype = torch.float32
    exponent: float = POWER_LAW_EXPONENT
    long_bags: int = 0  # in each table, evenly spaced among the others
    long_length: int = 0

    @property
    def memory_numel(self) -> int:
        if self.memory_bytes:
            return self.memory_bytes // self.dtype.itemsize
        return sum(self.tables) * self.dim // COMPRESSION

    def lengths(self, device: str) -> Tensor:
        """[tables, batch]: of each bag."""
        usual = torch.tensor(self.bag_length, device=device).expand(len(self.tables))
        lengths = usual[:, None].repeat(1, self.batch)
        lengths[:, [self.batch * bag // self.long_bags for bag in range(self.long_bags)]] = self.long_length
        return lengths

    def offsets(self, device: str, samples: slice = slice(None)) -> Tensor:
        return torch.nn.functional.pad(self.lengths(device)[:, samples].flatten().cumsum(0), (1, 0))

    def draw_by_table(self, seed: int, device: str) -> list[Tensor]:
        """Each table's ids: ranks that follow a power law, scattered over its rows."""
        generator = torch.Generator(device).manual_seed(seed)
        rows = []
        for size, count in zip(self.tables, self.lengths(device).sum(1).tolist(), strict=True):
            shares = torch.arange(1, size + 1, dtype=torch.float64, device=device) ** -self.exponent
            cumulative = shares.cumsum(0)
            draws = torch.rand(count, generator=generator, dtype=torch.float64, device=device)
            rows.append(torch.searchsorted(cumulative, draws * cumulative[-1]) * _SCATTER % size)
        return rows

    def draw_rows(self, seed: int, device: str) -> Tensor:
        """[tables, ids], for tables whose bags are alike."""
        return torch.stack(self.draw_by_table(seed, device))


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
