"""Steps that follow the touched rows, fused and from `sparse=True`, against an oracle built by hand."""

import contextlib
from typing import NamedTuple

import pytest
import torch

import hashweave as hw
from tests.optim.support import ADAGRAD, ADAMW, MOMENTUM, ROWWISE, SGD, assert_same_bits, everything
from tests.support import BACKENDS, PeakBytes, assert_matches, capture, grid, is_interpreted


class Case(NamedTuple):
    """On a GPU, the memory's size and the count of ids choose the scratch's layout."""

    numel: int
    ids: int
    dim: int
    chunk: int | None = None
    align: int | None = None
    mode: str = "sum"

    def __str__(self):
        return "-".join(map(str, self))

    def layer(self, device, dtype=torch.float32):
        memory = hw.Memory(numel=self.numel, dtype=dtype, device=device)
        scheme = hw.schemes.Robe(self.chunk, align=self.align)
        return hw.nn.HashedEmbeddingBag(memory, self.dim, scheme=scheme, mode=self.mode, sparse=True)

    def draw(self, device):
        pool = torch.randint(-(2**63), 2**63 - 1, (self.ids // 2,))
        return pool[torch.randint(len(pool), (self.ids // 4, 4))].to(device)


LARGE = 2**23 + 515
IN_PLACE = Case(203, 24, 16)
BY_BITMAP = Case(LARGE, 48, 512, 256)
BY_HASH_SET = Case(LARGE, 24, 7, 3, mode="mean")
LAYOUTS = [IN_PLACE, BY_BITMAP, BY_HASH_SET]
# Chunks that overlap, so that a row is narrower than a chunk.
OVERLAPPING = [Case(203, 24, 10, 4, 1, "max"), Case(LARGE, 48, 400, 256, 128), Case(LARGE, 24, 10, 6, 4)]


def train(layer, optimizer, batches, fused):
    """Each batch is a list of (ids, the output's gradient), one for each call of the layer."""
    with contextlib.ExitStack() as stack:
        if fused:
            stack.callback(optimizer.step_in_backward(layer).remove)
        for calls in batches:
            optimizer.zero_grad()
            torch.autograd.backward([layer(ids) for ids, _ in calls], [grad for _, grad in calls])
            optimizer.step()


def oracle_weights(layer, kind, batches):
    """Trains, in float64 on the reference, a plain table of just the rows that the batches read."""
    width = torch.gcd(torch.tensor(layer.scheme.chunk), torch.tensor(layer.scheme.align)).item()
    weights = layer.memory.weight.detach().cpu().double()
    scheme = layer.scheme
    read = [
        torch.cat([layer.addresses(ids).flatten().cpu() for ids, _ in calls]) // width for calls in batches
    ]
    rows = torch.cat(read).unique()
    as_rows = weights[: len(weights) // width * width].view(-1, width)
    table = torch.nn.Parameter(as_rows[rows])
    optimizer = kind([table])
    with hw.backend("reference"):
        for calls, touched in zip(batches, read, strict=True):
            leaf = weights.clone().requires_grad_()
            for ids, grad in calls:
                output = hw.functional.embedding_bag(
                    ids.cpu(), leaf, layer.embedding_dim, scheme=scheme, mode=layer.mode
                )
                output.backward(grad.cpu().double())
            touched = touched.unique()
            values = leaf.grad[: as_rows.numel()].view(-1, width)[touched]
            indices = torch.searchsorted(rows, touched)[None]
            table.grad = torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=True)
            optimizer.step()
            as_rows[rows] = table.detach()
    return weights, (rows[:, None] * width + torch.arange(width)).flatten()


def calls_of(case, device, count):
    ids = [case.draw(device) for _ in range(count)]
    ids[-1][0] = ids[0][0]
    return [(each, torch.randn(len(each), case.dim, device=device)) for each in ids]


def assert_trains_as_the_oracle(layer, kind, batches, fused):
    start = layer.memory.weight.detach().cpu().clone()
    expected, read = oracle_weights(layer, kind, batches)
    train(layer, kind(layer.parameters()), batches, fused)
    actual = layer.memory.weight.detach().cpu()
    assert_matches(actual[read], expected[read], roundings=8)
    start[read] = actual[read]
    assert torch.equal(actual, start)


@grid(
    device=BACKENDS,
    case=LAYOUTS + OVERLAPPING,
    kind=[MOMENTUM, ADAGRAD, ROWWISE, ADAMW],
    fused=[True, False],
    quick=[
        ("reference", [IN_PLACE, OVERLAPPING[0]], [MOMENTUM, ADAGRAD, ROWWISE, ADAMW], [True, False]),
        ("numba", IN_PLACE, [MOMENTUM, ADAGRAD, ROWWISE, ADAMW], [True, False]),
        ("numba", [BY_BITMAP, OVERLAPPING[2]], ADAGRAD, True),
        ("numba", [BY_HASH_SET, *OVERLAPPING[:2]], ROWWISE, False),
        ("triton", IN_PLACE, [MOMENTUM, ADAMW], True),
        ("triton", IN_PLACE, ADAGRAD, False),
        ("triton", [BY_BITMAP, OVERLAPPING[0], OVERLAPPING[2]], ROWWISE, True),
        ("triton", [BY_HASH_SET, OVERLAPPING[1]], ROWWISE, False),
    ],
)
def test_repeats_a_second_call_and_an_empty_batch(device, case, kind, fused):
    if is_interpreted(device) and kind is not ROWWISE and case is not IN_PLACE:
        pytest.skip("the interpreter is slow")
    empty = [(torch.zeros(0, 4, dtype=torch.int64, device=device), torch.zeros(0, case.dim, device=device))]
    batches = [calls_of(case, device, 2), empty, calls_of(case, device, 1)]
    batches[2][0][1][1] = 0  # a row that is read takes a step, even if its gradient is 0
    batches[2][0][0][2] = batches[0][0][0][1]
    assert_trains_as_the_oracle(case.layer(device), kind, batches, fused)


@pytest.mark.gpu
@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize(
    "case",
    [Case(2**16, 2**17, 32), Case(2**25, 2**17, 128), Case(2**26 + 3, 2**16, 12), Case(2**26, 2**13, 8, 1)],
    ids=str,
)
def test_batches_that_fill_a_gpu(case, in_order, request):
    if in_order:
        request.getfixturevalue("deterministic")
    batches = [calls_of(case, "cuda", 2), calls_of(case, "cuda", 1)]
    assert_trains_as_the_oracle(case.layer("cuda"), MOMENTUM, batches, fused=True)


@pytest.mark.parametrize("case", LAYOUTS, ids=str)
def test_a_nan_and_an_exception_leave_nothing_for_the_next_step(real_device, case):
    layer = case.layer(real_device)
    start = layer.memory.weight.detach().clone()
    ((ids, grad),) = calls_of(case, real_device, 1)
    expected, _ = oracle_weights(layer, SGD, [[(ids, grad)]])
    SGD(layer.parameters()).step_in_backward(layer)
    layer(ids).backward(grad * torch.nan)
    assert layer.memory.weight.isnan().any()
    layer.memory.weight.data.copy_(start)
    failing = grad.clone().requires_grad_() * 1
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (layer(ids) * failing).sum().backward()
    layer(ids).backward(grad)
    assert_matches(layer.memory.weight, expected)


@pytest.mark.parametrize("kind", [ROWWISE, ADAMW], ids=str)
@pytest.mark.parametrize("case", [IN_PLACE, BY_HASH_SET], ids=str)
def test_deterministic_mode_repeats_its_bits_also_in_bfloat16(real_device, deterministic, case, kind):
    case = case._replace(ids=4096)
    calls = [(ids % 50, grad.bfloat16()) for ids, grad in calls_of(case, real_device, 2)]
    results = []
    for dtype in (torch.float32, torch.float32, torch.bfloat16):
        torch.manual_seed(1)
        layer = case.layer(real_device)
        optimizer = kind(layer.parameters())
        if dtype == torch.bfloat16:
            optimizer.to_bfloat16(layer)
        train(layer, optimizer, [[(ids, grad.to(dtype)) for ids, grad in calls]] * 2, fused=True)
        results.append(everything(optimizer, [layer.memory.weight]))
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


@pytest.mark.parametrize("fused", [True, False])
def test_layers_of_several_dims_share_a_memory_with_no_settings(device, fused):
    memory = hw.Memory(numel=1003, device=device)
    scheme = hw.schemes.Robe()  # a table's bias would nearly cancel here, and Adagrad magnify the rounding
    layers = torch.nn.ModuleList(
        hw.nn.HashedEmbedding(memory, dim, scheme=scheme, sparse=True) for dim in (64, 16)
    )
    optimizer = hw.optim.RowwiseAdagrad(layers.parameters(), lr=1)
    start = memory.weight.detach().clone()
    ids = torch.tensor([5, 9, 5], device=device)
    (gradient,) = torch.autograd.grad(sum(layer(ids).sin().sum() for layer in layers), memory.weight)
    if fused:
        optimizer.step_in_backward(layers)
    sum(layer(ids).sin().sum() for layer in layers).backward()
    optimizer.step()
    rows = gradient.to_dense()[:1000].view(250, 4)
    change = rows / (rows.square().mean(1, keepdim=True).sqrt() + 1e-10)
    assert_matches(memory.weight[:1000], start[:1000] - change.flatten(), roundings=4)
    assert optimizer.state[memory.weight]["sum"].shape == (251,)


def test_a_dense_gradient_steps_a_flat_memory_by_rows_to_its_last_element(device):
    memory = hw.Memory(numel=11, device=device)
    layer = hw.nn.HashedEmbedding(memory, 16)
    optimizer = hw.optim.RowwiseAdagrad(layer.parameters(), lr=1)
    start = memory.weight.detach().clone()
    grad = torch.randn(11, device=device)
    memory.weight.grad = grad
    optimizer.step()
    change = torch.cat([row / row.square().mean().sqrt() for row in grad.split(4)])
    assert_matches(memory.weight, start - change)
    assert optimizer.state[memory.weight]["step"] == 1
    hw.nn.HashedEmbedding(memory, 16, scheme=hw.schemes.Robe(2))
    with pytest.raises(ValueError, match="was a layer added"):
        optimizer.step()


@pytest.mark.parametrize("fused", [True, False])
def test_a_step_needs_memory_for_its_batch_alone(real_device, fused):
    layer = Case(2**25, 256, 16).layer(real_device)
    optimizer = ROWWISE(layer.parameters())
    batches = [calls_of(Case(2**25, 256, 16), real_device, 1)]
    train(layer, optimizer, batches, fused)
    with PeakBytes(real_device) as peak:
        train(layer, optimizer, batches, fused)
    assert peak.bytes < layer.memory.weight.nbytes / 100


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("case", LAYOUTS, ids=str)
def test_a_step_never_waits_and_can_be_captured(case, fused):
    layer = case.layer("cuda")
    batches = [calls_of(case, "cuda", 1) for _ in range(3)]
    expected, _ = oracle_weights(layer, ADAMW, batches)
    optimizer = ADAMW(layer.parameters())
    static = [tuple(tensor.clone() for tensor in batches[0][0])]
    graph, _ = capture(lambda: train(layer, optimizer, [static], fused))
    for calls in batches[1:]:
        torch._foreach_copy_(static[0], calls[0])
        graph.replay()
    assert_matches(layer.memory.weight, expected, roundings=8)
