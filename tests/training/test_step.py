import copy
import gc

import numpy as np
import pytest
import torch

import hashweave as hw
from hashweave.config import ModelConfig, TrainConfig
from hashweave.data.rows import Rows
from hashweave.data.schema import Schema
from hashweave.models.hashed import HashedModel, fitting_architecture
from hashweave.training.step import TrainStep


def new_model(schema, network="dcn"):
    return HashedModel(schema, fitting_architecture(ModelConfig(model=network), 4000, 100))


def new_step(model, batch_size, rows=1000, mean_weight=1.0, **settings):
    rates = {"learning_rate": 0.002, "embedding_learning_rate": 0.004, "l2": 10, "ema_steps": 2}
    return TrainStep(model, TrainConfig(batch_size=batch_size, **rates | settings), rows, mean_weight)


def random_batch(schema, count, longest, generator, device="cpu"):
    rows = Rows.blank(schema, count)
    for name, end in (("ids", 50), ("numbers", 9), ("label", 2), ("weight", 3), ("lengths", longest + 1)):
        rows.records[name] = generator.integers(end, size=rows.records[name].shape)
    entries = generator.integers(50, size=rows.records["lengths"].sum()).view(rows.entries.dtype)
    return Rows(rows.records, entries).as_batch().map(lambda tensor: tensor.to(device))


def loss_and_gradients(model, batch, divisor):
    with model.training_precision():
        loss = (
            torch.nn.functional.softplus(model(*batch.inputs()) * (1 - 2 * batch.labels)).float()
            * batch.weights
        )
    grads = torch.autograd.grad(loss.sum() / divisor, list(model.parameters()))
    return loss.sum().detach(), [grad.to_dense() for grad in grads]


@pytest.mark.parametrize("network", ["dcn", "dlrm"])
@pytest.mark.parametrize("count", [1, 2500])
def test_slices_give_the_whole_batchs_gradients(network, count):
    schema = Schema("label", ("price",), ("user", "item"))
    batch = random_batch(schema, count, 0, np.random.default_rng(3))
    model = new_model(schema, network)
    loss, expected = loss_and_gradients(model, batch, 4096 * 0.5)
    step = new_step(model, 4096, mean_weight=0.5)
    step(batch, 1)
    torch.testing.assert_close(step.loss_sum, loss / 0.5, rtol=1e-5, atol=0)
    for parameter, grad in zip(model.parameters(), expected, strict=True):
        torch.testing.assert_close(
            parameter.grad.to_dense(), grad, rtol=0, atol=1e-4 * float(grad.abs().max())
        )


@pytest.mark.parametrize("network", ["dcn", "dlrm"])
@pytest.mark.parametrize("lists", [{}, {"tags": "|", "words": " "}])
def test_steps_follow_the_formula_through_short_batches_and_growing_lists(network, lists, real_device):
    """On a GPU, most of them are replays of a graph. Adam's moments show each step's gradient."""
    schema = Schema("label", ("price",), ("user", "item"), lists)
    generator = np.random.default_rng(0)
    model = new_model(schema, network).to(real_device)
    step = new_step(model, 64)
    averages = [weight.detach().clone() for weight in model.parameters()]
    moments = [torch.zeros_like(weight) for weight in model.parameters()]
    tolerance = 1e-4 if real_device == "cpu" else 3e-2  # a last bit of float32 can tip one of bfloat16
    sizes = [(64, 2), (64, 2), (64, 1), (5, 2), (64, 2), (64, 9), (64, 9), (64, 0), (0, 0), (64, 3)]
    for number, (count, longest) in enumerate(sizes, 1):
        batch = random_batch(schema, count, longest, generator, real_device)
        before = copy.deepcopy(model)
        loss, grads = loss_and_gradients(before, batch, 64)
        step.loss_sum.zero_()
        step(batch, number)
        torch.testing.assert_close(step.loss_sum, loss, rtol=tolerance / 10, atol=0)
        groups = step.optimizer.state_groups()
        kept = ((number - 1) / number) ** 4 if number <= 8 else np.exp(-0.5)
        for (name, weight), grad, moment, average in zip(
            model.named_parameters(), grads, moments, averages, strict=True
        ):
            average.lerp_(weight.detach(), 1 - kept)
            if weight is model.embedding_weight:
                assert (weight != before.embedding_weight)[grad != 0].float().mean().nan_to_num(1) > 0.99
            else:
                moment.lerp_(grad, 0.1)
                found = groups[f"optimizer.{name}"]["exp_avg"]
                torch.testing.assert_close(
                    found, moment, rtol=0, atol=1e-9 + tolerance * float(moment.abs().max())
                )
        if number % 3 == 1:
            with step.optimizer.averaged():
                torch.testing.assert_close([weight.detach() for weight in model.parameters()], averages)


def test_rows_that_pad_a_batch_add_no_gradient():
    schema = Schema("label", ("price",), ("user",), {"tags": "|", "words": " "})
    model = new_model(schema)
    batch = random_batch(schema, 5, 3, np.random.default_rng(0))
    assert len(batch.padded(16)) == 16
    torch.testing.assert_close(*(loss_and_gradients(model, each, 16) for each in (batch, batch.padded(16))))


def test_a_batch_larger_than_the_data_leaves_the_penalty_as_it_is():
    step = new_step(new_model(Schema("label", (), ("user",))), 1000, rows=20)
    assert step.optimizer.l2 == 10 / 1000  # the loss is divided by 1000 too


class CountCopies(hw.Callback):
    def __init__(self):
        self.copies = []

    def on_step(self, trainer):
        if trainer.step % 8 == 1:
            weight = trainer.model.embedding_weight
            tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
            alike = (each for each in tensors if each.numel() == weight.numel() and not each.is_sparse)
            self.copies.append(len({each.data_ptr() for each in alike}))


def test_training_holds_three_copies_of_the_memory_and_one_more_of_an_earlier_model(tmp_path):
    rows = {"user": [f"u{row % 777}" for row in range(3000)], "label": [row % 777 % 2 for row in range(3000)]}
    gc.collect()
    first = CountCopies()
    model = hw.Classifier(epochs=2, device="cpu").fit(rows, "label", callbacks=[first])
    later = CountCopies()
    model.partial_fit(rows, "label", callbacks=[later])
    assert max(first.copies) == 3
    assert max(later.copies) == 5  # the estimator keeps its model until the new one is whole


@pytest.mark.gpu
def test_a_gpu_trains_on_the_reference_backend():
    schema = Schema("label", ("price",), ("user",))
    batch = random_batch(schema, 64, 0, np.random.default_rng(0), "cuda")
    losses = []
    with hw.backend("reference"):
        step = new_step(new_model(schema).cuda(), 64)
        for number in range(1, 5):
            step(batch, number)
            losses.append(float(step.loss_sum))
            step.loss_sum.zero_()
    assert losses[-1] < losses[0]
