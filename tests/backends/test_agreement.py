"""Every backend against the float64 reference, over settings chosen to reach each branch."""

from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hashweave as hw
from tests.support import BACKENDS, Jagged, assert_matches, assert_matches_oracle, grid

PADDING = 3


class Setting(NamedTuple):
    dim: int
    chunk: int | None = None
    align: int | None = None
    mode: str = "sum"
    dtype: torch.dtype = torch.float32
    id_dtype: torch.dtype = torch.int64
    features: int = 3
    ragged: bool = True
    weighted: bool = False
    padded: bool = False
    signed: bool = True
    sparse: bool = False
    scale: float = 1.0

    def __str__(self):
        changed = [f"{k}={v}" for k, v in self._asdict().items() if v != self._field_defaults.get(k, "dim")]
        return ",".join(changed).replace("torch.", "")

    def layer(self, device):
        width = self.chunk if self.sparse else None
        memory = hw.Memory(numel=1200 if self.sparse else 1201, width=width, dtype=self.dtype, device=device)
        return hw.nn.HashedEmbeddingCollection(
            memory,
            {f"feature {index}": f"table {index % 2}" for index in range(self.features)},
            self.dim,
            scheme=hw.schemes.Robe(self.chunk, align=self.align, signed=self.signed),
            mode=self.mode,
            padding_idx=PADDING if self.padded else None,
            scale=self.scale,
            sparse=self.sparse,
        )


SETTINGS = [
    Setting(16),
    Setting(128, features=1, ragged=False),
    Setting(1, id_dtype=torch.int32, weighted=True, features=2),
    Setting(7, 3, mode="mean", padded=True, dtype=torch.float64, scale=0.1),
    Setting(13, 5, 2, weighted=True, padded=True, dtype=torch.float64, scale=-1.7),
    Setting(10, 4, 1, mode="max", padded=True, scale=-2.0),
    Setting(6, 4, 8, mode="mean", ragged=False, padded=True, signed=False, id_dtype=torch.int32),
    Setting(300, 200, 100, weighted=True, ragged=False, features=2),
    Setting(24, 8, mode="max", dtype=torch.bfloat16, ragged=False),
    Setting(33, dtype=torch.bfloat16, weighted=True),
    Setting(20, 4, dtype=torch.float16, mode="mean"),
    Setting(3, 1, dtype=torch.float16, weighted=True, signed=False),
    Setting(16, 4, sparse=True, padded=True, weighted=True),
    Setting(7, 5, sparse=True, mode="max", dtype=torch.float64, ragged=False),
    Setting(2, 8, sparse=True, mode="mean", dtype=torch.bfloat16),
]
DENSE_SETTINGS = [setting for setting in SETTINGS if not setting.sparse]


@st.composite
def inputs(draw, setting):
    batch = draw(st.sampled_from([3, 0, 1, 9]))
    longest = draw(st.sampled_from([4, 1, 0, 13]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    limits = torch.iinfo(setting.id_dtype)
    pool = torch.tensor(
        [PADDING, *draw(st.lists(st.integers(limits.min, limits.max), min_size=1, max_size=12))]
    )
    offsets = None
    shape = (batch, setting.features, longest)
    if setting.ragged:
        lengths = torch.randint(longest + 1, (batch * setting.features,), generator=generator)
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).to(setting.id_dtype)
        shape = (int(offsets[-1]) + draw(st.sampled_from([0, 2])),)  # ids past the last offset are in no bag
    ids = pool[torch.randint(len(pool), shape, generator=generator)].to(setting.id_dtype)
    weights = torch.randn(shape, generator=generator).to(setting.dtype) if setting.weighted else None
    return ids, offsets, weights


@grid(
    device=BACKENDS,
    setting=SETTINGS,
    quick=[
        ("reference", SETTINGS[-3:]),  # on dense gradients it is the oracle itself
        ("numba", SETTINGS[0::2]),
        ("triton", SETTINGS[1::2]),
        ("triton", SETTINGS[12]),
    ],
)
@given(data=st.data())
def test_output_and_gradients(device, setting, data):
    assert_matches_oracle(setting.layer(device), *data.draw(inputs(setting)))


@pytest.mark.parametrize("setting", DENSE_SETTINGS, ids=str)
@settings(max_examples=10 if torch.cuda.is_available() else 3)  # the interpreter is slow
@given(data=st.data())
def test_deterministic_triton_backward(triton_device, deterministic, setting, data):
    assert_matches_oracle(setting.layer(triton_device), *data.draw(inputs(setting)))


@pytest.mark.parametrize("setting", DENSE_SETTINGS, ids=str)
@given(data=st.data())
def test_reference_behind_the_operators(monkeypatch, setting, data):
    """Devices without kernels use the reference's own backward, and not autograd's."""
    monkeypatch.setattr(hw.backends, "kernels_for", lambda _: hw.backends.reference)
    assert_matches_oracle(setting.layer("cpu"), *data.draw(inputs(setting)))


def skewed_inputs(setting, batch):
    lengths = torch.randint(4, (batch * setting.features,))
    lengths[5] = 2000
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).to(setting.id_dtype)
    ids = (torch.rand(int(offsets[-1])) ** -2).clamp(max=1e9).to(setting.id_dtype)
    return ids, offsets, torch.randn(len(ids)).to(setting.dtype) if setting.weighted else None


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("setting", [SETTINGS[index] for index in (3, 4, 8, 13)], ids=str)
def test_many_skewed_bags_on_many_threads(request, real_device, setting, in_order):
    if in_order:
        request.getfixturevalue("deterministic")
    assert_matches_oracle(setting.layer(real_device), *skewed_inputs(setting, batch=3001))


