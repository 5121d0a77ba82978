"""Finds a model's weights, and decides which of them stay as they are.

No decision reads a value, so a model that is built anew, or on the meta device, comes out the same.
"""

import fnmatch
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from hashweave._compat import gradient_hooks, is_fsdp_managed
from hashweave.arguments import FLOAT_DTYPES
from hashweave.memory import Memory
from hashweave.nn import Embedding, EmbeddingBag, LinearReLU

Patterns = str | type | Iterable[str | type] | None

_MIN_WEIGHTS = 1024
_MIN_ROWS = 32  # of a table that becomes codes, whose codebooks have at least three
_SHARE_FOR_SMALL_LAYERS = 0.01  # of the budget
_KINDS: dict[type, str] = {
    nn.Linear: "Linear",
    LinearReLU: "LinearReLU",
    nn.Embedding: "Embedding",
    Embedding: "Embedding",
    nn.EmbeddingBag: "EmbeddingBag",
    EmbeddingBag: "EmbeddingBag",
    nn.MultiheadAttention: "MultiheadAttention",
}
_HARMLESS_MEMBERS = {"__init__", "__repr__", "extra_repr", "reset_parameters", "_reset_parameters"}
_HARMLESS_MEMBERS |= {"__init_subclass__", "__annotate_func__", "__weakref__", "_abc_impl"}
_TAKEN_NAMES = {"forward", "memory", "scale", "scheme", "in_proj"}
LEFT_OUT = "left out by include or exclude, or tied to a layer that is excluded"


def _kind_of_class(kind: type) -> str | None:
    is_conv1d = kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
    return "Conv1D" if is_conv1d else _KINDS.get(kind)


class Holder(NamedTuple):
    path: str
    module: Any
    attribute: str

    @property
    def name(self) -> str:
        suffix = "" if self.attribute == "weight" else self.attribute
        return ".".join(part for part in (self.path, suffix) if part) or "(the model)"

    @property
    def kind(self) -> str | None:
        """Which known layer's matrix this is."""
        kind = next(filter(None, map(_kind_of_class, type(self.module).__mro__)), None)
        matrix = "in_proj_weight" if kind == "MultiheadAttention" else "weight"
        return kind if self.attribute == matrix else None

    @property
    def is_table(self) -> bool:
        return self.kind in ("Embedding", "EmbeddingBag")

    def _conflicting_members(self) -> set[str]:
        """Return the members that a change of class would take from the module, or overwrite."""
        module = self.module
        ancestry = type(self.module).__mro__
        known = next(kind for kind in ancestry if _kind_of_class(kind))
        added = {
            name for kind in set(ancestry) - set(known.__mro__) for name in vars(kind)
        } - _HARMLESS_MEMBERS
        methods = {
            name for name in added if not name.startswith("__") or callable(getattr(module, name, None))
        }
        attributes = {
            name
            for name in _TAKEN_NAMES
            if name in vars(module) or (not hasattr(type(module), name) and hasattr(module, name))
        }
        return methods | attributes

    def obstacle(self) -> str | None:
        module = self.module
        if isinstance(module, Memory):
            return "it is a memory, so its layers are hashed already"
        if self.kind is None:
            return f"hashweave has no hashed form of a {type(module).__name__}'s {self.attribute}"
        conflicts = self._conflicting_members()
        if conflicts:
            return f"this {type(module).__name__} has its own {min(conflicts)}, which would be lost"
        for setting in ("max_norm", "scale_grad_by_freq"):
            if getattr(module, setting, None):
                return f"hashed embeddings have no {setting}"
        return None


@dataclass(eq=False)
class Weight:
    """A parameter, and every layer that holds it."""

    parameter: nn.Parameter
    holders: list[Holder] = field(default_factory=list)
    reason: str | None = None  # why it stays

    @property
    def nbytes(self) -> int:
        return self.parameter.numel() * self.parameter.element_size()

    @property
    def as_matrix(self) -> torch.Tensor:
        """[outputs or ids, inputs or dim]"""
        values = self.parameter.detach()
        return values.T if self.holders[0].kind == "Conv1D" else values


def _matching(model: nn.Module, argument: str, patterns: Patterns) -> set[nn.Module]:
    """The modules that the patterns name, and all within them."""
    found: set[nn.Module] = set()
    if isinstance(patterns, nn.Module) or not isinstance(patterns, str | type | Iterable | None):
        patterns = [patterns]
    for pattern in [patterns] if isinstance(patterns, str | type) else patterns or ():
        if not isinstance(pattern, str | type):
            raise TypeError(f"{argument} takes modules' names or classes, not a {type(pattern).__name__}")
        matches = [
            module
            for name, module in model.named_modules(remove_duplicate=False)
            if (
                isinstance(module, pattern)
                if isinstance(pattern, type)
                else fnmatch.fnmatchcase(name, pattern)
            )
        ]
        if not matches:
            raise ValueError(f"{argument} has {pattern!r}, which matches none of model.named_modules()")
        found.update(inner for module in matches for inner in module.modules())
    return found


def _obstacle(weight: Weight, included: set[nn.Module], excluded: set[nn.Module]) -> str | None:
    holders = weight.holders
    parameter = weight.parameter
    modules = {holder.module for holder in holders}
    if modules & excluded or not modules & included:
        return LEFT_OUT
    for holder in holders:
        obstacle = holder.obstacle()
        if obstacle:
            return obstacle if len(holders) == 1 else f"tied, and in {holder.name}: {obstacle}"
    if len({holder.kind == "Conv1D" for holder in holders}) > 1:
        return "tied between a Conv1D and a layer that reads it transposed"
    if (
        type(parameter) is not nn.Parameter
        or parameter.dtype not in FLOAT_DTYPES
        or parameter.is_sparse
        or parameter.dim() != 2
    ):
        return "its weight is no plain matrix of floats"
    if gradient_hooks(parameter):
        return "its weight has gradient hooks, which would be lost"
    return "too small to gain" if parameter.numel() < _MIN_WEIGHTS else None


