"""Ranks under other launchers than a healthy torchrun."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hashweave.cli import torchrun
from hashweave.errors import InputError
from tests.cli.support import write_log
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torchrun is tested on Linux alone")


@pytest.fixture
def launch(monkeypatch):
    """Makes this process the second of two ranks. Nothing listens on the port."""

    def set_up(gpus, **variables):
        usual = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port.getsockname()[1]}
        for name, value in (usual | variables).items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)

    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield set_up


@pytest.mark.parametrize(
    ("gpus", "asked", "variables", "expected"),
    [
        (1, "cuda", {"LOCAL_RANK": 1}, "cuda:0"),
        (1, "cuda", {"LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}, "cuda:0"),
        (1, "cuda:0", {"LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}, "cuda:0"),
        (2, "cuda", {"LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}, "cuda:1"),
    ],
)
def test_a_rank_takes_its_gpu(launch, gpus, asked, variables, expected):
    launch(gpus, **variables)
    assert torchrun.local_device(torch.device(asked)) == torch.device(expected)


@pytest.mark.parametrize(("asked", "count"), [("cuda:1", 2), ("cuda", 3)])
def test_too_few_gpus_are_refused_at_once(launch, asked, count):
    launch(2, LOCAL_RANK=1, LOCAL_WORLD_SIZE=count)
    with pytest.raises(InputError, match=r"cannot share|each rank needs a GPU"):
        torchrun.local_device(torch.device(asked))


@pytest.mark.parametrize("first_uuid", ["same", "other"])
def test_ranks_compare_the_gpus_that_they_see(launch, monkeypatch, first_uuid):
    launch(1, LOCAL_RANK=1)
    second = SimpleNamespace(all_gather_object=lambda gpu: [[gpu[0], first_uuid], gpu])
    monkeypatch.setattr(torchrun, "_process_group", lambda _: contextlib.nullcontext(second))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="same"))
    refusal = pytest.raises(InputError, match="ranks 0 and 1 would share one")
    with (
        refusal if first_uuid == "same" else contextlib.nullcontext(),
        torchrun.joined(torch.device("cuda:0")),
    ):
        pass


def test_a_rank_whose_torchrun_died_as_it_started_does_not_wait(launch, hashweave):
    launch(0, TORCHELASTIC_RUN_ID="none", TORCHELASTIC_USE_AGENT_STORE=True)
    write_log("log", 600, 0)
    assert "torchrun has gone" in hashweave("train log --out m --device cpu", fails=True)


# Each rank tells its process id once it trains, and is too slow to finish.
SLOW_RANK = """
import os, time
from torch.optim.optimizer import register_optimizer_step_post_hook
from hashweave.cli import main

def after_step(*_):
    open(f"pid-{os.getpid()}", "w").close()
    time.sleep(0.02)

register_optimizer_step_post_hook(after_step)
main("train log --out m --device cpu --epochs 100 --batch-size 16".split())
"""


@pytest.mark.parametrize("wrapped", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ranks_write_a_checkpoint_and_stop_when_torchrun_is_killed(tmp_path, monkeypatch, wrapped):
    monkeypatch.chdir(tmp_path)
    write_log("log", 20_000, 0)
    Path("rank.py").write_text(SLOW_RANK)
    flags = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    program = ["--no-python", "sh", "-c", '"$0" rank.py; exit', sys.executable] if wrapped else ["rank.py"]
    paths = os.pathsep.join([str(ROOT / "src"), *sys.path])
    variables = {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "torch.distributed.run", *flags.split(), *program]
    with subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE, text=True) as launcher:
        deadline = time.monotonic() + 300
        while (
            len(list(tmp_path.glob("pid-*"))) < 2 and launcher.poll() is None and time.monotonic() < deadline
        ):
            time.sleep(0.1)
        launcher.kill()
        try:
            _, notes = launcher.communicate(timeout=40)  # the ranks hold the pipe until they end
        except subprocess.TimeoutExpired:
            for path in tmp_path.glob("pid-*"):
                os.kill(int(path.name.removeprefix("pid-")), signal.SIGKILL)
            raise
    assert "stopped after step" in notes
    assert "Traceback" not in notes
    assert os.listdir("m") == ["checkpoint.safetensors"]
