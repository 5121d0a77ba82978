"""What an ordinary training loop does with the `.grad` of `sparse=True`, beside a dense twin."""

import copy
import io
import math

import pytest
import torch

import hashweave as hw
from tests.optim.support import MOMENTUM, SGD, Kind
from tests.support import BACKENDS, assert_matches, capture, grid

ROWWISE = Kind("RowwiseAdagrad", {"initial_accumulator_value": 0.1})
LAYERS = {
    "flat": lambda sparse: hw.nn.HashedEmbeddingBag(hw.Memory(numel=103), 16, sparse=sparse),
    "with a width": lambda sparse: hw.nn.HashedEmbeddingBag(hw.Memory(numel=104, width=2), 16, sparse=sparse),
    "plain": lambda sparse: hw.nn.EmbeddingBag(40, 16, sparse=sparse),
}


@pytest.fixture(params=LAYERS)
def form(request):
    return request.param


@pytest.fixture
def twins(form, device):
    """A sparse layer and a dense one with the same weights."""
    layers = [LAYERS[form](sparse).to(device) for sparse in (True, False)]
    layers[1].load_state_dict(layers[0].state_dict())
    return layers


def weight_of(layer):
    return next(layer.parameters())


def loss_of(layer, seed=0):
    ids = torch.randint(9, (3, 2), generator=torch.Generator().manual_seed(seed))
    return (layer(ids.to(weight_of(layer).device)) + 1).square().sum()


def assert_alike(twins):
    assert_matches(weight_of(twins[0]), weight_of(twins[1]), roundings=4)


@grid(
    device=BACKENDS,
    form=LAYERS,
    kind=[SGD, ROWWISE],
    set_to_none=[True, False],
    quick=[
        ("reference", list(LAYERS), [SGD, ROWWISE], [True, False]),
        ("numba", "flat", ROWWISE, False),
        ("numba", "with a width", SGD, True),
        ("numba", "plain", ROWWISE, True),
        ("triton", "flat", SGD, True),
        ("triton", "plain", ROWWISE, False),
    ],
)
def test_accumulation_clipping_and_a_scaler(twins, kind, set_to_none):
    norms = []
    for layer in twins:
        optimizer = kind(layer.parameters())
        scaler = torch.amp.GradScaler(weight_of(layer).device.type, init_scale=512)
        for step, factor in enumerate([1, math.inf, 1]):
            optimizer.zero_grad(set_to_none)
            for part in range(2):
                scaler.scale(loss_of(layer, 2 * step + part) * factor).backward()
            if step == 2:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_value_(layer.parameters(), 2.5)
                norms.append(torch.nn.utils.clip_grad_norm_(layer.parameters(), 1))
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 256
    assert norms[0] > 1
    assert_matches(*norms)
    assert_alike(twins)


def test_the_ids_may_be_refilled_before_the_step(twins):
    for layer in twins:
        ids = torch.tensor([[1, 2]], device=weight_of(layer).device)
        grad = torch.ones(1, 16, device=ids.device)
        for _ in range(2):
            layer(ids).backward(grad)
            ids += 3
            grad *= 2
        SGD(layer.parameters()).step()
    assert_alike(twins)


def halve_through_data(weight):
    weight.grad.data = weight.grad.data / 2


def add_a_sparse_one(weight):
    other = torch.zeros_like(weight)
    other[2:30] = 0.5
    weight.grad.add_(other.to_sparse(1))


CHANGES = {
    "div": lambda weight: weight.grad.div_(2),
    "mul data": lambda weight: weight.grad.data.mul_(2),
    "foreach": lambda weight: torch._foreach_mul_([weight.grad], 3),
    "add dense": lambda weight: weight.square().sum().backward(),
    "set data": halve_through_data,
    "add sparse": add_a_sparse_one,
}


@grid(
    device=BACKENDS,
    form=LAYERS,
    change=CHANGES,
    quick=[
        ("reference", list(LAYERS), list(CHANGES)),
        ("numba", "flat", list(CHANGES)),
        ("numba", "plain", "add sparse"),
        ("triton", "with a width", ["div", "add dense"]),
        ("triton", "flat", "set data"),
        ("triton", "plain", "add sparse"),
    ],
)
def test_a_change_to_the_gradient_reaches_the_step(twins, change):
    for layer in twins:
        loss_of(layer).backward()
        CHANGES[change](weight_of(layer))
        loss_of(layer, 1).backward()
        optimizer = ROWWISE(layer.parameters())
        optimizer.step()
        optimizer.step()  # a step leaves the gradient as it was
    assert_alike(twins)


