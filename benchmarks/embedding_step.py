"""The whole embedding step beside FBGEMM's full tables: forward, backward and a row-wise Adagrad update."""

import gc
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import hashed
import torch
from contenders import LEARNING_RATE, require_close
from timing import queued_time, step_times
from torch import Tensor
from workloads import BATCHES, KAGGLE, MLPERF, MLPERF_BAGS, WORKLOADS, Workload, as_hashed_ids

import hashweave as hw

COMPRESSIONS = (1000, 100, 10)
EPS = 1e-3
_CHECKED_IDS = 2**16  # the reference keeps an address for each element
_FITS_A_GPU, _TWO_FIT_A_CPU = 60e9, 6e9  # bytes of full tables in float32
_WIDE, _SMALL, _MULTI_HOT = WORKLOADS["cuda"]
_DIM_16, _DIM_64, _ = WORKLOADS["cpu"]

STEP_WORKLOADS = {
    "cuda": (
        *WORKLOADS["cuda"],
        Workload("MLPerf, batch 8,192", MLPERF, batch=8_192, bag_length=MLPERF_BAGS, dim=128),
        Workload("MLPerf, batch 65,536", MLPERF, batch=65_536, bag_length=MLPERF_BAGS, dim=128),
    ),
    "cpu": WORKLOADS["cpu"],
}
OTHER_SHAPES = {
    "cuda": (
        replace(_WIDE, name="wide, dim 32", dim=32),
        replace(_WIDE, name="wide, dim 100", dim=100),
        replace(_WIDE, name="wide, dim 256", dim=256),
        replace(_WIDE, name="wide, batch 16,384", batch=16_384),
        replace(_SMALL, name="small, batch 256", batch=256),
        replace(_SMALL, name="small, batch 65,536", batch=65_536),
        replace(_MULTI_HOT, name="multi-hot, uniform ids", exponent=0.0),
        replace(_MULTI_HOT, name="multi-hot, exponent 1.5", exponent=1.5),
    ),
    "cpu": (
        Workload("dim 24", KAGGLE, batch=4_096, bag_length=1, dim=24),
        Workload("dim 36", KAGGLE, batch=4_096, bag_length=1, dim=36),
        replace(_DIM_16, name="dim 16, batch 256", batch=256),
        replace(_DIM_16, name="dim 16, uniform ids", exponent=0.0),
        replace(_DIM_64, name="dim 64, exponent 1.5", exponent=1.5),
    ),
}


def _table_bytes(workload: Workload) -> int:
    return 4 * sum(workload.tables) * workload.dim


