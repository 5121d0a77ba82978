"""`hw.Classifier` on each kind of input, beside the command line. All data is synthetic."""

import json
import logging
import pickle
import signal
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

import hashweave as hw
from tests.cli.support import saved
from tests.estimators.support import clicks, quick
from tests.support import ROOT, run_python


def weights_of(model):
    model.save("weighed")
    return saved("weighed")["weights_sha256"]


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"budget": "2kB", "random_state": 5}, "--budget 2kB --seed 5"),
        ({"model": "dlrm", "top": [9], "l2": 3, "patience": 1}, "--model dlrm --top 9 --l2 3 --patience 1"),
        ({"model": "linear", "embedding_learning_rate": 0.1}, "--model linear --embedding-learning-rate 0.1"),
        (
            {"cross_layers": 3, "cross_rank": 5, "learning_rate": 0.01},
            "--cross-layers 3 --cross-rank 5 --learning-rate 0.01",
        ),
    ],
)
def test_python_and_the_command_line_give_one_model_and_open_each_others(hashweave, settings, flags):
    frame = clicks()
    if "cross_rank" in settings:
        frame["label"] = np.array(["low", "mid", "high"])[frame["label"] + (frame["price"] > 1)]
    frame.to_csv("log.csv", index=False)
    hashweave(f"train log.csv --out shell --epochs 2 --device cpu {flags}")
    model = quick(**settings).fit(frame, "label")
    model.save("python")
    for key in ("weights_sha256", "architecture"):
        assert saved("python")[key] == saved("shell")[key]
    loaded = hw.Classifier.load("shell", "cpu")
    assert {name: loaded.get_params()[name] for name in settings} == settings | (
        {"budget": 2000} if "budget" in settings else {}
    )
    assert (loaded.history_, loaded.columns_) == (model.history_, model.columns_)
    np.testing.assert_array_equal(loaded.predict_proba(frame), model.predict_proba(frame))
    np.testing.assert_array_equal(loaded.predict("log.csv"), model.predict(frame))
    assert json.loads(hashweave("evaluate python log.csv --json --device cpu")) == model.evaluate(frame)

    clicks(seed=1).assign(label=frame["label"]).to_csv("day.csv", index=False)
    hashweave(f"train day.csv --out night --init-from python --epochs 2 --device cpu {flags}")
    assert weights_of(loaded.partial_fit(pd.read_csv("day.csv"), "label")) == saved("night")["weights_sha256"]


def test_every_kind_of_table_gives_one_model():
    polars = pytest.importorskip("polars")
    frame = clicks(600)
    frame.to_parquet("log.parquet")
    features = frame.drop(columns="label")
    inputs = [
        (features, frame["label"]),
        (frame, frame["label"]),  # which must not learn from the label's own column
        (frame, None),
        (frame, ["label"]),
        (polars.from_pandas(frame), "label"),
        (polars.from_pandas(features), polars.Series(frame["label"].tolist())),
        (pa.table(features), pa.array(frame["label"])),
        (features.to_dict("list"), frame["label"].astype(bool).tolist()),
        (frame.to_dict("records"), "label"),
        (Path("log.parquet"), "label"),
        (["log.parquet"], None),
    ]
    expected = quick(epochs=1).fit(frame, "label").predict_proba(frame)
    for X, y in inputs:
        np.testing.assert_array_equal(quick(epochs=1).fit(X, y).predict_proba(X), expected)


def test_a_sparse_matrix_gives_the_model_of_its_libsvm_file(hashweave):
    matrix = scipy.sparse.random(40_000, 20, 0.2, "csr", random_state=0)  # more than one chunk
    matrix.data = matrix.data.round(2)
    labels = (matrix @ np.arange(-10, 10) > 0).astype(int)
    dump_svmlight_file(matrix, labels, "log.svm")
    hashweave("train log.svm --out m --epochs 1 --device cpu")
    model = quick(epochs=1).fit(matrix, labels)
    assert weights_of(model) == saved("m")["weights_sha256"]
    np.testing.assert_array_equal(model.predict_proba(matrix[:9].toarray()), model.predict_proba(matrix[:9]))
    weights = np.arange(len(labels)) % 3
    expected = accuracy_score(labels, model.predict(matrix), sample_weight=weights)
    assert model.evaluate(matrix, labels, weights)["accuracy"] == pytest.approx(expected)


