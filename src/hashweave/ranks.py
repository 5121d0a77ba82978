"""The processes that torchrun starts for one training, and what they tell each other from host to host."""

import contextlib
import datetime
import json
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from hashweave.errors import InputError
from hashweave.orphans import stopping_with_torchrun

# Reading may keep one rank busy for hours. One that dies closes its sockets, which the others notice at once.
_PATIENCE = datetime.timedelta(days=1)


def _as_bytes(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8).copy())


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order, but for `send` and `receive`."""

    rank: int = 0
    size: int = 1
    group: Any = None  # gloo's; None without torchrun

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum(self, values: Any) -> np.ndarray:
        total = np.array(values)
        if self.size > 1 and total.size:
            dist.all_reduce(torch.from_numpy(total), group=self.group)
        return total

    def arrays(self, own: np.ndarray) -> list[np.ndarray]:
        """Each rank's flat array, of any length."""
        if self.size == 1:
            return [own]
        sizes = self.sum(own.nbytes * (np.arange(self.size) == self.rank))
        padded = torch.nn.functional.pad(_as_bytes(own), (0, int(sizes.max()) + 1 - own.nbytes))
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, group=self.group)
        return [part.numpy()[:size].view(own.dtype) for part, size in zip(parts, sizes, strict=True)]

    def values(self, own: Any) -> list[Any]:
        """Each rank's, as JSON gives it back."""
        text = np.frombuffer(json.dumps(own).encode(), np.uint8)
        return [json.loads(part.tobytes()) for part in self.arrays(text)]

    def value_of_the_first(self, own: Any = None) -> Any:
        return self.values(own if self.is_first else None)[0]

    def require_agreement(self, what: str, own: Any) -> None:
        first, *others = self.values(own)
        if odd := [rank for rank, other in enumerate(others, 1) if other != first]:
            raise InputError(
                f"rank {odd[0]} has other {what} than rank 0. Give all the same, and they divide the work"
            )

    def wait_for_all(self) -> None:
        self.sum(0)

    def tensors_of_the_first(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """They are on the CPU."""
        if self.size == 1:
            return tensors
        own = {name: [str(tensor.dtype).split(".")[1], tensor.shape] for name, tensor in tensors.items()}
        shared = {}
        for name, (dtype, shape) in self.value_of_the_first(own).items():
            tensor = (
                tensors[name].contiguous()
                if self.is_first
                else torch.empty(shape, dtype=getattr(torch, dtype))
            )
            if tensor.numel():
                dist.broadcast(tensor.reshape(-1).view(torch.uint8), 0, group=self.group)
            shared[name] = tensor
        return shared

    def send(self, array: np.ndarray, to: int) -> None:
        dist.send(torch.tensor(array.nbytes), to, group=self.group)
        if array.nbytes:
            dist.send(_as_bytes(array), to, group=self.group)

    def receive(self, dtype: np.dtype, origin: int) -> np.ndarray:
        dist.recv(size := torch.tensor(0), origin, group=self.group)
        array = np.empty(int(size) // dtype.itemsize, dtype)
        if array.nbytes:
            dist.recv(torch.from_numpy(array.view(np.uint8)), origin, group=self.group)
        return array


ALONE = Ranks()


def launched_count() -> int:
    """0 without torchrun."""
    is_launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    return int(os.environ["WORLD_SIZE"]) if is_launched else 0


def own_device(device: torch.device) -> torch.device:
    """Under torchrun, each rank of a machine takes the GPU of its number, or the only one that it sees."""
    if device.type != "cuda" or not launched_count():
        return device
    gpus = torch.cuda.device_count()
    if gpus == 1:  # Slurm shows each task its own. Only the ranks together can tell whether it is the same
        return torch.device("cuda", 0)
    place = int(os.environ.get("LOCAL_RANK", 0))
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.index is not None and neighbours > 1:
        raise InputError(
            f"{neighbours} ranks cannot share {device}. Pass --device cuda, and each takes its own"
        )
    if max(neighbours, place + 1) > gpus:
        raise InputError(
            f"each rank needs a GPU, and this machine has {gpus}. Start fewer, or pass --device cpu"
        )
    return device if device.index is not None else torch.device("cuda", place)


def _require_distinct_gpus(ranks: Ranks, device: torch.device) -> None:
    """NCCL would refuse too, but only after the files are read, and as "invalid usage"."""
    host = socket.gethostname()
    gpus = ranks.values([host, str(torch.cuda.get_device_properties(device).uuid)])
    for rank, gpu in enumerate(gpus):
        first = gpus.index(gpu)
        if first != rank:
            raise InputError(
                f"each rank needs a GPU, and ranks {first} and {rank} would share one on {gpu[0]}. "
                "Start fewer, show each its own, or pass --device cpu"
            )


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    """Connect to the other ranks, if this process is one of several."""
    if not launched_count():
        yield ALONE
        return
    with stopping_with_torchrun(), _process_group(device) as ranks:
        if device.type == "cuda":
            _require_distinct_gpus(ranks, device)
        yield ranks


@contextlib.contextmanager
def _process_group(device: torch.device) -> Iterator[Ranks]:
    """Gradients go by the default group, which on GPUs is NCCL's."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    ranks = Ranks(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=_PATIENCE))
    try:
        yield ranks
        ranks.wait_for_all()  # so that none reports success before the model is saved
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):  # gloo has no class of its own
            raise
        raise InputError(
            f"rank {ranks.rank} lost touch with another, whose own error names the cause: {error}"
        ) from error
    dist.destroy_process_group()