class Batches:
    """A workload's ids, and a gradient for its output."""

    def __init__(self, workload: Workload, device: str) -> None:
        self.workload = workload
        self.device = device
        self.ids = [torch.cat(workload.draw_by_table(seed, device)) for seed in range(BATCHES)]
        self.offsets = workload.offsets(device)
        self.grad = torch.randn(workload.batch, len(workload.tables), workload.dim, device=device)
        # A check steps the whole first batch, with a gradient for these samples alone.
        self.checked = slice(None, None, max(len(self.ids[0]) // _CHECKED_IDS, 1))
        is_checked = torch.zeros(len(workload.tables), workload.batch, dtype=torch.bool, device=device)
        is_checked[:, self.checked] = True
        self.is_checked_id = is_checked.flatten().repeat_interleave(self.offsets.diff())
        self.checked_offsets = workload.offsets(device, self.checked)

    def checked_part_of(self, grad: Tensor) -> Tensor:
        part = torch.zeros_like(grad)
        part[self.checked] = grad[self.checked]
        return part


class Stepper(ABC):
    name: str

    @abstractmethod
    def step(self, batch: int) -> None: ...


class Fbgemm(Stepper):
    name = "FBGEMM"

    def __init__(self, batches: Batches, bits: int) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        warnings.filterwarnings("ignore", "TBE B200 optimization")  # which it gives at each backward
        workload = batches.workload
        place = (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
        if batches.device == "cpu":
            place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
        is_half = bits == 16 or _table_bytes(workload) > _FITS_A_GPU
        self.layer = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, workload.dim, *place) for rows in workload.tables],
            optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=LEARNING_RATE,
            eps=EPS,
            weights_precision=tbe.SparseType.FP16 if is_half else tbe.SparseType.FP32,
            output_dtype=tbe.SparseType.FP16 if bits == 16 else tbe.SparseType.FP32,
        )
        for table in self.layer.split_embedding_weights():
            table.uniform_(-0.02, 0.02)
        self.batches = batches
        self.grad = batches.grad.to(torch.float16 if bits == 16 else torch.float32).flatten(1)
        self._check(1e-2 if is_half else 1e-4)

    def _check(self, tolerance: float) -> None:
        """Its first table, against the rule written out."""
        batches = self.batches
        dim = batches.workload.dim
        samples = len(self.grad[batches.checked])
        offsets = batches.checked_offsets[: samples + 1]
        rows, ranks = batches.ids[0][batches.is_checked_id][: offsets[-1]].unique(return_inverse=True)
        table = self.layer.split_embedding_weights()[0]
        before = table[rows].double().requires_grad_()
        expected = torch.nn.functional.embedding_bag(ranks, before, offsets[:-1], mode="sum")
        expected.backward(self.grad[batches.checked, :dim].double())
        output = self.layer(batches.ids[0], batches.offsets)
        require_close("FBGEMM's output", output[batches.checked, :dim].detach(), expected.detach(), tolerance)
        output.backward(batches.checked_part_of(self.grad))
        change = LEARNING_RATE * before.grad / (before.grad.square().mean(1, keepdim=True).sqrt() + EPS)
        require_close("FBGEMM's step", before.detach() - table[rows], change, tolerance)

    def step(self, batch: int) -> None:
        self.layer(self.batches.ids[batch], self.batches.offsets).backward(self.grad)


class Torch(Stepper):
    """One sparse table, with SGD. It has no row-wise Adagrad, and any Adagrad would take longer."""

    name = "torch"

    def __init__(self, batches: Batches, bits: int) -> None:
        rows = [batches.workload.draw_rows(seed, batches.device) for seed in range(BATCHES)]
        self.bags = hashed.Torch(batches.workload, rows)
        self.bags.check()

    def step(self, batch: int) -> None:
        self.bags.step(batch)


class Fused(Stepper):
    name = "in backward"

    def __init__(self, batches: Batches, bits: int, compression: int) -> None:
        workload = batches.workload
        dtype = torch.bfloat16 if bits == 16 else torch.float32
        numel = sum(workload.tables) * workload.dim // compression
        memory = hw.Memory(numel=numel, dtype=dtype, device=batches.device)
        names = [f"table {index}" for index in range(len(workload.tables))]
        self.layer = hw.nn.HashedEmbeddingCollection(memory, names, workload.dim, sparse=True)
        self.batches = batches
        self.ids = [self.make_ids(ids) for ids in batches.ids]
        self.grad = batches.grad.to(dtype)
        expected_output, expected_weights = self._reference_step()
        self.optimizer = self.make_optimizer()
        self.enrol()
        output = self.layer(self.ids[0], batches.offsets)
        output.backward(batches.checked_part_of(self.grad))
        self.finish()
        require_close(
            "the output", output[batches.checked].detach(), expected_output, 2**-7 if bits == 16 else 1e-4
        )
        weights = self.optimizer.full_precision(memory.weight)
        for actual, expected in zip(weights.split(2**28), expected_weights.split(2**28), strict=True):
            require_close("the step", actual, expected)

    def make_ids(self, rows: Tensor) -> Tensor:
        return rows

    def make_optimizer(self) -> Any:
        return hw.optim.RowwiseAdagrad(self.layer.parameters(), LEARNING_RATE, eps=EPS)

    def enrol(self) -> None:
        self.optimizer.step_in_backward(self.layer)

    def finish(self) -> None:
        """What a loop does after its backward."""

    def _reference_step(self) -> tuple[Tensor, Tensor]:
        """The checked samples' output and the weights after their step. It puts the weights back."""
        batches = self.batches
        weight = self.layer.memory.weight
        start = weight.detach().clone()
        optimizer = self.make_optimizer()
        with hw.backend("reference"):
            output = self.layer(self.ids[0][batches.is_checked_id], batches.checked_offsets)
            output.backward(self.grad[batches.checked])
            optimizer.step()
        low_bits_alone = {
            name: value for name, value in optimizer.state[weight].items() if name == "low_bits"
        }
        optimizer.state[weight] = low_bits_alone  # to make room
        expected = optimizer.full_precision(weight)
        weight.grad = None
        weight.data.copy_(start)
        return output.detach().float(), expected

    def step(self, batch: int) -> None:
        self.layer(self.ids[batch], self.batches.offsets).backward(self.grad)
        self.finish()


