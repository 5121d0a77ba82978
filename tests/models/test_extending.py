"""A network or a task is one file, as docs/architecture.md says."""

import re
import sys

import numpy as np
import pytest

import hashweave as hw
from hashweave import tasks
from hashweave.models import networks
from tests.cli.conftest import hashweave  # noqa: F401
from tests.estimators.support import clicks, quick
from tests.support import ROOT

IMPORTS = """
from collections.abc import Sequence
import torch
from torch import Tensor
from hashweave.models.networks.base import Network, ReluLayers
"""
WITH_STATE = """
class Noisy(Network):
    def __init__(self, inputs, features, dim):
        super().__init__(inputs + features * dim)
        self.layers = torch.nn.Sequential(torch.nn.BatchNorm1d(self.width), torch.nn.Dropout(0.5))
        self.register_buffer("scale", torch.tensor(2.0), persistent=False)

    def encode(self, inputs, vectors):
        return self.scale * self.layers(torch.cat([inputs, vectors.flatten(1)], 1))
"""
DAMPED = """
from hashweave.tasks.classify import Classify

class Damped(Classify):
    def link(self, logits):
        return super().link(logits) / 2
"""


@pytest.fixture
def add_module(hashweave, tmp_path, monkeypatch):  # noqa: F811
    def add(package, name, source):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.py").write_text(source)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / name)])
        added.append(f"{package.__name__}.{name}")

    added = []
    yield add
    for name in added:
        sys.modules.pop(name, None)


def test_the_manuals_network_and_a_task_train_and_export(hashweave, add_module):  # noqa: F811
    (example,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    add_module(networks, "mlp", IMPORTS + example)
    add_module(tasks, "damped", DAMPED)
    clicks().to_csv("log.csv", index=False)
    hashweave("train log.csv --out m --model mlp --top 16 --task damped --learning-rate 0.02 --device cpu")
    chances = hw.load("m").predict(clicks())
    assert chances.max() < 0.5 and np.corrcoef(chances, clicks()["label"])[0, 1] > 0.6
    assert "Wrote" in hashweave("export m --out m.pt2")  # which compares the graph with the model
    assert "has --task damped" in hashweave("train log.csv --out n --init-from m --task classify", fails=True)


def test_a_network_with_modes_and_buffers_is_judged_as_it_is_served(add_module):
    add_module(networks, "noisy", IMPORTS + WITH_STATE)
    valid = clicks(200, 1)
    model = quick(model="noisy", epochs=30, patience=3, learning_rate=0.3).fit(clicks(1024), eval_set=valid)
    model.save("m")
    losses = [result["logloss"] for result in model.history_]
    assert (
        losses[-1] > min(losses) == pytest.approx(hw.Classifier.load("m", "cpu").evaluate(valid)["logloss"])
    )
