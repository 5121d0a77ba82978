import json
from typing import Annotated, Any

import typer

import hashweave as hw
from hashweave.cli import options
from hashweave.cli.console import counting, reporting


@options.with_settings(*options.READING)
def evaluate(
    config: Any,
    folder: options.ModelFolder,
    files: options.Files,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    device: options.Device = "auto",
) -> None:
    """Measure a model on labelled files: AUC, log loss, accuracy and calibration."""
    from hashweave.data.dataset import Dataset

    predictor = hw.load(folder, options.resolve_device(device))
    with reporting() as bar:
        dataset = Dataset(files, config.data, predictor.model.schema)
        report = predictor.evaluate(counting(bar, "evaluating", predictor.read(dataset, labelled=True)))
    if as_json:
        print(json.dumps(report))
        return
    for name, value in report.items():
        if value is not None:
            print(f"{name:16}{value:,}" if isinstance(value, int) else f"{name:16}{value:.4f}")
