from pathlib import Path
from typing import Annotated, Any

import typer

from hashweave.cli import options
from hashweave.cli.console import reporting
from hashweave.errors import InputError
from hashweave.sizes import format_size
from hashweave.terminal import aligned, printable

_Paths = Annotated[list[Any], options.files_argument("FILE...|DIR", "Files, or a model.")]
_CHECKSUMS = ("files", "fingerprint", "checksum", "last_rows")
_UNSHOWN = (*_CHECKSUMS, "unknown_ids", "validation", "curve", "importances", "bins", "item_counts")


def _describe_model(folder: Path) -> str:
    from hashweave.data.values.labels import MAX_CLASSES
    from hashweave.io.model_folder import load_frozen_model, read_description

    model = load_frozen_model(folder)
    schema = model.schema
    description = read_description(folder)
    validation = {f"validation {name}": value for name, value in model.record.get("validation", {}).items()}
    task = {"task": schema.task, "loss": schema.loss or None, "tweedie_power": schema.tweedie_power}
    rows = [
        [name, f"{value:.4g}" if isinstance(value, float) else str(value)]
        for name, value in (task | description["architecture"] | model.record | validation).items()
        if value is not None and not name.endswith(_UNSHOWN)
    ]
    title = f"{folder}: a {model.architecture.network} model in format {description['format_version']}"
    sizes = f"{format_size(model.embedding_bytes)} of embeddings and {format_size(model.model_bytes)} in all"
    classes = filter(None, [schema.describe_classes(max_classes=MAX_CLASSES)])
    return "\n\n".join([f"{title}, with {sizes}", schema.describe(), *classes, "\n".join(aligned(rows))])


@options.with_settings(*options.TASK, *options.COLUMNS, *options.READING[:-1])
def inspect(config: Any, paths: _Paths) -> None:
    """Show how `train` would read each column and why, or what a saved model holds."""
    from hashweave.data.dataset import Dataset
    from hashweave.io.model_folder import DESCRIPTION
    from hashweave.tasks import check_settings, task_class

    paths = [path.parent if path.name == DESCRIPTION else path for path in paths]
    if any((path / DESCRIPTION).exists() for path in paths):
        if len(paths) > 1 or config.given():
            raise InputError("a model's folder is inspected alone, and with no flags")
        print(printable(_describe_model(paths[0])))
        return
    with reporting(bar=False):
        dataset = Dataset(paths, config.data)
        check_settings(config.data.task, config.data)
        schema = task_class(config.data.task).infer_schema(dataset, needs_label=False)
    if not schema.label and "label" in task_class(schema.task).settings:
        typer.echo("no column is named label. Name it with --label, which helps to judge integers", err=True)
    first, *others = dataset.tables
    more = f", and {len(others):,} more" if others else ""
    print(printable(f"{first.path}: {first.kind}{more}\n\n{schema.describe()}"))
