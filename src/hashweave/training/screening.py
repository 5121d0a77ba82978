"""Finds the inputs that a trained network has missed, so that a second one can be given them.

Rows are grouped by a key, such as a pair of ids. The key is worth having if a group's mean error on the
training rows foretells its errors on the validation rows.
"""

import itertools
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
from hashweave.tasks import task_for
from hashweave.tasks.base import Scored, score

_MAX_ROWS = 2**17
_MAX_OUTPUTS = 16
_MAX_COLUMNS = 64  # of ids, and of numbers
_PRIOR_ROWS = 5  # without an error, in each group
_BINS = 16
_MAX_CROSSES = 24  # of the 36 of Amazon's access data, 16 and all validated worse
_MAX_CROSSED_COLUMNS = 12
# A false alarm costs only the time of a second model. Rare ids also make it several times as large.
_MIN_Z = 2
_MIN_Z_OF_A_CROSS = 1
_MIN_Z_FOR_RARE_IDS = 3.5


class _Sample(NamedTuple):
    numbers: Tensor
    ids: Tensor
    errors: Tensor  # [rows, outputs]: the loss's gradient, less its mean


def _sample(model: HashedModel, source: GatheredRows) -> _Sample:
    task = task_for(model.schema)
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
    for column, name in enumerate(schema.number_inputs if len(schema.number_inputs) <= _MAX_COLUMNS else ()):
        values = samples[0].numbers[:, column].numpy()
        values = values[np.isfinite(values)]
        if name not in (*schema.dates, schema.time) and len(np.unique(values)) > 2:  # times move on
            found = np.unique(np.quantile(values, np.arange(1, _BINS) / _BINS, method="lower"))
            edges[name] = found.tolist()
            keys = [binned(each.numbers[:, column], torch.from_numpy(found)) for each in samples]
            agreements.append(_agreement(samples, keys))
    return edges, agreements


def _rare_ids(model: HashedModel, samples: list[_Sample]) -> list[Tensor]:
    """Return the agreements of the ids that the model's filter refuses."""
    agreements = []
    for column in range(min(len(model.schema.id_inputs), _MAX_COLUMNS)):
        keys = [each.ids[:, column] for each in samples]
        masks = [model.are_unknown(each, torch.full_like(each, column))[:, None] for each in keys]
        rare = [each._replace(errors=each.errors * mask) for each, mask in zip(samples, masks, strict=True)]
        agreements.append(_agreement(rare, keys))
    return agreements


def missed_inputs(model: HashedModel, stats: DatasetStats) -> dict[str, Any]:
    """Return the fields of an `Architecture` that may do better, or none."""
    if model.outputs > _MAX_OUTPUTS:
        return {}
    samples = [_sample(model, source) for source in (stats.training, stats.validation)]
    found: dict[str, Any] = {}
    edges, agreements = _bins(model.schema, samples)
    if _z_score(agreements) > _MIN_Z:
        found["bins"] = edges
    crosses = _crosses(model.schema, samples)
    if _z_score(_rare_ids(model, samples)) > _MIN_Z_FOR_RARE_IDS:
        found["min_count"] = 1  # and no crosses, of which most are then a row's own
    elif _z_score(crosses.values()) > _MIN_Z:
        ranked = sorted(crosses, key=lambda pair: -_z_score([crosses[pair]]))
        found["crosses"] = [
            list(pair) for pair in ranked[:_MAX_CROSSES] if _z_score([crosses[pair]]) > _MIN_Z_OF_A_CROSS
        ]
    return {name: value for name, value in found.items() if value}


def described(fields: dict[str, Any]) -> str:
    parts = {
        "crosses": f"crosses of {some([' and '.join(pair) for pair in fields.get('crosses', ())], 2)}",
        "bins": f"bins of {some(fields.get('bins', ()), 3)}",
        "min_count": "the ids that were seen once",
    }
    return "; ".join(parts[name] for name in fields)
