"""Compiles, for a GPU that need not be there, every kernel that a set of lookups would launch."""

import itertools
import json

import torch
import triton
from triton.backends.compiler import GPUTarget

import hashweave as hw
from hashweave import backends
from hashweave.nn.frozen import FrozenMemory
from hashweave.ops import networks
from hashweave.optim.lazy import LazyAdam
from tests.backends.test_agreement import SETTINGS, skewed_inputs
from tests.optim.support import ADAMW, LAMB, MOMENTUM, ROWWISE, sparse_gradient
from tests.support import Jagged, table


class AbsentGpu:
    """Of an NVIDIA capability such as 90, or an AMD architecture such as "gfx942"."""

    def __init__(self, arch):
        self.target = GPUTarget("hip", arch, 64) if isinstance(arch, str) else GPUTarget("cuda", arch, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def run_other_layers():
    ids = torch.zeros(2048, dtype=torch.int64)
    offsets = torch.tensor([0, 7])
    signatures = hw.schemes.minhash_signatures([[0], [0]])
    for layer in (
        hw.nn.EmbeddingBag(9, 256, max_norm=1, dtype=torch.bfloat16),
        hw.nn.EmbeddingBag(9, 1, mode="sum", max_norm=1, norm_type=3, sparse=True),
        hw.nn.HashedEmbeddingBag(hw.Memory("1kB"), 8, scheme=hw.schemes.Lma(signatures)),
        hw.compat.uma_embedding_bag(torch.ones(9), [7] * 51, 4, chunk=2),
        hw.compat.uma_embedding_bag(None, [7] * 51, 4, signature=[1], static_sign=True),
    ):
        output = layer(ids, offsets)
        if output.requires_grad:
            output.sum().backward()
    plain = hw.nn.Embedding(9, 4, sparse=True)
    torch.autograd.grad(plain(ids).sum(), plain.weight)


def run_int8():
    layer = hw.nn.HashedEmbeddingBag(hw.Memory(numel=640), 16, scheme=hw.schemes.Robe())
    layer.memory = FrozenMemory(torch.zeros(650, dtype=torch.int8), 640)
    layer(torch.zeros(2048, dtype=torch.int64), torch.tensor([0, 7]))


def run_admission():
    layer = hw.nn.HashedEmbeddingCollection(
        hw.Memory("1kB"), ["a"], 8, admission=hw.Admission({"a": [1, 1]}, 8)
    )
    layer(torch.ones(4, 1, dtype=torch.int64)).sum().backward()


def run_codes():
    codes = torch.ones(9, 3, 2, dtype=torch.int64)
    ids = torch.arange(9)
    for scheme in (hw.schemes.Codes(codes, 5, stages=ids % 4), hw.schemes.Codes.for_ids((ids, codes), 5)):
        layer = hw.nn.HashedEmbeddingBag(scheme.new_memory(16), 16, scheme=scheme)
        layer(ids[:, None]).sum().backward()


def run_dense_layers():
    for dtype, scheme, batch in ((torch.bfloat16, None, 3), (torch.float32, hw.schemes.Robe(32), 999)):
        layer = hw.nn.HashedLinear(hw.Memory("1MB", dtype=dtype), 2048, 64, scheme=scheme)
        torch.use_deterministic_algorithms(batch > 3)
        layer(torch.ones(batch, 2048, dtype=dtype, requires_grad=True)).sum().backward()
    torch.use_deterministic_algorithms(False)
    for dtype, features, dim in ((torch.bfloat16, 26, 128), (torch.float64, 40, 3)):
        dense = hw.nn.LinearReLU(8, dim, dtype=dtype)(torch.ones(2, 8, dtype=dtype))
        hw.nn.DotInteraction(pad_to=8)(dense, torch.ones(2, features, dim, dtype=dtype)).sum().backward()


def run_networks():
    """The batch is large, and one width is odd, so that Hopper takes both kernels for hidden layers."""
    batch = 16_384

    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, requires_grad=True)

    cross = [(ones(64, 125), ones(125, 64), ones(125))] * 2
    deep = [(ones(128, 125), ones(128)), (ones(128, 128), ones(128)), (ones(68, 128), ones(68))]
    vectors = ones(batch, 1, 120, dtype=torch.bfloat16)
    logits = networks.dcn_scores(ones(batch, 5), vectors, cross, deep, (ones(1, 193), ones(1)))
    networks.logistic_loss(logits, torch.ones(batch, dtype=torch.int32), torch.ones(batch)).backward()
    numbers = torch.ones(batch, 3, dtype=torch.float64)
    networks.standardize(numbers, numbers[0], numbers[0], takes_logs=True, limit=6.0)


