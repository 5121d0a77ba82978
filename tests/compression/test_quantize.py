import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

import hashweave as hw
from tests.compression.support import Mixed, matrix_of, some_ids
from tests.support import assert_matches


def low_rank(rows, dim, rank=2):
    return torch.randn(rows, rank) @ torch.randn(rank, dim) / rank**0.5


def embedding(values, **settings):
    return nn.Embedding.from_pretrained(values.clone(), freeze=False, **settings)


def relative_error(actual, expected):
    return float((actual.detach().float() - expected.float()).norm() / expected.float().norm())


def stored_bytes(model):
    """Of the codes and codebooks, and of tables that stayed, with what is shared counted once."""
    sizes = {}
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            sizes[id(module.weight)] = module.weight.nbytes
        elif isinstance(getattr(module, "scheme", None), hw.schemes.Codes):
            sizes |= {id(module.scheme): module.scheme.nbytes, id(module.memory): module.memory.weight.nbytes}
    return sum(sizes.values())


@pytest.fixture
def on_the_reference():
    """For tests of values alone, since each shape of codes would compile a kernel."""
    with hw.backend("reference"):
        yield


@pytest.fixture(scope="module")
def mixed():
    """A model before and after, and the report."""
    torch.manual_seed(0)
    before = Mixed().eval()
    model = copy.deepcopy(before)
    return before, model, hw.quantize(model, "20kB", data=[some_ids()])


def test_tables_keep_more_of_their_values_with_more_bytes(on_the_reference, real_device):
    values = low_rank(3000, 16, rank=4).to(real_device)
    errors = []
    for budget in (3000, 12_000, 48_000):  # 1/64 to 1/4
        table = embedding(values)
        report = hw.quantize(table, budget)
        assert 0.9 * budget < report.bytes_after == stored_bytes(table) <= budget
        errors.append(relative_error(table(torch.arange(3000, device=real_device)), values))
        assert report.replaced["(the model)"].fit_error == pytest.approx(errors[-1], rel=1e-4)
    # SVD in float16 has two of the four directions at 1/16, and leaves over half of the norm.
    assert errors[0] < 0.7 and errors[1] < 0.15 and errors[2] < 0.01


def test_the_budget_goes_to_the_tables_rows_and_directions_that_the_data_reads(on_the_reference):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud = nn.Embedding(2000, 8)
            self.quiet = nn.Embedding(2000, 8)

        def forward(self, ids):
            return self.loud(ids)[:, :2] + self.quiet(ids)[:, :2] / 100

    before = Model()
    model = copy.deepcopy(before)
    blind = copy.deepcopy(before)
    ids = torch.randint(200, (4000,))
    report = hw.quantize(model, 8000, data=ids.split(500))
    hw.quantize(blind, 8000)
    assert report.replaced["loud"].bytes_after > 4 * report.replaced["quiet"].bytes_after
    errors = (model.loud.weight - before.loud.weight).detach().square()
    assert errors[:200].mean() < errors[200:].mean() / 2
    assert errors[:, :2].mean() < errors[:, 2:].mean() / 4
    assert (
        relative_error(model(ids), before(ids).detach())
        < relative_error(blind(ids), before(ids).detach()) / 5
    )


def test_the_model_computes_what_a_plain_one_with_its_tables_would(mixed):
    before, model, report = mixed
    assert set(report.replaced) == {"words", "tags", "places", "head"}
    assert report.replaced["head"].tied_to == "words"
    assert model.head.memory is model.words.memory and model.head.scheme is model.words.scheme
    assert stored_bytes(model) <= 20_000
    assert report.bytes_before - report.bytes_after == stored_bytes(before) - stored_bytes(model)
    assert all(name in repr(report) for name in report.replaced)
    twin = copy.deepcopy(before)
    with torch.no_grad():
        for name in report.replaced:
            matrix_of(twin, name).copy_(matrix_of(model, name))
    assert_matches(model(some_ids()), twin(some_ids()).detach(), roundings=8)
    assert not model.places(torch.tensor([2])).any()  # its padding row


def test_a_tied_table_gets_the_gradient_of_both_its_uses(mixed):
    model = copy.deepcopy(mixed[1])
    oracle = copy.deepcopy(model).double()
    model(some_ids()).square().sum().backward()
    with hw.backend("reference"):
        oracle(some_ids()).square().sum().backward()
    for actual, expected in zip(model.parameters(), oracle.parameters(), strict=True):
        assert_matches(actual.grad, expected.grad, roundings=30)


