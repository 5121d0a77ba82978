import importlib

import pytest
import torch

import hashweave as hw
from tests.support import ROOT


@pytest.fixture
def modules(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_the_docs_tables_come_from_the_results(modules):
    report = modules("report")
    pages = "".join(page.read_text() for page in report.PAGES)
    assert {row["device"] for row in report.read_results()} == {"cpu", "cuda"}
    assert sorted(report.TABLE.findall(pages)) == sorted(report.all_tables())
    assert report.page_with_tables(pages) == pages


def test_a_wrong_embedding_step_fails_its_check(modules, real_device):
    step = modules("embedding_step")
    workload = modules("workloads").Workload("tiny", (3, 50_000), batch=20, bag_length=(1, 3), dim=16)
    batches = step.Batches(workload, real_device)
    step.Fused(batches, 16, 100)

    class TooFar(step.Ordinary):
        def enrol(self):
            self.optimizer.param_groups[0]["lr"] *= 1.01

    with pytest.raises(modules("contenders").WrongResultError, match="the step"):
        TooFar(batches, 32, 100)


@pytest.mark.parametrize("kind", ["Hashweave", "HashweaveOnHashedIds", "Torch"])
def test_a_wrong_result_fails_its_check(modules, real_device, kind):
    contenders = modules("contenders")
    workload = modules("workloads").Workload("tiny", (3, 50_000), batch=20, bag_length=2, dim=16, chunk=4)
    contender = getattr(modules("hashed"), kind)(workload, [workload.draw_rows(0, real_device)])
    contender.check()
    contender.weight.register_hook(lambda grad: grad * 1.01)
    with pytest.raises(contenders.WrongResultError, match="the gradient"):
        contender.check()


def test_wrong_dense_layers_fail_their_checks(modules):
    dense, error = modules("dense"), modules("contenders").WrongResultError
    for contender, *_ in (
        dense.linear_contenders("cpu", torch.float32, 3, 64),
        dense.interaction_contenders("cpu", torch.float32, 3, 4),
    ):
        contender.check()
        contender.inputs[0][0].register_hook(lambda grad: grad * 1.01)
        with pytest.raises(error, match="a gradient"):
            contender.check()


def test_ids_follow_the_power_law(modules):
    workload = modules("workloads").Workload("tiny", (10,), batch=200_000, bag_length=1, dim=16, chunk=4)
    shares = workload.draw_rows(0, "cpu")[0].bincount().sort(descending=True).values / 200_000
    law = torch.arange(1, 11) ** -1.05
    torch.testing.assert_close(shares, law / law.sum(), rtol=0.05, atol=0)


def test_wrong_plain_layers_and_steps_fail_their_checks(modules, monkeypatch):
    plain, optimizers, error = modules("plain"), modules("optimizers"), modules("contenders").WrongResultError
    monkeypatch.setattr(plain, "KEYS", 50)
    monkeypatch.setattr(optimizers, "ELEMENTS", 2**10)
    workload, ids = modules("workloads").Workload("tiny", (50,), 20, 1, 5, 5), [torch.randint(50, (20,))]
    table = plain.Table(hw.nn, workload, torch.randn(50, 5), ids)
    for contender in (table, plain.SparseLinear(5, ids, torch.tensor([0, 7]))):
        contender.check()
        contender.layer.weight.register_hook(lambda grad: grad * 1.01)
        with pytest.raises(error, match="the gradient"):
            contender.check()
    _, (stepper, *_) = next(optimizers.steps("cpu"))
    stepper.check()
    stepper.change *= 1.01
    with pytest.raises(error, match="change"):
        stepper.check()
