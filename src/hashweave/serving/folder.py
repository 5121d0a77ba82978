"""A model on disk: model.json, and the safetensors file that it names. See docs/formats.md."""

import dataclasses
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from hashweave.data.schema import Schema
from hashweave.errors import InputError
from hashweave.models.click import Architecture, ClickModel
from hashweave.models.linear import LinearArchitecture, LinearModel
from hashweave.serving.atomic import replacing
from hashweave.version import __version__

FORMAT_VERSION = 4
DESCRIPTION, CHECKPOINT = "model.json", "checkpoint.safetensors"
_FORMAT = "hashweave model"
_WEIGHTS_NAME = re.compile(r"weights-[0-9a-f]{16}\.safetensors")


AnyModel = ClickModel | LinearModel


def _weights_name(sha256: str) -> str:
    return f"weights-{sha256[:16]}.safetensors"


def read_description(folder: Path) -> dict[str, Any]:
    path = folder / DESCRIPTION
    if not path.is_file() and (folder / CHECKPOINT).exists():
        raise InputError(
            f"{folder} holds an unfinished training, and no model yet. train --resume finishes it"
        )
    if not path.is_file():
        raise InputError(
            f"{folder} is not a model: it {f'has no {DESCRIPTION}' if folder.exists() else 'does not exist'}"
        )
    try:
        description = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(
            f"{path} is damaged: {error}. Restore it, or delete it to train there anew"
        ) from error
    if not isinstance(description, dict) or description.get("format") != _FORMAT:
        raise InputError(f"{path} does not describe a hashweave model")
    if not isinstance(version := description.get("format_version"), int) or version < 1:
        raise InputError(f"{path} is damaged: its format_version is {version!r}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"the model in {folder} has format version {version!r}, and "
            f"hashweave {__version__} reads versions 1 to {FORMAT_VERSION}. Upgrade hashweave"
        )
    return description


def model_files(folder: Path) -> list[Path]:
    return [
        path
        for path in folder.iterdir()
        if path.name in (DESCRIPTION, CHECKPOINT) or _WEIGHTS_NAME.fullmatch(path.name)
    ]


def outline_of(model: AnyModel) -> dict[str, Any]:
    return {
        "schema": dataclasses.asdict(model.schema),
        "architecture": dataclasses.asdict(model.architecture),
    }


def _checksum_of(outline: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([outline["schema"], outline["architecture"]]).encode()).hexdigest()


def from_outline(outline: dict[str, Any]) -> AnyModel:
    """On the meta device."""
    schema, architecture = Schema.from_json(outline["schema"]), outline["architecture"]
    with torch.device("meta"):
        if architecture["network"] == "linear":
            return LinearModel(schema, LinearArchitecture(**architecture))
        return ClickModel(schema, Architecture(**{"precision": "float32"} | architecture))  # as in version 1


def save_model(model: AnyModel, folder: Path, training: dict[str, Any]) -> None:
    """The weights go first, under a new name. So replacing model.json swaps the whole model at once."""
    weights = safetensors.torch.save({name: tensor.cpu() for name, tensor in model.stored_state().items()})
    sha256 = hashlib.sha256(weights).hexdigest()
    description = {
        "format": _FORMAT,
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "weights_sha256": sha256,
        "outline_sha256": _checksum_of(outline := outline_of(model)),
        **outline,
        "training": training,
    }
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / _weights_name(sha256)) as file:
        file.write(weights)
    with replacing(folder / DESCRIPTION) as file:
        file.write(json.dumps(description, indent=2).encode() + b"\n")
    for path in model_files(folder):
        if path.name not in (DESCRIPTION, CHECKPOINT, _weights_name(sha256)):
            path.unlink()


def _read_weights(folder: Path, sha256: str) -> dict[str, torch.Tensor]:
    path = folder / _weights_name(sha256)
    if not _WEIGHTS_NAME.fullmatch(path.name):
        raise ValueError(f"weights_sha256 is {sha256!r:.70}")
    weights = path.read_bytes()
    if hashlib.sha256(weights).hexdigest() != sha256:
        raise InputError(f"the model in {folder} is damaged: {path.name} does not match its checksum")
    return safetensors.torch.load(weights)


def load_model(folder: Path, device: torch.device) -> AnyModel:
    description = read_description(folder)
    try:
        model = from_outline(description)
        model.load_stored_state(_read_weights(folder, description["weights_sha256"]))
        if description.get("outline_sha256") not in (None, _checksum_of(description)):
            raise InputError(
                f"{folder / DESCRIPTION} is damaged: its schema or architecture has been changed"
            )
    except FileNotFoundError as error:
        if read_description(folder) != description:  # a training has just replaced the model
            return load_model(folder, device)
        raise InputError(
            f"the model in {folder} is damaged: {Path(error.filename).name} is missing"
        ) from None
    except InputError:
        raise
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{folder / DESCRIPTION} is damaged, or does not fit its weights: {error!r}"
        ) from error
    training = description.get("training")
    model.unknown_in_validation = training.get("unknown_ids", {}) if isinstance(training, dict) else {}
    return model.to(device).eval()
