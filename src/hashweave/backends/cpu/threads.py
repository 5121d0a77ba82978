"""Runs a kernel in parts, on as many threads as torch is allowed."""

import functools
import os
import threading
from collections.abc import Callable, Hashable
from itertools import repeat
from typing import Any

import numba
import torch
from numba.core.compiler_lock import global_compiler_lock

import hashweave.forks  # noqa: F401  (the threads that start here are torch's too)
from hashweave.jit import Kernel, compile_kernel

# Waking a thread takes about as long as moving this many elements.
_ELEMENTS_PER_PART = 2**15

# Numba's workqueue layer aborts if two threads enter it. The second runs its parts in turn instead.
_pool = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A forked child has none of the pool's threads, and would be killed for using it.
    os.register_at_fork(after_in_child=lambda: _pool.acquire(blocking=False))
    # A fork waits for another thread's compilation, whose lock nobody in the child would release.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )

kernel: Kernel  # bound anew for each compiled copy of `in_parallel`


def in_parallel(parts: int, *arguments: Any) -> None:
    for part in numba.prange(parts):
        kernel(numba.int64(part), parts, *arguments)  # noqa: F821


@functools.cache
def _pool_size() -> int:
    threads = torch.get_num_threads()
    numba.get_num_threads()  # starts the pool, which resets the OpenMP setting that torch shares
    torch.set_num_threads(threads)
    return numba.config.NUMBA_NUM_THREADS


@functools.cache
def _compiled(
    make_kernel: Callable[..., Kernel], settings: tuple[Hashable, ...], types: Hashable, fused: bool
) -> Any:
    variant = (make_kernel.__name__, settings, types)
    serial = compile_kernel(make_kernel(*settings), variant, fused=fused)
    return serial, compile_kernel(in_parallel, variant, parallel=True, fused=fused, kernel=serial)


def _types_of(arguments: tuple[Any, ...]) -> Hashable:
    return tuple(map(getattr, arguments, repeat("dtype"), repeat(None)))


def is_small(elements: int) -> bool:
    """Whether the work is too small for a second thread."""
    return elements < 2 * _ELEMENTS_PER_PART


@functools.cache
def _compiled_caller(
    caller: Kernel, make_kernel: Callable[..., Kernel], settings: tuple[Hashable, ...], types: Hashable
) -> Kernel:
    serial = _compiled(make_kernel, settings, types, True)[0]
    return compile_kernel(caller, (make_kernel.__name__, settings, types), kernel=serial)


def lone_kernel(
    caller: Kernel,
    make_kernel: Callable[..., Kernel],
    settings: tuple[Hashable, ...],
    elements: int,
    *arguments: Any,
) -> Kernel | None:
    """For small work: `caller`, compiled with its global `kernel` as what `run` calls for these arguments."""
    return (
        _compiled_caller(caller, make_kernel, settings, _types_of(arguments)) if is_small(elements) else None
    )


def run(
    make_kernel: Callable[..., Kernel],
    settings: tuple[Hashable, ...],
    elements: int,
    *arguments: Any,
    fused: bool = True,
) -> None:
    """Calls `make_kernel(*settings)(part, parts, *arguments)` for each part.

    A kernel's result must not depend on `parts`, which follows the thread count and the work's size.
    `fused` lets the compiler round a product and a sum as one.
    """
    serial, parallel = _compiled(make_kernel, settings, _types_of(arguments), fused)
    parts = min(torch.get_num_threads(), elements // _ELEMENTS_PER_PART)
    if parts < 2 or not _pool.acquire(blocking=False):
        serial(0, 1, *arguments)
        return
    try:
        # The team keeps torch's size, since OpenMP would otherwise retire threads and start them again.
        threads = min(_pool_size(), torch.get_num_threads())
        previous = numba.get_num_threads()
        if previous != threads:
            numba.set_num_threads(threads)
        try:
            parallel(min(parts, threads), *arguments)
        finally:
            if previous != threads:
                numba.set_num_threads(previous)
    finally:
        _pool.release()