def test_it_is_a_coo_tensor_to_other_code(twins):
    for layer in twins:
        loss_of(layer).backward()
    grad, expected = (weight_of(layer).grad for layer in twins)
    assert grad.is_sparse
    assert grad.layout == torch.sparse_coo
    assert repr(grad).startswith("tensor(indices=")
    file = io.BytesIO()
    torch.save(grad, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for each in (grad, grad.coalesce(), grad.clone(), copy.deepcopy(grad), loaded):
        assert_matches(each, expected)
    for layer in twins:
        layer.double()
        assert weight_of(layer).grad.dtype == torch.float64
        torch.optim.Adagrad(layer.parameters(), initial_accumulator_value=1).step()
        SGD(layer.parameters()).step()
    assert_matches(weight_of(twins[0]).float(), weight_of(twins[1]))


def test_hooks_see_the_gradient_and_may_replace_it(twins):
    for layer in twins:
        weight_of(layer).register_hook(lambda grad: 2 * grad)
        loss_of(layer).backward()
        ROWWISE(layer.parameters()).step()
    assert_alike(twins)


def test_a_batch_of_padding_alone_moves_nothing(device):
    memory = hw.Memory("1kB", device=device)
    layer = hw.nn.HashedEmbedding(memory, 8, padding_idx=7, sparse=True)
    start = memory.weight.detach().clone()
    layer(torch.tensor([7, 7], device=device)).sum().backward()
    assert not memory.weight.grad.to_dense().any()
    assert torch.nn.utils.clip_grad_norm_(layer.parameters(), 1, math.inf) == 0
    MOMENTUM(layer.parameters()).step()
    assert torch.equal(memory.weight, start)


def tables_of_row_0(kind, device):
    """A layer with padding, and an id that reads the first row of its weight."""
    if kind == "plain":
        return hw.nn.Embedding(9, 8, padding_idx=7, sparse=True, device=device), 0
    layer = hw.nn.HashedEmbedding(hw.Memory(numel=32, width=4, device=device), 8, padding_idx=7, sparse=True)
    firsts = layer.addresses(torch.arange(10, 99, device=device))[:, 0]
    return layer, 10 + int(firsts.argmin())


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("optimizer", [MOMENTUM, torch.optim.SparseAdam])
@pytest.mark.parametrize("kind", ["plain", "hashed"])
def test_momentum_moves_no_row_for_a_batch_of_padding(device, kind, optimizer, hooked):
    layer, first = tables_of_row_0(kind, device)
    if hooked:
        weight_of(layer).register_hook(lambda grad: grad)
    optimizer = optimizer(list(layer.parameters()))
    for ids in ([first, first], [7, 7]):
        before = weight_of(layer).detach().clone()
        optimizer.zero_grad()
        layer(torch.tensor(ids, device=device)).sum().backward()
        assert len(weight_of(layer).grad._values()) == weight_of(layer).grad._indices().shape[1]
        optimizer.step()
        assert torch.equal(weight_of(layer)[0], before[0]) == (ids[0] == 7)


@pytest.mark.gpu
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("kind", ["plain", "hashed"])
def test_a_replayed_batch_of_padding_moves_no_row(kind, hooked):
    layer, first = tables_of_row_0(kind, "cuda")
    if hooked:
        weight_of(layer).register_hook(lambda grad: grad)
    optimizer = MOMENTUM(layer.parameters())
    ids = torch.tensor([first, 7], device="cuda")

    def step():
        optimizer.zero_grad()
        layer(ids).sum().backward()
        optimizer.step()

    graph, _ = capture(step)
    for moves in (True, False):
        before = weight_of(layer).detach().clone()
        graph.replay()
        assert torch.equal(weight_of(layer), before) != moves
        ids.fill_(7)


def test_code_that_bypasses_the_dispatcher_finds_a_real_coo_tensor(real_device):
    layer = LAYERS["plain"](True).to(real_device)
    loss_of(layer).backward()
    with torch.no_grad():
        compiled = torch.compile(lambda: loss_of(layer) + layer.weight.sum(), backend="aot_eager")
        assert_matches(compiled(), loss_of(layer) + layer.weight.sum())
    other = torch.zeros_like(layer.weight).to_sparse(1)
    other.data = layer.weight.grad
    assert other.to_dense().any()
    assert torch.equal(other.to_dense(), layer.weight.grad.to_dense())
    with pytest.raises(NotImplementedError):
        layer.weight.grad.untyped_storage()


def test_hooks_and_the_profiler_still_hear_of_a_step():
    layer = LAYERS["flat"](True)
    optimizer = SGD(layer.parameters())
    heard = []
    with optimizer.register_step_post_hook(lambda *_: heard.append("after")):
        assert optimizer.step(lambda: 7) == 7
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert heard == ["after"]
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.events()]
