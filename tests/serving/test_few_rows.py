"""A request of a few rows is scored without torch's operators, and gives what a batch does."""

import concurrent.futures
import copy
import csv
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hashweave as hw
from hashweave.io.model_folder import load_model, save_model
from tests.serving.support import SCHEMAS, random_rows, save_random_model
from tests.support import ROOT

CASES = [
    (network, kind) for network in ("dcn", "dlrm", "deepfm", "linear") for kind in SCHEMAS if kind != "libsvm"
]


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **(kwargs or {}))


def as_records(rows):
    return (
        rows
        if isinstance(rows, list)
        else [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
    )


def one_by_one(model, records):
    with Operators() as operators:
        found = np.concatenate([model.predict([record]) for record in records])
    assert not operators.count
    return found


@pytest.mark.parametrize(("network", "kind"), [*CASES, ("linear", "libsvm")])
def test_rows_alone_match_the_reference(tmp_path, network, kind):
    model = hw.load(save_random_model(tmp_path, network, kind))
    records = as_records(random_rows(40, kind))
    found = one_by_one(model, records)
    with hw.backend("reference"):
        expected = model.predict(records)
    assert expected.std() > 1e-4
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
    assert np.array_equal(model.predict(records[:8]), found[:8])


@pytest.mark.parametrize("network", ["dcn", "linear"])
def test_lists_of_any_length(tmp_path, network):
    model = hw.load(save_random_model(tmp_path, network))
    row = as_records(random_rows(1))[0]
    records = [
        row | {"tags": list(range(count)), "seen": []} for count in (0, 4, 5, 16, 17, 64, 256, 257, 3000)
    ]
    alone = np.concatenate([one_by_one(model, records[:7]), *map(model.predict, records[7:])])
    np.testing.assert_allclose(alone, model.predict(records), atol=1e-6)


@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_the_callers_modes_do_not_reach_the_first_request(tmp_path, context):
    model = hw.load(save_random_model(tmp_path, "dcn"))
    records = as_records(random_rows(20))
    with context():
        first = model.predict(records[0])
    np.testing.assert_allclose([*first, *one_by_one(model, records[1:])], model.predict(records), atol=1e-6)


def test_threads_share_a_new_model_and_copies_stand_alone(tmp_path):
    model = hw.load(save_random_model(tmp_path, "dcn"))
    records = as_records(random_rows(200))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = np.concatenate(list(pool.map(model.predict, records)))
    np.testing.assert_allclose(found, model.predict(records), atol=1e-6)
    copies = [pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
    model.model.share_memory()  # which moves every tensor, as sending one to another process does
    for each in (model, *copies):
        assert np.array_equal(one_by_one(each, records[:9]), found[:9])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_diverged_model_is_refused_for_one_row_too(tmp_path, value):
    broken = load_model(save_random_model(tmp_path, "dcn"))
    broken.bias.data.fill_(value)
    save_model(broken, tmp_path)
    with pytest.raises(ValueError, match="diverged"):
        hw.load(tmp_path).predict(as_records(random_rows(1))[0])


def is_in_a_mapped_file(tensor, folder):
    spans = (
        line.split()[0].split("-")
        for line in Path("/proc/self/maps").read_text().splitlines()
        if str(folder) in line
    )
    return any(int(start, 16) <= tensor.data_ptr() <= int(end, 16) - tensor.nbytes for start, end in spans)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("single_model", [True, False], ids=["hashed", "codes"])
def test_what_depends_on_ids_stays_in_the_file_within_the_budget(tmp_path, single_model):
    draw = np.random.default_rng(0)
    rows = {"user": draw.integers(1500, size=6000), "item": draw.integers(500, size=6000)}
    labels = (rows["user"] % 2 ^ (draw.random(6000) < 0.1)).astype(int)
    settings = {
        "model": "dcn",
        "epochs": 2,
        "categorical": ["user", "item"],
        "verbose": False,
        "device": "cpu",
    }
    estimator = hw.Classifier(budget=4000, single_model=single_model, **settings).fit(rows, labels)
    estimator.save(tmp_path)
    model = hw.load(tmp_path)
    records = as_records({name: column[:30].tolist() for name, column in rows.items()})
    np.testing.assert_allclose(one_by_one(model, records), estimator.predict_proba(records)[:, 1], atol=1e-6)
    np.testing.assert_allclose(model.predict(rows), estimator.predict_proba(rows)[:, 1], atol=1e-6)
    assert (model.model.architecture.scheme == "codes") != single_model
    tensors = [*model.model.embeddings.parameters(), *model.model.embeddings.buffers()]
    assert tensors[0].dtype == torch.int8 and sum(tensor.nbytes for tensor in tensors) <= 1.1 * 4000
    assert all(is_in_a_mapped_file(tensor, tmp_path) for tensor in tensors)


@pytest.mark.skipif(sys.platform != "linux", reason="writes to a file that is mapped")
@pytest.mark.parametrize("name", ["codes", "blend"])
def test_the_same_model_may_be_copied_over_a_served_one(tmp_path, name):
    fixtures = ROOT / "tests/fixtures/format-4"
    save_model(load_model(fixtures / name), tmp_path / "new")
    model = hw.load(shutil.copytree(tmp_path / "new", tmp_path / "served"))
    with (fixtures / "rows.csv").open() as file:
        rows = list(csv.DictReader(file)) * 2
    before = [model.predict(rows), model.predict(rows[1])]
    shutil.copytree(tmp_path / "new", tmp_path / "served", dirs_exist_ok=True)
    np.testing.assert_equal([model.predict(rows), model.predict(rows[1])], before)
