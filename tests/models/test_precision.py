import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hashweave.backends.int8 import max_int8_weights
from hashweave.config import ModelConfig
from hashweave.models.hashed import fitting_architecture
from hashweave.models.precision import from_int8, stored_bytes, to_int8


@given(count=st.integers(1, 300), power=st.sampled_from([0, -20, 100, -140]))
def test_rounding_is_within_half_a_step_and_happens_once(real_device, count, power):
    weights = (torch.randn(count).double() * 2.0**power).float().to(real_device)
    weights[64:128] *= 1000 * (count % 2)  # a block of large weights, or of zeros
    memory = to_int8(weights)
    rounded = from_int8(memory)
    assert memory.nbytes == stored_bytes(count, "int8")
    for exact, near in zip(weights.split(64), rounded.split(64), strict=True):
        assert (exact - near).abs().max() <= max(exact.abs().max() / 127, 2.0**-127)
    assert torch.equal(from_int8(to_int8(rounded)), rounded)


def test_pinned_numbers():
    assert to_int8(torch.tensor([127.0, -2.6, 0])).tolist() == [127, -3, 0, 0]
    assert to_int8(torch.tensor([-127.9, 2.6]) / 16).tolist() == [-64, 1, -3]


@settings(max_examples=200)
@given(size=st.integers(16, 2000) | st.integers(16, 10**10), ids=st.integers(0, 10**9))
def test_a_memory_never_passes_its_bytes(size, ids):
    most = max_int8_weights(size)
    assert stored_bytes(most, "int8") <= size < stored_bytes(most + 1, "int8")
    architecture = fitting_architecture(ModelConfig(model="dcn"), size, ids)
    assert 0 < stored_bytes(architecture.memory_numel, architecture.precision) <= size
