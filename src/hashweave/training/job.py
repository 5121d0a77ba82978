"""From files to a saved model. Only the first rank reads and writes model folders."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hashweave.data.schema import Schema
from hashweave.data.shares import AllRows, lend, release
from hashweave.errors import InputError
from hashweave.ranks import ALONE, Ranks
from hashweave.serving.folder import CHECKPOINT, AnyModel, from_outline, outline_of, save_model
from hashweave.serving.unknown_ids import UnknownIds
from hashweave.training import curves
from hashweave.training.caching import Data, Survey, cached
from hashweave.training.checkpoint import grouped, set_aside
from hashweave.training.destination import claimed
from hashweave.training.last_passes import LastPasses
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
from hashweave.training.starting import continued, new_model, with_the_held_out_ids
from hashweave.training.watcher import Watcher
from hashweave.version import __version__

_Trained = tuple[AnyModel, Outcome] | None
_ROWS_FOR_UNKNOWN_IDS = 20_000


class _Findings(NamedTuple):
    """What the validation rows told, before the model learned them."""

    outcome: Outcome
    calibration: list[list[float]]  # the plot's predictions, and its shares of hits
    unknown_ids: dict[str, float]


def _rebuilt(outline: dict[str, Any], state: dict[str, Tensor]) -> AnyModel:
    model = from_outline(outline)
    model.load_state_dict(state, assign=True)
    return model


def _built_by_the_first(build: Callable[[Survey], AnyModel], data: Data, device: torch.device) -> AnyModel:
    """The first rank builds it from the rows of all, so it is the one that a lone process would build."""
    ranks = data.ranks
    caches = (data.training, data.validation)
    sources = [AllRows(caches, index, ranks) for index in range(len(caches))]
    if not ranks.is_first:
        lend(caches, ranks)
        return _rebuilt(ranks.value_of_the_first(), ranks.tensors_of_the_first({})).to(device).train()
    model = build(data.survey(device, sources))
    release(ranks)
    if ranks.size > 1:
        ranks.value_of_the_first(outline_of(model))
        ranks.tensors_of_the_first({name: tensor.cpu() for name, tensor in model.state_dict().items()})
    return model.to(device).train()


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


def _recipe_of(record: dict[str, Any], epochs: int) -> Recipe:
    names = [field.name for field in dataclasses.fields(Recipe) if field.name in record]
    return Recipe(**{name: record[name] for name in names} | {"epochs": epochs})


def _findings_of(checkpoint: dict[str, Any] | None) -> _Findings | None:
    if checkpoint is None or "findings" not in checkpoint:
        return None
    outcome, *others = checkpoint["findings"]
    return _Findings(Outcome.from_json(outcome), *others)


def _restored(checkpoint: dict[str, Any], held: Held, run: Run, data: Data, watcher: Watcher) -> Training:
    saved = checkpoint["training"]
    tensors = data.ranks.tensors_of_the_first(held.checkpoint or {})
    recipe = _recipe_of(saved, run.epochs)
    model = _rebuilt(checkpoint, grouped(tensors)["model"]).to(run.device).train()
    findings = _findings_of(checkpoint)
    if findings is None:
        training = Training(model, data, recipe, watcher)
    elif run.epochs != saved["epochs"]:
        raise InputError(
            f"the training is past its epochs, and at its last passes. Pass --epochs {saved['epochs']}"
        )
    else:
        training = LastPasses(model, data, recipe, findings.outcome.best_epoch, watcher)
    training.restore(checkpoint["progress"], tensors)
    tensors.clear()  # which frees those that were copied
    watcher.note(f"resuming after step {training.step:,}{' on the held-out rows' * (findings is not None)}")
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


def _validate(training: Training, outcome: Outcome, data: Data) -> _Findings:
    unknown = UnknownIds(training.model)
    for rows in data.validation.in_order():
        unknown.add(rows, 1 + _ROWS_FOR_UNKNOWN_IDS * len(rows) // data.validation.count)
    points = curves.calibration_of(training.model, training.validation, data.ranks)
    return _Findings(outcome, [part.tolist() for part in points], unknown.shares(data.ranks))


def _save(model: AnyModel, findings: _Findings, record: dict[str, Any], out: Path, watcher: Watcher) -> None:
    """The checkpoint goes last, so that a run that dies here can still be resumed."""
    outcome = findings.outcome
    results = {"best_epoch": outcome.best_epoch, "validation": outcome.validation._asdict()}
    try:
        save_model(model, out, record | results | {"unknown_ids": findings.unknown_ids})
    except OSError as error:
        raise InputError(
            f"cannot save the model in {out}: {error.strerror}. Mend that, and run again with --resume"
        ) from error
    predicted, observed = map(np.array, findings.calibration)
    curves.write_curves(out, outcome, (predicted, observed), watcher)
    (out / CHECKPOINT).unlink(missing_ok=True)


def _is_done(finished: dict[str, Any], record: dict[str, Any], network: str, data: Data) -> bool:
    own = finished["training"]
    # Another count of ranks divides the rows in another way, and a record of version 3 has only those of its
    # own split. Then only the files can tell.
    key = "input_fingerprint" if own["ranks"] == data.ranks.size else "files"
    if key not in own:
        key = "fingerprint" if data.schema.weight is None else "files"
    is_alike = (
        finished["architecture"]["network"] == network and Schema.from_json(finished["schema"]) == data.schema
    )
    return is_alike and own[key] == record[key]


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
    return Run(
        budget,
        network,
        epochs,
        seed,
        request.device,
        request.shape,
        request.batch_size,
        plan.settings["init_from"] is not None,
    )


def _started(earlier: AnyModel | None, run: Run, data: Data, watcher: Watcher) -> Training:
    def build(survey: Survey) -> AnyModel:
        return (
            new_model(run, survey, watcher) if earlier is None else continued(earlier, run, survey, watcher)
        )

    return Training(_built_by_the_first(build, data, run.device), data, recipe_for(run, data), watcher)


def _last_passes(
    handed_over: list[Any], findings: _Findings, recipe: Recipe, run: Run, data: Data, watcher: Watcher
) -> LastPasses:
    """It empties `handed_over`, the model and its optimizer's state, so that what is replaced is freed."""
    model, optimizer_state = handed_over
    handed_over.clear()
    model = _built_by_the_first(
        functools.partial(with_the_held_out_ids, model, run, watcher=watcher), data, run.device
    )
    passes = LastPasses(model, data, recipe, findings.outcome.best_epoch, watcher)
    passes.take_over(optimizer_state)
    return passes


