"""Every backend's products with a hashed matrix, against the float64 reference."""

import copy
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hashweave as hw
from hashweave.backends import panels
from hashweave.schemes import Robe, Tiles
from tests.support import BACKENDS, assert_matches, grid


class Setting(NamedTuple):
    scheme: object
    dtype: torch.dtype = torch.float32
    numel: int = 9001
    bias: bool = True

    def __str__(self):
        return f"{self.scheme},{self.dtype}".replace(" ", "")

    def layer(self, device, in_features, out_features):
        memory = hw.Memory(numel=self.numel, dtype=self.dtype, device=device)
        return hw.nn.HashedLinear(memory, in_features, out_features, self.bias, scheme=self.scheme)


SETTINGS = [
    Setting(Tiles(64, 64), torch.bfloat16),
    Setting(Tiles()),
    Setting(Tiles(3, 5, align=2, signed=False), numel=16, bias=False),
    Setting(Tiles(7, 48, align=400), torch.float16),
    Setting(Tiles(40, 37), torch.float64, numel=3000),
    Setting(Robe(32), torch.bfloat16, bias=False),
    Setting(Robe(1), numel=77),
]
SIZES = st.sampled_from([70, 1, 16, 33, 64, 131])


def assert_layer_matches_oracle(layer, leading):
    weight = layer.memory.weight
    oracle = copy.deepcopy(layer).to("cpu", torch.float64)
    inputs = torch.randn(*leading, layer.in_features).to(weight).requires_grad_()
    grad = torch.randn(*leading, layer.out_features).to(weight)
    wide_inputs = inputs.detach().cpu().double().requires_grad_()
    with hw.backend("reference"):
        expected = torch.nn.functional.linear(wide_inputs, oracle.materialize(), oracle.bias)
    output = layer(inputs)
    assert output.dtype == weight.dtype
    # A 16-bit panel is rounded, and so is the product with it.
    assert_matches(output, expected, roundings=2)
    grads = torch.autograd.grad(output, [inputs, *layer.parameters()], grad)
    expected_grads = torch.autograd.grad(expected, [wide_inputs, *oracle.parameters()], grad.cpu().double())
    for found, wanted in zip(grads, expected_grads, strict=True):
        assert_matches(found, wanted, roundings=2)


@grid(
    device=BACKENDS,
    setting=SETTINGS,
    quick=[
        ("reference", SETTINGS[0]),
        ("numba", [SETTINGS[1], SETTINGS[2], SETTINGS[6]]),
        ("triton", [SETTINGS[0], *SETTINGS[3:6]]),
    ],
)
@settings(max_examples=6)
@given(in_features=SIZES, out_features=SIZES, leading=st.sampled_from([(3,), (), (0,), (2, 9), (300,)]))
def test_output_and_gradients(device, setting, in_features, out_features, leading):
    assert_layer_matches_oracle(setting.layer(device, in_features, out_features), leading)


@pytest.mark.parametrize("batch", [1, 16, 17, 64, 129, 10_000])
@pytest.mark.parametrize("setting", [SETTINGS[index] for index in (0, 1, 5)], ids=str)
def test_larger_layers_at_each_kind_of_batch(real_device, setting, batch):
    if real_device == "cpu":  # its 16-bit matmul may be very slow
        setting = setting._replace(dtype=torch.float32)
    assert_layer_matches_oracle(setting.layer(real_device, 1100, 200), (batch,))


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_materialize_and_its_gradient(device, setting):
    layer = setting.layer(device, 70, 45)
    oracle = copy.deepcopy(layer).to("cpu", torch.float64)
    with hw.backend("reference"):
        expected = oracle.materialize()
    grad = torch.randn(70, 45).to(setting.dtype).T
    layer.materialize().backward(grad.to(device))
    expected.backward(grad.double())
    assert_matches(layer.materialize(), expected)
    assert_matches(layer.memory.weight.grad, oracle.memory.weight.grad)


@pytest.mark.parametrize("setting", SETTINGS[:-1], ids=str)
def test_deterministic_triton_backward(monkeypatch, triton_device, deterministic, setting):
    monkeypatch.setattr("hashweave.backends.cuda.panels_ordered._TILES_SORTED_AT_ONCE", 40)
    sizes = (23, 31) if setting.numel < 100 else (131, 70)
    assert_layer_matches_oracle(setting.layer(triton_device, *sizes), (3,))


