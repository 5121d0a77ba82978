"""A training that ends in a folder: what to do about the model or checkpoint that is there already.

Only the first rank reads and writes model folders.
"""

import contextlib
import dataclasses
import itertools
import logging
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from hashweave.config import Config, configure
from hashweave.data.schema import Schema
from hashweave.data.splits import DataSplits
from hashweave.errors import InputError, setting
from hashweave.io import learning_curve
from hashweave.io.checkpoint import read_record
from hashweave.io.files import check_outputs, locked
from hashweave.io.model_folder import (
    CHECKPOINT,
    DESCRIPTION,
    TENSOR_FILES,
    load_frozen_model,
    load_model,
    read_description,
    save_model,
)
from hashweave.models import settings_of
from hashweave.models.base import Model
from hashweave.paths import as_path
from hashweave.training.callbacks import CheckpointManager
from hashweave.training.conclusion import TrainResult
from hashweave.training.fit import procedure_for
from hashweave.training.job import Job, open_datasets

logger = logging.getLogger(__name__)

_CURVES = (learning_curve.TABLE, learning_curve.PLOT)
_CARRIED_NOTES = ("as_released", "result")
_LINEAGE = ("settings", "init_from", "init_from_sha256", "init_from_last_rows", "is_extended", "class_values")


class Output(NamedTuple):
    folder: Path
    init_from: Path | None = None
    checkpoint_every: int | None = None
    resume: bool = False
    overwrite: bool = False


class ResumeState(NamedTuple):
    """What the first rank finds in the folders."""

    checkpoint: dict[str, Any] | None = None
    finished: dict[str, Any] | None = None  # a model that may be this very run's, if it was killed at its end
    replaces: str | None = None  # the checksum of the model that was in the folder at the start
    parent: Model | None = None
    parent_sha256: str | None = None


class _AnotherTraining(InputError):
    """The checkpoint is not of the training that is asked for."""


def _already_a_model(folder: Path, difference: str = "") -> InputError:
    hint = f"Choose another folder, or pass {setting('overwrite', True)}"
    return InputError(f"{folder} already holds a model{difference}. {hint}")


def _checksum_of_the_model(folder: Path) -> str | None:
    return read_description(folder)["weights_sha256"] if (folder / DESCRIPTION).exists() else None


def _difference(given: dict[str, Any], init_from: Path | None, description: dict[str, Any]) -> str | None:
    """Say how a saved training was begun, if a given setting was not as it is now."""
    recorded = description["training"] | settings_of(description["architecture"])
    parent = recorded.get("init_from")
    if init_from is not None and not (parent and as_path(parent).resolve() == init_from.resolve()):
        given = given | {"init_from": init_from}
    for name, value in given.items():
        old = recorded.get(name)
        if value != old:
            return f"without {setting(name)}" if old is None else f"with {setting(name, old)}"
    return None


def _unfinished(config: Config, out: Output) -> ResumeState:
    checkpoint = read_record(out.folder / CHECKPOINT)
    given = config.model.given() | config.train.given()
    given.pop("epochs", None)  # no rate depends on their count, so it may change
    difference = _difference(given, out.init_from, checkpoint)
    if difference:
        raise _AnotherTraining(f"the training in {out.folder} was begun {difference}")
    if not out.overwrite and _checksum_of_the_model(out.folder) not in (None, checkpoint["replaces"]):
        saved = read_description(out.folder)["training"]
        keys = ("input_checksum", "fingerprint")
        if any(saved.get(key) != checkpoint["training"].get(key) for key in keys):
            raise _already_a_model(out.folder, ", which came after the checkpoint")
    return ResumeState(checkpoint, replaces=checkpoint["replaces"])


def _finished(config: Config, out: Output) -> dict[str, Any] | None:
    """Describe the folder's model, if it is whole and had these settings. Its rows are compared later."""
    description = read_description(out.folder)
    record = description["training"]
    given = config.model.given() | config.train.given()
    if "files" not in record or _difference(given, out.init_from, description):
        return None
    had = configure(record["settings"])
    if out.overwrite and (had.model.given() | had.train.given()).keys() - given.keys():
        return None  # a setting that is dropped asks for its default
    if out.init_from is not None and out.init_from.resolve() != out.folder.resolve():
        if _checksum_of_the_model(out.init_from) not in (None, record.get("init_from_sha256")):
            return None
    elif out.overwrite and out.init_from is None and record.get("init_from"):
        return None
    try:
        load_frozen_model(out.folder)
    except InputError:
        if not out.overwrite:
            raise
        return None
    return description


def _look_at(config: Config, out: Output) -> ResumeState:
    folder = out.folder
    has_model = (folder / DESCRIPTION).exists()
    if (folder / CHECKPOINT).exists() and out.resume:
        return _unfinished(config, out)
    if (folder / CHECKPOINT).exists() and not out.overwrite:
        hint = f"Pass {setting('resume', True)}, or {setting('overwrite', True)} to start anew"
        raise InputError(f"{folder} holds an unfinished training. {hint}")
    finished = _finished(config, out) if has_model and out.resume else None
    if has_model and not out.overwrite:
        if finished is None:
            raise _already_a_model(folder, ", trained with other settings" * out.resume)
        return ResumeState(finished=finished)
    if out.resume and not has_model:
        logger.info(f"{folder} holds no checkpoint, so the training starts at its beginning")
    state = ResumeState(None, finished, _checksum_of_the_model(folder))  # which refuses another's model.json
    if out.init_from is None:
        return state
    parent = load_model(out.init_from)
    return state._replace(parent=parent, parent_sha256=_checksum_of_the_model(out.init_from))


