"""What the hashed embedding layers share: settings, saved state and inspection."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from hashweave._compat import child_of, parameter_of
from hashweave.arguments import integer
from hashweave.backends.lookup import Bags, Lookup
from hashweave.backends.reference.addresses import locate
from hashweave.backends.value_checks import check_ids
from hashweave.memory import Memory
from hashweave.nn.addressing_state import pack_state, unpack_state, with_room, without_room
from hashweave.nn.frozen import FrozenMemory, look_up_frozen
from hashweave.nn.hashed import AddressedLayer
from hashweave.ops.checks import check_lookup, check_memory
from hashweave.ops.lookup import look_up
from hashweave.ops.prepare import (
    check_memory_suits,
    lasting_copy,
    make_lookup,
    per_bag,
    single_ids,
)
from hashweave.ops.table_bias import look_up_with_bias
from hashweave.schemes.admission import Admitted
from hashweave.schemes.base import Scheme
from hashweave.schemes.codes import Codes
from hashweave.schemes.robe import Robe, has_table_bias


class HashedTables(AddressedLayer):
    """One or more features, each reading a named table that exists only as addresses in `memory`."""

    def __init__(
        self,
        memory: Memory | None,
        tables: tuple[str, ...],
        embedding_dim: int,
        scheme: Scheme | None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if not isinstance(memory, Memory | None):
            raise TypeError(f"memory must be a hashweave.Memory, not {type(memory).__name__}")
        self.memory: Any = memory  # None only for fixed signs, which most callers need not consider
        self._tables = tables
        self._place_in_memory = 0 if memory is None else len(memory._layouts)
        # For a scheme without a memory: what it reads instead, which also holds the layer's device and dtype.
        self._fixed_memory = torch.empty(0)
        scheme = Robe() if scheme is None else scheme
        lookup = make_lookup(scheme, embedding_dim, features=len(tables), **settings)
        self._check(scheme, lookup)
        self._configure(scheme._filled_in(lookup.dim, tables, self._claim_seed), lookup)

    def _claim_seed(self, seed: int | None) -> int:
        return (seed or 0) if self.memory is None else self.memory._claim_seed(seed)

    def _check(self, scheme: Scheme, lookup: Lookup) -> None:
        check_memory_suits(scheme, self.memory is not None, lookup.sparse)
        if self.memory is not None:
            check_memory(self.memory.weight, lookup)

    def _configure(self, scheme: Scheme, lookup: Lookup) -> None:
        self._scheme = scheme
        self._lookup = lookup
        if self.memory is None:
            self._fix_memory_like(self._fixed_memory)
        else:
            self.memory._layouts[self._place_in_memory] = (lookup.chunk, lookup.align)
        self._copies_constants = not isinstance(scheme, Codes)  # whose constants are most of a model
        self._set_constants(scheme._constants(lookup.dim, self._tables))

    def _fix_memory_like(self, like: Tensor) -> None:
        fixed = lasting_copy(self._scheme._fixed_memory(), like.device, like.dtype)
        old = self._fixed_memory
        if (fixed.shape, fixed.device, fixed.dtype) != (old.shape, old.device, old.dtype):
            self._fixed_memory = fixed

    def _weight(self) -> Tensor:
        memory = child_of(self, "memory")
        if memory is None:
            return self._fixed_memory
        weight = parameter_of(memory, "weight")
        return memory.weight if weight is None else weight  # a parametrization, or FSDP, keeps it elsewhere

    def _look_up(self, weight: Tensor, bags: Bags, squeezes: bool = False) -> Tensor:
        if has_table_bias(self._scheme):
            return look_up_with_bias(weight, bags, self._lookup, squeezes)
        memory = child_of(self, "memory")
        if type(memory) is FrozenMemory:
            vectors = look_up_frozen(weight, bags, self._lookup)
            return per_bag(vectors) if squeezes else vectors
        shares = memory is not None and len(memory._layouts) > 1
        return look_up(weight, bags, self._lookup, shares=shares, squeezes=squeezes)

    # Read-only, since an assignment could not reach the kernels' settings and would do nothing.
    @property
    def scheme(self) -> Any:
        """The scheme, with every default filled in."""
        return self._scheme.robe if isinstance(self._scheme, Admitted) else self._scheme

    @property
    def embedding_dim(self) -> int:
        """The length of a vector."""
        return self._lookup.dim

    @property
    def mode(self) -> str:
        """How a bag is pooled: "sum", "mean" or "max"."""
        return self._lookup.mode

    @property
    def padding_idx(self) -> int | None:
        """The id that gives zeros, or None."""
        return self._lookup.padding_idx

    @property
    def scale(self) -> float:
        """The factor of every vector."""
        return self._lookup.scale

    @property
    def sparse(self) -> bool:
        """Whether the memory gets a sparse gradient."""
        return self._lookup.sparse

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.memory is None:
            self._fix_memory_like(fn(self._fixed_memory))
        return super()._apply(fn, recurse)

    def get_extra_state(self) -> Tensor:
        """Return the scheme, any filter and the scale as one int64 tensor, for the state_dict."""
        return pack_state(self._scheme, self.embedding_dim, self.scale)

    def _lookup_for(self, scheme: Scheme, scale: float) -> Lookup:
        """Return this layer's lookup with another scheme and scale, after checking them."""
        kept = ("padding_idx", "sparse", "mode", "features", "include_last_offset")
        settings = {name: getattr(self._lookup, name) for name in kept}
        lookup = make_lookup(scheme, self.embedding_dim, scale=scale, **settings)
        self._check(scheme, lookup)
        return lookup

    def set_extra_state(self, state: Any) -> None:
        """Take over a saved scheme, filter and scale. `load_state_dict` calls this.

        Args:
            state: What `get_extra_state` gave.

        Raises:
            ValueError: If the state is damaged, or is that of another dim or kind of layer.
        """
        scheme, dim, scale = unpack_state(state)
        if dim != self.embedding_dim:
            raise ValueError(
                f"the saved layer has embedding_dim={dim}, but this one has {self.embedding_dim}"
            )
        if scheme._learns != self._scheme._learns:
            raise ValueError(
                f"the saved layer has {scheme}, and this one {self._scheme}: only one has a memory"
            )
        lookup = self._lookup_for(scheme, scale)
        if isinstance(scheme, Admitted | Codes):
            scheme = scheme._filled_in(dim, self._tables, self._claim_seed)
        self._claim_seed(getattr(scheme, "seed", 0))
        if self._fixed_memory.is_meta:  # `assign=True` gives every other layer the state's device
            self._fixed_memory = torch.empty(0, dtype=self._fixed_memory.dtype, device=state.device)
        self._configure(scheme, lookup)

    def _addressing_in(self, stored: Tensor) -> tuple[Scheme, float, Tensor]:
        """Return the scheme, the scale and the constants, as views of a state. Any room gets their header."""
        state, room = without_room(stored, len(self._tables))
        scheme, dim, scale = unpack_state(state, copies=False)
        scheme = scheme._filled_in(dim, self._tables, lambda seed: seed or 0)  # a saved one has its seed
        if room:
            return scheme, scale, scheme._constants_within(stored[0], room, dim, self._tables)
        return scheme, scale, scheme._constants(dim, self._tables)

    def _state_with_header(self) -> Tensor:
        """Return the state for a file that is mapped.

        A server's own write would not last: copying the same model over the file drops its private pages.
        """
        stored = with_room(self.get_extra_state(), len(self._tables))
        self._addressing_in(stored)
        return stored

    def _freeze(self, weight: Tensor, stored: Tensor) -> None:
        """From now on only serve, from these very tensors: a memory, and a state with or without room."""
        self._scheme, scale, constants = self._addressing_in(stored)
        self._lookup = self._lookup_for(self._scheme, scale)
        self.memory = FrozenMemory(weight, self.memory.weight.numel())
        self._host_constants = self._constants = constants

    def _addresses(self, ids: Tensor, feature: int) -> Tensor:
        if self.memory is None:
            raise ValueError("fixed signs have no addresses, since they read no memory")
        weight = self.memory.weight
        lookup = self._lookup
        constants = self._constants_beside(weight)
        check_lookup(weight, single_ids(ids, constants), lookup)
        if lookup.rows is not None:
            check_ids(ids, lookup.rows, lookup.first_id)
        return locate(ids, torch.full_like(ids, feature), constants, lookup, weight.numel())[0]

    def _materialize(self, num_embeddings: int, feature: int) -> Tensor:
        if integer("num_embeddings", num_embeddings) < 0:
            raise ValueError(f"num_embeddings must not be negative, and is {num_embeddings}")
        weight = self._weight()
        settings = self._lookup
        lookup = make_lookup(
            self._scheme,
            settings.dim,
            padding_idx=settings.padding_idx,
            scale=settings.scale,
            sparse=settings.sparse,
        )
        lookup = lookup._replace(reads_padding=True) if settings.reads_padding else lookup
        constants = self._constants_beside(weight)
        if lookup.scheme == "robe":
            constants = constants[feature : feature + 1]
        elif feature:
            constants = self._scheme._constants(lookup.dim, (self._tables[feature],)).to(weight.device)
        bags = single_ids(torch.arange(num_embeddings, device=weight.device), constants)
        read = look_up_with_bias if has_table_bias(self._scheme) else look_up
        return read(weight, bags, lookup, squeezes=True)

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows."""
        defaults = {"mode": "sum", "padding_idx": None, "scale": 1.0, "sparse": False}
        changed = [
            f"{name}={getattr(self, name)!r}" for name in defaults if getattr(self, name) != defaults[name]
        ]
        return ", ".join([str(self.embedding_dim), f"scheme={self.scheme}", *changed])
