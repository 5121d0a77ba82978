"""Layers under functional_call, AveragedModel and activation checkpointing, and on several ranks."""

import copy
import pickle
import sys

import pytest
import torch
from torch.func import functional_call
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hashweave as hw
from tests.nn.support import IDS, EveryKind, admission_of
from tests.support import ROOT, Jagged, table, torchrun

FIRST = torch.tensor([0])


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def test_functional_call_uses_the_given_addressing_in_both_passes_and_leaves_the_model_as_it_was():
    model = EveryKind(0)
    other = EveryKind(1)
    alone = copy.deepcopy(model)
    other_alone = copy.deepcopy(other)
    parameters = list(model.parameters())
    before = model(IDS)
    swapped = functional_call(model, other.state_dict(keep_vars=True), IDS)
    after = model(IDS)
    (before + swapped + after).sum().backward()
    (2 * alone(IDS) + other_alone(IDS)).sum().backward()
    assert_close(swapped, other_alone(IDS))
    assert_close([before, after], [alone(IDS)] * 2)
    assert_close(gradients(model), gradients(alone))
    assert_close(gradients(other), gradients(other_alone))
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_close(model.state_dict(), alone.state_dict())


def test_functional_call_on_a_layer_with_two_names_and_with_a_damaged_state():
    def twice(seed):
        return torch.nn.Sequential(*[hw.nn.HashedLinear(hw.Memory("2kB"), 4, 4, scale=seed)] * 2)

    model = twice(1)
    other = twice(2)
    inputs = torch.randn(3, 4)
    expected = model(inputs)
    assert_close(functional_call(model, other.state_dict(), inputs, tie_weights=False), other(inputs))
    with pytest.raises(ValueError, match="damaged"):
        functional_call(model, {"0._extra_state": other.state_dict()["0._extra_state"][:-1]}, inputs)
    assert torch.equal(model(inputs), expected)


@pytest.mark.parametrize("form", [lambda parameter: parameter, torch.Tensor.detach])
def test_functional_call_refuses_the_parameters_alone_of_a_model_with_other_addressing(form):
    model = EveryKind(0)
    other = EveryKind(1)
    expected = model(IDS)
    parameters = {name: form(parameter) for name, parameter in other.named_parameters()}
    with pytest.raises(ValueError, match="another scheme"):
        functional_call(model, parameters, IDS)
    with pytest.raises(ValueError, match="another scheme"), hw.backend("reference"):
        torch.func.grad(lambda given: functional_call(model, given, IDS).sum())(parameters)
    assert torch.equal(model(IDS), expected)


def test_functional_call_takes_the_parameters_alone_of_a_model_with_the_same_addressing():
    model = EveryKind(0)
    twin = copy.deepcopy(model)
    twin.single.memory.reset_parameters()
    assert_close(functional_call(model, dict(twin.named_parameters()), IDS), twin(IDS))
    assert_close(functional_call(model, dict(model.named_parameters()), IDS), model(IDS))


def test_functional_call_inside_a_transform():
    memory = hw.Memory("2kB")
    layer = hw.nn.HashedEmbedding(memory, 8)
    other = hw.nn.HashedEmbedding(memory, 8)

    def loss(weight):
        return functional_call(layer, other.state_dict() | {"memory.weight": weight}, IDS).sum()

    with hw.backend("reference"):
        gradient = torch.func.grad(loss)(memory.weight)
    assert_close(gradient, torch.autograd.grad(other(IDS).sum(), memory.weight)[0])


def test_a_compiled_bag_collection_follows_a_table_that_was_loaded_alone():
    def build(seed):
        return hw.nn.HashedEmbeddingBagCollection([table("a", 4)], memory, scheme=hw.schemes.Robe(seed=seed))

    memory = hw.Memory("2kB")
    layer = build(0)
    other = build(1)
    jagged = Jagged({"a": IDS.tolist()})
    compiled = torch.compile(lambda: layer(jagged).values(), backend="eager")
    compiled()
    layer.embedding_bags["a"].load_state_dict(other.embedding_bags["a"].state_dict())
    assert_close(compiled(), other(jagged).values())


