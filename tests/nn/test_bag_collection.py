import copy
import warnings

import pytest
import torch

import hashweave as hw
from tests.support import BACKENDS, Jagged, assert_matches, grid, is_interpreted, run_python, table

MIXED = [table("a", 24, features=["x", "y"]), table("b", 6, "mean"), table("c", 24, "mean"), table("d", 10)]
ALIKE = [table("a", 8, "mean", ["x", "y"]), table("b", 8, "mean")]
SHARING = [table("a", 8, features=["x", "y"]), table("b", 4, features=["x"])]


def draw_bags(tables, batch, longest):
    """In another order than the tables', and with a key that none reads."""
    keys = ["unread", *{name: 0 for each in tables[::-1] for name in each.feature_names or [each.name]}]
    lengths = torch.randint(longest + 1, (len(keys), batch)).tolist()
    return {
        key: [torch.randint(20, (n,)).tolist() for n in row] for key, row in zip(keys, lengths, strict=True)
    }


def table_by_table(layer, bags, weights):
    """In float64 on the reference. Returns the output, and the memory's weight that it came from."""
    oracle = copy.deepcopy(layer).to("cpu", torch.float64)
    counts = [sum(map(len, each)) for each in bags.values()]
    shares = {} if weights is None else dict(zip(bags, weights.split(counts), strict=True))
    outputs = []
    with hw.backend("reference"):
        for config in layer.embedding_bag_configs():
            for name in config.feature_names or [config.name]:
                one = Jagged({name: bags[name]})
                outputs.append(
                    oracle.embedding_bags[config.name](one.values(), one.offsets(), shares.get(name))
                )
    return torch.cat(outputs, 1), next(oracle.parameters())


COLLECTIONS = {
    "mixed": (MIXED, {}),
    "sparse": (MIXED, {"sparse": True, "scale": 0.5, "scheme": hw.schemes.Robe(8)}),
    "weighted": ([MIXED[0], MIXED[3]], {"is_weighted": True}),
    "alike": (ALIKE, {}),
    "sharing": (SHARING, {"is_weighted": True}),
}
BAG_SIZES = {"short": (5, 3), "empty": (0, 0), "long": (3, 400)}  # the batch, and the longest bag


@grid(
    device=BACKENDS,
    collection=COLLECTIONS,
    sizes=BAG_SIZES,
    quick=[
        ("reference", list(COLLECTIONS), "short"),
        ("reference", "mixed", "empty"),
        ("numba", "mixed", "long"),
        ("numba", ["sparse", "weighted"], "short"),
        ("numba", ["alike", "sharing"], ["short", "empty"]),
        ("triton", ["sparse", "weighted", "sharing"], "short"),
        ("triton", "mixed", ["short", "empty"]),
    ],
)
def test_it_equals_its_tables_read_one_by_one(device, collection, sizes):
    tables, settings = COLLECTIONS[collection]
    batch, longest = BAG_SIZES[sizes]
    if is_interpreted(device) and longest > 100 and settings:
        pytest.skip("the interpreter is slow")
    memory = hw.Memory(numel=1003, device=device)
    layer = hw.nn.HashedEmbeddingBagCollection(tables, memory, **settings)
    bags = draw_bags(tables, batch, longest)
    weights = torch.randn(len(Jagged(bags).values()))
    given = weights.to(device, copy=True).requires_grad_()
    oracle_weights = weights.double().requires_grad_() if layer.is_weighted() else None
    expected, oracle_memory = table_by_table(layer, bags, oracle_weights)
    output = layer(Jagged(bags, device, given)).values()
    assert_matches(output, expected)
    grad = torch.randn(output.shape)
    output.backward(grad.to(device))
    expected.backward(grad.double())
    assert memory.weight.grad.is_sparse == settings.get("sparse", False)
    assert_matches(memory.weight.grad, oracle_memory.grad.to_dense())
    if layer.is_weighted():
        assert_matches(given.grad, oracle_weights.grad)


def test_mixed_tables_take_one_launch_and_compile():
    layer = hw.nn.HashedEmbeddingBagCollection(MIXED, hw.Memory("4kB"))
    jagged = Jagged(draw_bags(MIXED, 4, 3))
    with torch.profiler.profile() as profile:
        expected = layer(jagged).values()
    assert [event.name for event in profile.events() if "hashweave" in event.name] == ["hashweave::gather"]
    output = torch.compile(lambda: layer(jagged).values(), backend="aot_eager", fullgraph=True)()
    assert torch.equal(output, expected)
    weight = next(layer.parameters())
    assert_matches(*(torch.autograd.grad(each.square().sum(), weight)[0] for each in (output, expected)))


def test_mixed_tables_step_in_the_backward(device):
    layer = hw.nn.HashedEmbeddingBagCollection(MIXED, hw.Memory("4kB", device=device))
    twin = copy.deepcopy(layer)
    jagged = Jagged(draw_bags(MIXED, 4, 3), device)
    hw.optim.RowwiseAdagrad(layer.parameters()).step_in_backward(layer)
    for each in (layer, twin):
        each(jagged).values().sin().sum().backward()
    hw.optim.RowwiseAdagrad(twin.parameters()).step()
    assert_matches(next(layer.parameters()), next(twin.parameters()))


