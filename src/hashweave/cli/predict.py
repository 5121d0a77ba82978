import collections
import contextlib
import sys
from pathlib import Path
from typing import IO, Annotated

import typer

from hashweave.cli import options
from hashweave.cli.progress import progress_bar
from hashweave.serving.atomic import replacing


def _destination(out: Path | None, inputs: list[Path]) -> contextlib.AbstractContextManager[IO[bytes]]:
    if out is None or out == Path("/dev/stdout"):
        return contextlib.nullcontext(sys.stdout.buffer)
    options.check_out_file(out, inputs)
    if out.exists() and (not out.is_file() or out.parent.name in ("dev", "fd")):
        return out.open("ab")  # a pipe, a device or an open descriptor must not be replaced
    return replacing(out.resolve())


def predict(
    folder: options.ModelFolder,
    files: options.Files,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write here, and not to stdout.")] = None,
    labels: Annotated[bool, typer.Option("--labels", help="Print the likeliest class instead.")] = False,
    device: options.Device = "auto",
    multi: options.Multi = None,
    decimal: options.Decimal = None,
    date_order: options.DateOrder = None,
    skip_bad_rows: options.SkipBadRows = False,
) -> None:
    """Print a line for each row, in order: its probability of label 1, or of each of many classes."""
    from hashweave.data.inference.flags import ColumnFlags
    from hashweave.data.reader import Reader
    from hashweave.serving.folder import load_model, model_files
    from hashweave.serving.lines import as_lines
    from hashweave.serving.score import score
    from hashweave.serving.unknown_ids import UnknownIds

    model = load_model(folder, options.resolve_device(device))
    schema = ColumnFlags(multi=multi or (), date_order=date_order).agreeing(model.schema)
    unknown = UnknownIds(model)
    with progress_bar(visible=out is not None or not sys.stdout.isatty()) as bar:
        reader = Reader(bar.note, skip_bad_rows=skip_bad_rows, decimal=decimal)
        tables, gaps = reader.open(files, schema.label, schema.features), collections.deque[int]()
        rows = bar.counting("predicting", reader.rows(tables, schema, None, gaps=gaps))
        if schema.classes and not labels:
            bar.note(schema.describe_classes())
        with _destination(out, [*(table.path for table in tables), *model_files(folder)]) as file:
            is_csv = out is not None and out.suffix.lower() == ".csv"
            for text in as_lines(
                score(model, unknown.watching(rows)), schema, gaps, labels=labels, is_csv=is_csv
            ):
                file.write(text.encode())
            file.flush()
        for message in unknown.strange_columns(model.unknown_in_validation).values():
            bar.note(f"warning: {message}")
