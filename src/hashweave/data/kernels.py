"""Compiles the kernels that read text."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from hashweave.backends.cpu.jit import Kernel, compile_kernel


@functools.cache
def _source_digest() -> str:
    """These kernels inline helpers from each other's files."""
    paths = [
        path for name in ("sources", "values") for path in sorted(Path(__file__).with_name(name).glob("*.py"))
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def text_kernel(function: Kernel) -> Any:
    """For one that allocates nothing. Numba would count references to the text in every field."""
    kernel = compile_kernel(function, _source_digest(), fused=False)
    kernel.targetoptions["_nrt"] = False
    return kernel
