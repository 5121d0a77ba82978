"""Small inputs that break other libraries, each with its right result."""

import functools
import math

import pytest
import torch

import hashweave as hw
from tests.support import assert_matches, assert_matches_oracle

PLAIN = hw.schemes.Robe(1, signed=False, seed=0)


class Table:
    """A hashed or plain bag whose ids 0, 1 and 2 read a one-column table."""

    def __init__(self, device, rows=(1, 5, 9), dtype=torch.float32, hashed=True, mode="sum", **settings):
        self.device = device
        self.places = torch.arange(3, device=device)
        if hashed:
            memory = hw.Memory(numel=1000, width=1, dtype=dtype, device=device)
            self.layer = hw.nn.HashedEmbeddingBag(memory, 1, scheme=PLAIN, mode=mode, **settings)
            self.places = self.layer.addresses(self.places)[:, 0]
        else:
            self.layer = hw.nn.EmbeddingBag(3, 1, mode=mode, dtype=dtype, device=device, **settings)
        (self.weight,) = self.layer.parameters()
        assert len(self.places.unique()) == 3
        self.weight.data[self.places, 0] = torch.tensor(rows, dtype=dtype, device=device)

    def __call__(self, ids, offsets=None, weights=None):
        offsets = None if offsets is None else torch.tensor(offsets, dtype=torch.int64, device=self.device)
        return self.layer(torch.tensor(ids, dtype=torch.int64, device=self.device), offsets, weights)[:, 0]

    def row_gradients(self):
        gradient = self.weight.grad.to_dense()[:, 0]
        assert not gradient.index_fill(0, self.places, 0).any()
        return gradient[self.places].tolist()


@pytest.fixture(params=["hashed", "plain"])
def make_table(request, device):
    return functools.partial(Table, device, hashed=request.param == "hashed")


@pytest.mark.parametrize(
    ("mode", "expected", "gradients"),
    [
        ("sum", [1, 0, 14, 0], [1, 1, 1]),
        ("mean", [1, 0, 7, 0], [1, 0.5, 0.5]),
        ("max", [1, 0, 9, 0], [1, 0, 1]),
    ],
)
def test_empty_bags_give_zeros(make_table, mode, expected, gradients):
    table = make_table(mode=mode)
    output = table([0, 1, 2], [0, 1, 1, 3])
    output.sum().backward()
    assert output.tolist() == expected
    assert table.row_gradients() == gradients


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(("offsets", "expected"), [([0], [0]), ([], [])])
def test_no_ids(make_table, mode, sparse, offsets, expected):
    table = make_table(mode=mode, sparse=sparse)
    output = table([], offsets)
    output.sum().backward()
    assert output.tolist() == expected
    assert table.row_gradients() == [0, 0, 0]


@pytest.mark.parametrize(("mode", "expected"), [("sum", 6), ("mean", 3), ("max", 5)])
def test_ids_past_the_last_offset_are_left_out(make_table, mode, expected):
    table = make_table(mode=mode, include_last_offset=True)
    output = table([0, 1, 2], [0, 2])
    output.sum().backward()
    assert output.tolist() == [expected]
    assert table.row_gradients()[2] == 0


def test_padding_is_not_counted_in_a_mean(make_table):
    table = make_table(mode="mean", padding_idx=0)
    output = table([[0, 1, 2], [0, 0, 0]])
    output.sum().backward()
    assert output.tolist() == [7, 0]
    assert table.row_gradients() == [0, 0.5, 0.5]


def test_padding_is_compared_in_64_bits(device):
    table = Table(device, mode="mean", padding_idx=2**32 + 1)
    output = table.layer(torch.tensor([[1, 2]], dtype=torch.int32, device=device))
    output.sum().backward()
    assert (output.item(), table.row_gradients()) == (7, [0, 0.5, 0.5])
    assert table([[2**32 + 1, 2]]).item() == 9


def test_sparse_gradient_names_only_slots_that_were_read(make_table):
    table = make_table(padding_idx=0, sparse=True)
    table([[0, 1, 1], [0, 0, 2]]).sum().backward()
    assert set(table.weight.grad.coalesce().indices()[0].tolist()) == set(table.places[1:].tolist())
    assert table.row_gradients() == [0, 2, 1]


def test_weights_learn_on_a_frozen_memory(device, make_table):
    table = make_table()
    table.weight.requires_grad_(False)
    weights = torch.ones(2, device=device, requires_grad=True)
    table([1, 2], [0], weights).sum().backward()
    assert weights.grad.tolist() == [5, 9]


@pytest.mark.parametrize("ids", [[0, 1, 2], [1, 0, 2], [2, 0, 1]])
def test_max_keeps_nan_in_any_order(make_table, ids):
    table = make_table(rows=(1, math.nan, 9), mode="max")
    output = table([ids])
    output.sum().backward()
    assert output.isnan().all()
    assert table.row_gradients() == [0, 1, 0]


