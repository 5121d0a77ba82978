"""The model that a training starts from: a new one, or an earlier one that takes in new ids."""

import warnings
from collections.abc import Iterator

import numpy as np
import torch

from hashweave.data.batch import Batch
from hashweave.data.cache import RowSource
from hashweave.data.feed import pass_over
from hashweave.models.click import ClickModel
from hashweave.models.linear import LinearModel
from hashweave.models.numbers import NumberTransform
from hashweave.schemes.admission import Admission, FullFilterWarning
from hashweave.serving.folder import AnyModel
from hashweave.sizes import format_size
from hashweave.training import linear
from hashweave.training.caching import Survey
from hashweave.training.recipe import Run
from hashweave.training.sizing import (
    admit_frequent_ids,
    admit_new_ids,
    architecture_for,
    check_room,
    grown_architecture,
)
from hashweave.training.watcher import Watcher


def _finish(batches: Iterator[Batch]) -> None:
    for _ in batches:
        pass


def _start_at_the_base_rates(model: AnyModel, data: Survey) -> None:
    """That keeps the first steps from bending every weight towards them."""
    weights = data.class_weights  # of a class, all rows may weigh 0
    logs = torch.from_numpy(np.log(np.maximum(weights, weights[weights > 0].min() / 2)))
    bias = model.keys.bias if isinstance(model, LinearModel) else model.network.head.bias
    assert bias is not None
    bias.data.copy_(logs[1] - logs[0] if len(logs) == 2 else logs - logs.mean())


def _click_model(run: Run, data: Survey, watcher: Watcher) -> ClickModel:
    watcher.start_stage("counting ids", None)
    schema, numbers = data.schema, NumberTransform(len(data.schema.number_inputs))
    batches = numbers.fitting(data.batches())
    admission = admit_frequent_ids(schema, batches, run.budget, run.seed) if schema.id_tables else None
    _finish(batches)
    count, size = (0, 0) if admission is None else (admission.count, admission.nbytes)
    architecture = architecture_for(run.network, run.shape, run.budget - size, count)
    check_room(architecture.memory_numel, run.device)
    torch.manual_seed(run.seed)
    model = ClickModel(schema, architecture, run.seed)
    model.numbers = numbers
    _start_at_the_base_rates(model, data)
    if admission is not None:
        model.embeddings.admission = admission
        watcher.note(
            f"{count:,} frequent ids, in a filter of {format_size(size)}, share "
            f"{architecture.memory_numel:,} {architecture.precision} weights. Others read a default"
        )
    return model


def fit_numbers_and_bias(model: AnyModel, data: Survey) -> None:
    """Fits its transforms of numbers, and its bias."""
    if data.schema.number_inputs:
        batches = data.batches()
        for transform in model.children():
            if isinstance(transform, NumberTransform):
                batches = transform.fitting(batches)
        _finish(batches)
    _start_at_the_base_rates(model, data)


def new_model(run: Run, data: Survey, watcher: Watcher) -> AnyModel:
    if run.network != "linear":
        return _click_model(run, data, watcher)
    fit_numbers_and_bias(model := linear.linear_model(run, data, watcher), data)
    return model


def _take_in(model: ClickModel, run: Run, rows: RowSource, watcher: Watcher) -> Admission:
    """Admits the rows' frequent ids, and grows the memory for them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FullFilterWarning)
        admission = admit_new_ids(model, pass_over(rows, run.device), run.budget, is_night=run.is_night)
    for warning in caught:
        if warning.category is FullFilterWarning and run.is_night:
            watcher.note(str(warning.message))
    model.embeddings.admission = admission
    architecture = grown_architecture(model, run.budget - admission.nbytes, admission.count)
    check_room(architecture.memory_numel, run.device)
    if architecture != model.architecture:
        model.grow(architecture)
    return admission


def continued(model: AnyModel, run: Run, data: Survey, watcher: Watcher) -> AnyModel:
    """An earlier model, grown into its budget as far as the new rows need."""
    model.schema = data.schema
    watcher.start_stage("counting ids", None)
    if isinstance(model, LinearModel):
        return linear.extended(model, run, data, watcher)
    numel = model.architecture.memory_numel
    check_room(numel, run.device)
    previous = model.embeddings.admission
    if previous is None:
        return model
    admission = _take_in(model, run, data.training, watcher)
    watcher.note(
        f"the filter holds {admission.count:,} frequent ids, and held {previous.count:,}. "
        f"The memory has {model.architecture.memory_numel:,} weights, and had {numel:,}"
    )
    return model


def with_the_held_out_ids(model: AnyModel, run: Run, data: Survey, watcher: Watcher) -> AnyModel:
    if isinstance(model, ClickModel) and model.embeddings.admission is not None:
        watcher.start_stage("counting ids", None)
        _take_in(model, run, data.all_rows, watcher)
    return model
