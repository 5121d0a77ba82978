from pathlib import Path
from typing import Annotated

import typer

from hashweave.cli import options
from hashweave.cli.progress import progress_bar
from hashweave.sizes import format_size


def train(
    files: options.Files,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to save the model in.")],
    budget: Annotated[str, typer.Option(metavar="SIZE", help="Bytes for all embeddings together.")] = "64MB",
    model: options.Model = options.Network.dcn,
    label: options.Label = "label",
    valid: options.Valid = None,
    epochs: options.Epochs = 20,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For weights, hashes and shuffling.")] = 0,
    device: options.Device = "auto",
    numeric: options.Numeric = None,
    categorical: options.Categorical = None,
    drop: options.Drop = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model already in --out.")] = False,
) -> None:
    """Train a click model on files, and save it."""
    from hashweave.training import job
    from hashweave.training.source import Source

    source = Source(files, valid or (), label, numeric or (), categorical or (), drop or ())
    run = job.Run(
        options.size_of(budget, "--budget"), model.value, epochs, seed, options.resolve_device(device)
    )
    with progress_bar() as bar:
        trained, outcome = job.train(source, run, out, overwrite, bar)
    metrics = outcome.validation
    print(
        f"Saved {out}: {format_size(trained.embedding_bytes)} of embeddings, "
        f"{format_size(trained.model_bytes)} in all.\n"
        f"Validation at epoch {outcome.best_epoch:.2f} of {outcome.epochs_run:.2f}: AUC {metrics.auc:.4f}, "
        f"log loss {metrics.logloss:.4f}, calibration {metrics.calibration:.3f}.\n"
        f"{outcome.samples_per_second:,.0f} samples/s on {run.device}."
    )