@pytest.mark.parametrize("value", [-3, -math.inf])
def test_first_of_equal_maxima_wins(make_table, value):
    table = make_table(rows=(value,) * 3, mode="max")
    output = table([[1, 0, 2, 1]])
    output.sum().backward()
    assert (output.item(), table.row_gradients()) == (value, [0, 1, 0])


def test_a_gradient_that_is_not_finite_stays_with_its_own_ids(device, make_table):
    table = make_table(padding_idx=2)
    table([[0, 2], [1, 2], [1, 1]]).backward(torch.tensor([math.inf, 1, 1], device=device))
    assert table.row_gradients() == [math.inf, 3, 0]


@pytest.mark.parametrize("sparse", [False, True])
def test_bfloat16_is_summed_in_float32(make_table, sparse):
    table = make_table(dtype=torch.bfloat16, sparse=sparse)
    output = table([[0] * 1000])
    output.sum().backward()
    assert (output.item(), table.row_gradients()) == (1000, [1000, 0, 0])


@pytest.mark.parametrize("sparse", [False, True])
def test_gradients_scale_by_frequency(device, sparse):
    table = Table(device, hashed=False, scale_grad_by_freq=True, sparse=sparse)
    table([0, 0, 1, 2], [0]).sum().backward()
    assert table.row_gradients() == [1, 1, 1]


@pytest.mark.parametrize("norm_type", [2, 3, 1, 0.5, math.inf])
def test_max_norm_rescales_each_row_once(device, norm_type):
    before = torch.tensor([[3.0, -4, 0], [-2, -1, 2], [-9, 9, 9], [0.1, 0, -0.1]])
    layer = hw.nn.Embedding.from_pretrained(before.clone().to(device), max_norm=1, norm_type=norm_type)
    output = layer(torch.tensor([0, 1] * 2000 + [3], device=device))
    expected = before.double()
    expected[:2] /= torch.linalg.vector_norm(expected[:2], norm_type, dim=1, keepdim=True) + 1e-7
    torch.testing.assert_close(layer.weight.cpu(), expected.float(), rtol=2e-7, atol=0)
    assert torch.equal(output[-3:], layer.weight[[0, 1, 3]])


def one_float_in(grad):
    return torch.cat([grad.new_zeros(1), grad.flatten()])[1:].view(grad.shape)


@pytest.mark.parametrize("mode", ["sum", "max"])
@pytest.mark.parametrize(
    "restride",
    [
        lambda grad: grad[0, 0, 0].expand(grad.shape),
        lambda grad: grad[0].expand(grad.shape),
        lambda grad: grad.transpose(0, 2).contiguous().transpose(0, 2),
        lambda grad: grad.transpose(0, 1).contiguous().transpose(0, 1),
        lambda grad: torch.cat([grad.flatten(1), grad[:, 0, :3]], 1)[:, :48].view(grad.shape),
        one_float_in,
    ],
    ids=["scalar", "expanded", "transposed", "feature-major", "sliced", "misaligned"],
)
def test_strided_gradients(device, mode, restride):
    layer = hw.nn.HashedEmbeddingCollection(
        hw.Memory(numel=500, device=device), ["a", "b", "c"], 16, mode=mode
    )
    output = layer(torch.randint(9, (5, 3, 2), device=device))
    grad = restride(torch.randn_like(output))
    (actual,) = torch.autograd.grad(output, layer.memory.weight, grad, retain_graph=True)
    fresh = grad.clone(memory_format=torch.contiguous_format)
    assert_matches(actual, torch.autograd.grad(output, layer.memory.weight, fresh)[0])


@pytest.mark.parametrize("restride", [one_float_in, lambda tensor: tensor.repeat_interleave(2)[::2]])
def test_strided_inputs(device, restride):
    memory = torch.randn(500, device=device)
    scheme = hw.schemes.Robe(seed=1)
    ids = torch.arange(9, device=device)
    offsets = torch.tensor([0, 2, 7], device=device)
    weights = torch.randn(9, device=device)
    grad = torch.randn(3, 16, device=device)
    results = []
    for change in (restride, torch.clone):
        leaves = change(memory).requires_grad_(), change(weights).requires_grad_()
        output = hw.functional.embedding_bag(
            change(ids), leaves[0], 16, change(offsets), leaves[1], scheme=scheme
        )
        results.append([output, *torch.autograd.grad(output, leaves, grad)])
    for actual, expected in zip(*results, strict=True):
        assert_matches(actual, expected)


def test_a_memory_of_one_chunk(device):
    layer = hw.nn.HashedEmbeddingBag(hw.Memory(numel=4, device=device), 16)
    assert_matches_oracle(layer, torch.arange(12).view(6, 2))
