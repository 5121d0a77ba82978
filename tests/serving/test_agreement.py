"""The command, the estimator, a loaded model and the exported graph agree, on every kind of column."""

import io

import numpy as np
import pandas as pd
import pytest

import hashweave as hw
from hashweave.serving.encoder import RowEncoder
from hashweave.serving.padded import padded_inputs
from tests.cli.conftest import hashweave  # noqa: F401
from tests.cli.test_tasks import run_graph
from tests.serving.test_few_rows import one_by_one

KINDS = {"number", "id", "date", "list of numbers", "list of ids", "sequence", "label"}


def synthetic_rows(count):
    draw = np.random.default_rng(count)
    return [
        {
            "price": None if draw.random() < 0.1 else draw.exponential(),
            "item": f"é{draw.integers(12)}",
            "is_new": bool(draw.integers(2)),
            "day": f"2026-0{draw.integers(1, 9)}-1{draw.integers(9)} 0{draw.integers(9)}:30",
            "place": draw.normal(size=2).tolist(),
            "ratings": draw.normal(size=draw.integers(1, 5)).tolist(),
            "tags": [f"t{tag}" for tag in draw.integers(9, size=draw.integers(7))],
            "seen": [f"é{item}" for item in draw.integers(12, size=draw.integers(7))],
        }
        for _ in range(count)
    ]


def case(estimator, targets, form, is_slow=False, **settings):
    name = "-".join([estimator, *targets, form, *map(str, settings.values())])
    return pytest.param(estimator, targets, form, settings, id=name, marks=[pytest.mark.slow] * is_slow)


TASKS = [
    ("Classifier", ["two"], {}),
    ("Classifier", ["many"], {"model": "linear"}),
    ("Classifier", ["two", "many"], {"model": "dlrm", "budget": 1500}),
    ("Regressor", ["amount"], {}),
    ("Regressor", ["amount", "two"], {"model": "dcn", "loss": "poisson"}),
]


@pytest.mark.parametrize(
    ("estimator", "targets", "form", "settings"),
    [
        case(estimator, targets, form, form == "onnx" and len(targets) + len(settings) != 4, **settings)
        for estimator, targets, settings in TASKS
        for form in ("pt2", "onnx")
    ],
)
def test_all_ways_to_predict(hashweave, estimator, targets, form, settings):  # noqa: F811
    if form == "onnx":
        pytest.importorskip("onnxruntime")
    rows = synthetic_rows(400)
    items = np.array([int(row["item"][1:]) for row in rows])
    values = {"two": items % 2, "many": items % 3, "amount": items + 0.5}
    fitted = getattr(hw, estimator)(sequence="seen:|", sequence_length=4, epochs=1, verbose=False, **settings)
    fitted.fit(rows, {name: values[name] for name in targets}).save("m")
    assert set(fitted.columns_.values()) == KINDS
    new = synthetic_rows(30)
    model = hw.load("m")
    expected = model.predict(new).reshape(30, -1)
    assert expected.std(0).min() > 1e-5

    if estimator == "Classifier":
        parts = fitted.predict_proba(new) if len(targets) > 1 else [fitted.predict_proba(new)]
        of_estimator = np.hstack([part[:, 1:] if part.shape[1] == 2 else part for part in parts])
    else:
        of_estimator = fitted.predict(new)
    pd.DataFrame(new).to_json("new.jsonl", orient="records", lines=True, double_precision=15)
    hashweave(f"export m --out m.{form}")
    (encoded,) = RowEncoder(model.model.schema).encode(new)
    for found in (
        of_estimator,
        one_by_one(model, new),
        model.predict(pd.DataFrame(new)),
        np.loadtxt(io.StringIO(hashweave("predict m new.jsonl"))),
        run_graph(f"m.{form}", padded_inputs(encoded, model.model.schema)),
    ):
        np.testing.assert_allclose(found.reshape(30, -1), expected, rtol=1e-5, atol=1e-6)