def _carry_out(
    plan: Plan, held: Held, request: Request, opened: Opened, data: Data, out: Path, watcher: Watcher
) -> _Trained:
    settings, ranks, run = plan.settings, data.ranks, _run_of(plan, request)
    record = {
        name: settings[name] for name in ("budget", "init_from", "init_from_sha256", "init_from_last_rows")
    }
    record |= _setting(run.device) | {"ranks": ranks.size, "rows": data.rows, "skipped_rows": data.skipped}
    record |= {"files": opened.glimpse, "fingerprint": data.fingerprint, "last_rows": data.last_rows}
    record["input_fingerprint"] = data.input_fingerprint
    if plan.finished is not None and _is_done(plan.finished, record, run.network, data):
        inherits = settings["init_from"] is not None
        if not request.overwrite or _has_the_sizes_of(plan.finished, run, inherits, data):
            return None
    if plan.finished is not None and not request.overwrite:
        raise already_a_model(out, ", trained on other rows")
    if plan.checkpoint is None:
        training = _started(held.earlier, run, data, watcher)
        if settings["init_from"] is not None:
            training.protect_trained_weights()
        if ranks.is_first and (out / CHECKPOINT).exists():
            if request.keeps_checkpoints:
                watcher.note(set_aside(out / CHECKPOINT))
            else:
                (out / CHECKPOINT).unlink()
    elif _has_the_rows_of(plan.checkpoint, data, record["fingerprint"]):
        training = _restored(plan.checkpoint, held, run, data, watcher)
    else:
        raise AnotherTraining(f"the training in {out} was begun on other rows")
    recipe = (
        training.recipe if plan.checkpoint is None else _recipe_of(plan.checkpoint["training"], run.epochs)
    )
    record = dataclasses.asdict(recipe) | record
    about = {
        "training": record,
        "replaces": plan.replaces,
        "inputs": opened.source.arguments,
        "as_released": opened.source.as_released,
    }
    safeguard = Safeguard(out / CHECKPOINT, request.checkpoint_every, ranks, watcher)
    findings = _findings_of(plan.checkpoint)
    with safeguard.catching_signals():
        if findings is None:
            findings = _validate(training, training.run(safeguard.guard(training, about)), data)
            for doubt in _doubts(findings.outcome, run.epochs):
                watcher.note(doubt)
            if data.is_split:
                handed_over = [training.model, training.optimizer_state()]
                del training  # with its copies of the memory, and its CUDA graph
                training = _last_passes(handed_over, findings, recipe, run, data, watcher)
        if isinstance(training, LastPasses):
            training.finish(safeguard.guard(training, about | {"findings": findings}))
        if ranks.is_first:
            _save(training.model, findings, record, out, watcher)
    return training.model, findings.outcome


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
    source = dataclasses.replace(source, learned_up_to=plan.settings["init_from_last_rows"])
    if plan.checkpoint is not None:
        source = dataclasses.replace(source, as_released=plan.checkpoint.get("as_released", True))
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
            watcher.note(f"{error}, so this one starts at its beginning")
        return _attempt(source, request._replace(resume=False, meets_another=True), out, watcher, ranks)
