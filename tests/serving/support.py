"""Small models with random weights, of every kind of schema, and synthetic rows for them."""

import numpy as np
import pyarrow as pa
import torch

import hashweave as hw
from hashweave.data.schema import Schema
from hashweave.data.values.ids import hash_ids
from hashweave.io.model_folder import save_model
from hashweave.models.hashed import HashedModel
from hashweave.models.linear import LinearArchitecture, LinearModel
from hashweave.models.neural import Architecture
from hashweave.models.numbers import NumberTransform
from hashweave.tasks import task_for
from tests.support import fit

FULL = Schema("label", ("price", "age"), ("user", "item"), {"tags": "|", "seen": " "})
SCHEMAS = {
    "full": FULL,
    "derived": Schema("label", ("price",), ("user",), dates={"day": ""}, vectors={"vector": 2}),
    "ids": Schema("label", (), ("user", "item")),
    "numbers": Schema("label", ("price",), ()),
    "lists": Schema("label", (), (), {"tags": "|"}),
    "libsvm": Schema("label", (), (), sparse=True, classes=("a", "b", "c")),
}
_SIZES = {
    "dcn": {"cross_layers": 2, "cross_rank": 4, "top": [8]},
    "dlrm": {"bottom": [8], "top": [8]},
    "deepfm": {"top": [8]},
}


def save_random_model(folder, network, kind="full"):
    schema = SCHEMAS[kind]
    if network == "linear":
        model = LinearModel(
            schema,
            LinearArchitecture(1000, True, schema.sparse, 3, 5 * schema.sparse),
            task_for(schema).outputs,
        )
        if schema.sparse:
            model.centred_keys[:], model.centres[:] = torch.tensor([-2, 0, 3, 4, 9]), torch.rand(5)
            model.exponents.random_(-3, 3)
    else:
        model = HashedModel(
            schema, Architecture(network, _SIZES[network], 8, 4, 10_000, "float32", "robe"), seed=3
        )
        if schema.id_tables:
            frequent = hash_ids(pa.array(map(str, range(0, 40, 2))))
            model.embeddings.admission = hw.Admission(
                dict.fromkeys(schema.id_tables, frequent), 800, min_count=1
            )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    for transform in model.children():
        if isinstance(transform, NumberTransform):
            fit(transform, torch.rand(9, len(schema.number_inputs)) * 50)
    save_model(model, folder)
    return folder


def random_rows(count, kind="full"):
    draw = np.random.default_rng(count)
    if kind == "libsvm":
        keys, values = [*range(12), 999, 1000, 2**40, 2**64 - 2], [0, 1, -2.5, 40, np.nan, np.inf]
        return [{key: draw.choice(values) for key in keys if draw.random() < 0.4} for _ in range(count)]
    if kind == "derived":
        days = draw.choice(["2026-03-04 05:06", "1999-12-31", ""], count).tolist()
        return random_rows(count) | {"day": days, "vector": draw.normal(size=(count, 2)).tolist()}
    return {
        "price": draw.choice([-3, 0, 1e-9, 2.5, 40, 1e30, np.inf, np.nan], count).tolist(),
        "age": draw.integers(90, size=count).tolist(),
        "user": [None if user == 0 else int(user) for user in draw.integers(40, size=count)],
        "item": draw.choice(["2", "4", "007", "é", ""], count).tolist(),
        **{
            name: [draw.integers(40, size=draw.integers(5)).tolist() for _ in range(count)]
            for name in FULL.lists
        },
    }
