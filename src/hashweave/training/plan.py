"""Settles what a training is to do, from its flags and from what `--out` and `--init-from` hold."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hashweave.data.schema import Schema
from hashweave.errors import InputError
from hashweave.serving.folder import (
    CHECKPOINT,
    DESCRIPTION,
    AnyModel,
    load_model,
    outline_of,
    read_description,
)
from hashweave.sizes import format_size
from hashweave.training.checkpoint import read_checkpoint
from hashweave.training.shape import Shape
from hashweave.training.sizing import check_budget
from hashweave.training.watcher import Watcher

_DEFAULTS: dict[str, Any] = {
    "budget": 64_000_000,
    "epochs": 20,
    "seed": 0,
    "init_from": None,
    "init_from_sha256": None,
    "init_from_last_rows": None,
}
_FLAGS = {
    "budget": "--budget",
    "network": "--model",
    "epochs": "--epochs",
    "seed": "--seed",
    "init_from": "--init-from",
    "batch_size": "--batch-size",
    **{name: f"--{name}" for name in Shape._fields},
}


class Request(NamedTuple):
    """What is None follows from an earlier run or model, from the files, or from the defaults."""

    device: torch.device
    budget: int | None = None
    network: str | None = None
    epochs: int | None = None
    seed: int | None = None
    init_from: Path | None = None
    checkpoint_every: int | None = None
    resume: bool = False
    overwrite: bool = False
    batch_size: int | None = None
    shape: Shape = Shape()
    meets_another: bool = False  # whether it was to resume, and found another training's checkpoint

    @property
    def keeps_checkpoints(self) -> bool:
        """Only a plain --overwrite deletes one. A night's may hold a day that nothing else has learned."""
        return self.meets_another or self.init_from is not None

    @property
    def given(self) -> dict[str, Any]:
        values = self._asdict() | self.shape._asdict() | {"init_from": self.init_from and str(self.init_from)}
        return {name: values[name] for name in _FLAGS if values[name] is not None}


class AnotherTraining(InputError):
    """The checkpoint is not of the training that is asked for."""


class Plan(NamedTuple):
    """In JSON's types, for the other ranks."""

    settings: dict[str, Any]  # by the names in _FLAGS
    schema: dict[str, Any] | None = None  # unless it is to be inferred
    replaces: str | None = None  # the checksum of the model that was in the folder at the start
    checkpoint: dict[str, Any] | None = None
    finished: dict[str, Any] | None = None  # a model that may be this very run's, if it was killed at its end


class Held(NamedTuple):
    """By the first rank alone."""

    earlier: AnyModel | None = None
    checkpoint: dict[str, Tensor] | None = None


def network_for(schema: Schema, asked: str | None) -> str:
    if schema.sparse and asked not in (None, "linear"):
        raise InputError(f"--model {asked} needs named columns. libsvm files train --model linear")
    return asked or ("linear" if schema.sparse else "dcn")


def already_a_model(out: Path, difference: str = "") -> InputError:
    return InputError(f"{out} already holds a model{difference}. Choose another folder, or pass --overwrite")


def _settings_of(record: dict[str, Any]) -> dict[str, Any]:
    """Of a checkpoint or of a saved model."""
    architecture = record["architecture"]
    known = record["training"] | Shape.of(architecture)._asdict() | {"network": architecture["network"]}
    return {name: known.get(name) for name in (*_FLAGS, "init_from_sha256", "init_from_last_rows")}


