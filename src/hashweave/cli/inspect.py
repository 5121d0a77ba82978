from pathlib import Path
from typing import Annotated

import typer

from hashweave.cli import options
from hashweave.cli.progress import progress_bar
from hashweave.errors import InputError
from hashweave.sizes import format_size
from hashweave.terminal import aligned, printable


def _describe_model(folder: Path) -> str:
    from hashweave.serving.folder import load_model, read_description

    model, description = load_model(folder, options.resolve_device("cpu")), read_description(folder)
    schema, record = model.schema, description.get("training") or {}
    validation = {f"validation {name}": value for name, value in record.pop("validation", {}).items()}
    rows = [
        [name, f"{value:.4g}" if isinstance(value, float) else str(value)]
        for name, value in (description["architecture"] | record | validation).items()
        if value is not None
        and name not in ("files", "unknown_ids")
        and not name.endswith(("fingerprint", "last_rows"))
    ]
    return "\n\n".join(
        [
            f"{folder}: a {model.architecture.network} model in format {description['format_version']}, with "
            f"{format_size(model.embedding_bytes)} of embeddings and {format_size(model.model_bytes)} in all",
            schema.describe(),
            *([schema.describe_classes(most=len(schema.classes))] if schema.classes else []),
            "\n".join(aligned(rows)),
        ]
    )


def inspect(
    paths: Annotated[
        list[Path], typer.Argument(metavar="FILE...|DIR", help="Input files, or a model's folder.")
    ],
    label: options.Label = None,
    numeric: options.Numeric = None,
    categorical: options.Categorical = None,
    multi: options.Multi = None,
    weight: options.Weight = None,
    drop: options.Drop = None,
    decimal: options.Decimal = None,
    date_order: options.DateOrder = None,
) -> None:
    """Show how `train` would read each column and why, or what a saved model holds."""
    from hashweave.data.inference import infer_schema
    from hashweave.data.inference.flags import ColumnFlags
    from hashweave.data.reader import Reader
    from hashweave.serving.folder import DESCRIPTION

    flags = ColumnFlags(label, numeric or (), categorical or (), drop or (), multi or (), weight, date_order)
    paths = [path.parent if path.name == DESCRIPTION else path for path in paths]
    if any((path / DESCRIPTION).exists() for path in paths):
        if len(paths) > 1 or flags != ColumnFlags() or decimal:
            raise InputError("a model's folder is inspected alone, and with no flags")
        print(printable(_describe_model(paths[0])))
        return
    with progress_bar(visible=False) as bar:
        reader = Reader(bar.note, decimal=decimal)
        tables = reader.open(paths, flags.label_name)
        schema = infer_schema(reader, tables, flags, needs_label=False)
        if not schema.label:
            bar.note("no column is named label. Name it with --label, which also helps to judge integers")
    others = f", and {len(tables) - 1:,} more" if tables[1:] else ""
    print(printable(f"{tables[0].path}: {tables[0].kind}{others}\n\n{schema.describe()}"))
