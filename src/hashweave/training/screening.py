"""Finds the inputs that a trained network has missed, so that a second one can be given them.

Rows are grouped by a key, such as a pair of ids. The key is worth having if a group's mean error on the
training rows foretells its errors on the validation rows.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hashweave.data.loader import to_device
from hashweave.data.names import some
from hashweave.data.rows import in_batches
from hashweave.data.schema import Schema
from hashweave.data.sharding import GatheredRows
from hashweave.data.splits import DatasetStats
from hashweave.models.derived_ids import binned, crossed
from hashweave.models.hashed import HashedModel
from hashweave.schemes.hashing import SLOT_MULTIPLIER, as_int64
from hashweave.tasks import row_task_for
from hashweave.tasks.base import Scored, score

_MAX_ROWS = 2**17
MAX_OUTPUTS = 16
_MAX_BINNED_COLUMNS = 64
_PRIOR_ROWS = 5  # without an error, in each group
_BINS = 16
_MAX_SHARE_OF_A_VALUE = 0.005  # in the quantiles, or a column of mostly zeros would get no edge above 0
_MAX_CROSSES = 24  # of the 36 of Amazon's access data, 16 and all validated worse
_MAX_CROSSED_COLUMNS = 12
_MIN_Z = 2  # a false alarm costs only the time of a second model
_MIN_Z_OF_A_CROSS = 1
# A z-score's square over the rows is about the share of the errors that the keys explain. On two of five logs
# it was less than this, and a second network gained under 0.001 of AUC there.
_MIN_EXPLAINED = 0.0025


class _Sample(NamedTuple):
    numbers: Tensor
    ids: Tensor
    errors: Tensor  # [rows, outputs]: the loss's gradient, less its mean


def _sample(model: HashedModel, source: GatheredRows) -> _Sample:
    task = row_task_for(model.schema)
    rows = source.sample(_MAX_ROWS)
    scores = score(model, to_device(in_batches([rows], task.batch_size), model.device))
    logits, labels, weights = (torch.cat(parts) for parts in zip(*scores, strict=True))
    loss = task.loss(Scored(logits.requires_grad_(), labels, weights / weights.mean()))
    errors = torch.autograd.grad(loss, logits)[0].cpu().view(len(rows), -1)
    inputs = rows.inputs(torch.device("cpu"))
    return _Sample(inputs.numbers, inputs.ids, errors - errors.mean(0))


def _agreement(samples: list[_Sample], keys: list[Tensor]) -> Tensor:
    """Return each validation row's error, times what the training rows with its key foretell."""
    bits = (8 * len(keys[0])).bit_length()
    training, validation = (each * as_int64(SLOT_MULTIPLIER) >> 64 - bits & 2**bits - 1 for each in keys)
    errors = samples[0].errors
    sums = errors.new_zeros(2**bits, errors.shape[1]).index_add_(0, training, errors)
    counts = torch.bincount(training, minlength=2**bits)
    return (sums[validation] * samples[1].errors).sum(1) / (counts[validation] + _PRIOR_ROWS)


def _z_score(agreements: Iterable[Tensor]) -> float:
    total = sum(agreements, torch.zeros(1))
    return float(total.sum() / total.norm().clamp(min=1e-30))


def _crosses(schema: Schema, samples: list[_Sample]) -> dict[tuple[str, str], Tensor]:
    """A date's parts are left out. Their crosses foretell the very next rows, and mislead on later ones."""
    names = schema.categorical if len(schema.categorical) <= _MAX_CROSSED_COLUMNS else ()
    return {
        (names[first], names[second]): _agreement(
            samples, [crossed(each.ids[:, first], each.ids[:, second]) for each in samples]
        )
        for first, second in itertools.combinations(range(len(names)), 2)
    }


def _bins(schema: Schema, samples: list[_Sample]) -> tuple[dict[str, list[float]], list[Tensor]]:
    """Return each number's edges, at its quantiles, and the agreements."""
    edges = {}
    agreements = []
    for column, name in enumerate(
        schema.number_inputs if len(schema.number_inputs) <= _MAX_BINNED_COLUMNS else ()
    ):
        values = samples[0].numbers[:, column].numpy()
        values, counts = np.unique(values[np.isfinite(values)], return_counts=True)
        if name not in (*schema.dates, schema.time) and len(values) > 2:  # times move on
            values = values.repeat(counts.clip(max=math.ceil(_MAX_SHARE_OF_A_VALUE * counts.sum())))
            found = np.unique(np.quantile(values, np.arange(1, _BINS) / _BINS, method="lower"))
            edges[name] = found.tolist()
            keys = [binned(each.numbers[:, column], torch.from_numpy(found)) for each in samples]
            agreements.append(_agreement(samples, keys))
    return edges, agreements


def missed_inputs(model: HashedModel, stats: DatasetStats) -> dict[str, Any]:
    """Return the fields of an `Architecture` that may do better, or none."""
    if model.outputs > MAX_OUTPUTS:
        return {}
    samples = [_sample(model, source) for source in (stats.training, stats.validation)]
    min_z = max(_MIN_Z, math.sqrt(_MIN_EXPLAINED * len(samples[1].errors)))
    found: dict[str, Any] = {}
    edges, agreements = _bins(model.schema, samples)
    if _z_score(agreements) > min_z:
        found["bins"] = edges
    crosses = _crosses(model.schema, samples)
    # A cross also foretells what its ids do alone, as rare ones may. Those are a linear model's work.
    columns = range(len(model.schema.categorical) if crosses else 0)
    alone = (_agreement(samples, [each.ids[:, column] for each in samples]) for column in columns)
    if _z_score(crosses.values()) > max(min_z, _z_score(alone)):
        ranked = sorted(crosses, key=lambda pair: -_z_score([crosses[pair]]))
        found["crosses"] = [
            list(pair) for pair in ranked[:_MAX_CROSSES] if _z_score([crosses[pair]]) > _MIN_Z_OF_A_CROSS
        ]
    return {name: value for name, value in found.items() if value}


def described(fields: dict[str, Any]) -> str:
    parts = {
        "crosses": f"crosses of {some([' and '.join(pair) for pair in fields.get('crosses', ())], 2)}",
        "bins": f"bins of {some(fields.get('bins', ()), 3)}",
    }
    return "; ".join(parts[name] for name in fields)
