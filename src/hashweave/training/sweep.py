"""Trains `train`'s own model and the baselines on the same rows, at each budget and seed."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from hashweave.data.schema import Schema
from hashweave.errors import InputError
from hashweave.serving.folder import AnyModel
from hashweave.sizes import format_size
from hashweave.training import baselines, sweep_report
from hashweave.training.caching import Survey, cached
from hashweave.training.loop import Training
from hashweave.training.outputs import check_outputs, write_plot, write_table
from hashweave.training.plan import network_for
from hashweave.training.recipe import Run, recipe_for
from hashweave.training.sizing import check_budget
from hashweave.training.source import Source, open_source
from hashweave.training.starting import new_model
from hashweave.training.sweep_report import Result
from hashweave.training.watcher import Watcher, WithoutNotes

_TABLE, _PLOT = "sweep.csv", "sweep.png"
_BASELINE_DIMS = (16, 4)  # at tight budgets, more and shorter rows do better


def _methods(network: str, watcher: Watcher) -> dict[str, Callable[[Run, Survey], AnyModel]]:
    kinds = {"hashing trick": baselines.hashing_trick, "frequency cut-off": baselines.frequency_cut_off}
    others = {
        f"{name}, dim {dim}": functools.partial(build, dim=dim)
        for name, build in kinds.items()
        for dim in _BASELINE_DIMS
        if network != "linear"
    }
    return {"hashweave": functools.partial(new_model, watcher=watcher), **others}


def _check(schema: Schema, network: str, budget: int) -> None:
    check_budget(budget)
    if not schema.id_tables and not schema.sparse:
        raise InputError("the input has no column of ids, so the budget makes no difference")
    if network != "linear":
        baselines.check_budget(budget, max(_BASELINE_DIMS), len(schema.id_tables))


def run_sweep(
    source: Source, runs: Sequence[Run], out: Path, overwrite: bool, watcher: Watcher
) -> list[Result]:
    """The runs share one network, which is blank for the files' default."""
    opened, quiet, results = open_source(source, watcher), WithoutNotes(watcher), []
    check_outputs(out, (_TABLE, _PLOT), overwrite, opened.paths)
    network = network_for(opened.schema, runs[0].network or None)
    runs = [dataclasses.replace(run, network=network) for run in runs]
    _check(opened.schema, network, min(run.budget for run in runs))
    with cached(opened, watcher, gather_classes=network == "linear") as data:
        if data.schema.class_count > 2:
            raise InputError(
                f"sweep compares AUC, which needs two classes, and not {data.schema.class_count}"
            )
        if network == "linear":
            watcher.note("the baselines are ways to embed, so a linear model has none")
        out.mkdir(parents=True, exist_ok=True)
        for run in runs:
            for method, build in _methods(network, quiet).items():
                model = build(run, data.survey(run.device)).to(run.device)
                metrics = Training(model, data, recipe_for(run, data), quiet).run().validation
                assert metrics.auc is not None
                results.append(
                    Result(method, run.budget, run.seed, model.embedding_bytes, metrics.auc, metrics.logloss)
                )
                del model  # before the next is built
                watcher.note(f"{format_size(run.budget)}, seed {run.seed}, {method}: AUC {metrics.auc:.4f}")
                # After each run, so that an interruption loses little.
                (out / _PLOT).unlink(missing_ok=True)
                write_table(out / _TABLE, Result._fields, results)
    write_plot(out / _PLOT, functools.partial(sweep_report.draw, results), watcher)
    return results
