import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hashweave as hw
from hashweave.schemes import Codes
from hashweave.schemes.hashing import GOLDEN, SLOT_MULTIPLIER, mix, table_salt
from tests.support import BACKENDS, assert_matches, assert_matches_oracle, grid

EXTREMES = [-(2**63), -1, 0, 1, 2**63 - 1]


def distinct_ids(count):
    return torch.cat([torch.tensor(EXTREMES), torch.randint(-(2**63), 2**63 - 1, (count,))])[:count]


def decoded(codebooks, codes, stages=None):
    """The definition: a sum over stages of the rows that the codes name, or of the last rows."""
    _, stage_count, chunks = codes.shape
    if stages is not None:
        codes = torch.where(torch.arange(stage_count)[:, None] < stages[:, None, None], codes, -1)
    rows = codebooks.detach().cpu().double()[torch.arange(stage_count)[:, None], torch.arange(chunks), codes]
    return rows.sum(1).flatten(1)


def embedding(scheme, dim, device="cpu"):
    return hw.nn.HashedEmbedding(scheme.new_memory(dim, device=device), dim, scheme=scheme)


def found_codes(layer, ids, bits, *feature):
    """[ids, codes]: with `2 ** bits` for a missing one. The table must be the scheme's first."""
    chunk = layer.embedding_dim // layer.scheme.chunks
    return layer.addresses(ids, *feature)[:, ::chunk] // chunk % (2**bits + 1)


@pytest.mark.parametrize("levels", [None, [0, 1, 2, 3], [1, 3]], ids=str)
def test_a_row_is_the_sum_of_the_codebook_rows_that_it_names(device, levels):
    codes = torch.randint(32, (101, 3, 2))
    stages = None if levels is None else torch.tensor(levels)[torch.randint(len(levels), (101,))]
    scheme = Codes(codes, 5, stages=stages)
    layer = embedding(scheme, 6, device)
    expected = decoded(scheme.codebooks(layer.memory), codes, stages)
    assert_matches(layer(torch.arange(101, device=device)), expected)


@pytest.mark.parametrize("shape", [(1, 1), (4, 2)], ids=str)
def test_an_id_is_the_sum_of_the_codebook_rows_that_it_names(device, shape):
    ids = distinct_ids(1500)
    codes = torch.randint(16, (1500, *shape))
    scheme = Codes.for_ids((ids, codes), 4, fingerprint_bits=16)
    layer = embedding(scheme, 6, device)
    codebooks = scheme.codebooks(layer.memory)
    assert_matches(layer(ids[:300].to(device)), decoded(codebooks, codes[:300]))
    default = decoded(codebooks, codes[:9], torch.zeros(9))
    assert_matches(layer(torch.arange(2, 11, device=device)), default)


@given(
    st.integers(1, 200),
    st.integers(1, 16),
    st.integers(1, 3),
    st.integers(0, 2),
    st.integers(0, 2),
    st.data(),
)
def test_any_rows_give_back_their_codes(rows, bits, chunks, min_stages, step, data):
    stages = min_stages + step * torch.tensor(
        data.draw(st.lists(st.integers(0, 3), min_size=rows, max_size=rows))
    )
    codes = torch.randint(2**bits, (rows, max(min_stages + 3 * step, 1), chunks))
    layer = embedding(Codes(codes, bits, stages=stages), chunks)
    expected = torch.where(torch.arange(codes.shape[1])[:, None] < stages[:, None, None], codes, 2**bits)
    assert torch.equal(found_codes(layer, torch.arange(rows), bits), expected.flatten(1))


@given(st.integers(0, 3000), st.integers(1, 16), st.integers(1, 2), st.integers(0, 16), st.integers(1, 7))
def test_any_ids_give_back_their_codes(count, bits, stages, fingerprint_bits, batches):
    ids = distinct_ids(count)
    codes = torch.randint(2**bits, (count, stages))
    parts = zip(ids.tensor_split(batches), codes.tensor_split(batches), strict=True)
    layer = embedding(Codes.for_ids(parts, bits, fingerprint_bits=fingerprint_bits), 1)
    assert torch.equal(found_codes(layer, ids, bits), codes)


