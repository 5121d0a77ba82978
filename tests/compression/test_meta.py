"""Models that were built on the meta device."""

import sys

import pytest
import torch
from torch import nn

import hashweave as hw
from tests.compression.support import Mixed, some_ids
from tests.support import run_python


def test_it_gets_the_first_values_that_torch_would_give():
    with torch.device("meta"):
        model = Mixed()
        model.norm = nn.BatchNorm1d(4)
        report = hw.compress(model, "30kB")
    assert all(tensor.is_cpu for tensor in model.state_dict().values())
    assert {layer.fit_error for layer in report.replaced.values()} == {None}
    assert model(some_ids()).isfinite().all()
    assert model.norm.running_var.tolist() == model.norm.weight.tolist() == [1] * 4
    assert 0 < model.gate.bias.abs() < 32**-0.5
    real = Mixed()
    for ours, theirs in (
        (model.tags.weight, real.tags.weight),
        (model.mlp[1].weight, real.mlp[1].weight),
        (model.block.self_attn.in_proj_weight, real.block.self_attn.in_proj_weight),
    ):
        torch.testing.assert_close(ours.std(), theirs.std(), rtol=0.1, atol=0)


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9999, 32, device="meta")
        self.real = nn.Linear(4, 4)
        self.gain = nn.Parameter(torch.empty(3, device="meta"))


class SelfInitialising(Custom):
    def _init_weights(self, module):
        if isinstance(module, nn.Embedding | nn.Linear):
            module.weight.data.normal_(0, 0.01).mul_(0.5)
        if module is self:
            nn.init.ones_(self.gain)


def test_a_models_own_initialiser_counts_and_spares_real_values():
    model = SelfInitialising()
    real = model.real.weight.detach().clone()
    hw.compress(model, "30kB")
    assert model.table.scale == pytest.approx(0.005 / 0.02)
    assert model.gain.tolist() == [1, 1, 1]
    assert torch.equal(model.real.weight, real)


@pytest.mark.parametrize(
    ("initialise", "spread"),
    [
        (lambda weight: nn.init.trunc_normal_(weight, std=0.02), 0.02),
        (lambda weight: nn.init.trunc_normal_(weight, std=0.1, a=-0.1, b=0.1), 0.054),
        (lambda weight: weight.uniform_().div_(-50), 3**-0.5 / 50),
    ],
)
def test_other_initialisers(initialise, spread):
    model = nn.Sequential(nn.Embedding(999, 32, device="meta"))
    model._init_weights = lambda module: isinstance(module, nn.Sequential) or initialise(module.weight)
    assert hw.compress(model, "9kB").replaced["0"].scale == pytest.approx(spread / 0.02, rel=0.03)


def test_doubtful_values_are_warned_of():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(999, 32), nn.Embedding.from_pretrained(torch.eye(4)))
    model._init_weights = lambda module: (
        isinstance(module, nn.Embedding) and module.weight.copy_(module.weight / 9)
    )
    with pytest.warns(UserWarning) as caught:
        report = hw.compress(model, "9kB")
    assert [str(warning.message) for warning in caught] == list(report.notes[-2:])
    assert "of 0 show no scale" in report.notes[-2]
    assert "1: frozen" in report.notes[-1]


def test_torchrecs_tables_spread_as_they_would_on_a_real_device():
    torchrec = pytest.importorskip("torchrec")
    config = torchrec.EmbeddingBagConfig(10_000, 16, name="table", feature_names=["feature"])
    tables = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
    (layer,) = hw.compress(tables, "100kB").replaced.values()
    assert layer.scale == pytest.approx(0.01 / 3**0.5 / 0.02)
    assert tables.device.type == "cpu"


def test_values_that_nothing_sets_are_refused():
    model = Custom()
    model.mask = torch.ones(2, device="meta")
    model.register_buffer("steps", torch.arange(3, device="meta"))
    with pytest.raises(ValueError, match="mask, gain, steps: on the meta device"):
        hw.compress(model, "30kB")
    assert type(model.table) is nn.Embedding


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_100_gigabytes_of_tables_take_a_step_in_under_2():
    result = run_python("""
        import re, torch, hashweave as hw

        def peak():
            return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

        imported = peak()
        with torch.device("meta"):
            tables = torch.nn.ModuleList(torch.nn.EmbeddingBag(7_600_000, 128, mode="sum") for _ in range(26))
            model = torch.nn.ModuleList([tables, torch.nn.Linear(26 * 128, 512), torch.nn.Linear(512, 1)])
        report = hw.compress(model, "100MB")
        optimizer, start = hw.optim.AdamW(model.parameters()), report.memory.weight.detach().clone()
        pooled = torch.cat([table(torch.randint(7_600_000, (1024, 2))) for table in tables], 1)
        model[2](model[1](pooled).relu()).square().mean().backward()
        optimizer.step()
        assert (report.memory.weight - start).abs().max() > 5e-4
        print(report.bytes_before, report.bytes_after, imported, peak())
    """)
    assert result.returncode == 0, result.stderr
    before, after, imported, peak = map(int, result.stdout.split())
    assert before > 100e9
    assert after <= 100e6
    assert peak - imported < 1.5e9  # a CUDA build of torch takes much more to import than a CPU one