def test_a_tied_head_compiles_and_exports():
    model = nn.Sequential(nn.Embedding(200, 8), nn.Linear(8, 200))
    model[1].weight = model[0].weight
    hw.quantize(model, 400)
    ids = torch.arange(9)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(ids), model(ids))
    assert torch.equal(torch.export.export(model, (ids,)).module()(ids), model(ids))
    model.to("meta")  # as a GPU would, it takes a copy of the codes
    assert model[0]._constants is model[1]._constants


def test_a_padding_row_with_values_counts_as_it_is_read(on_the_reference):
    values = torch.randn(200, 8)
    ids = torch.randint(1, 20, (200, 4)) * torch.tensor([1, 1, 0, 0])
    padded, plain = (embedding(values, padding_idx=padding_idx) for padding_idx in (0, None))
    for table in (padded, plain):
        hw.quantize(table, 900, data=[ids])
    assert torch.equal(padded(ids), plain(ids))
    assert padded.padding_idx == 0


def test_torchs_default_dtype_and_device_change_nothing(on_the_reference):
    values = low_rank(200, 8)
    ids = torch.arange(200)
    usual, other = (embedding(values) for _ in range(2))
    hw.quantize(usual, 600, data=[ids])
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            hw.quantize(other, 600, data=[ids])
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(other(ids), usual(ids))


def test_training_the_codebooks_lowers_the_loss(on_the_reference):
    table = embedding(low_rank(500, 8))
    hw.quantize(table, 2000)
    ids = torch.arange(500)
    target = 2 * table(ids).detach() + 1
    optimizer = hw.optim.AdamW(table.parameters(), 0.05, weight_decay=0)
    for _ in range(150):
        optimizer.zero_grad()
        (table(ids) - target).square().mean().backward()
        optimizer.step()
    assert relative_error(table(ids), target) < 0.05


