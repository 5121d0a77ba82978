"""The lazy step, on each backend, against a dense loop in float64 that visits every row at every step."""

import pytest
import torch

import hashweave as hw
from hashweave.optim.lazy import LazyAdam

LR = 0.05
L2 = 0.003
EMA_STEPS = 2


class DenseTwin:
    def __init__(self, weight, anchor):
        self.weight = weight.detach().cpu().double().clone()
        self.average = self.weight.clone()
        self.anchor = self.weight.clone() * anchor
        self.second = torch.zeros(len(weight), 1, dtype=torch.float64)
        self.idle = torch.zeros_like(self.second)
        self.count = 0

    def step(self, ids, grads, average_step):
        self.count += 1
        grad = torch.zeros_like(self.weight).index_add_(0, ids, grads.double())
        self.second = 0.999 * self.second + 0.001 * grad.square().mean(1, keepdim=True)
        self.idle += 1
        rate = LR / ((self.second / (1 - 0.999**self.count)).sqrt() + 1e-8)
        moved = self.anchor + (self.weight - self.anchor - rate * grad) / (1 + rate * L2 * self.idle)
        self.weight[ids] = moved[ids]
        self.idle[ids] = 0
        is_early = average_step <= 4 * EMA_STEPS
        kept = ((average_step - 1) / average_step) ** 4 if is_early else torch.e ** (-1 / EMA_STEPS)
        self.average = kept * self.average + (1 - kept) * self.weight


@pytest.mark.parametrize(
    ("rows", "width", "anchor", "dtype"),
    [(9, 5, False, torch.float64), (3000, 16, True, torch.float32), (1, 1, False, torch.float32)],
)
def test_steps_and_averages_match_the_dense_twin(device, rows, width, anchor, dtype):
    layer = hw.nn.Embedding(rows, width, sparse=True, dtype=dtype, device=device)
    optimizer = LazyAdam(layer.weight, LR, L2, EMA_STEPS)
    twin = DenseTwin(layer.weight, anchor)
    if anchor:
        optimizer.anchor_here()
    tolerance = 1e-10 if dtype == torch.float64 else 2e-5
    origin = 0
    for number, count in enumerate([3, 0, 7, 1, 2, 2, 0, 5, 1, 1, 4, 2, 3], 1):
        ids = torch.randint(min(rows, 12), (count,)) * max(1, rows // 12)
        grads = torch.randn(count, width, dtype=dtype)
        layer.weight.grad = None
        layer(ids.to(device)).backward(grads.to(device))
        optimizer.step()
        twin.step(ids, grads, number - origin)
        torch.testing.assert_close(layer.weight.detach().cpu().double(), twin.weight, rtol=0, atol=tolerance)
        if number in (3, 10, 13):
            optimizer.flush()
            torch.testing.assert_close(optimizer.average.cpu().double(), twin.average, rtol=0, atol=tolerance)
        if number == 10 and not anchor:  # a new stage keeps the moments, and averages anew
            saved = optimizer.state_dict()
            optimizer = LazyAdam(layer.weight, LR, L2, EMA_STEPS)
            optimizer.load_state_dict(saved, restart_average=True)
            twin.average = twin.weight.clone()
            origin = number


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("numel", "dim", "ids"), [(2**12, 16, 9999), (2**24, 128, 9999), (2**31 + 2**20, 16, 999)]
)
def test_a_gpu_steps_each_form_of_gradient_as_the_reference_does(numel, dim, ids):
    """Its scratch is the whole memory, a bitmap's rows or a hash set's."""
    batches = torch.randint(5000, (3, ids), device="cuda")
    results = []
    for backend in ("auto", "reference"):
        torch.manual_seed(0)
        layer = hw.nn.HashedEmbedding(hw.Memory(numel=numel, device="cuda"), dim, sparse=True)
        optimizer = LazyAdam(layer.memory.weight, LR, L2, EMA_STEPS)
        for batch in batches:
            layer.zero_grad()
            layer(batch).backward(torch.randn(ids, dim, device="cuda"))
            with hw.backend(backend):
                optimizer.step()
        optimizer.flush()
        addresses = layer.addresses(batches)
        results.append([layer.memory.weight.detach()[addresses], optimizer.average[addresses]])
        del layer, optimizer
    torch.testing.assert_close(*results, rtol=0, atol=2e-5)


def test_the_penalty_has_the_minimum_that_it_should_for_rows_that_are_seldom_read():
    """Each visit's loss is (w - 1)^2 / 2, and row r is read at every 2^r-th step."""
    layer = hw.nn.Embedding(4, 1, sparse=True)
    optimizer = LazyAdam(layer.weight, 0.05, 0.25, 50)
    for step in range(1, 801):
        layer.zero_grad()
        (
            (layer(torch.tensor([row for row in range(4) if step % 2**row == 0])) - 1).square().sum() / 2
        ).backward()
        optimizer.step()
    optimizer.flush()
    assert optimizer.average.flatten().tolist() == pytest.approx(
        [1 / (1 + 2**row / 4) for row in range(4)], abs=0.02
    )
