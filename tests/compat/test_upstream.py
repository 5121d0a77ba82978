"""Outputs that the original libraries' own kernels gave, reproduced on every backend."""

import json

import pytest
import safetensors
import torch

import hashweave as hw
from tests.support import BACKENDS, ROOT, grid

with safetensors.safe_open(ROOT / "tests/fixtures/upstream.safetensors", "pt") as file:
    SETTINGS = {case: json.loads(text) for case, text in file.metadata().items()}
    TENSORS = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def cases(prefix):
    return sorted(case for case in SETTINGS if case.startswith(prefix))


def fields_of(case, device):
    parts = (name.split("/") for name in TENSORS)
    return {
        field: TENSORS[f"{case}/{field}"].to(device, copy=True) for owner, field in parts if owner == case
    }


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=tolerance)


@pytest.mark.parametrize("case", cases("bag"))
def test_bags(device, case):
    settings = SETTINGS[case]
    fields = fields_of(case, device)
    layer = hw.compat.uma_embedding_bag(
        fields.get("memory"),
        fields["random_numbers"],
        settings["dim"],
        signature=fields.get("signature"),
        **{name: settings[name] for name in ("chunk", "mode", "key_bits", "keys_to_use", "static_sign")},
    )
    output = layer(fields["ids"], fields["offsets"])
    assert_close(output, fields["output"])
    if "grad_memory" in fields:
        output.backward(fields["grad_output"])
        assert_close(layer.memory.weight.grad, fields["grad_memory"])
    if "address" in fields:
        assert torch.equal(layer.addresses(fields["ids"]), fields["address"])
        layer.memory.weight.data.copy_(torch.arange(len(fields["memory"])))  # so the kernels tell theirs too
        assert torch.equal(layer(fields["ids"][:, None]).long(), fields["address"])


@pytest.mark.parametrize("copies", [1, 2000])  # the original leaves rows from 8,192 on unwritten
@pytest.mark.parametrize("case", cases("linear"))
def test_linears(device, case, copies):
    fields = fields_of(case, device)
    layer = hw.compat.rz_linear(fields["memory"], fields["random_numbers"], **SETTINGS[case])
    inputs = fields["input"].repeat(copies, 1).requires_grad_()
    output = layer(inputs)
    output.backward(fields["grad_output"].repeat(copies, 1))
    assert_close(output, fields["output"].repeat(copies, 1))
    assert_close(inputs.grad, fields["grad_input"].repeat(copies, 1))
    assert_close(layer.memory.weight.grad / copies, fields["grad_memory"], tolerance=1e-5 * copies**0.5)
    assert torch.equal(layer.addresses().T, fields["address"])
    assert torch.equal(layer.materialize().T, fields["memory"][fields["address"]])


@grid(
    device=BACKENDS,
    case=cases("index_linear"),
    in_backward=[False, True],
    quick=[
        ("reference", cases("index_linear"), [False, True]),
        ("numba", ["index_linear0", "index_linear3"], True),
        ("numba", ["index_linear1", "index_linear2"], False),
        ("triton", "index_linear1", True),
        ("triton", "index_linear3", False),
    ],
)
def test_index_linear(device, case, in_backward):
    settings = SETTINGS[case]
    fields = fields_of(case, device)
    layer = hw.nn.IndexLinear(*fields["weight"].shape, normalize=settings["normalize"], device=device)
    layer.load_state_dict({name: fields[name] for name in ("weight", "bias")}, strict=False)
    decayed = {"params": [layer.weight], "weight_decay": settings["decay_per_update"] / settings["lr"]}
    others = {"params": [value for name, value in layer.named_parameters() if name != "weight"]}
    optimizer = hw.optim.SGD([decayed, others], lr=settings["lr"])
    if in_backward:
        optimizer.step_in_backward(layer)
    for step in range(settings["steps"]):
        optimizer.zero_grad()
        output = layer(fields[f"keys{step}"], fields[f"values{step}"], fields["offsets"])
        assert_close(output, fields[f"output{step}"])
        output.backward(fields[f"grad_output{step}"])
        optimizer.step()
    assert_close(
        layer.eval()(fields["eval_keys"], fields["eval_values"], fields["offsets"]), fields["eval_output"]
    )
    for name, value in layer.state_dict().items():
        assert_close(value, fields[f"final_{name.removesuffix('_abs')}"])


@pytest.mark.parametrize("case", cases("lamb"))
def test_lamb(device, case):
    fields = fields_of(case, device)
    model = torch.nn.ParameterList([fields["start"]])
    optimizer = hw.optim.Lamb(model.parameters(), **SETTINGS[case])
    optimizer.to_bfloat16(model)
    for grad in fields["grads"]:
        model[0].grad = grad
        optimizer.step()
    assert_close(optimizer.full_precision(model[0]), fields["final"])
