"""The vector that all rows of a table share."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.testing import assert_close

import hashweave as hw
from hashweave.schemes import Robe
from tests.support import Jagged

RESERVED = torch.tensor(Robe.TABLE_BIAS_IDS)
ROWS = 9
DIM = 7
BIASED = Robe(3, align=1, seed=5, table_bias=True)


def memory_on(device):
    return hw.Memory(numel=61, dtype=torch.float64, device=device)


def expected_table(memory, scale=1.0):
    plain = hw.nn.HashedEmbedding(memory, DIM, scheme=replace(BIASED, table_bias=False), scale=scale)
    with hw.backend("reference"):
        return plain.materialize(ROWS) + plain(RESERVED.to(memory.weight.device)).mean(0)


def assert_alike(actual, expected, leaves):
    assert_close(actual, expected, rtol=0, atol=1e-14)
    grad = torch.randn_like(expected)
    ours, theirs = (torch.autograd.grad(each, leaves, grad) for each in (actual, expected))
    assert_close([each.to_dense() for each in ours], list(theirs), rtol=0, atol=1e-13)


@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize("shape", [(), (0,), (5, 3)])
def test_every_vector_has_it_but_the_padding(device, shape, padding):
    memory = memory_on(device)
    ids = torch.randint(4, shape, device=device, dtype=torch.int32)
    settings = {"scheme": BIASED, "padding_idx": padding, "scale": 0.5}
    layer = hw.nn.HashedEmbedding(memory, DIM, **settings)
    expected = expected_table(memory, 0.5)[ids.long()] * (ids != (padding or -1))[..., None]
    assert_alike(layer(ids), expected, [memory.weight])
    assert torch.equal(hw.functional.embedding(ids, memory, DIM, **settings), layer(ids))
    assert torch.equal(layer.materialize(ROWS)[ids.long()], layer(ids))


@pytest.mark.parametrize("mode", ["sum", "weighted", "mean", "max"])
def test_bags_pool_the_biased_vectors(device, mode):
    memory = memory_on(device)
    ids = torch.tensor([1, 2, 8, 2, 0, 0, 5], device=device)
    offsets = torch.tensor([0, 3, 3, 4], device=device)  # an empty bag, and one of padding alone
    weights = (
        torch.randn(7, dtype=torch.float64, device=device).requires_grad_() if mode == "weighted" else None
    )
    settings = {"mode": mode.replace("weighted", "sum"), "padding_idx": 2}
    layer = hw.nn.HashedEmbeddingBag(memory, DIM, scheme=BIASED, sparse=mode == "mean", **settings)
    table = expected_table(memory)
    expected = nn.functional.embedding_bag(ids, table, offsets, per_sample_weights=weights, **settings)
    leaves = [memory.weight] if weights is None else [memory.weight, weights]
    assert_alike(layer(ids, offsets, weights), expected, leaves)
    pooled = hw.functional.embedding_bag(ids, memory, DIM, offsets, weights, scheme=BIASED, **settings)
    assert_close(pooled, expected)


def test_each_table_of_a_collection_has_its_own(real_device):
    memory = memory_on(real_device)
    biased, plain = (
        hw.nn.HashedEmbeddingCollection(memory, ["a", "b"], DIM, scheme=replace(BIASED, table_bias=has))
        for has in (True, False)
    )
    ids = torch.randint(ROWS, (4, 2), device=real_device)
    expected = plain(ids) + plain(RESERVED.to(real_device)[:, None].repeat(1, 2)).mean(0)
    assert_close(biased(ids), expected)
    assert_close(biased.materialize(ROWS, "b")[ids[:, 1]], expected[:, 1])
    assert_close(biased(Jagged({"b": ids[:, 1:].tolist(), "a": ids[:, :1].tolist()}, real_device)), expected)
    with pytest.raises(ValueError, match="table_bias"):
        biased.admission = hw.Admission([{"a": ids[:, 0].cpu()}], 64)


def test_a_bag_collection_reads_it_too():
    configs = [
        SimpleNamespace(name=name, embedding_dim=8, feature_names=[name], pooling="sum") for name in "ab"
    ]
    layer = hw.nn.HashedEmbeddingBagCollection(configs, hw.Memory("1kB"), scheme=Robe(table_bias=True))
    pooled = layer(Jagged({"a": [[1, 2]], "b": [[3]]}))
    assert layer.embedding_bags["a"].scheme.table_bias
    assert_close(pooled["a"][0], layer.embedding_bags["a"].materialize(3)[1:].sum(0))


def test_a_tied_head_reads_it_too(device):
    memory = memory_on(device)
    head = hw.nn.HashedLinear(memory, DIM, ROWS, bias=False, scheme=BIASED, scale=2.0)
    inputs = torch.randn(2, 3, DIM, dtype=torch.float64, device=device, requires_grad=True)
    assert_alike(head(inputs), inputs @ expected_table(memory, 2.0).T, [memory.weight, inputs])
    assert_alike(head.materialize(), expected_table(memory, 2.0), [memory.weight])
    loaded = hw.nn.HashedLinear(memory, DIM, ROWS, bias=False, scheme=Robe())
    loaded.load_state_dict(head.state_dict())
    assert torch.equal(loaded(inputs), head(inputs))


def test_the_state_holds_it_under_a_number_of_its_own():
    saved = hw.nn.HashedEmbedding(hw.Memory("1kB"), 8)
    loaded = hw.nn.HashedEmbedding(hw.Memory("1kB"), 8, scheme=Robe())
    loaded.load_state_dict(saved.state_dict())
    assert torch.equal(loaded.materialize(5), saved.materialize(5))
    assert saved.get_extra_state()[1] == 10
    assert [each % 2**64 for each in Robe.TABLE_BIAS_IDS] == [0x9E3779B97F4A7C00 + at for at in range(128)]


def test_a_state_of_the_release_gives_the_outputs_and_steps_that_it_gave():
    """The figures are those that the release computed."""
    layer = hw.nn.HashedEmbedding(hw.Memory(numel=32), 8)
    optimizer = torch.optim.SGD(layer.parameters(), 1.0, momentum=0.5)
    addressing = torch.tensor([1, 1, 1, 8, 2**32, 4, 4, 1, 0x3FF0000000000000])
    layer.load_state_dict({"_extra_state": addressing, "memory.weight": torch.arange(32.0)})
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"momentum_buffer": torch.ones(32)}}})
    ids = torch.tensor(7)
    assert layer(ids).tolist() == [8, 9, 10, 11, 28, 29, 30, 31]
    layer(ids).sum().backward()
    optimizer.step()
    assert layer(ids).tolist() == [6.5, 7.5, 8.5, 9.5, 26.5, 27.5, 28.5, 29.5]


@pytest.mark.parametrize("padding_row", [0.0, 1.0])
def test_a_compressed_embedding_has_it(real_device, padding_row):
    original = torch.randn(2000, 16, device=real_device)
    original[0] = padding_row
    model = nn.Sequential(nn.Embedding.from_pretrained(original, freeze=False, padding_idx=0))
    report = hw.compress(model, "8kB")
    ids = torch.arange(2000, device=real_device)
    vectors = model(ids)
    error = (vectors - original).norm() / original.norm()
    assert model[0].scheme.table_bias
    assert report.replaced["0"].fit_error == pytest.approx(error.item(), rel=1e-4)
    assert_close(model[0].weight + 0, vectors)
    assert_close(
        nn.functional.linear(original[:3], model[0].weight), original[:3] @ vectors.T, rtol=1e-4, atol=0.1
    )
    assert bool(vectors[0].any()) == bool(padding_row)
    assert not torch.autograd.grad(vectors[0].sum(), report.memory.weight)[0].any()
    with pytest.raises(IndexError):
        model.cpu()(torch.tensor([2000]))


def test_a_factorisation_learns_which_items_all_like():
    """On synthetic ratings in which each user occurs about once."""
    users = torch.randint(20_000, (20_000,))
    items = torch.randint(100, (20_000,))
    labels = (torch.rand(20_000) < 0.1 + 0.8 * (items % 2)).float()
    aucs = []
    for scheme in (None, Robe()):
        memory = hw.Memory("64kB")
        tables = [hw.nn.HashedEmbedding(memory, 32, scheme=scheme) for _ in range(2)]
        optimizer = hw.optim.AdamW(memory.parameters(), 0.01)
        for rows in itertools.chain(torch.arange(18_000).split(200), [torch.arange(18_000, 20_000)]):
            scores = (tables[0](users[rows]) * tables[1](items[rows])).sum(1)
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(scores, labels[rows]).backward()
            optimizer.step()
        aucs.append(roc_auc_score(labels[rows], scores.detach()))
    assert aucs[0] > 0.85 > 0.6 > aucs[1]


def test_sgd_converges_at_a_rate_that_suits_the_rows():
    """On synthetic ratings. With one reserved id, the loss is infinite by the third step."""
    memory = hw.Memory("200kB")
    users, items = (hw.nn.HashedEmbedding(memory, 16) for _ in range(2))
    optimizer = torch.optim.SGD(memory.parameters(), 0.01)
    for ids in torch.randint(1000, (300, 2, 1024)):
        errors = (users(ids[0]) * items(ids[1])).sum(1) - 3.5
        optimizer.zero_grad()
        errors.square().sum().backward()
        optimizer.step()
    assert errors.square().mean() < 0.1


@pytest.mark.parametrize("padding", [None, 2])
def test_it_exports_for_any_batch_size(padding):
    layer = hw.nn.HashedEmbedding(hw.Memory("1kB"), 8, padding_idx=padding)
    ids = torch.arange(12).view(4, 3)
    program = torch.export.export(layer, (ids,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert_close(program.module()(ids[:3]), layer(ids[:3]))
