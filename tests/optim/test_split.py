"""Split bfloat16 weights, and saving and loading."""

import copy
import io

import pytest
import torch

import hashweave as hw
from hashweave.backends.reference.split import join, split
from tests.optim.support import (
    ADAGRAD,
    ADAMW,
    KINDS,
    LAMB,
    MOMENTUM,
    ROWWISE,
    SGD,
    SPARSE_KINDS,
    assert_same_bits,
    everything,
    parameters_like,
    sparse_gradient,
    take_step,
)
from tests.support import BACKENDS, assert_matches, grid, is_interpreted

EDGES = [0, 1, 0x7FFF, 0x8000, 0x3F808000, 0x3F818000, 0x3F807FFF, 0x7F7FFFFF, 0x7F800000]
CASES = [*((kind, False) for kind in KINDS), *((kind, True) for kind in SPARSE_KINDS)]


def edge_values():
    values = torch.tensor(EDGES, dtype=torch.int32).view(torch.float32)
    return torch.cat([values, -values])


def converted(kind, starts, device, **changes):
    model = torch.nn.ParameterList(parameters_like(starts, device))
    optimizer = kind(model.parameters(), **changes)
    return optimizer, list(optimizer.to_bfloat16(model))


def draw_gradient(shape, sparse):
    return sparse_gradient(shape, torch.randint(shape[0], (20,))) if sparse else torch.randn(shape).bfloat16()


def test_the_split_is_exact_and_rounds_half_away_from_zero():
    values = torch.cat([edge_values(), torch.randn(10_000)])
    rounded, low_bits = split(values)
    assert torch.equal(join(rounded, low_bits).view(torch.int32), values.view(torch.int32))
    assert rounded[:9].view(torch.int16).tolist() == [(bits + 0x8000) >> 16 for bits in EDGES]
    ties = low_bits == -0x8000
    assert torch.equal(rounded[~ties], values.bfloat16()[~ties])


def test_the_kernels_split_as_the_reference_does(device):
    values = edge_values()[edge_values().isfinite() & (edge_values().abs() > 1e-30)]
    optimizer, held = converted(SGD, [torch.zeros(len(values) + 2)], device, lr=1)
    held[0].grad_dtype = None
    nans = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    held[0].grad = -torch.cat([values, nans]).to(device)
    optimizer.step()
    assert_same_bits((held[0][:-2].cpu(), optimizer.state[held[0]]["low_bits"][:-2].cpu()), split(values))
    assert held[0][-2:].isnan().all()


@grid(
    device=BACKENDS,
    kind=KINDS,
    sparse=[False, True],
    quick=[
        ("reference", MOMENTUM, False),
        ("numba", [SGD, ADAMW, LAMB], False),
        ("numba", [ADAGRAD, ROWWISE], True),
        ("triton", [ADAGRAD, ROWWISE], False),
        ("triton", [MOMENTUM, ADAMW], True),
    ],
)
def test_1000_tiny_steps_equal_the_float32_run(device, kind, sparse):
    if sparse and kind is LAMB:
        pytest.skip("Lamb takes no sparse gradient")
    interpreted = is_interpreted(device)
    shape = (8 if interpreted else 1000, 5)
    start = (1 + torch.rand(shape)).bfloat16().float()
    optimizer, held = converted(kind, [start], device, lr=1e-5)
    whole = parameters_like([start], device)
    oracle = kind(whole, lr=1e-5)
    for step in range(3 if interpreted else 1000):
        grad = draw_gradient(shape, sparse)
        take_step(optimizer, held, [grad])
        take_step(oracle, whole, [grad])
        if step == 0:
            assert torch.equal(held[0].float().cpu(), start)  # plain bfloat16 would never move
    assert (whole[0].cpu() != start).float().mean() > 0.9
    assert_same_bits(everything(optimizer, held), everything(oracle, whole))
    assert_same_bits(held[0], split(whole[0].detach())[0])


@pytest.mark.parametrize("value", [0.0, -0.0, torch.inf])
def test_a_weight_set_from_outside_does_not_turn_nan(device, value):
    optimizer, held = converted(SGD, [torch.randn(50)], device)
    held[0].data.fill_(value)
    take_step(optimizer, held, [torch.zeros(50)])
    assert not optimizer.full_precision(held[0]).isnan().any()
    assert value != 0 or not held[0].any()


