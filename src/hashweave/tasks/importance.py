"""How much each column matters to a model, by shuffling it among some labelled rows."""

import numpy as np

from hashweave.data.loader import to_device
from hashweave.data.rows import Rows, in_batches, runs
from hashweave.data.schema import Schema
from hashweave.models.base import Model
from hashweave.tasks import row_task_for
from hashweave.tasks.base import Scored, score


def _shuffled(rows: Rows, schema: Schema, column: str, order: np.ndarray) -> Rows:
    records = rows.records.copy()
    prefixes = (f"{column}[",) if column in (*schema.dates, *schema.vectors, *schema.sequences) else ()
    fields = {"numbers": schema.number_inputs, "ids": schema.id_inputs, "lengths": tuple(schema.lists)}
    for field, names in fields.items():
        chosen = np.flatnonzero([name == column or name.startswith(prefixes) for name in names])
        records[field][:, chosen] = rows.records[field][np.ix_(order, chosen)]
    lengths = rows.records["lengths"]
    starts = lengths.cumsum().reshape(lengths.shape) - lengths
    starts[:, chosen] = starts[np.ix_(order, chosen)]
    return Rows(records, rows.entries.take(runs(starts.ravel(), records["lengths"].ravel())))


def permutation_importances(model: Model, rows: Rows) -> dict[str, float]:
    """Return by how much the rows' mean loss rises when each column is shuffled among them."""
    task = row_task_for(model.schema)
    if model.schema.other_targets:
        rows = rows[~np.isnan(rows.records["targets"]).all(1)]
    order = np.random.default_rng(0).permutation(len(rows))

    def loss_with(column: str) -> float:
        batches = in_batches([_shuffled(rows, model.schema, column, order)], task.batch_size)
        scores = score(model, to_device(batches, model.device))
        precise = (Scored(logits.double(), labels, weights.double()) for logits, labels, weights in scores)
        return sum(float(task.loss(scored)) for scored in precise)

    usual = loss_with("")
    weight = float(rows.records["weight"].sum(dtype=np.float64))
    return {column: (loss_with(column) - usual) / weight for column in model.schema.features}
