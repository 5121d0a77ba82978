import collections
import logging
import sys
from typing import Annotated, Any

import typer

import hashweave as hw
from hashweave.cli import options
from hashweave.cli.console import counting, reporting
from hashweave.errors import InputError

_Files = Annotated[list[Any], options.files_argument("FILE...", "As for train. Pipes too, and - for stdin.")]
_Keep = typer.Option(metavar="COLS", help="Pass these columns on, such as an id, in a table with a header.")


@options.with_settings(*options.READING)
def predict(
    config: Any,
    folder: options.ModelFolder,
    files: _Files,
    out: options.OutFile = None,
    keep: Annotated[list[str] | None, _Keep] = None,
    labels: Annotated[bool, typer.Option("--labels", help="Print the likeliest class instead.")] = False,
    device: options.Device = "auto",
) -> None:
    """Print a line for each row, in order: its probability of label 1 or of each class, or its amount."""
    from hashweave.data.dataset import Dataset
    from hashweave.data.kept import KeptColumns
    from hashweave.data.names import some
    from hashweave.data.sources.pipe import with_pipes
    from hashweave.io.model_folder import model_files
    from hashweave.serving.predictor import Predictor
    from hashweave.serving.tables import Format, Writer, prediction_tables

    form = Format.of(out)
    predictor = Predictor(hw.load(folder, options.resolve_device(device)).model)
    schema = predictor.model.schema
    if labels and schema.loss:
        raise InputError("--labels names classes, and this model of --task regress predicts amounts")
    gaps = collections.deque[int]()
    with reporting(bar=out is not None or not sys.stdout.isatty()) as bar:
        dataset = Dataset(with_pipes(files), config.data, schema)
        kept = KeptColumns(keep, dataset.tables, for_json=form.kind == "jsonl") if keep else None
        rows = counting(bar, "predicting", predictor.read(dataset, labelled=False, gaps=gaps, kept=kept))
        if schema.other_targets:
            logging.getLogger(__name__).info(
                f"the columns are {some(schema.targets if labels else predictor.outputs)}"
            )
        elif schema.classes and not labels:
            logging.getLogger(__name__).info(schema.describe_classes())
        tables = prediction_tables(predictor.predict_batches(rows), predictor.task, gaps, kept, labels=labels)
        results = len(schema.targets) if labels else predictor.task.outputs
        digits = 15 if schema.loss else 9  # an amount may be a timestamp
        with options.destination(out, [*dataset.paths, *model_files(folder)]) as file:
            Writer(form, has_header=bool(keep), results=results, digits=digits).write(tables, file)
