from pathlib import Path
from typing import Annotated

import typer

from hashweave.cli import options
from hashweave.cli.progress import progress_bar
from hashweave.errors import InputError


def sweep(
    files: options.Files,
    budgets: Annotated[str, typer.Option(metavar="SIZES", help="Bytes for all embeddings: 1MB,10MB.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the CSV and the plot.")],
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each method at each budget.")] = 3,
    model: options.Model = None,
    label: options.Label = None,
    valid: options.Valid = None,
    epochs: Annotated[int, typer.Option(min=1, help="At most, for each run.")] = 20,
    device: options.Device = "auto",
    numeric: options.Numeric = None,
    categorical: options.Categorical = None,
    multi: options.Multi = None,
    weight: options.Weight = None,
    drop: options.Drop = None,
    decimal: options.Decimal = None,
    date_order: options.DateOrder = None,
    skip_bad_rows: options.SkipBadRows = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a sweep already in --out.")] = False,
) -> None:
    """Compare validation AUC over budgets, beside the hashing trick and a frequency cut-off."""
    from hashweave.data.inference.flags import ColumnFlags
    from hashweave.ranks import launched_count
    from hashweave.training import sweep_report
    from hashweave.training.recipe import Run
    from hashweave.training.source import Source
    from hashweave.training.sweep import run_sweep

    if launched_count() > 1:
        raise InputError("sweep runs in one process. Start it without torchrun")
    sizes = sorted({options.size_of(text, "--budgets") for text in budgets.split(",")})
    network, place = model.value if model else "", options.resolve_device(device)
    runs = [Run(size, network, epochs, seed, place) for seed in range(seeds) for size in sizes]
    columns = ColumnFlags(
        label, numeric or (), categorical or (), drop or (), multi or (), weight, date_order
    )
    source = Source(files, valid or (), columns, skip_bad_rows, decimal)
    with progress_bar() as bar:
        results = run_sweep(source, runs, out, overwrite, bar)
    print(sweep_report.as_table(results))
