import json
from typing import Annotated

import typer

import hashweave as hw
from hashweave.cli import options
from hashweave.cli.console import counting, reporting


def evaluate(
    context: typer.Context,
    folder: options.ModelFolder,
    files: options.Files,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    device: options.Device = "auto",
    multi: options.Multi = None,
    decimal: options.Decimal = None,
    date_order: options.DateOrder = None,
    encoding: options.Encoding = None,
    skip_bad_rows: options.SkipBadRows = None,
) -> None:
    """Measure a model on labelled files: AUC, log loss, accuracy and calibration."""
    from hashweave.data.dataset import Dataset

    predictor = hw.load(folder, options.resolve_device(device))
    with reporting() as bar:
        dataset = Dataset(files, options.config_of(context).data, predictor.model.schema)
        report = predictor.evaluate(counting(bar, "evaluating", predictor.read(dataset, labelled=True)))
    if as_json:
        print(json.dumps(report))
        return
    for name, value in report.items():
        if value is not None:
            print(f"{name:16}{value:,}" if isinstance(value, int) else f"{name:16}{value:.4f}")