@pytest.mark.parametrize(("kind", "sparse"), CASES, ids=str)
def test_save_and_load_bit_for_bit(device, kind, sparse):
    grads = [draw_gradient((8, 5), sparse) for _ in range(3)]
    optimizer, held = converted(kind, [torch.randn(8, 5)], device)
    take_step(optimizer, held, grads[:1])
    file = io.BytesIO()
    torch.save([held, optimizer.state_dict()], file)
    saved, state = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    loaded = parameters_like(saved, device)
    resumed = kind(loaded, lr=9.0)
    resumed.load_state_dict(state)
    for grad in grads[1:]:
        take_step(optimizer, held, [grad])
        take_step(resumed, loaded, [grad])
    assert_same_bits(everything(resumed, loaded), everything(optimizer, held))
    assert state["state"][0]["step"] == 1  # it was copied


def test_a_deep_copy_goes_on_alike():
    optimizer, held = converted(ADAMW, [torch.randn(8, 5)], "cpu")
    take_step(optimizer, held, [torch.randn(8, 5)])
    twin, twins = copy.deepcopy((optimizer, held))
    for pair in ((optimizer, held), (twin, twins)):
        take_step(*pair, [torch.ones(8, 5)])
    assert_same_bits(everything(twin, twins), everything(optimizer, held))


def test_the_states_names_and_dtypes():
    """Stored checkpoints hold exactly these."""
    names = [{"momentum_buffer"}, {"sum"}, {"sum"}, *[{"exp_avg", "exp_avg_sq"}] * 2]
    for kind, moments in zip(KINDS, [set(), *names], strict=True):
        optimizer, held = converted(kind, [torch.randn(8, 5)], "cpu")
        take_step(optimizer, held, [torch.ones(8, 5)])
        dtypes = {name: value.dtype for name, value in optimizer.state_dict()["state"][0].items()}
        assert dtypes == dict.fromkeys(moments, torch.float32) | {
            "step": torch.int64,
            "low_bits": torch.int16,
        }


@pytest.mark.parametrize("kind", [MOMENTUM, ADAGRAD, ADAMW], ids=str)
def test_a_run_of_torchs_optimizer_can_be_resumed(kind):
    theirs = parameters_like([torch.randn(8, 5)], "cpu")
    original = kind(theirs, torch.optim)
    take_step(original, theirs, [torch.randn(8, 5)])
    ours = parameters_like(theirs, "cpu")
    resumed = kind(ours)
    resumed.load_state_dict(original.state_dict())
    for pair in ((original, theirs), (resumed, ours)):
        take_step(*pair, [torch.ones(8, 5)])
    assert_matches(ours[0], theirs[0])


@pytest.mark.parametrize(
    ("kind", "start", "cause"),
    [
        (ADAMW, torch.ones(8, 5), "to_bfloat16"),
        (ADAMW, torch.ones(4, 5).bfloat16(), r"needs \[4, 5\]"),
        (SGD, torch.ones(8, 5).bfloat16(), "another kind of optimizer"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(kind, start, cause):
    optimizer, held = converted(ADAMW, [torch.randn(8, 5)], "cpu")
    take_step(optimizer, held, [torch.ones(8, 5)])
    other = kind(parameters_like([start], "cpu"), lr=0.5)
    with pytest.raises(ValueError, match=cause):
        other.load_state_dict(optimizer.state_dict())
    assert (other.state, other.param_groups[0]["lr"]) == ({}, 0.5)


def test_two_optimizers_convert_one_model():
    memory = hw.Memory("1kB")
    layers = [hw.nn.HashedEmbedding(memory, 4), hw.nn.HashedEmbedding(memory, 4)]
    model = torch.nn.ModuleList([*layers, torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)])
    model[3].bias.requires_grad_(False)
    first = SGD(memory.parameters())
    second = ADAMW([*model[2].parameters(), model[3].weight])
    exact = [memory.weight.detach().clone(), model[3].weight.detach().clone()]
    second.to_bfloat16(first.to_bfloat16(model))
    assert {value.dtype for value in model.state_dict().values()} == {torch.bfloat16, torch.int64}
    assert_same_bits([first.full_precision(memory.weight), second.full_precision(model[3].weight)], exact)
    with pytest.raises(ValueError, match="not among"):
        first.full_precision(model[3].weight)


def test_a_float32_run_goes_on_in_bfloat16():
    whole = parameters_like([torch.randn(8, 5)], "cpu")
    original = ADAMW(whole)
    take_step(original, whole, [torch.ones(8, 5)])
    resumed, held = converted(ADAMW, whole, "cpu")
    assert resumed.state[held[0]].keys() == {"low_bits", "exp_avg", "exp_avg_sq", "step"}
    resumed.load_state_dict(original.state_dict())
    assert_same_bits(everything(resumed, held), everything(original, whole))
