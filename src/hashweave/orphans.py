"""Stops a rank whose torchrun was killed. Each rank has a session of its own, so no signal tells it."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

from hashweave.errors import InputError

_RUN_ID = "TORCHELASTIC_RUN_ID"  # torchrun sets it for what it starts
_POLL_SECONDS = 0.25
_GRACE_SECONDS = 600  # for the checkpoint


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
        os._exit(128 + signal.SIGTERM)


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

    Ranks that were started in another way, as with nohup, are meant to outlive their parent.
    """
    finished = threading.Event()
    if _RUN_ID in os.environ:
        ancestors = _ancestors()
        _check_store()
        threading.Thread(
            target=_watch, args=(ancestors, finished), name="watch-torchrun", daemon=True
        ).start()
    try:
        yield
    finally:
        finished.set()
