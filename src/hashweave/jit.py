"""Compiles a Numba kernel once for each set of settings and types, and keeps it on disk where it can."""

import functools
import hashlib
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

Kernel = Callable[..., Any]

# A helper is compiled into its callers. Indices and divisors are known to be sound, so nothing checks them.
helper = numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


@functools.cache
def _source_digest() -> str:
    """Hash the sources for the cache's key. Numba notices no edit to a helper in another file."""
    folders = (Path(__file__).parent / name for name in ("backends/cpu", "backends", "schemes"))
    paths = [Path(__file__), *(path for folder in folders for path in sorted(folder.glob("*.py")))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


class _ForgivingCache(FunctionCache):
    """Numba's cache, where a full disk or a damaged file costs only a compilation."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            super().save_overload(signature, result)
        except Exception:
            return


def _open_cache(function: Kernel) -> Any:
    try:
        return _ForgivingCache(function)
    except RuntimeError:  # no folder is writable
        return None


def describe_cache() -> str:
    cache = _open_cache(describe_cache)
    return "not cached: no folder is writable" if cache is None else f"cached in {cache.cache_path}"


def compile_kernel(
    function: Any,
    variant: object = "",
    *,
    parallel: bool = False,
    fused: bool = True,
    nogil: bool = True,
    **names: Any,
) -> Any:
    """Compiles lazily. `variant` must tell apart all that `function` closes over, and `names` adds globals.

    Each variant gets a name of its own. Numba's cache files and symbols go by name, so variants that shared
    one could be mixed up by processes that compile at the same time.
    """
    tag = hashlib.sha256(f"{_source_digest()} {variant} {parallel} {fused} {nogil}".encode()).hexdigest()[:16]
    renamed = types.FunctionType(
        function.__code__, function.__globals__ | names, closure=function.__closure__
    )
    renamed.__qualname__ = f"{function.__name__}_{tag}"
    dispatcher = numba.njit(
        renamed,
        nogil=nogil,
        parallel=parallel,
        error_model="numpy",
        fastmath={"contract"} if fused else False,
        no_cfunc_wrapper=True,
    )
    cache = _open_cache(renamed)
    if cache:
        dispatcher._cache = cache
    return dispatcher
