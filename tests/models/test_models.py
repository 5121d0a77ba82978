import copy

import pytest
import torch

import hashweave as hw
from hashweave.models.networks.dcn import DcnV2
from hashweave.models.networks.deepfm import DeepFm
from hashweave.models.networks.dlrm import Dlrm
from hashweave.models.numbers import NumberTransform
from hashweave.ops import networks
from tests.support import fit


def with_head(network):
    network.head = torch.nn.Linear(network.width, 1)
    return network


def align_to(step, monkeypatch):
    """Treat every dtype as those of 16 bits, or none."""
    monkeypatch.setattr(networks, "_FUSED_DTYPES", (torch.float32, torch.float64) if step == 8 else ())


def test_numbers_are_standardised_over_all_batches():
    numbers = torch.stack(
        [torch.randn(999).exp(), torch.full((999,), 12345.678), torch.full((999,), torch.nan)], 1
    )
    numbers[:150, 0] = torch.nan
    transform = NumberTransform(3)
    fit(transform, *numbers.split(100))
    logs, result = numbers[150:, 0].log1p(), transform(numbers)
    torch.testing.assert_close(result[150:, 0], (logs - logs.mean()) / logs.std(correction=0))
    assert not result[:150, 0].any()
    assert not result[:, 1:3].any()
    assert torch.equal(result[:, 3:], numbers.isnan().float())


def test_dlrm_feeds_each_pair_once_in_the_papers_order():
    network, seen = with_head(Dlrm(2, 3, 4, bottom=[8], top=[8])), []
    network.top.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    inputs, vectors = torch.randn(1, 2), torch.randn(1, 3, 4)
    network(inputs, vectors)
    rows = [network.bottom(inputs)[0], *vectors[0]]
    pairs = torch.stack([rows[i] @ rows[j] for i in range(4) for j in range(i)])
    torch.testing.assert_close(seen[0][0], torch.cat([rows[0], pairs]))


@pytest.mark.parametrize("alignment", [1, 8])
@pytest.mark.parametrize(("layers", "rank"), [(1, 3), (2, 3), (2, 8), (3, 1), (4, 64)])
def test_dcn_crosses_with_the_first_layer(layers, rank, alignment, monkeypatch):
    align_to(alignment, monkeypatch)
    network = with_head(DcnV2(1, 3, 4, cross_layers=layers, cross_rank=rank, top=[4])).double()
    crossed = first = torch.randn(6, 13, dtype=torch.float64, requires_grad=True)
    for layer in network.cross:
        crossed = first * layer(crossed) + crossed
    expected = network.head(torch.cat([crossed, network.deep(first)], 1))[:, 0]
    logits, leaves = network(first[:, :1], first[:, 1:].view(6, 3, 4)), [first, *network.parameters()]
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-12)
    grads = (torch.autograd.grad(own.square().sum(), leaves) for own in (logits, expected))
    torch.testing.assert_close(*grads, rtol=0, atol=1e-11)


@pytest.mark.parametrize("inputs", [0, 3])
@pytest.mark.parametrize("network", ["dcn", "dlrm"])
def test_widths_padded_for_16_bits_change_nothing(network, inputs, real_device, monkeypatch):
    model = with_head(
        Dlrm(inputs, 3, 4, bottom=[8], top=[8])
        if network == "dlrm"
        else DcnV2(inputs, 3, 4, cross_rank=3, top=[8])
    )
    model, padded = model.to(real_device), copy.deepcopy(model).to(real_device)
    numbers, vectors = torch.randn(9, inputs, device=real_device), torch.randn(9, 3, 4, device=real_device)
    (expected := model(numbers, vectors)).square().sum().backward()
    with torch.autocast(real_device, torch.bfloat16):
        torch.testing.assert_close(model(numbers, vectors.bfloat16()), expected, rtol=0, atol=0.03)
    align_to(8, monkeypatch)
    (logits := padded(numbers, vectors)).square().sum().backward()
    torch.testing.assert_close(logits, expected)
    for own, other in zip(padded.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(own.grad, other.grad)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("kind", [DcnV2, Dlrm])
def test_fused_networks_match_the_reference(kind, outputs, triton_device, monkeypatch):
    align_to(8, monkeypatch)
    network = kind(3, 2, 4, top=[5])
    network.head = torch.nn.Linear(network.width, outputs)
    network.to(triton_device, torch.float64)
    numbers = torch.randn(2, 3, dtype=torch.float64, device=triton_device)
    vectors = torch.randn(2, 2, 4, dtype=torch.float64, device=triton_device, requires_grad=True)
    results = []
    for backend in ("auto", "reference"):
        with hw.backend(backend):
            logits = network(numbers, vectors)
            results.append(
                (logits, torch.autograd.grad(logits.square().sum(), [vectors, *network.parameters()]))
            )
    torch.testing.assert_close(*results)


def test_deepfm_adds_the_dot_product_of_every_pair():
    network = DeepFm(1, 4, 3, top=[5])
    network.add_head(1)
    inputs, vectors = torch.randn(6, 1), torch.randn(6, 4, 3)
    dots = (vectors @ vectors.mT).tril(-1).sum((1, 2))
    expected = (
        network.head(network.deep(torch.cat([inputs, vectors.flatten(1)], 1)))[:, 0] + 4 / 6**0.5 * dots
    )
    torch.testing.assert_close(network(inputs, vectors), expected)
