"""A saved recommender, for use inside a program."""

import dataclasses
import importlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from hashweave.config import DataConfig
from hashweave.data.dataset import Dataset, as_paths
from hashweave.data.inference.overrides import with_date_order
from hashweave.data.interactions import (
    Histories,
    Interactions,
    Names,
    read_interactions,
    read_items,
    typed_ids,
)
from hashweave.data.names import some
from hashweave.data.sources.memory import MemoryTable
from hashweave.errors import InputError, setting
from hashweave.forks import limit_threads_if_forked
from hashweave.models.retrieval.search import Found, top_k
from hashweave.models.retrieval.towers import TwoTowers
from hashweave.tasks.base import Metrics, require_finite
from hashweave.tasks.recommend import measure_top_k

logger = logging.getLogger(__name__)

_RESULTS_AT_ONCE = 2**20
_MAX_USERS_AT_ONCE = 2**15


def _checked_k(k: Any) -> int:
    if isinstance(k, bool) or not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"{setting('k')} must be a whole number of 1 or more, not {k!r}")
    return int(k)


def _as_array(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return np.array(column)  # which, unlike Arrow's own view, can be written to


def _like(given: Any, table: pa.Table) -> Any:
    """Return a frame of the library that `given` is from, or else a dict of NumPy arrays."""
    library = type(given).__module__.partition(".")[0]
    if library == "pandas":
        return table.to_pandas()
    if library == "polars":
        return importlib.import_module(library).from_arrow(table)
    return table if library == "pyarrow" else {name: _as_array(table[name]) for name in table.column_names}


class Retriever:
    """What `hashweave.load` returns for a recommender. Any number of threads may share one.

    `hashweave.Recommender` describes its methods. `reading` has the settings for inputs.
    """

    def __init__(self, model: TwoTowers, reading: DataConfig | None = None) -> None:
        self.model = model
        self._reading = reading or DataConfig()
        self._typed_items: dict[str, pa.Array] = {}

    def _dataset(self, rows: Any) -> Dataset:
        if isinstance(rows, Dataset):
            return rows
        return Dataset(as_paths(rows) or MemoryTable(rows), self._reading, self.model.schema)

    def _interactions(self, rows: Any, *, needs_order: bool = True) -> Interactions:
        limit_threads_if_forked()
        schema = with_date_order(self.model.schema, self._reading.date_order)
        if not (needs_order and self.model.encoder.is_ordered):
            schema = dataclasses.replace(schema, time=None)
        return read_interactions(self._dataset(rows), schema, may_lack_items=True)

    def _items(self, ids: Any) -> tuple[Names, Tensor]:
        """Read one id, many, or those of a frame or a Path. Return the distinct ones, and their positions."""
        limit_threads_if_forked()
        if not (isinstance(ids, Dataset | Mapping | os.PathLike) or hasattr(ids, "columns")):
            is_one = isinstance(ids, str | bytes) or not isinstance(ids, Iterable)
            is_array = hasattr(ids, "dtype") or isinstance(ids, pa.Array | pa.ChunkedArray)
            ids = {self.model.schema.categorical[1]: [ids] if is_one else ids if is_array else list(ids)}
        names = read_items(self._dataset(ids), self.model.schema)
        return names, self.model.catalogue.find(torch.from_numpy(names.keys))

    def _candidates(self, allow: Any, deny: Any) -> Tensor:
        is_allowed = torch.full((len(self.model.catalogue),), allow is None)
        for name, ids in (("allow", allow), ("deny", deny)):
            if ids is not None:
                positions = self._items(ids)[1]
                is_allowed[positions[positions >= 0]] = name == "allow"
                unknown = int((positions < 0).sum())
                if unknown and (name == "allow" or unknown == len(positions)):
                    logger.warning(
                        f"{unknown:,} of the {len(positions):,} items in {setting(name)} are unknown"
                    )
        return is_allowed.nonzero()[:, 0]

    def _item_ids(self, like: Names) -> pa.Array:
        """Return the catalogue, in the type of the ids that were given."""
        names = self.model.catalogue.names
        kind = like.kind if len(like.keys) else names.kind
        if kind not in self._typed_items:
            self._typed_items[kind] = typed_ids(names.texts, kind)
        return self._typed_items[kind]

    def _located(self, log: Interactions) -> Histories:
        located = self.model.located(log.histories)
        strangers = np.count_nonzero((located.lengths == 0) & (log.histories.lengths > 0))
        if strangers:
            logger.warning(
                f"{strangers:,} of {len(located):,} users have only unknown items, and get popular ones"
            )
        return located

    def _user_vectors(self, located: Histories) -> Tensor:
        vectors = self.model.user_vectors(located)
        require_finite(vectors.isfinite().all())
        return vectors

    def recommendations(
        self, histories: Any, k: int, exclude_seen: bool, allow: Any, deny: Any
    ) -> Iterator[pa.Table]:
        """Yield the result of `recommend` for some users at a time, and at least one table."""
        k = _checked_k(k)
        candidates = self._candidates(allow, deny)
        log = self._interactions(histories)
        users = typed_ids(log.users.texts, log.users.kind)
        items = self._item_ids(log.items)
        size = min(1 + _RESULTS_AT_ONCE // max(min(k, len(candidates)), 1), _MAX_USERS_AT_ONCE)
        located = self._located(log)
        for number, piece in enumerate(located.pieces(size) if len(located) else [located]):
            with torch.autocast(self.model.device.type, enabled=False):
                found = top_k(
                    self.model, self._user_vectors(piece), k, piece if exclude_seen else None, candidates
                )
            yield _as_table(found, {"user": users[number * size :], "item": items})

    def recommend(
        self, histories: Any, k: int = 10, *, exclude_seen: bool = True, allow: Any = None, deny: Any = None
    ) -> Any:
        return _like(
            histories, pa.concat_tables(self.recommendations(histories, k, exclude_seen, allow, deny))
        )

    @torch.no_grad()
    def neighbours(self, items: Any, k: int) -> pa.Table:
        """Return the result of `similar_items` as a table."""
        k = _checked_k(k)
        names, positions = self._items(items)
        if (positions < 0).any():
            unknown = names.texts.filter((positions < 0).numpy())[:31].to_pylist()
            raise InputError(
                f"the model has no item {some(text.decode(errors='replace') for text in unknown)}"
            )
        model = self.model
        with torch.autocast(model.device.type, enabled=False):
            directions = model.directions(model.embeddings(positions.to(model.device)))
            found = top_k(
                model, directions, k, Histories(positions.numpy(), np.ones(len(positions), np.int64))
            )
        return _as_table(
            found, {"item": typed_ids(names.texts, names.kind), "similar": self._item_ids(names)}
        )

    def similar_items(self, items: Any, k: int = 10) -> Any:
        return _like(items, self.neighbours(items, k))

    def item_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        limit_threads_if_forked()
        names = self.model.catalogue.names
        blocks = torch.arange(len(names.keys), device=self.model.device).split(_MAX_USERS_AT_ONCE)
        vectors = torch.cat([self.model.item_vectors(block).cpu() for block in blocks])
        return _as_array(typed_ids(names.texts, names.kind)), vectors.numpy()

    def user_vectors(self, histories: Any) -> tuple[np.ndarray, np.ndarray]:
        log = self._interactions(histories)
        with torch.autocast(self.model.device.type, enabled=False):
            vectors = self._user_vectors(self._located(log))
        return _as_array(typed_ids(log.users.texts, log.users.kind)), vectors.cpu().numpy()

    def evaluate(self, histories: Any, held_out: Any, k: int | Iterable[int] = (10, 20)) -> Metrics:
        cuts = sorted(set(map(_checked_k, k if isinstance(k, Iterable) else [k]))) or [_checked_k(k)]
        later = self._interactions(held_out, needs_order=False)
        seen = self._interactions(histories).histories_of(later.users.keys)
        lacking = np.count_nonzero(seen.lengths == 0)
        if lacking:
            logger.warning(f"{lacking:,} of {len(seen):,} users have no history, and get the popular items")
        model = self.model
        with torch.autocast(model.device.type, enabled=False):
            metrics = measure_top_k(model, [(seen, later.histories)], cuts)
        sizes = {"embedding_bytes": model.embedding_bytes, "catalogue_bytes": model.catalogue.nbytes}
        return metrics | sizes | {"model_bytes": model.model_bytes}

    def predict(self, rows: Any) -> Any:
        raise InputError("this model is a recommender, which scores no rows. Use recommend")

    def __repr__(self) -> str:
        model = self.model
        return f"Retriever({model.architecture.network}, {len(model.catalogue):,} items, on {model.device})"


def _as_table(found: Found, ids: dict[str, pa.Array]) -> pa.Table:
    """Return a row for each item that was found. `ids` has the queries' column, and then the catalogue's."""
    is_found = found.scores.isfinite()
    queries, ranks = is_found.nonzero().T.cpu().numpy()
    places = (queries, found.positions[is_found].cpu().numpy())
    columns = {name: column.take(each) for (name, column), each in zip(ids.items(), places, strict=True)}
    return pa.table(columns | {"rank": ranks + 1, "score": found.scores[is_found].cpu().numpy()})
