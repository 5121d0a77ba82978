import pytest
import torch

import hashweave as hw
from tests.support import BACKENDS, Jagged, assert_matches, grid, is_interpreted

SCHEME = hw.schemes.Robe(seed=3)


def collection(features, device="cpu", **settings):
    torch.manual_seed(1)
    return hw.nn.HashedEmbeddingCollection(
        hw.Memory("4kB", device=device), features, 6, scheme=SCHEME, **settings
    )


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 0, 3), (2, 1, 3)])
def test_embedding_takes_any_shape(device, shape):
    layer = hw.nn.HashedEmbedding(hw.Memory("4kB", device=device), 5, padding_idx=1, scale=2)
    ids = torch.randint(4, shape, device=device)
    table = layer.materialize(4)
    assert torch.equal(layer(ids), table[ids])
    assert table.any(1).tolist() == [True, False, True, True]


def test_functions_equal_layers(real_device):
    memory = hw.Memory("4kB", device=real_device)
    settings = {"padding_idx": 2, "scale": 0.5}
    ids = torch.arange(6, device=real_device)
    offsets = torch.tensor([0, 4, 5], device=real_device)
    single = hw.nn.HashedEmbedding(memory, 7, **settings)
    assert torch.equal(hw.functional.embedding(ids, memory, 7, scheme=single.scheme, **settings), single(ids))
    settings |= {"mode": "mean", "include_last_offset": True}
    bag = hw.nn.HashedEmbeddingBag(memory, 7, **settings)
    pooled = hw.functional.embedding_bag(ids, memory.weight, 7, offsets, scheme=bag.scheme, **settings)
    assert torch.equal(pooled, bag(ids, offsets))


def test_features_share_a_table_by_name(device):
    layer = collection({"item": "items", "user": "users", "history": "items"}, device)
    item, user, history = layer(torch.tensor([[7, 7, 7]], device=device))[0]
    assert torch.equal(item, history)
    assert not torch.equal(item, user)
    assert torch.equal(collection(["other", "users"], device).materialize(8, "users")[7], user)
    assert torch.equal(
        layer.memory.weight[layer.addresses(torch.tensor(7, device=device), "user")].abs(), user.abs()
    )


def test_ragged_bags_are_feature_major(device):
    layer = collection(["a", "b"], device)
    output = layer(torch.tensor([0, 1, 2, 3], device=device), torch.tensor([0, 1, 3, 3, 4], device=device))
    a = layer.materialize(4, "a")
    b = layer.materialize(4, "b")
    assert_matches(output, torch.stack([a[0], 0 * b[0], a[1] + a[2], b[3]]).view(2, 2, 6))


@grid(
    device=BACKENDS,
    mode=["sum", "mean", "max"],
    keys=["ab", "ba", "xbya"],
    repeats=[1, 600],  # enough ids for the CPU's backward to fill copies
    quick=[
        ("reference", ["sum", "mean", "max"], ["ab", "xbya"], 1),
        ("numba", "sum", "xbya", [1, 600]),
        ("numba", "mean", "ba", 600),
        ("numba", "max", "xbya", 1),
        ("triton", "sum", "ba", 600),
        ("triton", ["mean", "max"], "xbya", 1),
    ],
)
def test_keyed_jagged_keys_are_matched_by_name(device, mode, keys, repeats):
    repeats = min(repeats, 20) if is_interpreted(device) else repeats
    bags = {"a": [[1] * repeats, [2, 3]], "b": [[4], [5]], "x": [[6, 7], []], "y": [[8], [9]]}
    layer = collection(["a", "b"], device, mode=mode)
    grad = torch.randn(2, 2, 6, device=device)
    plain = Jagged({key: bags[key] for key in "ab"}, device)
    output = layer(Jagged({key: bags[key] for key in keys}, device))
    expected = layer(plain.values(), plain.offsets())
    assert_matches(output, expected)
    assert_matches(
        *(torch.autograd.grad(result, layer.memory.weight, grad)[0] for result in (output, expected))
    )


def test_keyed_jagged_weights_learn(device):
    layer = collection(["a"], device)
    weights = torch.tensor([5.0, 2.0], device=device, requires_grad=True)
    output = layer(Jagged({"x": [[1]], "a": [[2]]}, device, weights))
    output.sum().backward()
    vector = layer.materialize(3, "a")[2]
    assert_matches(output[0, 0], 2 * vector)
    assert_matches(weights.grad, torch.stack([0 * vector[0], vector.sum()]))


