"""Run by torchrun on two ranks, which build their layers from different seeds."""

import copy
import datetime

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import hashweave as hw
from tests.compression.support import Mixed, some_ids
from tests.nn.support import IDS, EveryKind, admission_of
from tests.support import exit_rank

FIRST = torch.tensor([0])


def check_ddp_copies_the_addressing(rank):
    first = EveryKind(0)
    ddp = DistributedDataParallel(EveryKind(rank))
    assert_close(ddp.module.state_dict(), first.state_dict())
    output = ddp(IDS)
    assert_close(output, first(IDS))
    output.sum().backward()

    ddp.module.filtered.admission = admission_of([5 - 2 * rank], 256 * (rank + 1))
    first.filtered.admission = admission_of([5], 256)
    assert_close(ddp(IDS), first(IDS))

    composed = nn.Sequential(EveryKind(rank).single)
    assert_close(replicate(composed)(IDS), first.single(IDS))


def check_ddp_leaves_what_it_is_told_to(rank):
    unwrapped = EveryKind(rank)
    assert_close(DistributedDataParallel(EveryKind(rank), init_sync=False)(IDS), unwrapped(IDS))
    model = EveryKind(rank)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["compressed.memory.weight"])
    DistributedDataParallel(model)
    assert model.compressed.scale == unwrapped.compressed.scale
    assert model.single.scheme.seed == 0


def check_a_change_on_one_rank_raises(rank):
    ddp = DistributedDataParallel(EveryKind(rank).filtered)
    if rank == 0:
        ddp.module.admission = None
        store = dist.distributed_c10d._get_process_group_store(ddp.process_group)
        timeout = store.timeout
        store.set_timeout(datetime.timedelta(seconds=0.2))
        with pytest.raises(RuntimeError, match="not on all"):
            ddp(IDS)
        store.set_timeout(timeout)


def check_limits_are_the_largest_of_all_ranks(rank):
    for wraps, sparse in ((True, False), (False, True), (False, False)):
        torch.manual_seed(0)
        layer = hw.nn.IndexLinear(40, 1, normalize=True, sparse=sparse)
        model = DistributedDataParallel(layer) if wraps else layer
        if not wraps:
            hw.optim.SGD(layer.parameters(), lr=0.1).step_in_backward(layer)
        for value in (3.0, 1.0):
            model(torch.tensor([rank, 2]), torch.tensor([value, value + rank]), FIRST).sum().backward()
        assert layer.max_abs[:4].tolist() == [3, 3, 4, 0]
        if wraps:
            with pytest.raises(RuntimeError, match="join"), model.join():
                model(FIRST, torch.ones(1), FIRST)


def check_step_in_backward_refuses_other_addressing(rank):
    layer = EveryKind(0).filtered
    hw.optim.SGD(layer.parameters(), lr=0.1).step_in_backward(layer)
    layer(IDS).sum().backward()
    before = layer.memory.weight.detach().clone()
    layer.admission = admission_of([rank])
    with pytest.raises(RuntimeError, match="admission filters differ"):
        layer(IDS).sum().backward()
    assert torch.equal(layer.memory.weight, before)


def assert_trains_as_one_process(sharded, alone, batches, rank):
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.05) for model in (sharded, alone)]
    for _ in range(3):
        sharded(batches[rank]).sin().mean().backward()
        alone(torch.cat(batches)).sin().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    whole = [parameter.full_tensor() for parameter in sharded.parameters()]
    assert_close(whole, list(alone.parameters()), rtol=1e-4, atol=1e-5)


def compressed():
    torch.manual_seed(0)
    model = Mixed()
    return model, hw.compress(model, "30kB").memory


def check_fsdp2_trains(rank, mesh):
    batches = some_ids().chunk(2)
    assert_trains_as_one_process(fully_shard(compressed()[0], mesh=mesh), compressed()[0], batches, rank)

    model, memory = compressed()
    for block in (model.block, model.mlp):
        fully_shard(block, mesh=mesh, ignored_params={memory.weight})
    assert_trains_as_one_process(fully_shard(model, mesh=mesh), compressed()[0], batches, rank)

    # The memory is freed between the passes, the outer module holds it too, and a plain table is tied.
    torch.manual_seed(0)
    tables = nn.ModuleList([hw.nn.Embedding(9, 8), hw.nn.Embedding(9, 8)])
    tables[1].weight = tables[0].weight
    model = Outer(EveryKind(0), tables)
    alone = copy.deepcopy(model)
    fully_shard(model.inner, mesh=mesh)
    assert_trains_as_one_process(fully_shard(model, mesh=mesh), alone, IDS[:2].chunk(2), rank)


