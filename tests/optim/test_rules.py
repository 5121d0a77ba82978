"""Each rule against torch's own, or against the reference in float64."""

import sys

import pytest
import torch

import hashweave as hw
from tests.optim.support import (
    ADAGRAD,
    ADAMW,
    KINDS,
    LAMB,
    MOMENTUM,
    ROWWISE,
    SGD,
    SPARSE_KINDS,
    Kind,
    assert_same_bits,
    everything,
    parameters_like,
    sparse_gradient,
    take_step,
)
from tests.support import assert_matches

SHAPES = [(), (0, 5), (7,), (3, 5), (2, 1, 5), (1700, 5)]
RARER_KINDS = [
    Kind("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    Kind("AdamW", {"amsgrad": True, "betas": (0.0, 0.5), "eps": 0.01, "maximize": True}),
]


def assert_tracks(make_oracle, kind, device, dtype, starts, draw_grads, steps=4):
    ours = parameters_like(starts, device, dtype)
    theirs = parameters_like(starts, "cpu", torch.float64)
    optimizer = kind(ours)
    oracle = make_oracle(theirs)
    for step in range(steps):
        grads = draw_grads(step)
        take_step(optimizer, ours, grads)
        with hw.backend("reference"):
            take_step(oracle, theirs, grads)
    for our_parameter, expected in zip(ours, theirs, strict=True):
        assert_matches(optimizer.full_precision(our_parameter), expected)
        for name, value in oracle.state[expected].items():
            if expected.numel() and name not in ("step", "low_bits"):
                assert_matches(optimizer.state[our_parameter][name], value)


def dense_gradients(step):
    """A parameter that misses a step falls behind in its count."""
    return [None if index == step else torch.randn(shape) / (1 + step) for index, shape in enumerate(SHAPES)]


@pytest.mark.parametrize("kind", [SGD, MOMENTUM, ADAGRAD, ADAMW, *RARER_KINDS], ids=str)
def test_dense_rules_are_torchs(device, kind):
    starts = [torch.randn(shape) for shape in SHAPES]
    assert_tracks(lambda held: kind(held, torch.optim), kind, device, torch.float32, starts, dense_gradients)


def test_float64_stays_float64(device):
    starts = [torch.randn(shape) for shape in SHAPES]
    assert_tracks(
        lambda held: ADAMW(held, torch.optim), ADAMW, device, torch.float64, starts, dense_gradients
    )


@pytest.mark.parametrize(
    "kind", [ROWWISE, LAMB, Kind("Lamb", {"bias_correction": False, "max_weight_norm": 2.0})], ids=str
)
def test_other_dense_rules_match_the_reference(device, kind):
    assert_tracks(
        kind, kind, device, torch.float32, [torch.randn(shape) for shape in SHAPES], dense_gradients
    )


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        *((kind, (40, 5)) for kind in SPARSE_KINDS),
        (SGD, (10**6,)),
        (ROWWISE, (4, 3, 700)),
        (ADAMW, (4, 2100)),
    ],
    ids=str,
)
def test_sparse_rules_match_the_reference(device, kind, shape):
    def draw(step):
        return [sparse_gradient(shape, torch.randint(shape[0], ([30, 0, 1, 70][step],)))]

    assert_tracks(kind, kind, device, torch.float32, [torch.randn(shape)], draw)


@pytest.mark.parametrize("kind", SPARSE_KINDS, ids=str)
def test_a_sparse_step_is_the_dense_one_on_its_own_rows_alone(device, kind):
    start = torch.randn(6, 5)
    sparse, dense = parameters_like([start, start], device)
    optimizer = kind([sparse, dense])
    take_step(optimizer, [sparse, dense], [torch.randn(6, 5)] * 2)
    before = everything(optimizer, [sparse])[0]
    grad = sparse_gradient((6, 5), [4, 1, 4, 4])
    take_step(optimizer, [sparse, dense], [grad, grad.to_dense()])
    after, expected = everything(optimizer, [sparse, dense])
    assert after.pop("step") == 2
    for name, value in after.items():
        assert_matches(value[[1, 4]], expected[name][[1, 4]])
        assert_same_bits(value[[0, 2, 3, 5]], before[name][[0, 2, 3, 5]])