def test_a_sparse_gradient_trains_as_the_dense_one(real_device):
    results = []
    for sparse in (False, True):
        torch.manual_seed(0)
        layer = hw.nn.HashedEmbedding(hw.Memory("4kB", width=4, device=real_device), 16, sparse=sparse)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for first in (0, 5):  # two backward passes accumulate
            layer(torch.arange(first, 20, device=real_device)).square().sum().backward()
        optimizer.step()
        results.append(layer.memory.weight)
    assert_matches(*results)


def bag(**settings):
    return hw.nn.HashedEmbeddingBag(hw.Memory("1kB"), **{"embedding_dim": 8} | settings)


IDS = torch.arange(4)
OFFSETS = torch.tensor([0, 2])
MISTAKES = {
    "smaller than one chunk": lambda: hw.nn.HashedEmbedding(hw.Memory(numel=3), 16),
    "must be a hashweave.Memory": lambda: hw.nn.HashedEmbedding(1000, 16),
    "embedding_dim must be at least 1": lambda: bag(embedding_dim=0),
    "mode must be": lambda: bag(mode="avg"),
    "scale must be finite": lambda: bag(scale=float("nan")),
    "padding_idx must fit": lambda: bag(padding_idx=2**63),
    "scheme must be": lambda: bag(scheme=hw.schemes.Robe),
    "needs a width that divides": lambda: hw.nn.HashedEmbeddingBag(hw.Memory("1kB", width=3), 8, sparse=True),
    "ids must be int32 or int64": lambda: bag()(IDS.float(), OFFSETS),
    "offsets must be int32 or int64": lambda: bag()(IDS, OFFSETS.float()),
    "must be a tensor, not list": lambda: bag()([1, 2], OFFSETS),
    "the ids are on meta": lambda: bag()(IDS.to("meta"), OFFSETS),
    "the offsets are on meta": lambda: bag()(IDS, OFFSETS.to("meta")),
    "without offsets the ids must be": lambda: bag()(IDS),
    "with offsets the ids must have one": lambda: bag()(IDS.view(2, 2), OFFSETS),
    "offsets must have one dimension": lambda: bag()(IDS, OFFSETS[None]),
    "no bag holds them": lambda: bag()(IDS, OFFSETS[:0]),
    "must have the ids' shape": lambda: bag()(IDS, OFFSETS, torch.ones(3)),
    "per_sample_weights must be float": lambda: bag()(IDS, OFFSETS, IDS),
    "need mode='sum'": lambda: bag(mode="max")(IDS, OFFSETS, torch.ones(4)),
    "split the batch": lambda: bag()(IDS[:1].expand(2**31), OFFSETS),
    "must not be negative": lambda: bag().materialize(-1),
    "no layer to take a seed from": lambda: hw.functional.embedding(
        IDS, torch.ones(9), 4, scheme=hw.schemes.Robe()
    ),
    "at least one feature": lambda: collection([]),
    "not 'user'": lambda: collection("user"),
    "must be a list of names": lambda: collection({"a", "b"}),
    "named by strings": lambda: collection([1, 2]),
    "stand twice": lambda: collection(["a", "a"]),
    r"must be \[batch, 3\]": lambda: collection(["a", "b", "c"])(IDS.view(2, 2)),
    r"need 2 \* batch \+ 1 offsets": lambda: collection(["a", "b"])(IDS, torch.tensor([0, 1, 2, 4])),
    r"\['b'\] must each stand once": lambda: collection(["a", "b"])(Jagged({"a": [[1]], "c": [[2]]})),
    "pass it alone": lambda: collection(["a"])(Jagged({"a": [[1]]}), OFFSETS),
    "not among this collection's": lambda: collection(["a"]).materialize(3, "b"),
    "must be 'reference' or 'auto'": lambda: hw.backend("fast").__enter__(),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_mistakes_name_their_cause(cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        MISTAKES[cause]()


@pytest.mark.parametrize("name", ["mode", "scale", "padding_idx", "sparse", "scheme", "include_last_offset"])
def test_a_setting_cannot_be_assigned_to_no_effect(name):
    with pytest.raises(AttributeError, match=name):
        setattr(bag(), name, 1)