def _begin_as(job: Job, description: dict[str, Any]) -> None:
    """Give the job the schema and the settings of a saved training."""
    record = description["training"]
    settings = record["settings"] | job.config.given()
    used = {"model": description["architecture"]["network"], "budget": record["budget"]}
    job.config = configure(used | settings)
    job.schema = Schema.from_json(description["schema"])
    job.record = {name: record[name] for name in _LINEAGE if name in record} | {"settings": settings}
    job.record |= {"is_extended": True} if record.get("init_from") else {}


def _has_the_rows_of(description: dict[str, Any], job: Job, data: DataSplits) -> bool:
    record = description["training"]
    if "input_checksum" in record:
        keys = ["input_checksum", *["validation_checksum"] * ("progress" in description)]
        are_alike = all(record[key] == data.record[key] for key in keys)
    elif "progress" in description:  # a checkpoint of format 1
        if len(description["progress"]) != job.ranks.size:
            raise _AnotherTraining(f"the training was begun by an earlier release on {record['ranks']} ranks")
        are_alike = record["fingerprint"] == data.crc_fingerprint()
    else:  # a model of format 3, which has only the checksums of its own split
        are_alike = record["files"] == job.record["files"]
    return are_alike and Schema.from_json(description["schema"]) == data.schema


def _set_aside(path: Path) -> None:
    """Move a checkpoint into a new folder beside it, and say how to finish its training there."""
    inputs = ["FILES"]
    with contextlib.suppress(InputError, KeyError):
        inputs = read_record(path)["inputs"]
    folders = (path.with_name(f"unfinished-{number}") for number in itertools.count(1))
    folder = next(folder for folder in folders if not folder.exists())
    folder.mkdir()
    path.replace(folder / path.name)
    command = " ".join(["hashweave train", *inputs, setting("out", folder), setting("resume", True)])
    logger.warning(
        f"an unfinished training is kept in {folder}, and `{command}` finishes it. "
        "For the new model to learn its rows, run that night's own command again"
    )


def _save(result: TrainResult, folder: Path) -> None:
    """The checkpoint goes last, so that a run that dies here can still be resumed."""
    try:
        save_model(result.model, folder)
    except OSError as error:
        hint = f"Mend that, and run again with {setting('resume', True)}"
        raise InputError(f"cannot save the model in {folder}: {error.strerror or error}. {hint}") from error
    learning_curve.write_history(folder, result.model, result.history)
    (folder / CHECKPOINT).unlink(missing_ok=True)


def _attempt(job: Job, out: Output, keeps_checkpoint: bool) -> TrainResult | None:
    folder = out.folder
    state = job.ranks.run_on_first(lambda: _look_at(job.config, out))
    checkpoint, finished, replaces, parent, parent_sha256 = state
    job.checkpoint = checkpoint
    if parent is not None:
        job.start_from(parent, f"the model in {out.init_from}")
        del state, parent  # so that the training can free what it replaces
        job.record |= {"init_from": str(out.init_from), "init_from_sha256": parent_sha256}
    elif checkpoint or (finished and not out.overwrite):
        _begin_as(job, checkpoint or finished or {})
    dataset, valid, schema = open_datasets(job)
    if job.ranks.is_first:
        inputs = dataset.paths + (valid.paths if valid else [])
        check_outputs(folder, _CURVES, bool(out.overwrite or checkpoint or finished), inputs)
    procedure = procedure_for(schema)
    with procedure.read(job, dataset, valid, schema) as data:
        if finished and _has_the_rows_of(finished, job, data):
            return None
        if finished and not out.overwrite:
            raise _already_a_model(folder, ", trained on other rows")
        if checkpoint and not _has_the_rows_of(checkpoint, job, data):
            raise _AnotherTraining(f"the training in {folder} was begun on other rows")
        if not checkpoint and job.ranks.is_first and (folder / CHECKPOINT).exists():
            (_set_aside if keeps_checkpoint else type(folder).unlink)(folder / CHECKPOINT)
        notes = {key: value for key, value in (checkpoint or {}).items() if key in _CARRIED_NOTES}
        notes |= {"replaces": replaces, "inputs": [shlex.quote(str(path)) for path in dataset.paths]}
        notes["inputs"] += [setting("valid", path) for path in (valid.paths if valid else ())]
        result = procedure.fit(job, data, CheckpointManager(folder / CHECKPOINT, out.checkpoint_every, notes))
    if job.ranks.is_first:
        _save(result, folder)
    return result


def fit_in_folder(job: Job, out: Output) -> TrainResult | None:
    """Train with checkpoints, and save the model. Return None if this very training has finished before."""
    job.ranks.require_agreement("settings", [job.config.given(), out[1:]])
    files = (CHECKPOINT, DESCRIPTION, *TENSOR_FILES.values(), *_CURVES)
    with locked(out.folder, files) if job.ranks.is_first else contextlib.nullcontext():
        try:
            # Only a plain overwrite deletes a checkpoint. A night's may hold a day that nothing has learned.
            return _attempt(dataclasses.replace(job), out, keeps_checkpoint=out.init_from is not None)
        except _AnotherTraining as error:
            if not out.overwrite:
                hint = f"Resume it as it was begun, or pass {setting('overwrite', True)} to give it up"
                raise InputError(f"{error}. {hint}") from None
            logger.info(f"{error}, so this one starts at its beginning")
        return _attempt(job, out._replace(resume=False), keeps_checkpoint=True)