def long_among_short(bags):
    """Two of the bags hold whole blocks of ids, in different tables."""
    lengths = torch.randint(3, (bags,))
    lengths[1] = 600
    lengths[bags // 2] = 500
    return torch.randint(50, (int(lengths.sum()),)), torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


@pytest.mark.parametrize("index", [0, 4, 10], ids=lambda index: str(SETTINGS[index]))
def test_long_bags_among_short_ones(triton_device, index):
    ids, offsets = long_among_short(60)
    weights = torch.randn(len(ids), dtype=torch.float64) if SETTINGS[index].weighted else None
    assert_matches_oracle(SETTINGS[index].layer(triton_device), ids, offsets, weights)


def test_long_bags_of_keys_in_another_order(triton_device):
    ids, offsets = long_among_short(80)
    bags = [bag.tolist() for bag in ids.split(offsets.diff().tolist())]
    layer = Setting(8).layer(triton_device)
    keys = ("feature 1", "unused", "feature 0", "feature 2")
    jagged = Jagged({key: bags[20 * at : 20 * at + 20] for at, key in enumerate(keys)}, triton_device)
    output = layer(jagged)
    with hw.backend("reference"):
        assert_matches(output, layer.double()(jagged))


@pytest.mark.parametrize("sparse", [False, True])
def test_long_stretches_hand_over_to_short_ones(monkeypatch, triton_device, deterministic, sparse):
    monkeypatch.setattr("hashweave.backends.cuda.ordered._FILLS_THE_GPU", 100)
    layer = Setting(8, 4, features=1, sparse=sparse).layer(triton_device)
    assert_matches_oracle(layer, torch.randint(5, (450, 1, 1)), None, None)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_reference_pools_as_torch_does(mode):
    layer = hw.nn.HashedEmbeddingBag(
        hw.Memory(numel=999, dtype=torch.float64), 10, mode=mode, padding_idx=2, scale=3
    )
    ids = torch.randint(20, (50,))
    offsets = torch.tensor([0, 0, 7, 8, 8, 30])
    grad = torch.randn(6, 10).double()
    weights = torch.randn(50).double() if mode == "sum" else None
    with hw.backend("reference"):
        output = layer(ids, offsets, weights)
        expected = torch.nn.functional.embedding_bag(
            ids, layer.materialize(20), offsets, mode=mode, per_sample_weights=weights, padding_idx=2
        )
    assert_matches(output, expected)
    assert_matches(
        *(torch.autograd.grad(result, layer.memory.weight, grad)[0] for result in (output, expected))
    )


def test_backward_repeats_bit_for_bit(real_device, deterministic):
    setting = Setting(16, 4, 2)
    layer = setting.layer(real_device)
    ids, offsets, _ = skewed_inputs(setting, batch=20_000)
    output = layer(ids.to(real_device), offsets.to(real_device))
    grad = torch.randn_like(output)
    first, *others = (
        torch.autograd.grad(output, layer.memory.weight, grad, retain_graph=True)[0] for _ in range(5)
    )
    assert all(torch.equal(other, first) for other in others)
