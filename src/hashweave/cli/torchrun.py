"""Joins the ranks that torchrun starts, and stops a rank whose torchrun was killed."""

import contextlib
import datetime
import os
import signal
import socket
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from hashweave.distributed import ALONE, Ranks
from hashweave.errors import InputError

_RUN_ID = "TORCHELASTIC_RUN_ID"  # torchrun sets it for what it starts
_POLL_SECONDS = 0.25
_GRACE_SECONDS = 600  # for the checkpoint
# Reading may keep one rank busy for hours. One that dies closes its sockets, which the others notice at once.
_TIMEOUT = datetime.timedelta(days=1)


def _ancestors() -> list[int]:
    """Return the process ids from the parent up to torchrun. Linux also shows wrapper scripts in between."""
    pids = [os.getppid()]
    with contextlib.suppress(OSError):
        while f"{_RUN_ID}=".encode() in Path(f"/proc/{pids[-1]}/environ").read_bytes():
            _, parent, *_ = Path(f"/proc/{pids[-1]}/stat").read_bytes().rpartition(b")")[2].split()
            pids.append(int(parent))
    return pids


def _watch(ancestors: list[int], finished: threading.Event) -> None:
    # A list that is only cut short means that a file could not be read. An orphan gets another parent.
    while all(now == before for now, before in zip(_ancestors(), ancestors, strict=False)):
        if finished.wait(_POLL_SECONDS):
            return
    os.kill(os.getpid(), signal.SIGTERM)
    if not finished.wait(_GRACE_SECONDS):
        os.kill(os.getpid(), signal.SIGKILL)


def _check_store() -> None:
    """Raise if torchrun died while this rank was starting, which would wait half an hour for its store."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    host = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    try:
        socket.create_connection((host, port)).close()
    except ConnectionRefusedError:
        raise InputError(f"torchrun has gone: nothing listens at {host}:{port}") from None
    except OSError:
        pass  # torch tries again, and explains a network's faults


@contextlib.contextmanager
def stopping_with_torchrun() -> Iterator[None]:
    """Send this process a SIGTERM if torchrun dies, as torchrun does when it is asked to stop.

    Each rank has a session of its own, so no signal would tell it. Ranks that were started in another way,
    as with nohup, are meant to outlive their parent.
    """
    finished = threading.Event()
    if _RUN_ID in os.environ:
        ancestors = _ancestors()
        _check_store()
        threading.Thread(target=_watch, args=(ancestors, finished), daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def launched_count() -> int:
    """Return the count of ranks, or 0 without torchrun."""
    is_launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    return int(os.environ["WORLD_SIZE"]) if is_launched else 0


def local_device(device: torch.device) -> torch.device:
    """Under torchrun, each rank of a machine takes the GPU of its number, or the only one that it sees."""
    if device.type != "cuda" or not launched_count():
        return device
    gpus = torch.cuda.device_count()
    if gpus == 1:  # Slurm shows each task its own. Only the ranks together can tell whether it is the same
        return torch.device("cuda", 0)
    place = int(os.environ.get("LOCAL_RANK", 0))
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.index is not None and neighbours > 1:
        raise InputError(f"{neighbours} ranks cannot share {device}. With --device cuda, each takes its own")
    if max(neighbours, place + 1) > gpus:
        raise InputError(f"each rank needs a GPU, and there are {gpus}. Start fewer, or pass --device cpu")
    return device if device.index is not None else torch.device("cuda", place)


def _require_distinct_gpus(ranks: Ranks, device: torch.device) -> None:
    """NCCL would refuse too, but only after the files are read, and as "invalid usage"."""
    host = socket.gethostname()
    gpus = ranks.all_gather_object([host, str(torch.cuda.get_device_properties(device).uuid)])
    for rank, gpu in enumerate(gpus):
        first = gpus.index(gpu)
        if first != rank:
            problem = f"each rank needs a GPU, and ranks {first} and {rank} would share one on {gpu[0]}"
            raise InputError(f"{problem}. Start fewer, show each its own, or pass --device cpu")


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
    group = weakref.ref(dist.new_group(backend="gloo", timeout=_TIMEOUT))
    ranks = Ranks(dist.get_rank(), dist.get_world_size(), group)
    is_finished = False
    try:
        yield ranks
        ranks.barrier()  # so that none reports success before the model is saved
        is_finished = True
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):  # gloo has no class of its own
            raise
        cause = f"whose own error names the cause: {error}"
        raise InputError(f"rank {ranks.rank} lost touch with another, {cause}") from error
    finally:
        # After a failure, closing NCCL's group could wait for a rank that never comes.
        dist.destroy_process_group(None if is_finished or device.type != "cuda" else ranks.group)
