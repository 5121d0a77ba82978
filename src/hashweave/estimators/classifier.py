"""`hashweave train`, as a scikit-learn classifier."""

import collections
import contextlib
import copy
import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from rich.console import Console
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted

from hashweave.config import Config, configure
from hashweave.data.dataset import Dataset, Source
from hashweave.data.names import some
from hashweave.data.sources.memory import MemoryTable
from hashweave.data.values.labels import class_number
from hashweave.errors import InputError
from hashweave.estimators import inputs
from hashweave.estimators.importance import MAX_COLUMNS, PermutationImportance
from hashweave.forks import limit_threads_if_forked
from hashweave.io import learning_curve, model_folder
from hashweave.io.files import check_outputs, locked
from hashweave.io.model_folder import CHECKPOINT, DESCRIPTION
from hashweave.models import settings_of
from hashweave.models.base import Model
from hashweave.paths import as_path
from hashweave.resources import resolve_device
from hashweave.serving.predictor import Predictor
from hashweave.training.callbacks import Callback, EvalResult, TensorBoard
from hashweave.training.fit import fit
from hashweave.training.job import Job
from hashweave.training.progress import progress_bar

logger = logging.getLogger(__name__)

_Names = str | Sequence[str | int] | None
_Callbacks = Iterable[Callback | Callable[[EvalResult], object]] | None
_SIZES = ("dim", "top", "bottom", "cross_layers", "cross_rank")
_READING = ("multi", "decimal", "date_order", "encoding", "skip_bad_rows")  # which apply to predicting too