def _place(parameter: nn.Parameter) -> object:
    if type(parameter) is not nn.Parameter or parameter.layout != torch.strided or not parameter.numel():
        return id(parameter)
    return parameter.untyped_storage(), parameter.storage_offset()


def _skip_views(weights: list[Weight]) -> None:
    places = Counter(_place(weight.parameter) for weight in weights)
    for weight in weights:
        if weight.reason is None and places[_place(weight.parameter)] > 1:
            weight.reason = "another parameter is a view of the same values"


def _skip_incompatible(weights: list[Weight], device: torch.device) -> None:
    """Skip frozen weights, and those of another dtype or device than the memory's."""
    for weight in weights:
        if weight.reason is None and not weight.parameter.requires_grad:
            weight.reason = "frozen, and the shared memory would train it"

    def form(weight: Weight) -> str:
        return (
            f"{weight.parameter.dtype} on {device if weight.parameter.is_meta else weight.parameter.device}"
        )

    open_weights = [weight for weight in weights if weight.reason is None]
    sizes = Counter[str]()
    for weight in open_weights:
        sizes[form(weight)] += weight.nbytes
    for weight in open_weights:
        usual = sizes.most_common(1)[0][0]
        if form(weight) != usual:
            weight.reason = f"it is {form(weight)}, and the memory {usual}"


def _skip_smallest(weights: list[Weight], budget: int) -> None:
    allowance = _SHARE_FOR_SMALL_LAYERS * budget
    by_size = sorted(
        (weight for weight in weights if weight.reason is None), key=lambda weight: weight.nbytes
    )
    for size, group in itertools.groupby(by_size, key=lambda weight: weight.nbytes):
        alike = list(group)
        allowance -= size * len(alike)
        if allowance < 0:
            return
        for weight in alike:
            weight.reason = "too small to gain"


def _all_weights(model: nn.Module, include: Patterns, exclude: Patterns) -> list[Weight]:
    """Return every parameter once, with any reason why no layer could take its place."""
    included = set(model.modules()) if include is None else _matching(model, "include", include)
    excluded = _matching(model, "exclude", exclude)
    by_identity: dict[int, Weight] = {}
    for path, module in model.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holder = Holder(path, module, attribute)
            if isinstance(parameter, nn.parameter.UninitializedParameter):
                raise ValueError(
                    f"{holder.name} is a lazy layer with no shape yet: call the model once first"
                )
            by_identity.setdefault(id(parameter), Weight(parameter)).holders.append(holder)
    weights = list(by_identity.values())
    for weight in weights:
        weight.reason = _obstacle(weight, included, excluded)
    _skip_views(weights)
    return weights


def find_weights(
    model: nn.Module, budget: int, include: Patterns, exclude: Patterns, device: torch.device
) -> list[Weight]:
    """Return every parameter once, with any reason not to hash it. Meta tensors will go to `device`."""
    weights = _all_weights(model, include, exclude)
    if all(weight.reason == LEFT_OUT for weight in weights):
        raise ValueError("there are no parameters to compress, or include and exclude leave none")
    _skip_incompatible(weights, device)
    _skip_smallest(weights, budget)
    return weights


def find_tables(model: nn.Module, budget: int, include: Patterns, exclude: Patterns) -> list[Weight]:
    """Return every table's weight once, with any reason not to quantise it."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    # A parametrized table keeps its weight in a module inside it.
    of_tables = {inner for table in tables for inner in table.modules()}
    weights = _all_weights(model, include, exclude)
    found = [weight for weight in weights if any(holder.module in of_tables for holder in weight.holders)]
    if all(weight.reason == LEFT_OUT for weight in found):
        raise ValueError(
            "the model has no plain Embedding or EmbeddingBag, or include and exclude leave none"
        )
    for weight in found:
        for holder in weight.holders:
            if weight.reason is None and not holder.is_table and holder.kind != "Linear":
                weight.reason = f"tied to {holder.name}, and a {holder.kind} cannot read codes"
        if weight.reason is None and len(weight.parameter) < _MIN_ROWS:
            weight.reason = "too small to gain"
    _skip_smallest(found, budget)
    return found


def check_unwrapped(model: nn.Module, verb: str) -> None:
    """Raise unless it is a module whose parameters can still be replaced."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{verb} takes a torch.nn.Module, not {type(model).__name__}")
    wrappers = (nn.parallel.DistributedDataParallel, torch.jit.ScriptModule)
    if any(isinstance(module, wrappers) for module in model.modules()):
        holders = "DistributedDataParallel or TorchScript"
        raise TypeError(f"{verb} a model before {holders} takes hold of its parameters")
    if any(map(is_fsdp_managed, model.modules())):
        raise TypeError(f"{verb} a model before FSDP2's fully_shard takes hold of its parameters")


def skipped(weights: list[Weight], otherwise: str | None) -> dict[str, str]:
    """Return the reason for each skipped matrix. No one expects a bias or a norm's gain to be hashed."""
    reasons: dict[str, str] = {}
    for weight in weights:
        reason = weight.reason or otherwise
        if reason and weight.parameter.dim() > 1:
            reasons |= {holder.name: reason for holder in weight.holders}
    return reasons
