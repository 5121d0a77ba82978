"""A DLRM in plain PyTorch, and the same model on hashweave. Both train on synthetic clicks.

python examples/port_dlrm.py
"""

import torch
from torch import Tensor, nn

import hashweave as hw

TABLES = {"user": 200_000, "item": 50_000, "country": 30}
NUMBERS, DIM, PAIRS = 4, 16, 6


class PlainDlrm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, DIM) for rows in TABLES.values())
        self.bottom = nn.Sequential(nn.Linear(NUMBERS, DIM), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(DIM + PAIRS, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, numbers: Tensor, ids: Tensor) -> Tensor:
        dense = self.bottom(numbers)
        vectors = torch.stack([dense, *(table(ids[:, at]) for at, table in enumerate(self.tables))], 1)
        higher, lower = torch.tril_indices(len(TABLES) + 1, len(TABLES) + 1, -1)
        return self.top(torch.cat([dense, (vectors @ vectors.mT)[:, higher, lower]], 1))[:, 0]


class PortedDlrm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = hw.nn.HashedEmbeddingCollection(hw.Memory("160kB"), list(TABLES), DIM)  # 1/100
        self.bottom = hw.nn.LinearReLU(NUMBERS, DIM)
        self.interaction = hw.nn.DotInteraction()
        self.top = nn.Sequential(hw.nn.LinearReLU(DIM + PAIRS, 64), nn.Linear(64, 1))

    def forward(self, numbers: Tensor, ids: Tensor) -> Tensor:
        return self.top(self.interaction(self.bottom(numbers), self.tables(ids)))[:, 0]


def train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> float:
    for _ in range(steps):
        numbers = torch.randn(512, NUMBERS)
        ids = (torch.rand(512, len(TABLES)) ** 4 * torch.tensor(list(TABLES.values()))).long()
        clicks = (numbers[:, 0] + ids[:, 2] % 2 * 2 > 1).float()
        loss = nn.functional.binary_cross_entropy_with_logits(model(numbers, ids), clicks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    size = sum(parameter.nbytes for parameter in model.parameters())
    print(f"{type(model).__name__}: {size:,} bytes, last loss {loss.item():.3f}")
    return loss.item()


def main(steps: int = 100) -> list[float]:
    plain, ported = PlainDlrm(), PortedDlrm()
    return [
        train(plain, torch.optim.AdamW(plain.parameters(), lr=0.01), steps),
        train(ported, hw.optim.AdamW(ported.parameters(), lr=0.01), steps),
    ]


if __name__ == "__main__":
    main()
