"""How much each column matters to a model, by shuffling it among some validation rows."""

import numpy as np

from hashweave.data.loader import to_device
from hashweave.data.rows import Rows, runs
from hashweave.data.schema import Schema
from hashweave.tasks.base import score
from hashweave.training.callbacks import Callback
from hashweave.training.trainer import Trainer

MAX_COLUMNS = 1000
_MAX_ROWS = 4096
_MAX_SCORED_ROWS = 2**16  # for all columns together


def _shuffled(rows: Rows, schema: Schema, column: str, order: np.ndarray) -> Rows:
    records = rows.records.copy()
    prefixes = (f"{column}[",) if column in schema.dates or column in schema.vectors else ()
    fields = {"numbers": schema.number_inputs, "ids": schema.id_inputs, "lengths": tuple(schema.lists)}
    for field, names in fields.items():
        chosen = np.flatnonzero([name == column or name.startswith(prefixes) for name in names])
        records[field][:, chosen] = rows.records[field][np.ix_(order, chosen)]
    lengths = rows.records["lengths"]
    starts = lengths.cumsum().reshape(lengths.shape) - lengths
    starts[:, chosen] = starts[np.ix_(order, chosen)]
    return Rows(records, rows.entries.take(runs(starts.ravel(), records["lengths"].ravel())))


class PermutationImportance(Callback):
    """Records by how much the validation loss rises when each column is shuffled."""

    def on_best_model(self, trainer: Trainer) -> None:
        model = trainer.model
        columns = model.schema.features
        if model.schema.sparse or len(columns) > MAX_COLUMNS:
            return
        share = min(_MAX_ROWS, _MAX_SCORED_ROWS / len(columns)) / trainer.data.validation.count
        rows = Rows.sampled(trainer.data.validation.in_order(), share)
        order = np.random.default_rng(0).permutation(len(rows))
        variants = (_shuffled(rows, model.schema, column, order) for column in ("", *columns))
        scores = score(model, to_device(variants, model.device))
        losses = [float(trainer.task.loss(scored)) for scored in scores]
        rises = (np.array(losses[1:]) - losses[0]) / rows.records["weight"].sum()
        model.record["importances"] = dict(zip(columns, rises.tolist(), strict=True))
