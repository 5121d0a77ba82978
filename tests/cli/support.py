import contextlib
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from hashweave.training.callbacks import CheckpointManager
from tests.support import ROOT

SHARED = ROOT.parent / "shared/data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public data in ../shared/data")


def write_log(name, count, seed, noise=False):
    """Synthetic rows whose label follows the user and the price. Returns the labels, and the best AUC."""
    generator = np.random.default_rng(seed)
    users, prices = generator.integers(40, size=count), generator.exponential(size=count)
    logits = (users % 4 - 1.5 - np.log(prices) / 2) * (not noise)
    labels = (generator.logistic(size=count) < logits).astype(int)
    lines = [
        f"{user},{price},{label},r{seed}-{row}"
        for row, (user, price, label) in enumerate(zip(users, prices, labels, strict=True))
    ]
    Path(name).write_text("\n".join(["user_id,price,label,request", *lines]))
    return labels, roc_auc_score(labels, logits)


def write_libsvm(name, count, seed, classes=("-1", "+1"), keys=range(30), sort=False):
    """Synthetic, with keys of very different scales. Returns the class numbers and the true logits."""
    generator, truth = np.random.default_rng(seed), np.random.default_rng(0)
    weights, scales = truth.normal(size=(30, len(classes))), 10.0 ** truth.integers(-4, 5, 30)
    values = generator.normal(size=(count, 30)) * (generator.random((count, 30)) < 0.3)
    labels = (values @ weights + generator.gumbel(size=(count, len(classes)))).argmax(1)
    rows = [
        " ".join(
            [classes[label], *(f"{key}:{value:.6g}" for key, value in zip(keys, own, strict=True) if value)]
        )
        for label, own in zip(labels, values * scales, strict=True)
    ]
    Path(name).write_text("\n".join(sorted(rows) if sort else rows))
    return labels, values @ weights


def saved(folder):
    return json.loads(Path(folder, "model.json").read_text())


def assert_same_run(folder, unbroken):
    assert saved(folder)["weights_sha256"] == saved(unbroken)["weights_sha256"]
    assert saved(folder)["training"] == saved(unbroken)["training"]
    assert Path(folder, "learning-curve.csv").read_text() == Path(unbroken, "learning-curve.csv").read_text()
    assert sorted(os.listdir(folder)) == sorted(os.listdir(unbroken))


@contextlib.contextmanager
def copies_at_step(step, folder):
    """Yields a list, which gets a copy of the folder whenever a stage's checkpoints have seen this step."""
    usual = CheckpointManager.on_step
    copies = []

    def on_step(manager, trainer):
        usual(manager, trainer)
        if trainer.step == step:
            copies.append(shutil.copytree(folder, f"stage-{len(copies)}"))

    with mock.patch.object(CheckpointManager, "on_step", on_step):
        yield copies
