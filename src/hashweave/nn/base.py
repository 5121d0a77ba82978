"""What the hashed embedding layers share: settings, saved state and inspection."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, distributed

from hashweave.arguments import integer
from hashweave.backends.lookup import Lookup
from hashweave.backends.reference.addresses import locate
from hashweave.memory import Memory
from hashweave.nn.addressing_state import pack_state, unpack_state
from hashweave.ops.checks import check_lookup, check_memory
from hashweave.ops.lookup import look_up
from hashweave.ops.prepare import make_lookup, new_constants, shared_constants, single_ids
from hashweave.schemes.hashing import table_salt
from hashweave.schemes.robe import Robe


def _has_other_ranks() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


class HashedTables(torch.nn.Module):
    """One or more features, each reading a named table that exists only as addresses in `memory`."""

    def __init__(
        self,
        memory: Memory,
        tables: tuple[str, ...],
        embedding_dim: int,
        scheme: Robe | None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if not isinstance(memory, Memory):
            raise TypeError(f"memory must be a hashweave.Memory, not {type(memory).__name__}")
        self.memory = memory
        self._tables = tables
        scheme = Robe() if scheme is None else scheme
        self._configure(make_lookup(scheme, embedding_dim, features=len(tables), **settings), scheme.seed)
        # No buffer: DDP would broadcast it at every step, and to_empty() would leave it as garbage.
        self._salts = new_constants(self._salt_values, memory.weight.device)

    def _configure(self, lookup: Lookup, seed: int | None) -> None:
        check_memory(self.memory.weight, lookup)
        self._lookup = lookup
        self._seed = self.memory._claim_seed(None if seed is None else int(seed))
        self._salt_values = tuple(table_salt(self._seed, table) for table in self._tables)

    # Read-only, since an assignment could not reach the kernels' settings and would do nothing.
    @property
    def scheme(self) -> Robe:
        """The scheme, with every default filled in."""
        return Robe(self._lookup.chunk, align=self._lookup.align, signed=self._lookup.signed, seed=self._seed)

    @property
    def embedding_dim(self) -> int:
        return self._lookup.dim

    @property
    def mode(self) -> str:
        return self._lookup.mode

    @property
    def padding_idx(self) -> int | None:
        return self._lookup.padding_idx

    @property
    def scale(self) -> float:
        return self._lookup.scale

    @property
    def sparse(self) -> bool:
        return self._lookup.sparse

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self._salts.device != self.memory.weight.device:
            self._salts = new_constants(self._salt_values, self.memory.weight.device)
        return self

    def _salts_beside(self, weight: Tensor) -> Tensor:
        if self._salts.device == weight.device:
            return self._salts
        return shared_constants(self._salt_values, weight.device)  # the memory was moved without this layer

    def get_extra_state(self) -> Tensor:
        return pack_state(self.scheme, self.embedding_dim, self.scale)

    def set_extra_state(self, state: Any) -> None:
        scheme, dim, scale = unpack_state(state)
        if dim != self.embedding_dim:
            raise ValueError(
                f"the saved layer has embedding_dim={dim}, but this one has {self.embedding_dim}"
            )
        saved = make_lookup(scheme, dim, padding_idx=None, scale=scale, sparse=False)
        lookup = self._lookup._replace(chunk=saved.chunk, align=saved.align, signed=saved.signed, scale=scale)
        if (lookup, scheme.seed) != (self._lookup, self._seed) and _has_other_ranks():
            warnings.warn(
                "this state_dict changes a hashed layer's seed, chunk or scale. DistributedDataParallel "
                "copies only weights between ranks, so load it on every rank",
                stacklevel=2,
            )
        self._configure(lookup, scheme.seed)
        self._salts.copy_(new_constants(self._salt_values, self._salts.device))  # a CUDA graph may point here

    def _addresses(self, ids: Tensor, feature: int) -> Tensor:
        weight = self.memory.weight
        salts = self._salts_beside(weight)
        check_lookup(weight, single_ids(ids, salts), self._lookup)
        return locate(ids, torch.full_like(ids, feature), salts, self._lookup, weight.numel())[0]

    def _materialize(self, num_embeddings: int, feature: int) -> Tensor:
        if integer("num_embeddings", num_embeddings) < 0:
            raise ValueError(f"num_embeddings must not be negative, and is {num_embeddings}")
        weight = self.memory.weight
        salt = self._salts_beside(weight)[feature : feature + 1]
        bags = single_ids(torch.arange(num_embeddings, device=weight.device), salt)
        return look_up(weight, bags, self._lookup._replace(features=1, mode="sum")).squeeze(1)

    def extra_repr(self) -> str:
        defaults = {"mode": "sum", "padding_idx": None, "scale": 1.0, "sparse": False}
        changed = [
            f"{name}={getattr(self, name)!r}" for name in defaults if getattr(self, name) != defaults[name]
        ]
        return ", ".join([str(self.embedding_dim), f"scheme={self.scheme}", *changed])
