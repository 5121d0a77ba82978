"""What compress replaces, the fit, and the model that results."""

import copy
import io
import math

import pytest
import safetensors.torch
import torch
from torch import nn

import hashweave as hw
from tests.compression.support import Mixed, compress_with_twin, matrix_of, size_of, some_ids
from tests.support import assert_matches


def test_it_computes_what_the_old_layers_would_with_its_matrices(device):
    model = Mixed(conv1d=True).to(device)
    ids = some_ids(device)
    model.tags.sparse = False
    before = size_of(model)
    report, twin = compress_with_twin(model, before // 4)
    assert set(report.replaced) == {
        "words", "head", "tags", "places", "mlp.0", "mlp.1", "block.linear1", "block.linear2",
        "block.self_attn.in_proj_weight", "block.self_attn.out_proj",
    }  # fmt: skip
    assert report.skipped == {"gate": "too small to gain"}
    assert (report.bytes_before, report.bytes_after) == (before, size_of(model))
    assert before // 4 - 4 < size_of(model) <= before // 4
    assert [module for module in model.modules() if isinstance(module, hw.Memory)] == [report.memory]

    output = model(ids)
    expected = twin(ids)
    assert_matches(output, expected, roundings=5)
    grad = torch.randn_like(output)
    output.backward(grad)
    expected.backward(grad)
    names = [name for name, layer in report.replaced.items() if layer.tied_to is None]
    chained = sum((matrix_of(model, name) * matrix_of(twin, name).grad).sum() for name in names)
    assert_matches(
        report.memory.weight.grad, torch.autograd.grad(chained, report.memory.weight)[0], roundings=5
    )
    assert_matches(model.mlp[1].bias.grad, twin.mlp[1].bias.grad, roundings=5)
    with torch.no_grad():  # torch's transformer has another path for inference
        assert_matches(model.eval()(ids), expected, roundings=5)


def test_the_memory_is_the_least_squares_fit(device):
    """It is exact without a table's bias, which `places` would get."""
    model = Mixed(conv1d=True).to(device, torch.float64)
    old = copy.deepcopy(model).requires_grad_(False)
    report = hw.compress(model, "40kB", exclude="places")
    squares = 0
    for name, layer in report.replaced.items():
        new = matrix_of(model, name)
        wanted = matrix_of(old, name)
        assert layer.fit_error == pytest.approx(((new - wanted).norm() / wanted.norm()).item(), rel=1e-9)
        squares += (new - wanted).square().sum() * (layer.tied_to is None)
    assert torch.autograd.grad(squares, report.memory.weight)[0].abs().max() < 1e-10
    assert model.mlp[0].scale == pytest.approx(old.mlp[0].weight.square().mean().sqrt().item() / 0.02)


def test_tied_weights_stay_tied_and_padding_stays_zero():
    model = Mixed()
    hw.compress(model, "30kB")
    optimizer = hw.optim.AdamW(model.parameters())
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model(some_ids()).mT, some_ids()))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert torch.equal(model.words(torch.arange(300)), model.head.materialize())
    assert torch.equal(model.words.materialize(300), model.head.weight)
    assert not model.places(torch.tensor(2)).any()
    with pytest.raises(IndexError, match="out of range"):
        model.words(torch.tensor([300]))


def test_it_saves_and_reloads(tmp_path):
    model = Mixed()
    ids = some_ids()
    hw.compress(model, "30kB")
    state = io.BytesIO()
    whole = io.BytesIO()
    torch.save(model.state_dict(), state)
    torch.save(model, whole)
    safetensors.torch.save_model(model, tmp_path / "model")
    assert max(state.tell(), (tmp_path / "model").stat().st_size) < 50_000

    with torch.device("meta"):
        from_meta = Mixed()
    fresh = Mixed()
    for other in (fresh, from_meta):
        hw.compress(other, "30kB")
    fresh.load_state_dict(torch.load(io.BytesIO(state.getvalue()), weights_only=True))
    safetensors.torch.load_model(from_meta, tmp_path / "model")
    for other in (
        fresh,
        from_meta,
        torch.load(io.BytesIO(whole.getvalue()), weights_only=False),
        copy.deepcopy(model),
    ):
        assert torch.equal(other(ids), model(ids))


