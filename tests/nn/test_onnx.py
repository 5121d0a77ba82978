"""`torch.onnx.export` on users' own models, with nothing but its own arguments."""

import numpy as np
import pytest
import torch

import hashweave as hw

onnxruntime = pytest.importorskip("onnxruntime")


class Tower(torch.nn.Module):
    def __init__(self):
        super().__init__()
        memory = hw.Memory("16kB")
        self.single = hw.nn.HashedEmbedding(memory, 8)
        self.bags = hw.nn.HashedEmbeddingBag(memory, 8, mode="mean")
        self.linear = hw.nn.HashedLinear(memory, 16, 32)
        self.relu = hw.nn.LinearReLU(32, 4)

    def forward(self, ids, items, offsets):
        return self.relu(self.linear(torch.cat([self.single(ids), self.bags(items, offsets)], 1)))


class Others(torch.nn.Module):
    def __init__(self):
        super().__init__()
        memory = hw.Memory("16kB")
        admission = hw.Admission({"a": torch.arange(0, 100, 2)}, 200, min_count=1)
        self.features = hw.nn.HashedEmbeddingCollection(memory, ["a", "b"], 8, admission=admission)
        self.maxima = hw.nn.HashedEmbeddingBag(memory, 8, mode="max")
        self.plain = hw.nn.EmbeddingBag(100, 8, mode="sum", padding_idx=0, sparse=True)
        self.wide = hw.nn.IndexLinear(100, 8)
        signatures = hw.schemes.minhash_signatures([[1, 2, 7], [1, 2], [7, 9], [9]])
        self.similar = hw.nn.HashedEmbedding(memory, 8, scheme=hw.schemes.Lma(signatures))
        self.signs = hw.nn.HashedEmbedding(None, 8, scheme=hw.schemes.RandomSigns())
        self.interaction = hw.nn.DotInteraction()

    def forward(self, ids, items, offsets):
        dense = self.maxima(items, offsets) + self.plain(items % 100, offsets)
        dense = dense + self.wide(items % 100, (items % 7).float(), offsets)
        dense = dense + self.similar(ids % 12) + self.signs(ids)
        return self.interaction(dense, self.features(torch.stack([ids % 100, ids], 1)))


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.single = torch.nn.Embedding(300, 16)
        self.bags = torch.nn.EmbeddingBag(300, 16)
        self.linear = torch.nn.Linear(16, 64)

    def forward(self, ids, items, offsets):
        return self.linear(self.single(ids % 300) + self.bags(items % 300, offsets))


def shrunk(how):
    model = Plain()
    how(model, "12kB")
    return model


def inputs(count):
    lengths = torch.randint(6, (count,))
    lengths[0] = 3
    ids, items = (torch.randint(-(2**63), 2**63 - 1, (size,)) for size in (count, int(lengths.sum())))
    return {"ids": ids, "items": items, "offsets": lengths.cumsum(0) - lengths}


@pytest.mark.parametrize(
    "build",
    [
        Tower,
        pytest.param(Others, marks=pytest.mark.slow),
        pytest.param(lambda: shrunk(hw.compress), id="compress", marks=pytest.mark.slow),
        pytest.param(lambda: shrunk(hw.quantize), id="quantize", marks=pytest.mark.slow),
    ],
)
def test_the_graph_gives_the_models_numbers_at_any_batch_size(tmp_path, build):
    model = build().eval()
    shapes = {"ids": {0: "rows"}, "items": {0: "items"}, "offsets": {0: "rows"}}
    torch.onnx.export(model, (), tmp_path / "m.onnx", kwargs=inputs(5), dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for count in (1, 2, 3000):
        batch = inputs(count)
        (found,) = session.run(None, {name: tensor.numpy() for name, tensor in batch.items()})
        np.testing.assert_allclose(found, model(**batch).detach(), rtol=1e-4, atol=1e-4)
