import re
from pathlib import Path

import numpy as np
import pytest
import torch

import hashweave as hw
from tests.cli.support import write_log
from tests.support import ROOT, run_examples


def test_the_manuals_examples_run_and_agree(hashweave):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("xxhash")
    write_log("log.csv", 2000, 0)
    hashweave("train log.csv --out model --epochs 2 --budget 2kB")
    assert "with an int8 memory.\nnumbers: price\nids: user_id" in hashweave("export model --out model.onnx")
    hashweave("export model --format pt2 --out model.pt2")
    names = run_examples(ROOT / "docs/serving.md")
    for name in ("from_onnx", "from_torch"):
        np.testing.assert_allclose(names[name], names["probabilities"], atol=1e-5)


def test_a_model_from_any_device_exports(hashweave, real_device):
    write_log("log.csv", 600, 0)
    hashweave(f"train log.csv --out m --epochs 1 --device {real_device}")
    assert "a float32 memory" in hashweave("export m --format pt2 --out program")
    with Path("program").open("rb") as file:
        program = torch.export.load(file).module()
    blank = torch.tensor([[torch.nan]], dtype=torch.float64), torch.tensor([[0xEF46DB3751D8E999 - 2**64]])
    assert program(*blank).item() == pytest.approx(
        hw.load("m").predict([{"price": None, "user_id": ""}])[0], abs=1e-5
    )
    for flags, cause in {
        "--out m/model.json --format pt2": "would replace one of the inputs",
        "--out m.bin": "name the format with --format",
        "--out no/m.pt2": "no is not a folder",
        "--out m --format pt2": "not a regular file",
    }.items():
        assert cause in hashweave(f"export m {flags}", fails=True)


def test_the_tutorial_runs_and_prints_what_it_shows(hashweave):
    names = {}
    for language, code in re.findall(
        r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL
    ):
        if language == "python":
            exec(code, names)
        elif language == "sh":
            printed = hashweave(code.removeprefix("hashweave")) or Path("scores.csv").read_text()
        else:
            shown, found = (re.split(r"[\s,]+", text.strip()) for text in (code, printed))
            words = [(own, other) for own, other in zip(shown, found, strict=False) if not own[0].isdigit()]
            assert all(own == other for own, other in words)
            if "auc" in shown:
                at = shown.index("auc") + 1
                assert float(found[at]) == pytest.approx(float(shown[at]), abs=0.015)
    assert names["best"]["item_id"] == 5 and names["chance"] > 0.7
