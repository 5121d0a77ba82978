"""TorchRec's EmbeddingBagCollection, on a shared memory. TorchRec itself is not needed."""

import itertools
import math
import sys
from abc import ABC
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hashweave._compat import assert_on_device, child_of, may_have_hooks, never_compiled
from hashweave.arguments import check_float_dtype, positive
from hashweave.backends.lookup import Bags, Lookup, sum_dtype
from hashweave.backends.value_checks import MUST_NAME_A_ROW
from hashweave.memory import Memory
from hashweave.nn.collection import KeyedJagged, has_inverse_indices, jagged_keys
from hashweave.nn.embedding import HashedEmbeddingBag
from hashweave.nn.hashed import AddressedLayer, HashedLayer
from hashweave.ops.lookup import look_up
from hashweave.ops.prepare import check_bag_tensors, shared_constants
from hashweave.schemes.hashing import table_salts
from hashweave.schemes.robe import Robe, has_table_bias


@dataclass
class KeyedTensor:
    """Stands in for TorchRec's class of this name, in a process that has not imported TorchRec."""

    _keys: list[str]
    _length_per_key: list[int]
    _values: Tensor

    def keys(self) -> list[str]:
        return self._keys

    def length_per_key(self) -> list[int]:
        return self._length_per_key

    def values(self) -> Tensor:
        return self._values

    def to_dict(self) -> dict[str, Tensor]:
        return dict(zip(self._keys, self._values.split(self._length_per_key, 1), strict=True))

    def __getitem__(self, key: str) -> Tensor:
        return self.to_dict()[key]


class _Feature(NamedTuple):
    name: str
    table: str
    dim: int


class _Launch(NamedTuple):
    """The features that one kernel serves."""

    features: tuple[_Feature, ...]
    lookup: Lookup
    places: dict[str, tuple[int, int]]  # each feature's group, and its number in the lookup
    row_counts: dict[str, int]  # for the features of tables that `compress` replaced


def _pooling_of(config: Any) -> str:
    pooling = getattr(config, "pooling", "sum")
    mode = str(getattr(pooling, "name", pooling)).lower()
    if mode not in ("sum", "mean"):
        raise ValueError(f"table {config.name!r} must pool by sum or mean, not by {pooling}")
    return mode


def common_scheme(scheme: Robe, dims: Iterable[int]) -> Robe:
    """Fill in one chunk for all tables: by default the narrowest's, so that each has enough chunks."""
    layout = scheme._layout(min(dims))
    return replace(scheme, chunk=layout.chunk, align=layout.align)


def _state_of(table: Any) -> tuple[Any, ...]:
    """What a launch depends on: the table's memory, settings and scheme, and whether it has hooks."""
    attributes = vars(table)
    return (
        child_of(table, "memory"),
        attributes.get("_lookup"),
        attributes.get("_scheme"),
        may_have_hooks(table),
    )


def _addressing(table: Any) -> tuple[Any, ...] | None:
    """What tables must share to be read in one launch, or None for a table that is always read alone."""
    memory, lookup, scheme, has_hooks = _state_of(table)
    if not isinstance(table, HashedEmbeddingBag) or has_hooks or has_table_bias(scheme):
        return None
    if lookup.scheme != "robe" or lookup.padding_idx is not None or lookup.mode == "max":
        return None
    return memory, lookup.chunk, lookup.align, lookup.signed, lookup.sparse


def _check_rows(bags: Bags, keys: tuple[str, ...], row_counts: dict[str, int], batch: int) -> None:
    """Raises IndexError, or asserts on the device, for an id past the rows of a table that was replaced."""
    assert bags.offsets is not None
    ids = bags.ids
    positions = torch.arange(len(ids), device=ids.device)
    fields = torch.searchsorted(bags.offsets[batch::batch].contiguous(), positions, right=True)
    limits = shared_constants((*(row_counts.get(key, 0) for key in keys), 0), ids.device)[fields]
    outside = (limits > 0) & ((ids < 0) | (ids >= limits))
    if not ids.is_cpu or torch.compiler.is_compiling():
        assert_on_device(~outside.any(), MUST_NAME_A_ROW)
    elif outside.any():
        key = keys[fields[outside][0]]
        raise IndexError(f"{MUST_NAME_A_ROW}: {key!r} has {int(ids[outside][0])}, and {row_counts[key]} rows")


