"""`compress`: plans the memory, builds and fits the hashed layers, and only then changes the model."""

import math
from typing import Any

import torch
from torch import nn

from hashweave.compression import layers
from hashweave.compression.fit import Target, fit, fit_error, root_mean_square
from hashweave.compression.meta import Start, adopt, first_values
from hashweave.compression.report import Replaced, Report
from hashweave.compression.weights import LEFT_OUT, Holder, Patterns, Weight, find_weights
from hashweave.memory import INITIAL_SPREAD, Memory
from hashweave.nn.linear import fresh_spread
from hashweave.schemes import Robe, Tiles
from hashweave.sizes import format_size, parse_size

_TABLES = ("Embedding", "EmbeddingBag")
_LINEARS = {"Conv1D": layers.CompressedConv1D, "LinearReLU": layers.CompressedLinearReLU}


def _home(model: nn.Module) -> torch.device:
    """Where a meta model's tensors go: beside its real ones, or to the default device."""
    devices = [*(parameter.device for parameter in model.parameters()), torch.get_default_device()]
    return next((device for device in devices if device.type != "meta"), torch.device("cpu"))


def _memory_bytes(weights: list[Weight], budget: int) -> int:
    kept = sorted(
        (weight for weight in weights if weight.reason not in (None, LEFT_OUT)),
        key=lambda weight: -weight.nbytes,
    )
    kept_bytes = sum(weight.nbytes for weight in kept)
    if kept_bytes >= budget or all(weight.reason for weight in weights):
        largest = "; ".join(
            f"{weight.holders[0].name}, {format_size(weight.nbytes)} ({weight.reason})" for weight in kept[:3]
        )
        raise ValueError(
            f"the parameters that cannot be hashed take {format_size(kept_bytes)}, too much for a budget "
            f"of {format_size(budget)}. Raise it, or choose the layers that it is for with include= or "
            f"exclude=. The largest are: {largest}"
        )
    return budget - kept_bytes


def _spread(weight: Weight, start: Start) -> float:
    if weight.parameter.is_meta:
        spread = start.spreads.get(weight.parameter, 0.0)
    else:
        spread = root_mean_square(weight.as_matrix)
    if not math.isfinite(spread):
        raise ValueError(
            f"{weight.holders[0].name} has NaN or infinite weights, which would spoil the memory"
        )
    if spread == 0 and weight.parameter.is_meta and weight.holders[0].kind in _TABLES:
        return 1.0
    return spread or fresh_spread(weight.as_matrix.shape[1])  # with scale 0, a layer could never learn


def _build(weight: Weight, memory: Memory, scale: float) -> list[Any]:
    """A layer for each holder, all with one matrix."""
    (rows, columns), kinds = weight.as_matrix.shape, [holder.kind for holder in weight.holders]
    scheme: Any = Robe() if set(kinds) & set(_TABLES) else Tiles()
    paddings = {
        getattr(holder.module, "padding_idx", None) if holder.kind in _TABLES else None
        for holder in weight.holders
    }
    built: list[Any] = []
    for holder, kind in zip(weight.holders, kinds, strict=True):
        old, settings = holder.module, {"scheme": scheme, "scale": scale}
        if kind in _TABLES:
            settings["padding_idx"] = None if old.padding_idx is None else old.padding_idx % rows
            if kind == "EmbeddingBag":
                settings |= {"mode": old.mode, "include_last_offset": old.include_last_offset}
            table = layers.CompressedEmbedding if kind == "Embedding" else layers.CompressedEmbeddingBag
            built.append(table(memory, rows, columns, len(paddings) > 1, **settings))
        else:
            built.append(
                _LINEARS.get(str(kind), layers.CompressedLinear)(memory, columns, rows, False, **settings)
            )
        scheme = built[-1].scheme
    return built


