"""An unfinished training, as one safetensors file. See docs/formats.md."""

import collections
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from hashweave.errors import InputError
from hashweave.io.files import replacing
from hashweave.io.model_folder import upgraded_description, upgraded_tensors
from hashweave.paths import local_copy
from hashweave.version import __version__

Groups = Mapping[str, Mapping[str, Tensor]]  # a tensor is stored as GROUP/NAME

FORMAT_VERSION = 2
_FORMAT = "hashweave checkpoint"
_CHECKSUM = "sha256"
_CHECKSUM_BYTES = 32
_ANCHOR = "optimizer.embeddings.memory.weight/anchor"
_DTYPES = {torch.bfloat16: "BF16", torch.uint8: "U8", torch.bool: "BOOL"}
_DTYPES |= {getattr(torch, f"float{bits}"): f"F{bits}" for bits in (32, 64)}
_DTYPES |= {getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)}
_PIECE_BYTES = 2**24


def _pieces(record: dict[str, Any], tensors: dict[str, Tensor]) -> Iterator[bytes | memoryview]:
    """Yield a safetensors file. The library's writer would copy every tensor, and has no checksum."""
    about = {"format": _FORMAT, "format_version": str(FORMAT_VERSION), "record": json.dumps(record)}
    header: dict[str, Any] = {"__metadata__": about}
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # so that each is aligned
    end = 0
    for name in [*names, _CHECKSUM]:
        tensor = tensors.get(name, torch.empty(_CHECKSUM_BYTES, dtype=torch.uint8))
        offsets = [end, end + tensor.nbytes]
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in filter(lambda name: tensors[name].numel(), names):
        for piece in tensors[name].detach().reshape(-1).view(torch.uint8).split(_PIECE_BYTES):
            yield piece.cpu().numpy().data


def write_checkpoint(path: Path, record: dict[str, Any], groups: Groups) -> None:
    tensors = {f"{group}/{name}": tensor for group in groups for name, tensor in groups[group].items()}
    checksum = hashlib.sha256()
    with replacing(path) as file:
        for piece in _pieces(record, tensors):
            checksum.update(piece)
            file.write(piece)
        file.write(checksum.digest())


def _matches_its_checksum(path: Path) -> bool:
    checksum = hashlib.sha256()
    size = path.stat().st_size - _CHECKSUM_BYTES
    with path.open("rb") as file:
        for start in range(0, size, _PIECE_BYTES):
            checksum.update(file.read(min(size - start, _PIECE_BYTES)))
        return file.read() == checksum.digest()


def _from_version_1(record: dict[str, Any]) -> dict[str, Any]:
    for state in record["progress"]:
        names = ("auc", "logloss", "accuracy", "calibration")
        state["history"] = [
            {"epoch": epoch, "training_logloss": loss} | dict(zip(names, metrics[1:], strict=True))
            for epoch, loss, metrics in state.pop("checks")
        ]
        state["loss_rows"] = state["rows_seen"] - state.pop("rows_at_last_check")
        state["best_loss"] = state.pop("best_logloss")
        state["stale_evals"] = state.pop("stale_checks")
    return {"replaces": None} | upgraded_description(record) | {"as_released": True}


def read_record(path: Path) -> dict[str, Any]:
    """Check the whole file, and return its record in today's form."""
    remedy = "Delete it to start anew"
    try:
        with local_copy(path) as local, safetensors.safe_open(local, "pt") as file:
            about = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}. {remedy}") from error
    version = about.get("format_version")
    if about.get("format") != _FORMAT:
        raise InputError(f"{path} is not a hashweave checkpoint")
    if version not in ("1", str(FORMAT_VERSION)):
        known = f"hashweave {__version__} reads versions 1 to {FORMAT_VERSION}"
        raise InputError(f"{path} has format version {version}, and {known}. Upgrade hashweave")
    if not _matches_its_checksum(path):
        raise InputError(f"{path} is damaged: it does not match its checksum. {remedy}")
    record = json.loads(about["record"])
    return _from_version_1(record) if version == "1" else record


def read_groups(path: Path) -> dict[str, dict[str, Tensor]]:
    groups: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    with local_copy(path) as local, safetensors.safe_open(local, "pt") as file:
        for key in sorted(set(file.keys()) - {_CHECKSUM}):
            # Version 1 kept the anchor apart from the optimizer's state.
            group, name = (_ANCHOR if key == "anchor/memory" else key).split("/", 1)
            # A copy, since the file will be replaced, and rounding may follow an address's alignment.
            groups[group] |= upgraded_tensors({name: file.get_tensor(key).clone()})
    return groups
