import contextlib
import signal
from typing import Annotated, Any

import typer

from hashweave.cli import options
from hashweave.cli.console import reporting
from hashweave.sizes import format_size
from hashweave.terminal import printable

_Steps = Annotated[int | None, typer.Option(min=1, metavar="STEPS", help="By default, about once a minute.")]


@options.with_settings()
def train(
    config: Any,
    files: options.Files,
    out: Annotated[Any, options.path_option("DIR", "The folder to save the model in.")],
    valid: options.Valid = None,
    device: options.Device = "auto",
    init_from: Annotated[Any, options.path_option("DIR", "Train this saved model further.")] = None,
    log_dir: Annotated[Any, options.path_option("DIR", "Write the evaluations for TensorBoard.")] = None,
    checkpoint_every: _Steps = None,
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
    listed = sum(tensor.nbytes for tensor in trained.training_state.values())
    ids = f" They are learned codes, and {format_size(listed)} more are for --init-from alone."
    catalogue = getattr(trained, "catalogue", None)
    names = "" if catalogue is None else f"{format_size(catalogue.nbytes)} of {len(catalogue):,} items' ids, "
    print(
        f"Saved {out}: {format_size(trained.embedding_bytes)} of embeddings, {names}"
        f"{format_size(trained.model_bytes)} in all.{ids if listed else ''}\n"
        f"Validation at epoch {trained.record['best_epoch']:.2f} of {result.history[-1]['epoch']:.2f}: "
        f"{printable(task_for(trained.schema).summary(metrics))}{calibration}.\n"
        f"{result.samples_per_second:,.0f} samples/s on {where}. "
        f"Training took {format_size(trained.record['training_bytes'])} of memory for the embeddings."
    )
