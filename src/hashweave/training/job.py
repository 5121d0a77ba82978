"""From files to a saved model. Only the first rank reads and writes model folders."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hashweave.data.schema import Schema
from hashweave.data.shares import AllRows
from hashweave.errors import InputError
from hashweave.ranks import ALONE, Ranks
from hashweave.serving.folder import CHECKPOINT, AnyModel, from_outline, outline_of, save_model
from hashweave.training import curves
from hashweave.training.caching import Data, cached
from hashweave.training.checkpoint import grouped
from hashweave.training.destination import claimed
from hashweave.training.loop import Outcome, Training
from hashweave.training.outputs import check_outputs
from hashweave.training.plan import (
    AnotherTraining,
    Held,
    Plan,
    Request,
    already_a_model,
    make_plan,
    network_for,
)
from hashweave.training.recipe import Recipe, Run, recipe_for
from hashweave.training.rehearsal import rehearsing
from hashweave.training.safeguard import Safeguard
from hashweave.training.source import Opened, Source, open_source
from hashweave.training.starting import continued, new_model
from hashweave.training.watcher import Watcher
from hashweave.version import __version__

_Trained = tuple[AnyModel, Outcome] | None


def _rebuilt(outline: dict[str, Any], state: dict[str, Tensor]) -> AnyModel:
    model = from_outline(outline)
    model.load_state_dict(state, assign=True)
    return model


def _first_model(run: Run, data: Data, earlier: AnyModel | None, watcher: Watcher) -> AnyModel:
    """The first rank builds it from the rows of all, so it is the one that a lone process would build."""
    ranks, rows = data.ranks, AllRows(data.training, data.ranks)
    if not ranks.is_first:
        rows.lend()
        return _rebuilt(ranks.value_of_the_first(), ranks.tensors_of_the_first({}))
    survey = data.survey(run.device, rows)
    model = new_model(run, survey, watcher) if earlier is None else continued(earlier, run, survey, watcher)
    rows.release()
    ranks.value_of_the_first(outline_of(model))
    ranks.tensors_of_the_first(model.state_dict())
    return model


def _setting(device: torch.device) -> dict[str, Any]:
    """What the last bits of a result depend on."""
    return {
        "device": str(device),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "hashweave": __version__,
    }


def _has_the_rows_of(record: dict[str, Any], data: Data, fingerprint: list[str]) -> bool:
    return (
        record["training"]["fingerprint"] == fingerprint and Schema.from_json(record["schema"]) == data.schema
    )


def _restored(checkpoint: dict[str, Any], held: Held, run: Run, data: Data, watcher: Watcher) -> Training:
    saved, tensors = checkpoint["training"], data.ranks.tensors_of_the_first(held.checkpoint or {})
    recipe = Recipe(
        **{own.name: saved[own.name] for own in dataclasses.fields(Recipe)} | {"epochs": run.epochs}
    )
    model = _rebuilt(checkpoint, grouped(tensors)["model"])
    training = Training(model.to(run.device).train(), data, recipe, watcher)
    training.restore(checkpoint["progress"], tensors)
    tensors.clear()  # which frees those that were copied
    watcher.note(f"resuming after step {training.step:,}")
    for name, value in _setting(run.device).items():
        if saved[name] != value:
            watcher.note(f"{name} was {saved[name]} and is now {value}, so the rounding may change")
    return training


def _doubts(outcome: Outcome, epochs: int) -> Iterator[str]:
    if outcome.best_epoch == 0:
        yield "no check beat the model that the training started from, so its weights are kept"
    if outcome.best_epoch == epochs:
        yield "validation was at its best at the last check, so more --epochs may gain"
    if outcome.validation.auc is not None and outcome.validation.auc <= 0.5:
        yield "warning: on the validation rows, the model ranks no better than chance"


def _save(
    training: Training, outcome: Outcome, record: dict[str, Any], data: Data, out: Path, watcher: Watcher
) -> None:
    """The checkpoint goes last, so that a run that dies here can still be resumed."""
    if data.ranks.is_first:
        try:
            save_model(
                training.model,
                out,
                record | {"best_epoch": outcome.best_epoch, "validation": outcome.validation._asdict()},
            )
        except OSError as error:
            raise InputError(
                f"cannot save the model in {out}: {error.strerror}. Mend that, and run again with --resume"
            ) from error
    points = curves.calibration_of(training.model, training.validation, data.ranks)
    if data.ranks.is_first:
        curves.write_curves(out, outcome, points, watcher)
        (out / CHECKPOINT).unlink(missing_ok=True)


def _is_done(finished: dict[str, Any], record: dict[str, Any], network: str, data: Data) -> bool:
    own = finished["training"]
    # Another count of ranks divides the rows in another way, so only the files can tell.
    keys = ("fingerprint",) if own["ranks"] == data.ranks.size else ("files", "rows")
    is_alike = (
        finished["architecture"]["network"] == network and Schema.from_json(finished["schema"]) == data.schema
    )
    return is_alike and all(own[key] == record[key] for key in keys)


def _has_the_sizes_of(finished: dict[str, Any], run: Run, inherits: bool, data: Data) -> bool:
    """Those that no flag gave too, which follow from the defaults and the rows."""
    own, architecture = finished["training"], finished["architecture"]
    if own["ranks"] == data.ranks.size and own["batch_size"] != recipe_for(run, data).batch_size:
        return False
    if inherits or run.network == "linear":
        return True
    return (architecture["dim"], architecture["sizes"]) == (
        run.shape.dim_and_chunk()[0],
        run.shape.sizes(run.network),
    )


def _run_of(plan: Plan, request: Request) -> Run:
    budget, network, epochs, seed = (plan.settings[name] for name in ("budget", "network", "epochs", "seed"))
    return Run(budget, network, epochs, seed, request.device, request.shape, request.batch_size)


def _carry_out(
    plan: Plan, held: Held, request: Request, opened: Opened, data: Data, out: Path, watcher: Watcher
) -> _Trained:
    settings, ranks, run = plan.settings, data.ranks, _run_of(plan, request)
    record = {name: settings[name] for name in ("budget", "init_from", "init_from_sha256")} | _setting(
        run.device
    )
    record |= {"ranks": ranks.size, "rows": data.rows, "skipped_rows": data.skipped}
    record |= {"files": opened.glimpse, "fingerprint": data.fingerprint}
    if plan.finished is not None and _is_done(plan.finished, record, run.network, data):
        inherits = settings["init_from"] is not None
        if not request.overwrite or _has_the_sizes_of(plan.finished, run, inherits, data):
            return None
    if plan.finished is not None and not request.overwrite:
        raise already_a_model(out, ", trained on other rows")
    if plan.checkpoint is None:
        model = _first_model(run, data, held.earlier, watcher)
        training = Training(model.to(run.device).train(), data, recipe_for(run, data), watcher)
        if settings["init_from"] is not None:
            training.protect_trained_weights()
        if ranks.is_first:
            (out / CHECKPOINT).unlink(missing_ok=True)  # of the run that --overwrite gives up
    elif _has_the_rows_of(plan.checkpoint, data, record["fingerprint"]):
        training = _restored(plan.checkpoint, held, run, data, watcher)
    else:
        raise AnotherTraining(f"the training in {out} was begun on other rows")
    record = dataclasses.asdict(training.recipe) | record
    outline = outline_of(training.model) | {"training": record, "replaces": plan.replaces}
    safeguard = Safeguard(training, out / CHECKPOINT, outline, request.checkpoint_every, ranks, watcher)
    with safeguard.catching_signals():
        outcome = training.run(safeguard.between_steps)
        for doubt in _doubts(outcome, run.epochs):
            watcher.note(doubt)
        _save(training, outcome, record, data, out, watcher)
    return training.model, outcome


def _shared_plan(request: Request, out: Path, ranks: Ranks, watcher: Watcher) -> tuple[Plan, Held]:
    plan, held, mismatch = None, Held(), None
    if ranks.is_first:
        try:
            plan, held = make_plan(request, out, ranks.size, watcher)
        except AnotherTraining as error:
            mismatch = str(error)
    fields, mismatch = ranks.value_of_the_first([plan, mismatch])
    if mismatch:
        raise AnotherTraining(mismatch)
    return Plan(*fields), held


def _attempt(source: Source, request: Request, out: Path, watcher: Watcher, ranks: Ranks) -> _Trained:
    plan, held = _shared_plan(request, out, ranks, watcher)
    opened = open_source(
        source, watcher, None if plan.schema is None else Schema.from_json(plan.schema), ranks
    )
    if ranks.is_first:
        is_ours = plan.checkpoint is not None or plan.finished is not None
        check_outputs(out, curves.NAMES, request.overwrite or is_ours, opened.paths)
    plan.settings["network"] = network = network_for(opened.schema, plan.settings["network"])
    request.shape.check(network, opened.schema)
    is_fresh = plan.schema is None  # or else a saved model or checkpoint has the classes and the shape
    with contextlib.ExitStack() as stack:
        with rehearsing(_run_of(plan, request), opened.schema, is_fresh and plan.finished is None):
            data = stack.enter_context(
                cached(opened, watcher, gather_classes=network == "linear" and is_fresh)
            )
        return _carry_out(plan, held, request, opened, data, out, watcher)


@contextlib.contextmanager
def _naming_a_full_gpu(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"{device} is out of memory. Lower --batch-size, --dim, --top or --budget"
        ) from error


def train(source: Source, request: Request, out: Path, watcher: Watcher, ranks: Ranks = ALONE) -> _Trained:
    """None if `--resume` finds that this very training has finished."""
    ranks.require_agreement(
        "flags", [request.given, request.checkpoint_every, request.resume, request.overwrite]
    )
    with claimed(out) if ranks.is_first else contextlib.nullcontext(), _naming_a_full_gpu(request.device):
        try:
            return _attempt(source, request, out, watcher, ranks)
        except AnotherTraining as error:
            if not request.overwrite:
                raise InputError(
                    f"{error}. Resume it as it was begun, or pass --overwrite to give it up"
                ) from None
            watcher.note(
                f"warning: {error}, so --overwrite gives it up, and this one starts at its beginning"
            )
        return _attempt(source, request._replace(resume=False), out, watcher, ranks)