def test_a_matrix_holds_numbers_unless_it_is_told_or_holds_text():
    frame = clicks(600)
    ids = frame["user_id"].to_numpy() + 2**60  # which no float tells apart
    matrix = np.stack([ids, np.arange(600)], 1)
    assert quick().fit(matrix, frame["label"]).columns_ == {"0": "number", "1": "number", "label": "label"}
    model = quick(categorical=[0], drop=[1], model="linear").fit(matrix, frame["label"])
    assert model.evaluate(matrix, frame["label"])["auc"] > 0.85
    model = quick().fit(frame[["tags", "price"]].to_numpy(), frame["label"])
    assert model.columns_ == {"0": "list of ids", "1": "number", "label": "label"}
    codes = pd.DataFrame({"size": pd.Categorical(frame["user_id"]), "label": frame["label"]})
    assert quick().fit(codes).columns_["size"] == "id"


@pytest.mark.parametrize(
    "classes",
    [[False, True], [-1, 1], [-1, 0], ["Yes", "no"], ["B", "NA", "a"], [10, 9, 100], [1.0, 2.0], ["f", "t"]],
    ids=str,
)
def test_classes_come_back_as_they_went_in(classes):
    labels = np.array(classes * 100)
    rows = {"item": [f"item {value}" for value in labels]}
    model = quick(model="linear").fit(rows, labels)
    model.save("m")
    for each in (model, hw.Classifier.load("m"), pickle.loads(pickle.dumps(model))):
        assert (each.classes_.tolist(), each.classes_.dtype.kind) == (sorted(classes), labels.dtype.kind)
        assert each.predict(rows).tolist() == labels.tolist()
        assert log_loss(labels, each.predict_proba(rows)) == pytest.approx(
            each.evaluate(rows, labels)["logloss"]
        )
        assert each.score(rows, labels) == 1
    if "NA" not in classes:  # which in a column is a missing label, as in a file
        assert quick(model="linear").fit(rows | {"y": labels}, "y").predict(rows).tolist() == labels.tolist()


def test_a_model_of_words_for_two_classes_scores_them(hashweave):
    frame = clicks().assign(label=lambda frame: np.array(["no", "yes"])[frame["label"]])
    frame.to_csv("log.csv", index=False)
    hashweave("train log.csv --out m --model linear")
    model = hw.Classifier.load("m")
    assert model.score(frame, frame["label"]) == model.score("log.csv") > 0.8


def test_weights_as_values_or_a_column():
    frame = pd.DataFrame({"item": ["a", "a", "b", "b"] * 300, "label": [0, 1] * 600, "w": [3, 1, 1, 3] * 300})
    by_name = quick(model="linear", epochs=5).fit(frame, "label", "w")
    by_values = quick(model="linear", epochs=5).fit(frame[["item"]], frame["label"], frame["w"])
    for model in (by_name, by_values):
        assert model.predict_proba({"item": ["a", "b"]})[:, 1] == pytest.approx([0.25, 0.75], abs=0.03)
        assert model.evaluate(frame, "label", "w")["auc"] == 0.75
        assert model.evaluate(frame[["item"]], frame["label"])["auc"] == 0.5
        model.partial_fit(frame[["item"]], frame["label"])
        assert model.predict_proba({"item": ["a"]})[0, 1] > 0.28


@pytest.mark.parametrize("form", ["pair", "list", "frame", "path", "matrix"])
def test_an_eval_set_is_judged_and_never_learned(form):
    valid = clicks(300, 1)
    valid.to_csv("valid.csv", index=False)
    pair = (valid.drop(columns="label"), valid["label"].to_numpy())
    eval_set = {"pair": pair, "list": [pair], "frame": valid, "path": "valid.csv"}.get(
        form, (pair[0].to_numpy(), pair[1])
    )
    model = quick().fit(clicks(), "label", eval_set=eval_set)
    assert model.validation_["rows"] == 300
    assert model.validation_["auc"] == pytest.approx(
        roc_auc_score(valid["label"], model.predict_proba(valid)[:, 1]), abs=1e-4
    )


def scalars_in(folder):
    from tensorboardX.proto.event_pb2 import Event

    (path,) = Path(folder).glob("events.out.tfevents.*")
    data = path.read_bytes()
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        event = Event.FromString(data[12 : 12 + length])
        yield from ((value.tag, event.step, value.simple_value) for value in event.summary.value)
        data = data[16 + length :]


