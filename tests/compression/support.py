import copy

import torch
from torch import nn

import hashweave as hw


class Conv1D(nn.Module):
    """Stands in for Hugging Face's."""

    __module__ = "transformers.pytorch_utils"

    def __init__(self, outputs, inputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / 9)
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, inputs):
        return inputs @ self.weight + self.bias


class Mixed(nn.Module):
    """One layer of each kind."""

    def __init__(self, conv1d=False):
        super().__init__()
        self.words = nn.Embedding(300, 32, padding_idx=0)
        self.tags = nn.EmbeddingBag(200, 32, mode="mean", padding_idx=-1, sparse=True)
        self.places = hw.nn.Embedding(50, 32, padding_idx=2)
        self.block = nn.TransformerEncoderLayer(32, 2, 96, dropout=0, batch_first=True)
        self.mlp = nn.Sequential(hw.nn.LinearReLU(32, 70), Conv1D(32, 70) if conv1d else nn.Linear(70, 32))
        self.gate = nn.Linear(32, 1)
        self.head = nn.Linear(32, 300, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids):
        places = self.places(torch.arange(ids.shape[1], device=self.words.weight.device))
        hidden = self.mlp(self.block(self.words(ids) + self.tags(ids)[:, None] + places))
        return self.head(hidden * self.gate(hidden).sigmoid())


def some_ids(device="cpu"):
    return torch.tensor([[0, 5, 199, 7], [3, 3, 0, 150]], device=device)


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def matrix_of(model, name):
    path, _, attribute = (name if name.endswith("in_proj_weight") else f"{name}.weight").rpartition(".")
    return getattr(model.get_submodule(path), attribute)


def compress_with_twin(model, budget, **settings):
    """The report, and a copy of the model as it was, with the compressed one's matrices."""
    twin = copy.deepcopy(model)
    report = hw.compress(model, budget, **settings)
    with torch.no_grad():
        for name in report.replaced:
            matrix_of(twin, name).copy_(matrix_of(model, name))
    return report, twin
