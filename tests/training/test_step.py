import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import hashweave as hw
from hashweave.data.rows import Rows
from hashweave.data.schema import Schema
from hashweave.models.click import ClickModel
from hashweave.training.gradients import add_gradients
from hashweave.training.recipe import Recipe, Run
from hashweave.training.rehearsal import rehearse, warm_up
from hashweave.training.shape import Shape
from hashweave.training.sizing import architecture_for
from hashweave.training.step import Step


@pytest.mark.parametrize("network", ["dcn", "dlrm"])
@pytest.mark.parametrize("count", [1, 2500])
def test_slices_give_the_whole_batchs_gradients(network, count):
    schema, generator = Schema("label", ("price",), ("user", "item")), np.random.default_rng(0)
    rows = Rows.blank(schema, count)
    records = rows.records
    records["ids"], records["numbers"] = generator.integers(50, size=(count, 2)), generator.random((count, 1))
    records["label"], records["weight"] = generator.integers(2, size=count), generator.random(count)
    model = ClickModel(schema, architecture_for(network, Shape(), 4000, 100))

    logits, signs = model(*rows.inputs(model.device)), torch.tensor(1 - 2 * records["label"])
    loss = torch.nn.functional.softplus(signs * logits) @ torch.tensor(records["weight"].copy()) / 0.5
    expected = torch.autograd.grad(loss / 4096, list(model.parameters()))

    torch.testing.assert_close(
        add_gradients(model, rows.as_batch(), 4096, 0.5), loss.detach(), rtol=1e-5, atol=0
    )
    for parameter, grad in zip(model.parameters(), expected, strict=True):
        torch.testing.assert_close(parameter.grad, grad, rtol=0, atol=1e-4 * float(grad.abs().max()))


def random_batch(schema, count, longest, generator, device):
    rows = Rows.blank(schema, count)
    for name, most in (("ids", 50), ("numbers", 9), ("label", 2), ("lengths", longest + 1)):
        rows.records[name] = generator.integers(most, size=rows.records[name].shape)
    entries = generator.integers(50, size=rows.records["lengths"].sum()).view(rows.entries.dtype)
    return Rows(rows.records, entries).as_batch().map(lambda tensor: tensor.to(device))


@pytest.mark.parametrize("network", ["dcn", "dlrm"])
@pytest.mark.parametrize("lists", [{}, {"tags": "|", "words": " "}])
def test_steps_follow_the_formula_through_short_batches_and_growing_lists(network, lists, real_device):
    """On a GPU, most of them are replays of a graph."""
    schema, generator = Schema("label", ("price",), ("user", "item"), lists), np.random.default_rng(0)
    model = ClickModel(schema, architecture_for(network, Shape(), 4000, 100)).to(real_device)
    recipe = Recipe(1, 0, 64, 0, 0, memory_penalty=10, steps_between_checks=1, patience=1, average_over=2)
    step = Step(model, hw.optim.SGD(model.parameters(), lr=0.5), recipe, rows=1000)
    sizes = [(64, 2), (64, 2), (64, 1), (5, 2), (64, 2), (64, 9), (64, 9), (64, 0), (0, 0), (64, 3)]
    for number, (count, longest) in enumerate(sizes, 1):
        batch, twin = random_batch(schema, count, longest, generator, real_device), copy.deepcopy(model)
        averages = [average.clone() for average in step.average.parameters()]
        with twin.training_precision():
            losses = torch.nn.functional.softplus(twin(*batch.inputs()) * (1 - 2 * batch.labels))
        total = losses.sum() / 64 + 0.01 * twin.embeddings.memory.weight.square().sum() / 2
        grads = torch.autograd.grad(total, list(twin.parameters()))
        step.descent.loss_sum.zero_()
        step(batch, number)
        torch.testing.assert_close(step.descent.loss_sum, losses.sum(), rtol=1e-4, atol=0)
        tolerance = 1e-4 if real_device == "cpu" else 2e-2  # a last bit of float32 can tip one of bfloat16
        for after, before, grad, average, old_average in zip(
            model.parameters(), twin.parameters(), grads, step.average.parameters(), averages, strict=True
        ):
            torch.testing.assert_close(
                before - after, grad / 2, rtol=0, atol=2e-7 + tolerance * float(grad.abs().max())
            )
            torch.testing.assert_close(average, old_average.lerp(after, max(0.5, min(1, 4 / number))))


@pytest.mark.parametrize("network", ["dcn", "dlrm"])
@pytest.mark.parametrize(
    "schema", [Schema("label", ("price",), ("user",), {"tags": "|"}), Schema("label", ("price",), ())]
)
def test_a_rehearsal_takes_one_step(network, schema, real_device, monkeypatch):
    """`train` passes over its errors, so only this test would show one."""
    steps, take_step = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda *arguments: steps.append(take_step(*arguments)))
    run = Run(4000, network, 20, 0, torch.device(real_device), Shape(dim=5), batch_size=7)
    with ThreadPoolExecutor(1) as thread:
        rehearse(run, schema, thread.submit(warm_up, run.device))
    assert len(steps) == 1


@pytest.mark.parametrize("count", [0, 5])
def test_rows_that_pad_a_batch_change_nothing(count):
    schema = Schema("label", ("price",), ("user",), {"tags": "|", "words": " "})
    model = ClickModel(schema, architecture_for("dcn", Shape(), 4000, 100))
    batch, results = random_batch(schema, count, 3, np.random.default_rng(0), "cpu"), []
    for own in (batch, batch.padded(16)):
        model.zero_grad()
        results.append([add_gradients(model, own, 16), *(weight.grad for weight in model.parameters())])
    assert len(own) == 16
    torch.testing.assert_close(*results)


def test_a_batch_larger_than_the_data_leaves_the_penalty_as_it_is():
    schema = Schema("label", (), ("user",))
    model = ClickModel(schema, architecture_for("dcn", Shape(), 4000, 100))
    recipe = Recipe(1, 0, 1000, 0, 0, memory_penalty=10, steps_between_checks=1, patience=1, average_over=1)
    Step(model, hw.optim.SGD(model.parameters(), lr=0), recipe, rows=20)(Rows.blank(schema, 0).as_batch(), 1)
    memory = model.embeddings.memory.weight
    torch.testing.assert_close(memory.grad, memory.detach() * 10 / 1000)  # the loss is divided by 1000 too


@pytest.mark.gpu
def test_a_gpu_trains_on_the_reference_backend():
    schema, generator = Schema("label", ("price",), ("user",)), np.random.default_rng(0)
    model = ClickModel(schema, architecture_for("dcn", Shape(), 4000, 100)).cuda()
    batch, losses = random_batch(schema, 64, 0, generator, "cuda"), []
    with hw.backend("reference"):
        step = Step(
            model, hw.optim.SGD(model.parameters(), lr=0.05), Recipe(1, 0, 64, 0, 0, 0, 1, 1, 1), rows=64
        )
        for number in range(1, 5):
            step(batch, number)
            losses.append(float(step.descent.loss_sum))
            step.descent.loss_sum.zero_()
    assert losses[-1] < losses[0]
