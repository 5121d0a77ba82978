"""Many features in one launch."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, Protocol

from torch import Tensor

from hashweave.backends.lookup import Bags
from hashweave.memory import Memory
from hashweave.nn.base import HashedTables
from hashweave.ops.prepare import check_bag_tensors, shared_constants
from hashweave.schemes.admission import Admission, Admitted
from hashweave.schemes.base import Scheme
from hashweave.schemes.robe import Robe


class KeyedJagged(Protocol):
    """The part of TorchRec's KeyedJaggedTensor that a collection reads."""

    def keys(self) -> list[str]: ...
    def values(self) -> Tensor: ...
    def offsets(self) -> Tensor: ...
    def weights_or_none(self) -> Tensor | None: ...


def has_inverse_indices(jagged: KeyedJagged) -> bool:
    return hasattr(jagged, "inverse_indices_or_none") and jagged.inverse_indices_or_none() is not None


def jagged_keys(jagged: KeyedJagged, features: Sequence[str]) -> tuple[str, ...]:
    """The input's keys. Raises unless each feature stands once among them, and all have one batch size."""
    if hasattr(jagged, "variable_stride_per_key") and jagged.variable_stride_per_key():
        raise ValueError("a KeyedJaggedTensor with a different batch size for each key is not supported")
    if has_inverse_indices(jagged):
        raise ValueError("a KeyedJaggedTensor with inverse indices is not supported")
    keys = tuple(jagged.keys())
    if keys != tuple(features) or len(set(keys)) < len(keys):
        wrong = [name for name in features if keys.count(name) != 1]
        if wrong:
            raise ValueError(f"features {wrong} must each stand once among the keys, {list(keys)}")
    return keys


def _tables_by_feature(features: Iterable[str] | Mapping[str, str]) -> dict[str, str]:
    # A set's order differs between processes, and the order is the output's.
    if isinstance(features, str | Set) and not isinstance(features, type({}.keys())):
        raise TypeError(f"features must be a list of names or a dict of feature to table, not {features!r}")
    pairs = list(features.items()) if isinstance(features, Mapping) else [(name, name) for name in features]
    if not pairs:
        raise ValueError("a collection needs at least one feature")
    for name in (name for pair in pairs for name in pair):
        if not isinstance(name, str):
            raise TypeError(f"features and tables are named by strings, not by {name!r}")
    repeated = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
    if repeated:
        raise ValueError(
            f"features {repeated} stand twice: to share a table, pass a dict of feature to table"
        )
    return dict(pairs)


