"""The layers that `quantize` makes. Those that were tied share one memory and one scheme."""

from typing import Any

import torch
from torch import Tensor

from hashweave.backends.lookup import Lookup
from hashweave.compression.choose import Weight
from hashweave.compression.layers import ReplacedTable, is_alias
from hashweave.compression.replace import build_table
from hashweave.memory import Memory
from hashweave.nn.addressing_state import unpack_state
from hashweave.nn.embedding import HashedEmbedding, HashedEmbeddingBag
from hashweave.nn.hashed import layers_reading
from hashweave.ops.lookup import look_up
from hashweave.ops.prepare import make_lookup, single_ids
from hashweave.schemes.base import Scheme
from hashweave.schemes.codes import Codes

_STATE = "_extra_state"
_MEMORY = "memory.weight"


def saved_scheme(state: Tensor) -> Scheme:
    """Return the scheme in a replaced table's extra state."""
    return unpack_state(state[:-1])[0]


class CodedTable(ReplacedTable):
    """A table as codes. Loading a state takes over the shapes of its codes and codebooks."""

    def _check_scheme(self, scheme: Scheme) -> None:
        rows = scheme._layout(scheme.chunks).rows if isinstance(scheme, Codes) else None
        if rows != self.num_embeddings:
            raise ValueError(f"this table has codes for {self.num_embeddings} rows, the saved one {scheme}")

    def _configure(self, scheme: Scheme, lookup: Lookup) -> None:
        super()._configure(scheme, lookup)
        settings: dict[str, Any] = {"padding_idx": self._zero_row, "scale": lookup.scale, "sparse": False}
        self._row_lookup = make_lookup(scheme, lookup.dim, **settings)

    def _tied_layers(self) -> list["CodedTable"]:
        layers = layers_reading(self.memory.weight)
        return [layer for layer in layers if isinstance(layer, CodedTable) and layer is not self]

    def _placed(self, constants: Tensor, device: torch.device) -> Tensor:
        """Tied layers hold one copy of their codes on a GPU too."""
        for layer in self._tied_layers():
            if layer._host_constants is constants and layer._constants.device == device:
                return layer._constants
        return super()._placed(constants, device)

    def _rows(self, memory: Tensor, rows: Tensor) -> Tensor:
        bags = single_ids(rows, self._constants_beside(memory))
        return look_up(memory, bags, self._row_lookup, memory.dtype, squeezes=True)

    def _dense_weight(self, memory: Tensor) -> Tensor:
        return self._rows(memory, torch.arange(self.num_embeddings, device=memory.device))

    def _times_weight(self, memory: Tensor, input: Tensor, bias: Tensor | None) -> Tensor:
        return torch.nn.functional.linear(input, self._dense_weight(memory), bias)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Let tied layers name one tensor of codes, which a file then stores once."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, value in destination.items():
            earlier = name.removesuffix(_MEMORY) + _STATE
            if name.endswith(_MEMORY) and earlier in destination and is_alias(value, self.memory.weight):
                destination[prefix + _STATE] = destination[earlier]
                return

    def _resize_for(self, state: Any, codebooks: Any) -> None:
        if not isinstance(state, Tensor) or not isinstance(codebooks, Tensor):
            raise ValueError("a quantised table's codes and codebooks load only together")
        scheme, dim, _ = unpack_state(state[:-1] if state.dim() == 1 else state)
        self._check_scheme(scheme)
        if dim != self.embedding_dim or codebooks.shape != (scheme._layout(dim).codebook_numel,):
            saved = f"embedding_dim={dim} and codebooks of {list(codebooks.shape)}"
            raise ValueError(f"the saved table has {saved}, which do not suit its codes and this layer")
        weight = self.memory.weight
        if weight.shape != codebooks.shape:
            with torch.inference_mode(False):  # its tensors could never be trained
                weight.data = weight.new_empty(codebooks.shape)
            weight.grad = None

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any, **settings: Any) -> None:
        stand_in = state_dict.get(f"{prefix}weight")
        if isinstance(stand_in, Tensor) and stand_in.shape == (1,) and not stand_in:
            state_dict.setdefault(prefix + _STATE, self.get_extra_state())  # a tied layer brings both
        elif prefix + _STATE in state_dict or prefix + _MEMORY in state_dict:
            self._resize_for(state_dict.get(prefix + _STATE), state_dict.get(prefix + _MEMORY))
        super()._load_from_state_dict(state_dict, prefix, *others, **settings)
        for layer in self._tied_layers():
            layer._reads_padding = self._reads_padding
            layer._configure(self._scheme, layer._lookup_for(self._scheme, self.scale))


class CodedEmbedding(CodedTable, HashedEmbedding):
    pass


class CodedEmbeddingBag(CodedTable, HashedEmbeddingBag):
    pass


class CodedHead(CodedEmbedding):
    """A linear layer that was tied to a table. Each call builds its matrix."""

    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        return self._times_weight(self._weight(), input, self.bias)


CODED_CLASSES: dict[str | None, type] = {
    "Embedding": CodedEmbedding,
    "EmbeddingBag": CodedEmbeddingBag,
    "Linear": CodedHead,
}


def build_coded_layers(weight: Weight, memory: Memory, scheme: Scheme) -> list[Any]:
    """Build a layer for each holder of a weight."""
    return [build_table(CODED_CLASSES[each.kind], weight, each, memory, scheme) for each in weight.holders]
