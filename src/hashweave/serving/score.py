"""Runs a model over a stream of rows."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from hashweave.data.rows import Rows, to_tensors
from hashweave.errors import InputError
from hashweave.models.click import ClickModel

_BATCH = 4096


@torch.no_grad()
def score(model: ClickModel, stream: Iterable[Rows]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each batch's logits, and its labels."""
    for rows in stream:
        for start in range(0, len(rows), _BATCH):
            batch = rows[start : start + _BATCH]
            logits = model(*to_tensors(batch, model.device)[:2]).cpu().numpy()
            if not np.isfinite(logits).all():
                raise InputError("the model's output is NaN or infinite: its training diverged")
            yield logits, batch["label"]


def probabilities(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
