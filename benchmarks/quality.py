"""Measures accuracy on public data, stores the results, and remakes the tables and plots in docs/."""

import argparse
import importlib
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent / "src"))  # measure this checkout

import plots
import report
import torch
from machine import describe_machine

import hashweave as hw
from hashweave.config import configure
from hashweave.sizes import parse_size
from hashweave.training.job import Job
from hashweave.training.sweep import run_sweep

CPU = torch.device("cpu")
SEEDS = range(5)
SWEEP_SEEDS = 3
BOOKS, CRITEO = "books_{}.csv.gz", "criteo_{}.tsv.gz"
# A name, the files, a budget, and whether to train the default model and the linear one.
CASES = (
    ("Book-Crossing", BOOKS, "1.69 MB", (None, "linear")),
    ("Book-Crossing", BOOKS, "169 kB", (None,)),
    ("Book-Crossing", BOOKS, "17 kB", (None,)),
    ("Criteo sample", CRITEO, "100 kB", (None, "linear")),
    ("Online Retail", "retail_{}.csv.gz", "64 MB", (None, "linear")),
    ("Avazu, on validation", "avazu.csv.gz", "64 MB", (None, "linear")),
    ("RCV1", "rcv1_{}.svm.gz", "64 MB", ("linear",)),
    ("20 Newsgroups, accuracy", "news20_{}.svm.gz", "64 MB", ("linear",)),
)
SWEEPS = (("Books", BOOKS, ("17 kB", "169 kB", "1.69 MB")), ("Criteo", CRITEO, ("10 kB", "100 kB")))


def _result(data: Path, files: str, model: hw.Classifier) -> float:
    training, test = (data / files.format(part) for part in ("train", "test"))
    model.fit(training, "click" if "avazu" in files else None)
    metrics = model.validation_ if test == training else model.evaluate(test)
    return metrics["auc"] or metrics["accuracy"]


def _cell(results: list[float]) -> str:
    return f"{statistics.mean(results):.4f} ({statistics.stdev(results):.4f})"


def accuracy(data: Path) -> Iterator[dict[str, str]]:
    for name, files, budget, networks in CASES:
        row = {"Data": name, "Budget": budget, "Default": "", "`--model linear`": ""}
        for network in networks:
            models = (
                hw.Classifier(budget=budget, model=network, random_state=seed, device="cpu") for seed in SEEDS
            )
            row["`--model linear`" if network else "Default"] = _cell(
                [_result(data, files, model) for model in models]
            )
        yield row


def sweeps(data: Path) -> Iterator[dict[str, str]]:
    aucs: dict[str, dict[str, list[float]]] = {}
    for name, files, budgets in SWEEPS:
        titles = {parse_size(budget): f"{name}, {budget}" for budget in budgets}
        job = Job([data / files.format("train")], None, configure({}), CPU)
        with tempfile.TemporaryDirectory() as out:
            for result in run_sweep(job, list(titles), SWEEP_SEEDS, Path(out), False):
                aucs.setdefault(result.method, {}).setdefault(titles[result.budget], []).append(result.auc)
    for method, columns in aucs.items():
        yield {"Method": method} | {title: _cell(own) for title, own in columns.items()}


SUITES = {
    "accuracy": accuracy,
    "sweep": sweeps,
    "production": lambda data: importlib.import_module("production").figures(data),  # needs onnxruntime
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the files that CASES names")
    parser.add_argument("--suite", choices=list(SUITES), action="append", help="by default, all")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for suite in arguments.suite or SUITES:
        report.replace_figures(suite, SUITES[suite](arguments.data), describe_machine("cpu"))
    report.remake_tables()
    plots.redraw()
