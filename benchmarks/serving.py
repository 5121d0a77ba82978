"""What a service sees of `hashweave.load`: its latency beside onnxruntime and CatBoost, threads, and RAM."""

import concurrent.futures
import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from command import SOURCE
from contenders import WrongResultError
from timing import wall_times
from workloads import BATCHES

import hashweave as hw
from hashweave.data.names import CRITEO_CATEGORICAL, CRITEO_NUMERIC
from hashweave.data.schema import Schema
from hashweave.data.synthetic import write_click_log
from hashweave.io.model_folder import load_frozen_model, save_model
from hashweave.models.hashed import HashedModel
from hashweave.models.neural import Architecture
from hashweave.models.precision import stored_bytes
from hashweave.serving.encoder import RowEncoder
from hashweave.serving.export import export
from hashweave.serving.padded import padded_inputs

Row = dict[str, Any]
COLUMNS = (*CRITEO_NUMERIC, *CRITEO_CATEGORICAL)
_TRAINING_ROWS = 20_000
_CANDIDATES = 500
_SECONDS_OF_THREADS = 2
_WEIGHTS = 2**28
_WORKERS = 4


@functools.cache
def _log() -> tuple[list[Row], np.ndarray]:
    """Return synthetic rows, as a service has them from JSON, and their labels."""
    with tempfile.TemporaryDirectory() as folder:
        labels = write_click_log(Path(folder, "log.tsv"), _TRAINING_ROWS + BATCHES * _CANDIDATES, seed=0)[1]
        lines = Path(folder, "log.tsv").read_text().splitlines()
    rows = [dict(zip(COLUMNS, line.split("\t")[1:], strict=True)) for line in lines]
    return [
        row | {name: int(row[name]) if row[name] else None for name in CRITEO_NUMERIC} for row in rows
    ], labels


def _requests(count: int) -> list[list[Row]]:
    rows = _log()[0][_TRAINING_ROWS:]
    return [rows[batch * count :][:count] for batch in range(BATCHES)]


def _as_lists(rows: list[Row]) -> list[list[Any]]:
    return [[np.nan if value is None else value for value in row.values()] for row in rows]


def _trained(estimator: Any, folder: Path, targets: Any) -> Any:
    estimator.set_params(categorical=list(CRITEO_CATEGORICAL), device="cpu", verbose=False)
    estimator.fit(_log()[0][:_TRAINING_ROWS], targets).save(folder)
    return hw.load(folder)


def _beside_onnxruntime(predictor: Any, folder: Path) -> Iterator[tuple[str, float, float]]:
    import onnxruntime

    export(load_frozen_model(folder), "onnx", folder / "model.onnx", False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    schema = predictor.model.schema
    for count in (1, _CANDIDATES):
        requests = _requests(count)
        inputs = [padded_inputs(next(RowEncoder(schema).encode(rows)), schema) for rows in requests]
        if not np.allclose(predictor.predict(requests[0]), session.run(None, inputs[0])[0], 1e-5, 1e-5):
            raise WrongResultError("`predict` differs from the ONNX graph")
        works = [
            lambda batch, requests=requests: predictor.predict(requests[batch]),
            lambda batch, inputs=inputs: session.run(None, inputs[batch]),
        ]
        yield f"{count}", *wall_times(works)


def _catboost_times() -> list[float]:
    import catboost

    rows, labels = _log()
    ids = list(range(len(CRITEO_NUMERIC), len(COLUMNS)))
    model = catboost.CatBoostClassifier(cat_features=ids, verbose=False, allow_writing_files=False)
    model.fit(_as_lists(rows[:_TRAINING_ROWS]), labels[:_TRAINING_ROWS])
    requests = [list(map(_as_lists, _requests(count))) for count in (1, _CANDIDATES)]
    return wall_times(
        [lambda batch, each=each: model.predict_proba(each[batch], thread_count=1) for each in requests]
    )


def _on_one_thread(figures: Callable[[], Iterator[Row]]) -> Callable[[], Iterator[Row]]:
    def run() -> Iterator[Row]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield from figures()
        finally:
            torch.set_num_threads(threads)

    return run


@_on_one_thread
def latency() -> Iterator[Row]:
    labels = _log()[1][:_TRAINING_ROWS]
    amounts = labels + np.random.default_rng(0).normal(size=len(labels))
    models = {
        "`Classifier()`": (hw.Classifier(), labels),
        '`Classifier(model="dlrm")`': (hw.Classifier(model="dlrm"), labels),
        '`Classifier(model="linear")`': (hw.Classifier(model="linear"), labels),
        "`Classifier()`, two targets": (hw.Classifier(), {"click": labels, "long": amounts > 1}),
        "`Regressor()`": (hw.Regressor(), amounts),
    }
    rival = [f"{each:.3g}" for each in _catboost_times()]
    for name, (estimator, targets) in models.items():
        with tempfile.TemporaryDirectory() as folder:
            predictor = _trained(estimator, Path(folder), targets)
            for count, ours, graph in _beside_onnxruntime(predictor, Path(folder)):
                yield {
                    "Model": name,
                    "Rows": count,
                    "`predict`, ms": f"{ours:.3g}",
                    "Its ONNX graph, ms": f"{graph:.3g}",
                    "Times the graph's": f"{ours / graph:.2f}",
                    "CatBoost, ms": rival.pop(0) if rival else "",
                }


def _rows_a_second(predictor: Any, requests: list[list[Row]], threads: int) -> float:
    def serve(_: int) -> int:
        calls = 0
        while time.perf_counter() < deadline:
            predictor.predict(requests[calls % BATCHES])
            calls += 1
        return calls

    predictor.predict(requests[0])
    deadline = time.perf_counter() + _SECONDS_OF_THREADS
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(serve, range(threads))) * len(requests[0]) / _SECONDS_OF_THREADS