def test_callbacks_and_tensorboard_get_every_evaluation(hashweave):
    heard = []
    model = quick(epochs=9, log_dir="python").fit(
        clicks(), callbacks=[heard.append, len, lambda result: result["epoch"] == 3]
    )
    assert heard == model.history_
    assert [result["epoch"] for result in heard] == [1, 2, 3]
    aucs = [(step, value) for tag, step, value in scalars_in("python") if tag == "validation/auc"]
    assert [value for _, value in aucs] == pytest.approx([result["auc"] for result in heard])
    assert aucs == sorted(aucs, key=lambda pair: pair[0]) and aucs[0][0] > 0
    clicks().to_csv("log.csv", index=False)
    hashweave("train log.csv --out m --epochs 3 --log-dir shell --device cpu")
    assert list(scalars_in("shell")) == list(scalars_in("python"))


@pytest.mark.parametrize("network", ["dcn", "linear"])
def test_the_penalty_shrinks_and_patience_stops(network):
    frame = clicks()[["user_id", "label"]]
    free, bound = (
        quick(model=network, l2=l2, epochs=4).fit(frame).predict_proba(frame)[:, 1].std() for l2 in (0, 1e4)
    )
    assert bound < free / 2
    frame["label"] = np.random.default_rng(7).integers(2, size=len(frame))
    losses = [
        result["logloss"]
        for result in quick(model=network, epochs=50, patience=2, batch_size=256).fit(frame).history_
    ]
    assert len(losses) == np.argmin(losses) + 3


def test_importances_rank_the_columns():
    frame = clicks(4000).assign(constant=1)
    model = quick(epochs=4).fit(frame)
    shares = dict(zip(model.feature_names_in_, model.feature_importances_, strict=True))
    assert (
        shares["user_id"]
        > shares["price"]
        > shares["tags"]
        > 0.02
        > shares["noise"]
        >= shares["constant"]
        == 0
    )
    assert sum(shares.values()) == pytest.approx(1)


def test_a_fit_leaves_the_process_as_it_was(capsys):
    frame = clicks(600)
    before = (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        signal.getsignal(signal.SIGINT),
    )
    seen = []
    alone = quick().fit(frame, callbacks=[lambda _: seen.append(signal.getsignal(signal.SIGINT))])
    quick(model="linear").fit(frame)
    assert (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), seen[0]) == before
    assert capsys.readouterr() == ("", "")
    assert not logging.getLogger("hashweave").handlers
    assert frame.equals(clicks(600))
    with ThreadPoolExecutor(2) as threads:
        for model in threads.map(lambda _: quick().fit(frame), range(2)):
            np.testing.assert_allclose(model.predict_proba(frame), alone.predict_proba(frame), atol=1e-5)


def test_skipped_rows_keep_their_places():
    frame = clicks(600).astype({"price": object})
    frame.loc[7, "price"] = "cheap"
    with pytest.raises(ValueError, match=r"row 7: column 'price' holds 'cheap'.*skip_bad_rows=True"):
        quick(numeric="price").fit(frame)
    model = quick(numeric="price", skip_bad_rows=True).fit(frame)
    assert np.isnan(model.predict_proba(frame)).all(1).nonzero()[0].tolist() == [7]
    with pytest.raises(ValueError, match="row 7 is bad"):
        model.predict(frame)


