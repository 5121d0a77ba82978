"""Sizes a linear model to the keys and the budget, and scales libsvm's values."""

import dataclasses
import math

import numpy as np
import torch

from hashweave.data.cache import RowSource
from hashweave.data.rows import Rows
from hashweave.errors import InputError, on_scratch
from hashweave.models.linear import (
    BYTES_PER_CENTRE,
    MOST_SLOTS,
    LinearArchitecture,
    LinearModel,
    bytes_per_slot,
    output_count,
)
from hashweave.models.precision import LEAST_EXPONENT
from hashweave.schemes.counting import count_keys
from hashweave.schemes.hashing import mix_all
from hashweave.training.caching import Data, Survey
from hashweave.training.recipe import Recipe, Run
from hashweave.training.sizing import check_room
from hashweave.training.watcher import Watcher

_SLOTS_PER_KEY, _SPARE_KEYS = 32, 100  # more room than this spares few collisions
_COPIES = 4  # the weights, Adagrad's sums, and the best weights before and after a check
_ROWS_FOR_CENTRES = 5000
_EARLIER_SQUARES = 10 * 0.2  # days, times the mean square of a row's error
_CPU = torch.device("cpu")


def _count_distinct(training: RowSource) -> int:
    batches = (
        mix_all(ids.view(np.uint64) + np.uint64(index))
        for rows in training.in_order()
        for index, ids in enumerate(rows.id_columns())
    )
    with on_scratch("count the ids"):
        return sum(map(len, count_keys(batches)))


def _key_range(training: RowSource) -> tuple[int, bool]:
    """libsvm's highest key, and whether its values are counts."""
    highest, ones, are_whole = 0, 0, True
    for rows in training.in_order():
        values = rows.entries["value"]
        highest = max(highest, int(rows.entries["key"].view(np.uint64).max(initial=0)))
        are_whole = are_whole and bool(((values > 0) & (values == np.floor(values))).all())
        ones += int(np.count_nonzero(values == 1))
    return highest, are_whole and bool(ones >= 0.3 * training.entry_count)


def _centres(training: RowSource, takes_logs: bool, most: int) -> dict[int, float]:
    """A key such as a year would act as a second bias, and its small changes would hardly be learned."""
    share, generator = _ROWS_FOR_CENTRES / training.count, np.random.default_rng(0)
    rows = Rows.joined([rows[generator.random(len(rows)) < share] for rows in training.in_order()])
    entries = rows.entries[np.argsort(rows.entries["key"], kind="stable")]
    values = np.log1p(entries["value"]) if takes_logs else entries["value"].astype(np.float64)
    keys, starts, counts = np.unique(entries["key"], return_index=True, return_counts=True)
    centres = {}
    for index in np.flatnonzero(counts >= 0.99 * len(rows))[:most]:
        own = values[starts[index] : starts[index] + counts[index]]
        own = own.clip(*np.quantile(own, [0.01, 0.99]))
        if own.min() < own.max() and abs(own.mean()) > own.std():
            centres[int(keys[index])] = float(own.mean())
    return centres


