import pytest
import torch

from hashweave.errors import InputError
from hashweave.models.hashed import HashedModel
from hashweave.models.neural import Architecture
from hashweave.serving import export as exporting
from tests.serving.support import SCHEMAS


@pytest.mark.slow
def test_the_dense_weights_count_towards_the_limit_of_onnx(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    sizes = {"bottom": [8], "top": [500, 500]}
    model = HashedModel(
        SCHEMAS["numbers"], Architecture("dlrm", sizes, 8, 4, 250_000, "float32", "robe"), seed=3
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    monkeypatch.setattr(exporting, "_LARGEST_ONNX", 1_500_000)  # above the memory and the dense weights alone
    with pytest.raises(InputError, match=r"the weights take 2(\.0\d?)? MB"):
        exporting.export(model, "onnx", tmp_path / "model.onnx", False)
    assert not list(tmp_path.iterdir())
