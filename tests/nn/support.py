import torch
from torch import nn

import hashweave as hw
from tests.support import Jagged, table

IDS = torch.tensor([[1, 2], [3, 4], [5, 1]])


def admission_of(ids, size="64B"):
    return hw.Admission({"a": torch.tensor(ids * 2)}, size)


class EveryKind(nn.Module):
    """Each seed gives other weights, schemes, scales and a filter of another size."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        memory = hw.Memory(numel=1024)
        robe = hw.schemes.Robe(4 << seed % 2, seed=seed)
        admission = admission_of([1, 3 + 2 * seed], 64 * (seed + 1))
        self.single = hw.nn.HashedEmbedding(memory, 8, scheme=robe, scale=seed + 1)
        self.signs = hw.nn.HashedEmbeddingBag(None, 8, scheme=hw.schemes.RandomSigns(seed=seed))
        self.filtered = hw.nn.HashedEmbeddingCollection(memory, ["a", "b"], 4, admission=admission)
        self.tables = hw.nn.HashedEmbeddingBagCollection([table("a", 4), table("b", 4)], memory, scheme=robe)
        self.linear = hw.nn.HashedLinear(memory, 8, 40, scheme=hw.schemes.Tiles(4, 4, seed=seed))
        self.compressed = nn.Linear(40, 40)
        hw.compress(self.compressed, "2kB")

    def forward(self, ids):
        jagged = Jagged({"a": ids.tolist(), "b": ids[:, :1].tolist()})
        vectors = self.single(ids[:, 0]) + self.signs(ids) + self.filtered(ids).flatten(1)
        hidden = self.linear(vectors + self.tables(jagged).values())
        return self.compressed(hidden) + hidden @ self.compressed.weight + self.compressed.weight[0].exp()
