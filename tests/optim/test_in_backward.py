import copy
import io
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hashweave as hw
from tests.optim.support import (
    ADAGRAD,
    ADAMW,
    LAMB,
    MOMENTUM,
    ROWWISE,
    SGD,
    Kind,
    assert_same_bits,
    everything,
)
from tests.support import BACKENDS, assert_matches, capture, grid, warm_up

PLAIN_ADAGRAD = Kind("Adagrad", {"initial_accumulator_value": 0.1})
IDS = torch.tensor([[1, 4, 1], [0, 4, 2]])


class SharedMemory(torch.nn.Module):
    def __init__(self, sparse):
        super().__init__()
        memory = hw.Memory(numel=40 if sparse else 43, width=5 if sparse else None)
        scheme = hw.schemes.Robe(5)
        self.bag = hw.nn.HashedEmbeddingBag(memory, 8, scheme=scheme, sparse=sparse)
        self.single = hw.nn.HashedEmbedding(memory, 8, scheme=scheme, sparse=sparse)

    def forward(self, ids, values):
        return self.bag(ids, None, values) * self.single(ids[:, 0]) + self.single(ids[:, 1])


class Table(hw.nn.EmbeddingBag):
    def __init__(self, sparse):
        super().__init__(6, 5, mode="sum", padding_idx=2, scale_grad_by_freq=True, sparse=sparse)

    def forward(self, ids, values):
        return super().forward(ids, None, values)


class Linear(hw.nn.IndexLinear):
    def __init__(self, sparse):
        super().__init__(6, 5, normalize=True, sparse=sparse)

    def forward(self, ids, values):
        return super().forward(ids.flatten(), values.flatten(), torch.tensor([0, 3], device=ids.device))


FOR_DENSE = [SGD, PLAIN_ADAGRAD]
FOR_SPARSE = [MOMENTUM, ADAGRAD, ROWWISE, ADAMW]


@grid(
    device=BACKENDS,
    model=[SharedMemory, Table, Linear],
    kind=FOR_DENSE + FOR_SPARSE,
    quick=[
        ("reference", [SharedMemory, Table, Linear], FOR_DENSE + FOR_SPARSE),
        ("numba", SharedMemory, [SGD, ROWWISE]),
        ("numba", Table, [PLAIN_ADAGRAD, ADAMW]),
        ("numba", Linear, [MOMENTUM, ADAGRAD]),
        ("triton", SharedMemory, [PLAIN_ADAGRAD, ADAMW]),
        ("triton", Table, [MOMENTUM, ADAGRAD]),
        ("triton", Linear, [SGD, ROWWISE]),
    ],
)
def test_it_equals_an_ordinary_step(device, model, kind):
    sparse = kind in FOR_SPARSE
    plain = model(sparse).to(device)
    fused = copy.deepcopy(plain)
    optimizers = kind(plain.parameters()), kind(fused.parameters())
    optimizers[1].step_in_backward(fused)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
    for step in range(2):
        values = [
            torch.linspace(-1, 2 + step, 6, device=device).view(2, 3).requires_grad_() for _ in range(2)
        ]
        for layer, optimizer, scheduler, layer_values in zip(
            (plain, fused), optimizers, schedulers, values, strict=True
        ):
            optimizer.zero_grad()
            (layer(IDS.to(device), layer_values) + 1).square().sum().backward()
            assert all((parameter.grad is None) == (layer is fused) for parameter in layer.parameters())
            optimizer.step()
            scheduler.step()
        assert_matches(values[1].grad, values[0].grad)
    expected, actual = (
        everything(optimizer, optimizer.param_groups[0]["params"]) for optimizer in optimizers
    )
    torch.testing.assert_close(actual, expected, rtol=2e-6, atol=1e-7)


def test_a_bfloat16_table_steps_as_a_float32_one(device):
    layers = [
        hw.nn.Embedding.from_pretrained(torch.linspace(1, 2, 30, device=device).view(6, 5), freeze=False)
        for _ in range(2)
    ]
    optimizers = [PLAIN_ADAGRAD(layer.parameters(), lr=1e-4) for layer in layers]
    optimizers[1].to_bfloat16(layers[1])
    grad = torch.randn(2, 3, 5, device=device).bfloat16()
    for layer, optimizer in zip(layers, optimizers, strict=True):
        optimizer.step_in_backward(layer)
        for _ in range(3):
            layer(IDS.to(device)).backward(grad.to(layer.weight.dtype))
    assert_same_bits(
        *(everything(optimizer, [layer.weight]) for layer, optimizer in zip(layers, optimizers, strict=True))
    )


@pytest.fixture
def enrolled(real_device):
    layer = hw.nn.Embedding.from_pretrained(torch.zeros(6, 5, device=real_device), freeze=False)
    optimizer = SGD(layer.parameters(), lr=1)
    return layer, optimizer, optimizer.step_in_backward(layer), IDS.to(real_device)


def counts(layer):
    return (-layer.weight[:, 0]).tolist()


def test_a_backward_for_something_else_takes_no_step(enrolled):
    layer, _, _, ids = enrolled
    other = torch.ones(5, device=ids.device, requires_grad=True)
    (gradient,) = torch.autograd.grad(layer(ids).sum(), layer.weight)
    assert gradient[:, 0].tolist() == [1, 2, 1, 0, 2, 0]
    (layer(ids) * other).sum().backward(inputs=[other])
    assert not layer.weight.any()