def test_vectors_follow_the_tables_names_and_the_loaded_state():
    layer = hw.nn.HashedEmbeddingBagCollection(MIXED, hw.Memory("4kB"))
    jagged = Jagged(draw_bags(MIXED, 4, 3))
    expected = layer(jagged)
    memory = copy.deepcopy(layer.embedding_bags["a"].memory)
    reordered = hw.nn.HashedEmbeddingBagCollection(MIXED[::-1], memory, scheme=hw.schemes.Robe(seed=2**32))
    loaded = hw.nn.HashedEmbeddingBagCollection(MIXED, hw.Memory("4kB"), scheme=hw.schemes.Robe(2, seed=5))
    loaded.load_state_dict(layer.state_dict())
    for other in (reordered, loaded):
        assert all(torch.equal(other(jagged)[key], expected[key]) for key in "xybcd")
    alone = hw.nn.HashedEmbeddingBag(memory, 10, scale=3, include_last_offset=True)
    layer.embedding_bags["d"].load_state_dict(alone.state_dict())
    assert_matches(layer(Jagged({key: [[1]] for key in "xybcd"}))["d"], alone(torch.tensor([[1]])))


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda make: make([]), "at least one table"),
        (lambda make: make([table("a", 4), table("a", 8)]), r"\['a'\] stand twice"),
        (lambda make: make([table("a", 4, "none")]), "sum or mean"),
        (lambda make: make(ALIKE, is_weighted=True), "pool by sum"),
        (lambda make: make(ALIKE)(Jagged({"x": [[1]], "b": [[1]]})), r"\['y'\] must each stand once"),
        (
            lambda make: make(SHARING)(Jagged({"x": [[1]], "y": [[1]]}).values()),
            "must be a KeyedJaggedTensor",
        ),
        (lambda make: make(SHARING, is_weighted=True)(Jagged({"x": [[1]], "y": [[1]]})), "has no weights"),
    ],
)
def test_bad_input(use, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        use(
            lambda tables, **settings: hw.nn.HashedEmbeddingBagCollection(
                tables, hw.Memory("1kB"), **settings
            )
        )


def test_it_does_not_import_torchrec():
    result = run_python("""
        import sys
        import hashweave as hw
        from tests.support import Jagged, table

        layer = hw.nn.HashedEmbeddingBagCollection([table("a", 4), table("b", 8)], hw.Memory("1kB"))
        output = layer(Jagged({"a": [[1]], "b": [[2, 3]]}))
        print(output.keys(), output.length_per_key(), list(output["b"].shape), "torchrec" in sys.modules)
    """)
    assert result.stdout.strip() == "['a', 'b'] [4, 8] [1, 8] False", result.stderr


@pytest.fixture
def torchrec():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pytest.importorskip("torchrec.models.dlrm")
    return pytest.importorskip("torchrec")


def keyed_jagged(torchrec, bags):
    jagged = Jagged(bags)
    return torchrec.KeyedJaggedTensor.from_offsets_sync(jagged.keys(), jagged.values(), jagged.offsets())


def configs_of(torchrec, tables, rows=(2000,) * 4):
    return [
        torchrec.EmbeddingBagConfig(
            num_embeddings=count,
            embedding_dim=each.embedding_dim,
            name=each.name,
            feature_names=list(each.feature_names),
            pooling=torchrec.PoolingType[each.pooling.upper()],
        )
        for each, count in zip(tables, rows, strict=False)
    ]


def full_twin(torchrec, layer):
    """TorchRec's own collection, with the same vectors."""
    twin = torchrec.EmbeddingBagCollection(layer.embedding_bag_configs())
    for name, full in twin.embedding_bags.items():
        source = layer.embedding_bags[name]
        is_hashed = hasattr(source, "materialize")
        full.weight.data.copy_(source.materialize(full.num_embeddings) if is_hashed else source.weight)
    return twin


@pytest.mark.parametrize("tables", [MIXED, SHARING])
def test_it_answers_as_torchrec_s_collection(torchrec, tables):
    layer = hw.nn.HashedEmbeddingBagCollection(configs_of(torchrec, tables), hw.Memory("4kB"))
    jagged = keyed_jagged(torchrec, draw_bags(tables, 6, 3))
    output = layer(jagged)
    expected = full_twin(torchrec, layer)(jagged)
    assert type(output) is torchrec.KeyedTensor
    assert (output.keys(), output.length_per_key()) == (expected.keys(), expected.length_per_key())
    assert_matches(output.values(), expected.values())


CLICK_TABLES = [
    table("a", 16, features=["x", "y"]),
    table("b", 16, "mean", ["b"]),
    table("c", 16, "sum", ["c"]),
]


def click_model(torchrec, name, collection):
    cross = {"dcn_num_layers": 2, "dcn_low_rank_dim": 4} if name == "DLRM_DCN" else {}
    sizes = {"dense_in_features": 3, "dense_arch_layer_sizes": [16], "over_arch_layer_sizes": [16, 1]}
    return getattr(torchrec.models.dlrm, name)(collection, **sizes, **cross)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("name", ["DLRM", "DLRM_DCN"])
def test_it_trains_inside_torchrec_s_models(torchrec, name, compressed):
    configs = configs_of(torchrec, CLICK_TABLES, (2000, 9000, 20))
    if compressed:
        model = click_model(torchrec, name, torchrec.EmbeddingBagCollection(configs))
        report = hw.compress(model, "20kB", include=torchrec.EmbeddingBagCollection)
        assert len(report.replaced) == 2  # the third is too small to gain
    else:
        model = click_model(torchrec, name, hw.nn.HashedEmbeddingBagCollection(configs, hw.Memory("20kB")))
    layer = model.sparse_arch.embedding_bag_collection
    assert type(layer) is hw.nn.HashedEmbeddingBagCollection
    bags = draw_bags(CLICK_TABLES, 64, 2)
    inputs = torch.randn(64, 3), keyed_jagged(torchrec, bags)
    twin = copy.deepcopy(model)
    twin.sparse_arch.embedding_bag_collection = full_twin(torchrec, layer)
    assert_matches(model(*inputs), twin(*inputs), roundings=4)

    labels = torch.tensor([[float(sum(bag) % 2)] for bag in bags["x"]])
    optimizer = hw.optim.RowwiseAdagrad(layer.parameters(), lr=0.1)
    optimizer.step_in_backward(layer)
    losses = []
    for _ in range(60):
        losses.append(torch.nn.functional.binary_cross_entropy_with_logits(model(*inputs), labels))
        losses[-1].backward()
        optimizer.step()
        model.zero_grad()
    assert losses[-1] < 0.7 * losses[0]


def test_a_state_whose_tables_were_compressed_one_by_one_loads(torchrec):
    """There each table has a chunk of its own."""
    configs = configs_of(torchrec, MIXED, (2000, 9000, 500, 4000))
    old, new = (torchrec.EmbeddingBagCollection(configs) for _ in range(2))
    new.load_state_dict(old.state_dict())
    reports = [hw.compress(each, "200kB").replaced.values() for each in (old.embedding_bags, new)]
    for before, after in zip(*reports, strict=True):
        assert after.scale == before.scale
        assert after.fit_error < 1.1 * before.fit_error
    new.load_state_dict(old.state_dict())
    jagged = keyed_jagged(torchrec, draw_bags(MIXED, 6, 3))
    assert_matches(new(jagged).values(), old(jagged).values())


@pytest.mark.parametrize("stray", [-1, 500])
def test_an_id_past_a_compressed_table_s_rows_stays_an_error(torchrec, stray):
    layer = torchrec.EmbeddingBagCollection(configs_of(torchrec, MIXED, (2000, 9000, 500, 4000)))
    hw.compress(layer, "20kB")
    bags = {"unread": [[-5], []], "x": [[1999], []], "y": [[], []], "b": [[], [8999]], "d": [[3999], [0]]}
    layer(keyed_jagged(torchrec, bags | {"c": [[499], []]}))
    with pytest.raises(IndexError, match=f"'c' has {stray}, and 500 rows"):
        layer(keyed_jagged(torchrec, bags | {"c": [[stray], []]}))


def test_a_table_s_hooks_and_new_memory_are_honoured():
    layer = hw.nn.HashedEmbeddingBagCollection(MIXED, hw.Memory("4kB"))
    jagged = Jagged({key: [[1]] for key in "xybcd"})
    before = layer(jagged)
    layer.embedding_bags["d"].register_forward_hook(lambda module, inputs, output: 2 * output)
    layer.embedding_bags["b"].memory = hw.Memory("1kB")
    after = layer(jagged)
    assert torch.equal(after["d"], 2 * before["d"])
    assert torch.equal(after["b"], layer.embedding_bags["b"](torch.tensor([[1]])))
    assert torch.equal(after["c"], before["c"])


def test_an_input_with_inverse_indices(torchrec):
    layer = hw.nn.HashedEmbeddingBagCollection(configs_of(torchrec, SHARING), hw.Memory("4kB"))
    jagged = torchrec.KeyedJaggedTensor(
        ["y", "x"],
        torch.tensor([5, 6, 7, 8]),
        lengths=torch.tensor([2, 1, 1]),
        stride_per_key_per_rank=[[1], [2]],
        inverse_indices=(["y", "x"], torch.tensor([[0, 0, 0], [1, 0, 1]])),
    )
    spelled_out = keyed_jagged(torchrec, {"y": [[5, 6]] * 3, "x": [[8], [7], [8]]})
    assert_matches(layer(jagged).values(), layer(spelled_out).values())
