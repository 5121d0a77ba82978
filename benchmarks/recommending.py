"""The recommender beside `implicit`'s ALS, and the regressor beside CatBoost and a factorisation."""

import functools
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numba
import numpy as np
import pandas as pd
import scipy.sparse
import torch
from boosted_trees import rating_error
from codes import resident_bytes
from contenders import WrongResultError
from threadpoolctl import threadpool_limits

import hashweave as hw
from hashweave.sizes import format_size
from hashweave.tasks.ranking import top_k_sums

_Rows = Iterator[dict[str, str]]
_DIM = 64
_RUNS = {
    "Gowalla": ("gowalla", None, 20, ("18.1MB", "1.81MB", "603kB", "181kB")),
    "Beauty": ("beauty", "position", 10, ("310kB",)),
}
_ALS_GRID = {"alpha": (10, 30, 100), "regularization": (0.3, 10, 100)}
_FACTORISATION_GRID = ((8, 32), (40, 55, 75), (3, 10))  # dims, and the penalties of vectors and of biases


class _Als:
    """Users and items are numbered by the training's frame."""

    def __init__(self, log: pd.DataFrame, **settings: Any) -> None:
        from implicit.cpu.als import AlternatingLeastSquares

        rows, self.users = pd.factorize(log["user_id"])
        columns, self.items = pd.factorize(log["item_id"])
        self.matrix = scipy.sparse.csr_matrix((np.ones(len(log), np.float32), (rows, columns)))
        self.model = AlternatingLeastSquares(_DIM, num_threads=1, random_state=0, **settings)
        self.model.fit(self.matrix, show_progress=False)

    def top(self, k: int) -> np.ndarray:
        return self.model.recommend(np.arange(len(self.users)), self.matrix, k)[0]

    def evaluate(self, held_out: pd.DataFrame, k: int) -> dict[str, float]:
        users = self.users.get_indexer(held_out["user_id"])
        items = self.items.get_indexer(held_out["item_id"])
        width = len(self.items) + 1
        hits = np.isin(self.top(k) + width * np.arange(len(self.users))[:, None], width * users + items)
        relevant = np.bincount(users, minlength=len(hits))
        sums = top_k_sums(hits[relevant > 0], relevant[relevant > 0], [k])
        return {name: total / np.count_nonzero(relevant) for name, total in sums.items()}


def _tuned_als(log: pd.DataFrame, k: int, has_times: bool) -> dict[str, Any]:
    """Choose its settings on each user's last item, or on a random sixth of their items."""
    shuffled = log.sort_values("position") if has_times else log.sample(frac=1, random_state=0)
    from_end = shuffled.groupby("user_id").cumcount(ascending=False)
    is_held = from_end == 0 if has_times else from_end % 6 == 3
    grid = [dict(zip(_ALS_GRID, values, strict=True)) for values in itertools.product(*_ALS_GRID.values())]
    return max(
        grid, key=lambda each: _Als(shuffled[~is_held], **each).evaluate(shuffled[is_held], k)[f"recall@{k}"]
    )


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _median_seconds(work: Callable[[], Any]) -> str:
    return f"{statistics.median(_timed(work)[1] for _ in range(3)):.2f}"


def _one_data_set(data: Path, title: str) -> _Rows:
    name, time_column, k, budgets = _RUNS[title]
    log, test = (pd.read_csv(data / f"{name}_{part}.csv.gz") for part in ("train", "test"))

    def row(model: str, size: str, metrics: dict[str, Any], *times: str, prefix: str = "") -> dict[str, str]:
        scores = (f"{metrics[f'{prefix}{key}@{k}']:.4f}" for key in ("recall", "ndcg"))
        names = ["Data", "Model", "Vectors", "Recall", "NDCG", "Training, s", "Top 10 for all users, s"]
        return dict(zip(names, [f"{title}, k = {k}", model, size, *scores, *times], strict=False))

    for budget in budgets:
        model = hw.Recommender(time=time_column, budget=budget, device="cpu", verbose=False)
        seconds = _timed(functools.partial(model.fit, log))[1]
        metrics = model.evaluate(log, test, k)
        vectors, ids = (format_size(metrics[f"{part}_bytes"]) for part in ("embedding", "catalogue"))
        searching = _median_seconds(functools.partial(model.recommend, log))
        yield row(
            f"hashweave, budget {budget}",
            f"{vectors}, and {ids} of ids",
            metrics,
            f"{seconds:.0f}",
            searching,
        )
    settings = _tuned_als(log, k, time_column is not None)
    als, seconds = _timed(lambda: _Als(log, **settings))
    size = format_size(als.model.user_factors.nbytes + als.model.item_factors.nbytes)
    label = "ALS, alpha {alpha}, penalty {regularization}".format(**settings)
    yield row(label, size, als.evaluate(test, k), f"{seconds:.0f}", _median_seconds(lambda: als.top(10)))
    yield row("Popularity", "", metrics, prefix="popularity_")


def recommending(data: Path) -> _Rows:
    with threadpool_limits(1, "blas"):
        for title in _RUNS:
            yield from _one_data_set(data, title)