def test_data_changes_nothing_else_in_the_model(on_the_reference):
    model = nn.Sequential(nn.Embedding(500, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    model[0].requires_grad_(False)
    model[2].eval()
    statistics = copy.deepcopy(model[1].state_dict())
    batches = [torch.randint(500, (99,))]
    random_state = torch.get_rng_state()
    with torch.inference_mode():
        hw.quantize(model, 2000, data=batches)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [module.training for module in model] == [True, True, False, True]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not model[0].memory.weight.requires_grad
    torch.testing.assert_close(model[1].state_dict(), statistics, rtol=0, atol=0)


def test_a_batch_is_arguments_keywords_or_one_input(on_the_reference):
    values = low_rank(300, 8)
    ids = torch.randint(300, (40, 2))
    results = []
    for batch in (ids, (ids,), [ids], {"input": ids}):
        bag = nn.EmbeddingBag.from_pretrained(values.clone(), freeze=False, sparse=True)
        hw.quantize(bag, 1500, data=iter([batch]))
        results.append(bag(ids))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("values", "budget", "bound"),
    [
        (lambda: low_rank(700, 17).bfloat16(), 6000, 0.05),
        (lambda: torch.randn(5000, 1).double(), 5000, 0.06),
        (lambda: low_rank(40, 60), 4000, 0.5),
        (lambda: low_rank(700, 8) + 1000, 4000, 1e-4),
        (lambda: torch.randn(4, 8).repeat(200, 1), 1000, 1e-5),
        (lambda: torch.full((300, 8), 0.5), 500, 1e-9),
    ],
    ids=["odd", "one column", "few rows", "offset", "repeats", "constant"],
)
def test_odd_tables(on_the_reference, values, budget, bound):
    values = values()
    table = embedding(values)
    assert hw.quantize(table, budget).bytes_after <= budget
    assert table.weight.dtype == values.dtype
    assert relative_error(table.weight, values) < bound


def test_the_values_scale_changes_no_code(on_the_reference):
    values = low_rank(300, 4)
    results = []
    for scale in (2.0**-40, 1, 2.0**40):
        table = embedding(values * scale)
        hw.quantize(table, 1000)
        results.append(table.weight / scale)
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_state_loads_into_a_model_that_was_quantised_otherwise(mixed, tmp_path):
    _, model, _ = mixed
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    with torch.device("meta"):
        blank = Mixed().eval()
    hw.quantize(blank, "20kB")
    blank.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    other = Mixed().eval()
    hw.quantize(other, "5kB")
    with torch.inference_mode():
        safetensors.torch.load_model(other, tmp_path / "model.safetensors")
    assert torch.autograd.grad(other(some_ids()).sum(), other.words.memory.weight)[0].any()
    for loaded in (blank, other, pickle.loads(pickle.dumps(model))):
        assert torch.equal(loaded(some_ids()), model(some_ids()))
        assert stored_bytes(loaded) == stored_bytes(model)
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    of_tables = [each for name, each in stored.items() if name.endswith(("_extra_state", "memory.weight"))]
    assert sum(tensor.nbytes for tensor in of_tables) < stored_bytes(model) + 400


def test_another_tables_state_is_refused_and_changes_nothing(mixed):
    model = copy.deepcopy(mixed[1])
    expected = model(some_ids())
    hashed = nn.Embedding(300, 32)
    hw.compress(hashed, "4kB")
    for state, cause in (
        (model.tags.state_dict(), "codes for 300 rows"),
        (hashed.state_dict(), "codes for 300 rows"),
        ({"memory.weight": torch.ones(9)}, "only together"),
        (model.words.state_dict() | {"memory.weight": torch.ones(9)}, r"codebooks of \[9\]"),
    ):
        with pytest.raises(ValueError, match=cause):
            model.words.load_state_dict(state, strict=False)
    with pytest.raises(ValueError, match="scheme is Robe"):
        hashed.load_state_dict(model.words.state_dict())
    assert torch.equal(model(some_ids()), expected)


def test_what_cannot_be_coded_stays_and_counts(on_the_reference):
    model = nn.ModuleDict(
        {
            "coded": nn.Embedding(900, 8),
            "small": nn.Embedding(9, 8),
            "normed": nn.Embedding(200, 8, max_norm=1),
            "parametrized": nn.utils.parametrizations.weight_norm(nn.Embedding(200, 8)),
            "excluded": nn.Embedding(9000, 8),
            "linear": nn.Linear(100, 100),
        }
    )
    report = hw.quantize(model, 16_000, exclude="excluded")
    assert list(report.replaced) == ["coded"]
    assert {name.split(".")[0] for name in report.skipped} == {"small", "normed", "parametrized", "excluded"}
    assert report.replaced["coded"].bytes_after <= 16_000 - 4 * (72 + 1600 + 1800)
    assert not hw.quantize(nn.Embedding(900, 8), "1MB").replaced


def with_nan():
    table = nn.Embedding(500, 8)
    table.weight.data[7, 3] = torch.nan
    return table


@pytest.mark.parametrize(
    ("build", "settings", "cause"),
    [
        (Mixed, {"budget": 900}, "too small: with one bit for each row"),
        (lambda: nn.Embedding(500, 8, max_norm=1), {}, "no table can be quantised.*max_norm"),
        (with_nan, {}, "NaN"),
        (lambda: nn.Linear(99, 99), {}, "no plain Embedding"),
        (Mixed, {"include": "wrods"}, "matches none"),
        (Mixed, {"data": []}, "no batches"),
        (Mixed, {"data": some_ids()}, r"pass \[batch\]"),
        (Mixed, {"data": [(some_ids(), torch.ones(2))]}, "with no labels"),
        (Mixed, {"data": [some_ids(), torch.tensor([[999]])]}, "out of range"),
        (
            lambda: nn.Sequential(nn.Embedding(500, 8), nn.Threshold(99, 0)),
            {"data": [some_ids()]},
            "not depend",
        ),
    ],
)
def test_an_error_leaves_the_model_as_it_was(build, settings, cause):
    model = build()
    before = copy.deepcopy(model)
    with pytest.raises((TypeError, ValueError, IndexError), match=cause):
        hw.quantize(model, **{"budget": 5000} | settings)
    assert [type(module) for module in model.modules()] == [type(module) for module in before.modules()]
    assert model.training
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0, equal_nan=True)


def test_torchrecs_collections_keep_their_class_and_outputs(on_the_reference):
    torchrec = pytest.importorskip("torchrec")
    configs = [torchrec.EmbeddingBagConfig(400, 8, name=name, feature_names=[name]) for name in "ab"]
    bags = torchrec.EmbeddingBagCollection(configs, is_weighted=True)
    sequences = torchrec.EmbeddingCollection(
        [torchrec.EmbeddingConfig(400, 8, name="a", feature_names=["a"])]
    )
    ids = torch.randint(400, (30,))
    batch = torchrec.KeyedJaggedTensor(["a", "b"], ids, torch.rand(30), torch.tensor([5, 0, 10, 7, 7, 1]))
    for model, read in (
        (bags, lambda pooled: pooled.values()),
        (sequences, lambda found: found["a"].values()),
    ):
        expected = read(model(batch)).detach()
        kind = type(model)
        report = hw.quantize(model, stored_bytes(model) // 3, data=[batch])
        assert type(model) is kind and not report.skipped
        assert relative_error(read(model(batch)), expected) < 0.05


def test_a_table_of_clusters_spends_its_budget():
    """Its best shapes of codes are far apart in size, so one price for a byte leaves a fifth unspent."""
    values = torch.randn(200, 32)[torch.randint(200, (6000,))] + 0.3 * torch.randn(6000, 32)
    assert 18_500 < hw.quantize(embedding(values), 20_000).bytes_after <= 20_000
