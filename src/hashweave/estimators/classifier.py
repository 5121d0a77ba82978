"""`hashweave train`, as a scikit-learn classifier."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import check_consistent_length, column_or_1d

from hashweave.data.values.labels import class_name, class_number, refuse_amounts
from hashweave.errors import InputError
from hashweave.estimators.base import Callbacks
from hashweave.estimators.tabular import TabularEstimator
from hashweave.models.base import Model
from hashweave.training.callbacks import EvalResult


def _values_of(names: Sequence[str]) -> Sequence[Any]:
    numbers = [int(name) for name in names if name.removeprefix("-").isdecimal()]
    return numbers if len(numbers) == len(names) else names


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class Classifier(ClassifierMixin, TabularEstimator):
    """Predicts one of two or more classes from raw columns, with embeddings that fit a budget.

    The keywords are the flags of `hashweave train`, which gives the same model from the same rows and seed.
    None stands for a value that follows from the data and the model.

    Args:
        budget: bytes for all embeddings, as a count or as text such as "16MB". By default 64 MB.
        model: "dcn", "dlrm", "deepfm" or "linear". By default "dcn", and "linear" for sparse rows.
        dim: the length of an id's vector, by default 16, and 32 for DeepFM.
        top: the widths of the hidden layers, by default [256, 128].
        bottom: those of DLRM's layers for the numbers, by default [64].
        cross_layers: DCNv2's count of them, by default 2.
        cross_rank: their rank, by default 64.
        epochs: the most passes over the rows.
        patience: training stops after so many evaluations without a better validation loss.
        single_model: whether to keep the first model, and try no second one with codes or more inputs.
        batch_size: rows in a step.
        learning_rate: of all weights but the embeddings. By default 0.002, and 0.1 for a linear model.
        embedding_learning_rate: that of the embeddings, or of a linear model's keys.
        l2: half of this times the embeddings' squared norm joins the summed loss of an epoch.
        numeric: columns to read as numbers. The others' kinds are inferred, but a matrix holds numbers.
        categorical: columns to read as ids. A matrix's are named by their positions.
        multi: columns to read as lists of ids, with their separators, as in {"tags": "|"}.
        sequence: columns of a user's last items, the latest last, with their separators as for `multi`.
        candidate: for each sequence, the column of the item that is scored. By default their ids tell.
        sequence_length: the most items of a sequence that count, by default 50.
        drop: columns to leave out.
        time: the column whose latest rows validate. By default one is inferred.
        classes: all classes, where `y` is a column's name and some are too rare to be taken for one.
        negative_rate: the share of the negative rows to train on. The probabilities stay calibrated.
        decimal: "point" or "comma", for numbers that come as text and leave it in doubt.
        date_order: "dmy", "mdy" or "ymd", for dates that leave it in doubt.
        encoding: that of text files, such as "cp1252" or "utf-16". By default UTF-8.
        skip_bad_rows: whether to pass over a row with a bad value. `predict_proba` gives it NaN.
        random_state: for the weights, the hashes and the shuffle. On a CPU, a number fixes the model.
        device: "cpu", "cuda" or "cuda:N". By default a GPU, if there is one.
        log_dir: a folder in which to write each evaluation for TensorBoard.
        verbose: whether to show a progress bar in a terminal or a notebook. Details go to `logging`.

    Attributes:
        classes_: sorted, as are the columns of `predict_proba`. With several targets, a list of such.
        columns_: how each column is read, such as "number", "id" or "dropped".
        history_: a dict for each evaluation of the model that the last `fit` or `partial_fit` kept.
        validation_: the best weights' metrics on the validation rows, before those were learned.
        feature_importances_: each column's share of the rise in validation loss when it is shuffled.
        feature_names_in_: the columns' names, if they had any.
        n_features_in_: their count.

    Examples:
        >>> rows = {"city": ["Oslo", "Rome"] * 200, "price": [2.5, 4.0, 1.0, 9.5] * 100, "sold": [0, 1] * 200}
        >>> model = hw.Classifier(budget="100kB", epochs=3).fit(rows, "sold")
        >>> model.predict({"city": ["Rome", "Oslo"], "price": [4.0, None]})
        array([1, 0])
        >>> model.evaluate(rows, "sold")["auc"]
        1.0
        >>> model.partial_fit(rows | {"shop": ["a", "b", "c", "d", "e"] * 80}, "sold").save("model")
        >>> hw.Classifier.load("model").columns_
        {'city': 'id', 'price': 'number', 'sold': 'label', 'shop': 'id'}
    """

    _task = "classify"

    classes: Sequence[Any] | None = None
    negative_rate: float | None = None

    def _with_targets(self, settings: dict[str, Any], parent: Model | None, **given: Any) -> dict[str, Any]:
        named = given.get("classes")
        named = self.classes if named is None and parent is None else named
        if parent is not None or named is not None:
            return settings | {"classes": named}
        names = [class_name(str(value)) for value in settings.get("classes", ())]
        refuse_amounts("y", names, may_fill_a_range=True, remedy="name them with classes")
        return settings

    def _adopt(self, model: Model, history: list[EvalResult]) -> Self:
        values = model.record.get("class_values") or [
            _values_of(head.class_names) for head in model.schema.heads
        ]
        classes, self._orders = zip(*(np.unique(each, return_index=True) for each in values), strict=True)
        self.classes_: Any = list(classes) if model.schema.other_targets else classes[0]
        return super()._adopt(model, history)

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        classes: Any = None,
        sample_weight: Any = None,
        eval_set: Any = None,
        callbacks: Callbacks = None,
    ) -> Self:
        """Train further on new rows, as `--init-from` does. An estimator that is not fitted starts anew.

        The model keeps its sizes and classes, and grows for new ids. A column that it has not met is added,
        unless `drop` names it. Rows without that column can still be predicted, as if it were blank.

        Args:
            X: as for `fit`.
            y: as for `fit`.
            classes: all that will ever come, if the first rows lack some.
            sample_weight: as for `fit`.
            eval_set: as for `fit`.
            callbacks: as for `fit`.

        Returns:
            The estimator.

        Raises:
            ValueError: as `fit` does, or for a new class or other sizes. The model then stays as it was.
        """
        return self._fit(
            X, y, sample_weight, eval_set, callbacks, getattr(self, "model_", None), classes=classes
        )

    def _chances(self, X: Any) -> list[np.ndarray]:
        """Return [rows, classes] for each target."""
        predictions = self._predictions(X)
        widths = self.model_.schema.output_counts
        parts = np.split(predictions.reshape(len(predictions), sum(widths)), np.cumsum(widths)[:-1], 1)
        pairs = zip(parts, self._orders, strict=True)
        return [(np.hstack([1 - part, part]) if len(order) == 2 else part)[:, order] for part, order in pairs]

    def predict_proba(self, X: Any) -> Any:
        """Compute each class's probability.

        Args:
            X: as for `fit`. Columns are matched by name, and others are ignored.

        Returns:
            Float64 [rows, classes], in the order of `classes_`. With several targets, a list of such.

        Raises:
            ValueError: a column is missing, or a value is bad.
        """
        chances = self._chances(X)
        return chances if len(chances) > 1 else chances[0]

    def predict(self, X: Any) -> np.ndarray:
        """Find each row's likeliest class.

        Args:
            X: as for `predict_proba`.

        Returns:
            [rows] of `classes_`, or [rows, targets].

        Raises:
            ValueError: a column is missing, or a value is bad.
        """
        chances = self._chances(X)
        for row in np.flatnonzero(np.isnan(chances[0][:, 0])):
            raise InputError(f"row {row} is bad, so it has no class. predict_proba gives such rows NaN")
        if len(chances) == 1:
            return self.classes_[chances[0].argmax(1)]
        columns = [classes[each.argmax(1)] for classes, each in zip(self.classes_, chances, strict=True)]
        are_alike = len({column.dtype.kind for column in columns}) == 1
        return np.stack([column if are_alike else column.astype(object) for column in columns], 1)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Measure the accuracy.

        Args:
            X: as for `fit`.
            y: as for `evaluate`.
            sample_weight: as for `fit`. If `y` names a column, as for `evaluate`.

        Returns:
            The weighted share of the rows whose likeliest class is their label, averaged over targets.
        """
        if self._scores_by_evaluating(y, sample_weight):
            return self._mean_over_targets("accuracy", X, y, sample_weight)
        predicted = self._orders[0][np.searchsorted(self.classes_, self.predict(X))]
        values, codes = np.unique(column_or_1d(y), return_inverse=True)
        numbers = np.array([class_number(str(value), self.model_.schema.classes) for value in values])
        check_consistent_length(predicted, codes)
        return float(np.average(numbers[codes] == predicted, weights=sample_weight))