class _LaidOutAsTorchRec(ABC):  # noqa: B024
    """A first base like TorchRec's, without which Python would not let `compress` change the class."""


class HashedEmbeddingBagCollection(_LaidOutAsTorchRec, HashedLayer):
    """A drop-in for TorchRec's `EmbeddingBagCollection`: a KeyedJaggedTensor in, and a KeyedTensor out.

    Tables of any dims and poolings are read in one launch. `embedding_bags[name]` is a `HashedEmbeddingBag`.

    Args:
        tables: TorchRec's `EmbeddingBagConfig`s, or any objects with their `name`, `embedding_dim`,
            `feature_names` and `pooling`. Their row counts, data types and initialisers are not used.
        memory: The memory that all tables read.
        is_weighted: Multiplies each id's vector by its weight in the input.
        scheme: The `Robe` of all tables. By default its chunk is that of the smallest dim.
        scale: Multiplies every vector.
        sparse: Gives the memory a sparse gradient, so that a step moves only the rows that were read.
        output_dtype: By default float32, as TorchRec's, or float64 for such a memory.

    Raises:
        TypeError: If the memory is no `Memory`, or the scheme no `Robe`.
        ValueError: If there is no table, a name stands twice, or a pooling is not supported.

    Examples:
        >>> from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
        >>> tables = [
        ...     EmbeddingBagConfig(10**9, 8, name="users", feature_names=["user"]),
        ...     EmbeddingBagConfig(10**9, 16, name="movies", feature_names=["history"]),
        ... ]
        >>> layer = hw.nn.HashedEmbeddingBagCollection(tables, hw.Memory("4kB"))
        >>> ids = torch.tensor([7, 1, 2, 3])
        >>> pooled = layer(KeyedJaggedTensor(["user", "history"], ids, lengths=torch.tensor([1, 3])))
        >>> pooled.keys(), pooled["history"].shape
        (['user', 'history'], torch.Size([1, 16]))
    """

    # The collection's constants and their host copy, while `functional_call` has swapped a table's state.
    _set_aside: tuple[Tensor, Tensor] | None = None

    def __init__(
        self,
        tables: Iterable[Any],
        memory: Memory,
        is_weighted: bool = False,
        *,
        scheme: Robe | None = None,
        scale: float = 1.0,
        sparse: bool = False,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        configs = list(tables)
        if not isinstance(memory, Memory):
            raise TypeError(f"memory must be a hashweave.Memory, not {type(memory).__name__}")
        if not isinstance(scheme, Robe | None):
            raise TypeError(f"a bag collection's scheme must be Robe, not {scheme!r}")
        if not configs:
            raise ValueError("a collection needs at least one table")
        repeated = [name for name, count in Counter(config.name for config in configs).items() if count > 1]
        if repeated:
            raise ValueError(f"tables {repeated} stand twice")
        if is_weighted and "mean" in map(_pooling_of, configs):
            raise ValueError("is_weighted=True needs every table to pool by sum")
        if output_dtype is not None:
            check_float_dtype("output_dtype", output_dtype)

        dims = [positive("embedding_dim", config.embedding_dim) for config in configs]
        scheme = common_scheme(scheme or Robe(), dims)
        # From the names, so that tables can be added and reordered.
        salts = table_salts(memory._claim_seed(scheme.seed), tuple(config.name for config in configs))
        self.embedding_bags = torch.nn.ModuleDict()
        for config, salt in zip(configs, salts.tolist(), strict=True):
            self.embedding_bags[config.name] = HashedEmbeddingBag(
                memory,
                config.embedding_dim,
                scheme=replace(scheme, seed=salt % 2**63),
                mode=_pooling_of(config),
                include_last_offset=True,
                scale=scale,
                sparse=sparse,
            )
        self._embedding_bag_configs = configs
        self._is_weighted = bool(is_weighted)
        self._set_up(output_dtype)

    def _set_up(self, output_dtype: torch.dtype | None) -> None:
        """The rest of construction, from the attributes that TorchRec's own class has too."""
        self._output_dtype = output_dtype
        self._features = tuple(
            _Feature(name, config.name, config.embedding_dim)
            for config in self._embedding_bag_configs
            for name in config.feature_names or [config.name]
        )
        uses = Counter(feature.name for feature in self._features)
        self._keys = [name if uses[name] == 1 else f"{name}@{table}" for name, table, _ in self._features]
        self._dims = [feature.dim for feature in self._features]
        self._plan()
        self.register_load_state_dict_post_hook(_plan_again)

    def _table_states(self) -> list[tuple[Any, ...]]:
        return list(map(_state_of, self.embedding_bags.values()))

    def _hashed_tables(self) -> list[AddressedLayer]:
        return [table for table in self.embedding_bags.values() if isinstance(table, AddressedLayer)]

    def _set_constants(self, constants: Tensor) -> None:
        if any(table._swaps for table in self._hashed_tables()):
            self._set_aside = self._set_aside or (self._constants, self._host_constants)
            del self._constants
        elif self._set_aside is not None:
            self._constants, self._host_constants = self._set_aside
            self._set_aside = None
        super()._set_constants(constants)

    def _plan(self) -> None:
        """Puts every feature that it can into the one launch. Others, as of plain tables, are read alone."""
        tables: Any = self.embedding_bags
        self._planned_for = self._table_states()
        self._planned_digests = [table._addressing_digest() for table in self._hashed_tables()]
        addressings = {name: _addressing(table) for name, table in tables.items()}
        commonest = [found for found, _ in Counter(filter(None, addressings.values())).most_common(1)]
        joined: dict[str, _Feature] = {}  # a kernel writes an input's bag to one place
        for feature in self._features:
            if addressings[feature.table] in commonest:
                joined.setdefault(feature.name, feature)
        features = tuple(joined.values())
        self._launch = None
        if not features:
            self._set_constants(torch.empty(0, dtype=torch.int64, device="cpu"))
            return

        kinds = [(feature.dim, tables[feature.table].mode == "mean") for feature in features]
        groups = list(dict.fromkeys(kinds))
        unit = math.gcd(*(feature.dim for feature in features))
        units = [feature.dim // unit for feature in features]
        numbers = itertools.accumulate(units, initial=0)
        settings = tables[features[0].table]._lookup._asdict()
        settings |= {"dim": unit, "features": sum(units), "include_last_offset": True, "rows": None}
        scales = [tables[feature.table].scale for feature in features]
        has_one_scale = len(set(scales)) == 1
        if not has_one_scale:
            settings["scale"] = 1.0
        if len(groups) > 1:
            group_dims, group_means = zip(*groups, strict=True)
            settings |= {"mode": "sum", "group_dims": group_dims, "group_means": group_means}
        places = dict(zip(joined, zip(map(groups.index, kinds), numbers, strict=False), strict=True))
        rows = {feature.name: tables[feature.table]._lookup.rows for feature in features}
        row_counts = {name: count for name, count in rows.items() if count is not None}
        self._launch = _Launch(features, Lookup(**settings), places, row_counts)
        repeats = torch.tensor(units, device="cpu")
        salts = [tables[feature.table]._host_constants for feature in features]
        words = torch.cat(salts).repeat_interleave(repeats)
        if not has_one_scale:  # they follow the salts, as bits, and so stay beside the memory
            bits = torch.tensor(scales, dtype=torch.float64, device="cpu").view(torch.int64)
            words = torch.cat([words, bits.repeat_interleave(repeats)])
        self._set_constants(words)

    def _weight(self) -> Tensor:
        if self._launch is None:
            return next(self.parameters())
        table: Any = self.embedding_bags[self._launch.features[0].table]
        return table._weight()

    def reset_parameters(self) -> None:
        """Draw the memory anew, for every layer that reads it, and any plain table."""
        module: Any
        for module in self.embedding_bags.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()

    def embedding_bag_configs(self) -> list[Any]:
        """Return the tables' configs, as they were given."""
        return self._embedding_bag_configs

    def is_weighted(self) -> bool:
        """Return whether the input's weights multiply the vectors."""
        return self._is_weighted

    @property
    def device(self) -> torch.device:
        """The memory's device."""
        return self._weight().device

    def _read_together(
        self, launch: _Launch, keys: tuple[str, ...], bags: Bags, dtype: torch.dtype
    ) -> Tensor:
        weight = self._weight()
        lookup = launch.lookup
        field_features = None
        if lookup.group_dims or keys != tuple(launch.places):
            places = [launch.places.get(key, (-1, -1)) for key in keys]
            groups = range(len(lookup.group_dims) or 1)
            rows = [number if group == row else -1 for row in groups for group, number in places]
            field_features = shared_constants(tuple(rows), weight.device)
            if lookup.group_dims:
                field_features = field_features.view(len(groups), len(keys))
        constants = self._constants_beside(weight)
        bags = Bags(bags.ids, bags.offsets, bags.weights, field_features, constants)
        output = look_up(weight, bags, lookup, dtype, shares=True)
        if len(constants) > lookup.features:
            output = output * constants[lookup.features :, None].view(torch.float64).to(dtype)
        if launch.row_counts and len(output):
            _check_rows(bags, keys, launch.row_counts, len(output))
        return output.flatten(1)

    def _read_alone(self, feature: _Feature, field: int, batch: int, starts: list[int], bags: Bags) -> Tensor:
        assert bags.offsets is not None
        span = slice(starts[field], starts[field + 1])
        offsets = bags.offsets[field * batch : (field + 1) * batch + 1] - span.start
        weights = None if bags.weights is None else bags.weights[span]
        return self.embedding_bags[feature.table](bags.ids[span], offsets, weights)

    def _read_deduplicated(self, features: Any, dtype: torch.dtype) -> Tensor:
        """Read an input that has each feature's distinct bags, and the bag of each sample."""
        names, bag_of_sample = features.inverse_indices()
        by_name = features.to_dict()
        vectors = []
        for feature in self._features:
            bags = by_name[feature.name]
            weights = bags.weights() if self._is_weighted else None
            distinct = self.embedding_bags[feature.table](bags.values(), bags.offsets(), weights)
            vectors.append(distinct.to(dtype)[bag_of_sample[names.index(feature.name)]])
        return torch.cat(vectors, 1)

    def _read(self, features: KeyedJagged, dtype: torch.dtype) -> Tensor:
        keys = jagged_keys(features, [feature.name for feature in self._features])
        weights = features.weights_or_none() if self._is_weighted else None
        offsets = features.offsets()
        check_bag_tensors(features.values(), offsets, weights)
        bags = Bags(features.values(), offsets, weights, None, None)
        launch = self._launch
        vectors = {}
        if launch is not None:
            together = self._read_together(launch, keys, bags, dtype)
            if len(launch.features) == len(self._features):
                return together
            pieces = together.split([feature.dim for feature in launch.features], 1)
            vectors = dict(zip(launch.features, pieces, strict=True))
        batch = (len(offsets) - 1) // len(keys)
        starts = offsets[::batch].tolist() if batch else [0] * (len(keys) + 1)
        for feature in self._features:
            if feature not in vectors:
                vectors[feature] = self._read_alone(feature, keys.index(feature.name), batch, starts, bags)
        return torch.cat([vectors[feature].to(dtype) for feature in self._features], 1)

    def forward(self, features: KeyedJagged) -> Any:
        """Pool each sample's bag of each feature.

        Args:
            features: A KeyedJaggedTensor. Its keys are matched by name, and other keys are skipped.

        Returns:
            A KeyedTensor of [batch, the sum of the features' dims]. It is TorchRec's if that is imported.

        Raises:
            TypeError: If the input is no KeyedJaggedTensor.
            ValueError: If it lacks a feature, or weights that are needed.
        """
        if not hasattr(features, "weights_or_none"):
            raise TypeError(f"the input must be a KeyedJaggedTensor, not {type(features).__name__}")
        if self._is_weighted and features.weights_or_none() is None:
            raise ValueError("this collection has is_weighted=True, but its input has no weights")
        if torch.compiler.is_compiling():
            if self._planned_digests != [table._digest for table in self._hashed_tables()]:
                _plan_again(self, None)
        elif self._planned_for != self._table_states():
            self._plan()
        dtype = self._output_dtype or sum_dtype(self._weight().dtype)
        if has_inverse_indices(features):
            values = self._read_deduplicated(features, dtype)
        else:
            values = self._read(features, dtype)
        torchrec = sys.modules.get("torchrec.sparse.jagged_tensor")
        return (KeyedTensor if torchrec is None else torchrec.KeyedTensor)(self._keys, self._dims, values)


@never_compiled
def _plan_again(collection: Any, _: Any) -> None:
    collection._plan()


def plan_collections(model: torch.nn.Module) -> None:
    """Plan launches anew after tables change their addressing, which spares a compiled graph break."""
    for module in model.modules():
        if isinstance(module, HashedEmbeddingBagCollection):
            module._plan()
