"""From files to a saved model."""

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from hashweave.errors import InputError
from hashweave.models.click import ClickModel
from hashweave.serving.folder import check_destination, save_model
from hashweave.sizes import format_size
from hashweave.training import curves
from hashweave.training.loop import Outcome, Recipe, Watcher, fit, recipe_for
from hashweave.training.outputs import check_outputs
from hashweave.training.sizing import admit_frequent_ids, architecture_for, check_budget
from hashweave.training.source import Data, Source, cached

# The weights, their gradient, two moments, the average, and the best average before and after a check.
_COPIES_OF_THE_MEMORY = 7


@dataclass(frozen=True)
class Run:
    budget: int
    network: str
    epochs: int
    seed: int
    device: torch.device


def check_room(numel: int, device: torch.device) -> None:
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


def default_model(run: Run, data: Data, watcher: Watcher) -> ClickModel:
    watcher.start_stage("counting ids", None)
    admission = admit_frequent_ids(data.training, data.schema, run.budget, run.seed)
    architecture = architecture_for(run.network, run.budget - admission.nbytes, admission.count)
    check_room(architecture.memory_numel, run.device)
    watcher.note(
        f"{admission.count:,} frequent ids, in a filter of {format_size(admission.nbytes)}, share "
        f"{architecture.memory_numel:,} {architecture.precision} weights. Others read their column's default"
    )
    torch.manual_seed(run.seed)
    model = ClickModel(data.schema, architecture, run.seed)
    model.embeddings.admission = admission
    return model


def fit_afresh(model: ClickModel, run: Run, data: Data, watcher: Watcher) -> tuple[Recipe, Outcome]:
    training = data.training
    model.numbers.fit(torch.from_numpy(rows["numbers"].copy()) for rows in training.in_order())
    # Starting at the base rate keeps the first steps from bending every weight towards it.
    model.network.head.bias.data.fill_(math.log(training.positives / (training.count - training.positives)))
    recipe = recipe_for(training.count, run.epochs, run.seed)
    return recipe, fit(model.to(run.device), training, data.validation, recipe, watcher)


def train(
    source: Source, run: Run, out: Path, overwrite: bool, watcher: Watcher
) -> tuple[ClickModel, Outcome]:
    check_destination(out, overwrite)
    check_outputs(out, curves.NAMES, overwrite, source)
    check_budget(run.budget)
    with cached(source, watcher) as data:
        model = default_model(run, data, watcher)
        recipe, outcome = fit_afresh(model, run, data, watcher)
        record = dataclasses.asdict(recipe) | {
            "budget": run.budget,
            "device": str(run.device),
            "rows": data.training.count,
            "best_epoch": outcome.best_epoch,
            "validation": outcome.validation._asdict(),
        }
        save_model(model, out, record)
        curves.write_curves(out, outcome, model, data.validation, watcher)
    return model, outcome
