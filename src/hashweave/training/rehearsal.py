"""A GPU's first step spends seconds on loading and compiling, which can go on while files are read."""

import contextlib
import dataclasses
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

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
    """Starts cuBLAS, and Triton, which first hashes its own library."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        square = torch.zeros(16, 16, device=device)
        backends.kernels_beside(square).relu_gradients(square @ square, square)


def rehearse(run: Run, schema: Schema, warming: Future[None]) -> None:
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
        warming.result()  # so that no two threads start Triton
        Training(model, data, recipe_for(run, data), Unwatched()).run()


@contextlib.contextmanager
def rehearsing(run: Run, schema: Schema, is_new: bool) -> Iterator[None]:
    """On threads, which are waited for. An error in one is left for the real training to meet and report.

    Only of a new model does `run` tell the shape.
    """
    with ThreadPoolExecutor(2) as threads:
        if run.device.type == "cuda":
            warming = threads.submit(warm_up, run.device)
            if is_new and run.network != "linear":
                threads.submit(rehearse, run, schema, warming)
        yield