def test_remove_and_copies_go_back_to_gradients(enrolled):
    layer, _, handle, ids = enrolled
    twins = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    file = io.BytesIO()
    torch.save(dict(layer.named_parameters()), file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).keys() == {"weight"}
    early = layer(ids).sum()
    handle.remove()
    early.backward()
    for twin in (layer, *twins):
        twin(ids).sum().backward()
        assert twin.weight.grad.any()
        assert not twin.weight.any()


def test_checkpointing_and_compiling(enrolled):
    layer, _, _, ids = enrolled
    checkpoint(lambda: layer(ids).sin().sum(), use_reentrant=False).backward()
    assert counts(layer) == [1, 2, 1, 0, 2, 0]
    torch.compile(layer, backend="aot_eager")(ids).sum().backward()
    assert counts(layer) == [2, 4, 2, 0, 4, 0]


def test_a_failed_backward_leaves_nothing_for_the_next(enrolled):
    layer, _, _, ids = enrolled
    early = torch.ones(5, device=ids.device, requires_grad=True) * 1
    early.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (layer(ids) + early).sum().backward()
    layer(ids).sum().backward()
    assert counts(layer) == [1, 2, 1, 0, 2, 0]


def under_float16(layer, ids):
    with torch.autocast(ids.device.type, torch.float16):
        output = layer(ids)
    output.sum().backward()


def reentrant(layer, ids):
    other = torch.ones(5, device=ids.device, requires_grad=True)
    checkpoint(lambda other: (layer(ids) * other).sum(), other, use_reentrant=True).backward()


def hooked(layer, ids):
    layer.weight.register_hook(lambda grad: grad)
    layer(ids).sum().backward()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (
            lambda layer, ids: (layer(ids).sum() + layer.weight.sum()).backward(),
            "also has an ordinary gradient",
        ),
        (lambda layer, ids: layer(ids).sum().backward(create_graph=True), "create_graph"),
        (lambda layer, ids: SGD(layer.parameters()).step(), "another optimizer"),
        (under_float16, "GradScaler"),
        (reentrant, "use_reentrant=False"),
        (hooked, "gradient hooks"),
    ],
)
def test_what_would_be_wrong_is_refused(enrolled, use, cause):
    layer, _, _, ids = enrolled
    with pytest.raises(RuntimeError, match=cause):
        use(layer, ids)
    assert not layer.weight.any()


def test_a_grad_scaler_is_refused(enrolled):
    layer, optimizer, handle, ids = enrolled
    scaler = torch.amp.GradScaler(ids.device.type)
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.scale(layer(ids).sum()).backward()
    assert not layer.weight.any()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)
    handle.remove()
    layer(ids).sum().backward()
    optimizer.step()  # which the scaler no longer affects
    assert counts(layer) == [1, 2, 1, 0, 2, 0]


def test_a_grad_scaler_that_starts_later_is_refused_before_its_step(enrolled):
    layer, _, _, ids = enrolled
    layer(ids).sum().backward()
    scaler = torch.amp.GradScaler(ids.device.type)
    layer(ids).sum().backward()  # it has scaled nothing yet
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.scale(layer(ids).sum()).backward()
    assert counts(layer) == [2, 4, 2, 0, 4, 0]
    del scaler
    layer(ids).sum().backward()
    assert counts(layer) == [3, 6, 3, 0, 6, 0]


def test_a_gradient_that_bypasses_the_kernels_is_stepped_too(real_device):
    layer = hw.nn.IndexLinear(6, 5, device=real_device)
    layer.bias.requires_grad_(False)
    SGD(layer.parameters(), lr=1).step_in_backward(layer)
    assert not layer.bias.requires_grad
    expected = [parameter.detach() - 1 for parameter in layer.parameters()]
    (layer.weight.sum() + layer.bias.requires_grad_().sum()).backward()
    assert_same_bits(list(layer.parameters()), expected)
    assert layer.weight.grad is None


def test_a_lookup_of_padding_alone_moves_no_row(device):
    layer = hw.nn.Embedding.from_pretrained(
        torch.ones(6, 5, device=device), False, padding_idx=2, sparse=True
    )
    MOMENTUM(layer.parameters()).step_in_backward(layer)
    sum(layer(torch.tensor(ids, device=device)).sum() for ids in ([2, 2], [4])).backward()
    assert (layer.weight[:, 0] != 1).nonzero().tolist() == [[4]]


@pytest.mark.parametrize(
    ("kind", "layer", "cause"),
    [
        (LAMB, hw.nn.Embedding(6, 5), "not for Lamb"),
        (lambda parameters: ADAMW(parameters, weight_decay=0), hw.nn.Embedding(6, 5), "move every row"),
        (SGD, torch.nn.Embedding(6, 5), "none of hashweave's"),
        (MOMENTUM, hw.nn.Embedding(6, 5), "move every row"),
        (lambda _: SGD(hw.Memory("1kB").parameters()), hw.nn.Embedding(6, 5), "not among"),
    ],
)
def test_bad_enrolments(kind, layer, cause):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
        kind(layer.parameters()).step_in_backward(layer)


@pytest.mark.gpu
def test_a_side_stream_and_a_cuda_graph():
    layer = hw.nn.IndexLinear(6, 5, device="cuda")
    inputs = (IDS.flatten().cuda(), torch.ones(6, device="cuda"), torch.tensor([0, 3], device="cuda"))
    layer.weight.data.zero_()
    SGD(layer.parameters(), lr=1).step_in_backward(layer)
    losses = []
    warm_up(lambda: losses.append(layer(*inputs).sum()))
    losses.pop().backward()  # called from another stream than its forward
    graph, _ = capture(lambda: layer(*inputs).sum().backward())
    graph.replay()
    assert counts(layer) == [3, 6, 3, 0, 6, 0]
