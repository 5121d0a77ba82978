"""`compress`: plans the memory, builds and fits the hashed layers, and only then changes the model."""

import math
import warnings
from typing import Any

import torch
from torch import nn

from hashweave.compression.choose import LEFT_OUT, Patterns, Weight, check_unwrapped, find_weights, skipped
from hashweave.compression.fit import Target, fit, fit_error, root_mean_square
from hashweave.compression.hugging_face import extend_save_pretrained
from hashweave.compression.meta import InitialValues, adopt, first_values
from hashweave.compression.replace import build_layers, install
from hashweave.compression.report import LOADING_NOTE, Replaced, Report, has_save_pretrained
from hashweave.compression.torchrec import find_collections, install_collection, schemes_for
from hashweave.memory import INITIAL_STD, Memory
from hashweave.nn.linear import default_std
from hashweave.sizes import format_size, parse_size

_MIN_MEMORY = 256  # elements: the smallest default tile of a large layer
_NAMES_IN_A_NOTE = 5


def _target_device(model: nn.Module) -> torch.device:
    """Where a meta model's tensors go: beside its real ones, or to the default device."""
    devices = [*(parameter.device for parameter in model.parameters()), torch.get_default_device()]
    return next((device for device in devices if device.type != "meta"), torch.device("cpu"))


def _memory_bytes(weights: list[Weight], budget: int) -> int:
    kept = sorted(
        (weight for weight in weights if weight.reason not in (None, LEFT_OUT)),
        key=lambda weight: -weight.nbytes,
    )
    kept_bytes = sum(weight.nbytes for weight in kept)
    min_bytes = [_MIN_MEMORY * weight.parameter.element_size() for weight in weights if weight.reason is None]
    if not min_bytes or kept_bytes + min_bytes[0] > budget:
        largest = "; ".join(
            f"{weight.holders[0].name}, {format_size(weight.nbytes)} ({weight.reason})" for weight in kept[:3]
        )
        needed = f", and a memory at least {format_size(min_bytes[0])}" if min_bytes else ""
        raise ValueError(
            f"a budget of {format_size(budget)} is too small: the parameters that cannot be hashed take "
            f"{format_size(kept_bytes)}{needed}. "
            "Raise it, or choose the layers that it is for with include= or exclude=. "
            f"The largest that stay: {largest or 'none'}"
        )
    return budget - kept_bytes


def _target_std(weight: Weight, start: InitialValues) -> float:
    if weight.parameter.is_meta:
        std = start.stds.get(weight.parameter, 0.0)
    else:
        std = root_mean_square(weight.as_matrix)
    if not math.isfinite(std):
        raise ValueError(
            f"{weight.holders[0].name} has NaN or infinite weights, which would spoil the memory"
        )
    if std == 0 and weight.parameter.is_meta and weight.holders[0].is_table:
        return 1.0
    return std or default_std(weight.as_matrix.shape[1])  # with scale 0, a layer could never learn


def _names(weights: list[Weight]) -> str:
    more = f" and {len(weights) - _NAMES_IN_A_NOTE} more" if len(weights) > _NAMES_IN_A_NOTE else ""
    return ", ".join(weight.holders[0].name for weight in weights[:_NAMES_IN_A_NOTE]) + more


def _notes_on_meta(weights: list[Weight], start: InitialValues) -> list[str]:
    """Return the notes on meta tensors, and warn of those that may mean wrong values."""
    blank = [weight for weight in weights if weight.parameter.is_meta]
    caveats = []
    guessed = [w for w in blank if w.parameter not in start.values and w.parameter not in start.stds]
    if guessed:
        caveats.append(f"The initialisers of {_names(guessed)} show no scale, so these get torch's default.")
    frozen = [weight for weight in blank if not weight.parameter.requires_grad]
    if frozen:
        caveats.append(f"{_names(frozen)}: frozen, but built on the meta device. Load their values.")
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=2)
    return (
        ["Meta tensors were initialised by reset_parameters(), not by their constructors.", *caveats]
        if blank
        else []
    )


