from pathlib import Path
from typing import Annotated, Any

import typer

from hashweave.cli import options
from hashweave.cli.console import reporting
from hashweave.errors import InputError
from hashweave.paths import as_path
from hashweave.sizes import format_size
from hashweave.terminal import aligned, printable


def _describe_model(folder: Path) -> str:
    from hashweave.io.model_folder import load_model, read_description

    model = load_model(folder)
    schema = model.schema
    description = read_description(folder)
    validation = {f"validation {name}": value for name, value in model.record.get("validation", {}).items()}
    rows = [
        [name, f"{value:.4g}" if isinstance(value, float) else str(value)]
        for name, value in (description["architecture"] | model.record | validation).items()
        if value is not None
        and name not in ("files", "unknown_ids", "validation")
        and not name.endswith(("fingerprint", "checksum", "last_rows", "curve"))
    ]
    return "\n\n".join(
        [
            f"{folder}: a {model.architecture.network} model in format {description['format_version']}, with "
            f"{format_size(model.embedding_bytes)} of embeddings and {format_size(model.model_bytes)} in all",
            schema.describe(),
            *([schema.describe_classes(max_classes=len(schema.classes))] if schema.classes else []),
            "\n".join(aligned(rows)),
        ]
    )


def inspect(
    context: typer.Context,
    paths: Annotated[
        list[Any],
        typer.Argument(metavar="FILE...|DIR", help="Input files, or a model's folder.", parser=as_path),
    ],
    label: options.Label = None,
    numeric: options.Numeric = None,
    categorical: options.Categorical = None,
    multi: options.Multi = None,
    weight: options.Weight = None,
    drop: options.Drop = None,
    decimal: options.Decimal = None,
    date_order: options.DateOrder = None,
    encoding: options.Encoding = None,
) -> None:
    """Show how `train` would read each column and why, or what a saved model holds."""
    from hashweave.data.dataset import Dataset
    from hashweave.data.inference import infer_schema
    from hashweave.io.model_folder import DESCRIPTION

    config = options.config_of(context).data
    paths = [path.parent if path.name == DESCRIPTION else path for path in paths]
    if any((path / DESCRIPTION).exists() for path in paths):
        if len(paths) > 1 or config.given():
            raise InputError("a model's folder is inspected alone, and with no flags")
        print(printable(_describe_model(paths[0])))
        return
    with reporting(bar=False):
        dataset = Dataset(paths, config)
        schema = infer_schema(dataset, needs_label=False)
    if not schema.label:
        typer.echo(
            "no column is named label. Name it with --label, which also helps to judge integers", err=True
        )
    first, *others = dataset.tables
    more = f", and {len(others):,} more" if others else ""
    print(printable(f"{first.path}: {first.kind}{more}\n\n{schema.describe()}"))
