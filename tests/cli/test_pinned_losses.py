"""Seeded runs on a CPU end on these losses. Only a change to the recipe, made on purpose, may move them."""

import csv
from pathlib import Path

import pytest

from tests.cli.support import write_libsvm, write_log

PINNED = {
    "log --budget 2kB --seed 3": (0.5520939, 0.5208599),
    "log --model dlrm --multi request:- --valid valid --batch-size 2048 --single-model": (
        0.6640050,
        0.6583684,
    ),
    "log --model linear": (0.5395173, 0.5285251),
    "classes.svm": (0.4664982, 0.4898156),
}


@pytest.mark.parametrize("flags", PINNED)
def test_the_last_training_and_validation_losses(hashweave, flags):
    write_log("log", 9000, 0)
    write_log("valid", 900, 2)
    write_libsvm("classes.svm", 3000, 1, ("a", "b", "c"), sort=True)
    hashweave(f"train {flags} --out m --epochs 3 --device cpu")
    *_, last = csv.DictReader(Path("m/learning-curve.csv").read_text().splitlines())
    # Processors round a matmul differently.
    assert (float(last["training_logloss"]), float(last["logloss"])) == pytest.approx(PINNED[flags], rel=1e-4)
