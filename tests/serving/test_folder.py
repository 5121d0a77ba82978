import csv
import json
import os

import numpy as np
import pytest
import torch

import hashweave as hw
from hashweave.config import ModelConfig
from hashweave.data.schema import Schema
from hashweave.errors import InputError
from hashweave.io.model_folder import load_frozen_model, load_model, save_model
from hashweave.models.hashed import HashedModel, fitting_architecture
from hashweave.serving.predictor import Predictor
from hashweave.serving.retriever import Retriever
from tests.data.support import read
from tests.support import ROOT, fit

CPU = torch.device("cpu")
INPUTS = torch.tensor([[1.5], [torch.nan]]), torch.tensor([[1, 2], [3, 4]])


def new_model(network="dcn", seed=0, size=100_000):
    model = HashedModel(
        Schema("y", ("price",), ("user", "item")),
        fitting_architecture(ModelConfig(model=network), size, 0),
        seed=seed,
    )
    fit(model.numbers, torch.rand(9, 1))
    return model


@pytest.mark.parametrize("network", ["dcn", "dlrm"])
def test_round_trip(tmp_path, network):
    model = new_model(network, seed=5)
    save_model(model, tmp_path / "a" / "b")
    loaded = load_model(tmp_path / "a" / "b", CPU)
    assert (loaded.schema, loaded.architecture) == (model.schema, model.architecture)
    assert torch.equal(loaded(*INPUTS), model(*INPUTS))


def test_an_int8_memory_and_a_filter_take_the_bytes_that_are_reported(tmp_path):
    model = new_model(size=1000)
    bare = model.model_bytes - model.embedding_bytes
    model.embeddings.admission = hw.Admission({"user": [1, 1], "item": range(500)}, 80, min_count=1)
    exact = model(*INPUTS)
    model.load_stored_state(model.stored_state())
    save_model(model, tmp_path)
    loaded = load_model(tmp_path, CPU)
    assert torch.equal(loaded(*INPUTS), model(*INPUTS))
    assert 0 < (loaded(*INPUTS) - exact).abs().max() < 1e-3
    assert loaded.embedding_bytes == 1080
    assert loaded.model_bytes == bare + 1080 + 6 * 8  # the filter's header


@pytest.mark.parametrize("network", ["dcn", "linear", "libsvm"])
@pytest.mark.parametrize("load", [load_model, load_frozen_model])
def test_folders_of_version_3_give_their_logits(real_device, load, network):
    """The fixtures are tiny models with random weights. They must never be regenerated."""
    fixtures = ROOT / "tests/fixtures/format-3"
    model = load(fixtures / network, torch.device(real_device))
    rows = fixtures / ("rows.svm" if network == "libsvm" else "rows.csv")
    logits = model(*read(rows, model.schema, labelled=False).inputs(model.device))
    assert logits.ravel().tolist() == pytest.approx(
        json.loads((fixtures / "logits.json").read_text())[network], rel=1e-4
    )


@pytest.mark.parametrize("name", ["codes", "blend", "amounts", "recommender"])
def test_folders_of_version_4_give_their_predictions(real_device, name):
    """These tiny models of synthetic rows must never be regenerated either."""
    fixtures = ROOT / "tests/fixtures/format-4"
    expected = json.loads((fixtures / "predictions.json").read_text())[name]
    for load in (load_model, load_frozen_model):
        model = load(fixtures / name, real_device)
        if name == "recommender":
            found = Retriever(model).recommend(
                {"user_id": [1, 1], "item_id": ["i3", "i4"], "step": [0, 1]}, 3
            )
            assert found["item"].tolist() == expected["item"]
            np.testing.assert_allclose(found["score"], expected["score"], atol=1e-3)
        else:
            with (fixtures / "rows.csv").open() as file:
                found = Predictor(model).predict(list(csv.DictReader(file)))
            np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize("failing_write", [0, 1])
def test_a_failed_save_leaves_the_old_model(tmp_path, monkeypatch, failing_write):
    old, replace, writes = new_model(), os.replace, []
    save_model(old, tmp_path)

    def fill_the_disk(source, target):
        if len(writes) == failing_write:
            raise OSError("No space left on device")
        writes.append(replace(source, target))

    monkeypatch.setattr(os, "replace", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        save_model(new_model(seed=1), tmp_path)
    assert torch.equal(load_model(tmp_path, CPU)(*INPUTS), old(*INPUTS))
    assert not list(tmp_path.glob(".*"))


def test_saving_again_drops_the_old_weights_and_nothing_else(tmp_path):
    (tmp_path / "notes.safetensors").touch()
    for seed in (0, 1):
        save_model(new_model(seed=seed), tmp_path)
    assert sorted(path.name[:5] for path in tmp_path.iterdir()) == ["model", "notes", "weigh"]


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("*.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "does not match its checksum"),
        ("*.safetensors", None, "is missing"),
        ("*.json", None, "has no model.json"),
        ("*.json", lambda data: data[:50], "model.json is damaged"),
        ("*.json", lambda data: b"[]", "does not describe a hashweave model"),
        (
            "*.json",
            lambda data: data.replace(b'"format_version": 4', b'"format_version": 5'),
            "format version 5",
        ),
        ("*.json", lambda data: data.replace(b'"dim": 16', b'"dim": 8'), "has been changed"),
        ("*.json", lambda data: data.replace(b'"float32"', b'"int8"'), "has been changed"),
        (
            "*.json",
            lambda data: data.replace(b'"format_version": 4', b'"format_version": 2'),
            "Train it anew",
        ),
        (
            "*.json",
            lambda data: data.replace(b'"user"', b'"other"'),
            "schema or architecture has been changed",
        ),
        ("*.json", lambda data: data.replace(b'"schema"', b'"x"'), "model.json is damaged"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(tmp_path, pattern, damage, cause):
    save_model(new_model(), tmp_path)
    (path,) = tmp_path.glob(pattern)
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(InputError, match=cause):
        load_model(tmp_path, CPU)
