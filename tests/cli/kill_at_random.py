"""Kills trainings with SIGKILL, and resumes each. Forks spare every run the import of torch.

Arguments: the count of runs, and `train`'s own. It writes `unbroken`, and `killed-0`, `killed-1`, ...
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import torch._dynamo  # noqa: F401

import hashweave.training.resume
from hashweave.cli import main


def start(out, *flags):
    if child := os.fork():
        return child
    try:
        main(["train", *sys.argv[2:], "--out", out, *flags])
    except SystemExit as stop:
        os._exit(stop.code or 0)
    finally:
        os._exit(1)


def finish(child):
    assert os.waitpid(child, 0)[1] == 0


def is_writing(out):
    return any(Path(out).glob(".*.partial"))


def stop_while_writing(child, out):
    """Leaves the child stopped or ended, but not yet waited for."""
    while os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
        if is_writing(out):
            os.kill(child, signal.SIGSTOP)
            os.waitid(os.P_PID, child, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            if is_writing(out):
                return
            os.kill(child, signal.SIGCONT)
        time.sleep(0.0002)


if __name__ == "__main__":
    hashweave.io.learning_curve.write_plot = lambda *_: None  # or most kills would fall in it
    finish(start("warm"))  # which compiles the kernels
    began = time.monotonic()
    finish(start("unbroken"))
    seconds, count, draw = time.monotonic() - began, int(sys.argv[1]), random.Random(0)
    for run in range(count):
        child = start(out := f"killed-{run}")
        time.sleep(seconds * (run + draw.random()) / count * 0.9)
        if run % 3 == 1:
            stop_while_writing(child, out)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        print(f"{out}: {'mid-write' if is_writing(out) else 'between writes'}", flush=True)
        finish(start(out, "--resume"))