class HashedEmbeddingCollection(HashedTables):
    """Pools a bag of ids for each of many features, in one launch.

    Args:
        memory: The memory to read, which other layers may share. None with `RandomSigns`.
        features: Names, or a dict of feature to table. Features of one table give an id the same vector. A
            table's name is hashed, never its position, so features can be added and reordered.
        embedding_dim: The length of a vector.
        scheme: Where each id's weights lie in the memory. By default `Robe()`.
        mode: How a bag is pooled: "sum", "mean" or "max". An empty bag gives zeros.
        padding_idx: An id that gives zeros, counts in no mean and gets no gradient.
        admission: A filter of frequent ids. Those that it refuses read one default vector of their table.
        scale: Multiplies every vector.
        sparse: Gives the memory a sparse gradient, so that a step moves only the rows that were read.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a feature stands twice, a setting is out of range, or the admission has counted none of
            the tables.

    Examples:
        >>> features = {"user": "users", "item": "items", "last_item": "items"}
        >>> layer = hw.nn.HashedEmbeddingCollection(hw.Memory("4kB"), features, 16)
        >>> vectors = layer(torch.tensor([[7, 7, 7]]))
        >>> vectors.shape
        torch.Size([1, 3, 16])
        >>> user, item, last_item = vectors[0]
        >>> torch.equal(user, item), torch.equal(item, last_item)
        (False, True)
    """

    def __init__(
        self,
        memory: Memory | None,
        features: Iterable[str] | Mapping[str, str],
        embedding_dim: int,
        *,
        scheme: Scheme | None = None,
        mode: str = "sum",
        padding_idx: int | None = None,
        admission: Admission | None = None,
        scale: float = 1.0,
        sparse: bool = False,
    ) -> None:
        tables = _tables_by_feature(features)
        chosen: Any = Robe() if scheme is None else scheme
        super().__init__(
            memory,
            tuple(tables.values()),
            embedding_dim,
            chosen if admission is None else Admitted(chosen, admission),
            mode=mode,
            padding_idx=padding_idx,
            include_last_offset=True,
            scale=scale,
            sparse=sparse,
        )
        self._features = tuple(tables)
        self._check_names(admission)
        self._feature_index = {name: index for index, name in enumerate(tables)}

    def _check_names(self, admission: Admission | None) -> None:
        for feature, table in zip(self._features, self._tables, strict=True):
            if (
                admission is not None
                and admission._has_counted(feature)
                and not admission._has_counted(table)
            ):
                raise ValueError(
                    f"the admission has counted feature {feature!r}, but goes by its table, {table!r}"
                )

    @property
    def features(self) -> tuple[str, ...]:
        """The features' names, in the output's order."""
        return self._features

    @property
    def admission(self) -> Admission | None:
        """The filter of frequent ids, or None. If you replace it, ids that both admit keep their vectors."""
        return self._scheme.admission if isinstance(self._scheme, Admitted) else None

    @admission.setter
    def admission(self, admission: Admission | None) -> None:
        scheme = self.scheme if admission is None else Admitted(self.scheme, admission)
        scheme = scheme._filled_in(self.embedding_dim, self._tables, self._claim_seed)
        self._check_names(admission)
        self._configure(scheme, self._lookup_for(scheme, self.scale))

    def _load_from_state_dict(self, *arguments: Any, **settings: Any) -> None:
        had_admission = self.admission is not None
        super()._load_from_state_dict(*arguments, **settings)
        if had_admission and self.admission is None:
            warnings.warn(
                "this state_dict has no admission, so the layer's is dropped: set it after loading",
                stacklevel=2,
            )

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows."""
        admission = "" if self.admission is None else f", admission={self.admission}"
        return f"{len(self._features)} features, {super().extra_repr()}{admission}"

    def forward(
        self,
        input: Tensor | KeyedJagged,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        """Pool each sample's bag of each feature.

        Args:
            input: Ids of [batch, features], or [batch, features, length] for bags of one length; or flat ids,
                with `offsets`; or TorchRec's KeyedJaggedTensor alone, whose keys are matched by name.
            offsets: The features * batch + 1 bounds of flat ids. Bag `f * batch + b` is feature f of sample
                b.
            per_sample_weights: A factor for each id, shaped as the ids. It needs mode="sum".

        Returns:
            [batch, features, embedding_dim].

        Raises:
            TypeError: If the ids are not int32 or int64.
            ValueError: If shapes, offsets or devices do not fit, or a feature is missing among the keys.
        """
        weight = self._weight()
        constants = self._constants_beside(weight)
        if isinstance(input, Tensor):
            bags = self._tensor_bags(input, offsets, per_sample_weights, constants)
        elif not hasattr(input, "weights_or_none"):
            raise TypeError(f"the ids must be a tensor or a KeyedJaggedTensor, not {type(input).__name__}")
        elif offsets is not None or per_sample_weights is not None:
            raise ValueError("a KeyedJaggedTensor brings its own offsets and weights: pass it alone")
        else:
            bags = self._keyed_bags(input, constants)
        return self._look_up(weight, bags)

    def _tensor_bags(
        self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, constants: Tensor
    ) -> Bags:
        check_bag_tensors(ids, offsets, weights)
        if offsets is None:
            count = len(self._features)
            if ids.dim() not in (2, 3) or ids.shape[1] != count:
                raise ValueError(
                    f"without offsets the ids must be [batch, {count}] or [batch, {count}, length], "
                    f"not {list(ids.shape)}"
                )
            if ids.dim() == 2:
                ids = ids[..., None]
                weights = None if weights is None else weights[..., None]
        return Bags(ids, offsets, weights, None, constants)

    def _keyed_bags(self, jagged: KeyedJagged, constants: Tensor) -> Bags:
        keys = jagged_keys(jagged, self._features)
        field_features = None
        if keys != self._features:
            indices = tuple(self._feature_index.get(key, -1) for key in keys)
            field_features = shared_constants(indices, constants.device)
        ids = jagged.values()
        offsets = jagged.offsets()
        weights = jagged.weights_or_none()
        check_bag_tensors(ids, offsets, weights)
        return Bags(ids, offsets, weights, field_features, constants)

    def _index_of(self, feature: str) -> int:
        if feature not in self._feature_index:
            raise ValueError(f"{feature!r} is not among this collection's features, {list(self._features)}")
        return self._feature_index[feature]

    def addresses(self, ids: Tensor, feature: str) -> Tensor:
        """Find where each element of one feature's vectors lies in the memory.

        Args:
            ids: Ids of any shape.
            feature: The feature's name.

        Returns:
            Int64 [..., embedding_dim]: indices into the flattened `memory.weight`. With `Codes`, each stage's
            follow those of the one before.

        Raises:
            ValueError: If the collection has no such feature.
        """
        return self._addresses(ids, self._index_of(feature))

    def materialize(self, num_embeddings: int, feature: str) -> Tensor:
        """Build one feature's plain table of ids 0, 1, ..., through which gradients reach the memory.

        Args:
            num_embeddings: The number of rows.
            feature: The feature's name.

        Returns:
            [num_embeddings, embedding_dim].

        Raises:
            ValueError: If the collection has no such feature.
        """
        return self._materialize(num_embeddings, self._index_of(feature))
