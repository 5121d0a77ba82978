from pathlib import Path
from typing import Annotated

import typer

from hashweave.cli import options
from hashweave.cli.progress import progress_bar
from hashweave.sizes import format_size

_MOST_WIDTH = 2**14


def _widths(text: str | None, flag: str) -> list[int] | None:
    if text is None:
        return None
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and 0 < int(part) <= _MOST_WIDTH for part in parts):
        message = f"{text!r} is not a list of widths from 1 to {_MOST_WIDTH:,}, such as 512,256"
        raise typer.BadParameter(message, param_hint=flag)
    return list(map(int, parts))


def train(
    files: options.Files,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to save the model in.")],
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Bytes for all embeddings; by default 64MB.")
    ] = None,
    model: options.Model = None,
    label: options.Label = None,
    valid: options.Valid = None,
    epochs: Annotated[
        int | None,
        typer.Option(min=1, help="At most; by default 20. It stops once validation stops improving."),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(min=0, max=2**63 - 1, help="For weights, hashes and shuffling; by default 0."),
    ] = None,
    device: options.Device = "auto",
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, help="Rows in a step, over all ranks. By default it follows the data."),
    ] = None,
    dim: Annotated[
        int | None, typer.Option(min=1, max=_MOST_WIDTH, help="The length of an id's vector; by default 16.")
    ] = None,
    bottom: Annotated[
        str | None,
        typer.Option(metavar="WIDTHS", help="dlrm's hidden layers for the numbers; by default 64."),
    ] = None,
    top: Annotated[
        str | None,
        typer.Option(metavar="WIDTHS", help="The hidden layers before the logit; by default 256,128."),
    ] = None,
    numeric: options.Numeric = None,
    categorical: options.Categorical = None,
    multi: options.Multi = None,
    weight: options.Weight = None,
    drop: options.Drop = None,
    decimal: options.Decimal = None,
    date_order: options.DateOrder = None,
    skip_bad_rows: options.SkipBadRows = False,
    init_from: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Train this saved model further.")
    ] = None,
    checkpoint_every: Annotated[
        int | None, typer.Option(min=1, metavar="STEPS", help="By default, about once a minute.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the checkpoint in --out, if there is one.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a model or checkpoint already in --out.")
    ] = False,
) -> None:
    """Train a model on files, and save it. Under torchrun, the ranks share the work."""
    from hashweave.data.inference.flags import ColumnFlags
    from hashweave.ranks import joined, own_device
    from hashweave.training import job
    from hashweave.training.plan import Request
    from hashweave.training.shape import Shape
    from hashweave.training.source import Source

    columns = ColumnFlags(
        label, numeric or (), categorical or (), drop or (), multi or (), weight, date_order
    )
    source = Source(files, valid or (), columns, skip_bad_rows, decimal)
    size = None if budget is None else options.size_of(budget, "--budget")
    place, network = own_device(options.resolve_device(device)), model and model.value
    shape = Shape(dim, _widths(bottom, "--bottom"), _widths(top, "--top"))
    request = Request(
        place, size, network, epochs=epochs, seed=seed, init_from=init_from,
        checkpoint_every=checkpoint_every, resume=resume, overwrite=overwrite, batch_size=batch_size,
        shape=shape,
    )  # fmt: skip
    with joined(place) as ranks, progress_bar(silent=not ranks.is_first) as bar:
        result = job.train(source, request, out, bar, ranks)
    if not ranks.is_first:
        return
    if result is None:
        print(f"{out} already holds the model of this training.")
        return
    trained, outcome = result
    metrics, where = outcome.validation, place if ranks.size == 1 else f"{ranks.size} ranks ({place.type})"
    calibration = "" if metrics.calibration is None else f", calibration {metrics.calibration:.3f}"
    print(
        f"Saved {out}: {format_size(trained.embedding_bytes)} of embeddings, "
        f"{format_size(trained.model_bytes)} in all.\n"
        f"Validation at epoch {outcome.best_epoch:.2f} of {outcome.epochs_run:.2f}: {metrics.headline}, "
        f"log loss {metrics.logloss:.4f}{calibration}.\n"
        f"{outcome.samples_per_second:,.0f} samples/s on {where}."
    )
