"""Moves runs whose length is known only at run time, so that one kernel serves every shape."""

from typing import Any

import numpy as np

from hashweave.backends.cpu.registers import LANES
from hashweave.backends.cpu.vectors import add_scaled, copy_scaled
from hashweave.jit import helper


@helper
def copy_run(target: np.ndarray, to: int, source: np.ndarray, start: int, factor: Any, length: int) -> None:
    whole = length & -LANES
    for at in range(0, whole, LANES):
        copy_scaled(target, to + at, source, start + at, factor, LANES, LANES, False)
    for at in range(whole, length):
        copy_scaled(target, to + at, source, start + at, factor, 1, 1, False)


@helper
def add_run(target: np.ndarray, to: int, source: np.ndarray, start: int, factor: Any, length: int) -> None:
    whole = length & -LANES
    for at in range(0, whole, LANES):
        add_scaled(target, to + at, source, start + at, factor, LANES, LANES, False)
    for at in range(whole, length):
        add_scaled(target, to + at, source, start + at, factor, 1, 1, False)
