"""Exact top-k search, a block of scores at a time, so that nothing holds users times items."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hashweave.data.interactions import Histories
from hashweave.models.retrieval.towers import TwoTowers

_ITEMS_AT_ONCE = 2**16
_ITEMS_IN_CACHE = 2**13
_SCORES_AT_ONCE = {"cpu": 2**22, "cuda": 2**27}
_RUN = 32


class Found(NamedTuple):
    """For each query, from the best on. Where it has fewer than k items, the scores end in -inf."""

    scores: Tensor
    positions: Tensor
    totals: Tensor  # the log-sum-exp of all its scores, if that is asked for


def _best(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the highest of [items, queries] as [queries, k], with their places.

    They lie in the k runs with the highest maxima, so `topk` need not see the others.
    """
    if 4 * k * _RUN > len(scores):
        return scores.T.topk(min(k, len(scores)), sorted=False)
    runs = scores.unflatten(0, (-1, _RUN)).amax(1).T.contiguous().topk(k, sorted=False).indices
    places = (runs[..., None] * _RUN + torch.arange(_RUN, device=runs.device)).flatten(1)
    best, chosen = scores.T.gather(1, places).topk(k, sorted=False)
    return best, places.gather(1, chosen)


@torch.no_grad()
def top_k(
    model: TwoTowers,
    queries: Tensor,
    k: int,
    hidden: Histories | None = None,
    candidates: Tensor | None = None,
    *,
    with_totals: bool = False,
) -> Found:
    """Search the `candidates`, which are rising positions, or else all. `hidden` has some for each query."""
    device = queries.device
    candidates = torch.arange(len(model.catalogue)) if candidates is None else candidates
    k = min(k, len(candidates))
    best = queries.new_full((len(queries), k), -math.inf)
    positions = torch.zeros_like(best, dtype=torch.int64)
    totals = queries.new_full((len(queries),), -math.inf)
    hidden = hidden or Histories.empty(len(queries))
    hidden_owners, hidden_positions = (
        torch.from_numpy(each).to(device) for each in (hidden.owners, hidden.keys)
    )
    # For a request's few queries, decoding is most of the work, and a block must stay in the cache.
    block_size = _ITEMS_IN_CACHE if device.type == "cpu" and len(queries) <= 16 else _ITEMS_AT_ONCE
    for block in candidates.to(device).split(block_size) if k else ():
        items = model.item_vectors(functional.pad(block, (0, -len(block) % _RUN)))
        size = max(_SCORES_AT_ONCE.get(device.type, 2**22) // len(items) // 16 * 16, 16)
        places = torch.searchsorted(block[:-1], hidden_positions)
        is_here = block[places] == hidden_positions
        owners = hidden_owners[is_here]
        places = places[is_here]
        cuts = torch.searchsorted(owners, torch.arange(0, len(queries) + size, size, device=device)).tolist()
        buffer = items.new_empty(len(items) * min(size, len(queries)))
        for start, cut in zip(range(0, len(queries), size), itertools.pairwise(cuts), strict=True):
            rows = slice(start, start + size)
            count = len(queries[rows])
            scores = torch.mm(items, queries[rows].T, out=buffer[: len(items) * count].view(-1, count))
            scores[len(block) :] = -math.inf
            scores[places[slice(*cut)], owners[slice(*cut)] - start] = -math.inf
            if with_totals:
                totals[rows] = totals[rows].logaddexp(scores.logsumexp(0))
            new, at = _best(scores, k)
            best[rows], chosen = torch.cat([best[rows], new], 1).topk(k)
            positions[rows] = torch.cat([positions[rows], block[at.clamp(max=len(block) - 1)]], 1).gather(
                1, chosen
            )
    return Found(best, positions, totals)
