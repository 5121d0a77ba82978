"""Tells when a column's ids have become strange to a model, as after a change of their spelling upstream."""

import math

import numpy as np
import torch

from hashweave.data.rows import Rows
from hashweave.distributed import ALONE, Ranks
from hashweave.models.base import Model

MIN_IDS = 50  # of a column, for a verdict
_ROWS_OF_A_PIECE = 256  # that are looked at
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and fall in with no period of the rows
_FAR_MORE = 0.3  # of the ids that were known in validation


class UnknownIds:
    """Counts each column's ids in a sample of rows, and those of which the model has learned nothing."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._names = list(model.schema.id_tables)
        self._counts = np.zeros((2, len(self._names)), np.int64)

    def add(self, rows: Rows, max_rows: int = _ROWS_OF_A_PIECE) -> None:
        if not self._names:
            return
        if len(rows) > max_rows:
            rows = rows[(np.arange(max_rows) * _GOLDEN % 1 * len(rows)).astype(np.int64)]
        ids = rows.records["ids"]
        lengths = rows.records["lengths"]
        columns = np.arange(len(self._names))
        of_lists = np.tile(columns[ids.shape[1] :], len(rows)).repeat(lengths.ravel())
        features = np.append(np.tile(columns[: ids.shape[1]], len(rows)), of_lists)
        keys = np.append(ids, rows.entries["key"])
        is_unknown = self._model.are_unknown(torch.from_numpy(keys), torch.from_numpy(features)).numpy()
        self._counts += [np.bincount(each, None, len(columns)) for each in (features, features[is_unknown])]

    def shares(self, ranks: Ranks = ALONE) -> dict[str, float]:
        """Return the unknown share of each column of ids or lists. A date's parts are bound to be new."""
        schema = self._model.schema
        return {
            name: round(unknown / count, 4)
            for name, count, unknown in zip(self._names, *ranks.sum(self._counts).tolist(), strict=True)
            if count and (name in schema.categorical or name in schema.lists)
        }

    def strange_columns(self) -> dict[str, str]:
        """Return the columns in which far more ids are unknown than in validation, each with a message."""
        in_validation = self._model.record.get("unknown_ids", {})
        counts = dict(zip(self._names, self._counts[0].tolist(), strict=True))
        messages = {}
        for name, share in self.shares().items():
            usual = in_validation.get(name, 1)
            by_chance = 1.5 / math.sqrt(counts[name])  # three deviations at most
            if counts[name] >= MIN_IDS and share - usual > _FAR_MORE * (1 - usual) + by_chance:
                messages[name] = (
                    f"{share:.0%} of the ids in column {name!r} are unknown to the model, and "
                    f"{usual:.0%} were in validation. Has their spelling changed, or is the model old?"
                )
        return messages
