"""Compiles, for a GPU that need not be there, every kernel that a set of lookups would launch."""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget

from hashweave import backends
from tests.backends.test_agreement import SETTINGS, skewed_inputs


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def print_ptx(capability):
    """Prints, as JSON, each kernel's PTX for each setting. The first setting is the plainest."""
    compiled = {}

    def compile_instead_of_launching(kernel, grid):
        def compile_only(*arguments, **constexprs):
            result = kernel.warmup(*arguments, grid=grid, **constexprs)
            compiled.setdefault(result.name, {})[result.hash] = result.asm["ptx"]

        return compile_only

    triton.runtime.driver.set_active(AbsentGpu(capability))
    triton.JITFunction.__getitem__ = compile_instead_of_launching
    kernels = backends.kernels_for("cuda")
    backends.kernels_for = lambda _: kernels
    for setting in (SETTINGS[index] for index in (0, 3, 7, 8, 11, 12)):
        ids, offsets, weights = skewed_inputs(setting, batch=8)
        if not setting.ragged:
            ids, offsets = ids[: 4 * setting.features].view(2, -1, 2), None
        if setting.weighted:
            weights = torch.ones(ids.shape, requires_grad=True)
        for in_order in (False, True):
            torch.use_deterministic_algorithms(in_order)
            setting.layer("cpu")(ids, offsets, weights).sum().backward()
    print(json.dumps({name: list(variants.values()) for name, variants in compiled.items()}))