class FusedOnHashedIds(Fused):
    name = "in backward, 64-bit ids"

    def make_ids(self, rows: Tensor) -> Tensor:
        return as_hashed_ids(rows)


class FusedAdam(Fused):
    name = "in backward, AdamW"

    def make_optimizer(self) -> Any:
        # Where a sum is near 0, a first step magnifies its rounding by 1 / eps. The time is the same.
        return hw.optim.AdamW(self.layer.parameters(), LEARNING_RATE, eps=1.0, weight_decay=0)


class Ordinary(Fused):
    name = "backward, then step"

    def enrol(self) -> None:
        pass

    def finish(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()


Entrant = tuple[type[Stepper], int]  # with its compression, which is 1 for full tables


def _built(entrant: Entrant, batches: Batches, bits: int) -> tuple[Stepper, dict[str, float]]:
    """And on a GPU, the figures that no other contender can disturb."""
    kind, compression = entrant
    settings = (batches, bits, compression) if issubclass(kind, Fused) else (batches, bits)
    gc.collect()
    if batches.device == "cpu":
        return kind(*settings), {}
    before = torch.cuda.memory_allocated()
    stepper = kind(*settings)
    torch.cuda.reset_peak_memory_stats()
    device_ms = queued_time(stepper.step, rounds=5)
    return stepper, {"device_ms": device_ms, "peak_gb": (torch.cuda.max_memory_allocated() - before) / 1e9}


def _timed_in_turns(entrants: list[Entrant], batches: Batches, bits: int) -> list[dict]:
    built = [_built(entrant, batches, bits) for entrant in entrants]
    walls = step_times([stepper.step for stepper, _ in built], batches.device)
    return [
        {"workload": batches.workload.name, "bits": bits, "contender": kind.name, "compression": compression}
        | {name: float(f"{value:.4g}") for name, value in ({"wall_ms": wall} | results).items()}
        for (kind, compression), (_, results), wall in zip(entrants, built, walls, strict=True)
    ]


def _rows(batches: Batches, bits: int, ours: list[Entrant]) -> Iterator[dict]:
    """Contenders take turns, so that none finds its weights still in a cache, as far as their tables fit."""
    entrants = [(Fbgemm, 1), *ours]
    table_bytes = _table_bytes(batches.workload)
    if batches.device == "cuda":
        for group in [[entrant] for entrant in entrants] if table_bytes > _FITS_A_GPU else [entrants]:
            yield from _timed_in_turns(group, batches, bits)
    elif table_bytes < _TWO_FIT_A_CPU:
        yield from _timed_in_turns([*entrants, (Torch, 1)], batches, bits)
    else:
        yield from _timed_in_turns(entrants, batches, bits)
        yield _timed_in_turns([(Torch, 1), *ours], batches, bits)[0]


def figures(device: str) -> Iterator[dict]:
    kinds = [Fused, Ordinary, FusedAdam] if device == "cuda" else [Fused, Ordinary]
    ours = [(kind, compression) for kind in kinds for compression in COMPRESSIONS]
    for workload in STEP_WORKLOADS[device]:
        batches = Batches(workload, device)
        for bits in (32, 16) if device == "cuda" else (32,):
            yield from _rows(batches, bits, ours)


def other_shapes(device: str) -> Iterator[dict]:
    for workload in OTHER_SHAPES[device]:
        bits = 16 if device == "cuda" else 32
        yield from _rows(Batches(workload, device), bits, [(Fused, 100), (FusedOnHashedIds, 100)])
