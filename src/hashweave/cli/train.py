import enum
from pathlib import Path
from typing import Annotated

import typer

from hashweave.cli.options import Device, Files, resolve_device
from hashweave.cli.progress import progress_bar
from hashweave.sizes import format_size, parse_size


class Network(enum.StrEnum):
    dcn = "dcn"
    dlrm = "dlrm"


def train(
    files: Files,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to save the model in.")],
    budget: Annotated[str, typer.Option(metavar="SIZE", help="Bytes for all embeddings together.")] = "64MB",
    model: Annotated[Network, typer.Option(help="The network on top of the embeddings.")] = Network.dcn,
    label: Annotated[str, typer.Option(metavar="COL", help="The column of 0s and 1s to predict.")] = "label",
    valid: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Validation rows. By default, a tenth of the input."),
    ] = None,
    epochs: Annotated[
        int, typer.Option(min=1, help="At most; it stops once validation stops improving.")
    ] = 20,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For weights, hashes and shuffling.")] = 0,
    device: Device = "auto",
    numeric: Annotated[list[str] | None, typer.Option(metavar="COLS", help="Read as numbers: a,b,c.")] = None,
    categorical: Annotated[list[str] | None, typer.Option(metavar="COLS", help="Read as ids.")] = None,
    drop: Annotated[list[str] | None, typer.Option(metavar="COLS", help="Leave out.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model already in --out.")] = False,
) -> None:
    """Train a click model on files, and save it."""
    from hashweave.training import job

    try:
        budget_bytes = parse_size(budget)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--budget") from error
    settings = job.Job(
        files=files,
        out=out,
        budget=budget_bytes,
        network=model.value,
        epochs=epochs,
        seed=seed,
        device=resolve_device(device),
        valid=valid or (),
        overwrite=overwrite,
        label=label,
        numeric=numeric or (),
        categorical=categorical or (),
        drop=drop or (),
    )
    with progress_bar() as bar:
        trained, outcome = job.train(settings, bar)
    metrics = outcome.validation
    print(
        f"Saved {out}: {format_size(trained.embedding_bytes)} of embeddings, "
        f"{format_size(trained.model_bytes)} in all.\n"
        f"Validation at epoch {outcome.best_epoch:.2f} of {outcome.epochs_run:.2f}: AUC {metrics.auc:.4f}, "
        f"log loss {metrics.logloss:.4f}, calibration {metrics.calibration:.3f}.\n"
        f"{outcome.samples_per_second:,.0f} samples/s on {settings.device}."
    )