@pytest.mark.parametrize(
    ("settings", "arguments", "cause"),
    [
        ({"budget": "much"}, {}, "budget cannot be 'much'"),
        ({"epochs": 0}, {}, "epochs cannot be 0"),
        ({"random_state": -1}, {}, "random_state cannot be -1"),
        ({"learning_rate": float("nan")}, {}, "learning_rate cannot be nan"),
        ({"model": "forest"}, {}, "model must be one of dcn, deepfm, dlrm, linear"),
        ({"bottom": [8]}, {}, "bottom does not apply to model='dcn'"),
        ({"log_dir": "s3://logs"}, {}, "log_dir must be a local folder"),
        ({"device": "cuda:99"}, {}, "device='cuda:99' is not available"),
        ({"categorical": ["zip"]}, {}, "has no column 'zip'"),
        ({}, {"y": "clicked"}, "no column 'clicked'"),
        ({}, {"y": ["label", "price"]}, "column 'price' .* use hw.Regressor"),
        ({}, {"eval_set": (np.ones((9, 5)), [0, 1, 1] * 3)}, "X has 5 features"),
        ({}, {"eval_set": [clicks(50), clicks(50)["label"]]}, "must be one tuple"),
        ({}, {"y": ["a", None] * 300}, "missing label"),
        ({}, {"y": [0, 1]}, "as many rows each"),
        ({}, {"y": ["a", "A"] * 300}, "must differ by more than case"),
        ({}, {"y": "price"}, "a label must be one class"),
        ({}, {"X": clicks(600).assign(label=np.arange(600) % 200)}, "200 whole numbers"),
        ({}, {"sample_weight": [-1] * 600}, "a weight must be a finite number"),
        ({}, {"X": "log.csv", "y": [0, 1]}, "must be the names of their columns"),
    ],
)
def test_bad_input_is_named_in_pythons_words(settings, arguments, cause):
    with pytest.raises(ValueError, match=cause) as error:
        quick(**settings).fit(**{"X": clicks(600)} | arguments)
    assert "--" not in str(error.value)


def test_saving_replaces_only_a_model():
    model = quick(epochs=1).fit(clicks(600))
    for name in ("model.json", "learning-curve.csv", "checkpoint.safetensors"):
        Path(name[:5]).mkdir()
        Path(name[:5], name).write_text("mine")
        with pytest.raises(ValueError, match=name[:5]):
            model.save(name[:5])
        assert [path.read_text() for path in Path(name[:5]).iterdir()] == ["mine"]


@pytest.mark.parametrize("network", ["dcn", "linear", "libsvm"])
def test_folders_of_the_release_open_and_save_again(network):
    fixtures = ROOT / "tests/fixtures/format-3"
    rows = fixtures / ("rows.svm" if network == "libsvm" else "rows.csv")
    hw.Classifier.load(fixtures / network).save("m")
    logits = torch.tensor(json.loads((fixtures / "logits.json").read_text())[network])
    chances = hw.Classifier.load("m").predict_proba(rows)
    logits = logits.view(len(chances), -1)
    expected = (logits if logits.shape[1] > 1 else torch.cat([0 * logits, logits], 1)).softmax(1)
    np.testing.assert_allclose(chances, expected, rtol=1e-4)


def test_a_gpu_fits_predicts_and_pickles(real_device):
    frame = clicks(3000).assign(label=lambda frame: frame["label"] + (frame["price"] > 1))
    model = quick(device=real_device, epochs=8).fit(frame)
    assert model.partial_fit(frame.assign(shop=frame["user_id"] % 3)).score(frame) > 0.7
    assert model.model_.device.type == real_device
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict_proba(frame), model.predict_proba(frame)
    )


def test_predicting_needs_no_scikit_learn_and_no_training_code():
    quick(epochs=1).fit(clicks(600)[["price", "label"]]).save("m")
    result = run_python(f"""
        import sys, hashweave as hw
        hw.load({str(Path("m").resolve())!r}).predict({{"price": [1]}})
        print([name for name in sys.modules if name.startswith(("sklearn", "hashweave.training"))])
    """)
    assert result.stdout == "[]\n", result.stderr


def test_a_label_that_was_computed_from_a_feature_does_not_replace_it():
    frame = clicks(600)[["label", "price"]]
    model = quick(model="linear").fit(frame, 1 - frame["label"])
    assert model.feature_names_in_.tolist() == ["label", "price"]
    assert model.score(frame, 1 - frame["label"]) > 0.95


def test_types_settle_what_the_values_cannot_and_a_column_that_is_left_out_is_named(caplog):
    rows = np.arange(600)
    frame = clicks(600).assign(
        blank=np.nan, wait=pd.to_timedelta(rows, "s"), rank=rows, band=pd.cut(rows % 50, 3)
    )
    model = quick(epochs=1).fit(frame)
    assert [model.columns_[name] for name in ("blank", "wait", "rank", "band")] == [
        "number",
        "number",
        "dropped",
        "id",
    ]
    assert [record.levelname for record in caplog.records if "left out 'rank'" in record.message] == [
        "WARNING"
    ]
    assert np.isfinite(model.predict_proba(frame.assign(blank=0.37))).all()
