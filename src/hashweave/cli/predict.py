import collections
import logging
import sys
from typing import Annotated, Any

import typer

import hashweave as hw
from hashweave.cli import options
from hashweave.cli.console import counting, reporting
from hashweave.errors import InputError


@options.with_settings(*options.READING)
def predict(
    config: Any,
    folder: options.ModelFolder,
    files: options.Files,
    out: Annotated[Any, options.path_option("FILE", "Write here, and not to stdout.")] = None,
    labels: Annotated[bool, typer.Option("--labels", help="Print the likeliest class instead.")] = False,
    device: options.Device = "auto",
) -> None:
    """Print a line for each row, in order: its probability of label 1 or of each class, or its amount."""
    from hashweave.data.dataset import Dataset
    from hashweave.data.names import some
    from hashweave.io.model_folder import model_files
    from hashweave.serving.lines import as_lines
    from hashweave.serving.predictor import Predictor

    predictor = Predictor(hw.load(folder, options.resolve_device(device)).model)
    schema = predictor.model.schema
    if labels and schema.loss:
        raise InputError("--labels names classes, and this model of --task regress predicts amounts")
    gaps = collections.deque[int]()
    with reporting(bar=out is not None or not sys.stdout.isatty()) as bar:
        dataset = Dataset(files, config.data, schema)
        rows = counting(bar, "predicting", predictor.read(dataset, labelled=False, gaps=gaps))
        if schema.other_targets:
            logging.getLogger(__name__).info(
                f"the columns are {some(schema.targets if labels else predictor.outputs)}"
            )
        elif schema.classes and not labels:
            logging.getLogger(__name__).info(schema.describe_classes())
        is_csv = out is not None and out.suffix.lower() == ".csv"
        batches = predictor.predict_batches(rows)
        lines = as_lines(batches, predictor.task, gaps, labels=labels, is_csv=is_csv)
        with options.destination(out, [*dataset.paths, *model_files(folder)]) as file:
            file.writelines(map(str.encode, lines))
            file.flush()
