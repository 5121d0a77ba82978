"""CatBoost and LightGBM at their defaults, on one thread. They are told which columns are ids."""

import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from sklearn.metrics import roc_auc_score, root_mean_squared_error

_CRITEO_NUMBERS = [f"I{index}" for index in range(1, 14)]
_CRITEO_IDS = [f"C{index}" for index in range(1, 27)]
# Beside the columns of text.
_INTEGER_IDS = {"books": ["user_id"], "retail": ["customer"]}


class Measured(NamedTuple):
    score: float
    seconds: float  # from the file to the trained model
    model_bytes: int


def _read(path: Path) -> tuple[pd.DataFrame, pd.Series, list[str]]:
    """Return the features, the labels, and the columns of ids."""
    name = path.name.split("_")[0]
    if name == "criteo":
        names = ["label", *_CRITEO_NUMBERS, *_CRITEO_IDS]
        frame = pd.read_csv(path, sep="\t", names=names, dtype=dict.fromkeys(_CRITEO_IDS, str))
    else:
        frame = pd.read_csv(
            path, dtype=str if name == "amazon" else dict.fromkeys(_INTEGER_IDS.get(name, ()), str)
        )
    if "date" in frame:
        frame["date"] = (pd.to_datetime(frame["date"]) - pd.Timestamp(0)).dt.days
    labels = frame.pop("label").astype(int)
    ids = list(frame.select_dtypes(exclude="number"))
    frame[ids] = frame[ids].fillna("").astype("category")
    return frame, labels, ids


def _saved_bytes(model: Any) -> int:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model")
        getattr(model, "booster_", model).save_model(str(path))
        return path.stat().st_size


def measure(library: str, training: Path, test: Path) -> Measured:
    import catboost
    import lightgbm

    start = time.perf_counter()
    frame, labels, ids = _read(training)
    model: Any = lightgbm.LGBMClassifier(n_jobs=1, verbose=-1)
    if library == "CatBoost":
        model = catboost.CatBoostClassifier(
            cat_features=ids, thread_count=1, verbose=0, allow_writing_files=False
        )
    model.fit(frame, labels)
    seconds = time.perf_counter() - start
    frame, labels, _ = _read(test)
    return Measured(roc_auc_score(labels, model.predict_proba(frame)[:, 1]), seconds, _saved_bytes(model))


def rating_error(training: pd.DataFrame, test: pd.DataFrame) -> Measured:
    """Return CatBoost's RMSE on the column `rating`. All other columns are ids."""
    import catboost

    ids = list(training.columns.drop("rating"))
    model = catboost.CatBoostRegressor(cat_features=ids, thread_count=1, verbose=0, allow_writing_files=False)
    start = time.perf_counter()
    model.fit(training[ids], training["rating"])
    seconds = time.perf_counter() - start
    return Measured(
        root_mean_squared_error(test["rating"], model.predict(test[ids])), seconds, _saved_bytes(model)
    )
