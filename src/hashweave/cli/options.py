"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import torch
import typer

from hashweave.errors import InputError

Files = Annotated[
    list[Path],
    typer.Argument(metavar="FILE...", help="Criteo's layout, or CSV with a header; plain or gzipped."),
]
ModelFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `train` wrote.")]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N. auto takes a GPU if there is one.")]


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", *(["cuda"] if gpus else []), *gpus]
    if name not in known:
        raise InputError(f"--device {name} is not available. This machine has: {', '.join(known)}")
    return torch.device(name)
