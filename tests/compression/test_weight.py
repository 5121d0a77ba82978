"""The `.weight` that a compressed layer shows its parent."""

import functools

import pytest
import torch
from torch import nn

import hashweave as hw
from tests.compression.support import Mixed, some_ids
from tests.support import PeakBytes, assert_matches


@pytest.fixture
def model():
    model = Mixed(conv1d=True)
    hw.compress(model, "30kB")
    return model


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return 2 * weight

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@pytest.mark.parametrize("name", ["words", "places", "head", "mlp.1"])
def test_it_reads_as_the_matrix(model, name):
    layer = model.get_submodule(name)
    dense = layer.materialize(layer.num_embeddings) if name in ("words", "places") else layer.materialize()
    dense = dense.T if name == "mlp.1" else dense
    memory = layer.memory.weight
    inputs = torch.randn(3, dense.shape[1])
    bias = torch.randn(len(dense))
    if name == "words":  # its own lookups give the padding row no gradient
        dense = model.head.materialize()
    for use in (
        lambda weight: nn.functional.linear(inputs, weight, bias=bias),
        lambda weight: inputs @ weight.T,
        lambda weight: torch.cat([weight, weight])[1::3],
        lambda weight: nn.functional.embedding(torch.tensor([4, 2]), weight),
        lambda weight: weight.detach() * weight.data * weight,
        lambda weight: torch.einsum("bi,oi->bo", inputs, weight[2:9]),
        lambda weight: Doubled.apply(weight.split(7)[1].t()),
        Doubled.apply,
    ):
        actual = use(layer.weight)
        expected = use(dense)
        assert_matches(actual, expected)
        grads = [
            torch.autograd.grad(result.square().sum(), memory, retain_graph=True)[0]
            for result in (actual, expected)
        ]
        assert_matches(*grads)


def test_its_description_costs_nothing():
    model = nn.Sequential(nn.Embedding(10**10, 64, device="meta"))
    hw.compress(model, "1MB")
    weight = model[0].weight
    assert (weight.shape, weight.size(1), len(weight), weight.dtype) == (
        (10**10, 64),
        64,
        10**10,
        torch.float32,
    )
    assert (weight.device.type, weight.data.ndim, weight.requires_grad) == ("cpu", 2, True)
    assert "10000000000" in repr(weight)


@pytest.mark.parametrize(
    "write",
    [
        nn.init.zeros_,
        nn.init.normal_,
        nn.init.xavier_uniform_,
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.detach().copy_(torch.ones(1)),
        lambda weight: weight.__setitem__(0, 1),
        lambda weight: weight.data[:10].copy_(torch.ones(1)),
        lambda weight: weight.T[1].zero_(),
        lambda weight: nn.init.zeros_(weight.view(-1).chunk(2)[1]),
        lambda weight: weight.register_hook(print),
        lambda weight: weight.requires_grad_(False),
        lambda weight: setattr(weight, "requires_grad", False),
        lambda weight: setattr(weight, "data", torch.ones(1)),
        lambda weight: torch.add(torch.ones(300, 32), 1, out=weight),
    ],
)
def test_writes_are_refused(model, write):
    with torch.no_grad(), pytest.raises(RuntimeError, match="cannot be changed"):
        write(model.head.weight)


def test_self_attention_makes_no_matrix():
    attention = nn.MultiheadAttention(512, 2)
    inputs = torch.randn(2, 1, 512)
    hw.compress(attention, "100kB")
    with PeakBytes("cpu") as peak:
        output = attention(inputs, inputs, inputs)[0]
    assert output.requires_grad
    assert peak.bytes < 512 * 512


def test_products_with_views_keep_no_matrix():
    attention = nn.MultiheadAttention(512, 2)
    inputs = torch.randn(2, 512, requires_grad=True)
    hw.compress(attention, "100kB")
    for call in (lambda x: attention(x, inputs, inputs)[0], lambda x: x @ attention.in_proj_weight[:512].T):
        peaks = []
        for depth in (1, 5):
            with PeakBytes("cpu") as peak:
                functools.reduce(lambda x, _, call=call: call(x), range(depth), inputs)
            peaks.append(peak.bytes)
        assert peaks[1] < peaks[0] + 512 * 512 * 4


def test_cross_attention_and_a_masked_encoder(model):
    encoder = nn.TransformerEncoder(model.block, 1).eval()
    inputs = torch.randn(2, 4, 32)
    is_padding = some_ids() == 7
    with torch.no_grad():
        assert_matches(
            encoder(inputs, src_key_padding_mask=is_padding), model.block(inputs, None, is_padding)
        )
    attention = model.block.self_attn
    assert_matches(attention(inputs, inputs.clone(), inputs.clone())[0], attention(inputs, inputs, inputs)[0])


def test_copies_of_it_are_its_own(model):
    weight = model.head.weight.detach()
    copies = [weight.T.contiguous(), weight[[0, 1]].mul_(2), weight.double()]
    before = [copy.clone() for copy in copies]
    model.head.memory.weight.data.zero_()
    assert all(map(torch.equal, copies, before))
    assert not weight[:5].any()


def test_a_step_between_a_product_and_its_backward_is_noticed(model):
    loss = (torch.randn(3, 32, requires_grad=True) @ model.head.weight.T).sum()
    model.head.memory.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
