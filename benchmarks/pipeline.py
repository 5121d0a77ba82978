"""From a text file to a model: the real command, timed by when its notes appear."""

import csv
import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from command import SOURCE, train_command
from contenders import WrongResultError
from sklearn.metrics import roc_auc_score
from step import AsInTrain
from timing import step_times
from workloads import BATCHES

import hashweave as hw
from hashweave.config import DataConfig
from hashweave.data.dataset import Dataset
from hashweave.data.rows import in_batches
from hashweave.data.synthetic import write_click_log
from hashweave.io.model_folder import load_model

BIG_ROWS, BIG_BATCH, LINEAR_ROWS, TEST_ROWS = 20_000_000, 65_536, 2_000_000, 600_000
BIG_DLRM = (
    f"--model dlrm --dim 128 --bottom 512,256 --top 1024,1024,512,256 --batch-size {BIG_BATCH} --budget 17MB"
)
_PARTS, _TEST_SEED = 16, 100
_LEAST_AUC = 0.75  # the best possible is 0.84


def write_log(path: Path, rows: int) -> None:
    parts = [path.with_suffix(f".{seed}") for seed in range(_PARTS)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool, path.open("wb") as log:
        written = pool.map(write_click_log, parts, [rows // _PARTS] * _PARTS, range(_PARTS))
        for part, _ in zip(parts, written, strict=True):
            with part.open("rb") as file:
                shutil.copyfileobj(file, log, 2**24)
            part.unlink()


def timed_notes(log: Path, out: Path, flags: str) -> list[tuple[float, str]]:
    """Each line with its seconds from the start. The last is the process's end."""
    start, command = time.perf_counter(), train_command(log, out, flags)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=SOURCE
    ) as child:
        notes = [(time.perf_counter() - start, line) for line in child.stdout]
    if child.returncode:
        raise WrongResultError("".join(line for _, line in notes))
    return [*notes, (time.perf_counter() - start, "")]


def _checked(auc: float) -> str:
    if not auc > _LEAST_AUC:
        raise WrongResultError(f"the model's AUC is {auc:.3f}")
    return f"{auc:.4f}"


def _test_auc(folder: Path, test: Path, device: str) -> str:
    return _checked(hw.Classifier.load(folder, device).evaluate(test)["auc"])


def _bare_rate(folder: Path, test: Path) -> float:
    """Of the same model's steps, on batches that are on the GPU already."""
    model = load_model(folder, torch.device("cuda")).train()
    parts = list(in_batches(Dataset([test], DataConfig()).rows(model.schema), BIG_BATCH))[:BATCHES]
    contender = AsInTrain(model, [rows.as_batch().map(torch.Tensor.cuda) for rows in parts])
    return 1000 * BIG_BATCH / step_times([contender.step], "cuda")[0]


def big_dlrm_rows(notes: list[tuple[float, str]], out: Path, test: Path) -> Iterator[dict[str, str]]:
    opened, read, counted = (
        next(at for at, line in notes if sign in line) for sign in ("I13", "training rows", "frequent ids")
    )
    with (out / "learning-curve.csv").open() as file:
        epochs = [float(row["epoch"]) for row in csv.DictReader(file)]
    checks, rows = (
        [at for at, line in notes if line.startswith("epoch")],
        json.loads((out / "model.json").read_text())["training"]["rows"],
    )
    first = next(index for index, epoch in enumerate(epochs) if epoch >= 1)
    later, bare = rows * (epochs[-1] - epochs[first]) / (checks[-1] - checks[first]), _bare_rate(out, test)
    for stage, seconds, rate in (
        ("Python's start, and the schema", opened, None),
        ("Reading", read - opened, BIG_ROWS / (read - opened)),
        ("Counting the ids", counted - read, None),
        ("The first epoch, with building the model", checks[first] - counted, None),
        (
            "**From text through the first epoch**",
            checks[first] - opened,
            BIG_ROWS / (checks[first] - opened),
        ),
        (
            f"**A later epoch, with its checks: {later / bare:.0%} of the bare step's rate**",
            rows / later,
            later,
        ),
        ("The same model's bare step", None, bare),
        (
            f"The whole command: {epochs[-1]:.1f} epochs, to a test AUC of {_test_auc(out, test, 'cuda')}",
            notes[-1][0],
            None,
        ),
    ):
        yield {
            "Stage": stage,
            "Seconds": f"{seconds:.1f}" if seconds else "",
            "Million rows a second": f"{rate / 1e6:.1f}" if rate else "",
        }


def _write_for_vowpal_wabbit(log: Path) -> Path:
    """As is usual for Criteo, a number becomes the id of its logarithm's bucket."""
    with log.open() as lines, (path := log.with_suffix(".vw")).open("w") as file:
        for line in lines:
            label, *fields = line.split("\t")
            numbers = (
                f"{index}={text and int(2 * np.log1p(int(text)))}" for index, text in enumerate(fields[:13])
            )
            ids = (f"{index}={text}" for index, text in enumerate(fields[13:], 13))
            file.write(f"{2 * int(label) - 1} | {' '.join([*numbers, *ids])}")
    return path


def _vowpal_wabbit(log: Path, test: Path, labels: np.ndarray) -> dict[str, str]:
    def run(flags: str) -> float:
        start, program = (
            time.perf_counter(),
            f"import vowpalwabbit; vowpalwabbit.Workspace({flags!r}, quiet=True).finish()",
        )
        subprocess.run([sys.executable, "-c", program], check=True, cwd=log.parent)
        return time.perf_counter() - start

    seconds = run(f"-d {_write_for_vowpal_wabbit(log).name} -b 22 --loss_function logistic -f vw.model")
    run(f"-d {_write_for_vowpal_wabbit(test).name} -t -i vw.model -p vw.scores")
    auc = roc_auc_score(labels, np.loadtxt(log.parent / "vw.scores"))
    return {"Program": "Vowpal Wabbit, one pass", "Seconds": f"{seconds:.1f}", "Test AUC": _checked(auc)}


def figures(device: str) -> Iterator[dict[str, str]]:
    flags = (
        f"{BIG_DLRM} --epochs 3 --single-model"
        if device == "cuda"
        else "--model linear --budget 16MiB --epochs 1"
    )
    with tempfile.TemporaryDirectory() as name:
        log, test, out = (Path(name) / part for part in ("log.tsv", "test.tsv", "model"))
        write_log(log, BIG_ROWS if device == "cuda" else LINEAR_ROWS)
        labels = write_click_log(test, TEST_ROWS, _TEST_SEED)[1]
        timed_notes(test, out, f"{flags} --device {device}")  # compiles the kernels
        notes = timed_notes(log, out, f"{flags} --device {device}")
        if device == "cuda":
            yield from big_dlrm_rows(notes, out, test)
            return
        yield {
            "Program": "hashweave, one epoch",
            "Seconds": f"{notes[-1][0]:.1f}",
            "Test AUC": _test_auc(out, test, device),
        }
        if importlib.util.find_spec("vowpalwabbit"):
            yield _vowpal_wabbit(log, test, labels)