def test_repeats_are_summed_before_they_are_squared(device):
    (weight,) = parameters_like([torch.zeros(3)], device)
    optimizer = hw.optim.Adagrad([weight])
    take_step(
        optimizer, [weight], [torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,), check_invariants=True)]
    )
    assert optimizer.state[weight]["sum"].tolist() == [0, 9, 0]


@pytest.mark.parametrize(
    "form", [torch.clone, lambda grad: grad.to_sparse(1), lambda grad: grad.to_sparse(2)]
)
def test_a_rows_accumulator_grows_by_its_mean_square(device, form):
    (weight,) = parameters_like([torch.zeros(3, 2)], device)
    optimizer = hw.optim.RowwiseAdagrad([weight], lr=1)
    take_step(optimizer, [weight], [form(torch.tensor([[1.0, -1], [0, 0], [0, 4]]))])
    assert optimizer.state[weight]["sum"].tolist() == [1, 0, 8]
    assert_matches(weight, torch.tensor([[-1, 1], [0, 0], [0, -(2**0.5)]]))


def test_lamb_by_its_formula_and_at_zeros(device):
    held = parameters_like([torch.tensor([3.0, 4]), torch.zeros(2), torch.ones(2)], device)
    grads = [torch.tensor([7.0, -0.5]), torch.tensor([1.0, -1]), torch.zeros(2)]
    take_step(hw.optim.Lamb(held, lr=0.1, eps=1e-12), held, grads)
    move = 0.1 * 5 / 2**0.5  # the first direction is the gradient's sign
    assert_matches(torch.stack(held), torch.tensor([[3 - move, 4 + move], [-0.1, 0.1], [1, 1]]))


@pytest.mark.parametrize("kind", [ADAMW, ROWWISE], ids=str)
@pytest.mark.parametrize(
    "restride",
    [
        lambda tensor: tensor.transpose(0, 1).contiguous().transpose(0, 1),
        lambda tensor: tensor.repeat_interleave(2, 1)[:, ::2],
        lambda tensor: torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape),
    ],
    ids=["transposed", "with gaps", "misaligned"],
)
def test_any_layout_gives_the_same_bits(device, kind, restride):
    start = torch.randn(300, 5, device=device)
    held = [torch.nn.Parameter(change(start)) for change in (torch.clone, torch.clone, restride, restride)]
    optimizer = kind(held)
    for grad in (torch.randn(300, 5), sparse_gradient((300, 5), [3, 9, 3]), torch.randn(300, 5)):
        grad = grad.to(device)
        for parameter, change in zip(held, (torch.clone, restride) * 2, strict=True):
            parameter.grad = grad.clone() if grad.is_sparse else change(grad)
        optimizer.step()
    first, *others = everything(optimizer, held)
    assert_same_bits(others, [first] * 3)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_many_tensors_at_once_step_as_each_would_alone(real_device, kind):
    starts = [torch.randn(rows, 5) for rows in [*range(1, 150), 40_000]]
    grads = [torch.randn_like(start) for start in starts]
    together = parameters_like(starts, real_device)
    alone = parameters_like(starts, real_device)
    take_step(kind(together), together, grads)
    take_step(kind([{"params": [parameter]} for parameter in alone]), alone, grads)
    assert_same_bits(together, alone)


@pytest.mark.parametrize("slots", [[0, 3], [3, 0], [-1, 0]])
def test_a_bad_gradient_leaves_every_parameter_alone(slots):
    held = parameters_like([torch.ones(3, 5)] * 2, "cpu")
    optimizer = SGD([{"params": [parameter]} for parameter in held])
    with pytest.raises(IndexError, match="out of range"):
        take_step(optimizer, held, [torch.ones(3, 5), sparse_gradient((3, 5), slots)])
    assert torch.cat(held).eq(1).all()


def step_once(kind, parameters, grad):
    take_step(kind(parameters), parameters, [grad])


def one(dtype=torch.float32):
    return [torch.nn.Parameter(torch.ones(3, 5, dtype=dtype))]


