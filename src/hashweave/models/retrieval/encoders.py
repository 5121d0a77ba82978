"""From the unit vectors of a history's items to one vector: by their mean, or by a causal transformer.

A forward takes padded histories, [histories, width, dim], with their `lengths`. For training, `queries` takes
them one after another, as [items, dim].
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hashweave.data.history_splits import SEQUENCE_LENGTH

_TARGETS_OF_A_QUERY = 8
_LAYERS = 2
_DROPOUT = 0.2
_FUTURE = -1e9
_AGE_SLOPES = (0.5, 1.5)  # at first one head looks far back, and the other near


class Queries(NamedTuple):
    """What a batch of histories predicts of itself."""

    vectors: Tensor  # [queries, dim]
    owners: Tensor  # each query's history
    targets: Tensor  # the items that are predicted, as indices
    askers: Tensor  # the query that predicts each


def _owners(lengths: Tensor) -> Tensor:
    return torch.repeat_interleave(lengths)


def _sums(vectors: Tensor, groups: Tensor, count: int) -> Tensor:
    return vectors.new_zeros(count, vectors.shape[1]).index_add(0, groups, vectors)


class MeanEncoder(nn.Module):
    """Only the direction counts, so it sums."""

    is_ordered = False

    def __init__(self, dim: int) -> None:
        super().__init__()

    def forward(self, items: Tensor, lengths: Tensor) -> Tensor:
        is_filled = torch.arange(items.shape[1], device=items.device) < lengths[:, None]
        return (items * is_filled[..., None]).sum(1)

    def queries(self, items: Tensor, lengths: Tensor, generator: torch.Generator) -> Queries:
        """Deal each history's items into random groups, each of which is predicted from all the others."""
        owners = _owners(lengths)
        counts = (-(-lengths // _TARGETS_OF_A_QUERY)).clamp(min=lengths.clamp(max=4))
        draws = torch.rand(len(items), generator=generator, device=items.device, dtype=torch.float64)
        turns = (owners + draws).argsort().argsort()  # which count up through each history, in a random order
        groups = (counts.cumsum(0) - counts)[owners] + turns % counts[owners]
        askers = _owners(counts)
        vectors = _sums(items, owners, len(lengths)).index_select(0, askers) - _sums(
            items, groups, len(askers)
        )
        return Queries(vectors, askers, torch.arange(len(items), device=items.device), groups)


class _Block(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.head_dim = -(-dim // len(_AGE_SLOPES))
        width = self.head_dim * len(_AGE_SLOPES)
        self.attention_norm = nn.LayerNorm(dim)
        self.projections = nn.Linear(dim, 3 * width)
        self.output = nn.Linear(width, dim)
        # By how far back an item is. Unlike a vector for each place, it is the same wherever a window starts.
        self.by_age = nn.Parameter(
            -torch.tensor(_AGE_SLOPES)[:, None] * torch.arange(SEQUENCE_LENGTH).log1p()
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim)
        )

    def attend(self, projected: Tensor) -> Tensor:
        """Map [histories, length, 3 * width] to [histories, length, width]."""
        queries, keys, values = projected.unflatten(2, (3, -1, self.head_dim)).permute(2, 0, 3, 1, 4).unbind()
        places = torch.arange(projected.shape[1], device=projected.device)
        ages = places[:, None] - places
        bias = self.by_age.index_select(1, ages.clamp(min=0).flatten()).unflatten(1, ages.shape)
        scores = queries @ keys.transpose(2, 3) / math.sqrt(self.head_dim) + torch.where(
            ages < 0, _FUTURE, bias
        )
        return (scores.softmax(3) @ values).transpose(1, 2).flatten(2)


_Attention = Callable[[_Block, Tensor], Tensor]


def _ragged_attention(lengths: Tensor) -> _Attention:
    """Pad for the attention alone. Most histories are short, so those go apart from the long ones."""
    owners = _owners(lengths)
    places = torch.arange(len(owners), device=lengths.device) - (lengths.cumsum(0) - lengths)[owners]
    is_short = lengths <= SEQUENCE_LENGTH // 4
    slots = torch.empty_like(owners)
    shapes = []
    taken = 0
    for is_chosen in (is_short, ~is_short):
        count = int(is_chosen.sum())
        width = int(lengths[is_chosen].max().clamp(min=1)) if count else 1
        slots = torch.where(
            is_chosen[owners], taken + (is_chosen.cumsum(0) - 1)[owners] * width + places, slots
        )
        shapes.append((count, width))
        taken += count * width

    def attention(block: _Block, projected: Tensor) -> Tensor:
        padded = projected.new_zeros(taken, projected.shape[1]).index_copy(0, slots, projected)
        parts = zip(padded.split([count * width for count, width in shapes]), shapes, strict=True)
        attended = [block.attend(part.unflatten(0, shape)).flatten(0, 1) for part, shape in parts]
        return torch.cat(attended).index_select(0, slots)

    return attention


class TransformerEncoder(nn.Module):
    """As SASRec (Kang and McAuley, 2018). A history may have `SEQUENCE_LENGTH` items."""

    is_ordered = True

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.blocks: Any = nn.ModuleList(_Block(dim) for _ in range(_LAYERS))

    def _states(
        self, items: Tensor, attention: _Attention, generator: torch.Generator | None = None
    ) -> Tensor:
        def dropout(values: Tensor) -> Tensor:
            if generator is None:
                return values
            draws = torch.rand(values.shape, generator=generator, device=values.device)
            return values * ((draws >= _DROPOUT) / (1 - _DROPOUT))

        states = dropout(items * math.sqrt(items.shape[-1]))
        for block in self.blocks:
            states = states + dropout(
                block.output(attention(block, block.projections(block.attention_norm(states))))
            )
            states = states + dropout(block.mlp(states))
        return states

    def forward(self, items: Tensor, lengths: Tensor) -> Tensor:
        is_last = torch.arange(1, items.shape[1] + 1, device=items.device) == lengths[:, None]
        return (self._states(items, _Block.attend) * is_last[..., None]).sum(1)

    def queries(self, items: Tensor, lengths: Tensor, generator: torch.Generator) -> Queries:
        """Predict each item from those before it."""
        owners = _owners(lengths)
        states = self._states(items, _ragged_attention(lengths), generator)
        earlier = (owners[:-1] == owners[1:]).nonzero()[:, 0]
        askers = torch.arange(len(earlier), device=items.device)
        return Queries(states.index_select(0, earlier), owners[earlier], earlier + 1, askers)


ENCODERS: dict[str, type[MeanEncoder | TransformerEncoder]] = {
    "mean": MeanEncoder,
    "transformer": TransformerEncoder,
}
