"""HashedLinear's matrix, arguments and state."""

import copy
import io

import pytest
import safetensors.torch
import torch

import hashweave as hw
from hashweave.schemes import Robe, Tiles
from tests.schemes.test_robe import counting_memory, documented_chunks
from tests.support import assert_matches

RZ_NUMBERS = [2038074743, 634329019, 1825252241, 871205357]
PINNED = [[72289, 37393, -81105, 68289, -97665], [92913, -73457, 15201, -76529, -47937]]


def test_pinned_tiles(device):
    """Saved models depend on these. They must never change."""
    layer = hw.nn.HashedLinear(
        counting_memory(100_000, device), 70, 40, scheme=Tiles(32, 16, seed=7), scale=1
    )
    assert layer.materialize()[::32, ::16].tolist() == PINNED
    assert layer.get_extra_state().tolist() == [1, 5, 1, 70, 7, 16, 16, 1, 0x3FF << 52, 40, 32]


def test_tiles_follow_the_documented_formula():
    layer = hw.nn.HashedLinear(counting_memory(1000), 11, 7, scheme=Tiles(3, 4, align=5, seed=-9), scale=1)
    for row, values in enumerate(layer.materialize().tolist()):
        starts = documented_chunks(row // 3, -9, "", 3, (1000 - 12) // 5 + 1, 5)
        places = [(starts[column // 4], row % 3 * 4 + column % 4) for column in range(11)]
        assert values == [start + within if start > 0 else start - within for start, within in places]
    assert torch.equal(layer.addresses(), layer.materialize().abs().long() - 1)


@pytest.mark.parametrize(
    ("numel", "shape", "tile"),
    [
        (2**16, (500, 65), (64, 64, 16)),
        (2**16 - 1, (500, 500), (32, 32, 16)),
        (256, (500, 500), (16, 16, 16)),
        (8, (5, 1), (1, 8, 8)),
    ],
)
def test_default_tiles_suit_the_matrix_and_the_memory(numel, shape, tile):
    scheme = hw.nn.HashedLinear(hw.Memory(numel=numel), *shape).scheme
    assert (scheme.rows, scheme.columns, scheme.align) == tile


@pytest.mark.parametrize("in_features", [30, 2000])
def test_a_fresh_layer_spreads_as_torchs(in_features):
    ours = hw.nn.HashedLinear(hw.Memory("4MB"), in_features, 3000)
    theirs = torch.nn.Linear(in_features, 3000)
    torch.testing.assert_close(ours.materialize().std(), theirs.weight.std(), rtol=0.02, atol=0)
    torch.testing.assert_close(ours.bias.std(), theirs.bias.std(), rtol=0.05, atol=0)


def test_layers_on_one_memory_differ():
    memory = hw.Memory("1MB")
    first, second = (hw.nn.HashedLinear(memory, 256, 256) for _ in range(2))
    assert (first.addresses() == second.addresses()).float().mean() < 0.1


def test_a_head_tied_to_an_embedding(device):
    embedding = hw.nn.HashedEmbedding(hw.Memory("8kB", device=device), 50, scale=3)
    head = hw.nn.HashedLinear(embedding.memory, 50, 90, False, scheme=embedding.scheme, scale=embedding.scale)
    assert torch.equal(head.materialize(), embedding.materialize(90))


def build(kind, memory):
    if kind in ("chunked", "tiled"):
        return hw.compat.rz_linear(memory, RZ_NUMBERS, 20, 30, chunk=16, tiled=kind == "tiled")
    return hw.nn.HashedLinear(memory, 20, 30, False, scheme=kind, scale=-0.3)


@pytest.mark.parametrize(
    "kind", [Tiles(2, 5, align=3, signed=False, seed=1), Robe(3, seed=2), "chunked", "tiled"], ids=str
)
def test_state_restores_the_matrix_in_any_layer_of_its_shape(tmp_path, kind):
    saved = build(kind, hw.Memory("4kB"))
    file = io.BytesIO()
    inputs = torch.randn(3, 20)
    torch.save(saved.state_dict(), file)
    safetensors.torch.save_model(saved, tmp_path / "layer")
    first, second, third = (
        hw.nn.HashedLinear(hw.Memory("4kB", device=at), 20, 30, False) for at in ("cpu", "cpu", "meta")
    )
    first.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    safetensors.torch.load_model(second, tmp_path / "layer")
    third.load_state_dict(saved.state_dict(), assign=True)
    for layer in (first, second, third, copy.deepcopy(saved)):
        assert layer.scheme == saved.scheme
        assert torch.equal(layer(inputs), saved(inputs))
    assert_matches(saved.bfloat16().materialize(), first.materialize(), roundings=2)


def test_pinned_states_of_the_other_schemes():
    assert build(Robe(3, seed=2), hw.Memory("4kB")).get_extra_state()[[1, 4, 5, 6, 7, 9]].tolist() == [
        6,
        2,
        3,
        3,
        1,
        30,
    ]
    expected = [1, 7, 1, 20, 0, 16, 1, 0, 0x3FF << 52, 30, 1, *RZ_NUMBERS]
    assert build("tiled", hw.Memory("4kB")).get_extra_state().tolist() == expected


def test_states_that_do_not_fit_are_refused():
    memory = hw.Memory("4kB")
    layer = hw.nn.HashedLinear(memory, 20, 30)
    embedding = hw.nn.HashedEmbedding(memory, 20)
    state = layer.get_extra_state()
    before = layer.materialize()
    for wrong, message in (
        (hw.nn.HashedLinear(memory, 20, 31).get_extra_state(), "maps 20 features to 31"),
        (
            hw.nn.HashedLinear(hw.Memory("1MB"), 20, 30, scheme=Tiles(64, 64)).get_extra_state(),
            "smaller than one tile",
        ),
        (embedding.get_extra_state(), "the other an embedding"),
        (state[:-1], "ends early"),
        (torch.cat([state, state[:1]]), "1 words too many"),
        (state.float(), "int64"),
    ):
        with pytest.raises(ValueError, match=message):
            layer.set_extra_state(wrong)
    assert torch.equal(layer.materialize(), before)
    with pytest.raises(ValueError, match="the other an embedding"):
        embedding.set_extra_state(state)


def test_chunks_of_the_original_wrap_around_the_memory(device):
    layer = hw.compat.rz_linear(torch.randn(19, device=device), RZ_NUMBERS, 37, 9, chunk=16, tiled=False)
    modulus, term, by_output, by_input = RZ_NUMBERS
    addresses = [
        [((i // 16 * by_input + o * by_output + term) % modulus + i % 16) % 19 for i in range(37)]
        for o in range(9)
    ]
    inputs = torch.randn(2, 37, device=device)
    weight = layer.memory.weight
    output = layer(inputs)
    expected = inputs @ weight[torch.tensor(addresses)].T
    assert_matches(output, expected)
    assert_matches(*(torch.autograd.grad(result.square().sum(), weight)[0] for result in (output, expected)))


def test_the_originals_tiles_do_not_depend_on_its_chunk():
    memory = hw.Memory("4kB")
    with pytest.warns(UserWarning, match="chunk=1 has no effect"):
        layer = hw.compat.rz_linear(memory, RZ_NUMBERS, 20, 30, chunk=1, tiled=True)
    assert torch.equal(layer.addresses(), build("tiled", memory).addresses())


def small(*arguments, **settings):
    return hw.nn.HashedLinear(hw.Memory("4kB"), *arguments, **settings)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hw.nn.HashedLinear(torch.ones(999), 4, 4), TypeError, "hashweave.Memory"),
        (
            lambda: hw.nn.HashedLinear(hw.Memory(numel=255), 64, 64),
            ValueError,
            "smaller than one tile of 16 x 16",
        ),
        (lambda: small(0, 4), ValueError, "in_features must be at least 1"),
        (lambda: small(4, 2.0), TypeError, "out_features must be an integer"),
        (lambda: small(4, 4, scale=torch.inf), ValueError, "scale must be finite"),
        (lambda: small(4, 4, scheme=hw.schemes.RandomSigns()), TypeError, r"Tiles\(\) or Robe\(\)"),
        (lambda: hw.nn.HashedEmbedding(hw.Memory("4kB"), 4, scheme=Tiles()), TypeError, "for HashedLinear"),
        (lambda: Tiles(0), ValueError, "rows must be at least 1"),
        (lambda: Tiles(2048, 2048), ValueError, "at most 1048576"),
        (lambda: small(4, 4)(torch.ones(2, 8)), ValueError, r"must be \[\.\.\., 4\], not \[2, 8\]"),
        (lambda: small(1, 4)(torch.ones(())), ValueError, r"must be \[\.\.\., 1\]"),
        (lambda: small(4, 4)([1.0] * 4), TypeError, "must be a tensor"),
        (lambda: small(4, 4)(torch.ones(4).long()), TypeError, "not torch.int64"),
        (
            lambda: small(4, 4)(torch.ones(4).double()),
            TypeError,
            "float64, but the layer's memory is torch.float32",
        ),
        (lambda: small(4, 4)(torch.ones(4, device="meta")), ValueError, "the input is on meta"),
        (
            lambda: hw.compat.rz_linear(torch.ones(999), [7, 1], 4, 4, chunk=2, tiled=False),
            ValueError,
            "4 random_numbers",
        ),
        (
            lambda: hw.compat.rz_linear(torch.ones(999), RZ_NUMBERS, 4, 4, chunk=0, tiled=False),
            ValueError,
            "chunk",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_rowwise_adagrad_refuses_a_width_that_cuts_across_tiles():
    layer = hw.nn.HashedLinear(hw.Memory("4kB", width=5), 9, 9)
    layer(torch.ones(9)).sum().backward()
    with pytest.raises(ValueError, match="a width that divides"):
        hw.optim.RowwiseAdagrad(layer.parameters()).step()


def test_a_convolutional_net_trains_in_split_bfloat16(real_device):
    """Intel's pooling, reshape and linear wrappers are torch's own layers now."""
    nn = torch.nn
    layers = [
        nn.Conv2d(1, 4, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.AvgPool2d(2),
        nn.AdaptiveAvgPool2d(2),
    ]
    model = nn.Sequential(*layers, nn.Flatten(), hw.nn.LinearReLU(16, 16), nn.Linear(16, 2))
    model.to(real_device, memory_format=torch.channels_last)
    twin = copy.deepcopy(model)  # takes the same gradients in float32
    optimizer, twins_optimizer = (hw.optim.SGD(net.parameters(), 0.1, momentum=0.9) for net in (model, twin))
    optimizer.to_bfloat16(model)
    labels = torch.arange(32, device=real_device) % 2
    images = torch.randn(32, 1, 8, 8, device=real_device)
    images[..., :4] += 2 * labels.view(-1, 1, 1, 1)
    for _ in range(40):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.bfloat16()), labels)
        loss.backward()
        for split, whole in zip(model.parameters(), twin.parameters(), strict=True):
            whole.grad = split.grad.float()
        optimizer.step()
        twins_optimizer.step()
    assert loss < 0.05
    for split, whole in zip(model.parameters(), twin.parameters(), strict=True):
        assert split.dtype == torch.bfloat16
        assert torch.equal(optimizer.full_precision(split), whole)
