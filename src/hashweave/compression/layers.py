"""Hashed layers that also answer what a parent asks of the layers that they replace."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from hashweave._compat import caller_variables
from hashweave.backends.lookup import Lookup
from hashweave.backends.matrix import Matrix
from hashweave.compression.weight import weight_of
from hashweave.memory import Memory
from hashweave.nn.base import HashedTables
from hashweave.nn.embedding import HashedEmbedding, HashedEmbeddingBag
from hashweave.nn.hashed import AddressedLayer
from hashweave.nn.linear import HashedLinear, MatrixScheme
from hashweave.ops.matrix import linear, materialize
from hashweave.ops.table_bias import matrix_bias
from hashweave.schemes.base import Scheme
from hashweave.schemes.robe import Robe, has_table_bias

_MIN_STATE_WORDS = 10  # a hashed layer's nine, and whether the padding row is read


def placeholder(has_memory: bool) -> Tensor:
    """Stands for a replaced matrix in a saved state, and says whether the memory is stored with its layer."""
    return torch.tensor([float(has_memory)], device="cpu")


def is_alias(value: Any, memory: Tensor) -> bool:
    return isinstance(value, Tensor) and value.untyped_storage() is memory.untyped_storage()


class Compressed(AddressedLayer):
    """A layer that `compress` or `quantize` made."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        from hashweave.compression.hugging_face import extend_save_pretrained  # which imports this module

        super().__setstate__(state)
        extend_save_pretrained()  # for a process that has not called compress

    def state_dict(self, *arguments: Any, **settings: Any) -> Any:
        """Return the state, with a placeholder weight if Hugging Face is about to write it unchanged."""
        state = super().state_dict(*arguments, **settings)
        prefix = settings.get("prefix", "")
        if caller_variables("transformers.trainer", "_save") is not None:  # it refuses shared tensors
            for key in (f"{prefix}_extra_state", f"{prefix}memory.weight"):
                if next(name for name, value in state.items() if is_alias(value, state[key])) != key:
                    del state[key]
            state[f"{prefix}weight"] = placeholder(has_memory=f"{prefix}memory.weight" in state)
        elif caller_variables("huggingface_hub.hub_mixin", "_save_pretrained") is not None:
            state[f"{prefix}weight"] = placeholder(has_memory=True)
        return state

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any, **settings: Any) -> None:
        stand_in = state_dict.get(f"{prefix}weight")
        if isinstance(stand_in, Tensor) and stand_in.shape == (1,):
            del state_dict[f"{prefix}weight"]
            if not stand_in:  # another layer brings the memory, so it is not missing
                state_dict.setdefault(f"{prefix}memory.weight", self.memory.weight)
        super()._load_from_state_dict(state_dict, prefix, *others, **settings)


class CompressedLinear(Compressed, HashedLinear):
    _is_transposed = False  # the replaced weight was [in, out]
    _zero_row = None

    def _configure(self, scheme: MatrixScheme, out_features: int, in_features: int, scale: float) -> None:
        if has_table_bias(scheme):
            raise ValueError(f"a compressed linear layer has no table's bias, but the saved one has {scheme}")
        super()._configure(scheme, out_features, in_features, scale)

    @property
    def weight(self) -> Tensor:
        return weight_of(self)

    def _weight_shape(self) -> tuple[int, int]:
        shape = (self.out_features, self.in_features)
        return (shape[1], shape[0]) if self._is_transposed else shape

    def _dense_weight(self, memory: Tensor) -> Tensor:
        dense = materialize(memory, self._constants_beside(memory), self._matrix)
        return dense.T.contiguous() if self._is_transposed != self._flipped else dense

    def _times_weight(self, memory: Tensor, input: Tensor, bias: Tensor | None) -> Tensor:
        flipped = self._is_transposed != self._flipped
        return linear(input, memory, bias, self._constants_beside(memory), self._matrix, flipped)


class CompressedConv1D(CompressedLinear):
    _is_transposed = True


