"""Measures accuracy on public data, stores the results, and remakes the tables and plots in docs/."""

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parent.parent / "src"))  # measure this checkout

import dot_products
import plots
import recommending
import report
import torch
from boosted_trees import Measured, measure
from machine import describe_machine

import hashweave as hw
from hashweave.config import configure
from hashweave.sizes import format_size, parse_size
from hashweave.training.job import Job
from hashweave.training.sweep import run_sweep

CPU = torch.device("cpu")
SEEDS = range(3)
FILES = {
    "Amazon access": "amazon_{}.csv.gz",
    "Adult": "adult_{}.csv.gz",
    "Criteo sample": "criteo_{}.tsv.gz",
    "Online Retail": "retail_{}.csv.gz",
    "Book-Crossing": "books_{}.csv.gz",
    "BoardGameGeek": "bgg_{}.csv.gz",
    "RCV1": "rcv1_{}.svm.gz",
    "20 Newsgroups, accuracy": "news20_{}.svm.gz",
}
TABLES = ("Amazon access", "Adult", "Criteo sample", "Online Retail", "Book-Crossing")
SPARSE = ("RCV1", "20 Newsgroups, accuracy")
BUDGETS = {
    "Book-Crossing": ("169 kB", "17 kB"),
    "BoardGameGeek": ("285 kB", "28.5 kB"),
    "Criteo sample": ("100 kB",),
}
SWEEPS = (
    ("Books", FILES["Book-Crossing"], ("17 kB", "169 kB", "1.69 MB")),
    ("Criteo", FILES["Criteo sample"], ("10 kB", "100 kB")),
)


def _paths(data: Path, name: str) -> tuple[Path, Path]:
    return data / FILES[name].format("train"), data / FILES[name].format("test")


def _ours(data: Path, name: str, **settings: Any) -> list[Measured]:
    training, test = _paths(data, name)
    settings |= {"drop": "rating"} if name == "BoardGameGeek" else {}  # from which the label was made
    runs = []
    for seed in SEEDS:
        start = time.perf_counter()
        model = hw.Classifier(random_state=seed, device="cpu", verbose=False, **settings).fit(training)
        seconds = time.perf_counter() - start
        metrics = model.evaluate(test)
        runs.append(Measured(metrics["auc"] or metrics["accuracy"], seconds, metrics["model_bytes"]))
    return runs


def _cell(results: list[float]) -> str:
    return f"{statistics.mean(results):.4f} ({statistics.stdev(results):.4f})"


def _summary(runs: list[Measured]) -> str:
    """Return the mean score, and the medians of the rest, since a first run may compile."""
    scores, seconds, sizes = zip(*runs, strict=True)
    size = format_size(round(statistics.median(sizes)))
    return f"{statistics.mean(scores):.4f}, {statistics.median(seconds):.1f} s, {size}"


def accuracy(data: Path) -> Iterator[dict[str, str]]:
    for name in TABLES:
        runs = {
            "hashweave": _ours(data, name),
            "`--single-model`": _ours(data, name, single_model=True),
            "`--model linear`": _ours(data, name, model="linear"),
        }
        runs |= {rival: [measure(rival, *_paths(data, name))] for rival in ("CatBoost", "LightGBM")}
        yield {"Data": name} | {title: _summary(each) for title, each in runs.items()}
    for name in SPARSE:
        yield {"Data": name, "hashweave": _summary(_ours(data, name))}


def budgets(data: Path) -> Iterator[dict[str, str]]:
    for name, sizes in BUDGETS.items():
        for budget in sizes:
            yield {
                "Data": name,
                "Budget": budget,
                "hashweave": _summary(_ours(data, name, budget=budget)),
                "`--single-model`": _summary(_ours(data, name, budget=budget, single_model=True)),
            }


def sweeps(data: Path) -> Iterator[dict[str, str]]:
    aucs: dict[str, dict[str, list[float]]] = {}
    for name, files, sizes in SWEEPS:
        titles = {parse_size(budget): f"{name}, {budget}" for budget in sizes}
        job = Job([data / files.format("train")], None, configure({}), CPU)
        with tempfile.TemporaryDirectory() as out:
            for result in run_sweep(job, list(titles), len(SEEDS), Path(out), False):
                aucs.setdefault(result.method, {}).setdefault(titles[result.budget], []).append(result.auc)
    for method, columns in aucs.items():
        yield {"Method": method} | {title: _cell(own) for title, own in columns.items()}


SUITES = {
    "accuracy": accuracy,
    "budgets": budgets,
    "sweep": sweeps,
    "dot-products": dot_products.figures,
    "recommending": recommending.recommending,
    "catalogues": recommending.catalogues,
    "ratings": recommending.ratings,
    "production": lambda data: importlib.import_module("production").figures(data),  # needs onnxruntime
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the files that FILES names")
    parser.add_argument("--suite", choices=list(SUITES), action="append", help="by default, all")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for suite in arguments.suite or SUITES:
        report.replace_figures(suite, SUITES[suite](arguments.data), describe_machine("cpu"))
    report.remake_tables()
    plots.redraw()
