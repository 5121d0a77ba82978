import json

import numpy as np
import pytest
import torch

import hashweave as hw
from hashweave.data.rows import Rows
from hashweave.errors import InputError
from hashweave.io.model_folder import load_frozen_model, load_model, save_model
from hashweave.models.precision import from_int8, to_int8
from hashweave.serving import export as exporting
from hashweave.serving.encoder import RowEncoder
from hashweave.serving.padded import padded_inputs
from tests.serving.support import SCHEMAS, random_rows, save_random_model
from tests.support import ROOT, fit, run_python

CPU = torch.device("cpu")
CASES = [
    ("onnx", "dcn", "full", False),
    ("onnx", "dlrm", "lists", True),
    ("onnx", "dcn", "numbers", False),
    ("onnx", "linear", "full", False),
    ("onnx", "linear", "libsvm", True),
    ("pt2", "dlrm", "full", True),
    ("pt2", "dcn", "ids", False),
    ("pt2", "dcn", "derived", False),
    ("pt2", "linear", "full", True),
    ("pt2", "linear", "numbers", False),
    ("pt2", "linear", "libsvm", False),
]


@pytest.fixture(params=["onnx", "pt2"])
def form(request):
    if request.param == "onnx":
        pytest.importorskip("onnxruntime")
    return request.param


def inputs_of(rows, kind):
    return padded_inputs(
        Rows.joined([Rows.blank(SCHEMAS[kind], 0), *RowEncoder(SCHEMAS[kind]).encode(rows)]), SCHEMAS[kind]
    )


def runner(path, form):
    if form == "pt2":
        module = torch.export.load(path).module()
        return lambda inputs: module(*map(torch.from_numpy, inputs.values())).numpy()
    import onnx
    import onnxruntime

    onnx.checker.check_model(graph := onnx.load(path), full_check=True)
    assert not graph.functions
    assert {node.domain for node in graph.graph.node} == {""}
    assert not {node.op_type for node in graph.graph.node} & {"Loop", "Scan", "If"}
    session = onnxruntime.InferenceSession(path)
    return lambda inputs: session.run(["probabilities"], inputs)[0]


def round_the_memory(folder):
    model = load_model(folder)
    weight = model.embedding_weight.detach()
    weight.copy_(from_int8(to_int8(weight.flatten())).view_as(weight))
    save_model(model, folder)


@pytest.mark.parametrize(("form", "network", "kind", "int8"), CASES, indirect=["form"])
def test_a_graph_matches_predict_at_any_batch_size(tmp_path, form, network, kind, int8):
    folder, out = save_random_model(tmp_path / "m", network, kind), tmp_path / f"m.{form}"
    exporting.export(load_frozen_model(folder), form, out, int8)
    if int8:
        round_the_memory(folder)
    run, model = runner(out, form), hw.load(folder)
    for count in (0, 1, 2, 5000):
        expected = model.predict(rows := random_rows(count, kind))
        np.testing.assert_allclose(run(inputs_of(rows, kind)), expected, rtol=0, atol=1e-5)
    assert expected.std() > 0.001


@pytest.mark.parametrize("form", ["onnx", pytest.param("pt2", marks=pytest.mark.slow)], indirect=True)
def test_a_graph_runs_without_hashweave_and_int8_is_smaller(tmp_path, form):
    folder, rows, sizes = save_random_model(tmp_path / "m", "dcn"), random_rows(50), []
    for int8 in (True, False):
        exporting.export(load_frozen_model(folder), form, out := tmp_path / f"m.{form}", int8)
        sizes.append(out.stat().st_size)
    assert form == "pt2" or sizes[1] - sizes[0] > 20_000  # of 40,000, less the nodes that widen them
    np.savez(tmp_path / "inputs.npz", **inputs_of(rows, "full"))
    result = run_python(
        """
        import sys, json, numpy as np
        sys.modules.update(hashweave=None, numba=None)
        inputs = dict(np.load(sys.argv[2]))
        if sys.argv[1].endswith("onnx"):
            import onnxruntime
            session = onnxruntime.InferenceSession(sys.argv[1])
            output, files = session.run(None, inputs)[0], session.get_modelmeta().custom_metadata_map
        else:
            import torch
            program = torch.export.load(sys.argv[1], extra_files=(files := {"hashweave.json": ""}))
            output = program.module()(*map(torch.from_numpy, inputs.values()))
        print(json.dumps([output.tolist(), json.loads(files["hashweave.json"])]))
        """,
        out,
        tmp_path / "inputs.npz",
    )
    assert result.returncode == 0, result.stderr
    output, layout = json.loads(result.stdout)
    assert output == pytest.approx(hw.load(folder).predict(rows), abs=1e-5)
    assert (layout["numbers"], layout["ids"], layout["lists"]) == (
        ["price", "age"],
        ["user", "item"],
        ["tags", "seen"],
    )


def test_a_wrong_graph_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(
        exporting, "_as_pt2", lambda *_: (b"", lambda inputs: np.full(len(inputs["ids"]), 0.5))
    )
    with pytest.raises(InputError, match="is off the model"):
        exporting.export(
            load_model(save_random_model(tmp_path, "dcn"), CPU), "pt2", tmp_path / "m.pt2", False
        )
    assert not (tmp_path / "m.pt2").exists()


def test_tiny_numbers_keep_their_digits_in_onnx(tmp_path):
    pytest.importorskip("onnxruntime")
    model, rows = (
        load_model(save_random_model(tmp_path, "linear", "numbers"), CPU),
        {"price": np.linspace(0, 1e-12, 50)},
    )
    fit(model.numbers, torch.tensor(rows["price"])[:, None])
    save_model(model, tmp_path)
    exporting.export(model, "onnx", out := tmp_path / "m.onnx", False)
    np.testing.assert_allclose(
        runner(out, "onnx")(inputs_of(rows, "numbers")), hw.load(tmp_path).predict(rows), atol=2e-7
    )


def test_codes_are_exported(tmp_path, form):
    folder = ROOT / "tests/fixtures/format-4/codes"
    exporting.export(load_frozen_model(folder), form, tmp_path / f"m.{form}", False)
    model = hw.load(folder)
    rows = {"user": [f"u{user}" for user in range(1200)], "item": 3, "price": 1.5, "tags": "t1|t7|new"}
    encoder = RowEncoder(model.model.schema)
    (encoded,) = encoder.encode(model.broadcaster.as_rows(rows)[0])
    found = runner(tmp_path / f"m.{form}", form)(padded_inputs(encoded, model.model.schema))
    np.testing.assert_allclose(found, model.predict(rows), atol=1e-5)
    assert found.std() > 0.05
