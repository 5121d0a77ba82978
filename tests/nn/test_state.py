"""Saving, copying and moving layers."""

import copy
import io
import json
import pickle

import pytest
import safetensors.torch
import torch

import hashweave as hw
from tests.support import ROOT

IDS = torch.tensor([[1, -2], [2**62, 4]])


class Layers(torch.nn.Module):
    def __init__(self, scheme=None, scale=1.0, device=None):
        super().__init__()
        memory = hw.Memory(numel=400, device=device)
        self.single = hw.nn.HashedEmbedding(memory, 8, scheme=scheme, scale=scale)
        self.bag = hw.nn.HashedEmbeddingBag(memory, 8, scheme=scheme, scale=scale)
        self.collection = hw.nn.HashedEmbeddingCollection(memory, ["a", "b"], 8, scheme=scheme, scale=scale)

    def forward(self, ids):
        return torch.cat([self.single(ids), self.bag(ids)[:, None], self.collection(ids)], 1)


def unusual(device=None):
    return Layers(hw.schemes.Robe(3, align=1, signed=False, seed=2**63 - 1), scale=0.1, device=device)


def test_state_dict_restores_vectors_under_another_seed(real_device):
    saved = unusual(real_device)
    loaded = Layers(device=real_device)
    file = io.BytesIO()
    torch.save(saved.state_dict(), file)
    file.seek(0)
    loaded.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(loaded(IDS.to(real_device)), saved(IDS.to(real_device)))
    assert (loaded.bag.scheme, loaded.bag.scale) == (saved.bag.scheme, 0.1)


def test_safetensors_with_a_shared_memory(tmp_path):
    saved = unusual()
    loaded = Layers()
    safetensors.torch.save_model(saved, tmp_path / "model.safetensors")
    safetensors.torch.load_model(loaded, tmp_path / "model.safetensors")
    assert torch.equal(loaded(IDS), saved(IDS))


def test_first_format_of_the_state():
    """Stored state_dicts hold exactly this."""
    state = torch.tensor([1, 1, 1, 8, 2**63 - 1, 3, 1, 0, 0x3FB999999999999A])
    assert list(unusual().bag.state_dict()) == ["_extra_state", "memory.weight"]
    assert torch.equal(unusual().bag.state_dict()["_extra_state"], state)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda state: state.float(), "cast to another dtype"),
        (lambda state: state[:-1], "damaged"),
        (lambda state: state.index_fill(0, torch.tensor(2), 2), "newer hashweave"),
        (lambda state: state.index_fill(0, torch.tensor(3), 16), "embedding_dim=16"),
        (lambda state: state.index_fill(0, torch.tensor(5), 401), "smaller than one chunk"),
    ],
)
def test_bad_state_is_refused_and_changes_nothing(damage, cause):
    layer = Layers().bag
    state = unusual().bag.state_dict()
    before = layer(IDS)
    with pytest.raises(ValueError, match=cause):
        layer.load_state_dict(state | {"_extra_state": damage(state["_extra_state"])})
    assert torch.equal(layer(IDS), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layers: pickle.loads(pickle.dumps(layers))])
def test_a_copy_is_equal_and_independent(duplicate):
    layers = Layers()
    twin = duplicate(layers)
    expected = layers(IDS)
    layers.load_state_dict(unusual().state_dict())
    assert torch.equal(twin(IDS), expected)
    assert twin.bag.memory is twin.single.memory


def test_to_keeps_the_addressing(real_device):
    layers = Layers(hw.schemes.Robe())  # adding a table's bias would round once more
    layers.bag.memory.bfloat16().float()
    expected = layers(IDS)[:, :2]
    moved = layers.to(real_device, torch.bfloat16)(IDS.to(real_device))[:, :2]
    assert torch.equal(moved.cpu(), expected.bfloat16())


@pytest.mark.parametrize("way", ["to_empty", "assign", "memory alone"])
def test_layers_built_on_the_meta_device(real_device, way):
    saved = Layers(device=real_device)
    layers = Layers(device="meta")
    if way == "assign":
        layers.load_state_dict(saved.state_dict(), assign=True)
    else:
        (layers if way == "to_empty" else layers.bag.memory).to_empty(device=real_device)
        layers.bag.memory.load_state_dict(saved.bag.memory.state_dict())
    assert torch.equal(layers(IDS.to(real_device)), saved(IDS.to(real_device)))


def test_default_seeds_differ_on_a_memory_and_repeat_between_programs():
    seeds = [[layer.scheme.seed for layer in Layers().children()] for _ in range(2)]
    assert seeds[0] == seeds[1]
    assert len(set(seeds[0])) == 3


def test_a_new_layer_avoids_a_loaded_seed():
    layer = hw.nn.HashedEmbeddingBag(hw.Memory(numel=400), 8)
    layer.load_state_dict(Layers().bag.state_dict())
    assert hw.nn.HashedEmbedding(layer.memory, 8).scheme.seed != layer.scheme.seed


def stored_layers(memory):
    """The fixture brings their schemes, seeds and scales."""
    return torch.nn.ModuleDict(
        {
            "robe": hw.nn.HashedEmbeddingBag(memory, 8),
            "lma": hw.nn.HashedEmbeddingBag(memory, 8),
            "admitted": hw.nn.HashedEmbeddingCollection(memory, ["a", "b"], 4),
            "linear": hw.nn.HashedLinear(memory, 2, 8),
        }
    )


def outputs_of(layers):
    return torch.stack(
        [layer(IDS.float().sign() if name == "linear" else IDS).flatten() for name, layer in layers.items()]
    )


def test_a_stored_state_dict_of_the_first_format_gives_its_outputs():
    """The fixtures must never be regenerated."""
    fixtures = ROOT / "tests/fixtures/format-1"
    layers = stored_layers(hw.Memory(numel=2048))
    safetensors.torch.load_model(layers, fixtures / "state_dict.safetensors")
    expected = json.loads((fixtures / "state_dict_outputs.json").read_text())
    torch.testing.assert_close(outputs_of(layers), torch.tensor(expected))