class CompressedLinearReLU(CompressedLinear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).relu_()


class CompressedAttention(torch.nn.MultiheadAttention):
    in_proj: CompressedLinear

    @property
    def in_proj_weight(self) -> Tensor:  # type: ignore[override]
        return self.in_proj.weight


class ReplacedTable(Compressed, HashedTables):
    """An embedding in place of a plain one. Ids past the replaced table's rows stay an error."""

    def __init__(self, memory: Memory, rows: int, dim: int, reads_padding: bool, **settings: Any) -> None:
        vars(self).update(num_embeddings=rows, _reads_padding=reads_padding)
        super().__init__(memory, dim, **settings)  # type: ignore[arg-type]

    num_embeddings: int
    _reads_padding: bool

    @abstractmethod
    def _check_scheme(self, scheme: Scheme) -> None: ...

    @abstractmethod
    def _dense_weight(self, memory: Tensor) -> Tensor: ...

    @abstractmethod
    def _times_weight(self, memory: Tensor, input: Tensor, bias: Tensor | None) -> Tensor: ...

    def _check(self, scheme: Scheme, lookup: Lookup) -> None:
        self._check_scheme(scheme)
        super()._check(scheme, lookup)

    def _configure(self, scheme: Scheme, lookup: Lookup) -> None:
        reads_padding = self._reads_padding and isinstance(self, HashedEmbedding)
        super()._configure(scheme, lookup._replace(rows=self.num_embeddings, reads_padding=reads_padding))

    def get_extra_state(self) -> Tensor:
        state = super().get_extra_state()
        return torch.cat([state, state.new_tensor([self._reads_padding])])

    def set_extra_state(self, state: Any) -> None:
        if not isinstance(state, Tensor) or state.dim() != 1 or len(state) < _MIN_STATE_WORDS:
            raise ValueError(f"this _extra_state is not a compressed embedding's: {state!r}")
        before = self._reads_padding
        self._reads_padding = bool(state[-1])
        try:
            super().set_extra_state(state[:-1])
        except ValueError:
            self._reads_padding = before
            raise

    @property
    def _zero_row(self) -> int | None:
        return None if self._reads_padding else self.padding_idx

    @property
    def weight(self) -> Tensor:
        return weight_of(self)

    def _weight_shape(self) -> tuple[int, int]:
        return self.num_embeddings, self.embedding_dim

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {super().extra_repr()}"


class CompressedTable(ReplacedTable):
    def _check_scheme(self, scheme: Scheme) -> None:
        if not isinstance(scheme, Robe):
            raise ValueError(f"a compressed embedding's scheme is Robe, but the saved one is {scheme}")

    def _configure(self, scheme: Scheme, lookup: Lookup) -> None:
        super()._configure(scheme, lookup)
        tiling = (1, lookup.chunk, lookup.align, lookup.signed, lookup.scale)
        self._matrix = Matrix("robe", self.num_embeddings, lookup.dim, *tiling)

    def _dense_weight(self, memory: Tensor) -> Tensor:
        constants = self._constants_beside(memory)
        dense = materialize(memory, constants, self._matrix)
        if has_table_bias(self._scheme):
            dense += matrix_bias(memory, constants, self._matrix, memory.dtype)
        if self._zero_row is not None:
            dense[self._zero_row] = 0
        return dense

    def _times_weight(self, memory: Tensor, input: Tensor, bias: Tensor | None) -> Tensor:
        if self._zero_row is not None:
            return torch.nn.functional.linear(input, self._dense_weight(memory), bias)
        constants = self._constants_beside(memory)
        output = linear(input, memory, bias, constants, self._matrix, False)
        if not has_table_bias(self._scheme):
            return output
        return output + torch.nn.functional.linear(input, matrix_bias(memory, constants, self._matrix))


class CompressedEmbedding(CompressedTable, HashedEmbedding):
    pass


class CompressedEmbeddingBag(CompressedTable, HashedEmbeddingBag):
    pass
