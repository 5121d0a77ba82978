import itertools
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
    out: Annotated[Any, options.path_option("FILE", "Write here, as Parquet if it ends in .parquet.")] = None,
    include_seen: Annotated[bool, typer.Option("--include-seen", help="Hide no item of a history.")] = False,
    allow: Annotated[
        Any, options.path_option("FILE", "Only the items in this file's column of items.")
    ] = None,
    deny: Annotated[Any, options.path_option("FILE", "None of the items in this file's.")] = None,
    similar: Annotated[bool, typer.Option("--similar", help="For each item, list those like it.")] = False,
    device: options.Device = "auto",
) -> None:
    """Print each user's best items as CSV: user, item, rank and score."""
    import pyarrow.parquet as pq

    from hashweave.data.dataset import Dataset
    from hashweave.io.model_folder import model_files
    from hashweave.serving.lines import as_csv
    from hashweave.serving.retriever import Retriever

    loaded = hw.load(folder, options.resolve_device(device))
    if not isinstance(loaded, Retriever):
        problem = f"{folder} holds a model of --task {loaded.model.schema.task}, which scores rows"
        raise InputError(f"{problem}. Use predict on it, or train with --task recommend")
    if out is not None and out.suffix.lower() not in ("", ".csv", ".txt", ".parquet"):
        raise InputError(f"--out writes CSV or Parquet, so {out} must end in .csv or .parquet")
    if similar and (include_seen or allow or deny):
        raise InputError("--similar takes none of --include-seen, --allow and --deny")
    retriever = Retriever(loaded.model, config.data)
    with reporting(bar=False):
        rows = Dataset(files, config.data, loaded.model.schema)
        allowed, denied = (
            path and Dataset([path], config.data, loaded.model.schema) for path in (allow, deny)
        )
        inputs = [path for dataset in (rows, allowed, denied) if dataset for path in dataset.paths]
        with options.destination(out, [*inputs, *model_files(folder)]) as file:
            tables = (
                iter([retriever.neighbours(rows, k)])
                if similar
                else retriever.recommendations(rows, k, not include_seen, allowed, denied)
            )
            if out is None or out.suffix.lower() != ".parquet":
                file.writelines(map(str.encode, as_csv(tables)))
                file.flush()
                return
            first = next(tables)
            with pq.ParquetWriter(file, first.schema) as writer:
                for table in itertools.chain([first], tables):
                    writer.write_table(table)
