"""A GPU's first step spends seconds on loading and compiling, which can go on while files are read."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from hashweave import backends
from hashweave.data.cache import row_cache
from hashweave.data.rows import Rows
from hashweave.data.schema import Schema
from hashweave.ranks import ALONE
from hashweave.training.caching import Data
from hashweave.training.loop import Training
from hashweave.training.recipe import Run, recipe_for
from hashweave.training.starting import new_model
from hashweave.training.watcher import Unwatched

_ROWS = 4096


def warm_up(device: torch.device) -> None:
    """What needs no schema: the GPU's context, cuBLAS, and Triton, which first hashes its own library."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        square = torch.zeros(16, 16, device=device)
        backends.kernels_beside(square).relu_gradients(square @ square, square)


def rehearse(run: Run, schema: Schema) -> None:
    """One step on blank rows. Of the real training it changes nothing, since that seeds torch anew."""
    rows, run = Rows.blank(schema, _ROWS), dataclasses.replace(run, epochs=1, batch_size=_ROWS)
    rows.records["label"][::2] = 1
    with row_cache(schema) as cache, torch.cuda.device(run.device if run.device.type == "cuda" else -1):
        cache.append(rows)
        data = Data(
            schema,
            cache,
            cache,
            ALONE,
            rows=_ROWS,
            entries=0,
            class_weights=cache.class_weights(),
            skipped=0,
            fingerprint=[],
        )
        model = new_model(run, data.survey(run.device), Unwatched()).to(run.device)
        Training(model, data, recipe_for(run, data), Unwatched()).run()


@contextlib.contextmanager
def rehearsing(device: torch.device) -> Iterator[Callable[[Run, Schema], None]]:
    """Warms up on a thread, which is waited for, and gives a function that adds a rehearsal to its work.

    An error in either is left for the real training to meet and report.
    """

    def add_rehearsal(run: Run, schema: Schema) -> None:
        if device.type == "cuda" and run.network != "linear":
            thread.submit(rehearse, run, schema)

    with ThreadPoolExecutor(1) as thread:
        if device.type == "cuda":
            thread.submit(warm_up, device)
        yield add_rehearsal
