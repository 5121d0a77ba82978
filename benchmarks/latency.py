"""The waits that a user meets: `--help`, a first call, and a request on a GPU or to a recommender."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from command import SOURCE, train_command
from contenders import WrongResultError

import hashweave as hw
from hashweave.data.names import CRITEO_CATEGORICAL, CRITEO_NUMERIC
from hashweave.data.synthetic import write_click_log

_FIRST_CALL = """
import sys, time, torch, hashweave as hw
layer = hw.nn.HashedEmbeddingCollection(hw.Memory("1MB", device=sys.argv[1]), ["a", "b"], 16)
ids = torch.arange(8192, device=sys.argv[1]).view(-1, 2)
start = time.perf_counter()
layer(ids).sum().backward()
assert layer.memory.weight.grad.any()
print(time.perf_counter() - start)
"""


def _median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _python(*arguments: str, **environment: str) -> str:
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=SOURCE, env=os.environ | environment, text=True)


def _first_calls(device: str, folder: Path) -> Iterator[tuple[str, str]]:
    caches = {"NUMBA_CACHE_DIR": str(folder / "numba"), "TRITON_CACHE_DIR": str(folder / "triton")}
    for when in ("with nothing compiled", "in a later process"):
        seconds = float(_python("-c", _FIRST_CALL, device, **caches))
        yield f"A collection's first forward and backward, {when}", f"{seconds:.1f} s"


def _records(log: Path, count: int) -> list[dict[str, object]]:
    """As a service has them from JSON."""
    records = []
    for line in log.read_text().splitlines()[:count]:
        fields = dict(zip((*CRITEO_NUMERIC, *CRITEO_CATEGORICAL), line.split("\t")[1:], strict=True))
        records.append(
            fields | {name: int(fields[name]) if fields[name] else None for name in CRITEO_NUMERIC}
        )
    return records


def _predictions(device: str, folder: Path) -> Iterator[tuple[str, str]]:
    write_click_log(log := folder / "log.tsv", 20_000, seed=0)
    command = train_command(log, out := folder / "model", f"--epochs 1 --device {device}")
    subprocess.run(command, cwd=SOURCE, check=True, capture_output=True)
    printed = _python("-m", "hashweave", "predict", str(out), str(log), "--device", device)
    expected, predictor = np.array(printed.split(), float), hw.load(out, device)
    for count in (1, 500):
        records = _records(log, count)
        columns = {name: [record[name] for record in records] for name in records[0]}
        for form, rows in (("dicts", records), ("a dict of lists", columns)):
            if not np.allclose(predictor.predict(rows), expected[:count], rtol=0, atol=1e-5):
                raise WrongResultError("`predict` differs from the command of that name")
            seconds = _median_seconds(lambda rows=rows: predictor.predict(rows), 300)
            yield f"`predict` on {count} row{'s' * (count > 1)}, as {form}", f"{1000 * seconds:.2f} ms"


def _recommendation() -> tuple[str, str]:
    draw = np.random.default_rng(0)
    log = {"user_id": draw.integers(8_000, size=160_000), "item_id": np.arange(160_000) % 40_000}
    with tempfile.TemporaryDirectory() as folder:
        hw.Recommender(budget="600kB", epochs=1, device="cpu", verbose=False).fit(log).save(folder)
        history = {"user_id": [1] * 10, "item_id": list(range(10))}
        seconds = _median_seconds(functools.partial(hw.load(folder).recommend, history), 100)
    return "`recommend` for one user, among 40,000 synthetic items in 600 kB", f"{1000 * seconds:.1f} ms"


def figures(device: str) -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as name:
        waits = list(_first_calls(device, Path(name)))
        if device == "cuda":  # `serving` measures the CPU's
            waits += _predictions(device, Path(name))
    if device == "cpu":
        seconds = _median_seconds(lambda: _python("-m", "hashweave", "--help"), 9)
        waits.append(_recommendation())
        waits.insert(0, ("`hashweave --help`", f"{seconds:.2f} s"))
    return ({"Measure": what, "Time": wait} for what, wait in waits)
