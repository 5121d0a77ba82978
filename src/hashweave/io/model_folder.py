"""A model on disk: model.json, and the safetensors files that it names. See docs/formats.md."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from hashweave.data.schema import Schema
from hashweave.errors import InputError, setting
from hashweave.io.files import replacing
from hashweave.models import saved_class, settings_of
from hashweave.models.base import MEMORY, Model
from hashweave.paths import local_copy
from hashweave.tasks import task_for
from hashweave.version import __version__

FORMAT_VERSION = 4
DESCRIPTION = "model.json"
CHECKPOINT = "checkpoint.safetensors"
_FORMAT = "hashweave model"
_FIRST_VERSION = 3  # that was released
# The star is the start of the file's checksum. Both are safetensors, and serving needs only the first.
TENSOR_FILES = {"weights": "weights-*.safetensors", "training": "training-*.state"}
_TENSOR_FILE = re.compile(
    "|".join(re.escape(name).replace(r"\*", "[0-9a-f]{16}") for name in TENSOR_FILES.values())
)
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
_OLD_EXPONENTS = "embeddings.memory.exponents"
_OLD_DEFAULTS = {"epochs": 20, "seed": 0}
_OLD_DEFAULT_SIZES = {"budget": 64_000_000, "model": "dcn", "dim": 16, "top": [256, 128], "bottom": [64]}


def _renamed(values: dict[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(name, name): value for name, value in values.items()}


def upgraded_description(old: dict[str, Any]) -> dict[str, Any]:
    """Bring the description of a model of version 3, or of its checkpoint, to today's form."""
    architecture = dict(old["architecture"])
    if "sizes" in architecture:
        architecture |= {"sizes": _renamed(architecture["sizes"]), "scheme": "robe"}
    training = _renamed(old["training"])
    values = training | settings_of(architecture)
    defaults = _OLD_DEFAULTS | ({} if training.get("init_from") else _OLD_DEFAULT_SIZES)
    changed = (name for name, default in defaults.items() if values.get(name, default) != default)
    training["settings"] = {name: values[name] for name in changed}
    training["optimizer"] = "adagrad" if architecture["network"] == "linear" else "adam"
    return old | {"architecture": architecture, "training": training}


def upgraded_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Bring the tensors of a model of version 3, or of its checkpoint, to today's form."""
    upgraded = {name.replace("numbers.spread", "numbers.std"): tensor for name, tensor in tensors.items()}
    if _OLD_EXPONENTS in upgraded:
        upgraded[MEMORY] = torch.cat([upgraded[MEMORY], upgraded.pop(_OLD_EXPONENTS)])
    return upgraded


def outline_of(model: Model) -> dict[str, Any]:
    return {name: dataclasses.asdict(getattr(model, name)) for name in ("schema", "architecture")}


def from_outline(outline: dict[str, Any]) -> Model:
    """Build a model on the meta device."""
    schema = Schema.from_json(outline["schema"])
    kind = saved_class(outline["architecture"])
    with torch.device("meta"):
        return kind(schema, kind.architecture_class(**outline["architecture"]), task_for(schema).outputs)


def _checksum_of(outline: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([outline["schema"], outline["architecture"]]).encode()).hexdigest()


def _file_names(description: dict[str, Any]) -> dict[str, str]:
    parts = (part for part in TENSOR_FILES if part == "weights" or f"{part}_sha256" in description)
    return {part: TENSOR_FILES[part].replace("*", description[f"{part}_sha256"][:16]) for part in parts}


def serialize(model: Model) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return a model's description, and the content of each file of tensors."""
    parts = zip(TENSOR_FILES, (model.stored_state(), model.training_state), strict=True)
    contents = {
        part: safetensors.torch.save({name: tensor.cpu() for name, tensor in tensors.items()})
        for part, tensors in parts
        if tensors
    }
    outline = outline_of(model)
    description = {
        "format": _FORMAT,
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        **{f"{part}_sha256": hashlib.sha256(content).hexdigest() for part, content in contents.items()},
        "outline_sha256": _checksum_of(outline),
        **outline,
        "training": model.record,
    }
    return description, contents


