"""An unfinished training, as one safetensors file. See docs/formats.md."""

import collections
import contextlib
import hashlib
import itertools
import json
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from hashweave.errors import InputError
from hashweave.serving.atomic import replacing
from hashweave.version import __version__

FORMAT_VERSION = 2
_FORMAT, _CHECKSUM, _CHECKSUM_BYTES = "hashweave checkpoint", "sha256", 32
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int16: "I16",
    torch.int8: "I8",
}
_PIECE_BYTES = 2**24


def ungrouped(groups: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {
        f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()
    }


def grouped(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    groups: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for path, tensor in tensors.items():
        group, name = path.split("/", 1)
        groups[group][name] = tensor
    return groups


def _pieces(record: dict[str, Any], tensors: dict[str, Tensor]) -> Iterator[bytes | memoryview]:
    """The library's own writer would hold a second copy of every tensor, and has no checksum."""
    about = {"format": _FORMAT, "format_version": str(FORMAT_VERSION), "record": json.dumps(record)}
    header: dict[str, Any] = {"__metadata__": about}
    names, end = sorted(tensors, key=lambda name: -tensors[name].itemsize), 0  # so that each is aligned
    for name in names:
        tensor, start, end = tensors[name], end, end + tensors[name].nbytes
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    header[_CHECKSUM] = {
        "dtype": "U8",
        "shape": [_CHECKSUM_BYTES],
        "data_offsets": [end, end + _CHECKSUM_BYTES],
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in filter(lambda name: tensors[name].numel(), names):
        for piece in tensors[name].detach().reshape(-1).view(torch.uint8).split(_PIECE_BYTES):
            yield piece.cpu().numpy().data


def write_checkpoint(path: Path, record: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    checksum = hashlib.sha256()
    with replacing(path) as file:
        for piece in _pieces(record, tensors):
            checksum.update(piece)
            file.write(piece)
        file.write(checksum.digest())


def _matches_its_checksum(path: Path) -> bool:
    checksum, left = hashlib.sha256(), path.stat().st_size - _CHECKSUM_BYTES
    with path.open("rb") as file:
        while left > 0 and (piece := file.read(min(left, _PIECE_BYTES))):
            checksum.update(piece)
            left -= len(piece)
        return file.read() == checksum.digest()


def read_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    remedy = "Delete it to start anew"
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = file.metadata() or {}
            if about.get("format") != _FORMAT:
                raise InputError(f"{path} is not a hashweave checkpoint")
            if (version := about.get("format_version")) not in ("1", str(FORMAT_VERSION)):
                raise InputError(
                    f"{path} has format version {version}, and hashweave {__version__} reads versions "
                    f"1 to {FORMAT_VERSION}. Upgrade hashweave"
                )
            if not _matches_its_checksum(path):
                raise InputError(f"{path} is damaged: it does not match its checksum. {remedy}")
            # Copies, since the file will be replaced, and rounding may follow an address's alignment.
            names = sorted(set(file.keys()) - {_CHECKSUM})
            return json.loads(about["record"]), {name: file.get_tensor(name).clone() for name in names}
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}. {remedy}") from error


def set_aside(path: Path) -> str:
    """Moves a checkpoint into a new folder beside it, and says how to finish its training there."""
    inputs = ["FILES"]
    unreadable = (safetensors.SafetensorError, KeyError, TypeError, ValueError)
    with contextlib.suppress(*unreadable), safetensors.safe_open(path, "pt") as file:
        inputs = json.loads(file.metadata()["record"])["inputs"]
    folders = (path.with_name(f"unfinished-{number}") for number in itertools.count(1))
    folder = next(folder for folder in folders if not folder.exists())
    folder.mkdir()
    path.rename(folder / path.name)
    command = shlex.join(["hashweave", "train", *inputs, "--out", str(folder), "--resume"])
    return (
        f"warning: an unfinished training is kept in {folder}, and `{command}` finishes it. "
        "For the new model to learn its rows, run that night's own command again"
    )