class Outer(nn.Module):
    def __init__(self, inner, tables):
        super().__init__()
        self.memory = inner.single.memory
        self.inner = inner
        self.tables = tables
        self.top = hw.nn.LinearReLU(8, 40)

    def forward(self, ids):
        return self.inner(ids) + self.top(self.tables[0](ids[:, 0]) * self.tables[1](ids[:, 1]))


def blocks_on_one_memory(mesh):
    """Return a model that holds its memory only through sharded blocks, and the memory."""
    memory = hw.Memory(numel=512)
    model = nn.Sequential(hw.nn.HashedEmbedding(memory, 8), hw.nn.HashedLinear(memory, 8, 4))
    for block in model:
        fully_shard(block, mesh=mesh, ignored_params={memory.weight})
    return model, memory


def check_fsdp2_refuses_a_memory_that_no_call_shards(mesh):
    model, memory = blocks_on_one_memory(mesh)
    with pytest.raises(RuntimeError, match="attribute of the whole model"):
        fully_shard(model, mesh=mesh)(IDS)

    model, memory = blocks_on_one_memory(mesh)
    memory.requires_grad_(False)
    assert fully_shard(model, mesh=mesh)(IDS).shape == (3, 2, 4)

    # A root that holds the memory and ignores it too leaves the gradient to its caller.
    model = Outer(EveryKind(0), nn.ModuleList([hw.nn.Embedding(9, 8)] * 2))
    expected = model(IDS)
    for module in (model.inner, model):
        fully_shard(module, mesh=mesh, ignored_params={model.memory.weight})
    assert_close(model(IDS), expected)


def check_fsdp2_has_one_addressing(rank, mesh):
    sharded = fully_shard(EveryKind(rank), mesh=mesh)
    whole = EveryKind(2)
    whole.load_state_dict(get_model_state_dict(sharded, options=StateDictOptions(full_state_dict=True)))
    assert whole.single.scheme.seed == 0
    assert whole.compressed.scale == EveryKind(0).compressed.scale
    assert_close(sharded(IDS), whole(IDS))


def check_fsdp2_refusals(mesh):
    enrolled = hw.nn.Embedding(9, 8)
    hw.optim.SGD(enrolled.parameters(), lr=0.1).step_in_backward(enrolled)
    model, memory = compressed()
    for module in (
        model.block,
        memory,
        enrolled,
        hw.nn.HashedEmbedding(hw.Memory("1kB"), 8, sparse=True),
        hw.nn.IndexLinear(8, 2),
        hw.nn.IndexLinear(8, 2, sparse=False, normalize=True),
    ):
        with pytest.raises(ValueError, match="FSDP2"):
            fully_shard(module, mesh=mesh)

    layer = fully_shard(EveryKind(0).single, mesh=mesh)
    layer(IDS).sum().backward()
    optimizer = hw.optim.AdamW(layer.parameters())
    with pytest.raises(TypeError, match="FSDP2"):
        optimizer.step()
    with pytest.raises(TypeError, match="FSDP2"):
        optimizer.step_in_backward(layer)
    with pytest.raises(TypeError, match="FSDP2"):
        hw.compress(fully_shard(nn.Linear(99, 99), mesh=mesh), "9kB")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (2,))
    check_ddp_copies_the_addressing(rank)
    check_ddp_leaves_what_it_is_told_to(rank)
    check_a_change_on_one_rank_raises(rank)
    check_limits_are_the_largest_of_all_ranks(rank)
    check_step_in_backward_refuses_other_addressing(rank)
    check_fsdp2_trains(rank, mesh)
    check_fsdp2_has_one_addressing(rank, mesh)
    check_fsdp2_refusals(mesh)
    check_fsdp2_refuses_a_memory_that_no_call_shards(mesh)
    exit_rank()