def test_more_ids_than_one_run_stream_through_in_the_promised_size():
    ids = torch.arange(600_000) * 7919
    codes = ids % 64
    scheme = Codes.for_ids(zip(ids.split(50_000), codes.split(50_000), strict=True), 6, fingerprint_bits=4)
    layer = embedding(scheme, 1)
    assert torch.equal(found_codes(layer, ids, 6)[:, 0], codes)
    assert 1.08 < scheme.nbytes * 8 / (10 * len(ids)) < 1.13
    passes = found_codes(layer, ids[:100_000] + 1, 6) != 64
    assert float(passes.float().mean()) == pytest.approx(2**-4, abs=0.004)


@pytest.mark.parametrize("count", [10, 600_000])
@pytest.mark.parametrize("same_code", [False, True])
def test_a_repeated_id_is_named(count, same_code):
    batches = [(torch.arange(count) - 7, torch.zeros(count, dtype=torch.int64)), ([-5], [1 - same_code])]
    with pytest.raises(ValueError, match="id -5 stands twice in table 'a'"):
        Codes.for_ids({"a": batches}, 1)


def collection(device="cpu", dtype=None, **settings):
    tables = {
        "a": (torch.arange(20), torch.randint(4, (20, 2, 2))),
        "b": ([3, 9], torch.randint(8, (2, 2, 2))),
    }
    scheme = Codes.for_ids(tables, {"a": 2, "b": 3}, seed=5)
    memory = scheme.new_memory(10, dtype=dtype, device=device)
    return hw.nn.HashedEmbeddingCollection(
        memory, {"x": "b", "y": "a", "z": "b"}, 10, scheme=scheme, **settings
    )


def test_each_table_has_its_own_codes_and_codebooks():
    codes = {"a": torch.tensor([[[1]], [[0]]]), "b": torch.tensor([[[7]], [[2]]])}
    scheme = Codes.for_ids({name: ([4, 5], each) for name, each in codes.items()}, {"a": 1, "b": 3})
    layer = hw.nn.HashedEmbeddingCollection(scheme.new_memory(3), ["b", "a"], 3, scheme=scheme)
    with hw.backend("reference"):
        vectors = layer(torch.tensor([[4, 4], [5, 5]]))
        for index, name in enumerate("ba"):
            assert_matches(vectors[:, index], decoded(scheme.codebooks(layer.memory, name), codes[name]))
            assert torch.equal(layer.materialize(6, name)[4:], vectors[:, index])


@grid(
    device=BACKENDS,
    mode=["sum", "mean", "max"],
    sparse=[False, True],
    dtype=[torch.float32, torch.bfloat16, torch.float64],
    quick=[
        ("reference", "mean", True, torch.float64),
        ("numba", "sum", True, torch.bfloat16),
        (["numba", "triton"], "max", False, torch.float32),
    ],
)
def test_a_collection_matches_the_oracle(device, mode, sparse, dtype):
    layer = collection(device, dtype, mode=mode, sparse=sparse, padding_idx=4, scale=0.5)
    ids = torch.randint(25, (9, 3, 2))
    assert_matches_oracle(layer, ids, weights=torch.randn(ids.shape).to(dtype) if mode == "sum" else None)


@grid(
    device=BACKENDS,
    mode=["sum", "mean", "max"],
    shape=[(1, 1, 1), (1, 7, 7), (3, 2, 300), (5, 1, 16)],
    quick=[
        ("reference", ["mean", "max"], [(1, 1, 1), (1, 7, 7), (5, 1, 16)]),
        (["numba", "triton"], "sum", (3, 2, 300)),
    ],
)
def test_ragged_bags_of_rows_match_the_oracle(device, mode, shape):
    stages, chunks, dim = shape
    scheme = Codes(torch.randint(8, (70, stages, chunks)), 3, stages=stages * torch.randint(2, (70,)))
    layer = hw.nn.HashedEmbeddingBag(scheme.new_memory(dim, device=device), dim, scheme=scheme, mode=mode)
    for count, offsets in ((30, [0, 0, 1, 22]), (0, [0, 0]), (0, [])):
        weights = torch.randn(count) if mode == "sum" else None
        assert_matches_oracle(layer, torch.randint(70, (count,)), torch.tensor(offsets).long(), weights)


@pytest.mark.slow
def test_long_bags_and_large_outputs_match_the_oracle(real_device):
    scheme = Codes(torch.randint(8, (70, 2)), 3)
    layer = hw.nn.HashedEmbeddingBag(scheme.new_memory(64, device=real_device), 64, scheme=scheme)
    ids = torch.randint(70, (3000,), device=real_device)
    layer.memory.weight.data.random_(-99, 99)  # whole numbers, so that a long float32 sum is exact
    expected = torch.stack([bag.sum(0) for bag in layer.materialize(70)[ids].tensor_split([5, 2900])])
    assert torch.equal(layer(ids, torch.tensor([0, 5, 2900], device=real_device)), expected)
    assert_matches_oracle(layer.double(), ids.cpu(), torch.tensor([0, 5, 2900]))
    layer.float()
    ids = torch.randint(70, (100_000, 1), device=real_device)
    assert torch.equal(layer(ids), layer.materialize(70)[ids[:, 0]])


