import collections
import contextlib
import logging
import sys
from pathlib import Path
from typing import IO, Annotated, Any

import typer

import hashweave as hw
from hashweave.cli import options
from hashweave.cli.console import counting, reporting


def _destination(out: Path | None, inputs: list[Path]) -> contextlib.AbstractContextManager[IO[bytes]]:
    from hashweave.io.files import replacing

    if out is None or out == Path("/dev/stdout"):
        return contextlib.nullcontext(sys.stdout.buffer)
    options.check_out_file(out, inputs)
    if out.exists() and (not out.is_file() or out.parent.name in ("dev", "fd")):
        return out.open("ab")  # a pipe, a device or an open descriptor must not be replaced
    return replacing(out.resolve())


@options.with_settings(*options.READING)
def predict(
    config: Any,
    folder: options.ModelFolder,
    files: options.Files,
    out: Annotated[Any, options.path_option("FILE", "Write here, and not to stdout.")] = None,
    labels: Annotated[bool, typer.Option("--labels", help="Print the likeliest class instead.")] = False,
    device: options.Device = "auto",
) -> None:
    """Print a line for each row, in order: its probability of label 1, or of each of many classes."""
    from hashweave.data.dataset import Dataset
    from hashweave.io.model_folder import model_files
    from hashweave.serving.lines import as_lines

    predictor = hw.load(folder, options.resolve_device(device))
    schema = predictor.model.schema
    gaps = collections.deque[int]()
    with reporting(bar=out is not None or not sys.stdout.isatty()) as bar:
        dataset = Dataset(files, config.data, schema)
        rows = counting(bar, "predicting", predictor.read(dataset, labelled=False, gaps=gaps))
        if schema.classes and not labels:
            logging.getLogger(__name__).info(schema.describe_classes())
        is_csv = out is not None and out.suffix.lower() == ".csv"
        batches = predictor.predict_batches(rows)
        lines = as_lines(batches, predictor.classes, gaps, labels=labels, is_csv=is_csv)
        with _destination(out, [*dataset.paths, *model_files(folder)]) as file:
            file.writelines(map(str.encode, lines))
            file.flush()
