"""Writes a model as ONNX or as a torch.export program, once it has been seen to give the right numbers."""

import contextlib
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hashweave.backends import backend
from hashweave.data.rows import Rows, entry_dtype
from hashweave.data.schema import Schema
from hashweave.errors import InputError, setting
from hashweave.io.files import replacing
from hashweave.models.base import Model
from hashweave.serving.graph import Graph, graph_inputs, round_to_int8
from hashweave.sizes import format_size
from hashweave.tasks import task_for
from hashweave.version import __version__

OUTPUT = "probabilities"
LAYOUT = "hashweave.json"
_OPSET = 20
_LARGEST_ONNX = 2**31 - 2**24  # protobuf's limit, less room for the graph
_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")

_Inputs = dict[str, np.ndarray]
_Runner = Callable[[_Inputs], np.ndarray]


def layout_of(schema: Schema) -> dict[str, Any]:
    """The columns of each input, and the classes of the output."""
    columns = {"numbers": schema.number_inputs, "ids": schema.id_inputs, "lists": list(schema.lists)}
    return columns | {
        "separators": schema.lists,
        "booleans": [name for name in schema.categorical if name in schema.booleans],
        "verbatim_ids": schema.verbatim_ids,
        "classes": list(schema.class_names),
        "written_by": __version__,
    }


def _random_rows(model: Any, count: int, width: int) -> Rows:
    generator = np.random.default_rng(count)
    records = Rows.blank(model.schema, count).records
    records["ids"] = generator.integers(-(2**63), 2**63, records["ids"].shape)
    deviations = generator.normal(size=records["numbers"].shape)
    numbers = model.members[0][0].numbers
    logs = (numbers.mean.numpy() + deviations * numbers.std.numpy()).clip(-80, 80)
    records["numbers"] = np.where(deviations < -1, np.nan, np.sign(logs) * np.expm1(np.abs(logs)))
    records["lengths"] = width - np.arange(count)[:, None] % (width + 1)
    entries = np.zeros(records["lengths"].sum(), entry_dtype(model.schema))
    entries["key"] = generator.integers(-(2**63), 2**63, len(entries))
    if model.schema.sparse:
        entries["key"][::2] %= model.architecture.slots
        entries["value"] = generator.normal(size=len(entries))
    return Rows(records, entries)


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
    widths = {"lists": {2: width}, "keys": {1: width}, "values": {1: width}}
    return (tuple({0: rows} | widths.get(name, {}) for name in inputs),)


def _as_pt2(graph: Graph, inputs: _Inputs, layout: str) -> tuple[bytes, _Runner]:
    program = torch.export.export(graph, _tensors(inputs), dynamic_shapes=_dynamic_shapes(inputs))
    file = io.BytesIO()
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, file, extra_files={LAYOUT: layout})
    return file.getvalue(), lambda rows: program.module()(*_tensors(rows)).numpy()


def _translations() -> dict[Any, Any]:
    """ONNX shifts only unsigned words, and its log(1 + x) would lose a small x."""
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
    shifts = dict.fromkeys([aten.__rshift__.Tensor, aten.__rshift__.Scalar], shift_right)
    return {**shifts, aten.log1p.default: log1p}


def _as_onnx(graph: Graph, inputs: _Inputs, layout: str) -> tuple[bytes, _Runner]:
    for name in _ONNX_PACKAGES:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"ONNX needs {name}: pip install 'hashweave[onnx]'")
    import onnxruntime

    program = torch.onnx.export(
        graph,
        _tensors(inputs),
        dynamic_shapes=_dynamic_shapes(inputs),
        input_names=list(inputs),
        output_names=[OUTPUT],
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
        remedy = f"{setting('int8', True)} or pt2" if not graph.is_int8 else "pt2"
        raise InputError(f"an ONNX file holds 2 GB, and the weights take {format_size(size)}. Try {remedy}")
    for node in program.model.graph:
        node.metadata_props.clear()  # tracebacks, with the paths of this machine
    program.model.metadata_props[LAYOUT] = layout
    content = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda rows: session.run(None, rows)[0]


def export(model: Model, form: str, out: Path, int8: bool) -> None:
    """The model must be on the CPU, and is of no use afterwards."""
    if int8:
        round_to_int8(model)
    schema = model.schema
    trials = [_random_rows(model, 1, 1), _random_rows(model, 40, 7)]
    example = graph_inputs(_random_rows(model, 5, 3), schema)
    layout = json.dumps(layout_of(schema))
    with backend("reference"), torch.no_grad(), _quiet_exporters():
        expected = [task_for(schema).link(model(*rows.inputs(model.device))).numpy() for rows in trials]
        graph = Graph(model, list(example), int8).eval()
        content, run = (_as_onnx if form == "onnx" else _as_pt2)(graph, example, layout)
        found = [run(graph_inputs(rows, schema)) for rows in trials]
        error = np.abs(np.concatenate(found) - np.concatenate(expected)).max()
    if not error < 1e-4:
        raise InputError(f"the {form} graph is off the model by {error:.2g} on random rows, so not written")
    with replacing(out) as file:
        file.write(content)