def _slots(highest: int, room: int, data: Survey, watcher: Watcher, taken: int = 0) -> tuple[int, int | None]:
    """Their count, and that of the keys which are hashed into them, if any are."""
    if room < (size := bytes_per_slot(data.schema)):
        raise InputError(f"a budget of {room} bytes is too small: one key takes {size}")
    most = min(room // size, MOST_SLOTS)
    if data.schema.sparse and highest < most:
        watcher.note(f"keys 0 to {highest:,} have weights of their own")
        return highest + 1, None
    distinct = _count_distinct(data.all_rows)
    slots = min(most, taken + _SLOTS_PER_KEY * (distinct + _SPARE_KEYS))
    if data.schema.sparse:
        watcher.note(
            f"keys reach {highest:,}, which is more than the budget holds. "
            f"Those from {slots:,} on are hashed into the same {slots:,} slots"
        )
    else:
        watcher.note(f"{distinct:,} ids are hashed into {slots:,} slots")
    return slots, distinct


def _scale_untrained_keys(model: LinearModel, training: RowSource) -> None:
    """By each one's geometric mean, which an outlier hardly moves."""
    sums, counts = torch.zeros(2, model.architecture.slots, dtype=torch.float64)
    for rows in training.in_order():
        bags = rows.inputs(_CPU).bags
        assert bags is not None and bags.values is not None
        slots, values = model.unscaled_pairs(bags.keys, bags.values)
        sums.index_add_(0, slots, values.double().abs().log2().nan_to_num(neginf=0))
        counts.index_add_(0, slots, (values != 0).double())
    exponents = sums.div_(counts).nan_to_num_(0).round_().clamp_(LEAST_EXPONENT, 127).to(torch.int8)
    model.exponents = torch.where(model.keys.weight.any(1), model.exponents, exponents)


def _built(run: Run, data: Survey, architecture: LinearArchitecture) -> LinearModel:
    check_room(architecture.slots * output_count(data.schema), run.device, _COPIES)
    return LinearModel(data.schema, architecture)


def linear_model(run: Run, data: Survey, watcher: Watcher) -> LinearModel:
    """With slots for the held-out rows' keys too, which count for nothing until those are learned."""
    watcher.start_stage("counting keys", None)
    if not data.schema.sparse:
        slots, keys = _slots(0, run.budget, data, watcher)
        return _built(run, data, LinearArchitecture(slots, True, False, run.seed, 0, keys=keys))
    highest, are_counts = _key_range(data.all_rows)
    if are_counts:
        watcher.note("the values are counts, so the model takes their logarithms")
    centres = _centres(data.training, are_counts, most=run.budget // (2 * BYTES_PER_CENTRE))
    slots, keys = _slots(highest, run.budget - len(centres) * BYTES_PER_CENTRE, data, watcher)
    architecture = LinearArchitecture(slots, keys is not None, are_counts, run.seed, len(centres), keys=keys)
    model = _built(run, data, architecture)
    model.centred_keys = torch.tensor(list(centres), dtype=torch.int64)
    model.centres = torch.tensor(list(centres.values()), dtype=torch.float32)
    _scale_untrained_keys(model, data.all_rows)
    return model


def _count_new_keys(model: LinearModel, source: RowSource) -> int:
    """About: from the share of the untrained slots that the rows read."""
    is_read = torch.zeros(model.architecture.slots, dtype=torch.bool)
    for rows in source.in_order():
        is_read[model.entries(*rows.inputs(_CPU)[1:])[0]] = True
    first = model.architecture.first_hashed
    of_untrained = is_read[first:][~model.keys.weight[first:].any(1)]
    if len(of_untrained) < _SPARE_KEYS or of_untrained.all():
        return _count_distinct(source)
    return round(-(len(is_read) - first) * math.log1p(-float(of_untrained.double().mean())))


def _with_more_hashed_slots(model: LinearModel, run: Run, data: Survey, room: int) -> LinearModel:
    """A key's slot is a fraction of their count, so each slot becomes a run of its copies."""
    old = model.architecture
    hashed = old.slots - old.first_hashed
    keys = (hashed // _SLOTS_PER_KEY if old.keys is None else old.keys) + _count_new_keys(
        model, data.all_rows
    )
    first = (old.first_hashed or old.slots) if data.schema.sparse else 0
    most = min(room // bytes_per_slot(data.schema), MOST_SLOTS)
    factor = min(round(_SLOTS_PER_KEY * (keys + _SPARE_KEYS) / hashed), (most - first) // hashed)
    if factor <= 1:
        model.architecture = dataclasses.replace(old, keys=keys)
        return model
    state = model.state_dict()
    for name in ("keys.weight", "exponents"):
        copies = state[name][old.first_hashed :].repeat_interleave(factor, 0)
        state[name] = torch.cat([state[name][:first], copies])
    grown = _built(
        run, data, dataclasses.replace(old, slots=first + factor * hashed, first_hashed=first, keys=keys)
    )
    grown.load_state_dict(state)
    return grown


def extended(model: LinearModel, run: Run, data: Survey, watcher: Watcher) -> LinearModel:
    """An earlier model, with room for new keys."""
    old = model.architecture
    room = run.budget - old.centred * BYTES_PER_CENTRE
    if old.hashes:
        model = _with_more_hashed_slots(model, run, data, room)
        watcher.note(f"keys are hashed into {model.architecture.slots:,} slots, and were into {old.slots:,}")
    elif (highest := _key_range(data.all_rows)[0]) >= old.slots:
        slots, keys = _slots(highest, room, data, watcher, old.slots)
        earlier = model.state_dict()
        model = _built(run, data, dataclasses.replace(old, slots=slots, hashes=keys is not None, keys=keys))
        for name, tensor in model.state_dict().items():
            tensor[: len(earlier[name])] = earlier[name]
    if data.schema.sparse:
        _scale_untrained_keys(model, data.all_rows)
    return model


def steady_trained_weights(
    optimizer: torch.optim.Optimizer, model: LinearModel, data: Data, recipe: Recipe
) -> None:
    """Adagrad's first steps are its largest, and would undo them. So it starts as after ten such days."""
    squares = torch.zeros(model.architecture.slots, device=model.device)
    for rows in data.training.in_order():
        slots, values, _ = model.entries(*rows.inputs(model.device)[1:])
        squares.index_add_(0, slots, values.square())
    squares = torch.from_numpy(data.ranks.sum(squares.cpu().numpy())).to(model.device)
    keys = squares[:, None] * (model.keys.weight != 0)
    for weight in model.parameters():
        seen = keys if weight is model.keys.weight else torch.full_like(weight, data.rows)
        optimizer.state[weight]["sum"] = recipe.first_accumulator + seen * (
            _EARLIER_SQUARES / recipe.batch_size**2
        )
