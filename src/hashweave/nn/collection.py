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
    """Pools a bag of ids for each feature into [batch, features, embedding_dim].

    It is called in one of three ways:

    - `(ids)`, with ids [batch, features], or [batch, features, length] for bags of one length.
    - `(values, offsets)`, with features * batch + 1 offsets: bag `f * batch + b` is feature f of sample b.
    - `(keyed_jagged_tensor)`, from TorchRec. Keys are matched by name, and other keys are skipped.

    Args:
        features: names, or a dict of feature to table. Features of one table give an id the same vector.
            A table's name is hashed, never its position, so features can be added and reordered.
        admission: ids that it refuses all read one default vector of their table.

    The other arguments are those of `HashedEmbeddingBag`.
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
        """It may be replaced. An id that both filters admit keeps its vector."""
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
        admission = "" if self.admission is None else f", admission={self.admission}"
        return f"{len(self._features)} features, {super().extra_repr()}{admission}"

    def forward(
        self,
        input: Tensor | KeyedJagged,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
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
        """[..., dim]: the index in the flat memory of each element of one feature's vectors."""
        return self._addresses(ids, self._index_of(feature))

    def materialize(self, num_embeddings: int, feature: str) -> Tensor:
        """[num_embeddings, dim]: one feature's vectors of ids 0, 1, ..., as a differentiable table."""
        return self._materialize(num_embeddings, self._index_of(feature))