def _install(holder: Holder, layer: nn.Module) -> None:
    """The module itself changes class, so that its bias, its hooks and every reference to it stay good."""
    module = holder.module
    del module._parameters[holder.attribute]
    if holder.kind == "MultiheadAttention":
        module.__class__ = layers.CompressedAttention
        module.in_proj = layer.train(module.training)
        return
    module.__class__, of_any_module = type(layer), vars(nn.Module())
    for name in [name for name in vars(module) if isinstance(getattr(type(layer), name, None), property)]:
        del vars(module)[name]
    vars(module).update({name: value for name, value in vars(layer).items() if name not in of_any_module})
    module.memory = layer.memory


def _skipped(weights: list[Weight], otherwise: str | None) -> dict[str, str]:
    """Matrices and larger: no one expects a bias or a norm's gain to be hashed."""
    return {
        holder.name: reason
        for weight in weights
        for holder in weight.holders
        if weight.parameter.dim() > 1 and (reason := weight.reason or otherwise)
    }


def _notes(hashed: list[Weight]) -> tuple[str, ...]:
    notes = ["The model needs training now. Build its optimizer after this call."]
    if any(getattr(holder.module, "sparse", False) for weight in hashed for holder in weight.holders):
        notes.append("Embeddings that had sparse=True now give the memory a dense gradient.")
    return tuple(notes)


@torch.no_grad()
def compress(
    model: nn.Module, budget: int | str, *, include: Patterns = None, exclude: Patterns = None
) -> Report:
    """Turns the model's embeddings and linear layers into hashed ones on one memory, in place.

    The memory starts as the least-squares fit to the weights. The model needs training afterwards.

    Args:
        model: it may be on the meta device, wholly or in part, and then gets first values.
        budget: bytes, as a count or as text such as "100MB", for the memory and the parameters that stay.
        include, exclude: modules' names, with wildcards, or classes. Each stands for all within it too.
            What they leave out stays as it is, and does not count against the budget.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compress takes a torch.nn.Module, not {type(model).__name__}")
    if any(
        isinstance(module, nn.parallel.DistributedDataParallel | torch.jit.ScriptModule)
        for module in model.modules()
    ):
        raise TypeError(
            "compress a model before DistributedDataParallel or TorchScript takes hold of its parameters"
        )
    limit, home = parse_size(budget), _home(model)
    weights = find_weights(model, limit, include, exclude, home)
    before = sum(weight.nbytes for weight in weights)
    if sum(weight.nbytes for weight in weights if weight.reason != LEFT_OUT) <= limit:
        adopt(model, first_values(model, set(), home).values)
        note = f"Nothing was replaced: what may be compressed already fits in {format_size(limit)}."
        return Report({}, _skipped(weights, "the budget has room for it"), before, before, None, (note,))

    size, hashed = _memory_bytes(weights, limit), [weight for weight in weights if weight.reason is None]
    start, like = first_values(model, {weight.parameter for weight in hashed}, home), hashed[0].parameter
    memory = Memory(size, dtype=like.dtype, device=home if like.is_meta else like.device)
    built = {weight: _build(weight, memory, _spread(weight, start) / INITIAL_SPREAD) for weight in hashed}
    targets = {
        weight: Target(built[weight][0], weight.as_matrix)
        for weight in hashed
        if not weight.parameter.is_meta
    }
    if targets:
        fit(memory.weight, list(targets.values()))
    replaced = {}
    for weight in hashed:
        error, first = (
            fit_error(memory.weight, targets[weight]) if weight in targets else None,
            weight.holders[0],
        )
        for holder in weight.holders:
            replaced[holder.name] = Replaced(
                str(holder.kind), weight.nbytes, error, None if holder is first else first.name
            )
    after = before - sum(weight.nbytes for weight in hashed) + memory.weight.nbytes
    report = Report(replaced, _skipped(weights, None), before, after, memory, _notes(hashed))

    for weight in hashed:
        for holder, layer in zip(weight.holders, built[weight], strict=True):
            _install(holder, layer)
    adopt(model, start.values)
    return report
