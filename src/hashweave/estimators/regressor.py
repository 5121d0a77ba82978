"""`hashweave train --task regress`, as a scikit-learn regressor."""

import dataclasses
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from hashweave.data.targets import LOG_LINKED
from hashweave.estimators.base import Callbacks
from hashweave.estimators.tabular import TabularEstimator
from hashweave.models.base import Model


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class Regressor(RegressorMixin, TabularEstimator):
    """Predicts an amount of any scale, or several, from raw columns, with embeddings that fit a budget.

    The keywords are the flags of `hashweave train --task regress`. The attributes are those of `Classifier`,
    but for `classes_`.

    Args:
        loss: "squared" for the mean, "huber" where some targets are outliers, "poisson" for counts, or
            "tweedie" for amounts that are often 0. The last two need targets of 0 or more.
        tweedie_power: between Poisson's 1 and the gamma distribution's 2. By default 1.5.
        budget: as for `Classifier`.
        model: as for `Classifier`, but by default "deepfm" where there are two columns of ids or more.
        dim: as for `Classifier`.
        top: as for `Classifier`.
        bottom: as for `Classifier`.
        cross_layers: as for `Classifier`.
        cross_rank: as for `Classifier`.
        epochs: as for `Classifier`.
        patience: as for `Classifier`.
        single_model: as for `Classifier`.
        batch_size: as for `Classifier`.
        learning_rate: as for `Classifier`.
        embedding_learning_rate: as for `Classifier`.
        l2: as for `Classifier`.
        numeric: as for `Classifier`.
        categorical: as for `Classifier`.
        multi: as for `Classifier`.
        sequence: as for `Classifier`.
        candidate: as for `Classifier`.
        sequence_length: as for `Classifier`.
        drop: as for `Classifier`.
        time: as for `Classifier`.
        decimal: as for `Classifier`.
        date_order: as for `Classifier`.
        encoding: as for `Classifier`.
        skip_bad_rows: as for `Classifier`.
        random_state: as for `Classifier`.
        device: as for `Classifier`.
        log_dir: as for `Classifier`.
        verbose: as for `Classifier`.

    Examples:
        >>> rows = {"city": ["Oslo", "Rome"] * 200, "seconds": [3000, 1000, 3200, 1200] * 100}
        >>> model = hw.Regressor(model="linear").fit(rows, "seconds")
        >>> model.predict({"city": ["Rome", "Oslo"]}).round(-2)
        array([1100., 3100.])
    """

    _task = "regress"

    loss: str = "squared"
    tweedie_power: float | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss in LOG_LINKED
        return tags

    @classmethod
    def _kept_settings(cls, model: Model) -> dict[str, Any]:
        return {"loss": model.schema.loss, "tweedie_power": model.schema.tweedie_power}

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        eval_set: Any = None,
        callbacks: Callbacks = None,
    ) -> Self:
        """Train further on new rows, as `Classifier.partial_fit` does. The loss and the targets' scales stay.

        Args:
            X: as for `fit`.
            y: as for `fit`.
            sample_weight: as for `fit`.
            eval_set: as for `fit`.
            callbacks: as for `fit`.

        Returns:
            The estimator.

        Raises:
            ValueError: as `fit` does, or for another loss or other sizes. The model then stays as it was.
        """
        return self._fit(X, y, sample_weight, eval_set, callbacks, getattr(self, "model_", None))

    def predict(self, X: Any) -> np.ndarray:
        """Compute each row's amount.

        Args:
            X: as for `fit`. Columns are matched by name, and others are ignored.

        Returns:
            Float64 [rows], or [rows, targets]. A row that `skip_bad_rows` passes over gets NaN.

        Raises:
            ValueError: a column is missing, or a value is bad.
        """
        return self._predictions(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Measure R², the share of the targets' variance that the model explains.

        Args:
            X: as for `fit`.
            y: as for `evaluate`.
            sample_weight: as for `fit`. If `y` names a column, as for `evaluate`.

        Returns:
            At most 1. With several targets, the mean of theirs.
        """
        if self._scores_by_evaluating(y, sample_weight):
            return self._mean_over_targets("r2", X, y, sample_weight)
        return float(r2_score(y, self.predict(X), sample_weight=sample_weight))