def test_an_id_past_the_rows_is_an_error():
    layer = embedding(Codes(torch.randint(4, (5, 3, 2)), 2), 6)
    for id_ in (-1, 5):
        with pytest.raises(IndexError, match=str(id_)):
            layer(torch.tensor([0, id_]))


def test_a_step_in_the_backward_trains_the_codebooks(real_device):
    fused = collection(real_device, sparse=True)
    plain = copy.deepcopy(fused)
    ids = torch.randint(25, (9, 3), device=real_device)
    hw.optim.SGD(fused.parameters(), lr=1.0).step_in_backward(fused)
    fused(ids).square().sum().backward()
    with hw.backend("reference"):
        plain(ids).square().sum().backward()
    assert_matches(fused.memory.weight, plain.memory.weight - plain.memory.weight.grad.to_dense())


def test_a_compiled_layer_gives_the_same_gradient():
    layer = collection()
    ids = torch.randint(25, (9, 3))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    grads = [
        torch.autograd.grad(call(ids).square().sum(), layer.memory.weight)[0] for call in (layer, compiled)
    ]
    assert torch.equal(*grads)


@pytest.mark.parametrize("kind", ["rows", "ids"])
def test_onnx_gives_the_same_vectors(kind):
    onnxruntime = pytest.importorskip("onnxruntime")
    ids = torch.arange(900) if kind == "rows" else distinct_ids(900)
    codes = torch.randint(32, (900, 3, 2))
    scheme = Codes(codes, 5, stages=ids % 4) if kind == "rows" else Codes.for_ids((ids[:800], codes[:800]), 5)
    layer = embedding(scheme, 8).eval()
    with hw.backend("reference"):
        program = torch.onnx.export(
            layer, (ids[:5],), dynamic_shapes=({0: "ids"},), dynamo=True, verbose=False
        )
        expected = layer(ids)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    assert_matches(torch.from_numpy(session.run(None, {"input": ids.numpy()})[0]), expected)
    for outside in (-1, 900) if kind == "rows" else ():
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, {"input": torch.tensor([outside]).numpy()})


def test_the_function_takes_a_layers_scheme():
    layer = embedding(Codes(torch.randint(4, (5, 3, 2)), 2), 6)
    ids = torch.arange(5)
    assert torch.equal(hw.functional.embedding(ids, layer.memory, 6, scheme=layer.scheme), layer(ids))
    with pytest.raises(ValueError, match=r"memory of 90 elements.*not one of 89"):
        hw.functional.embedding(ids, torch.ones(89), 6, scheme=layer.scheme)


def test_the_state_dict_holds_the_codes():
    for build, ids in (
        (collection, torch.randint(25, (9, 3))),
        (lambda: embedding(Codes(torch.randint(4, (5, 3, 2)), 2), 6), torch.arange(5)),
    ):
        saved = build()
        loaded = build()
        untouched = loaded.scheme
        before = copy.deepcopy(loaded)
        file = io.BytesIO()
        torch.save(saved.state_dict(), file)
        loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert torch.equal(loaded(ids), saved(ids))
        if ids.dim() == 1:  # another layer may have the same scheme
            assert torch.equal(hw.functional.embedding(ids, before.memory, 6, scheme=untouched), before(ids))


def test_the_first_format_of_rows():
    """Stored state_dicts hold exactly this."""
    layer = embedding(Codes([[1, 2, 3], [4, 5, 6], [7, 0, 1]], 3, stages=[3, 1, 2]), 4)
    header = [1, 9, 1, 4, 0, 4, 4, 0, 0x3FF0000000000000, 3, 0, 0]
    words = [3, 1, 3, 1, 1, 4, 64 * 9, 64 * 10, 0b01_00_10, 0, 0o074321, 0]
    assert layer.get_extra_state().tolist() == [*header, len(words), *words]


