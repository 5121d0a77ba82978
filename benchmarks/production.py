"""Measures what two ranks, export and an int8 memory cost in accuracy, on Book-Crossing."""

import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
from command import SOURCE, train_command
from sklearn.metrics import roc_auc_score

import hashweave as hw
from hashweave.config import DataConfig
from hashweave.data.dataset import Dataset
from hashweave.data.rows import Rows
from hashweave.io.model_folder import load_frozen_model
from hashweave.serving.export import export
from hashweave.serving.padded import padded_inputs

SEEDS = range(3)
TORCHRUN = shlex.split("-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2")


def _measure(folder: Path, test: Path) -> dict[str, str]:
    predictor = hw.load(folder)
    model = predictor.model
    rows = Rows.joined(list(Dataset([test], DataConfig()).rows(model.schema)))
    chances = predictor.join(predictor.predict_batches([rows]))
    exported = []
    for int8 in (False, True):
        export(load_frozen_model(folder), "onnx", path := folder / "model.onnx", int8)
        exported.append(onnxruntime.InferenceSession(path).run(None, padded_inputs(rows, model.schema))[0])
    auc, int8_auc = (roc_auc_score(rows.records["label"], own) for own in (chances, exported[1]))
    error = np.abs(exported[0] - chances).max()
    return {
        "Test AUC": f"{auc:.5f}",
        "With `--int8`": f"{int8_auc:.5f}",
        "ONNX's largest error": f"{error:.1e}",
    }


def figures(data: Path) -> Iterator[dict[str, str]]:
    for name, launcher in {"One process": [], "Two ranks": TORCHRUN}.items():
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as out:
                command = train_command(
                    data / "books_train.csv.gz", Path(out), f"--seed {seed} --device cpu", launcher
                )
                subprocess.run(command, cwd=SOURCE, check=True, capture_output=True)
                yield {"Run": f"{name}, seed {seed}"} | _measure(Path(out), data / "books_test.csv.gz")
