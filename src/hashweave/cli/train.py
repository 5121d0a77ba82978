import contextlib
import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from hashweave.cli import options
from hashweave.cli.console import reporting
from hashweave.cli.options import option
from hashweave.sizes import format_size


def train(
    context: typer.Context,
    files: options.Files,
    out: Annotated[Any, options.path_option("DIR", "The folder to save the model in.")],
    budget: Annotated[str | None, option("SIZE", "Bytes for all embeddings; by default 64MB.")] = None,
    task: Annotated[str | None, option("NAME", "What to predict; by default, classify.")] = None,
    model: options.Model = None,
    label: options.Label = None,
    classes: Annotated[
        list[str] | None, option("NAME", "Once for each class. By default the rows tell.")
    ] = None,
    valid: options.Valid = None,
    epochs: options.Epochs = None,
    patience: Annotated[
        int | None, option("N", "Evaluations without a gain that end it; by default 4.")
    ] = None,
    seed: Annotated[int | None, option("N", "For weights, hashes and shuffling; by default 0.")] = None,
    device: options.Device = "auto",
    batch_size: Annotated[int | None, option("N", "Rows in a step. By default it follows the data.")] = None,
    learning_rate: Annotated[float | None, option("RATE", "Of all weights but the embeddings.")] = None,
    embedding_learning_rate: Annotated[float | None, option("RATE", "Of the embeddings.")] = None,
    l2: Annotated[float | None, option("SIZE", "The penalty on the embeddings' squared norm.")] = None,
    dim: Annotated[int | None, option("N", "The length of an id's vector; by default 16.")] = None,
    top: Annotated[str | None, option("WIDTHS", "The hidden layers; by default 256,128.")] = None,
    bottom: Annotated[str | None, option("WIDTHS", "dlrm's layers for the numbers; by default 64.")] = None,
    cross_layers: Annotated[int | None, option("N", "dcn's count of cross layers; by default 2.")] = None,
    cross_rank: Annotated[int | None, option("N", "Their rank; by default 64.")] = None,
    numeric: options.Numeric = None,
    categorical: options.Categorical = None,
    multi: options.Multi = None,
    weight: options.Weight = None,
    drop: options.Drop = None,
    decimal: options.Decimal = None,
    date_order: options.DateOrder = None,
    encoding: options.Encoding = None,
    skip_bad_rows: options.SkipBadRows = None,
    init_from: Annotated[Any, options.path_option("DIR", "Train this saved model further.")] = None,
    log_dir: Annotated[Path | None, option("DIR", "Write each evaluation there, for TensorBoard.")] = None,
    checkpoint_every: Annotated[
        int | None, typer.Option(min=1, metavar="STEPS", help="By default, about once a minute.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from any checkpoint in --out.")] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a model on files, and save it. Under torchrun, the ranks share the work."""
    from hashweave.cli.signals import SignalHandler
    from hashweave.cli.torchrun import joined, local_device
    from hashweave.tasks import task_for
    from hashweave.training.callbacks import Interrupted, TensorBoard
    from hashweave.training.job import Job
    from hashweave.training.resume import Output, fit_in_folder

    config = options.config_of(context)
    place = local_device(options.resolve_device(device))
    with joined(place) as ranks, reporting(silent=not ranks.is_first) as bar, contextlib.ExitStack() as stack:
        signals = stack.enter_context(contextlib.closing(SignalHandler()))
        callbacks = [bar, signals]
        if log_dir is not None and ranks.is_first:
            callbacks.append(stack.enter_context(contextlib.closing(TensorBoard(log_dir))))
        try:
            job = Job(files, valid, config, place, callbacks, ranks)
            result = fit_in_folder(job, Output(out, init_from, checkpoint_every, resume, overwrite))
        except Interrupted as stop:
            if ranks.is_first:
                typer.echo(f"{stop}. The same command with --resume goes on from there", err=True)
            raise SystemExit(128 + (signals.received or signal.SIGTERM)) from None
    if not ranks.is_first:
        return
    if result is None:
        print(f"{out} already holds the model of this training.")
        return
    trained = result.model
    metrics = trained.record["validation"]
    calibration = f", calibration {metrics['calibration']:.3f}" if metrics.get("calibration") else ""
    where = place if ranks.size == 1 else f"{ranks.size} ranks ({place.type})"
    print(
        f"Saved {out}: {format_size(trained.embedding_bytes)} of embeddings, "
        f"{format_size(trained.model_bytes)} in all.\n"
        f"Validation at epoch {trained.record['best_epoch']:.2f} of {result.history[-1]['epoch']:.2f}: "
        f"{task_for(trained.schema).summary(metrics)}{calibration}.\n"
        f"{result.samples_per_second:,.0f} samples/s on {where}."
    )
