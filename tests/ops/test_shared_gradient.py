"""Layers on one memory add into one gradient, and autograd must not be able to tell."""

import concurrent.futures
import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hashweave as hw
from hashweave.ops import shared_gradient
from tests.support import PeakBytes, assert_matches


class Stack(torch.nn.Module):
    def __init__(self, memory, depth=3):
        super().__init__()
        self.memory = memory
        self.table = hw.nn.HashedEmbedding(memory, 16, scale=50)
        self.bag = hw.nn.HashedEmbeddingBag(memory, 16, mode="max", scale=50)
        self.layers = torch.nn.Sequential(*(hw.nn.HashedLinear(memory, 16, 16) for _ in range(depth)))

    def embed(self):
        ids = torch.arange(6, device=self.memory.weight.device)
        return self.table(ids) + self.bag(ids.repeat(2).view(6, 2))

    def forward(self):
        return self.layers(self.embed()).square().sum()


def gradient_by(scenario, model):
    model.zero_grad()
    scenario(model)
    return model.memory.weight.grad


def twice_through_one_graph(model):
    loss = model()
    loss.backward(retain_graph=True)
    loss.backward()


def two_graphs_in_turn(model):
    first = model()
    second = 3 * model()
    second.backward()
    first.backward()


def between_ordinary_uses(model):
    weight = model.memory.weight
    (
        weight.square().sum() + model() + weight.sum() + model.layers[0].materialize().sum() + model()
    ).backward()


def with_a_hook(model):
    with model.memory.weight.register_hook(torch.square):
        model().backward()


def after_a_backward_for_other_inputs(model):
    hidden = model.embed()
    loss = model.layers(hidden).sum()
    torch.autograd.grad(loss, hidden, retain_graph=True)
    loss.backward(inputs=[model.layers[0].bias], retain_graph=True)
    assert model.memory.weight.grad is None
    loss.backward()


def after_a_failed_backward(model):
    hidden = model.embed()
    loss = model.layers(hidden).sum()
    with hidden.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        loss.backward(retain_graph=True)
    loss.backward()


def checkpointed(model):
    for reentrant in (False, True):
        model.layers(checkpoint(model.layers, model.embed(), use_reentrant=reentrant)).sum().backward()


def with_a_gradient_of_symbolic_zeros(model):
    (model.layers(model.embed()).sgn().sum() + model.embed().sgn().sum() + model()).backward()


def batched(model):
    output = model.layers(model.embed())
    weight = model.memory.weight
    grads = torch.stack([torch.ones_like(output), output.detach()])
    weight.grad = torch.autograd.grad(output, weight, grads, is_grads_batched=True)[0].sum(0)


def by_compiled_autograd(model):
    loss = model()
    if hw.backends.override.reference:
        return loss.backward()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()


def after_a_change_of_dtype(model):
    stale = model()
    model.double().float()
    model.memory.weight.grad = torch.autograd.grad(model(), model.memory.weight)[0]
    assert stale.requires_grad


@pytest.mark.parametrize(
    "scenario",
    [
        twice_through_one_graph, two_graphs_in_turn, between_ordinary_uses, with_a_hook,
        after_a_backward_for_other_inputs, after_a_failed_backward, checkpointed, after_a_change_of_dtype,
        with_a_gradient_of_symbolic_zeros, batched, by_compiled_autograd,
    ],
)  # fmt: skip
def test_the_gradient_equals_the_references(real_device, scenario):
    model = Stack(hw.Memory("4kB", width=4, device=real_device))
    with hw.backend("reference"):
        expected = gradient_by(scenario, model) if scenario is not checkpointed else None
        if expected is None:  # a GPU's backward would run the forward again on another thread's backend
            expected = 2 * gradient_by(
                lambda model: model.layers(model.layers(model.embed())).sum().backward(), model
            )
    assert_matches(gradient_by(scenario, model), expected, roundings=3)


@pytest.mark.parametrize("in_order", [False, True])
def test_on_each_backend(request, device, in_order):
    if in_order:
        request.getfixturevalue("deterministic")
    model = Stack(hw.Memory("4kB", device=device))
    with hw.backend("reference"):
        expected = gradient_by(lambda model: model().backward(), model)
    assert_matches(gradient_by(lambda model: model().backward(), model), expected, roundings=3)


def test_backwards_on_several_threads_stay_apart():
    model = Stack(hw.Memory("4kB"), depth=20)

    def gradient(factor):
        return torch.autograd.grad(factor * model(), model.memory.weight)[0] / factor

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(gradient, [2.0**power for power in range(16)])
    assert all(torch.equal(other, first) for other in others)


def test_many_layers_of_a_bfloat16_memory_are_summed_in_float32(real_device):
    memory = hw.Memory(numel=1, dtype=torch.bfloat16, device=real_device)
    layer = hw.nn.HashedLinear(memory, 1, 1, scheme=hw.schemes.Tiles(signed=False), scale=1)
    sum(layer(memory.weight.new_ones(1)).float() for _ in range(320)).backward()
    assert memory.weight.grad.item() == 320


def test_a_backward_holds_one_gradient_however_many_layers_there_are(real_device):
    memory = hw.Memory("8MB", device=real_device)
    for depth in (2, 30):
        loss = Stack(memory, depth)()
        memory.zero_grad()
        with PeakBytes(real_device) as peak:
            loss.backward()
        assert 8e6 <= peak.bytes < 9.5e6


def test_a_compiled_backward_holds_few_gradients(real_device):
    torch.compiler.reset()
    memory = hw.Memory("8MB", width=4, device=real_device)
    ids = torch.arange(6, device=real_device)
    layers = [hw.nn.HashedLinear(memory, 16, 16, False) for _ in range(8)]
    model = torch.nn.Sequential(hw.nn.HashedEmbedding(memory, 16), *layers)
    compiled = torch.compile(model, fullgraph=True)
    grad = torch.randn(6, 16, device=real_device)
    expected = torch.autograd.grad(model(ids), memory.weight, grad)[0]
    assert_matches(torch.autograd.grad(compiled(ids), memory.weight, grad)[0], expected)
    with PeakBytes(real_device) as peak:
        compiled(ids).backward(grad)
    assert 8e6 <= peak.bytes < 3.5 * 8e6


def test_the_gradient_arrives_before_earlier_layers_run_while_an_old_graph_lives():
    first = hw.nn.LinearReLU(4, 4)
    second = hw.nn.HashedLinear(hw.Memory("4kB"), 4, 4)
    order = []
    first.weight.register_hook(lambda _: order.append("first"))
    second.memory.weight.register_hook(lambda _: order.append("second"))
    for loss in [second(first(torch.ones(4))).sum() for _ in range(2)]:
        loss.backward()
    assert order == ["second", "first"] * 2


def test_nothing_outlives_its_graph():
    gc.collect()
    before = len(shared_gradient._in_use)
    model = Stack(hw.Memory("4kB"))
    gc.disable()
    try:
        loss = model()
        loss.backward()
        assert len(shared_gradient._in_use) == before + 1
        del loss
        assert len(shared_gradient._in_use) == before
    finally:
        gc.enable()
