"""A forked worker has none of its parent's OpenMP threads, whatever either has done before."""

import sys

import pytest

from tests.serving.support import save_random_model
from tests.support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

HELPERS = """
import ctypes, os, signal, sys, threading, time, traceback
import torch

torch.set_num_threads(2)
rows = {"user": [str(user % 40) for user in range(5000)], "item": ["2"] * 5000}

def load():
    import hashweave as hw
    return hw.load(sys.argv[1])

def in_worker(work, fork=os.fork):
    if not fork():
        signal.alarm(60)
        try:
            work()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    assert os.wait()[1] == 0

def use_threads():
    assert torch.ones(2**20).add(1).sum() == 2**21
"""


def run(code, tmp_path):
    result = run_python(HELPERS + code, save_random_model(tmp_path, "dcn", "ids"))
    assert result.returncode == 0, result.stderr


def test_every_order_of_import_load_predict_and_fork(tmp_path):
    code = """
use_threads()
in_worker(lambda: load().predict(rows))
import hashweave as hw

def keeps_its_threads():
    assert torch.get_num_threads() == 2

in_worker(keeps_its_threads)
in_worker(lambda: load().predict(rows))
model = load()
expected = model.predict(rows)

def predicts(model):
    assert abs(model.predict(rows) - expected).max() < 1e-6

def loss_of_a_layer():
    layer = hw.nn.HashedEmbedding(hw.Memory("4MB"), 64)
    return layer(torch.arange(5000)).square().sum()

loss_of_a_layer()  # beside a GPU, torch refuses a worker's backward after one of its parent's
in_worker(lambda: loss_of_a_layer().backward())
in_worker(lambda: predicts(model))
in_worker(lambda: predicts(load()))
in_worker(lambda: in_worker(lambda: predicts(load())))
in_worker(lambda: predicts(load()), fork=ctypes.PyDLL(None).fork)  # which runs none of Python's hooks
keeps_its_threads()

import numba
from numba.core.compiler_lock import global_compiler_lock

def compile_slowly():
    with global_compiler_lock:
        started.set()
        time.sleep(0.3)

started = threading.Event()
threading.Thread(target=compile_slowly).start()
started.wait()
in_worker(numba.njit(lambda: 1))
"""
    run(code, tmp_path)