def run_touched_rows():
    """The sizes choose each layout of the scratch in turn."""
    for numel, ids in ((2**10, 64), (2**24, 4096), (2**24, 8)):
        layer = hw.nn.HashedEmbeddingBag(hw.Memory(numel=numel, dtype=torch.bfloat16), 128, sparse=True)
        ROWWISE(layer.parameters()).step_in_backward(layer)
        layer(torch.ones(ids, 1, dtype=torch.int64)).sum().backward()
    tables = [table("a", 16), table("b", 64, "mean")]
    layer = hw.nn.HashedEmbeddingBagCollection(tables, hw.Memory("1kB"))
    layer(Jagged({"a": [[1] * 2000], "b": [[2]]})).values().sum().backward()


def run_optimizers():
    for kind, dtype, width, sparse in (
        (ADAMW, torch.bfloat16, 8, False),
        (LAMB, torch.float32, 8, False),
        (ROWWISE, torch.bfloat16, 1500, False),
        (MOMENTUM, torch.float64, 1, True),
    ):
        weight = torch.nn.Parameter(torch.ones(3, width, dtype=dtype))
        weight.grad = (sparse_gradient(weight.shape, [1, 1]) if sparse else torch.ones(3, width)).to(dtype)
        optimizer = kind([weight])
        optimizer.grad_scale = torch.ones(())
        optimizer.found_inf = optimizer.grad_scale
        optimizer.step()
    layer = hw.nn.HashedEmbedding(hw.Memory(numel=256), 16, sparse=True)
    layer(torch.arange(3)).sum().backward()
    LazyAdam(layer.memory.weight, 0.1, 0.1, 5).step()


def run_largest_blocks(every_dtype):
    """The products that need the most shared memory."""
    narrow = torch.bfloat16
    cases = [(narrow, narrow, 128), (narrow, torch.float32, 16)]
    if every_dtype:
        cases = itertools.product((narrow, torch.float32), (narrow, torch.float32), (16, 64, 128))
    for dtype, memory_dtype, batch in cases:
        if dtype.itemsize > memory_dtype.itemsize:
            continue
        layer = hw.nn.HashedLinear(hw.Memory("1MB", dtype=memory_dtype), 4096, 4096)
        with torch.autocast("cpu", narrow, enabled=dtype != memory_dtype):
            output = layer(torch.ones(batch, 4096, dtype=dtype, requires_grad=True))
        if every_dtype:
            output.sum().backward()
    if every_dtype:
        run_networks()
    for dtype in (narrow, torch.float32, torch.float64) if every_dtype else (narrow,):
        dense = torch.ones(2, 128, dtype=dtype, requires_grad=True)
        hw.nn.DotInteraction()(dense, torch.ones(2, 40, 128, dtype=dtype)).sum().backward()


def compile_launches(arch):
    """Returns a dict that will hold, by name and by hash, each kernel that is launched from now on."""
    compiled = {}

    def compile_instead_of_launching(kernel, grid):
        def compile_only(*arguments, **constexprs):
            result = kernel.warmup(*arguments, grid=grid, **constexprs)
            compiled.setdefault(result.name, {})[result.hash] = result

        return compile_only

    triton.runtime.driver.set_active(AbsentGpu(arch))
    triton.JITFunction.__getitem__ = compile_instead_of_launching
    kernels = backends.kernels_for("cuda")
    backends.kernels_for = lambda _: kernels
    return compiled


def run_every_kernel(settings):
    for setting in (SETTINGS[index] for index in settings):
        ids, offsets, weights = skewed_inputs(setting, batch=8)
        if not setting.ragged:
            ids = ids[: 4 * setting.features].view(2, -1, 2)
            offsets = None
        if setting.weighted:
            weights = torch.ones(ids.shape, requires_grad=True)
        for in_order in (False, True):
            torch.use_deterministic_algorithms(in_order)
            setting.layer("cpu")(ids, offsets, weights).sum().backward()
    torch.use_deterministic_algorithms(False)
    run_other_layers()
    run_admission()
    run_int8()
    run_codes()
    run_dense_layers()
    run_networks()
    run_touched_rows()
    run_optimizers()


def print_ptx(capability):
    """Prints, as JSON, each kernel's PTX for each setting. The first setting is the plainest."""
    compiled = compile_launches(capability)
    run_every_kernel((0, 3, 7, 8, 11, 12) if capability == 90 else (0, 8, 12))
    ptx = {name: [kernel.asm["ptx"] for kernel in variants.values()] for name, variants in compiled.items()}
    print(json.dumps(ptx))


def print_shared_bytes(arch, scope):
    """Prints, as JSON, the most shared memory that each kernel asks for."""
    compiled = compile_launches(arch)
    run_largest_blocks(every_dtype=scope != "few")
    if scope == "all":
        run_every_kernel((0, 3, 7, 8, 11, 12))
    sizes = {
        name: max(kernel.metadata.shared for kernel in variants.values())
        for name, variants in compiled.items()
    }
    print(json.dumps(sizes))