def rowwise_on(memory, **scheme):
    return hw.optim.RowwiseAdagrad(
        hw.nn.HashedEmbedding(memory, 16, scheme=hw.schemes.Robe(**scheme)).parameters()
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: hw.optim.SGD(one(), lr=-1), "lr must be finite and at least 0"),
        (lambda: hw.optim.SGD([{"params": one(), "weight_decay": "0.1"}]), "weight_decay must be a number"),
        (lambda: hw.optim.SGD(one(), nesterov=True), "needs a momentum"),
        (lambda: hw.optim.AdamW(one(), betas=(0.9, 1)), "betas"),
        (lambda: hw.optim.AdamW(one(), differentiable=True), "not differentiable"),
        (lambda: hw.optim.Lamb(one(), max_weight_norm=0), "max_weight_norm must be above 0"),
        (lambda: step_once(LAMB, one(), sparse_gradient((3, 5), [1])), "no sparse gradient"),
        (lambda: step_once(SGD, one(torch.float16), torch.ones(3, 5)), "not torch.float16"),
        (lambda: rowwise_on(hw.Memory("1kB", width=8)), "a width that divides"),
        (lambda: rowwise_on(hw.Memory("1kB", width=4), align=2), "a width that divides"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


def test_asking_for_another_implementation_warns():
    with pytest.warns(UserWarning, match="always fused"):
        hw.optim.AdamW(one(), foreach=True)


@pytest.mark.parametrize("per_program", [1024, 32])
def test_thousands_of_repeats_and_of_distinct_rows(device, per_program, monkeypatch):
    sparse = sys.modules.get("hashweave.backends.cuda.sparse")
    if sparse:
        monkeypatch.setattr(sparse, "CODES_PER_PROGRAM", per_program)  # many programs are ranked another way
    slots = torch.cat([torch.randint(900, (1100,)), torch.full((1100,), 450)])
    (weight,) = parameters_like([torch.zeros(1000)], device)
    grad = torch.sparse_coo_tensor(slots[None], torch.ones(2200), (1000,), check_invariants=True)
    take_step(SGD([weight], lr=1), [weight], [grad])
    assert (-weight).tolist() == slots.bincount(minlength=1000).tolist()


@pytest.mark.parametrize("kind", [ROWWISE, LAMB], ids=str)
def test_the_thread_count_changes_no_bit(kind):
    start = torch.randn(30_000, 5)
    grad = torch.randn(30_000, 5)
    threads = torch.get_num_threads()
    results = []
    for count in (1, 2):
        held = parameters_like([start], "cpu")
        torch.set_num_threads(count)
        try:
            take_step(kind(held), held, [grad])
        finally:
            torch.set_num_threads(threads)
        results.append(held)
    assert_same_bits(*results)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_views_of_one_buffer_at_every_offset(device, dtype):
    weights = torch.zeros(90, dtype=dtype, device=device)
    grads = torch.arange(90, device=device).to(dtype)
    sizes = [2, 6, 1, 3, 4, 8, 16, 18, 32]
    held = [torch.nn.Parameter(part) for part in weights.split(sizes)]
    for parameter, grad in zip(held, grads.split(sizes), strict=True):
        parameter.grad = grad
    SGD(held, lr=1).step()
    assert torch.equal(weights, -grads)


def test_gradients_that_are_flags_and_no_data(device):
    held = parameters_like([torch.ones(3), torch.ones(1)], device)
    held[0].grad = torch._efficientzerotensor(3, device=device)
    held[1].grad = torch._neg_view(torch.ones(1, device=device))
    SGD(held, lr=1).step()
    assert torch.cat(held).tolist() == [1, 1, 1, 2]


def test_a_parameter_that_shrank_since_its_backward_is_refused():
    (weight,) = one()
    buffer = torch.zeros(3, 5)
    weight.grad = torch.ones(3, 5)
    weight.data = buffer[:1]
    with pytest.raises(ValueError, match=r"\[1, 5\] on cpu, but its gradient is \[3, 5\]"):
        SGD([weight]).step()
    assert not buffer.any()


def test_two_parameters_on_one_storage_both_step(real_device):
    shared = torch.zeros(2**17, device=real_device)
    held = [torch.nn.Parameter(shared), torch.nn.Parameter(shared)]
    optimizer = SGD(held, lr=1)
    for _ in range(50):
        take_step(optimizer, held, [torch.ones(2**17)] * 2)
    assert shared.eq(-100).all()
