import contextlib
import sys
from pathlib import Path
from typing import IO, Annotated

import typer

from hashweave.cli.options import Device, Files, ModelFolder, resolve_device
from hashweave.cli.progress import progress_bar
from hashweave.errors import InputError
from hashweave.serving.atomic import replacing


def _destination(out: Path | None, inputs: list[Path]) -> contextlib.AbstractContextManager[IO[bytes]]:
    if out is None or out == Path("/dev/stdout"):
        return contextlib.nullcontext(sys.stdout.buffer)
    if not out.parent.is_dir():
        raise InputError(f"cannot write {out}: {out.parent} is not a folder")
    if out.exists() and any(out.samefile(path) for path in inputs):
        raise InputError(f"--out {out} would replace one of the inputs")
    if out.exists() and (not out.is_file() or out.parent.name in ("dev", "fd")):
        return out.open("ab")  # a pipe, a device or an open descriptor must not be replaced
    return replacing(out.resolve())


def predict(
    folder: ModelFolder,
    files: Files,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write here, and not to stdout.")] = None,
    device: Device = "auto",
) -> None:
    """Print each row's probability of label 1, one a line, in the input's order."""
    from hashweave.data.rows import read_rows
    from hashweave.serving.folder import load_model, model_files
    from hashweave.serving.score import probabilities, score

    model = load_model(folder, resolve_device(device))
    rows = read_rows(files, model.schema, labelled=False)
    shares_the_screen = out is None and sys.stdout.isatty()
    with (
        _destination(out, [*files, *model_files(folder)]) as file,
        progress_bar(visible=not shares_the_screen) as bar,
    ):
        for logits, _ in score(model, bar.counting("predicting", rows)):
            file.write("".join(f"{value:.9g}\n" for value in probabilities(logits).tolist()).encode())
        file.flush()
