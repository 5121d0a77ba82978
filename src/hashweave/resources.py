"""The devices, the RAM and the cores that this process may use, in a container too."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from hashweave.errors import InputError, setting

_PROC = Path("/proc/self")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")  # those that torch obeys


def _read(path: Path) -> str:
    """Return a kernel file's text, or nothing where the system or the cgroup has no such file."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _mounted_path(field: str) -> Path:
    """Decode a path of mountinfo, which writes spaces and backslashes in octal."""
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroups and of their ancestors, whose limits bind it too."""
    cgroups = {}
    for line in _read(_PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            cgroups["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            cgroups["cgroup"] = Path(path)
    for line in _read(_PROC / "mountinfo").splitlines():
        fields = line.split(" ")
        file_system = fields[-3]
        if file_system not in cgroups:
            continue
        if file_system == "cgroup" and controller not in fields[-1].split(","):
            continue
        # A container often sees only its own part of the hierarchy, under the host's name for it.
        root = _mounted_path(fields[3])
        mount_point = _mounted_path(fields[4])
        cgroup = cgroups[file_system]
        inner = cgroup.relative_to(root) if cgroup.is_relative_to(root) else Path()
        yield from (mount_point / folder for folder in (inner, *inner.parents))


def memory_limit() -> int | None:
    """Return the bytes of RAM that this process may fill, or None where the system does not tell."""
    if not hasattr(os, "sysconf"):
        return None
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders("memory"):
        limit = (_read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            limits.append(int(limit))
    return min(limits)


def cpu_limit() -> int:
    """Return how many cores this process can keep busy, given its affinity and its CPU quotas."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _cgroup_folders("cpu"):
        text = _read(folder / "cpu.max")
        text = text or _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
        match text.split():
            case [quota, period] if quota.isdigit():  # no quota is "max" or -1
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def limit_threads() -> None:
    """Lower torch's thread count to `cpu_limit`, unless the user chose one. For commands, not libraries."""
    if any(os.environ.get(name) for name in _THREAD_VARIABLES):
        return
    cores = cpu_limit()
    if cores < torch.get_num_threads():
        torch.set_num_threads(cores)


def resolve_device(name: torch.device | str | None) -> torch.device:
    """Return the device to train on. None and "auto" take a GPU if there is one."""
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", *(["cuda"] if gpus else []), *gpus]
    if str(name) not in known:
        choices = ", ".join(known)
        raise InputError(f"{setting('device', str(name))} is not available. This machine has: {choices}")
    return torch.device(str(name))