def test_it_compiles_and_changes_dtype(real_device):
    torch.compiler.reset()
    model = Mixed()
    ids = some_ids(real_device)
    memory = hw.compress(model, "30kB").memory
    compiled = torch.compile(model.to(real_device), fullgraph=True, backend="aot_eager")
    output = compiled(ids)
    expected = model(ids)
    assert_matches(output, expected, roundings=5)
    grads = [torch.autograd.grad(result.square().sum(), memory.weight)[0] for result in (output, expected)]
    assert_matches(*grads, roundings=5)
    assert_matches(model.double()(ids).float(), expected, roundings=5)


def test_a_learned_padding_row_is_kept_and_saved():
    model = nn.Embedding(99, 32, padding_idx=0)
    rebuilt = nn.Embedding(99, 32, padding_idx=0)
    padding = torch.tensor(0)
    model.weight.data[0] = 9
    for each in (model, rebuilt):
        hw.compress(each, "8kB")
    assert model(padding).mean() > 2
    assert not rebuilt(padding).any()
    rebuilt.load_state_dict(model.state_dict())
    assert torch.equal(rebuilt(padding), model(padding))
    assert model.get_extra_state()[[0, 1, 3, 5, 9]].tolist() == [1, 10, 32, 8, 1]
    with pytest.raises(ValueError, match="not a compressed embedding's"):
        rebuilt.set_extra_state(model.get_extra_state()[:9])


def test_it_trains_after_compress_in_inference_mode():
    model = nn.Linear(64, 64)
    with torch.inference_mode():
        memory = hw.compress(model, "4kB").memory
    model(torch.ones(64)).sum().backward()
    assert memory.weight.grad.any()


def test_hooks_and_references_stay_good():
    model = nn.Sequential(nn.Linear(64, 64)).eval()
    calls = []
    layer = model[0]
    bias = model[0].bias
    layer.register_forward_hook(lambda *_: calls.append(1))
    hw.compress(layer, "4kB")
    model(torch.ones(64))
    assert (calls, layer.bias is bias, layer.training) == ([1], True, False)
    assert isinstance(model[0], hw.nn.HashedLinear)


def test_a_layer_of_zeros_can_still_learn():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    nn.init.zeros_(model[1].weight)
    report = hw.compress(model, "8kB")
    assert report.replaced["1"].fit_error == math.inf
    assert model[1].scale > 0


class Scaled(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


class Named(nn.Linear):
    """It changes nothing."""

    def __init__(self):
        super().__init__(64, 64)


class Mixin:
    def describe(self):
        return "mixed"


class WithMixin(nn.Linear, Mixin):
    pass


def with_a_gradient_hook():
    layer = nn.Linear(64, 64)
    layer.weight.register_hook(torch.sign)
    return layer


def with_own_forward():
    layer = nn.Linear(64, 64)
    layer.forward = torch.tanh
    return layer


def tied_to_a_subclass():
    pair = nn.Sequential(nn.Linear(64, 64), Scaled(64, 64))
    pair[1].weight = pair[0].weight
    return pair


def views_of_one_weight():
    pair = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    pair[1].weight = nn.Parameter(pair[0].weight.T)
    return pair


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: nn.Conv2d(8, 16, 3), "no hashed form of a Conv2d's weight"),
        (lambda: Scaled(64, 64), "its own forward"),
        (lambda: WithMixin(64, 64), "its own describe"),
        (with_a_gradient_hook, "gradient hooks"),
        (lambda: hw.nn.HashedLinear(hw.Memory("4kB", width=4), 9, 9), "hashed already"),
        (with_own_forward, "its own forward"),
        (tied_to_a_subclass, "tied, and in odd.1"),
        (views_of_one_weight, "a view of the same values"),
        (lambda: nn.Linear(64, 64).requires_grad_(False), "frozen"),
        (lambda: nn.Embedding(64, 64, max_norm=1), "no max_norm"),
        (lambda: nn.EmbeddingBag(64, 64, scale_grad_by_freq=True), "no scale_grad_by_freq"),
        (lambda: nn.Linear(64, 64).half(), "float16 on cpu, and the memory torch.float32"),
        (lambda: nn.Linear(64, 64, dtype=torch.complex64), "no plain matrix of floats"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)), "no hashed form"),
        (lambda: nn.Linear(31, 33), "too small to gain"),
    ],
)
def test_what_is_skipped_stays_as_it_is(build, reason):
    model = nn.ModuleDict({"large": nn.Linear(300, 300), "named": Named(), "odd": build()})
    parameters = list(model.odd.parameters())
    report = hw.compress(model, "100kB")
    assert set(report.replaced) == {"large", "named"}
    assert report.skipped
    assert all(name.startswith("odd") and reason in why for name, why in report.skipped.items())
    assert all(new is old for new, old in zip(model.odd.parameters(), parameters, strict=True))
    assert size_of(model) <= 100_000


