"""Builds the hashed layers for a weight, and turns its holders into them."""

from typing import Any

from torch import nn

from hashweave.compression import layers
from hashweave.compression.choose import Holder, Weight
from hashweave.memory import Memory
from hashweave.nn.hashed import register_layer
from hashweave.schemes import Robe, Tiles

_CLASSES: dict[str | None, type] = {
    "Linear": layers.CompressedLinear,
    "MultiheadAttention": layers.CompressedLinear,
    "Conv1D": layers.CompressedConv1D,
    "LinearReLU": layers.CompressedLinearReLU,
    "Embedding": layers.CompressedEmbedding,
    "EmbeddingBag": layers.CompressedEmbeddingBag,
}


def _padding_of(holder: Holder) -> int | None:
    padding_idx = holder.module.padding_idx if holder.is_table else None
    return None if padding_idx is None else padding_idx % len(holder.module.weight)


def reads_padding(weight: Weight) -> bool:
    """The padding row is kept at zero, unless a tied layer reads it or an Embedding has learned one."""
    paddings = set(map(_padding_of, weight.holders))
    if len(paddings) > 1:
        return True
    if paddings == {None} or weight.parameter.is_meta:
        return False
    is_read = any(holder.kind == "Embedding" for holder in weight.holders)
    return is_read and bool(weight.as_matrix[paddings.pop()].any())


def build_table(
    kind: type, weight: Weight, holder: Holder, memory: Memory, scheme: Any, scale: float = 1.0
) -> Any:
    """Build an embedding of this class, with the holder's settings."""
    old = holder.module
    settings = {"scheme": scheme, "scale": scale, "padding_idx": _padding_of(holder)}
    if holder.kind == "EmbeddingBag":
        settings |= {"mode": old.mode, "include_last_offset": old.include_last_offset}
    return kind(memory, *weight.as_matrix.shape, reads_padding(weight), **settings)


def build_layers(weight: Weight, memory: Memory, scale: float, scheme: Any = None) -> list[Any]:
    """Build a hashed layer for each holder of a weight, all with one matrix."""
    rows, columns = weight.as_matrix.shape
    built = []
    if scheme is None:
        # As the layers' own defaults. To a tied head, a table's bias would only add one number to all logits.
        is_looked_up = all(holder.kind == "Embedding" for holder in weight.holders)
        scheme = (
            Robe(table_bias=is_looked_up) if any(holder.is_table for holder in weight.holders) else Tiles()
        )
    for holder in weight.holders:
        kind = _CLASSES[holder.kind]
        if holder.is_table:
            built.append(build_table(kind, weight, holder, memory, scheme, scale))
        else:
            built.append(kind(memory, columns, rows, bias=False, scheme=scheme, scale=scale))
        scheme = built[-1].scheme
    return built


def install(holder: Holder, layer: Any) -> None:
    """Change the module's class in place, so that its bias, its hooks and references to it stay valid."""
    module = holder.module
    delattr(module, holder.attribute)
    if holder.kind == "MultiheadAttention":
        module.__class__ = layers.CompressedAttention
        module.in_proj = layer.train(module.training)
        return
    module.__class__ = type(layer)
    of_any_module = vars(nn.Module())
    for name in [name for name in vars(module) if isinstance(getattr(type(layer), name, None), property)]:
        del vars(module)[name]
    vars(module).update({name: value for name, value in vars(layer).items() if name not in of_any_module})
    module.memory = layer.memory
    del layer.memory  # it has served, and must not count among the memory's layers
    register_layer(module)
