"""Trains `train`'s own model and the baselines on the same rows, at each budget and seed."""

import dataclasses
import functools
import itertools
import logging
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hashweave.config import Config, configure
from hashweave.data.splits import DatasetStats, DataSplits
from hashweave.errors import InputError
from hashweave.io.files import check_outputs, write_plot, write_table
from hashweave.models.base import Model
from hashweave.sizes import format_size
from hashweave.terminal import aligned
from hashweave.training import baselines
from hashweave.training.callbacks import EarlyStopping
from hashweave.training.fit import fit_splits
from hashweave.training.job import Job, open_datasets, read_splits, train_config_for
from hashweave.training.trainer import Trainer

logger = logging.getLogger(__name__)

_TABLE = "sweep.csv"
_PLOT = "sweep.png"
_LINES = {"32 bits": ".:", "8 bits": ".--", "4 bits": ".-."}


class Result(NamedTuple):
    method: str
    budget: int
    seed: int
    embedding_bytes: int
    auc: float
    logloss: float


def _aucs(results: list[Result]) -> dict[str, dict[int, list[float]]]:
    """Group them by method, and then by budget."""
    aucs: dict[str, dict[int, list[float]]] = {}
    for result in results:
        aucs.setdefault(result.method, {}).setdefault(result.budget, []).append(result.auc)
    return aucs


def _cell(aucs: list[float]) -> str:
    return f"{statistics.mean(aucs):.4f}" + (f" ({statistics.stdev(aucs):.4f})" if len(aucs) > 1 else "")


def as_table(results: list[Result]) -> str:
    aucs = _aucs(results)
    seeds = len({result.seed for result in results})
    table = [["", *map(format_size, aucs[results[0].method])]]
    table += [[method, *map(_cell, by_budget.values())] for method, by_budget in aucs.items()]
    title = "Validation AUC" + f": the mean of {seeds} seeds, and their standard deviation" * (seeds > 1)
    return "\n".join([title, *aligned(table)])


def draw(results: list[Result], figure: Any) -> None:
    axes = figure.subplots()
    aucs = _aucs(results)
    kinds = list(dict.fromkeys(method.rsplit(", ", 1)[0] for method in aucs))
    for method, by_budget in aucs.items():
        kind, *bits = method.rsplit(", ", 1)
        colour = f"C{kinds.index(kind)}"
        means, lows, highs = (list(map(how, by_budget.values())) for how in (statistics.mean, min, max))
        axes.plot(list(by_budget), means, _LINES[bits[0]] if bits else "o-", label=method, color=colour)
        axes.vlines(list(by_budget), lows, highs, colour)
    budgets = sorted({result.budget for result in results})
    axes.set(xscale="log", xlabel="budget for the embeddings", ylabel="validation AUC, with the seeds' range")
    axes.set_xticks(budgets, list(map(format_size, budgets)))
    axes.minorticks_off()
    axes.legend(fontsize="x-small")


def _validated(job: Job, data: DataSplits, build: Callable[[Config, DatasetStats], Model] | None) -> Model:
    """Train a baseline, or else `train`'s own model. Neither learns the held-out rows."""
    if build is None:
        return fit_splits(job, data, learns_held_out=False).model
    model = build(job.config, data.stats(job.device)).to(job.device)
    trainer = Trainer(model, data, train_config_for(job.config, data), [EarlyStopping(), *job.callbacks])
    with job.running():
        trainer.fit()
    model.record["validation"] = trainer.measure()
    return model


def run_sweep(job: Job, budgets: Sequence[int], seeds: int, out: Path, overwrite: bool) -> list[Result]:
    dataset, valid, schema = open_datasets(job)
    check_outputs(out, (_TABLE, _PLOT), overwrite, dataset.paths + (valid.paths if valid else []))
    if not schema.id_tables and not schema.sparse:
        raise InputError("the input has no column of ids, so the budget makes no difference")
    builders = baselines.for_model(job.config, schema, min(budgets))
    results = []
    with read_splits(job, dataset, valid, schema) as data:
        if data.schema.class_count > 2:
            raise InputError(f"sweep compares AUC, which needs two classes, not {data.schema.class_count}")
        out.mkdir(parents=True, exist_ok=True)
        for seed, budget, method in itertools.product(range(seeds), budgets, ["hashweave", *builders]):
            config = configure(job.config.given() | {"budget": budget, "seed": seed})
            model = _validated(dataclasses.replace(job, config=config), data, builders.get(method))
            metrics = model.record["validation"]
            auc = metrics["auc"]
            results.append(Result(method, budget, seed, model.embedding_bytes, auc, metrics["logloss"]))
            del model  # before the next is built
            logger.info(f"{format_size(budget)}, seed {seed}, {method}: AUC {auc:.4f}")
            # After each run, so that an interruption loses little.
            (out / _PLOT).unlink(missing_ok=True)
            write_table(out / _TABLE, [result._asdict() for result in results])
    write_plot(out / _PLOT, functools.partial(draw, results))
    return results
