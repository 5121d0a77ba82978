"""How much an error in a table's row changes a model's output, as seen on some of its inputs.

An error e in row r costs about `weights[r] * e H eᵀ`. Both come from the gradients of the output, each of
whose elements is given a random sign: the mean of their squares is then the output's Gauss-Newton matrix.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hashweave._compat import tree_leaves

# The inputs are a sample, so a row that they never read is still read later, and no direction is free.
# These shares of the whole are spread evenly over a table's rows, and over the directions.
_EVEN_SHARE_OF_ROWS = 0.1
_EVEN_SHARE_OF_DIRECTIONS = 0.01
_MIN_SHARE_OF_A_TABLE = 1e-4


class Sensitivity(NamedTuple):
    weights: Tensor  # [rows], float32
    metric: Tensor  # [dim, dim]: H, whose diagonal has a mean of 1


def smoothed(weights: Tensor, second_moment: Tensor) -> Sensitivity:
    """Take each row's sum of squared gradients, and the sum of all gradients' outer products."""
    identity = torch.eye(len(second_moment), device=weights.device, dtype=second_moment.dtype)
    scale = second_moment.diagonal().mean()
    metric = (second_moment / scale).lerp(identity, _EVEN_SHARE_OF_DIRECTIONS) if scale > 0 else identity
    return Sensitivity(weights.lerp(weights.mean(), _EVEN_SHARE_OF_ROWS).float(), metric)


def _variance(table: Tensor) -> float:
    sample = table.detach()[:: len(table) // 2**16 + 1].double()
    return float(sample.var(0, correction=0).mean()) or 1.0


def assumed(table: Tensor) -> Sensitivity:
    """Without inputs, each table counts as much, by its error over its variance."""
    rows, dim = table.shape
    weights = torch.full(
        (rows,), 1 / (rows * dim * _variance(table)), dtype=torch.float32, device=table.device
    )
    return Sensitivity(weights, torch.eye(dim, device=table.device, dtype=torch.float64))


def _signs_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    signs = torch.empty(tensor.shape, dtype=torch.int8, device="cpu").random_(2, generator=generator)
    return signs.to(tensor.device).mul_(2).sub_(1).to(tensor.dtype)


def _probe(output: Any, generator: torch.Generator) -> tuple[list[Tensor], list[Tensor]]:
    """Return the output's tensors, and a random gradient for each."""
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor) and logits.requires_grad and logits.dim() > 1 and logits.shape[-1] > 1:
        # Their covariance is the softmax's Fisher matrix, in which an unlikely class counts for little.
        chances = logits.detach().float().softmax(-1)
        noise = _signs_like(chances, generator).mul_(chances.sqrt())
        return [logits], [noise.addcmul_(chances, noise.sum(-1, keepdim=True), value=-1).to(logits.dtype)]
    # TorchRec's results keep their tensor behind `values()`.
    leaves = [
        leaf.values() if hasattr(leaf, "values") and not isinstance(leaf, Tensor) else leaf
        for leaf in tree_leaves(output)
    ]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
    if not tensors:
        raise ValueError(f"the model's output, a {type(output).__name__}, has no tensor that has a gradient")
    return tensors, [_signs_like(tensor, generator) for tensor in tensors]


def _call(model: nn.Module, batch: Any) -> Any:
    try:
        if isinstance(batch, Mapping):
            return model(**batch)
        return model(*batch) if isinstance(batch, tuple | list) else model(batch)
    except Exception as error:
        error.add_note(
            "This came from the model, on an item of data. Each must be a batch of its inputs alone, with no "
            "labels unless it takes them, and made outside inference mode: a tuple or a list of its "
            "arguments, a dict of its keywords, or its one argument."
        )
        raise


@contextlib.contextmanager
def _observing(model: nn.Module, tables: Sequence[Tensor]) -> Iterator[None]:
    """Turn off dropout and running statistics, and give frozen tables gradients, for a while."""
    modes = [(module, module.training) for module in model.modules()]
    frozen = [table for table in tables if not table.requires_grad]
    try:
        model.eval()
        for table in frozen:
            table.requires_grad_(True)
        # cuDNN's recurrent layers have no backward in eval mode.
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
            yield
    finally:
        for module, is_training in modes:
            module.training = is_training
        for table in frozen:
            table.requires_grad_(False)


def _touched_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    if grad.is_sparse:
        grad = grad.coalesce()
        return grad.indices()[0], grad.values().float()
    rows = grad.any(1).nonzero()[:, 0]
    return rows, (grad if len(rows) == len(grad) else grad[rows]).float()


def measured(
    model: nn.Module, tables: Sequence[Tensor], data: Iterable[Any], generator: torch.Generator
) -> list[Sensitivity]:
    """Run the model on each batch. No `.grad` changes."""
    weights = [table.new_zeros(len(table), dtype=torch.float64) for table in tables]
    moments = [table.new_zeros((table.shape[1],) * 2, dtype=torch.float64) for table in tables]
    batches = 0
    with _observing(model, tables):
        for batch in data:
            outputs, probes = _probe(_call(model, batch), generator)
            grads = torch.autograd.grad(outputs, list(tables), probes, allow_unused=True)
            for grad, of_rows, moment in zip(grads, weights, moments, strict=True):
                if grad is not None:
                    rows, values = _touched_rows(grad)
                    of_rows[rows] += values.square().mean(1)
                    moment += values.T @ values
            batches += 1
    if not batches:
        raise ValueError("data has no batches. Was the iterable read before?")
    total = sum(
        float(of_rows.sum()) * _variance(table) for table, of_rows in zip(tables, weights, strict=True)
    )
    if not 0 < total < torch.inf:
        cause = "does not depend on any table" if total == 0 else "has NaN or infinite gradients"
        raise ValueError(f"on data, the model's output {cause}")
    found = []
    for table, of_rows, moment in zip(tables, weights, moments, strict=True):
        unseen = assumed(table)
        # A table that the inputs never reach may serve another method of the model.
        share = _MIN_SHARE_OF_A_TABLE if of_rows.any() else 1 / len(tables)
        found.append(smoothed(of_rows / (total * table.shape[1]) + share * unseen.weights, moment))
    return found
