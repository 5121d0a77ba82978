"""A container's limits, read from stand-ins for the kernel's files."""

import os
import sys

import pytest
import torch

from hashweave import resources
from hashweave.cli.options import resolve_device
from hashweave.errors import InputError
from hashweave.models.base import TRAINING_COPIES, check_capacity

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")

V2_MOUNT = "30 25 0:26 {root} {folder} rw shared:4 - cgroup2 cgroup2 rw\n"
V1_MOUNTS = (
    "31 25 0:27 {root} {folder}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 25 0:28 {root} {folder}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 25 0:29 {root} {folder}/memory rw - cgroup cgroup rw,memory\n"
    "34 25 0:30 / {folder}/unified rw - cgroup2 cgroup2 rw\n"
)
V1_CGROUPS = "3:memory:/job/step\n2:cpu,cpuacct:/job/step\n1:cpuset:/\n0::/\n"


def v2(folder, memory="1000000", quota="250000"):
    return {f"{folder}/memory.max": memory, f"{folder}/cpu.max": f"{quota} 100000"}


def v1(folder, memory="1000000", quota="250000"):
    return {
        f"memory/{folder}/memory.limit_in_bytes": memory,
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": "100000",
    }


CONTAINERS = {
    "v2 in a namespace": ("0::/\n", V2_MOUNT, "/", v2(".")),
    "v2 with a limited parent": ("0::/job/step\n", V2_MOUNT, "/", v2("job") | v2("job/step", "max", "max")),
    "v2 with a looser parent": ("0::/a/b\n", V2_MOUNT, "/", v2("a", "9000000", "800000") | v2("a/b")),
    "v1 in Docker": (V1_CGROUPS, V1_MOUNTS, "/job/step", v1(".")),
    "v1 under Slurm": (V1_CGROUPS, V1_MOUNTS, "/", v1("job") | v1("job/step", "9223372036854771712", "-1")),
}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Puts this process in a container on a host of 64 cores. Returns a list of torch's thread counts."""

    def set_up(cgroups, mounts, root, files):
        folder = tmp_path / "control groups"
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"{text}\n")
        (tmp_path / "cgroup").write_text(cgroups)
        (tmp_path / "mountinfo").write_text(
            mounts.format(root=root, folder=str(folder).replace(" ", r"\040"))
        )
        return threads

    threads = [64]
    monkeypatch.setattr(resources, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    return set_up


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_containers_limits_hold(enter, container):
    threads = enter(*CONTAINERS[container])
    cpu = resolve_device("cpu")
    assert threads == [64, 3]
    check_capacity(250_000 // TRAINING_COPIES, cpu)
    with pytest.raises(InputError, match="cpu has 1 MB"):
        check_capacity(250_000 // TRAINING_COPIES + 1, cpu)


def test_without_cgroups_the_host_and_the_affinity_count(enter, monkeypatch):
    threads = enter("", "", "/", {})
    check_capacity(2**22, resolve_device("cpu"))
    assert threads == [64]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {4, 5})
    resolve_device("cpu")
    assert threads == [64, 2]


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "MKL_NUM_THREADS"])
def test_the_users_thread_count_stands(enter, monkeypatch, variable):
    threads = enter(*CONTAINERS["v2 in a namespace"])
    monkeypatch.setenv(variable, "64")
    resolve_device("cpu")
    assert threads == [64]
