"""Trains `train`'s own model and the baselines on the same rows, at each budget and seed."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from hashweave.models.click import ClickModel
from hashweave.sizes import format_size
from hashweave.training import baselines, sweep_report
from hashweave.training.job import Run, default_model, fit_afresh
from hashweave.training.loop import Watcher
from hashweave.training.outputs import check_outputs, write_plot, write_table
from hashweave.training.source import Data, Source, cached
from hashweave.training.sweep_report import Result

_TABLE, _PLOT = "sweep.csv", "sweep.png"
_BASELINE_DIMS = (16, 4)  # at tight budgets, more and shorter rows do better


class _WithoutNotes:
    def __init__(self, watcher: Watcher) -> None:
        self.start_stage, self.advance = watcher.start_stage, watcher.advance

    def note(self, message: str) -> None:
        pass


def _methods(watcher: Watcher) -> dict[str, Callable[[Run, Data], ClickModel]]:
    kinds = {"hashing trick": baselines.hashing_trick, "frequency cut-off": baselines.frequency_cut_off}
    others = {
        f"{name}, dim {dim}": functools.partial(build, dim=dim)
        for name, build in kinds.items()
        for dim in _BASELINE_DIMS
    }
    return {"hashweave": functools.partial(default_model, watcher=watcher), **others}


def run_sweep(
    source: Source, runs: Sequence[Run], out: Path, overwrite: bool, watcher: Watcher
) -> list[Result]:
    check_outputs(out, (_TABLE, _PLOT), overwrite, source)
    quiet, results = _WithoutNotes(watcher), []
    with cached(source, watcher) as data:
        baselines.check_budget(
            min(run.budget for run in runs), max(_BASELINE_DIMS), len(data.schema.categorical)
        )
        out.mkdir(parents=True, exist_ok=True)
        for run in runs:
            for method, build in _methods(quiet).items():
                metrics = fit_afresh(model := build(run, data), run, data, quiet)[1].validation
                results.append(
                    Result(method, run.budget, run.seed, model.embedding_bytes, metrics.auc, metrics.logloss)
                )
                del model  # before the next is built
                watcher.note(f"{format_size(run.budget)}, seed {run.seed}, {method}: AUC {metrics.auc:.4f}")
                (out / _PLOT).unlink(missing_ok=True)
                write_table(
                    out / _TABLE, Result._fields, results
                )  # each time, so that an interruption loses little
    write_plot(out / _PLOT, functools.partial(sweep_report.draw, results), watcher)
    return results