def threads() -> Iterator[Row]:
    counts = [count for count in (1, 2, 4, 8) if count <= torch.get_num_threads()]

    @_on_one_thread
    def figures() -> Iterator[Row]:
        with tempfile.TemporaryDirectory() as folder:
            predictor = _trained(hw.Classifier(), Path(folder), _log()[1][:_TRAINING_ROWS])
            for size in (1, 8, _CANDIDATES):
                rates = {count: _rows_a_second(predictor, _requests(size), count) for count in counts}
                cells = {
                    f"{count} thread{'s' * (count > 1)}": f"{rate:,.0f}" for count, rate in rates.items()
                }
                yield {"Rows in a call": f"{size}"} | cells

    return figures()


_SERVER = """
import json, os, signal, sys, numpy as np, hashweave as hw

def kilobytes(field, pid="self"):
    return next(int(line.split()[1]) for line in open(f"/proc/{pid}/smaps_rollup") if line.startswith(field))

def serve(model):
    for seed in range(100):  # enough to read every page
        draw = np.random.default_rng(seed)
        rows = {name: draw.integers(2**40, size=500).tolist() for name in model.columns}
        model.predict(rows)
        model.predict({name: values[0] for name, values in rows.items()})

before = kilobytes("Rss:")
model = hw.load(sys.argv[1])
serve(model)
alone = kilobytes("Rss:") - before
workers = []
for _ in range(int(sys.argv[2])):
    ready, done = os.pipe()
    workers.append(os.fork())
    if not workers[-1]:
        serve(model)
        os.write(done, b".")
        signal.pause()
    os.read(ready, 1)
together = sum(kilobytes("Pss:", pid) for pid in ["self", *workers])
for pid in workers:
    os.kill(pid, 9)
print(json.dumps([1024 * alone, 1024 * together]))
"""


def _ram_of(weights: int, precision: str) -> np.ndarray:
    """Return the bytes that loading and serving add to one process, and those of it and its workers."""
    schema = Schema("label", CRITEO_NUMERIC, CRITEO_CATEGORICAL)
    model = HashedModel(schema, Architecture("dcn", {}, 16, 16, weights, precision, "robe"))
    with tempfile.TemporaryDirectory() as folder:
        save_model(model, Path(folder))
        del model
        command = [sys.executable, "-c", _SERVER, folder, str(_WORKERS)]
        return np.array(json.loads(subprocess.check_output(command, cwd=SOURCE)))


def ram() -> Iterator[Row]:
    for precision, weights in (("int8", _WEIGHTS), ("float32", _WEIGHTS // 4)):
        budget = stored_bytes(weights, precision)
        _ram_of(2**10, precision)  # which compiles
        alone, together = (_ram_of(weights, precision) - _ram_of(2**10, precision)) / budget
        yield {
            "Memory": f"{budget / 1e6:.0f} MB of {precision}",
            "One process": f"{alone:.2f}",
            f"With {_WORKERS} forked workers, in all": f"{together:.2f}",
        }