def deserialize(description: dict[str, Any], contents: dict[str, bytes]) -> Model:
    model = from_outline(description)
    model.load_stored_state(upgraded_tensors(safetensors.torch.load(contents["weights"])))
    if "training" in contents:
        model.training_state = safetensors.torch.load(contents["training"])
    model.record = description["training"]
    return model.eval()


def model_files(folder: Path) -> list[Path]:
    names = (DESCRIPTION, CHECKPOINT)
    return [path for path in folder.iterdir() if path.name in names or _TENSOR_FILE.fullmatch(path.name)]


def save_model(model: Model, folder: Path) -> None:
    """The tensors go first, under new names. So replacing model.json swaps the whole model at once."""
    description, contents = serialize(model)
    names = _file_names(description)
    folder.mkdir(parents=True, exist_ok=True)
    for part, content in contents.items():
        with replacing(folder / names[part]) as file:
            file.write(content)
    with replacing(folder / DESCRIPTION) as file:
        file.write(json.dumps(description, indent=2).encode() + b"\n")
    for path in model_files(folder):
        if path.name not in (DESCRIPTION, CHECKPOINT, *names.values()):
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
        for part, name in _file_names(description).items():
            if not _TENSOR_FILE.fullmatch(name):
                raise ValueError(f"{part}_sha256 is {description[f'{part}_sha256']!r:.70}")
        description["training"] = dict(description["training"])
        return upgraded_description(description) if version < FORMAT_VERSION else description
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}. Restore it, or delete it to train anew") from error


def _check_digest(folder: Path, description: dict[str, Any], part: str, digest: str) -> None:
    if digest != description[f"{part}_sha256"]:
        name = _file_names(description)[part]
        raise InputError(f"the model in {folder} is damaged: {name} does not match its checksum")


def _load(folder: Path, build: Callable[[dict[str, Any]], Model]) -> Model:
    """Build a model from the folder's description. If a training replaces it meanwhile, build the new one."""
    description = read_description(folder)
    try:
        return build(description)
    except InputError:
        raise
    except (FileNotFoundError, AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        if read_description(folder) != description:
            return _load(folder, build)
        if isinstance(error, FileNotFoundError):
            name = _file_names(description)["weights"]
            raise InputError(f"the model in {folder} is damaged: {name} is missing") from None
        raise InputError(f"{folder / DESCRIPTION} does not fit its weights: {error!r}") from error


def load_model(folder: Path, device: torch.device | str = "cpu") -> Model:
    """Load a model that can be trained further, with its training state if the folder still has that."""

    def build(description: dict[str, Any]) -> Model:
        contents = {}
        for part, name in _file_names(description).items():
            try:
                contents[part] = (folder / name).read_bytes()
                _check_digest(folder, description, part, hashlib.sha256(contents[part]).hexdigest())
            except FileNotFoundError:
                if part == "weights" or read_description(folder) != description:
                    raise
        return deserialize(description, contents)

    return _load(folder, build).to(device)


@torch.inference_mode(False)
def frozen_model(description: dict[str, Any], tensors: dict[str, Tensor]) -> Model:
    """Build a model that is only served. All that depends on ids stays in these very tensors."""
    model = from_outline(description)
    # An empty tensor of a mapped file has an address that torch.export cannot save.
    tensors = {name: tensor if tensor.numel() else tensor.clone() for name, tensor in tensors.items()}
    model.load_frozen(upgraded_tensors(tensors))
    model.record = description["training"]
    return model.eval().requires_grad_(False)


@torch.inference_mode(False)
def load_frozen_model(folder: Path, device: torch.device | str = "cpu") -> Model:
    """Load a model that is only served. On a CPU, it reads its mapped file."""

    def build(description: dict[str, Any]) -> Model:
        with local_copy(folder / _file_names(description)["weights"]) as path, open(path, "rb") as file:
            _check_digest(folder, description, "weights", hashlib.file_digest(file, "sha256").hexdigest())
            return frozen_model(description, safetensors.torch.load_file(path))

    return _load(folder, build).to(device)
