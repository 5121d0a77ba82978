import json
from typing import Annotated

import typer

from hashweave.cli.options import Device, Files, ModelFolder, resolve_device
from hashweave.cli.progress import progress_bar


def evaluate(
    folder: ModelFolder,
    files: Files,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    device: Device = "auto",
) -> None:
    """Measure a model on labelled files: AUC, log loss, accuracy and calibration."""
    from hashweave.data.rows import read_rows
    from hashweave.serving.folder import load_model
    from hashweave.serving.score import score
    from hashweave.training.metrics import measure

    model = load_model(folder, resolve_device(device))
    with progress_bar() as bar:
        metrics = measure(score(model, bar.counting("evaluating", read_rows(files, model.schema))))
    report = metrics._asdict() | {"embedding_bytes": model.embedding_bytes, "model_bytes": model.model_bytes}
    if as_json:
        print(json.dumps(report))
        return
    for name, value in report.items():
        print(f"{name:16}{value:,}" if isinstance(value, int) else f"{name:16}{value:.4f}")
