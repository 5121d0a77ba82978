"""One batch's gradients."""

import torch
from torch import Tensor

from hashweave.data.rows import Rows, to_tensors
from hashweave.models.click import ClickModel

# More data gets larger batches, whose activations would take a CPU's memory and outgrow its cache.
_CPU_SLICE = 1024


def _backpropagate(logits: Tensor, labels: Tensor, batch_size: int) -> Tensor:
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
    (loss / batch_size).backward()  # a short last batch weighs less
    return loss.detach()


def add_gradients(model: ClickModel, rows: Rows, batch_size: int) -> Tensor:
    """Returns the rows' summed loss."""
    numbers, ids, labels = to_tensors(rows, model.device)
    if model.device.type != "cpu" or len(rows) <= _CPU_SLICE:
        return _backpropagate(model(numbers, ids), labels, batch_size)

    # The embeddings take the batch whole, since each of their backwards costs a pass over the memory.
    inputs, vectors = model.numbers(numbers), model.embeddings(ids)
    vectors_grad, loss = torch.empty_like(vectors), labels.new_zeros(())
    for start in range(0, len(rows), _CPU_SLICE):
        part = slice(start, start + _CPU_SLICE)
        leaf = vectors.detach()[part].requires_grad_()
        loss += _backpropagate(model.network(inputs[part], leaf), labels[part], batch_size)
        assert leaf.grad is not None
        vectors_grad[part] = leaf.grad
    vectors.backward(vectors_grad)
    return loss
