"""Builds the model that trains, a plain table, and from that the coded one that is saved."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hashweave.config import ModelConfig
from hashweave.data.history_splits import HistorySplits
from hashweave.data.interactions import NO_NAMES
from hashweave.errors import InputError, setting
from hashweave.models.base import check_capacity
from hashweave.models.retrieval.catalogue import Catalogue
from hashweave.models.retrieval.towers import CODEBOOK_DTYPE, TowerArchitecture, TwoTowers
from hashweave.quantization.allocation import code_tables, smallest_size
from hashweave.quantization.sensitivity import Sensitivity
from hashweave.schemes import Codes

logger = logging.getLogger(__name__)

_DIM = 64
# An interaction counts as a target and in a history, and again in the last passes.
_FIRMNESS = 4
_KNOTS = 32
_MAX_EXACT_ITEMS = 2**12
_SPARE_BYTES = 2**16  # for codebooks, beside a byte for each element. More would change no recommendation
_ITEMS_AT_ONCE = 2**16


def _knots(count: int) -> np.ndarray:
    """Return the positions at which a model records its items' counts."""
    return np.unique(np.geomspace(1, count, _KNOTS).round().astype(np.int64)) - 1


def item_counts(model: TwoTowers) -> np.ndarray:
    """Estimate each position's count of users, from those that the model has recorded."""
    count = len(model.catalogue)
    return np.interp(np.log1p(np.arange(count)), np.log1p(_knots(count)), model.record["item_counts"])


def _directions(model: TwoTowers) -> Iterator[Tensor]:
    for positions in torch.arange(len(model.catalogue), device=model.device).split(_ITEMS_AT_ONCE):
        yield model.directions(model.embeddings(positions))


def _trained_directions(model: TwoTowers) -> Iterator[Tensor]:
    """Yield those from before the coding, if the model has kept them."""
    if not model.training_state:
        return _directions(model)
    blocks = model.training_state["directions"].split(_ITEMS_AT_ONCE)
    return (torch.nn.functional.normalize(block.float()) for block in blocks)


@torch.no_grad()
def new_table(
    config: ModelConfig, data: HistorySplits, parent: TwoTowers | None, seed: int, device: torch.device
) -> TwoTowers:
    """Return a model of all items so far, on the CPU. It starts from any earlier model."""
    old = NO_NAMES if parent is None else parent.catalogue.names
    names = old.then(data.items)
    counts = np.zeros(len(names.keys))
    if parent is not None:
        earlier = item_counts(parent)
        counts[: len(earlier)] = earlier * earlier.sum() / (earlier.sum() + data.counts.sum())
    counts[Catalogue(names).find(torch.from_numpy(data.items.keys)).numpy()] += data.counts
    order = np.argsort(-counts, kind="stable")
    dim = (config.dim or _DIM) if parent is None else parent.architecture.dim
    needed = smallest_size(torch.empty(len(order), dim, dtype=CODEBOOK_DTYPE, device="meta"))
    if config.budget < needed:
        raise InputError(f"{len(order):,} items need a {setting('budget')} of {needed:,} bytes or more")
    check_capacity(len(order) * dim, device)
    model = TwoTowers(data.schema, TowerArchitecture(str(config.model), dim, len(order) * dim, "table", seed))
    model.catalogue = Catalogue(names.take(order))
    model.record = {"item_counts": counts[order][_knots(len(order))].tolist()}
    if parent is not None:
        model.take_over(parent)
        # A long row is slow to turn. So the penalty holds each item as firmly as its earlier users did.
        norms = torch.from_numpy(np.sqrt(_FIRMNESS * (1 + earlier))).float().split(_ITEMS_AT_ONCE)
        positions = model.catalogue.find(torch.from_numpy(old.keys)).split(_ITEMS_AT_ONCE)
        for part, directions, norm in zip(positions, _trained_directions(parent), norms, strict=True):
            model.embedding_weight[part] = norm[:, None] * directions
        logger.info(f"the catalogue has {len(order):,} items, and had {len(old.keys):,}")
    return model


@torch.no_grad()
def exactly_coded(table: TwoTowers, budget: int) -> TwoTowers | None:
    """Give each item of a small catalogue a row of the codebook, if the budget allows."""
    count = len(table.catalogue)
    if count > _MAX_EXACT_ITEMS:
        return None
    bits = (count - 1).bit_length()
    codebook = torch.nn.functional.pad(torch.cat(list(_directions(table))), (0, 0, 0, 2**bits + 1 - count))
    model = table.with_codes(Codes(torch.arange(count), bits), codebook.to(CODEBOOK_DTYPE))
    return model if model.embedding_bytes <= budget else None


@torch.no_grad()
def coded(table: TwoTowers, budget: int) -> TwoTowers:
    """Return the model with codes that fit the budget, on the CPU.

    A popular item's errors count for more, as it is in more histories and near the top of more lists.
    """
    directions = torch.cat([block.to(CODEBOOK_DTYPE) for block in _directions(table)])
    weights = torch.from_numpy(np.sqrt(item_counts(table))).to(table.device)
    metric = torch.eye(directions.shape[1], dtype=torch.float64, device=table.device)
    sensitivity = Sensitivity((weights / weights.sum()).float(), metric)
    ample = smallest_size(directions) + directions.numel() + _SPARE_BYTES
    generator = torch.Generator().manual_seed(table.architecture.seed)
    (codes,) = code_tables([directions], [sensitivity], min(budget, ample), generator)
    model = table.with_codes(*codes).cpu()
    if budget < ample:
        # To code what was decoded loses more each night: 3% of the recall, at 15 bytes an item.
        blocks = (
            block * (127 / block.abs().amax(1, keepdim=True).clamp(min=1e-6)) for block in _directions(table)
        )
        model.training_state = {"directions": torch.cat([block.round().char().cpu() for block in blocks])}
    return model
