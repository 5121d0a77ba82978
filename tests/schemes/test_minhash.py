import tracemalloc

import pytest
import torch

from hashweave.schemes import Signatures, minhash, minhash_signatures
from hashweave.schemes.hashing import GOLDEN, mix

SAMPLES = [[5, -2, 5], [], [2**63 - 1, 5], [-2, 9], [7]]


def test_signatures_follow_their_definition():
    def expected(id_, index):
        salt = mix(mix(3) + (index + 1) * GOLDEN)
        minimum = min(mix(number * GOLDEN % 2**64 ^ salt) for number, ids in enumerate(SAMPLES) if id_ in ids)
        return (minimum + 2**31) % 2**32 - 2**31

    signatures = minhash_signatures(SAMPLES, num_hashes=3, min_count=1, seed=3)
    assert signatures.ids.tolist() == [-2, 5, 7, 9, 2**63 - 1]
    assert signatures.minhashes.tolist() == [
        [expected(id_, k) for k in range(3)] for id_ in signatures.ids.tolist()
    ]


def test_every_form_and_batching_gives_the_same(monkeypatch):
    ids = torch.randint(40, (50, 3))
    expected = minhash_signatures(ids, max_ids=25)
    monkeypatch.setattr(minhash, "_SLICE", 7)
    ragged = (ids.flatten().int(), torch.arange(50) * 3)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(ids), batch_size=16)
    for samples in (
        ids,
        ids.numpy(),
        ids.tolist(),
        iter(ids),
        iter(ids.split(11)),
        ragged,
        [ragged],
        [list(ragged)],
        loader,
    ):
        assert minhash_signatures(samples, max_ids=25) == expected
    assert minhash_signatures(ids, max_ids=25, seed=1) != expected


def test_which_ids_get_a_signature():
    everything = minhash_signatures(SAMPLES, min_count=1)
    assert minhash_signatures(SAMPLES).ids.tolist() == [-2, 5]
    assert minhash_signatures(SAMPLES, padding_idx=5).ids.tolist() == [-2]
    first_three = minhash_signatures(SAMPLES, min_count=1, max_ids=3)
    assert first_three == Signatures(everything.ids[[0, 1, 4]], everything.minhashes[[0, 1, 4]])
    assert minhash_signatures([]).minhashes.shape == (0, 8)


def test_memory_does_not_grow_with_the_data():
    def peak(batches):
        tracemalloc.start()
        minhash_signatures((torch.randint(2**62, (5000, 10)) for _ in range(batches)), max_ids=1000)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert peak(60) < 1.2 * peak(6)


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (torch.rand(3, 2), "must be integers"),
        (torch.arange(3), r"\[samples, length\]"),
        ([1, 2, 3], "samples must be"),
        (([5, 6, 5], [0, 2]), "as tensors"),
        ([[torch.ones(2, 3).long(), torch.ones(2).long()]], "holds 2 tensors"),
        ([[[[1]]]], "3 dimensions"),
        ([["a"]], "must be integers"),
        ((torch.arange(3), torch.tensor([0, 4])), "offsets must"),
        ((torch.arange(3), torch.tensor([1, 2])), "offsets must"),
    ],
)
def test_bad_samples(samples, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        minhash_signatures(samples)


def test_unsorted_signatures_are_refused():
    with pytest.raises(ValueError, match="sorted"):
        Signatures(torch.tensor([2, 1]), torch.zeros(2, 4, dtype=torch.int32))
