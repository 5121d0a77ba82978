from typing import Annotated, Any

import typer

import hashweave as hw
from hashweave.cli import options
from hashweave.cli.console import reporting
from hashweave.errors import InputError

_Histories = Annotated[
    list[Any], options.files_argument("HISTORY...", "Rows of a user and an item, as for train.")
]


@options.with_settings(*options.PARSING)
def recommend(
    config: Any,
    folder: options.ModelFolder,
    files: _Histories,
    k: Annotated[int, typer.Option("-k", "--k", min=1, help="Items for each user.")] = 10,
    out: options.OutFile = None,
    include_seen: Annotated[bool, typer.Option("--include-seen", help="Hide no item of a history.")] = False,
    allow: Annotated[
        Any, options.path_option("FILE", "Only the items in this file's column of items.")
    ] = None,
    deny: Annotated[Any, options.path_option("FILE", "None of the items in this file's.")] = None,
    similar: Annotated[bool, typer.Option("--similar", help="For each item, list those like it.")] = False,
    device: options.Device = "auto",
) -> None:
    """Print each user's best items as CSV: user, item, rank and score."""
    from hashweave.data.dataset import Dataset
    from hashweave.data.sources.pipe import with_pipes
    from hashweave.io.model_folder import model_files
    from hashweave.serving.retriever import Retriever
    from hashweave.serving.tables import Format, Writer

    loaded = hw.load(folder, options.resolve_device(device))
    if not isinstance(loaded, Retriever):
        problem = f"{folder} holds a model of --task {loaded.model.schema.task}, which scores rows"
        raise InputError(f"{problem}. Use predict on it, or train with --task recommend")
    form = Format.of(out)
    if similar and (include_seen or allow or deny):
        raise InputError("--similar takes none of --include-seen, --allow and --deny")
    retriever = Retriever(loaded.model, config.data)
    with reporting(bar=False):
        rows = Dataset(with_pipes(files), config.data, loaded.model.schema)
        allowed, denied = (
            path and Dataset(with_pipes([path]), config.data, loaded.model.schema) for path in (allow, deny)
        )
        inputs = [path for dataset in (rows, allowed, denied) if dataset for path in dataset.paths]
        with options.destination(out, [*inputs, *model_files(folder)]) as file:
            tables = (
                iter([retriever.neighbours(rows, k)])
                if similar
                else retriever.recommendations(rows, k, not include_seen, allowed, denied)
            )
            Writer(form).write(tables, file)
