from typing import Annotated, Any

import typer

from hashweave.cli import options
from hashweave.cli.console import reporting
from hashweave.errors import InputError


@options.with_settings("model", "epochs", *options.COLUMNS, "multi", *options.PARSING)
def sweep(
    config: Any,
    files: options.Files,
    budgets: Annotated[str, typer.Option(metavar="SIZES", help="Bytes for all embeddings: 1MB,10MB.")],
    out: Annotated[Any, options.path_option("DIR", "The folder for the CSV and the plot.")],
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each method at each budget.")] = 3,
    valid: options.Valid = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Compare validation AUC over budgets, beside the hashing trick and a frequency cut-off."""
    from hashweave.cli.torchrun import launched_count
    from hashweave.config import configure
    from hashweave.training.job import Job
    from hashweave.training.sweep import as_table, run_sweep

    if launched_count() > 1:
        raise InputError("sweep runs in one process. Start it without torchrun")
    sizes = sorted({configure({"budget": text}).model.budget for text in budgets.split(",")})
    with reporting() as bar:
        job = Job(files, valid, config, options.resolve_device(device), [bar])
        results = run_sweep(job, sizes, seeds, out, overwrite)
    print(as_table(results))
