"""A model on disk: model.json, and the safetensors file that it names. See docs/formats.md."""

import dataclasses
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from hashweave.data.schema import Schema
from hashweave.errors import InputError, setting
from hashweave.io.files import replacing
from hashweave.models import model_class, settings_of
from hashweave.models.base import Model
from hashweave.tasks import task_for
from hashweave.version import __version__

FORMAT_VERSION = 4
DESCRIPTION = "model.json"
CHECKPOINT = "checkpoint.safetensors"
_FORMAT = "hashweave model"
_FIRST_VERSION = 3  # that was released
_WEIGHTS_NAME = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
# Version 3's names for sizes and settings, and its defaults.
_RENAMED = {
    "layers": "cross_layers",
    "rank": "cross_rank",
    "deep": "top",
    "memory_learning_rate": "embedding_learning_rate",
    "memory_penalty": "l2",
    "steps_between_checks": "eval_every",
    "average_over": "ema_steps",
    "first_accumulator": "initial_accumulator",
}
_OLD_DEFAULTS = {"epochs": 20, "seed": 0}
_OLD_DEFAULT_SIZES = {"budget": 64_000_000, "model": "dcn", "dim": 16, "top": [256, 128], "bottom": [64]}


def _renamed(values: dict[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(name, name): value for name, value in values.items()}


def upgraded_description(old: dict[str, Any]) -> dict[str, Any]:
    """Bring the description of a model of version 3, or of its checkpoint, to today's form."""
    architecture = dict(old["architecture"])
    if "sizes" in architecture:
        architecture["sizes"] = _renamed(architecture["sizes"])
    training = _renamed(old["training"])
    values = training | settings_of(architecture)
    defaults = _OLD_DEFAULTS | ({} if training.get("init_from") else _OLD_DEFAULT_SIZES)
    changed = (name for name, default in defaults.items() if values.get(name, default) != default)
    training["settings"] = {name: values[name] for name in changed}
    training["optimizer"] = "adagrad" if architecture["network"] == "linear" else "adam"
    return old | {"architecture": architecture, "training": training}


def upgraded_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.replace("numbers.spread", "numbers.std"): tensor for name, tensor in tensors.items()}


def outline_of(model: Model) -> dict[str, Any]:
    return {name: dataclasses.asdict(getattr(model, name)) for name in ("schema", "architecture")}


def from_outline(outline: dict[str, Any]) -> Model:
    """Build a model on the meta device."""
    schema = Schema.from_json(outline["schema"])
    kind = model_class(outline["architecture"]["network"])
    with torch.device("meta"):
        return kind(schema, kind.architecture_class(**outline["architecture"]), task_for(schema).outputs)


def _checksum_of(outline: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([outline["schema"], outline["architecture"]]).encode()).hexdigest()


def _weights_name(description: dict[str, Any]) -> str:
    return f"weights-{description['weights_sha256'][:16]}.safetensors"


def serialize(model: Model) -> tuple[dict[str, Any], bytes]:
    """Return the content of a model's two files."""
    weights = safetensors.torch.save({name: tensor.cpu() for name, tensor in model.stored_state().items()})
    outline = outline_of(model)
    description = {
        "format": _FORMAT,
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
        "outline_sha256": _checksum_of(outline),
        **outline,
        "training": model.record,
    }
    return description, weights


def deserialize(description: dict[str, Any], weights: bytes) -> Model:
    model = from_outline(description)
    model.load_stored_state(upgraded_tensors(safetensors.torch.load(weights)))
    model.record = description["training"]
    return model.eval()


def model_files(folder: Path) -> list[Path]:
    names = (DESCRIPTION, CHECKPOINT)
    return [path for path in folder.iterdir() if path.name in names or _WEIGHTS_NAME.fullmatch(path.name)]


def save_model(model: Model, folder: Path) -> None:
    """The weights go first, under a new name. So replacing model.json swaps the whole model at once."""
    description, weights = serialize(model)
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / _weights_name(description)) as file:
        file.write(weights)
    with replacing(folder / DESCRIPTION) as file:
        file.write(json.dumps(description, indent=2).encode() + b"\n")
    for path in model_files(folder):
        if path.name not in (DESCRIPTION, CHECKPOINT, _weights_name(description)):
            path.unlink()


def read_description(folder: Path) -> dict[str, Any]:
    """Read and check model.json, and return it in today's form."""
    path = folder / DESCRIPTION
    if not path.is_file() and (folder / CHECKPOINT).exists():
        hint = f"train {setting('resume', True)} finishes it"
        raise InputError(f"{folder} holds an unfinished training, and no model yet. {hint}")
    if not path.is_file():
        problem = f"has no {DESCRIPTION}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} is not a model: it {problem}")
    try:
        description = json.loads(path.read_bytes())
        if not isinstance(description, dict) or description.get("format") != _FORMAT:
            raise InputError(f"{path} does not describe a hashweave model")
        version = description["format_version"]
        if not _FIRST_VERSION <= version <= FORMAT_VERSION:
            remedy = "Upgrade hashweave" if version > FORMAT_VERSION else "Train it anew"
            known = f"hashweave {__version__} reads versions {_FIRST_VERSION} to {FORMAT_VERSION}"
            raise InputError(f"the model in {folder} has format version {version!r}, and {known}. {remedy}")
        if description.get("outline_sha256") not in (None, _checksum_of(description)):
            raise ValueError("its schema or architecture has been changed")
        if not _WEIGHTS_NAME.fullmatch(_weights_name(description)):
            raise ValueError(f"weights_sha256 is {description['weights_sha256']!r:.70}")
        description["training"] = dict(description["training"])
        return upgraded_description(description) if version < FORMAT_VERSION else description
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}. Restore it, or delete it to train anew") from error


def load_model(folder: Path, device: torch.device | str = "cpu") -> Model:
    description = read_description(folder)
    name = _weights_name(description)
    try:
        weights = (folder / name).read_bytes()
    except FileNotFoundError:
        if read_description(folder) != description:  # a training has just replaced the model
            return load_model(folder, device)
        raise InputError(f"the model in {folder} is damaged: {name} is missing") from None
    if hashlib.sha256(weights).hexdigest() != description["weights_sha256"]:
        raise InputError(f"the model in {folder} is damaged: {name} does not match its checksum")
    try:
        model = deserialize(description, weights)
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{folder / DESCRIPTION} does not fit its weights: {error!r}") from error
    return model.to(device)
