"""The optimizers with schedulers, GradScaler, CUDA graphs and autograd."""

import pytest
import torch

from tests.optim.support import (
    ADAMW,
    KINDS,
    MOMENTUM,
    SGD,
    SPARSE_KINDS,
    assert_same_bits,
    everything,
    parameters_like,
    take_step,
)
from tests.support import assert_matches, capture, run_python, warm_up


@pytest.mark.parametrize("kind", [MOMENTUM, ADAMW], ids=str)
def test_a_scheduler_drives_rate_and_momentum(device, kind):
    start = torch.randn(8, 5)
    results = []
    for library in ({}, {"library": torch.optim}):
        held = parameters_like([start], device)
        optimizer = kind(held, **library)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        for step in range(6):
            take_step(optimizer, held, [start.roll(step)])
            scheduler.step()
        results.append(held[0])
    assert_matches(*results)


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "sparse"), [*((kind, False) for kind in KINDS), (SPARSE_KINDS[-1], True)], ids=str
)
def test_grad_scaler_unscales_and_skips(device, kind, sparse, unscale_first):
    start = torch.randn(8, 5)
    ids = torch.tensor([1, 4, 1], device=device)
    scaled = parameters_like([start], device)
    plain = parameters_like([start], device)
    optimizer = kind(scaled)
    oracle = kind(plain)
    scaler = torch.amp.GradScaler(device, init_scale=1024)

    def loss(held, factor):
        held[0].grad = None
        return torch.nn.functional.embedding(ids, held[0], sparse=sparse).square().sum() * factor

    for factor in (torch.inf, 1, torch.nan, 2):
        scaler.scale(loss(scaled, factor)).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if factor in (1, 2):
            loss(plain, factor).backward()
            oracle.step()
    assert scaler.get_scale() == 256
    assert_same_bits(everything(optimizer, scaled), everything(oracle, plain))


def test_a_closure_and_autograds_version_check(device):
    (weight,) = parameters_like([torch.ones(3)], device)
    stale = weight.square().sum()

    def closure():
        loss = weight.sum()
        loss.backward()
        return loss

    assert SGD([weight], lr=0.5).step(closure) == 3
    assert weight.tolist() == [0.5] * 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_compiled_training_step(real_device):
    (weight,) = parameters_like([torch.ones(3)], real_device)
    optimizer = SGD([weight], lr=0.25)

    @torch.compile(backend="eager")
    def train():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()

    train(), train()
    assert weight.tolist() == [0.5] * 3


def test_the_first_step_with_cold_caches_is_one_step(real_device, tmp_path):
    code = f"""
        import torch, hashweave as hw
        weight = torch.nn.Parameter(torch.zeros(3, device="{real_device}"))
        optimizer, weight.grad = hw.optim.SGD([weight], lr=1), torch.ones_like(weight)
        for _ in range(2):
            optimizer.step()
            print(weight[0].item())
    """
    result = run_python(code, NUMBA_CACHE_DIR=str(tmp_path), TRITON_CACHE_DIR=str(tmp_path))
    assert result.stdout.split() == ["-1.0", "-2.0"], result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_cuda_graph_replays_steps_and_nothing_waits(kind, dtype):
    starts = [torch.randn(rows, 5) for rows in (3, 3000, 77)]
    runs = []
    for graphed in (False, True):
        held = parameters_like(starts, "cuda", dtype)
        optimizer = kind(held, lr=torch.tensor(0.1, device="cuda"))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def train(held=held, optimizer=optimizer):
            optimizer.zero_grad()
            sum(parameter.sin().sum() for parameter in held).backward()
            optimizer.step()

        if graphed:
            graph, _ = capture(train)
        else:
            warm_up(train)
        for _ in range(3):
            scheduler.step()
            torch.cuda.set_sync_debug_mode("error")
            try:
                graph.replay() if graphed else train()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        runs.append(everything(optimizer, held))
    assert_same_bits(*runs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("warm", "cause"), [(False, "one step before capturing"), (True, "whatever the scheduler")]
)
def test_a_capture_that_would_replay_wrongly_is_refused(warm, cause):
    held = parameters_like([torch.ones(3)], "cuda")
    optimizer = ADAMW(held)
    held[0].grad = torch.ones(3, device="cuda")
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    if warm:
        optimizer.step()
    with pytest.raises(RuntimeError, match=cause), torch.cuda.graph(torch.cuda.CUDAGraph()):
        held[0].grad.mul_(2)
        optimizer.step()