def _as_typed(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _difference(given: dict[str, Any], record: dict[str, Any]) -> str | None:
    recorded = _settings_of(record)
    for name, flag in _FLAGS.items():
        value, own = recorded[name], given.get(name, recorded[name])
        if own != value and not (
            name == "init_from" and value and Path(own).resolve() == Path(value).resolve()
        ):
            return f"without {flag}" if value is None else f"with {flag} {_as_typed(value)}"
    return None


def _checksum_of_the_model(folder: Path) -> str | None:
    return read_description(folder).get("weights_sha256") if (folder / DESCRIPTION).exists() else None


def _inherited(given: dict[str, Any], folder: Path, earlier: AnyModel) -> dict[str, Any]:
    network, size = earlier.architecture.network, earlier.embedding_bytes
    if given.get("network", network) != network:
        raise InputError(f"--model {given['network']} cannot start from {folder}, which is a {network} model")
    for name, own in Shape.of(outline_of(earlier)["architecture"])._asdict().items():
        if own is not None and given.get(name, own) != own:
            raise InputError(f"the model in {folder} has --{name} {_as_typed(own)}, which cannot change")
    record = read_description(folder).get("training")
    recorded = record.get("budget") if isinstance(record, dict) else None
    budget = given.get("budget", max(recorded, size) if isinstance(recorded, int) else size)
    if budget < size:
        raise InputError(f"the model in {folder} cannot shrink: --budget must be {format_size(size)} or more")
    last_rows = record.get("last_rows") if isinstance(record, dict) else None
    return {"budget": budget, "network": network, "init_from_last_rows": last_rows}


def _plan_to_resume(request: Request, given: dict[str, Any], out: Path, rank_count: int) -> tuple[Plan, Held]:
    record, tensors = read_checkpoint(out / CHECKPOINT)
    # No rate depends on the count of epochs, so it may change.
    difference = _difference({name: value for name, value in given.items() if name != "epochs"}, record)
    if (count := len(record["progress"])) != rank_count:
        difference = f"on {count} {'rank' if count == 1 else 'ranks'}"
    if difference:
        raise AnotherTraining(f"the training in {out} was begun {difference}")
    if not request.overwrite and _checksum_of_the_model(out) not in (None, record.get("replaces")):
        made_from = (read_description(out).get("training") or {}).get("fingerprint")
        if made_from != record["training"]["fingerprint"]:  # or else it is this run's own
            raise already_a_model(out, ", which came after the checkpoint")
    settings = _settings_of(record) | {name: given[name] for name in given.keys() & {"epochs"}}
    return Plan(settings, record["schema"], record.get("replaces"), record), Held(checkpoint=tensors)


def _finished_with(settings: dict[str, Any], request: Request, out: Path) -> dict[str, Any] | None:
    """The model in `out`, if it is whole and had these settings. Its rows are compared later."""
    description = read_description(out)
    if "fingerprint" not in (description.get("training") or {}) or _difference(settings, description):
        return None
    if request.init_from is not None and request.init_from.resolve() != out.resolve():
        parent = _checksum_of_the_model(request.init_from)
        if parent not in (None, _settings_of(description)["init_from_sha256"]):
            return None
    try:
        load_model(out, torch.device("cpu"))
    except InputError:
        if not request.overwrite:
            raise
        return None
    return description


def make_plan(request: Request, out: Path, rank_count: int, watcher: Watcher) -> tuple[Plan, Held]:
    given = request.given
    if request.budget is not None:
        check_budget(request.budget)
    if (request.batch_size or 0) % rank_count:
        raise InputError(
            f"--batch-size {request.batch_size} cannot be divided evenly among {rank_count} ranks"
        )
    if (out / CHECKPOINT).exists() and request.resume:
        return _plan_to_resume(request, given, out, rank_count)
    if (out / CHECKPOINT).exists() and not request.overwrite:
        raise InputError(f"{out} holds an unfinished training. Pass --resume, or --overwrite to start anew")
    has_model = (out / DESCRIPTION).exists()
    if has_model and not request.overwrite:
        if not request.resume:
            raise already_a_model(out)
        if (finished := _finished_with(given, request, out)) is None:
            raise already_a_model(out, ", trained with other settings")
        return Plan(_settings_of(finished), finished["schema"], finished=finished), Held()
    if request.resume and not has_model:
        watcher.note(f"{out} holds no checkpoint, so the training starts at its beginning")
    settings, earlier = _DEFAULTS | given, None
    if request.init_from is not None:
        earlier = load_model(request.init_from, torch.device("cpu"))
        settings |= _inherited(given, request.init_from, earlier)
        settings["init_from_sha256"] = _checksum_of_the_model(request.init_from)
    replaces = _checksum_of_the_model(out)  # which also refuses another program's model.json
    finished = _finished_with(settings, request, out) if has_model and request.resume else None
    schema = None if earlier is None else outline_of(earlier)["schema"]
    return Plan({"network": None} | settings, schema, replaces, finished=finished), Held(earlier)
