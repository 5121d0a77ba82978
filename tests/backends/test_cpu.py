"""The Numba backend's own concerns: 16-bit floats, threads, forks and its disk cache."""

import shutil
import sys

import pytest
import torch

import hashweave as hw
from hashweave.backends.lookup import Bags
from tests.backends.test_agreement import DENSE_SETTINGS, PADDING, Setting
from tests.support import ROOT, assert_matches_oracle, grid, run_python

BIG_LOOKUP = """
import torch, hashweave as hw
torch.manual_seed(0)
layer = hw.nn.HashedEmbeddingBag(hw.Memory("16kB"), 16)
ids = torch.arange(40_000).view(-1, 2)
def step(*_):
    output = layer(ids)
    return output.detach(), torch.autograd.grad(output, layer.memory.weight, output.detach())[0]
"""


def copied(values, dtype):
    """`values` through the kernel, as one chunk that fills the memory."""
    lookup = hw.nn.HashedEmbedding(
        hw.Memory(numel=len(values)), len(values), scheme=hw.schemes.Robe(len(values), signed=False)
    )._lookup
    bags = Bags(torch.zeros(1, 1, 1, dtype=torch.int64), None, None, None, torch.zeros(1, dtype=torch.int64))
    return hw.backends.kernels_for("cpu").gather(values, dtype, bags, lookup)[0].flatten()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_converts_as_in_torch(dtype):
    stored = torch.arange(-(2**15), 2**15).short().view(dtype)
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(copied(stored, torch.float32), stored.float(), **exact)

    finite = stored[stored.isfinite()].double().sort().values
    ties = ((finite[1:] + finite[:-1]) / 2).float()
    any_bits = torch.randint(-(2**31), 2**31, (2**16,)).int().view(torch.float32)
    edges = torch.tensor([65519.9, 65520, 3.4e38])
    values = torch.cat(
        [stored.float(), ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), any_bits, edges]
    )
    torch.testing.assert_close(copied(values, dtype), values.to(dtype), **exact)


@grid(
    setting=DENSE_SETTINGS,
    batch=[255, 1300],
    quick=[(DENSE_SETTINGS[0::2], 1300), (DENSE_SETTINGS[1::2], 255)],
)
def test_runs_of_single_ids_among_other_bags(setting, batch):
    ids = torch.randint(PADDING + 1, 500, (batch, setting.features, 1), dtype=setting.id_dtype)
    ids[7, 0] = PADDING
    offsets = None
    if setting.ragged:
        ids = ids.flatten()
        offsets = torch.arange(len(ids) + 1, dtype=setting.id_dtype)
        offsets[-9] -= 1  # an empty bag beside a bag of two, which leaves the run's total as it was
    weights = torch.randn(ids.shape).to(setting.dtype) if setting.weighted else None
    assert_matches_oracle(setting.layer("cpu"), ids, offsets, weights)


def test_threads_own_ranges_of_a_large_memory():
    layer = hw.nn.HashedEmbeddingBag(hw.Memory(numel=70_001), 600, scheme=hw.schemes.Robe(300, align=7))
    assert_matches_oracle(layer, torch.arange(200).view(-1, 2))


@pytest.mark.parametrize("threading_layer", ["default", "workqueue"])
def test_threads_and_forked_workers(threading_layer):
    code = """
from concurrent.futures import ThreadPoolExecutor
torch.set_num_threads(2)
expected = step()
assert torch.get_num_threads() == 2
with ThreadPoolExecutor(4) as pool:
    results = list(pool.map(step, range(24)))
assert all(torch.equal(result[1], expected[1]) for result in results)

@torch.no_grad()
def forward_in_worker(_):
    torch.set_num_threads(2)
    return torch.from_numpy(layer(ids).numpy()[:50])
loader = torch.utils.data.DataLoader(
    range(3), collate_fn=forward_in_worker, num_workers=2, multiprocessing_context="fork"
)
assert [torch.equal(rows, expected[0][:50]) for rows in loader] == [True] * 3
"""
    result = run_python(BIG_LOOKUP + code, NUMBA_THREADING_LAYER=threading_layer, NUMBA_NUM_THREADS="4")
    assert result.returncode == 0, result.stderr


SMALL_LOOKUP = """
import torch, hashweave as hw
layer = hw.nn.HashedEmbedding(hw.Memory("1kB"), 8)
output = layer(torch.arange(3))
with hw.backend("reference"):
    assert torch.equal(output, layer(torch.arange(3)))
print(hw.backends.choose("cpu").reason)
"""


def test_disk_cache_is_reused_and_survives_damage(tmp_path):
    def cache_events():
        result = run_python(SMALL_LOOKUP, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1")
        assert result.returncode == 0, result.stderr
        return "data saved" in result.stdout, "data loaded" in result.stdout

    assert [cache_events(), cache_events()] == [(True, False), (False, True)]
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(b"")
    assert cache_events() == (True, False)


def test_works_with_no_writable_folder(tmp_path):
    """Files stand where the cache's folders would go, which stops root too."""
    shutil.copytree(
        ROOT / "src/hashweave", tmp_path / "hashweave", ignore=shutil.ignore_patterns("__pycache__")
    )
    for blocker in ("hashweave/__pycache__", "home"):
        (tmp_path / blocker).touch()
    places = {"PYTHONPATH": str(tmp_path), "HOME": str(tmp_path / "home")}
    result = run_python(SMALL_LOOKUP, **places, XDG_CACHE_HOME=None, NUMBA_CACHE_DIR=None)
    assert result.returncode == 0, result.stderr
    assert "not cached" in result.stdout


@pytest.mark.parametrize(
    "setting",
    [
        Setting(80, 48, padded=True),
        Setting(64, 32, 1, dtype=torch.bfloat16),
        Setting(24, 16),  # rows that are not whole cache lines, on which a streamed store would fault
        Setting(32, 3),
    ],
    ids=str,
)
def test_an_output_that_skips_the_cache(monkeypatch, setting):
    monkeypatch.setattr(sys.modules[hw.backends.kernels_for("cpu").gather.__module__], "_STREAMED_BYTES", 0)
    ids = torch.randint(10, 10**6, (1001, setting.features, 1))
    ids[700, 1] = PADDING
    assert_matches_oracle(setting.layer("cpu"), ids)