class _Function(Callback):
    def __init__(self, function: Callable[[EvalResult], object]) -> None:
        self._function = function

    def on_evaluation(self, trainer: Any, result: EvalResult) -> None:
        answer = self._function(result)
        trainer.should_stop |= answer is True or answer is np.True_  # and not the count that a write returns


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class Classifier(ClassifierMixin, BaseEstimator):
    """Predicts one of two or more classes from raw columns, with embeddings that fit a budget.

    The keywords are the flags of `hashweave train`, which gives the same model from the same rows and seed.
    None stands for a value that follows from the data and the model.

    Args:
        budget: bytes for all embeddings, as a count or as text such as "16MB". By default 64 MB.
        model: "dcn", "dlrm" or "linear". By default "dcn", and "linear" for sparse rows.
        dim: the length of an id's vector, by default 16.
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
        drop: columns to leave out.
        classes: all classes, where `y` is a column's name and some are too rare to be taken for one.
        decimal: "point" or "comma", for numbers that come as text and leave it in doubt.
        date_order: "dmy", "mdy" or "ymd", for dates that leave it in doubt.
        encoding: that of text files, such as "cp1252" or "utf-16". By default UTF-8.
        skip_bad_rows: whether to pass over a row with a bad value. `predict_proba` gives it NaN.
        random_state: for the weights, the hashes and the shuffle. On a CPU, a number fixes the model.
        device: "cpu", "cuda" or "cuda:N". By default a GPU, if there is one.
        log_dir: a folder in which to write each evaluation for TensorBoard.
        verbose: whether to show a progress bar in a terminal or a notebook. Details go to `logging`.

    Attributes:
        classes_: sorted, as are the columns of `predict_proba`.
        columns_: how each column is read, such as "number", "id" or "dropped".
        history_: a dict for each evaluation of the model that the last `fit` or `partial_fit` kept.
        validation_: the best weights' metrics on the validation rows, before those were learned.
        feature_importances_: each column's share of the rise in validation loss when it is shuffled.
        feature_names_in_: the columns' names, if they had any.
        n_features_in_: their count.

    Example:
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

    budget: int | str | None = None
    model: str | None = None
    dim: int | None = None
    top: Sequence[int] | None = None
    bottom: Sequence[int] | None = None
    cross_layers: int | None = None
    cross_rank: int | None = None
    epochs: int = 20
    patience: int = 4
    single_model: bool = False
    batch_size: int | None = None
    learning_rate: float | None = None
    embedding_learning_rate: float | None = None
    l2: float | None = None
    numeric: _Names = None
    categorical: _Names = None
    multi: Mapping[str, str] | _Names = None
    drop: _Names = None
    classes: Sequence[Any] | None = None
    decimal: str | None = None
    date_order: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    random_state: int | np.random.RandomState | None = 0
    device: torch.device | str | None = None
    log_dir: str | os.PathLike[str] | None = None
    verbose: bool = True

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
            expected = f"Classifier is expecting {width} features as input"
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
            raise InputError("Classifier requires y to be passed, but the target y is None")
        if trained is None:
            return inputs.as_source(self._named(X, None, None), y, weights, {})
        return inputs.as_source(self._as_fitted(X), y, weights, vars(trained.schema))

    def _config(self, settings: dict[str, Any], kinds: Mapping[str, str]) -> Config:
        """`kinds` has a setting for each column whose type tells what it is. The user's come first."""
        is_number = isinstance(self.random_state, int | np.integer)
        seed = self.random_state if is_number else check_random_state(self.random_state).randint(2**31)
        settings = self.get_params() | settings | {"seed": seed}
        data = configure(settings).data
        named = {*data.numeric, *data.categorical, *data.drop, data.label_name, data.weight}
        for key in set(kinds.values()):
            typed = (name for name in kinds if kinds[name] == key and name not in named)
            settings[key] = [*getattr(data, key), *typed]
        return configure(settings)

    def _validation_source(self, eval_set: Any, X: Any, source: Any, names: dict[str, Any]) -> Source:
        """`X` and its `source` are the training's, and `names` has its label and weight."""
        if isinstance(eval_set, list) and not inputs.as_paths(eval_set) and inputs.is_matrix(eval_set):
            if len(eval_set) > 1:
                raise InputError("eval_set must be one tuple (X, y)")
            eval_set = eval_set[0]  # as LightGBM takes it
        rows, y, weights = (*eval_set, None)[:3] if isinstance(eval_set, tuple) else (eval_set, None, None)
        if isinstance(source, MemoryTable):
            columns = [name for name in source.columns if name not in names.values() and not source.is_sparse]
            rows = self._named(rows, columns, len(columns) or X.shape[1])
        y = y if y is None or isinstance(y, str) else np.asarray(y)  # whatever its name
        valid, found = inputs.as_source(rows, y, weights, names)
        for key in found.keys() & names.keys():
            if found[key] not in (None, names[key]):
                raise InputError(f"eval_set can have the {key}s {found[key]!r} only if the training rows do")
        return valid

    def _fit(
        self, X: Any, y: Any, weights: Any, eval_set: Any, callbacks: _Callbacks, parent: Any, classes: Any
    ) -> Self:
        limit_threads_if_forked()
        source, settings = self._source(X, y, weights, parent)
        if parent is not None or classes is not None:
            settings["classes"] = classes
        kinds = inputs.typed_columns(X)
        if parent is not None:
            parent = copy.deepcopy(parent).cpu()  # so that a failure loses nothing
            parent.schema = inputs.retargeted(parent.schema, source, settings)
            new = kinds.keys() - self.columns_.keys() if hasattr(X, "columns") else ()
            kinds = {name: kind for name, kind in kinds.items() if name in new}
        config = self._config(settings, kinds)
        target = config.data if parent is None else parent.schema
        names = {"label": target.label or config.data.label_name, "weight": target.weight}
        valid = None if eval_set is None else self._validation_source(eval_set, X, source, names)
        with progress_bar(Console(stderr=True), visible=self.verbose) as bar, contextlib.ExitStack() as stack:
            listeners = [bar, PermutationImportance()]
            listeners += [each if isinstance(each, Callback) else _Function(each) for each in callbacks or ()]
            if self.log_dir is not None:
                listeners.append(stack.enter_context(contextlib.closing(TensorBoard(self.log_dir))))
            job = Job(source, valid, config, resolve_device(self.device), listeners)
            if parent is not None:
                job.start_from(parent)
            model, history, _ = fit(job)
        if parent is None and isinstance(source, MemoryTable):
            model.record["class_values"] = inputs.class_values(source, model.schema, settings.get("classes"))
        unique = [name for name, reason in model.schema.reasons.items() if reason.startswith("unique")]
        if unique and parent is None:
            logger.warning(f"left out {some(unique)}, as unique to each row. numeric= would keep a quantity")
        if scipy.sparse.issparse(X):
            model.record["n_features"] = X.shape[1]
        return self._adopt(model, history)

    def _adopt(self, model: Model, history: list[EvalResult]) -> Self:
        names = model.schema.class_names
        numbers = [int(name) for name in names if name.removeprefix("-").isdecimal()]
        values = model.record.get("class_values") or (numbers if len(numbers) == len(names) else names)
        self.model_ = model.eval()
        self.history_ = history
        self.classes_, self._order = np.unique(values, return_index=True)
        self.columns_ = model.schema.roles
        self.validation_ = model.record.get("validation")
        columns = inputs.input_columns(model.schema)
        for name in vars(self).keys() & {"feature_names_in_", "n_features_in_"}:
            delattr(self, name)
        if not model.schema.sparse or model.record.get("n_features"):
            self.n_features_in_ = model.record.get("n_features") or len(columns)
        if not model.schema.sparse and columns != list(map(str, range(len(columns)))):
            self.feature_names_in_ = np.array(columns, object)
        return self

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        eval_set: Any = None,
        callbacks: _Callbacks = None,
    ) -> Self:
        """Train a new model, until its loss on the validation rows stops falling.

        Args:
            X: a pandas or Polars frame, an Arrow table, a dict of columns, a list of dicts, a NumPy or SciPy
                matrix, or the paths or URLs of files.
            y: the labels, or the name of their column in `X`. By default the column `label`.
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
        return self._fit(X, y, sample_weight, eval_set, callbacks, None, self.classes)

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        classes: Any = None,
        sample_weight: Any = None,
        eval_set: Any = None,
        callbacks: _Callbacks = None,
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
        parent = getattr(self, "model_", None)
        classes = self.classes if classes is None and parent is None else classes
        return self._fit(X, y, sample_weight, eval_set, callbacks, parent, classes)

    def _dataset(self, source: Source) -> Dataset:
        config = configure({name: getattr(self, name) for name in _READING})
        return Dataset(source, config.data, self.model_.schema)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Compute each class's probability.

        Args:
            X: as for `fit`. Columns are matched by name, and others are ignored.

        Returns:
            Float64 [rows, classes], in the order of `classes_`.

        Raises:
            ValueError: a column is missing, or a value is bad.
        """
        rows = self._as_fitted(X)
        predictor = Predictor(self.model_)
        if inputs.as_paths(X) or self.skip_bad_rows:
            gaps = collections.deque[int]()
            dataset = self._dataset(inputs.as_source(rows, None, None, {})[0])
            stream = predictor.read(dataset, labelled=False, gaps=gaps)
            chances = np.insert(predictor.join(predictor.predict_batches(stream)), list(gaps), np.nan, 0)
        else:
            chances = predictor.predict(rows, decimal=self.decimal, date_order=self.date_order)  # type: ignore[arg-type]
        return (np.stack([1 - chances, chances], 1) if chances.ndim == 1 else chances)[:, self._order]

    def predict(self, X: Any) -> np.ndarray:
        """Find each row's likeliest class.

        Args:
            X: as for `predict_proba`.

        Returns:
            [rows] of `classes_`.

        Raises:
            ValueError: a column is missing, or a value is bad.
        """
        chances = self.predict_proba(X)
        for row in np.flatnonzero(np.isnan(chances[:, 0])):
            raise InputError(f"row {row} is bad, so it has no class. predict_proba gives such rows NaN")
        return self.classes_[chances.argmax(1)]

    def evaluate(self, X: Any, y: Any = None, sample_weight: Any = None) -> dict[str, Any]:
        """Measure the model on labelled rows, as `hashweave evaluate` does.

        Args:
            X: as for `fit`.
            y: as for `fit`. By default the column that the model was trained on.
            sample_weight: as for `fit`. By default the column that it was trained with, if `X` has that.

        Returns:
            `rows`, `auc` (None for more than two classes), `logloss`, `accuracy`, `calibration`,
            `embedding_bytes` and `model_bytes`.

        Raises:
            ValueError: a value is bad, a label is no class of the model's, or one of two classes is absent.
        """
        check_is_fitted(self)
        source, settings = self._source(X, y, sample_weight, self.model_)
        schema = inputs.retargeted(self.model_.schema, source, settings)
        predictor = Predictor(self.model_)
        return predictor.evaluate(predictor.read(self._dataset(source), schema, labelled=True))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Measure the accuracy.

        Args:
            X: as for `fit`.
            y: as for `evaluate`.
            sample_weight: as for `fit`. If `y` names a column, as for `evaluate`.

        Returns:
            The weighted share of the rows whose likeliest class is their label.
        """
        if y is None or isinstance(y, str) or isinstance(sample_weight, str):
            return self.evaluate(X, y, sample_weight)["accuracy"]
        predicted = self._order[np.searchsorted(self.classes_, self.predict(X))]
        values, codes = np.unique(column_or_1d(y), return_inverse=True)
        numbers = np.array([class_number(str(value), self.model_.schema.classes) for value in values])
        check_consistent_length(predicted, codes)
        return float(np.average(numbers[codes] == predicted, weights=sample_weight))

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share of the rise in validation loss when it is shuffled, in the order of `X`."""
        check_is_fitted(self)
        rises = self.model_.record.get("importances")
        if rises is None:
            raise AttributeError(f"importances need an estimator's fit on up to {MAX_COLUMNS:,} columns")
        shares = np.array([rises.get(name, 0.0) for name in inputs.input_columns(self.model_.schema)]).clip(0)
        return shares / (shares.sum() or 1)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a model folder, which the command line and `hashweave.load` open too.

        Args:
            folder: a path or URL. A model that is there already is replaced, whole or not at all.

        Raises:
            ValueError: the folder cannot be written, or holds an unfinished training.
        """
        check_is_fitted(self)
        path = as_path(folder)
        with locked(path, ()):
            has_model = (path / DESCRIPTION).exists() and bool(
                model_folder.read_description(path)
            )  # or it raises
            if (path / CHECKPOINT).exists():
                raise InputError(f"{path} holds an unfinished training. Choose another folder")
            check_outputs(path, (learning_curve.TABLE, learning_curve.PLOT), has_model, ())
            model_folder.save_model(self.model_, path)
            learning_curve.write_history(path, self.model_, self.history_)

    @classmethod
    def load(cls, folder: str | os.PathLike[str], device: torch.device | str | None = None) -> Self:
        """Open a folder that `save` or `hashweave train` wrote.

        Args:
            folder: a path or URL.
            device: as the constructor's.

        Returns:
            A fitted estimator, with the settings that the model was trained with.

        Raises:
            ValueError: the folder holds no whole model of a known format.
        """
        model = model_folder.load_model(as_path(folder), resolve_device(device), for_training=True)
        settings = model.record.get("settings", {})
        if model.record.get("is_extended") or model.record.get("init_from"):  # with what it inherited
            settings = settings | settings_of(vars(model.architecture)) | {"budget": model.record["budget"]}
        estimator = cls(device=device, random_state=settings.get("seed", 0))
        names = settings.keys() & estimator.get_params().keys() - {"classes"}  # which are only text there
        estimator.set_params(**{name: settings[name] for name in names})
        return estimator._adopt(model, learning_curve.read_history(as_path(folder)))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the model as its folder would, so that it opens on any device."""
        state = dict(super().__getstate__())
        return state | {"model_": model_folder.serialize(self.model_)} if "model_" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "model_" in state:
            device = resolve_device(self.device if torch.cuda.is_available() else "cpu")
            self.model_ = model_folder.deserialize(*state["model_"]).to(device)