@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_an_average_follows_the_addressing(duplicate):
    averaged = duplicate(AveragedModel(EveryKind(0)))
    model = EveryKind(1)
    averaged.update_parameters(model)
    assert_close(averaged(IDS), model(IDS))
    for admission in (admission_of([3], "1kB"), None):
        model.filtered.admission = admission
        averaged.update_parameters(model)
        assert_close(averaged(IDS), model(IDS))
    with pytest.raises(RuntimeError, match="another scheme or scale"):
        averaged.update_parameters(EveryKind(2))
    assert_close(averaged(IDS), model(IDS))


class CopyingAverage(AveragedModel):
    def update_parameters(self, model):
        for target, source in zip(self.module.parameters(), model.parameters(), strict=True):
            target.detach().copy_(source)


def test_an_average_follows_the_addressing_in_an_unbound_call_and_in_a_subclass():
    model = EveryKind(1)
    averaged = AveragedModel(EveryKind(0))
    AveragedModel.update_parameters(averaged, model)
    assert_close(averaged(IDS), model(IDS))
    with pytest.raises(RuntimeError, match="another scheme or scale"):
        AveragedModel.update_parameters(averaged, EveryKind(2))
    subclassed = copy.deepcopy(CopyingAverage(EveryKind(0)))
    subclassed.update_parameters(model)
    assert_close(subclassed(IDS), model(IDS))


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_average_takes_the_limits_as_they_are(use_buffers):
    layer = hw.nn.IndexLinear(2, 1, normalize=True)
    averaged = AveragedModel(layer, use_buffers=use_buffers)
    weight = layer.weight.detach().clone()
    for value in (1.0, 100.0):
        layer(FIRST, torch.tensor([value]), FIRST)
        layer.weight.data += 2
        averaged.update_parameters(layer)
    assert averaged.module.max_abs.tolist() == [100, 0]
    assert_close(averaged.module.weight, weight + 3)


def unit_layer():
    layer = hw.nn.IndexLinear(1, 1, bias=False, normalize=True, sparse=False)
    torch.nn.init.ones_(layer.weight)
    return layer


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("way", ["apart", "together", "nested", "offloaded", "eval", "compiled"])
def test_a_recomputation_has_the_limits_of_its_forward(reentrant, way):
    layer = unit_layer()
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if way == "compiled" else layer
    run(FIRST, torch.tensor([1.0], requires_grad=True), FIRST)  # a graph for ordinary calls comes first

    def call(value):
        if way == "nested":
            return checkpoint(run, FIRST, value, FIRST, use_reentrant=False) ** 1
        if way == "offloaded":
            with torch.autograd.graph.save_on_cpu():
                output = run(FIRST, value, FIRST)
            return output**1
        return run(FIRST, value, FIRST)

    # The limits are 2, 4, 8 and 8. Two calls that are alike can be told apart only by their checkpoints.
    last = 2.0 if way in ("apart", "compiled") else 1.0
    values = [torch.tensor([value], requires_grad=True) for value in (2.0, 4.0, 8.0, last)]
    if way == "together":
        total = checkpoint(lambda *all_values: sum(map(call, all_values)), *values, use_reentrant=reentrant)
    elif way == "eval":
        total = 0
        for value in values:
            layer.train()(FIRST, value, FIRST)
            layer.eval()
            total = total + checkpoint(call, value, use_reentrant=reentrant)
    else:
        total = sum(checkpoint(call, value, use_reentrant=reentrant) for value in values)
    layer.train()(FIRST, torch.tensor([64.0]), FIRST)
    for backwards in (1,) if way == "compiled" else (1, 2):
        total.backward(retain_graph=way != "compiled")
        assert layer.weight.grad.item() == backwards * (3 + last / 8)
        assert values[-1].grad.item() == backwards / 8
    assert layer.max_abs.item() == 64


def test_a_recomputation_that_cannot_tell_its_limits_raises():
    layer = unit_layer()

    def calls():
        return sum(layer(FIRST, torch.tensor([value]), FIRST) for value in (1.0, 9.0, 1.0))

    with pytest.raises(RuntimeError, match="its own checkpoint"):
        checkpoint(calls, use_reentrant=False).backward()


@pytest.mark.skipif(sys.platform != "linux", reason="torchrun is tested on Linux alone")
def test_ddp_and_fsdp2():
    result = torchrun(2, ROOT / "tests/nn/ranks.py")
    assert result.returncode == 0, result.stderr
