import torch

from hashweave.models.retrieval.encoders import MeanEncoder, TransformerEncoder
from hashweave.models.retrieval.sampled_softmax import LogSumExp, NegativeSampler

LENGTHS = torch.tensor([2, 50, 0, 13, 1, 12])


def test_the_log_sum_exp_and_its_gradient():
    queries, items = (torch.randn(count, 4, dtype=torch.float64, requires_grad=True) for count in (5, 7))
    offsets = torch.randn(2, 7, dtype=torch.float64).index_fill(1, torch.tensor([3]), -1e4)
    owners = torch.tensor([0, 0, 1, 1, 1])
    results = [
        LogSumExp.apply(queries, items, offsets, owners),
        (queries @ items.T + offsets[owners]).logsumexp(1),
    ]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(
        *(torch.autograd.grad(own.square().sum(), [queries, items]) for own in results)
    )


def test_sampled_negatives_estimate_the_whole_sum():
    counts = 1e4 / torch.arange(1.0, 10_001)
    sampler = NegativeSampler(counts, torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)
    draws = [sampler.draw(generator) for _ in range(100)]
    for values in (counts, torch.ones_like(counts)):
        estimates = torch.stack([values[drawn] @ (-logs).exp() for drawn, logs in draws])
        torch.testing.assert_close(estimates.mean(), values.sum(), rtol=0.01, atol=0)


def test_the_transformer_reads_only_the_earlier_items_of_one_history(monkeypatch):
    monkeypatch.setattr("hashweave.models.retrieval.encoders._DROPOUT", 0)
    encoder = TransformerEncoder(5).double()
    items = torch.randn(int(LENGTHS.sum()), 5, dtype=torch.float64)
    queries = encoder.queries(items, LENGTHS, torch.Generator())
    prefixes = [own[:end] for own in items.split(LENGTHS.tolist()) for end in range(1, len(own))]
    expected = torch.cat([encoder(own[None], torch.tensor([len(own)])) for own in prefixes])
    torch.testing.assert_close(queries.vectors, expected, rtol=1e-6, atol=1e-6)
    assert all(
        items[target - 1].equal(own[-1]) for target, own in zip(queries.targets, prefixes, strict=True)
    )


def test_no_target_is_part_of_the_mean_that_predicts_it():
    lengths = LENGTHS[LENGTHS > 1]
    items = torch.eye(int(lengths.sum()))
    queries = MeanEncoder(len(items)).queries(items, lengths, torch.Generator().manual_seed(0))
    owners = torch.repeat_interleave(lengths)
    is_in_another_group = queries.askers[:, None] != queries.askers
    assert queries.vectors[queries.askers].equal(((owners[:, None] == owners) & is_in_another_group).float())
    assert queries.vectors.any(1).all() and queries.owners[queries.askers].equal(owners)
