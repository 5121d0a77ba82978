"""Writes a model as ONNX or as a torch.export program, once it has been seen to give the right numbers."""

import contextlib
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from hashweave.backends import backend
from hashweave.data.history_splits import SEQUENCE_LENGTH
from hashweave.data.interactions import Histories, typed_ids
from hashweave.data.schema import Schema
from hashweave.errors import InputError, setting
from hashweave.io.files import replacing
from hashweave.models.base import Model
from hashweave.models.retrieval.towers import TwoTowers
from hashweave.serving.padded import PaddedModel, padded_inputs, random_rows
from hashweave.serving.retriever import Retriever
from hashweave.sizes import format_size
from hashweave.tasks import row_task_for
from hashweave.version import __version__

LAYOUT = "hashweave.json"
_OPSET = 20
_LARGEST_ONNX = 2**31 - 2**24  # protobuf's limit, less room for the graph
_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")

_Inputs = dict[str, np.ndarray]
_Runner = Callable[[_Inputs], np.ndarray]


class _Graph(NamedTuple):
    module: torch.nn.Module  # whose forward takes `*tensors`
    output_name: str
    units: list[float] | float = 1  # of the outputs
    may_shrink: bool = False


class _UserTower(torch.nn.Module):
    def __init__(self, model: TwoTowers) -> None:
        super().__init__()
        self.model = model

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(*tensors)


def layout_of(schema: Schema) -> dict[str, Any]:
    """The columns of each input, and what the output is of."""
    columns = {"numbers": schema.number_inputs, "ids": schema.id_inputs, "lists": list(schema.lists)}
    return columns | {
        "separators": schema.separators,
        "booleans": [name for name in schema.categorical if name in schema.booleans],
        "verbatim_ids": schema.verbatim_ids,
        "classes": list(schema.class_names) if schema.has_one_class else [],
        "outputs": row_task_for(schema).output_names,
        "written_by": __version__,
    }


def _tensors(inputs: _Inputs) -> tuple[torch.Tensor, ...]:
    return tuple(map(torch.from_numpy, inputs.values()))


@contextlib.contextmanager
def _quiet_exporters() -> Iterator[None]:
    """They warn of their own internals, and of packages that no model here needs."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


def _dynamic_shapes(inputs: _Inputs) -> tuple[Any, ...]:
    rows, width = torch.export.dims("rows", "width")
    widths = {"lists": {2: width}, "keys": {1: width}, "values": {1: width}, "items": {1: width}}
    return (tuple({0: rows} | widths.get(name, {}) for name in inputs),)


def _as_pt2(graph: _Graph, inputs: _Inputs, layout: str) -> tuple[bytes, _Runner]:
    program = torch.export.export(graph.module, _tensors(inputs), dynamic_shapes=_dynamic_shapes(inputs))
    file = io.BytesIO()
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, file, extra_files={LAYOUT: layout})
    return file.getvalue(), lambda rows: program.module()(*_tensors(rows)).numpy()


def _translations() -> dict[Any, Any]:
    """The exporter's own signed shift takes twice as long, and its log(1 + x) would lose a small x."""
    from onnxscript import INT64, UINT64
    from onnxscript import opset20 as op

    def shift_right(word: Any, bits: Any) -> Any:
        sign = op.Neg(op.Cast(op.Less(word, op.Constant(value_int=0)), to=INT64.dtype))
        count = op.Constant(value_int=bits) if isinstance(bits, int) else bits
        unsigned = (op.Cast(each, to=UINT64.dtype) for each in (op.BitwiseXor(word, sign), count))
        return op.BitwiseXor(op.Cast(op.BitShift(*unsigned, direction="RIGHT"), to=INT64.dtype), sign)

    def log1p(value: Any) -> Any:
        one = op.CastLike(op.Constant(value_float=1.0), value)
        rounded = op.Add(one, value)
        corrected = op.Mul(op.Log(rounded), op.Div(value, op.Sub(rounded, one)))
        return op.Where(op.Equal(rounded, one), value, corrected)

    aten = torch.ops.aten
    shifts = dict.fromkeys([aten.bitwise_right_shift.Tensor, aten.__rshift__.Scalar], shift_right)
    return {**shifts, aten.log1p.default: log1p}


