import numpy as np
import pytest
import torch

from hashweave.data.rows import row_dtype, to_tensors
from hashweave.data.schema import Schema
from hashweave.models.click import ClickModel
from hashweave.training.sizing import architecture_for
from hashweave.training.step import add_gradients


@pytest.mark.parametrize("network", ["dcn", "dlrm"])
@pytest.mark.parametrize("count", [1, 2500])
def test_slices_give_the_whole_batchs_gradients(network, count):
    schema, generator = Schema("label", ("price",), ("user", "item")), np.random.default_rng(0)
    rows = np.zeros(count, row_dtype(schema))
    rows["ids"], rows["numbers"] = generator.integers(50, size=(count, 2)), generator.random((count, 1))
    rows["label"] = generator.integers(2, size=count)
    model = ClickModel(schema, architecture_for(network, 4000, 100))

    numbers, ids, labels = to_tensors(rows, model.device)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(model(numbers, ids), labels, reduction="sum")
    expected = torch.autograd.grad(loss / 4096, list(model.parameters()))

    torch.testing.assert_close(add_gradients(model, rows, 4096), loss.detach(), rtol=1e-5, atol=0)
    for parameter, grad in zip(model.parameters(), expected, strict=True):
        torch.testing.assert_close(parameter.grad, grad, rtol=0, atol=1e-4 * float(grad.abs().max()))
