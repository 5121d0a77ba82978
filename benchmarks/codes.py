"""The scheme `Codes`: its lookup beside Robe's, and building its static function."""

import functools
import itertools
import multiprocessing
import re
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from contenders import WrongResultError, require_close
from timing import device_time, wall_times
from torch import Tensor
from workloads import BATCHES, Workload, as_hashed_ids

import hashweave as hw

_ROWS = 4_000_000
_BITS, _FINGERPRINT_BITS = 6, 4
_STAGES = (1, 4)
_IDS_AT_ONCE = 2**18
_WORKLOADS = {
    "cpu": ((100_000, 1, 16), (100_000, 1, 64), (2_048, 64, 128)),
    "cuda": ((1_700_000, 1, 16), (1_700_000, 1, 128), (16_384, 64, 128)),
}


def _layer(scheme: hw.schemes.Codes | None, dim: int, device: str) -> hw.nn.HashedEmbeddingBag:
    """Robe gets 1/100 of the full table's bytes."""
    memory = hw.Memory(numel=_ROWS * dim // 100) if scheme is None else scheme.new_memory(dim)
    return hw.nn.HashedEmbeddingBag(memory, dim, scheme=scheme).to(device)


def _checked_forward(layer: hw.nn.HashedEmbeddingBag, batches: list[Tensor]) -> functools.partial[Tensor]:
    with hw.backend("reference"):
        expected = layer(batches[0][:200]).double()
    require_close("the output", layer(batches[0])[:200], expected)
    return functools.partial(lambda ids, batch: layer(ids[batch]), batches)


@torch.no_grad()
def lookups(device: str) -> Iterator[dict[str, str]]:
    schemes: dict[str, hw.schemes.Codes | None] = {"Robe, ms": None}
    for kind, stages in itertools.product(("Rows", "Ids"), _STAGES):
        codes = torch.randint(2**_BITS, (_ROWS, stages), dtype=torch.uint8)
        name = f"{kind}, {stages} stage{'s' * (stages > 1)}"
        if kind == "Rows":
            schemes[name] = hw.schemes.Codes(codes, _BITS, stages=stages * (torch.rand(_ROWS) < 0.9))
        else:
            table = (torch.arange(_ROWS), codes)
            schemes[name] = hw.schemes.Codes.for_ids(table, _BITS, fingerprint_bits=_FINGERPRINT_BITS)
    for batch, length, dim in _WORKLOADS[device]:
        workload = Workload("", (_ROWS,), batch, length, dim)
        batches = [workload.draw_rows(seed, device).view(batch, length) for seed in range(BATCHES)]
        works = [_checked_forward(_layer(scheme, dim, device), batches) for scheme in schemes.values()]
        robe, *others = wall_times(works) if device == "cpu" else map(device_time, works)
        cells = [f"{robe:.3g}", *(f"{other / robe:.2f}" for other in others)]
        yield {"Workload": f"{batch:,} bags of {length}, dim {dim}"} | dict(zip(schemes, cells, strict=True))


def _batches(count: int) -> Iterator[tuple[Tensor, Tensor]]:
    for start in range(0, count, _IDS_AT_ONCE):
        rows = torch.arange(start, min(start + _IDS_AT_ONCE, count))
        yield as_hashed_ids(rows), rows % 2**_BITS


def resident_bytes(field: str) -> int:
    """`getrusage` would not do, since a child starts with its parent's peak."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _build(count: int) -> dict[str, str]:
    hw.schemes.Codes.for_ids(_batches(10), _BITS)  # compiles the solver
    before = resident_bytes("VmRSS")
    start = time.perf_counter()
    scheme = hw.schemes.Codes.for_ids(_batches(count), _BITS, fingerprint_bits=_FINGERPRINT_BITS)
    seconds = time.perf_counter() - start
    held = resident_bytes("VmHWM") - before
    layer = hw.nn.HashedEmbedding(scheme.new_memory(1), 1, scheme=scheme)
    layer.memory.weight.data = torch.arange(2**_BITS + 1.0)
    if not all(layer(ids)[:, 0].equal(codes.float()) for ids, codes in _batches(count)):
        raise WrongResultError("an id does not give back its code")
    return {
        "Ids": f"{count:,}",
        "Seconds": f"{seconds:.1f}",
        "Its size, MB": f"{scheme.nbytes / 1e6:.3g}",
        "Bits for a stored bit": f"{8 * scheme.nbytes / count / (_BITS + _FINGERPRINT_BITS):.3f}",
        "Peak RAM added, MB": f"{held / 1e6:.0f}",
    }


def building() -> Iterator[dict[str, str]]:
    for count in (10**6, 10**7, 10**8):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield pool.submit(_build, count).result()
