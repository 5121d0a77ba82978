"""What the estimators that predict a row's targets share: scikit-learn's inputs, fitting and evaluating."""

import collections
import copy
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.utils.validation import check_is_fitted

from hashweave.config import DEFAULT_LABEL, Config, configure
from hashweave.data.dataset import Dataset, Source, as_paths
from hashweave.data.names import some
from hashweave.data.rows import Rows
from hashweave.data.sources.memory import MemoryTable
from hashweave.errors import InputError
from hashweave.estimators import inputs
from hashweave.estimators.base import Callbacks, Estimator
from hashweave.models.base import Model
from hashweave.serving.predictor import Predictor
from hashweave.tasks.importance import permutation_importances
from hashweave.training.callbacks import Callback, EvalResult
from hashweave.training.trainer import Trainer

logger = logging.getLogger(__name__)

_Names = str | Sequence[str | int] | None
_SIZES = ("dim", "top", "bottom", "cross_layers", "cross_rank")
_MAX_COLUMNS = 1000  # for importances, as are the next two
_MAX_ROWS = 4096
_MAX_SCORED_ROWS = 2**16  # for all columns together


class _RecordImportances(Callback):
    def on_best_model(self, trainer: Trainer) -> None:
        model = trainer.model
        columns = len(model.schema.features)
        if not model.schema.sparse and columns <= _MAX_COLUMNS:
            validation = trainer.data.validation
            share = min(_MAX_ROWS, _MAX_SCORED_ROWS / columns) / validation.count
            model.record["importances"] = permutation_importances(
                model, Rows.sampled(validation.in_order(), share)
            )


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class TabularEstimator(Estimator):
    top: Sequence[int] | None = None
    bottom: Sequence[int] | None = None
    cross_layers: int | None = None
    cross_rank: int | None = None
    single_model: bool = False
    numeric: _Names = None
    categorical: _Names = None
    multi: Mapping[str, str] | _Names = None
    sequence: Mapping[str, str] | _Names = None
    candidate: _Names = None
    sequence_length: int | None = None
    drop: _Names = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        has_sizes = any(getattr(self, name) is not None for name in _SIZES)
        tags.input_tags.sparse = self.model in (None, "linear") and not has_sizes
        return tags

    def _named(self, X: Any, names: list[str] | None, width: int | None) -> Any:
        """Give a matrix of that width these names for its columns. With [] it is made sparse."""
        if not inputs.is_matrix(X):
            return X
        X = inputs.checked_matrix(X, has_ids=self.categorical is not None)
        if X.shape[1] != (width or X.shape[1]):
            expected = f"{type(self).__name__} is expecting {width} features as input"
            raise InputError(f"X has {X.shape[1]} features, but {expected}")
        is_sparse = scipy.sparse.issparse(X)
        if names == [] or (names is None and is_sparse):
            return scipy.sparse.csr_matrix(X)
        columns = (X.toarray() if is_sparse else X).T
        return dict(zip(names or map(str, range(X.shape[1])), columns, strict=True))

    def _as_fitted(self, X: Any) -> Any:
        check_is_fitted(self)
        schema = self.model_.schema
        names = [] if schema.sparse else inputs.input_columns(schema)
        return self._named(X, names, getattr(self, "n_features_in_", None))

    def _source(self, X: Any, y: Any, weights: Any, trained: Model | None) -> tuple[Source, dict[str, Any]]:
        if y is None and inputs.is_matrix(X):
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        if trained is None:
            return inputs.as_source(self._named(X, None, None), y, weights, self._task)
        return inputs.as_source(
            self._as_fitted(X), y, weights, self._task, trained.schema.targets, trained.schema.weight
        )

    def _config(self, settings: dict[str, Any], kinds: Mapping[str, str]) -> Config:
        """`kinds` has a setting for each column whose type tells what it is. The user's come first."""
        settings = self._settings() | settings
        data = configure(settings).data
        named = {*data.numeric, *data.categorical, *data.drop, *data.named_targets, data.weight}
        named |= set(data.candidate)
        for key in set(kinds.values()):
            typed = (name for name in kinds if kinds[name] == key and name not in named)
            settings[key] = [*getattr(data, key), *typed]
        return configure(settings)

    def _validation_source(
        self, eval_set: Any, X: Any, source: Any, targets: Sequence[str], weight: str | None
    ) -> Source:
        """`X` and its `source` are the training's, as are the names of the targets and the weight."""
        if isinstance(eval_set, list) and not as_paths(eval_set) and inputs.is_matrix(eval_set):
            if len(eval_set) > 1:
                raise InputError("eval_set must be one tuple (X, y)")
            eval_set = eval_set[0]  # as LightGBM takes it
        rows, y, weights = (*eval_set, None)[:3] if isinstance(eval_set, tuple) else (eval_set, None, None)
        if isinstance(source, MemoryTable):
            columns = [
                name for name in source.columns if name not in (*targets, weight) and not source.is_sparse
            ]
            rows = self._named(rows, columns, len(columns) or X.shape[1])
        y = np.asarray(y) if len(getattr(y, "shape", ())) == 1 else y  # whatever its name
        valid, found = inputs.as_source(rows, y, weights, self._task, targets, weight)
        for key, known in (("label", targets), ("weight", [weight])):
            for name in set(inputs.as_tuple(found.get(key))) - set(known):
                raise InputError(f"eval_set can have the {key}s {name!r} only if the training rows do")
        return valid

    def _fit(
        self, X: Any, y: Any, weights: Any, eval_set: Any, callbacks: Callbacks, parent: Any, **given: Any
    ) -> Self:
        source, settings = self._source(X, y, weights, parent)
        settings = self._with_targets(settings, parent, **given)
        kinds = inputs.typed_columns(X)
        if parent is not None:
            parent = copy.deepcopy(parent).cpu()
            parent.schema = inputs.retargeted(parent.schema, source, settings)
            new = kinds.keys() - self.columns_.keys() if hasattr(X, "columns") else ()
            kinds = {name: kind for name, kind in kinds.items() if name in new}
        config = self._config(settings, kinds)
        targets = (
            inputs.as_tuple(config.data.label or DEFAULT_LABEL) if parent is None else parent.schema.targets
        )
        weight = config.data.weight if parent is None else parent.schema.weight
        valid = None if eval_set is None else self._validation_source(eval_set, X, source, targets, weight)
        model, history, _ = self._train(
            source, valid, config, parent, [_RecordImportances(), *(callbacks or ())]
        )
        if parent is None and isinstance(source, MemoryTable) and not model.schema.loss:
            values = [
                inputs.class_values(source, head, settings.get("classes")) for head in model.schema.heads
            ]
            model.record["class_values"] = values
        unique = [name for name, reason in model.schema.reasons.items() if reason.startswith("unique")]
        if unique and parent is None:
            logger.warning(f"left out {some(unique)}, as unique to each row. numeric= would keep a quantity")
        if scipy.sparse.issparse(X):
            model.record["n_features"] = X.shape[1]
        return self._adopt(model, history)

    def _with_targets(self, settings: dict[str, Any], parent: Model | None, **given: Any) -> dict[str, Any]:
        """Return the settings that `y` has told, as a training is to take them."""
        return settings

    def _adopt(self, model: Model, history: list[EvalResult]) -> Self:
        self.columns_ = model.schema.roles
        columns = inputs.input_columns(model.schema)
        for name in vars(self).keys() & {"feature_names_in_", "n_features_in_"}:
            delattr(self, name)
        if not model.schema.sparse or model.record.get("n_features"):
            self.n_features_in_ = model.record.get("n_features") or len(columns)
        if not model.schema.sparse and columns != list(map(str, range(len(columns)))):
            self.feature_names_in_ = np.array(columns, object)
        self._predictor = Predictor(model)
        return super()._adopt(model, history)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_predictor"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "model_" in state:
            self._predictor = Predictor(self.model_)

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        eval_set: Any = None,
        callbacks: Callbacks = None,
    ) -> Self:
        """Train a new model, until its loss on the validation rows stops falling.

        Args:
            X: a pandas or Polars frame, an Arrow table, a dict of columns, a list of dicts, a NumPy or SciPy
                matrix, or the paths or URLs of files.
            y: the targets, or the name of their column in `X`. By default the column `label`. Several are a
                list of names, a frame or a matrix, in which a row may leave some blank.
            sample_weight: the rows' weights, or the name of their column.
            eval_set: validation rows, as `(X, y)`, `(X, y, sample_weight)` or an `X` with the label's column.
                They are never learned. By default a tenth of `X` is held out, and learned at the end.
            callbacks: instances of `Callback`, or functions that get each evaluation as a dict. One that
                returns True stops the training.

        Returns:
            The estimator.

        Raises:
            ValueError: a setting, a column or a value cannot be used. The message names it.
        """
        return self._fit(X, y, sample_weight, eval_set, callbacks, None)

    def _predictions(self, X: Any) -> np.ndarray:
        """Return them as the predictor does. A row that is skipped gets NaN."""
        rows = self._as_fitted(X)
        predictor = self._predictor
        if not (as_paths(X) or self.skip_bad_rows):
            return predictor.predict(rows, decimal=self.decimal, date_order=self.date_order)  # type: ignore[arg-type]
        rows, _ = predictor.broadcaster.as_rows(rows)
        gaps = collections.deque[int]()
        dataset = Dataset(
            inputs.as_source(rows, None, None, self._task)[0], self._reading(), self.model_.schema
        )
        stream = predictor.read(dataset, labelled=False, gaps=gaps)
        return np.insert(predictor.join(predictor.predict_batches(stream)), list(gaps), np.nan, 0)

    def evaluate(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, group: Any = None, importance: bool = False
    ) -> dict[str, Any]:
        """Measure the model on labelled rows, as `hashweave evaluate` does.

        Args:
            X: as for `fit`.
            y: as for `fit`. By default the columns that the model was trained on.
            sample_weight: as for `fit`. By default the column that it was trained with, if `X` has that.
            group: each row's group, or the name of their column, such as "user_id". Rows are then also ranked
                within their group.
            importance: whether to find by how much the loss rises when each column is shuffled.

        Returns:
            `rows`, `embedding_bytes` and `model_bytes`. For classes, `auc` (None for more than two),
            `logloss`, `accuracy` and `calibration`. For amounts, `rmse`, `mae`, `r2`, `loss` and
            `calibration`. On request, `gauc`, `ndcg` and `importance`. Each of several targets has its own,
            as in `click/auc`.

        Raises:
            ValueError: a value is bad, a label is no class of the model's, or one of two classes is absent.
        """
        check_is_fitted(self)
        source, settings = self._source(X, y, sample_weight, self.model_)
        schema = inputs.retargeted(self.model_.schema, source, settings)
        if group is not None and not isinstance(group, str):
            group = inputs.add_groups(source, group)
        dataset = Dataset(source, self._reading(), schema)
        rows = self._predictor.read(dataset, schema, labelled=True, group=group)
        return self._predictor.evaluate(rows, importance=importance)

    def _scores_by_evaluating(self, y: Any, sample_weight: Any) -> bool:
        """Plain values of one target are scored as scikit-learn would, without the training's weights."""
        check_is_fitted(self)
        has_names = y is None or isinstance(y, str) or isinstance(sample_weight, str)
        return has_names or self.skip_bad_rows or bool(self.model_.schema.other_targets)

    def _mean_over_targets(self, metric: str, X: Any, y: Any, sample_weight: Any) -> float:
        metrics = self.evaluate(X, y, sample_weight)
        values = [
            value for name, value in metrics.items() if name.split("/")[-1] == metric and value is not None
        ]
        return float(np.mean(values)) if values else np.nan

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share of the rise in validation loss when it is shuffled, in the order of `X`."""
        check_is_fitted(self)
        rises = self.model_.record.get("importances")
        if rises is None:
            raise AttributeError(f"importances need an estimator's fit on up to {_MAX_COLUMNS:,} columns")
        shares = np.array([rises.get(name, 0.0) for name in inputs.input_columns(self.model_.schema)]).clip(0)
        return shares / (shares.sum() or 1)
