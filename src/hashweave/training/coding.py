"""Turns a trained table model into a coded one that fits the budget."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hashweave import optim
from hashweave.data.batch import Batch
from hashweave.data.loader import to_device
from hashweave.data.rows import in_batches
from hashweave.data.sharding import GatheredRows
from hashweave.data.splits import DatasetStats
from hashweave.models.coded import CodedModel
from hashweave.models.neural import ID_DROPOUT
from hashweave.models.precision import INT8_WEIGHT_BYTES
from hashweave.models.table import TableModel, Usage, table_names
from hashweave.quantization.ids import IdQuantizer, IdRows, Plan
from hashweave.tasks import row_task_for
from hashweave.tasks.base import Scored

_SAMPLED_ROWS = 8192
_BATCH_SIZE = 512
# On three logs, twice the steps or other rates changed the validation loss by 0.0002 at most.
_TUNING_STEPS = 64
_TUNING_RATES = (5e-4, 3e-3)  # of the network and of the codebooks
_EVEN_SHARE_OF_DIRECTIONS = 1e-3


def _usage(model: TableModel, batches: Iterable[Batch]) -> Usage:
    task = row_task_for(model.schema)
    names = table_names(model.schema)
    tables = torch.tensor(
        [names.index(name) for name in model.schema.id_tables.values()], device=model.device
    )
    dim = model.architecture.dim
    moments = torch.zeros(len(names), dim, dim, dtype=torch.float64, device=model.device)
    reads = moments.new_zeros(len(names))
    rows = 0
    for batch in batches:
        numbers, ids, bags = batch.inputs()
        vectors = model.vectors(ids, bags).detach().requires_grad_()
        logits = model.network(model.numbers(numbers), model.pooled(vectors, ids))
        loss = task.loss(Scored(logits, batch.labels, batch.weights.sqrt()))  # whose gradient is squared
        grad = torch.autograd.grad(loss, vectors)[0].double()
        lengths = torch.ones_like(grad[..., 0])
        if bags is not None:
            lengths[:, ids.shape[1] :] = bags.offsets.diff().view(-1, len(batch)).T
        # Each of a list's n items gets 1/n of its gradient.
        grad *= torch.where(lengths > 0, lengths.rsqrt(), 0)[..., None]
        moments.index_add_(0, tables, torch.einsum("rfi,rfj->fij", grad, grad))
        reads.index_add_(0, tables, lengths.sum(0))
        rows += len(batch)
    return model.with_earlier(Usage((reads / rows).float(), (moments / rows).float()))


def _metrics(usage: Usage) -> Tensor:
    """Return what an error costs at one read of each table. Only their ratios count."""
    moments = usage.moments.double()
    moments = moments / moments.max().clamp(min=1e-300)
    floors = _EVEN_SHARE_OF_DIRECTIONS * moments.diagonal(dim1=1, dim2=2).mean(1, keepdim=True) + 1e-9
    moments.diagonal(dim1=1, dim2=2).add_(floors)
    return (moments / usage.reads.clamp(min=1e-6)[:, None, None]).float()


def _sampled_batches(stats: DatasetStats, rows: GatheredRows, count: int) -> list[Batch]:
    """Return about so many rows, in a random order."""
    sample = rows.sample(count)
    sample = sample[np.random.default_rng(0).permutation(len(sample))]
    weights = sample.records["weight"]
    weights /= weights.mean(dtype=np.float64)
    return list(to_device(in_batches([sample], _BATCH_SIZE), stats.device))


class _Coder:
    def __init__(self, model: TableModel, stats: DatasetStats, budget: int, seed: int) -> None:
        self._model = model
        usage = _usage(model.eval(), _sampled_batches(stats, stats.training, _SAMPLED_ROWS))
        self._state = usage._asdict() | {"rows": model.earlier_rows + stats.all_rows.count}
        tables = {}
        for (name, rows), reads, metric in zip(
            model.tables(), usage.reads.tolist(), _metrics(usage), strict=True
        ):
            # New ids come also to a column whose ids were all frequent.
            unknown = max(reads - float(rows.frequencies.sum()), ID_DROPOUT * reads)
            tables[name] = IdRows(rows.ids, rows.vectors, rows.default, rows.frequencies, unknown, metric)
        self.quantizer = IdQuantizer(tables, budget - 1, INT8_WEIGHT_BYTES, seed)  # a last block may be short

    def coded(self, plan: Plan) -> CodedModel:
        coded = CodedModel.of(self._model, *self.quantizer.encode(plan))
        coded.training_state |= {name: tensor.cpu() for name, tensor in self._state.items()}
        return coded


def candidates(
    model: TableModel, stats: DatasetStats, budget: int, seed: int
) -> list[tuple[Plan, CodedModel]]:
    """Code the model in a few ways. There is none if the budget cannot hold the smallest codebooks."""
    coder = _Coder(model, stats, budget, seed)
    return [(plan, coder.coded(plan).cpu()) for plan in coder.quantizer.plans()]


def tuned(model: CodedModel, teacher: TableModel, stats: DatasetStats) -> CodedModel:
    """Train the codebooks and the network to predict as the table does.

    The labels would not do: the codes have learned those, so tuning on them made a model too sure of itself.
    """
    task = row_task_for(model.schema)
    batches = _sampled_batches(stats, stats.all_rows, _TUNING_STEPS * _BATCH_SIZE)
    model.to(stats.device).eval()
    groups: Any = [{"params": list(model.network.parameters())}, {"params": [model.embedding_weight]}]
    optimizer = optim.AdamW(groups, weight_decay=0)
    for step, batch in zip(range(_TUNING_STEPS), itertools.cycle(batches)):
        for group, rate in zip(optimizer.param_groups, _TUNING_RATES, strict=True):
            group["lr"] = rate * (1 - step / _TUNING_STEPS)
        inputs = batch.inputs()
        logits = model(*inputs)
        with torch.no_grad():
            errors = task.errors(logits, teacher(*inputs))
        logits.backward((errors.transpose(0, -1) * batch.weights).transpose(0, -1).float())
        optimizer.step()
        optimizer.zero_grad()
    model.load_stored_state(model.stored_state())  # which rounds the codebooks
    return model


def recoded(model: TableModel, stats: DatasetStats, budget: int, seed: int, plan: Plan) -> CodedModel:
    """Code and tune the model by the plan that was chosen before it learned the held-out rows."""
    return tuned(_Coder(model, stats, budget, seed).coded(plan), model, stats)
