"""`hashweave train --task recommend`, as an estimator."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from hashweave.config import configure
from hashweave.data.dataset import as_paths
from hashweave.data.sources.memory import MemoryTable
from hashweave.estimators.base import Callbacks, Estimator
from hashweave.models.base import Model
from hashweave.serving.retriever import Retriever


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class Recommender(Estimator):
    """Learns from who had which item, and finds each user's best other items.

    A user is their history, so a new one needs no training. The items' vectors are codes that fit a budget.
    Ids go in and come out as they are written.

    Args:
        user: the column of users.
        item: the column of items.
        time: a column of dates or numbers. With it, the order of a history counts.
        budget: bytes for the items' vectors, as a count or as text such as "16MB". By default 64 MB.
        dim: the length of a user's or an item's vector, by default 64.
        model: what encodes a history. By default "transformer" with `time`, and otherwise "mean".
        epochs: the most passes over the histories.
        patience: training stops after so many evaluations without a better validation loss.
        batch_size: histories in a step.
        learning_rate: of all weights but the items' vectors, by default 0.002.
        embedding_learning_rate: of those, by default 0.02.
        l2: as for `Classifier`. By default there is none, but in `partial_fit`.
        decimal: as for `Classifier`.
        date_order: as for `Classifier`.
        encoding: as for `Classifier`.
        skip_bad_rows: whether to pass over a row with a bad value.
        random_state: as for `Classifier`.
        device: as for `Classifier`.
        log_dir: as for `Classifier`.
        verbose: as for `Classifier`.

    Attributes:
        history_: a dict for each evaluation, before the vectors were coded.
        validation_: the codes' metrics on the held-out items, before those were learned.

    Examples:
        >>> log = {"user_id": [row // 2 for row in range(80)], "item_id": ["tea", "cup", "ink", "pen"] * 20}
        >>> model = hw.Recommender(budget="100kB", epochs=3).fit(log)
        >>> best = model.recommend({"user_id": ["new", "newer"], "item_id": ["pen", "tea"]}, k=1)
        >>> best["user"].tolist(), best["item"].tolist()
        (['new', 'newer'], ['ink', 'cup'])
    """

    _task = "recommend"

    user: str = "user_id"
    item: str = "item_id"

    @classmethod
    def _kept_settings(cls, model: Model) -> dict[str, Any]:
        user, item = model.schema.categorical
        return {"user": user, "item": item, "time": model.schema.time}

    def _fit(self, interactions: Any, eval_set: Any, callbacks: Callbacks, parent: Model | None) -> Self:
        source = as_paths(interactions) or MemoryTable(interactions)
        valid = None if eval_set is None else as_paths(eval_set) or MemoryTable(eval_set)
        model, history, _ = self._train(
            source, valid, configure(self._settings()), parent, list(callbacks or ())
        )
        return self._adopt(model, history)

    def fit(self, interactions: Any, *, eval_set: Any = None, callbacks: Callbacks = None) -> Self:
        """Train a new model, until its loss on held-out items stops falling.

        Args:
            interactions: a row for each item that a user had: a pandas or Polars frame, an Arrow table, a
                dict of columns, a list of dicts, or the paths or URLs of files. Other columns are ignored.
            eval_set: later interactions of those users, which are never learned. By default some items of
                some users are held out, and learned at the end.
            callbacks: as for `Classifier.fit`.

        Returns:
            The estimator.

        Raises:
            ValueError: a setting, a column or a value cannot be used, or too few users have two items.
        """
        return self._fit(interactions, eval_set, callbacks, None)

    def partial_fit(self, interactions: Any, *, eval_set: Any = None, callbacks: Callbacks = None) -> Self:
        """Train further, as `--init-from` does. New items join the catalogue, and none leaves it.

        Args:
            interactions: as for `fit`. Give the whole history of each user who has a new item.
            eval_set: as for `fit`.
            callbacks: as for `fit`.

        Returns:
            The estimator.

        Raises:
            ValueError: as `fit` does, or for other columns or sizes. The model then stays as it was.
        """
        parent = copy.deepcopy(self.model_).cpu() if hasattr(self, "model_") else None
        return self._fit(interactions, eval_set, callbacks, parent)

    def _retriever(self) -> Retriever:
        check_is_fitted(self)
        return Retriever(self.model_, self._reading())

    def recommend(
        self, histories: Any, k: int = 10, *, exclude_seen: bool = True, allow: Any = None, deny: Any = None
    ) -> Any:
        """Find each user's best items, among all that the model knows.

        Args:
            histories: rows as for `fit`. A blank item only names a user. One with no known item gets the
                popular ones.
            k: how many for each user. Where fewer are left, the user gets those.
            exclude_seen: whether to hide the items of a user's history.
            allow: the only ids that may be recommended, or a frame or a `Path` with the column of items.
            deny: ids that may not, even if they are allowed.

        Returns:
            The columns `user`, `item`, `rank` (from 1) and `score`, with users in the order of their first
            row. It is a frame of the library that `histories` is from, or else a dict of NumPy arrays.

        Raises:
            ValueError: a column is missing, a value is bad, or `k` is below 1.
        """
        return self._retriever().recommend(histories, k, exclude_seen=exclude_seen, allow=allow, deny=deny)

    def similar_items(self, items: Any, k: int = 10) -> Any:
        """Find the items whose vectors are nearest by their cosine, whatever their popularity.

        Args:
            items: one id or many, or a frame with the column of items.
            k: how many others for each.

        Returns:
            The columns `item`, `similar`, `rank` and `score`, in a form as `recommend` gives.

        Raises:
            ValueError: an item is unknown, or `k` is below 1.
        """
        return self._retriever().similar_items(items, k)

    def item_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """Decode all items, as for an index that searches by inner product.

        Returns:
            Their ids, from the most popular on, and float32 [items, dim].
        """
        return self._retriever().item_vectors()

    def user_vectors(self, histories: Any) -> tuple[np.ndarray, np.ndarray]:
        """Encode histories. The dot product of a user's vector and an item's is the score of `recommend`.

        Args:
            histories: as for `recommend`.

        Returns:
            The users' ids, in the order of their first row, and float32 [users, dim].

        Raises:
            ValueError: a column is missing, or a value is bad.
        """
        return self._retriever().user_vectors(histories)

    def evaluate(self, histories: Any, held_out: Any, k: int | Iterable[int] = (10, 20)) -> dict[str, Any]:
        """Measure how many held-out items are among each user's first k unseen ones.

        Args:
            histories: as for `recommend`.
            held_out: the users' later interactions, which need no times. An unknown item is a miss.
            k: one length of the list, or several.

        Returns:
            `users`; their mean `recall@k` and `ndcg@k`; `popularity_recall@k` and `popularity_ndcg@k`, which
            the most popular items reach; and `embedding_bytes`, `catalogue_bytes` and `model_bytes`.

        Raises:
            ValueError: a column is missing, a value is bad, or no held-out item is new to its user.
        """
        return self._retriever().evaluate(histories, held_out, k)