def _catalogue(items: int) -> dict[str, str]:
    """Each synthetic user has 8 items of one group of 20, and there are half as many users as items."""
    generator = np.random.default_rng(0)

    def log_of(users: int) -> dict[str, np.ndarray]:
        groups = 20 * (np.arange(users) % (items // 20))
        chosen = generator.random((users, 20)).argsort(1)[:, :8]
        return {"user_id": np.arange(users).repeat(8), "item_id": (groups[:, None] + chosen).ravel()}

    log = log_of(items // 2)
    histories = log_of(1000)
    hw.Recommender(epochs=1, device="cpu", verbose=False).fit(log_of(50)).recommend(histories)  # compiles
    before = resident_bytes("VmRSS")
    model = hw.Recommender(budget=16 * items, epochs=1, device="cpu", verbose=False)
    training = _timed(lambda: model.fit(log))[1]
    result, searching = _timed(lambda: model.recommend(histories))
    share = np.mean(result["item"] // 20 == result["user"] % (items // 20))
    if share < 0.05:
        raise WrongResultError(f"only {share:.1%} of the recommendations are of the user's group")
    return {
        "Items": f"{items:,}",
        "Interactions": f"{len(log['user_id']):,}",
        "Training, s": f"{training:.0f}",
        "Top 10 for 1,000 users, s": f"{searching:.2f}",
        "Of the user's group": f"{share:.0%}",
        "Peak RAM added, MB": f"{(resident_bytes('VmHWM') - before) / 1e6:,.0f}",
    }


def _on_one_thread(items: int) -> dict[str, str]:
    torch.set_num_threads(1)
    return _catalogue(items)


def catalogues(_: Path) -> _Rows:
    for items in (100_000, 1_000_000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield pool.submit(_on_one_thread, items).result()


@numba.njit
def _solve_side(rows: Any, others: np.ndarray, penalty: float, bias_penalty: float, out: np.ndarray) -> None:
    """One half of alternating least squares. Column 0 holds the biases."""
    starts, columns, ratings = rows
    for row in range(len(out)):
        inputs = others[columns[starts[row] : starts[row + 1]]]
        targets = ratings[starts[row] : starts[row + 1]] - inputs[:, 0]
        inputs[:, 0] = 1
        gram = inputs.T @ inputs + penalty * np.eye(out.shape[1])
        gram[0, 0] += bias_penalty - penalty
        out[row] = np.linalg.solve(gram, inputs.T @ targets)


def _factorisation(
    training: pd.DataFrame, test: pd.DataFrame, dim: int, *penalties: float
) -> tuple[float, int]:
    """Return a biased factorisation's RMSE and bytes. An unknown id reads a row of zeros."""
    rows, users = pd.factorize(training["user_id"])
    columns, games = pd.factorize(training["game_id"])
    mean = training["rating"].mean()
    order = [np.argsort(each, kind="stable") for each in (rows, columns)]
    ratings = training["rating"].to_numpy() - mean
    sides = [
        (np.append(0, np.bincount(own).cumsum()), other[by], ratings[by])
        for own, other, by in ((rows, columns, order[0]), (columns, rows, order[1]))
    ]
    left, right = (np.zeros((len(each) + 1, dim + 1)) for each in (users, games))
    right[:-1, 1:] = np.random.default_rng(0).normal(0, 0.1, (len(games), dim))
    for _ in range(10):
        _solve_side(sides[0], right, *penalties, left[:-1])
        _solve_side(sides[1], left, *penalties, right[:-1])
    first = left[users.get_indexer(test["user_id"])]
    second = right[games.get_indexer(test["game_id"])]
    predicted = mean + first[:, 0] + second[:, 0] + (first[:, 1:] * second[:, 1:]).sum(1)
    return float(np.sqrt(np.mean((predicted - test["rating"]) ** 2))), 4 * (left.size + right.size)


def ratings(data: Path) -> _Rows:
    paths = [data / f"bgg_{part}.csv.gz" for part in ("train", "test")]
    training, test = (pd.read_csv(path).drop(columns="label") for path in paths)

    def row(model: str, error: float, seconds: float, size: int) -> dict[str, str]:
        return {
            "Model": model,
            "Test RMSE": f"{error:.4f}",
            "Seconds": f"{seconds:.0f}",
            "Bytes": format_size(size),
        }

    model, seconds = _timed(lambda: hw.Regressor(device="cpu", verbose=False).fit(training, "rating"))
    metrics = model.evaluate(test)
    yield row("hashweave", metrics["rmse"], seconds, metrics["model_bytes"])
    cut = len(training) * 9 // 10
    grid = itertools.product(*_FACTORISATION_GRID)
    best = min(grid, key=lambda each: _factorisation(training[:cut], training[cut:], *each))
    (error, size), seconds = _timed(lambda: _factorisation(training, test, *best))
    yield row("Biased factorisation, dim {}, penalties {} and {}".format(*best), error, seconds, size)
    yield row("CatBoost", *rating_error(training, test))