@pytest.mark.parametrize("scheme", [Tiles(), Tiles(3, 5, align=1), Robe(8)], ids=str)
def test_backward_repeats_bit_for_bit(real_device, deterministic, scheme):
    layer = Setting(scheme).layer(real_device, 700, 900)
    output = layer(torch.randn(9, 700, device=real_device))
    grad = torch.randn_like(output)
    first, *others = (
        torch.autograd.grad(output, layer.memory.weight, grad, retain_graph=True)[0] for _ in range(4)
    )
    assert first.any()
    assert all(torch.equal(other, first) for other in others)


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("setting", [SETTINGS[1], SETTINGS[3]], ids=str)
def test_a_layer_of_many_panels(request, monkeypatch, device, setting, in_order):
    if in_order:
        request.getfixturevalue("deterministic")
    monkeypatch.setattr(
        panels, "CPU_PANEL_BYTES" if device == "cpu" else "PANEL_BYTES", 2400 * setting.dtype.itemsize
    )
    monkeypatch.setattr(panels, "_NARROWEST", 48)
    monkeypatch.setattr(panels, "_SAMPLES_SUMMED_AT_ONCE", 200)
    assert_layer_matches_oracle(setting.layer(device, 100, 59), (300,))


@given(
    sizes=st.tuples(*[st.integers(1, 10**7)] * 2),
    tile=st.tuples(*[st.integers(1, 1024)] * 2),
    flipped=st.booleans(),
)
@settings(max_examples=100)
def test_panels_are_bounded_and_cover_whole_tiles(sizes, tile, flipped):
    matrix = panels.Matrix("robe", *sizes, *tile, 1, True, 1.0)
    cuts = panels._cuts(matrix, flipped, torch.empty(0, device="meta"))[:: -1 if flipped else 1]
    assert cuts[0][0].stop * cuts[1][0].stop * 4 <= panels.PANEL_BYTES
    for spans, size, step in zip(cuts, sizes, tile, strict=True):
        assert [span.start for span in spans] == [0, *[span.stop for span in spans[:-1]]]
        assert spans[-1].stop == size
        assert all(span.start % step == 0 and 0 < span.stop - span.start <= spans[0].stop for span in spans)


@pytest.mark.parametrize("batch", [3, 300])
def test_strided_and_misaligned_tensors(device, batch):
    layer = SETTINGS[1].layer(device, 32, 48)
    layer.memory.weight.data = torch.randn(9002, device=device)[1:]
    layer.bias.data = torch.randn(96, device=device)[::2]
    inputs = torch.randn(32, batch, device=device).T.requires_grad_()
    sources = [inputs, layer.memory.weight, layer.bias]
    with hw.backend("reference"):
        expected = layer(inputs)
    output = layer(inputs)
    assert_matches(output, expected)
    for grad in (
        torch.randn(48, device=device).expand(batch, 48),
        torch.randn(48, batch, device=device).T,
        torch.randn(batch * 48 + 1, device=device)[1:].view(batch, 48),
    ):
        pairs = (
            torch.autograd.grad(result, sources, grad, retain_graph=True) for result in (output, expected)
        )
        for found, wanted in zip(*pairs, strict=True):
            assert_matches(found, wanted, roundings=2)


@pytest.mark.parametrize("batch", [3, 300])
def test_memory_that_a_layer_does_not_read_cannot_spoil_it(device, batch):
    layer = Setting(Tiles(64, 64), numel=50_000).layer(device, 70, 20)
    is_read = torch.zeros(50_000, dtype=torch.bool, device=device)
    is_read[layer.addresses()] = True
    layer.memory.weight.data[~is_read] = torch.nan
    inputs = torch.randn(batch, 70, device=device, requires_grad=True)
    output = layer(inputs)
    output.backward(torch.full_like(output, torch.inf))
    assert output.isfinite().all()
    assert not layer.memory.weight.grad[~is_read].any()
    assert torch.autograd.grad(layer(inputs).sum(), inputs)[0].isfinite().all()


def test_sums_over_panels_are_wide(real_device):
    memory = hw.Memory(numel=1, dtype=torch.float16, device=real_device)
    torch.nn.init.ones_(memory.weight)
    layer = hw.nn.HashedLinear(memory, 2**17, 256, False, scheme=Tiles(1, 1, signed=False), scale=1)
    inputs = memory.weight.new_tensor([5, -5]).repeat_interleave(2**16).expand(17, -1)
    with torch.no_grad():
        assert not layer(inputs).any()


@pytest.mark.parametrize("kind", ["tiles", "chunked", "tiled"])
def test_reference_behind_the_operators(monkeypatch, kind):
    """Devices without kernels use the reference's own panels and backward, and not autograd's."""
    monkeypatch.setattr(hw.backends, "kernels_for", lambda _: hw.backends.reference)
    numbers = [2038074743, 11, 634329019, 1964857]
    original = hw.compat.rz_linear(torch.randn(300), numbers, 37, 20, chunk=16, tiled=kind == "tiled")
    layer = SETTINGS[1].layer("cpu", 37, 20) if kind == "tiles" else original
    assert_layer_matches_oracle(layer, (3,))
    assert_matches(layer.materialize().abs(), layer.memory.weight[layer.addresses()].abs() * layer.scale)
