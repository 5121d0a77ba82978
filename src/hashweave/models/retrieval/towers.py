"""A user's vector and an item's, whose dot product is the score.

All but their last element give the cosine of the two, over a temperature. The last adds a prior that falls
with the logarithm of the item's position, and so costs no bytes.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hashweave._compat import is_exporting
from hashweave.config import ModelConfig
from hashweave.data.batch import Inputs
from hashweave.data.history_splits import SEQUENCE_LENGTH
from hashweave.data.interactions import Histories
from hashweave.data.schema import Schema
from hashweave.errors import InputError, setting
from hashweave.memory import Memory
from hashweave.models.base import MEMORY, Backward, Model, SeededInit, load_with_frozen_embeddings
from hashweave.models.neural import memory_of
from hashweave.models.retrieval.catalogue import Catalogue
from hashweave.models.retrieval.encoders import ENCODERS
from hashweave.models.retrieval.sampled_softmax import LogSumExp, NegativeSampler, score_offsets
from hashweave.nn import Embedding, HashedEmbedding
from hashweave.schemes import Codes, Robe

CODEBOOK_DTYPE = torch.float16
_INITIAL_STD = 0.1
# On validation rows of two logs, 0.07 and 0.14 both lost 3 to 6% of the recall.
_TEMPERATURE = 0.1
_FIRST_PRIOR = 0.5
_PRIOR_OFFSET = 10  # positions. The first few items differ less than a power law would have it
_MIN_NORM = 1e-6
_MIN_DECODED_NORM = 0.5  # an item without codes reads the short mean, which must not become a direction
_PADDED_ITEMS_AT_ONCE = 2**14


@dataclass(frozen=True)
class TowerArchitecture:
    network: str  # the encoder
    dim: int
    memory_numel: int
    scheme: str  # "codes", or during a training "table"
    seed: int


def _unit(vectors: Tensor, min_norm: float) -> Tensor:
    return functional.pad(functional.normalize(vectors[..., :-1], dim=-1, eps=min_norm), (0, 1))


def _priors(positions: Tensor) -> Tensor:
    return -(positions / _PRIOR_OFFSET).float().log1p()


def _padded_by_length(histories: Histories) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield some users at a time, and their items as [users, width]. Like lengths need little padding."""
    lengths = histories.lengths
    starts = lengths.cumsum() - lengths
    keys = np.append(histories.keys, 0)
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        width = max(lengths[order[0]], 1)
        users, order = np.split(order, [max(_PADDED_ITEMS_AT_ONCE // width, 1)])
        yield users, keys.take(starts[users, None] + np.arange(width), mode="clip")


class TwoTowers(Model):
    architecture: TowerArchitecture
    architecture_class = TowerArchitecture
    steps: Tensor  # which seed each step's draws, so that a checkpoint covers those

    def __init__(self, schema: Schema, architecture: TowerArchitecture, outputs: int = 1) -> None:
        super().__init__(schema, architecture, outputs)
        dim = architecture.dim
        self.catalogue = Catalogue()
        self.log_prior = torch.nn.Parameter(torch.tensor([math.log(_FIRST_PRIOR)]))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self.embeddings: Any
        with SeededInit(architecture.seed):
            with torch.device("cpu"):  # arithmetic on meta would take seconds to import
                self.encoder = ENCODERS[architecture.network](dim)
            if architecture.scheme == "table":
                weight = torch.randn(architecture.memory_numel // dim, dim) * _INITIAL_STD
                self.embeddings = Embedding.from_pretrained(weight, freeze=False, sparse=True)
            else:  # a state_dict that is loaded brings the codes
                self.embeddings = HashedEmbedding(
                    Memory(numel=architecture.memory_numel), dim, scheme=Robe(1)
                )

    @classmethod
    def check(cls, config: ModelConfig, schema: Schema) -> None:
        others = config.sizes().keys() - {"dim"}
        if others:
            raise InputError(f"{setting(min(others))} does not apply to {setting('task', schema.task)}")
        if config.dim == 1:
            raise InputError(f"{setting('dim')} must be 2 or more, since one element holds the popularity")
        if ENCODERS[str(config.model)].is_ordered and schema.time is None:
            raise InputError(
                f"{setting('model', config.model)} needs {setting('time')}, for the items' order"
            )

    def with_codes(self, scheme: Codes, codebooks: Tensor) -> Self:
        """Return a twin whose items' vectors are these."""
        architecture = replace(self.architecture, memory_numel=codebooks.numel(), scheme="codes")
        with torch.device("meta"):
            model = type(self)(self.schema, architecture)
        memory = memory_of(codebooks.float().flatten().cpu())
        model.embeddings = HashedEmbedding(memory, architecture.dim, scheme=scheme, sparse=True)
        model.take_over(self)
        model.catalogue = self.catalogue
        model.record = self.record
        return model.to(self.device)

    def take_over(self, other: "TwoTowers") -> None:
        """Copy all that is not of one item."""
        for name in ("encoder", "log_prior", "steps"):
            setattr(self, name, copy.deepcopy(getattr(other, name)))

    @property
    def embedding_weight(self) -> Tensor:
        return (
            self.embeddings.weight if self.architecture.scheme == "table" else self.embeddings.memory.weight
        )

    @property
    def embedding_bytes(self) -> int:
        """The catalogue's ids are not counted."""
        if self.architecture.scheme == "table":
            return self.embedding_weight.nbytes
        return self.embeddings.scheme.nbytes + self.architecture.memory_numel * CODEBOOK_DTYPE.itemsize

    @property
    def widest_activation(self) -> int:
        return 3 * SEQUENCE_LENGTH * self.architecture.dim

    def are_unknown(self, ids: Tensor, features: Tensor) -> Tensor:
        return self.catalogue.find(ids) < 0

    def stored_state(self) -> dict[str, Tensor]:
        state = super().stored_state()
        return state | ({MEMORY: state[MEMORY].to(CODEBOOK_DTYPE)} if MEMORY in state else {})

    def load_stored_state(self, stored: dict[str, Tensor]) -> None:
        super().load_stored_state(stored | ({MEMORY: stored[MEMORY].float()} if MEMORY in stored else {}))

    def load_frozen(self, stored: dict[str, Tensor]) -> None:
        load_with_frozen_embeddings(self, stored)

    @property
    def _min_norm(self) -> float:
        return _MIN_NORM if self.architecture.scheme == "table" else _MIN_DECODED_NORM

    def directions(self, vectors: Tensor) -> Tensor:
        """Turn items' rows into unit vectors whose last element is 0."""
        return _unit(vectors, self._min_norm)

    @torch.no_grad()
    def item_vectors(self, positions: Tensor) -> Tensor:
        """Return the directions with their priors. In place, since a search decodes the whole catalogue."""
        vectors = self.embeddings(positions)
        vectors /= vectors[:, :-1].norm(dim=1, keepdim=True).clamp_(min=self._min_norm)
        vectors[:, -1] = _priors(positions)
        return vectors

    def as_query(self, encoded: Tensor) -> Tensor:
        """An encoding of zeros leaves the prior alone, and so gets the popular items."""
        prior = self.log_prior.exp().expand(encoded.shape[0], 1)
        return torch.cat([_unit(encoded, _MIN_NORM)[:, :-1] / _TEMPERATURE, prior], 1)

    def forward(self, items: Tensor, lengths: Tensor) -> Tensor:
        """Map positions [users, width], with the latest last and padded with anything, to users' vectors."""
        if self.encoder.is_ordered:
            # An exported graph has one width from here on, since export cannot reason about a minimum.
            width = SEQUENCE_LENGTH if is_exporting() else min(items.shape[1], SEQUENCE_LENGTH)
            places = (lengths - width).clamp(min=0)[:, None] + torch.arange(width, device=items.device)
            items = items.gather(1, torch.where(places < lengths[:, None], places, 0))
            lengths = lengths.clamp(max=SEQUENCE_LENGTH)
        vectors = self.embeddings(items.clamp(0, len(self.catalogue) - 1))
        return self.as_query(self.encoder(self.directions(vectors), lengths))

    def located(self, histories: Histories) -> Histories:
        """Return the known items, each as its position."""
        positions = self.catalogue.find(torch.from_numpy(histories.keys)).numpy()
        return Histories(positions, histories.lengths).where(positions >= 0)

    @torch.no_grad()
    def user_vectors(self, located: Histories) -> Tensor:
        if self.encoder.is_ordered:
            located = located.where(located.lengths[located.owners] - located.places <= SEQUENCE_LENGTH)
        else:
            located = located.distinct()
        vectors = torch.empty(len(located), self.architecture.dim, dtype=torch.float32, device=self.device)
        for users, items in _padded_by_length(located):
            arrays = (items, located.lengths[users])
            vectors[users] = self(*(torch.from_numpy(array).to(self.device) for array in arrays))
        return vectors

    def prepare_training(self, keys: np.ndarray, counts: np.ndarray) -> None:
        """Take the hashed ids of the input's items, and the count of every position."""
        self._sampler = NegativeSampler(torch.from_numpy(counts), self.device)
        is_in_input = torch.zeros(len(counts), dtype=torch.bool)
        is_in_input[self.catalogue.find(torch.from_numpy(keys))] = True
        self._is_in_input = is_in_input.to(self.device)

    def backpropagate(self, inputs: Inputs, backward: Backward) -> Tensor:
        """A sampled softmax. Each target's logit is its score less the log-sum-exp of the negatives'."""
        assert inputs.bags is not None
        self.steps += 1
        seed = np.random.SeedSequence([self.architecture.seed, int(self.steps)]).generate_state(1)[0]
        generator = torch.Generator(self.device).manual_seed(int(seed))
        positions = self.catalogue.find(inputs.bags.keys)
        lengths = inputs.bags.offsets.diff()
        negatives, log_chances = self._sampler.draw(generator)
        both = torch.cat([positions, negatives])
        directions = self.directions(self.embeddings(both))
        items, others = torch.cat([directions[:, :-1], _priors(both)[:, None]], 1).split(
            [len(positions), len(negatives)]
        )
        # An earlier training's item that this input lacks would only ever be pushed away.
        others = torch.where(self._is_in_input[negatives, None], others, others.detach())
        encoded, owners, targets, askers = self.encoder.queries(
            directions[: len(positions)], lengths, generator
        )
        queries = self.as_query(encoded)
        offsets = score_offsets(negatives, log_chances, positions, lengths)
        totals = LogSumExp.apply(queries, others, offsets, owners)
        scores = (queries.index_select(0, askers) * items.index_select(0, targets)).sum(1)
        return backward(scores - totals.index_select(0, askers), owners[askers])
