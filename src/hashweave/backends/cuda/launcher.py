"""Launches a kernel again without Triton's search for its variant, which outlasts a small kernel."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import triton
from torch import Tensor
from triton import knobs
from triton.compiler import CompiledKernel, make_backend
from triton.runtime import driver

from hashweave._compat import triton_specializer
from hashweave.backends.cuda.launch import launch

_specialize: Any = triton_specializer()
# Launcher repeats the end of JITFunction.run as these releases have it. Any other takes the long way.
IS_KNOWN_RELEASE = _specialize is not None and triton.__version__.split(".")[:2] in (["3", "6"], ["3", "7"])

_ALIGNMENT = 16  # bytes, on which Triton specialises

# For functions that make launchers. One that is dropped costs only a slow launch: Triton keeps the kernels.
kept = functools.lru_cache(maxsize=1024)


def _has_hooks(kernel: Any) -> bool:
    runtime = knobs.runtime
    return bool(
        kernel.pre_run_hooks
        or getattr(runtime.launch_enter_hook, "calls", runtime.launch_enter_hook)
        or getattr(runtime.launch_exit_hook, "calls", runtime.launch_exit_hook)
        or runtime.add_stages_inspection_hook
    )


def _settings(kernel: Any) -> Hashable:
    return kernel.debug or knobs.runtime.debug, knobs.compilation.instrumentation_mode


def _run(variant: CompiledKernel, programs: int, stream: int, arguments: Iterable[Any]) -> None:
    variant.run(
        programs, 1, 1, stream, variant.function, variant.packed_metadata, None, None, None, *arguments
    )


class Launcher:
    """A kernel whose last arguments, with all its constexprs among them, are fixed by name.

    `options` are the compiler's, such as `num_warps`.

    A variant is reused only if Triton's own function finds the other arguments alike: in dtypes, alignment,
    integers' widths and so on. In a tuple it specialises every one, so it errs towards a slow launch.
    """

    def __init__(self, kernel: Any, options: dict[str, Any] | None = None, /, **fixed: Any) -> None:
        self._kernel = kernel
        self.fixed = fixed
        self._keywords = fixed | (options or {})
        self._last = tuple(fixed[name] for name in kernel.arg_names[-len(fixed) :])
        self._reuses = IS_KNOWN_RELEASE and isinstance(kernel, triton.JITFunction)  # not in the interpreter
        assert not self._reuses or not any(each.is_constexpr for each in kernel.params[: -len(fixed)])
        self._backend: Any = None
        self._variants: dict[Hashable, CompiledKernel] = {}

    def _key(self, arguments: tuple[Any, ...], device: int) -> Hashable:
        if self._backend is None:
            self._backend = make_backend(driver.active.get_current_target())
        specialised = _specialize(self._backend, arguments, False, True, True)
        return specialised, device, _settings(self._kernel)

    def __call__(self, programs: int, *arguments: Any) -> None:
        kernel = self._kernel
        device = arguments[0].get_device()
        gpu = driver.active if self._reuses else None
        if not (programs and gpu) or _has_hooks(kernel) or device != gpu.get_current_device():
            launch(kernel, programs, *arguments, **self._keywords)
            return
        key = self._key(arguments, device)
        variant = self._variants.get(key)
        if variant is not None:
            _run(variant, programs, gpu.get_current_stream(device), arguments + self._last)
            return
        variant = launch(kernel, programs, *arguments, **self._keywords)
        if isinstance(variant, CompiledKernel):
            self._variants[key] = variant

    def bind(self, programs: int, *arguments: Any) -> Callable[..., bool] | None:
        """A launch that was made before, for other tensors of the same dtypes, device and sizes.

        The result takes the first arguments again, all tensors or None, and says whether it could launch.
        """
        kernel = self._kernel
        device = arguments[0].get_device()
        places = [place for place, value in enumerate(arguments) if isinstance(value, Tensor)]
        if not (programs and self._reuses) or any(arguments[at].data_ptr() % _ALIGNMENT for at in places):
            return None
        variant = self._variants.get(self._key(arguments, device))
        if variant is None:
            return None
        template = [None if isinstance(value, Tensor) else value for value in (*arguments, *self._last)]
        settings = _settings(kernel)
        current_device = driver.active.get_current_device
        current_stream = driver.active.get_current_stream

        def launch_again(*tensors: Any) -> bool:
            values = template.copy()
            low_bits = 0
            for place in places:
                address = tensors[place].data_ptr()
                values[place] = address
                low_bits |= address
            if (
                low_bits % _ALIGNMENT
                or _has_hooks(kernel)
                or _settings(kernel) != settings
                or current_device() != device
            ):
                return False
            _run(variant, programs, current_stream(device), values)
            return True

        return launch_again
