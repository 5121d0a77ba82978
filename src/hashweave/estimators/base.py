"""What all estimators share: running a job, and saving, loading and pickling its model."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from rich.console import Console
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from hashweave.config import Config, DataConfig, configure
from hashweave.data.dataset import Source
from hashweave.errors import InputError, setting
from hashweave.forks import limit_threads_if_forked
from hashweave.io import learning_curve, model_folder
from hashweave.io.files import check_outputs, locked
from hashweave.io.model_folder import CHECKPOINT, DESCRIPTION
from hashweave.models import settings_of
from hashweave.models.base import Model
from hashweave.paths import as_path
from hashweave.resources import resolve_device
from hashweave.training.callbacks import Callback, EvalResult, TensorBoard
from hashweave.training.conclusion import TrainResult
from hashweave.training.fit import fit
from hashweave.training.job import Job
from hashweave.training.progress import progress_bar

Callbacks = Iterable[Callback | Callable[[EvalResult], object]] | None
# These apply to predicting too.
_READING = ("multi", "sequence", "decimal", "date_order", "encoding", "skip_bad_rows")


class _Function(Callback):
    def __init__(self, function: Callable[[EvalResult], object]) -> None:
        self._function = function

    def on_evaluation(self, trainer: Any, result: EvalResult) -> None:
        answer = self._function(result)
        trainer.should_stop |= answer is True or answer is np.True_  # and not the count that a write returns


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class Estimator(BaseEstimator):
    _task: ClassVar[str]

    budget: int | str | None = None
    model: str | None = None
    dim: int | None = None
    epochs: int = 20
    patience: int = 4
    batch_size: int | None = None
    learning_rate: float | None = None
    embedding_learning_rate: float | None = None
    l2: float | None = None
    time: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    random_state: int | np.random.RandomState | None = 0
    device: torch.device | str | None = None
    log_dir: str | os.PathLike[str] | None = None
    verbose: bool = True

    def _settings(self) -> dict[str, Any]:
        """Return the keywords, as the configs name them."""
        is_number = isinstance(self.random_state, int | np.integer)
        seed = self.random_state if is_number else check_random_state(self.random_state).randint(2**31)
        # To name the default task is to insist on it, whatever the labels look like.
        return self.get_params() | {
            "seed": seed,
            "task": None if self._task == DataConfig().task else self._task,
        }

    def _reading(self) -> DataConfig:
        return configure({name: getattr(self, name, None) for name in _READING}).data

    def _train(
        self,
        source: Source,
        valid: Source | None,
        config: Config,
        parent: Model | None,
        callbacks: Sequence[Any],
    ) -> TrainResult:
        """`parent` must be a copy, so that a failure loses nothing."""
        limit_threads_if_forked()
        with progress_bar(Console(stderr=True), visible=self.verbose) as bar, contextlib.ExitStack() as stack:
            listeners = [
                bar,
                *(each if isinstance(each, Callback) else _Function(each) for each in callbacks),
            ]
            if self.log_dir is not None:
                listeners.append(stack.enter_context(contextlib.closing(TensorBoard(self.log_dir))))
            job = Job(source, valid, config, resolve_device(self.device), listeners)
            if parent is not None:
                job.start_from(parent)
            return fit(job)

    def _adopt(self, model: Model, history: list[EvalResult]) -> Self:
        self.model_: Any = model.eval()
        self.history_ = history
        self.validation_ = model.record.get("validation")
        return self

    @classmethod
    def _kept_settings(cls, model: Model) -> dict[str, Any]:
        """Return the keywords that a loaded model has, though its last training was not given them."""
        return {}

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
            ValueError: the folder holds no whole model of a known format, or one of another task.
        """
        model = model_folder.load_model(as_path(folder), resolve_device(device))
        if model.schema.task != cls._task:
            raise InputError(f"{folder} holds a model for {setting('task', model.schema.task)}.load to open")
        settings = model.record.get("settings", {}) | cls._kept_settings(model)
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
