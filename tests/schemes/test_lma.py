import pytest
import torch

import hashweave as hw
from hashweave.schemes import Lma, Robe, Signatures, minhash_signatures
from hashweave.schemes.hashing import GOLDEN, SLOT_MULTIPLIER, mix, table_salt
from tests.support import assert_matches_oracle

SIGNATURES = Signatures(
    torch.tensor([-4, 8, 2**62]), torch.tensor([[1, -2, 3, 4, 5], [1, -2, 3, 0, 5], [7] * 5]).int()
)


def embedding(scheme, dim=12, numel=1000, device="cpu"):
    return hw.nn.HashedEmbedding(hw.Memory(numel=numel, device=device), dim, scheme=scheme)


@pytest.mark.parametrize("hashes_per_chunk", [1, 2])
def test_the_share_of_common_chunks_rises_with_jaccard_similarity(hashes_per_chunk):
    pairs = 200
    shares = []
    similarities = [0, 0.2, 0.5, 0.8, 1]
    for similarity in similarities:
        common = round(20 * similarity)  # of the 20 samples that hold either id of a pair
        patterns = [[0, 1]] * common + [[0], [1]] * ((20 - common) // 2)
        samples = [[2 * pair + id_ for id_ in ids] for pair in range(pairs) for ids in patterns]
        scheme = Lma(minhash_signatures(samples, num_hashes=16), 4, hashes_per_chunk=hashes_per_chunk)
        starts = embedding(scheme, 32, 10**6).addresses(torch.arange(2 * pairs))[:, ::4]
        shares.append(float((starts[::2] == starts[1::2]).float().mean()))
    assert shares == sorted(set(shares))
    assert shares == pytest.approx([similarity**hashes_per_chunk for similarity in similarities], abs=0.04)


def test_the_kernels_read_the_documented_addresses(device):
    layer = embedding(Lma(SIGNATURES, 4, seed=5), device=device)
    layer.memory.weight.data.copy_(torch.arange(1, 1001))

    def element(minhashes, j):
        word = table_salt(5, "") % 2**64
        band = j // 4 % 2
        for minhash in minhashes[2 * band : 2 * band + 2]:
            word = mix((word ^ minhash % 2**32) + GOLDEN)
        code = (word ^ j // 4 * GOLDEN % 2**64) * SLOT_MULTIPLIER % 2**64 * 500 >> 64
        return (code // 2 * 4 + j % 4 + 1) * (-1) ** code

    expected = [[element(minhashes, j) for j in range(12)] for minhashes in SIGNATURES.minhashes.tolist()]
    assert layer(SIGNATURES.ids.to(device)).tolist() == expected
    pinned = [[712, 940, 636], [712, 164, 636], [788, 36, 956]]
    assert layer.addresses(SIGNATURES.ids.to(device))[:, ::4].tolist() == pinned


@pytest.mark.parametrize("signatures", [SIGNATURES, minhash_signatures([])], ids=repr)
def test_an_id_without_a_signature_has_its_own_hash(device, signatures):
    layer = embedding(Lma(signatures, 4, seed=5), device=device)
    ids = torch.tensor([-(2**63), -5, -3, 0, 1, 7, 9, 2**63 - 1], device=device)
    assert torch.equal(layer(ids), hw.functional.embedding(ids, layer.memory, 12, scheme=Robe(4, seed=5)))


def test_an_own_hash_that_looks_like_a_row_is_moved_away(device):
    def id_with_key(key):
        for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
            key = (key ^ key >> shift ^ key >> 2 * shift) * pow(factor, -1, 2**64) % 2**64
        return ((key ^ table_salt(5, "") % 2**64) + 2**63) % 2**64 - 2**63

    layer = embedding(Lma(SIGNATURES, 4, seed=5), device=device)
    ids, twins = (
        torch.tensor([id_with_key(key) for key in keys], device=device) for keys in ((3, 4), (2**64 - 4, 4))
    )
    assert torch.equal(layer(ids), hw.functional.embedding(twins, layer.memory, 12, scheme=Robe(4, seed=5)))


def collection(device="cpu", **settings):
    samples = torch.randint(30, (40, 3))
    scheme = Lma({"a": minhash_signatures(samples[:, :1]), "b": minhash_signatures(samples[:, 1:])}, 4)
    features = {"first": "b", "second": "c", "third": "a", "fourth": "b"}
    memory = hw.Memory(numel=400, width=4, device=device)
    return hw.nn.HashedEmbeddingCollection(memory, features, 22, scheme=scheme, **settings)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_collection_matches_the_oracle(device, sparse):
    layer = collection(device, sparse=sparse)
    assert_matches_oracle(layer, torch.randint(-3, 35, (9, 4, 1 + 2 * sparse)))


def test_each_table_has_its_own_signatures():
    signatures = {"a": SIGNATURES, "b": Signatures(torch.tensor([0, 3]), SIGNATURES.minhashes[[2, 0]])}
    layer = hw.nn.HashedEmbeddingCollection(hw.Memory("1MB"), ["a", "b", "c"], 12, scheme=Lma(signatures))
    with hw.backend("reference"):
        a, b, c = layer(torch.tensor([[-4, 3, -4]]))[0]
        assert torch.equal(layer.materialize(4, "b")[3], b)
    assert torch.equal(a, b)
    assert not (a == c).any()


def test_the_state_dict_holds_the_signatures():
    saved = collection()
    ids = torch.randint(30, (9, 4, 1))
    loaded = hw.nn.HashedEmbeddingCollection(
        hw.Memory(numel=400, width=4), dict(zip(saved.features, "bcab", strict=True)), 22
    )
    loaded.load_state_dict(saved.state_dict())
    assert len({loaded.scheme, saved.scheme}) == 1
    assert torch.equal(loaded(ids), saved(ids))


def test_first_format_of_the_state():
    """Stored state_dicts hold exactly this."""
    signatures = Signatures(torch.tensor([-4]), torch.tensor([[1, 2, -1]], dtype=torch.int32))
    layer = hw.nn.HashedEmbeddingCollection(hw.Memory("1kB"), ["ab"], 8, scheme=Lma(signatures, seed=5))
    state = [1, 2, 1, 8, 5, 4, 4, 1, 0x3FF0000000000000, 2, 1, 2, 97, 98, 1, -4, 3, 2 << 32 | 1, 2**32 - 1]
    assert layer.get_extra_state().tolist() == state
    for damaged in (state[:-1], [*state, 0]):
        with pytest.raises(ValueError, match="damaged"):
            layer.set_extra_state(torch.tensor(damaged))


def test_the_function_takes_a_layers_scheme():
    layer = embedding(Lma(SIGNATURES, 4))
    assert torch.equal(
        hw.functional.embedding(SIGNATURES.ids, layer.memory, 12, scheme=layer.scheme), layer(SIGNATURES.ids)
    )


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Lma(torch.arange(5)), "from minhash_signatures"),
        (lambda: Lma(SIGNATURES, hashes_per_chunk=6), "only 5 hashes"),
        (lambda: Lma({"a": SIGNATURES, "b": minhash_signatures([])}), "one number of hashes"),
        (lambda: Lma(SIGNATURES), "dict of table to signatures"),
        (lambda: Lma({"c": SIGNATURES}), r"signatures for \['c'\]"),
    ],
)
def test_bad_arguments(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        hw.nn.HashedEmbeddingCollection(hw.Memory("1kB"), ["a", "b"], 8, scheme=make())