def _as_onnx(graph: _Graph, inputs: _Inputs, layout: str) -> tuple[bytes, _Runner]:
    for name in _ONNX_PACKAGES:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"ONNX needs {name}: pip install 'hashweave[onnx]'")
    import onnxruntime

    program = torch.onnx.export(
        graph.module,
        _tensors(inputs),
        dynamic_shapes=_dynamic_shapes(inputs),
        input_names=list(inputs),
        output_names=[graph.output_name],
        opset_version=_OPSET,
        custom_translation_table=_translations(),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    # The initializers are all that the file stores: the memory, the filter and the dense weights, once each.
    tensors = (value.const_value for value in program.model.graph.initializers.values())
    size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    if size > _LARGEST_ONNX:
        remedy = f"{setting('int8', True)} or pt2" if graph.may_shrink else "pt2"
        raise InputError(f"an ONNX file holds 2 GB, and the weights take {format_size(size)}. Try {remedy}")
    for node in program.model.graph:
        node.metadata_props.clear()  # tracebacks, with the paths of this machine
    program.model.metadata_props[LAYOUT] = layout
    content = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda rows: session.run(None, rows)[0]


def _checked(graph: _Graph, form: str, layout: dict[str, Any], trials: list[_Inputs], expected: Any) -> bytes:
    """Trace the first of the trials, and return the file if the others give what is `expected`."""
    with backend("reference"), torch.no_grad(), _quiet_exporters():
        content, run = (_as_onnx if form == "onnx" else _as_pt2)(graph, trials[0], json.dumps(layout))
        found = np.concatenate(list(map(run, trials[1:])))
    error = (np.abs(found - expected) / np.maximum(graph.units, np.ptp(expected, 0))).max()
    if not error < 1e-4:
        raise InputError(f"the {form} graph is off the model by {error:.2g} on random rows, so not written")
    return content


def export(model: Model, form: str, out: Path, int8: bool) -> None:
    """Write a frozen model that is on the CPU. With `int8`, the model itself is rounded first."""
    if int8:
        model.freeze_in_int8()
    schema = model.schema
    trials = [random_rows(model, *shape) for shape in ((5, 3), (1, 1), (40, 7))]
    with backend("reference"), torch.no_grad():
        logits = torch.cat([model(*rows.inputs(model.device)) for rows in trials[1:]])
    task = row_task_for(schema)
    units = [spread for _, spread in schema.scales.values()] or 1
    graph = _Graph(
        PaddedModel(model).eval(), task.output_name, units, model.embedding_weight.is_floating_point()
    )
    inputs = [padded_inputs(rows, schema) for rows in trials]
    content = _checked(graph, form, layout_of(schema), inputs, task.link(logits).numpy())
    with replacing(out) as file:
        file.write(content)


def items_path(out: Path) -> Path:
    """Return where a recommender's item matrix is written, beside its user tower."""
    return out.with_suffix(".items.parquet")


def _random_histories(items: int, count: int, width: int) -> tuple[Histories, _Inputs]:
    generator = np.random.default_rng(count)
    padded = np.stack(
        [np.resize(generator.choice(items, min(width, items), replace=False), width) for _ in range(count)]
    )
    lengths = (width - 3 * np.arange(count)).clip(0, items)
    return Histories(padded[np.arange(width) < lengths[:, None]], lengths), {
        "items": padded,
        "lengths": lengths,
    }


def export_towers(model: TwoTowers, form: str, out: Path) -> None:
    """Write the user tower as a graph, and the items' ids and vectors as a table."""
    names = model.catalogue.names
    shapes = ((5, 3), (1, 1), (24, SEQUENCE_LENGTH + 7))
    trials = [_random_histories(len(names.keys), *shape) for shape in shapes]
    expected = torch.cat([model.user_vectors(histories) for histories, _ in trials[1:]]).numpy()
    vectors = Retriever(model).item_vectors()[1]
    columns = {"item": typed_ids(names.texts, names.kind)}
    columns["vector"] = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    layout = {
        "items": items_path(out).name,
        "is_ordered": model.encoder.is_ordered,
        "written_by": __version__,
    }
    content = _checked(
        _Graph(_UserTower(model).eval(), "user_vectors"),
        form,
        layout,
        [inputs for _, inputs in trials],
        expected,
    )
    with replacing(out) as file, replacing(items_path(out)) as table:
        file.write(content)
        pq.write_table(pa.table(columns), table)
