"""A user's next items, from their history alone. The schema's ids are the user and the item."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hashweave.data.batch import Batch
from hashweave.data.dataset import Dataset
from hashweave.data.inference import with_time
from hashweave.data.inference.overrides import with_date_order
from hashweave.data.interactions import Histories
from hashweave.data.names import fold, repeated
from hashweave.data.schema import Schema
from hashweave.data.sources.table import all_columns
from hashweave.distributed import ALONE, Ranks
from hashweave.errors import InputError, setting
from hashweave.models.base import Model
from hashweave.models.retrieval.search import Found, top_k
from hashweave.models.retrieval.towers import TwoTowers
from hashweave.tasks.base import Metrics, Precision, Scored, Task, require_finite
from hashweave.tasks.ranking import top_k_sums

DEFAULT_COLUMNS = {"user": "user_id", "item": "item_id"}
_CUTS = (10, 20)
_USERS_AT_ONCE = 2**14


def _hits(found: Found, wanted: Histories) -> np.ndarray:
    """Return [users, k]: whether each item that was found is among the user's wanted positions."""
    positions = found.positions.cpu().numpy()
    listed = Histories(positions.ravel(), np.full(len(positions), positions.shape[1]))
    return (
        np.isin(listed.pairs(), wanted.pairs()).reshape(positions.shape)
        & found.scores.isfinite().cpu().numpy()
    )


def _sums(model: TwoTowers, seen: Histories, new: Histories, cuts: Sequence[int], with_loss: bool) -> Metrics:
    seen = model.located(seen)
    wanted = model.located(new)
    queries = model.user_vectors(seen)
    require_finite(queries.isfinite().all())
    found = top_k(model, queries, max(cuts), seen, with_totals=with_loss)
    leaders = torch.arange(min(max(cuts) + int(seen.lengths.max()), len(model.catalogue)))
    popular = top_k(model, model.as_query(torch.zeros_like(queries)), max(cuts), seen, leaders)
    baseline = top_k_sums(_hits(popular, wanted), new.lengths, cuts)
    sums = top_k_sums(_hits(found, wanted), new.lengths, cuts)
    sums |= {f"popularity_{name}": value for name, value in baseline.items()}
    if with_loss:
        owners, positions = (torch.from_numpy(each).to(model.device) for each in (wanted.owners, wanted.keys))
        losses = found.totals[owners] - (queries[owners] * model.item_vectors(positions)).sum(1)
        sums |= {"loss": float(losses.double().sum()), "known": len(losses)}
    return sums


@torch.no_grad()
def measure_top_k(
    model: TwoTowers,
    pairs: Iterable[tuple[Histories, Histories]],
    cuts: Sequence[int],
    ranks: Ranks = ALONE,
    *,
    with_loss: bool = False,
) -> Metrics:
    """Rank all items that are not in a history, and look for the held-out ones among the first.

    A held-out item that its history has is passed over. One that the model does not know is a miss.
    """
    local: Counter[str] = Counter()
    for histories, held_out in pairs:
        new = held_out.without(histories)
        users = np.flatnonzero(new.lengths)
        local["users"] += len(users)
        pieces = (part.take(users).pieces(_USERS_AT_ONCE) for part in (histories, new))
        for seen, wanted in zip(*pieces, strict=True):
            local.update(_sums(model, seen, wanted, cuts, with_loss))
    sums: Counter[str] = Counter()
    for part in ranks.all_gather_object(local):
        sums.update(part)
    users_count = sums.pop("users", 0)
    if not users_count:
        raise InputError("no user has a held-out item that is not in their history")
    known = sums.pop("known", 0)
    means = {name: total / (known if name == "loss" else users_count) for name, total in sums.items()}
    return {"users": users_count} | means


def _as_histories(batch: Batch) -> tuple[Histories, Histories]:
    assert batch.bags is not None
    keys = batch.id_columns()
    lengths = batch.bags.offsets.diff().view(2, -1)
    seen, held_out = (Histories(keys[index].cpu().numpy(), lengths[index].cpu().numpy()) for index in (0, 1))
    return seen, held_out


class Recommend(Task):
    settings: ClassVar[set[str]] = {"user", "item"}
    loss_name = "loss"
    score_name = f"ndcg@{_CUTS[0]}"

    @classmethod
    def infer_schema(cls, dataset: Dataset, *, needs_label: bool = True) -> Schema:
        table = dataset.tables[0]
        if table.is_sparse:
            raise InputError(f"{table.path} is {table.kind}, and interactions need named columns")
        given = {role: getattr(dataset.config, role) or name for role, name in DEFAULT_COLUMNS.items()}
        given |= {} if dataset.config.time is None else {"time": dataset.config.time}
        columns = {
            role: table.require([name], f"Name the {role}'s column with {setting(role)}.")[name]
            for role, name in given.items()
        }
        if repeated(columns.values()):
            raise InputError(
                f"{repeated(columns.values())} can be only one of the user, the item and the time"
            )
        reasons = dict.fromkeys(all_columns(dataset.tables), "a recommender reads no other column")
        reasons |= {name: f"the {role}" for role, name in columns.items()}
        ids = (columns["user"], columns["item"])
        return with_time(Schema("", (), ids, reasons=reasons, task=dataset.config.task), dataset)

    @classmethod
    def adapt_schema(cls, schema: Schema, dataset: Dataset, *, may_grow: bool) -> Schema:
        for role, name in zip(("user", "item", "time"), (*schema.categorical, schema.time), strict=True):
            given = getattr(dataset.config, role)
            if given is not None and fold(given) != fold(name or ""):
                had = f"has {setting(role, name)}" if name else f"has no {setting(role)}"
                raise InputError(f"the trained model {had}, which cannot change")
        return with_date_order(schema, dataset.config.date_order)

    @property
    def model_names(self) -> list[str]:
        return ["mean", "transformer"] if self.schema.time is None else ["transformer", "mean"]

    def loss(self, scored: Scored) -> Tensor:
        """Each logit sets an item that the user had against all that they did not."""
        return functional.softplus(-scored.logits) @ scored.weights

    def evaluate(
        self, model: Model, batches: Iterable[Batch], ranks: Ranks = ALONE, precision: Precision = nullcontext
    ) -> Metrics:
        assert isinstance(model, TwoTowers)
        return measure_top_k(model.eval(), map(_as_histories, batches), _CUTS, ranks, with_loss=True)

    def summary(self, metrics: Metrics) -> str:
        k = _CUTS[0]
        recall = (
            f"recall@{k} {metrics[f'recall@{k}']:.4f} (popularity {metrics[f'popularity_recall@{k}']:.4f})"
        )
        return f"{recall}, NDCG@{k} {metrics[f'ndcg@{k}']:.4f}, loss {metrics['loss']:.4f}"

    @property
    def batch_size(self) -> int:
        return _USERS_AT_ONCE