def _notes(model: nn.Module, hashed: list[Weight]) -> list[str]:
    notes = ["The model needs training now. Build its optimizer after this call."]
    if any(getattr(holder.module, "sparse", False) for weight in hashed for holder in weight.holders):
        notes.append("Embeddings that had sparse=True now give the memory a dense gradient.")
    return notes + [LOADING_NOTE] * has_save_pretrained(model)


def _fitted(memory: Memory, built: dict[Weight, list[Any]]) -> dict[str, Replaced]:
    targets = {w: Target(layers[0], w.as_matrix) for w, layers in built.items() if not w.parameter.is_meta}
    if targets:
        fit(memory.weight, list(targets.values()))
    replaced = {}
    for weight, layers in built.items():
        error = fit_error(memory.weight, targets[weight]) if weight in targets else None
        for holder in weight.holders:
            tied_to = None if holder is weight.holders[0] else weight.holders[0].name
            replaced[holder.name] = Replaced(str(holder.kind), weight.nbytes, error, tied_to, layers[0].scale)
    return replaced


@torch.inference_mode(False)  # its tensors could never be trained
@torch.no_grad()
def compress(
    model: nn.Module, budget: int | str, *, include: Patterns = None, exclude: Patterns = None
) -> Report:
    """Turn a model's embeddings and linear layers into hashed ones on one memory, in place.

    The memory starts as the least-squares fit to the weights. The model needs training afterwards. For a
    model that is trained already, use `quantize`.

    Args:
        model: Any module. It may be on the meta device, wholly or in part, and then gets first values.
        budget: Bytes, as a count or as text such as "100MB", for the memory and the parameters that stay.
        include: The modules to compress, by names with wildcards or by classes, with all within them. By
            default all. What it leaves out does not count against the budget.
        exclude: The modules to leave as they are, in the same form. They do not count either.

    Returns:
        A report with `replaced`, `skipped`, `bytes_before`, `bytes_after`, `memory` and `notes`.

    Raises:
        TypeError: If DistributedDataParallel, FSDP2 or TorchScript already holds the parameters.
        ValueError: If the budget is too small, a pattern matches nothing, or a weight is not finite.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(1000, 32), torch.nn.Linear(32, 1))
        >>> report = hw.compress(model, "16kB")
        >>> list(report.replaced), report.bytes_before, report.bytes_after
        (['0'], 128132, 16000)
        >>> model(torch.tensor([1, 999])).shape
        torch.Size([2, 1])
    """
    check_unwrapped(model, "compress")
    limit = parse_size(budget)
    target_device = _target_device(model)
    weights = find_weights(model, limit, include, exclude, target_device)
    before = sum(weight.nbytes for weight in weights)
    if sum(weight.nbytes for weight in weights if weight.reason != LEFT_OUT) <= limit:
        start = first_values(model, set(), target_device)
        notes = (
            f"Nothing was replaced: it already fits in {format_size(limit)}.",
            *_notes_on_meta(weights, start),
        )
        adopt(model, start.values, target_device)
        return Report({}, skipped(weights, "the budget has room for it"), before, before, None, notes)

    size = _memory_bytes(weights, limit)
    hashed = [weight for weight in weights if weight.reason is None]
    start = first_values(model, {weight.parameter for weight in hashed}, target_device)
    like = hashed[0].parameter
    memory = Memory(size, dtype=like.dtype, device=target_device if like.is_meta else like.device)
    collections = find_collections(model, hashed)
    schemes = schemes_for(collections)
    built = {
        weight: build_layers(weight, memory, _target_std(weight, start) / INITIAL_STD, schemes.get(weight))
        for weight in hashed
    }
    after = before - sum(weight.nbytes for weight in hashed) + memory.weight.nbytes
    notes = (*_notes(model, hashed), *_notes_on_meta(weights, start))
    report = Report(_fitted(memory, built), skipped(weights, None), before, after, memory, notes)

    for weight in hashed:
        for holder, layer in zip(weight.holders, built[weight], strict=True):
            install(holder, layer)
    adopt(model, start.values, target_device)
    for collection in collections:
        install_collection(collection)
    extend_save_pretrained()
    return report
