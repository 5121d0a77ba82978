"""A factorisation of ratings on hashed embeddings, beside plain tables of the same bytes."""

import copy
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import report
import torch
from quantize import RATINGS, Ratings, auc_of, read_ratings
from torch import Tensor, nn

import hashweave as hw
from hashweave.sizes import format_size

_DIM = 64
_PLAIN_DIM = 4
_RATES = (1e-3, 3e-3, 1e-2, 3e-2)
_SEEDS = range(3)
_BATCH = 4096
_PATIENCE = 2


class DotProduct(nn.Module):
    def __init__(self, tables: list[nn.Module], has_biases: bool = False) -> None:
        super().__init__()
        self.tables = nn.ModuleList(tables)
        self.bias = nn.Parameter(torch.zeros(()))
        self.has_biases = has_biases  # which are each vector's last element

    def forward(self, ids: Tensor) -> Tensor:
        users, items = (table(column) for table, column in zip(self.tables, ids.T, strict=True))
        if self.has_biases:
            return (users * items)[:, :-1].sum(1) + users[:, -1] + items[:, -1] + self.bias
        return (users * items).sum(1) + self.bias


def _plain(sizes: list[int], dim: int, has_biases: bool = False) -> DotProduct:
    values = (0.02 * torch.randn(size, dim) for size in sizes)
    return DotProduct([nn.Embedding.from_pretrained(each, freeze=False) for each in values], has_biases)


def _hashed(sizes: list[int], scheme: hw.schemes.Robe | None) -> DotProduct:
    memory = hw.Memory(numel=_PLAIN_DIM * sum(sizes))
    return DotProduct([hw.nn.HashedEmbedding(memory, _DIM, scheme=scheme) for _ in sizes])


def _compressed(sizes: list[int]) -> DotProduct:
    model = _plain(sizes, _DIM)
    hw.compress(model, 4 * _PLAIN_DIM * sum(sizes))
    return model


MODELS: dict[str, Callable[[list[int]], DotProduct]] = {
    "`HashedEmbedding`": lambda sizes: _hashed(sizes, None),
    "`compress`": _compressed,
    "With `Robe()`": lambda sizes: _hashed(sizes, hw.schemes.Robe()),
    "Plain, dim 4": lambda sizes: _plain(sizes, _PLAIN_DIM),
    "Plain, dim 3 and biases": lambda sizes: _plain(sizes, _PLAIN_DIM, has_biases=True),
}


def _trained(
    model: nn.Module, rate: float, training: Ratings, validation: Ratings
) -> tuple[float, nn.Module]:
    """Return the best validation AUC, and the model of that epoch."""
    ids, labels = training
    optimizer = hw.optim.AdamW(model.parameters(), rate, weight_decay=0)
    best = (0.0, model)
    stale = 0
    while stale < _PATIENCE:
        for rows in torch.randperm(len(ids)).split(_BATCH):
            nn.functional.binary_cross_entropy_with_logits(model(ids[rows]), labels[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
        auc = auc_of(model, validation)
        stale = 0 if auc > best[0] else stale + 1
        best = best if stale else (auc, copy.deepcopy(model))
    return best


def figures(folder: Path) -> Iterator[report.Row]:
    for name in RATINGS:
        (training, validation, test), sizes = read_ratings(folder, name)
        row = {"Data": name, "Bytes": format_size(4 * _PLAIN_DIM * sum(sizes))}
        for title, build in MODELS.items():
            aucs = []
            for seed in _SEEDS:
                torch.manual_seed(seed)
                runs = [_trained(build(sizes), rate, training, validation) for rate in _RATES]
                aucs.append(auc_of(max(runs, key=lambda run: run[0])[1], test))
            row[title] = f"{statistics.mean(aucs):.4f}"
        yield row
