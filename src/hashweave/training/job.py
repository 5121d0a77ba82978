"""From files to a saved model."""

import dataclasses
import itertools
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from hashweave.data.cache import RowCache
from hashweave.data.layout import DEFAULT_LABEL, detect_layout
from hashweave.data.rows import Rows, read_rows, row_dtype
from hashweave.data.schema import Schema, infer_schema
from hashweave.data.split import MOST_VALIDATION_ROWS, hold_out
from hashweave.errors import InputError
from hashweave.models.click import ClickModel
from hashweave.serving.folder import check_destination, save_model
from hashweave.sizes import format_size
from hashweave.training.loop import Outcome, Watcher, fit, recipe_for
from hashweave.training.metrics import require_both_classes
from hashweave.training.sizing import admit_frequent_ids, architecture_for, check_budget

# The weights, their gradient, two moments, the average, and the best average before and after a check.
_COPIES_OF_THE_MEMORY = 7


@dataclass(frozen=True)
class Job:
    files: Sequence[Path]
    out: Path
    budget: int
    network: str
    epochs: int
    seed: int
    device: torch.device
    valid: Sequence[Path] = ()
    overwrite: bool = False
    label: str = DEFAULT_LABEL
    numeric: Sequence[str] = ()
    categorical: Sequence[str] = ()
    drop: Sequence[str] = ()


def _first_rows(stream: Iterable[Rows], most: int, watcher: Watcher) -> Iterator[Rows]:
    left = most
    for rows in stream:
        yield rows[:left]
        left -= len(rows)
        if left < 0:
            watcher.note(f"validating on the first {most:,} rows of --valid alone")
            return


def _fill(job: Job, schema: Schema, training: RowCache, validation: RowCache, watcher: Watcher) -> None:
    streams = [(training, read_rows(job.files, schema))]
    if job.valid:
        streams.insert(
            0, (validation, _first_rows(read_rows(job.valid, schema), MOST_VALIDATION_ROWS, watcher))
        )
    watcher.start_stage("reading", None)
    for cache, stream in streams:
        for rows in stream:
            cache.append(rows)
            watcher.advance(len(rows))
    require_both_classes("training rows", training.positives, training.count)
    origin = "from --valid" if job.valid else hold_out(training, validation)
    require_both_classes(
        "validation rows",
        validation.positives,
        validation.count,
        "Give more rows, or name others with --valid.",
    )
    watcher.note(f"{training.count:,} training rows; {validation.count:,} validation rows, {origin}")


def _check_room(numel: int, device: torch.device) -> None:
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if _COPIES_OF_THE_MEMORY * 4 * numel > room:
        raise InputError(
            f"training holds {_COPIES_OF_THE_MEMORY} copies of a memory of {format_size(4 * numel)}, "
            f"and {device} has {format_size(room)}. Lower --budget"
        )


def _fresh_model(job: Job, schema: Schema, training: RowCache, watcher: Watcher) -> ClickModel:
    watcher.start_stage("counting ids", None)
    admission = admit_frequent_ids(training, schema, job.budget, job.seed)
    architecture = architecture_for(job.network, job.budget - admission.nbytes, admission.count)
    _check_room(architecture.memory_numel, job.device)
    watcher.note(
        f"{admission.count:,} frequent ids, in a filter of {format_size(admission.nbytes)}, share "
        f"{architecture.memory_numel:,} {architecture.precision} weights. Others read their column's default"
    )
    torch.manual_seed(job.seed)
    model = ClickModel(schema, architecture, job.seed)
    model.embeddings.admission = admission
    model.numbers.fit(torch.from_numpy(rows["numbers"].copy()) for rows in training.in_order())
    # Starting at the base rate keeps the first steps from bending every weight towards it.
    model.network.head.bias.data.fill_(math.log(training.positives / (training.count - training.positives)))
    return model


def train(job: Job, watcher: Watcher) -> tuple[ClickModel, Outcome]:
    check_destination(job.out, job.overwrite)
    check_budget(job.budget)
    layouts = [detect_layout(path) for path in job.files]
    schema = infer_schema(layouts[0], job.label, job.numeric, job.categorical, job.drop)
    watcher.note(f"numbers: {', '.join(schema.numeric) or 'none'}\nids: {', '.join(schema.categorical)}")
    if unused := set(itertools.chain(*(layout.columns for layout in layouts))) - set(layouts[0].columns):
        watcher.note(f"left out, since {job.files[0]} lacks them: {', '.join(sorted(unused))}")

    with tempfile.TemporaryFile() as training_file, tempfile.TemporaryFile() as validation_file:
        training, validation = (
            RowCache(file, row_dtype(schema)) for file in (training_file, validation_file)
        )
        _fill(job, schema, training, validation, watcher)
        model = _fresh_model(job, schema, training, watcher)
        recipe = recipe_for(training.count, job.epochs, job.seed)
        outcome = fit(model.to(job.device), training, validation, recipe, watcher)

    record = dataclasses.asdict(recipe) | {
        "budget": job.budget,
        "device": str(job.device),
        "rows": training.count,
        "best_epoch": outcome.best_epoch,
        "validation": outcome.validation._asdict(),
    }
    save_model(model, job.out, record)
    return model, outcome