def test_the_documented_hash_finds_the_codes_of_ids():
    ids = distinct_ids(2000)
    codes = torch.randint(8, (2000, 2))
    scheme = Codes.for_ids({"ab": (ids, codes)}, 3, fingerprint_bits=5, seed=9)
    state = hw.nn.HashedEmbeddingCollection(scheme.new_memory(4), ["ab"], 4, scheme=scheme).get_extra_state()
    assert state[:18].tolist() == [1, 9, 1, 4, 0, 4, 4, 0, 0x3FF0000000000000, 2, 9, 1, 2, 97, 98, 3, 5, 3]
    shards = state[19:23].tolist()
    cells = int.from_bytes(state[23:].numpy().tobytes(), "little")
    for id_, (first, second) in zip(ids.tolist(), codes.tolist(), strict=True):
        key = mix(id_ ^ table_salt(9, "ab"))
        shard = (key >> 32) * 3 >> 32
        start = shards[shard] >> 8
        third = (shards[shard + 1] >> 8) - start
        word = (key ^ shards[shard] % 256 * GOLDEN) * SLOT_MULTIPLIER % 2**64
        value = 0
        for probe in range(3):
            cell = 3 * start + probe * third + ((word >> 48 - 16 * probe) % 2**16 * third >> 16)
            value ^= (cells >> 11 * cell) % 2**11
        assert value == first | second << 3 | key % 32 << 6


@pytest.mark.parametrize("kind", ["rows", "ids"])
def test_no_damage_to_a_state_leads_outside_its_words(kind):
    """On the reference backend, a read outside them would raise IndexError."""
    ids = torch.arange(70)
    codes = torch.randint(4, (70, 3))
    scheme = Codes(codes, 2, stages=ids % 4) if kind == "rows" else Codes.for_ids((ids, codes), 2)
    layer = embedding(scheme, 4)
    state = layer.get_extra_state()
    refusals = 0
    for place in range(9, len(state)):
        for change in (-1, 1, 2**8, 2**40, -(2**62)):
            damaged = state.clone()
            damaged[place] += change
            try:
                layer.set_extra_state(damaged)
            except ValueError:
                refusals += 1
                continue
            assert layer.addresses(ids[:64]).max() < layer.memory.weight.numel()
    assert refusals > 30


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Codes([0.5], 2), "codes must be integers"),
        (lambda: Codes([4], 2), "from 0 to 3, but they run from 4 to 4"),
        (lambda: Codes([-1], 2), "from 0 to 3"),
        (lambda: Codes([1], 17), "bits must be from 1 to 16"),
        (lambda: Codes([], 2), "need a row"),
        (lambda: Codes([[[[1]]]], 2), r"not \[1, 1, 1, 1\]"),
        (lambda: Codes([[1, 1]], 2, stages=[3]), "from 0 to 2 for each of 1 rows"),
        (lambda: Codes([[1] * 5] * 3, 2, stages=[0, 1, 5]), r"evenly spaced.*\[0, 1, 5\]"),
        (lambda: Codes([[[1, 1]]], 2).new_memory(5), "2 chunks cannot cut vectors of 5"),
        (lambda: Codes([1], 2).codebooks(torch.ones(7)), "does not hold 5"),
        (lambda: Codes.for_ids(([1, 2], [1]), 2), "of 1 ids"),
        (lambda: Codes.for_ids(([1.5], [1]), 2), "ids must be integers"),
        (lambda: Codes.for_ids(([1], [[1] * 5]), 7), "32 bits"),
        (lambda: Codes.for_ids([[1], [1]], 2), r"tuple \(ids, codes\)"),
        (lambda: Codes.for_ids(iter([]), 2), "read before"),
        (lambda: Codes.for_ids({}, 2), "no tables"),
        (lambda: Codes.for_ids({"a": ([1], [1]), "b": ([1], [[1, 1]])}, 2), "one count of stages"),
        (lambda: Codes.for_ids({"a": ([1], [1])}, {"b": 2}), "bits of table 'a'"),
        (lambda: embedding(Codes.for_ids({"a": ([1], [1])}, 2), 4), r"tables \['a'\]"),
        (lambda: hw.nn.HashedEmbedding(hw.Memory("1kB"), 4, scheme=Codes([1], 2)), r"new_memory\(4\)"),
        (
            lambda: hw.nn.HashedEmbeddingCollection(hw.Memory(numel=20), ["a"], 4, scheme=Codes([1], 2)),
            "for_ids",
        ),
        (lambda: hw.nn.HashedLinear(hw.Memory("1kB"), 4, 4, scheme=Codes([1], 2)), "scheme"),
    ],
)
def test_bad_arguments(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()
