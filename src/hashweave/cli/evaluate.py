import json
from typing import Annotated

import typer

from hashweave.cli import options
from hashweave.cli.progress import progress_bar


def evaluate(
    folder: options.ModelFolder,
    files: options.Files,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    device: options.Device = "auto",
    multi: options.Multi = None,
    decimal: options.Decimal = None,
    date_order: options.DateOrder = None,
    skip_bad_rows: options.SkipBadRows = False,
) -> None:
    """Measure a model on labelled files: AUC, log loss, accuracy and calibration."""
    from hashweave.data.inference.flags import ColumnFlags
    from hashweave.data.reader import Reader
    from hashweave.serving.folder import load_model
    from hashweave.serving.score import score
    from hashweave.serving.unknown_ids import UnknownIds
    from hashweave.training.metrics import measure

    model = load_model(folder, options.resolve_device(device))
    schema = ColumnFlags(multi=multi or (), date_order=date_order).agreeing(model.schema)
    unknown = UnknownIds(model)
    with progress_bar() as bar:
        rows = Reader(bar.note, skip_bad_rows=skip_bad_rows, decimal=decimal).read(files, schema)
        metrics = measure(score(model, bar.counting("evaluating", unknown.watching(rows))), schema.classes)
        for message in unknown.strange_columns(model.unknown_in_validation).values():
            bar.note(f"warning: {message}")
    report = metrics._asdict() | {"embedding_bytes": model.embedding_bytes, "model_bytes": model.model_bytes}
    if as_json:
        print(json.dumps(report))
        return
    for name, value in report.items():
        if value is not None:
            print(f"{name:16}{value:,}" if isinstance(value, int) else f"{name:16}{value:.4f}")