def test_layers_that_hardly_touch_the_budget_stay():
    model = nn.Sequential(nn.Embedding(40_000, 32), nn.Linear(32, 64), nn.Linear(64, 64))
    assert hw.compress(model, "2MB").skipped == {"1": "too small to gain"}


@pytest.mark.parametrize(
    ("settings", "replaced"),
    [
        ({"include": "mlp"}, {"mlp.0", "mlp.1"}),
        ({"include": ["block.linear*", nn.EmbeddingBag], "exclude": "*2"}, {"block.linear1", "tags"}),
        ({"include": nn.Embedding}, {"places", "words", "head"}),
        ({"include": nn.Embedding, "exclude": "head"}, {"places"}),
    ],
)
def test_include_and_exclude(settings, replaced):
    model = Mixed()
    report = hw.compress(model, "4kB", **settings)
    assert set(report.replaced) == replaced
    assert "left out" in report.skipped["gate"]
    assert 3000 < report.memory.weight.nbytes <= 4000


def test_the_report_reads_well():
    text = str(hw.compress(Mixed(), "30kB"))
    for part in (
        "Fit error",
        "tied to words",
        "Skipped gate: too small to gain.",
        "30 kB now",
        "needs training",
        "sparse=True",
    ):
        assert part in text


def test_a_model_that_fits_is_left_alone():
    model = Mixed()
    before = model(some_ids())
    report = hw.compress(model, "1MB")
    assert (report.replaced, report.memory) == ({}, None)
    assert "already fits in 1 MB" in str(report)
    assert torch.equal(model(some_ids()), before)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"budget": "1kB"}, ValueError, "cannot be hashed take 2.08 kB"),
        ({"budget": "2.5kB"}, ValueError, "and a memory at least 1.02 kB"),
        ({"budget": "a quarter"}, ValueError, "not a size"),
        ({"budget": 0.25}, TypeError, "a size in bytes must be an integer"),
        ({"budget": "30kB", "exclude": "heads"}, ValueError, "'heads', which matches none"),
        ({"budget": "30kB", "include": []}, ValueError, "leave none"),
        ({"budget": "30kB", "include": 3}, TypeError, "names or classes"),
        ({"budget": "30kB"}, ValueError, "mlp.1 has NaN"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(settings, error, message):
    model = Mixed()
    if "NaN" in message:
        model.mlp[1].weight.data[0, 0] = torch.nan
    before = [(name, type(module), list(module.parameters())) for name, module in model.named_modules()]
    with pytest.raises(error, match=message):
        hw.compress(model, **settings)
    assert before == [
        (name, type(module), list(module.parameters())) for name, module in model.named_modules()
    ]


def test_models_that_cannot_be_taken():
    with pytest.raises(TypeError, match="Module, not OrderedDict"):
        hw.compress(Mixed().state_dict(), "1kB")
    with pytest.raises(ValueError, match="lazy layer"):
        hw.compress(nn.Sequential(nn.LazyLinear(99)), "1kB")
    with pytest.raises(TypeError, match="TorchScript"):
        hw.compress(torch.jit.script(nn.Linear(99, 99)), "9kB")


def test_gpt2_trains_and_generates():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=500, n_positions=32, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    ids = torch.arange(1, 17)[None]
    report, twin = compress_with_twin(model, size_of(model) // 4)
    assert not report.skipped
    assert_matches(model(ids).logits, twin(ids).logits, roundings=5)
    optimizer = hw.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(40):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    assert torch.equal(model.generate(ids[:, :2], max_new_tokens=14), ids)
